// SPDX-License-Identifier: GPL-2.0

//! The passive side: a listener, and the requests that it queues.

use super::address::RawAddress;
use super::endpoint::{Endpoint, Parameters, Proposal, RawId};
use super::mailbox::{Greeting, Mailbox, PrivateData, Wake};
use crate::testing::{Object, Step};
use crate::{ClientHandle, QueuePair};
use core::net::{IpAddr, Ipv6Addr, SocketAddr};
use kernel::error::to_result;
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel_ext::fifo::{Fifo, Node};
use kernel_ext::lock::BhLock;
use kernel_ext::new_bh_lock;
use kernel_ext::system::Time;

/// The devices that a listener serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fabrics {
    /// All.
    All,
    /// InfiniBand and RoCE.
    InfiniBand,
    /// iWARP.
    Iwarp,
}

/// A peer's request to connect. Dropping it rejects it.
pub struct Request {
    endpoint: Endpoint,
    arrived: Time,
}

impl Request {
    /// The connection that it would be: for its device, its private data and its queue pair.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// When it arrived.
    pub fn arrived(&self) -> Time {
        self.arrived
    }

    /// Whether the peer has given up, or the device is leaving.
    pub fn is_withdrawn(&self) -> bool {
        !self.endpoint.id.mailbox.is_empty()
    }

    /// The local and the remote address. Only on iWARP does the network vouch for them.
    pub fn addresses(&self) -> Option<[SocketAddr; 2]> {
        // SAFETY: The id is alive, and these were set before it was announced. Each has room for
        // an address of either family.
        let [local, remote] = unsafe {
            let addresses = &raw const (*self.endpoint.raw()).route.addr;
            [
                &raw const (*addresses).src_addr,
                &raw const (*addresses).dst_addr,
            ]
            .map(|at| at.cast::<RawAddress>().read())
        };
        Some([local.decode()?, remote.decode()?])
    }

    /// On RoCEv2, the local and the remote address that its packets will really carry.
    pub fn routed_addresses(&self) -> Option<[IpAddr; 2]> {
        // SAFETY: The id is alive, and its record, if any, was set before it was announced. A GID
        // is 16 bytes.
        let gids = unsafe {
            let path = (*self.endpoint.raw()).route.path_rec;
            if path.is_null() || (*path).rec_type != sys::SA_PATH_REC_TYPE_ROCE_V2 {
                return None;
            }
            [&raw const (*path).sgid, &raw const (*path).dgid]
                .map(|at| at.cast::<[u8; 16]>().read())
        };
        Some(gids.map(|gid| Ipv6Addr::from(gid).to_canonical()))
    }

    /// The index of the network interface that has the local address.
    pub fn interface(&self) -> u32 {
        // SAFETY: The id is alive, and this was set before it was announced.
        unsafe { (*self.endpoint.raw()).route.addr.dev_addr.bound_dev_if as u32 }
    }

    /// Accepts, which leads to [`Event::Established`](super::Event::Established). Post receive
    /// buffers first. It sleeps.
    pub fn accept(self, queue_pair: &QueuePair, parameters: &Parameters<'_>) -> Result<Endpoint> {
        let (endpoint, mut proposal) = (self.endpoint, Proposal::new(queue_pair, parameters)?);
        let asked = endpoint.id.mailbox.greeting();
        if asked.beacon.is_some() {
            proposal.name_beacon(queue_pair)?;
        }
        proposal.initiator_depth = proposal.initiator_depth.min(asked.initiator_depth);
        proposal.responder_depth = proposal.responder_depth.min(asked.responder_depth);
        endpoint.advance(queue_pair, sys::IB_QPS_RTR, Some(&proposal))?;
        if !queue_pair.device().limits().iwarp {
            endpoint.advance(queue_pair, sys::IB_QPS_RTS, Some(&proposal))?;
        }
        Step::Connect.check()?;
        endpoint.with_handler_locked(|id| {
            // SAFETY: The id is alive and locked, and the proposal is copied during the call.
            to_result(unsafe { sys::rdma_accept(id, &mut proposal.raw()) })
        })?;
        queue_pair.light_beacon(asked.beacon, false)?;
        Ok(endpoint)
    }

    /// Rejects, with up to 148 bytes for the peer. It sleeps.
    pub fn reject(self, data: &[u8]) {
        self.endpoint.with_handler_locked(|id| {
            // SAFETY: The id is alive, and its request is unanswered.
            unsafe { reject(id, data) }
        });
    }
}

/// # Safety
///
/// `id` is of a request that has not been answered.
unsafe fn reject(id: *mut sys::rdma_cm_id, data: &[u8]) {
    let (len, reason) = (
        data.len().min(u8::MAX.into()) as u8,
        sys::IB_CM_REJ_CONSUMER_DEFINED as u8,
    );
    // SAFETY: The data is copied during the call. If it fails, destroying the id rejects.
    unsafe { sys::rdma_reject(id, data.as_ptr().cast(), len, reason) };
}

struct Waiting {
    requests: Fifo<Request>,
    turned_away: u64,
    wake: KBox<dyn Wake>,
}

#[pin_data]
struct Queue {
    client: ClientHandle,
    backlog: usize,
    reject_data: PrivateData,
    #[pin]
    waiting: BhLock<Waiting>,
}

impl Queue {
    fn new(
        client: &ClientHandle,
        backlog: usize,
        reject_data: PrivateData,
        waiting: Waiting,
    ) -> Result<Arc<Self>> {
        let queue = pin_init!(Self {
            client: client.clone(),
            backlog,
            reject_data,
            waiting <- new_bh_lock!(waiting, c"rdma_ulp::Listener"),
        });
        Arc::pin_init(queue, GFP_KERNEL)
    }

    /// # Safety
    ///
    /// The connection manager is reporting `event` for a [`Listener`], with `id` locked.
    unsafe extern "C" fn handle(id: *mut sys::rdma_cm_id, event: *mut sys::rdma_cm_event) -> c_int {
        // SAFETY: Both are valid during the call. The id has the listener's context, which is kept
        // until the listener is destroyed, and that waits for this call.
        let (this, kind) = unsafe { (&*(*id).context.cast::<Self>(), (*event).event) };
        if kind != sys::RDMA_CM_EVENT_CONNECT_REQUEST {
            return 0;
        }
        // SAFETY: The event is being handled, and is of a connection. The new id has its device.
        let (greeting, device) = unsafe { (Greeting::of(id, event), (*id).device) };
        let request = this.prepare(greeting, device);
        let mut waiting = this.waiting.lock();
        waiting.wake.wake();
        let Some(mut request) = request
            .ok()
            .filter(|_| waiting.requests.len() < this.backlog)
        else {
            waiting.turned_away += 1;
            drop(waiting);
            // SAFETY: Nobody has answered it. The error has the connection manager destroy it.
            unsafe { reject(id, &this.reject_data) };
            return ECONNREFUSED.to_errno();
        };
        // SAFETY: The id is locked while its first event is handled. The endpoint now owns it.
        unsafe {
            (*id).context = Arc::as_ptr(&request.endpoint.id.mailbox).cast_mut().cast();
            (*id).event_handler = Some(Mailbox::handle);
        }
        request.endpoint.id.raw = RawId(id);
        Object::CmId.count(1);
        waiting.requests.push(request);
        0
    }

    /// All that can fail is done before the id is adopted, so that only one owner destroys it.
    fn prepare(&self, greeting: Greeting, device: *mut sys::ib_device) -> Result<Node<Request>> {
        Step::Connect.check()?;
        let mut endpoint = Endpoint::without_id(&self.client, Mailbox::new(Some(greeting))?)?;
        endpoint.id.enrol(device)?;
        Node::new(
            Request {
                endpoint,
                arrived: Time::now(),
            },
            GFP_KERNEL,
        )
    }
}

/// Listens on a port of every address of one family, on devices present and to come. Dropping it
/// sleeps.
///
/// # Invariants
///
/// Only this value destroys `id`, whose context is `queue`.
pub struct Listener {
    id: RawId,
    queue: Arc<Queue>,
}

impl Listener {
    /// Listens at `wildcard`. Beyond `backlog` waiting requests it rejects with `reject_data`.
    ///
    /// A waiting request holds up the removal of its device, so `wake` must lead to
    /// [`Listener::take_request`].
    pub fn new(
        client: &ClientHandle,
        wildcard: SocketAddr,
        fabrics: Fabrics,
        backlog: usize,
        reject_data: &[u8],
        wake: impl Wake,
    ) -> Result<Self> {
        // A listener on one address would have to be destroyed when its device leaves.
        if !wildcard.ip().is_unspecified() {
            return Err(EINVAL);
        }
        let waiting = Waiting {
            requests: Fifo::new(),
            turned_away: 0,
            wake: KBox::new(wake, GFP_KERNEL)?,
        };
        let queue = Queue::new(client, backlog, PrivateData::new(reject_data)?, waiting)?;
        // SAFETY: The result keeps the queue until it has destroyed the id.
        let id = unsafe { RawId::new(client, Some(Queue::handle), Arc::as_ptr(&queue).cast()) }?;
        let this = Self { id, queue };
        let node_type = match fabrics {
            Fabrics::All => sys::RDMA_NODE_UNSPECIFIED,
            Fabrics::InfiniBand => sys::RDMA_NODE_IB_CA,
            Fabrics::Iwarp => sys::RDMA_NODE_RNIC,
        };
        // SAFETY: The id is alive, and the address is only used during the call.
        unsafe {
            to_result(sys::rdma_restrict_node_type(id.0, node_type as u8))?;
            to_result(sys::rdma_set_afonly(id.0, 1))?;
            to_result(sys::rdma_bind_addr(
                id.0,
                RawAddress::new(wildcard).as_ptr(),
            ))?;
            to_result(sys::rdma_listen(id.0, backlog.try_into()?))?;
        }
        Ok(this)
    }

    /// The oldest waiting request.
    pub fn take_request(&self) -> Option<Request> {
        self.queue
            .waiting
            .lock()
            .requests
            .pop()
            .map(Node::into_inner)
    }

    /// How many requests it has rejected by itself since the last call.
    pub fn take_turned_away(&self) -> u64 {
        core::mem::take(&mut self.queue.waiting.lock().turned_away)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // SAFETY: It is ours by the invariant.
        unsafe { self.id.destroy() };
    }
}
