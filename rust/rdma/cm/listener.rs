// SPDX-License-Identifier: GPL-2.0

//! The public handle of the passive side. Wraps a listening `struct rdma_cm_id`.
//!
//! C header: [`include/rdma/rdma_cm.h`](srctree/include/rdma/rdma_cm.h)

use super::event::Wake;
use super::iwarp_port::IwarpPort;
use super::private_data::PrivateData;
use super::rdma_cm::RdmaCmId;
use super::request::Request;
use super::request_queue::RequestQueue;
use super::service::Service;
use crate::client::handle::ClientHandle;
use core::net::SocketAddr;
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel_ext::system;

/// The requests that one run of a protocol's worker takes.
const BUDGET: usize = 64;

/// The devices on which a [`Listener`] listens at its port.
#[doc(alias = "rdma_restrict_node_type")]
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

/// A queue of connect requests, from devices present and to come. Dropping it sleeps.
///
/// Requests reach it from up to three sources: the port of [`Listener::new`], the service ids of
/// [`Listener::serve`], and the ports of [`Listener::reserve_iwarp_port`]. The ports are those of
/// the first network namespace. A service id is a device's, so its requests can be for any
/// namespace, which [`Request::ingress_between`] tells.
#[doc(alias = "rdma_listen")]
pub struct Listener {
    /// Its own listening id, and where that is bound.
    bound: Option<(RdmaCmId, SocketAddr)>,
    queue: Arc<RequestQueue>,
}

impl Listener {
    /// Listens at `wildcard`, which is a port of every address of one family. It sleeps.
    ///
    /// While `backlog` requests are waiting, it rejects more with `reject_data`. A waiting request
    /// holds up the removal of its device, so `wake` must lead to [`Listener::take_request`].
    ///
    /// If TCP has the port when an iWARP device is added, `rdma_cm` gives that device up. It does
    /// the same with an erdma device if the wildcard is IPv6's. So a long-lived listener should
    /// serve iWARP through [`Listener::reserve_iwarp_port`].
    ///
    /// # Errors
    ///
    /// - `EINVAL`: the address is not a wildcard.
    /// - `EAFNOSUPPORT`: it is IPv6's, and the kernel has no IPv6.
    /// - `EADDRINUSE`: the port is taken.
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
        // `rdma_cm` would take the address, and then give up each iWARP device that comes.
        if wildcard.is_ipv6() && !system::has_ipv6() {
            return Err(EAFNOSUPPORT);
        }
        let node_type = match fabrics {
            Fabrics::All => sys::RDMA_NODE_UNSPECIFIED,
            Fabrics::InfiniBand => sys::RDMA_NODE_IB_CA,
            Fabrics::Iwarp => sys::RDMA_NODE_RNIC,
        };
        let mut this = Self::unbound(client, backlog, reject_data, wake)?;
        let id = RequestQueue::listen_rdma_cm(&this.queue, wildcard, node_type as u8)?;
        this.bound = Some((id, wildcard));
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
        let wake = KBox::new(wake, GFP_KERNEL)?;
        Ok(Self {
            bound: None,
            queue: RequestQueue::new(client, backlog, PrivateData::new(reject_data)?, wake)?,
        })
    }

    /// Also takes the requests for a service id, on every InfiniBand and RoCE device, for as long as
    /// the result is kept. It fails with `EADDRINUSE` if the id is taken. It sleeps.
    #[doc(alias = "ib_cm_listen")]
    pub fn serve(&self, service: u64) -> Result<Service> {
        Service::new(self.queue.clone(), service)
    }

    /// Also takes the requests for a port on every iWARP device, while there is a
    /// [demand](IwarpPort::demand). It sleeps.
    #[doc(alias = "iw_cm_listen")]
    pub fn reserve_iwarp_port(&self, port: u16) -> Result<IwarpPort> {
        if port == 0 {
            return Err(EINVAL);
        }
        let bound = self.bound.as_ref().map(|&(_, address)| address);
        IwarpPort::new(self.queue.clone(), port, bound)
    }

    /// The oldest waiting request.
    pub fn take_request(&self) -> Option<Request> {
        self.queue.pop()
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
        self.queue.wake();
    }

    /// How many requests the listener has rejected by itself since the last call, for a full backlog
    /// or a lack of memory.
    pub fn take_backlog_drops(&self) -> u64 {
        self.queue.take_backlog_drops()
    }
}

impl Drop for Listener {
    /// A [`Service`] may outlive it. Requests that nobody can take would hold their devices and
    /// their namespaces.
    fn drop(&mut self) {
        self.queue.close();
    }
}
