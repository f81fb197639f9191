// SPDX-License-Identifier: GPL-2.0

//! The passive side: a listener, and the requests that it queues.

use super::arrival::Arrival;
use super::direct::{self, DirectId};
use super::endpoint::{Endpoint, RawId};
use super::iwarp::{self, IwarpId};
use super::iwarp_port::IwarpPort;
use super::mailbox::{Greeting, Mailbox, PrivateData, Wake};
use super::request::{self, Request};
use super::service::Service;
use crate::testing::{Object, Step};
use crate::ClientHandle;
use core::net::SocketAddr;
use core::ptr;
use kernel::error::to_result;
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel_ext::address::RawAddress;
use kernel_ext::fifo::{Fifo, Node};
use kernel_ext::lock::BhLock;
use kernel_ext::new_bh_lock;
use kernel_ext::system::{self, Time};

/// Requests that one run of a protocol's worker takes.
const BUDGET: usize = 64;

/// The devices that a listener serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fabrics {
    /// All.
    All,
    /// InfiniBand and RoCE.
    InfiniBand,
    /// iWARP.
    Iwarp,
}

struct Waiting {
    requests: Fifo<Request>,
    turned_away: u64,
    wake: KBox<dyn Wake>,
}

#[pin_data]
pub(super) struct Queue {
    pub(super) client: ClientHandle,
    pub(super) backlog: usize,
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
        let is_queued = this.offer(this.prepare(greeting, device), |endpoint| {
            // SAFETY: The id is locked while its first event is handled. The endpoint now owns it.
            unsafe {
                (*id).context = Arc::as_ptr(&endpoint.id.mailbox).cast_mut().cast();
                (*id).event_handler = Some(Mailbox::handle);
            }
            endpoint.id.raw = RawId(id);
            Object::CmId.count(1);
        });
        if is_queued {
            return 0;
        }
        // SAFETY: Nobody has answered it. The error has the connection manager destroy it.
        unsafe { request::reject(id, &this.reject_data) };
        ECONNREFUSED.to_errno()
    }

    /// # Safety
    ///
    /// `ib_cm` is reporting `event` for a [`Service`].
    pub(super) unsafe extern "C" fn handle_direct(
        id: *mut sys::ib_cm_id,
        event: *const sys::ib_cm_event,
    ) -> c_int {
        // SAFETY: Both are valid during the call. The id has the listening id's context, which is
        // kept until that is destroyed, and that waits for this call.
        let (this, kind) = unsafe { (&*(*id).context.cast::<Self>(), (*event).event) };
        if kind != sys::IB_CM_REQ_RECEIVED {
            // It is the new id of a request for a datagram service, which an error has refused.
            return ECONNREFUSED.to_errno();
        }
        // SAFETY: It is being handled, and is a request.
        let is_queued = this.offer(unsafe { this.prepare_direct(id, event) }, |endpoint| {
            let endpoint = &mut *endpoint.id;
            if let Some(direct) = &mut endpoint.direct {
                // SAFETY: This is its first event, we return 0, and `Id` keeps the mailbox.
                unsafe { direct.adopt(id, &endpoint.mailbox) };
            }
        });
        if is_queued {
            return 0;
        }
        // SAFETY: The id is alive. The error has the connection manager destroy it.
        unsafe { direct::reject(id, &this.reject_data) };
        ECONNREFUSED.to_errno()
    }

    /// # Safety
    ///
    /// `iw_cm` is reporting `event` for a listener of an [`IwarpPort`].
    pub(super) unsafe extern "C" fn handle_iwarp(
        id: *mut sys::iw_cm_id,
        event: *mut sys::iw_cm_event,
    ) -> c_int {
        // SAFETY: Both are valid during the call. The id has the listening id's context, which is
        // kept until that is destroyed, and that waits for this call.
        let (this, device, event) =
            unsafe { (&*(*id).context.cast::<Self>(), (*id).device, &*event) };
        if event.event != sys::IW_CM_EVENT_CONNECT_REQUEST {
            return 0;
        }
        // SAFETY: It is being handled, and is a request.
        let is_queued = this.offer(unsafe { this.prepare_iwarp(device, event) }, |endpoint| {
            let endpoint = &mut *endpoint.id;
            if let Some(iwarp) = &mut endpoint.iwarp {
                // SAFETY: This is its request, we return 0, and `Id` keeps the mailbox.
                unsafe { iwarp.adopt(id, &endpoint.mailbox) };
            }
        });
        if is_queued {
            return 0;
        }
        // SAFETY: The id is alive. The error has `iw_cm` destroy it.
        unsafe { iwarp::reject(id, &this.reject_data) };
        ECONNREFUSED.to_errno()
    }

    /// Queues a request, once `adopt` has given it its id, if there is room.
    fn offer(&self, request: Result<Node<Request>>, adopt: impl FnOnce(&mut Endpoint)) -> bool {
        let mut waiting = self.waiting.lock();
        waiting.wake.wake();
        match request {
            Ok(mut request) if waiting.requests.len() < self.backlog => {
                adopt(&mut request.endpoint);
                waiting.requests.push(request);
                true
            }
            _ => {
                waiting.turned_away += 1;
                false
            }
        }
    }

    /// # Safety
    ///
    /// `event` is being handled for `id`, and is a request.
    unsafe fn prepare_direct(
        &self,
        id: *const sys::ib_cm_id,
        event: *const sys::ib_cm_event,
    ) -> Result<Node<Request>> {
        // SAFETY: For a request the union holds these details, and the private data has that length.
        let (details, said) = unsafe {
            let details = &*(&raw const (*event).param).cast::<sys::ib_cm_req_event_param>();
            (
                details,
                direct::greeting(event, sys::IB_CM_REQ_PRIVATE_DATA_SIZE),
            )
        };
        // SAFETY: The id is alive.
        let (device, service) = unsafe { ((*id).device, u64::from_be((*id).service_id)) };
        if details.qp_type != sys::IB_QPT_RC {
            return Err(EPROTO);
        }
        let greeting = Greeting {
            initiator_depth: details.initiator_depth,
            responder_depth: details.responder_resources,
            ..said
        };
        let mut request = self.prepare(greeting, device)?;
        let device = self.client.device(device).ok_or(ENODEV)?;
        // SAFETY: These are the details of the request that is being handled, on that device.
        request.endpoint.id.arrival = Some(unsafe { Arrival::by_ib_cm(&device, service, details) });
        request.endpoint.id.direct = Some(DirectId::absent(device));
        Ok(request)
    }

    /// # Safety
    ///
    /// `event` is being handled, and is a request.
    unsafe fn prepare_iwarp(
        &self,
        device: *mut sys::ib_device,
        event: &sys::iw_cm_event,
    ) -> Result<Node<Request>> {
        let greeting = Greeting {
            initiator_depth: event.ird,
            responder_depth: event.ord,
            // SAFETY: While the event is handled, its data is null or of the length beside it.
            ..unsafe { Greeting::of_data(event.private_data, event.private_data_len, true) }
        };
        let mut request = self.prepare(greeting, device)?;
        let device = self.client.device(device).ok_or(ENODEV)?;
        request.endpoint.id.arrival = Some(Arrival::by_iw_cm(&device, event));
        request.endpoint.id.iwarp = Some(IwarpId::absent(device));
        Ok(request)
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
/// `id` is null, or only this value destroys it and its context is `queue`.
pub struct Listener {
    id: RawId,
    bound: Option<SocketAddr>,
    queue: Arc<Queue>,
}

impl Listener {
    /// Listens at `wildcard`. Beyond `backlog` waiting requests it rejects with `reject_data`.
    ///
    /// A waiting request holds up the removal of its device, so `wake` must lead to
    /// [`Listener::take_request`]. It fails with `EAFNOSUPPORT` for IPv6 in a kernel without it.
    ///
    /// If TCP has the port when an iWARP device is added, `rdma_cm` gives that device up. So a
    /// long-lived listener should serve iWARP by [`Listener::reserve_iwarp_port`].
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
        // The connection manager would take it, and then give up each iWARP device that comes.
        if wildcard.is_ipv6() && !system::has_ipv6() {
            return Err(EAFNOSUPPORT);
        }
        let mut this = Self::unbound(client, backlog, reject_data, wake)?;
        let context = Arc::as_ptr(&this.queue).cast();
        // SAFETY: `this` keeps the queue until it has destroyed the id.
        let id = unsafe { RawId::new(client, Some(Queue::handle), context) }?;
        this.id = id;
        this.bound = Some(wildcard);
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

    /// As [`Listener::new`], but with no port of its own. It takes only what [`Listener::serve`]
    /// and [`Listener::reserve_iwarp_port`] add.
    pub fn unbound(
        client: &ClientHandle,
        backlog: usize,
        reject_data: &[u8],
        wake: impl Wake,
    ) -> Result<Self> {
        let waiting = Waiting {
            requests: Fifo::new(),
            turned_away: 0,
            wake: KBox::new(wake, GFP_KERNEL)?,
        };
        Ok(Self {
            id: RawId(ptr::null_mut()),
            bound: None,
            queue: Queue::new(client, backlog, PrivateData::new(reject_data)?, waiting)?,
        })
    }

    /// Has it also take the requests for a service id, on every InfiniBand and RoCE device present
    /// and to come, for as long as the result is kept. It sleeps.
    pub fn serve(&self, service: u64) -> Result<Service> {
        Service::new(&self.queue.client, service, self.queue.clone())
    }

    /// Has it also take the requests for a port on iWARP, while there is a demand. It sleeps.
    pub fn reserve_iwarp_port(&self, port: u16) -> Result<IwarpPort> {
        if port == 0 {
            return Err(EINVAL);
        }
        IwarpPort::new(self.queue.clone(), port, self.bound)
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

    /// Gives `answer` the waiting requests that have not been withdrawn, oldest first. After 64 it
    /// leaves the rest to the next run, for which it wakes the protocol.
    pub fn take_requests(&self, mut answer: impl FnMut(Request)) {
        for _ in 0..BUDGET {
            let Some(request) = self.take_request() else {
                return;
            };
            if !request.is_withdrawn() {
                answer(request);
            }
        }
        self.queue.waiting.lock().wake.wake();
    }

    /// How many requests it has rejected by itself since the last call.
    pub fn take_backlog_drops(&self) -> u64 {
        core::mem::take(&mut self.queue.waiting.lock().turned_away)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // SAFETY: It is ours by the invariant.
        unsafe { self.id.destroy() };
    }
}
