// SPDX-License-Identifier: GPL-2.0

//! The requests that wait for a listener's protocol, and the three CMs' handlers that queue them.
//!
//! Each handler first prepares all that can fail, and adopts the request's id only as it queues the
//! request. Otherwise it rejects and returns an error, and the CM destroys the id.

use super::conn_param::PeerConnParam;
use super::endpoint::Endpoint;
use super::event::Wake;
use super::event_queue::EventQueue;
use super::ib_cm::{self, IbCmId};
use super::id::CmId;
use super::iw_cm::{self, IwCmId};
use super::private_data::PrivateData;
use super::rdma_cm::{self, RdmaCmId};
use super::req_info::ReqInfo;
use super::request::Request;
use crate::client::handle::ClientHandle;
use crate::device::Device;
use crate::testing::Step;
use core::net::SocketAddr;
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel_ext::fifo::{Fifo, Node};
use kernel_ext::lock::BhLock;
use kernel_ext::netns::NetNs;
use kernel_ext::new_bh_lock;

struct State {
    requests: Fifo<Request>,
    is_closed: bool,
    backlog_drops: u64,
    wake: KBox<dyn Wake>,
}

#[pin_data]
pub(super) struct RequestQueue {
    client: ClientHandle,
    backlog: usize,
    reject_data: PrivateData,
    #[pin]
    state: BhLock<State>,
}

impl RequestQueue {
    pub(super) fn new(
        client: &ClientHandle,
        backlog: usize,
        reject_data: PrivateData,
        wake: KBox<dyn Wake>,
    ) -> Result<Arc<Self>> {
        let state = State {
            requests: Fifo::new(),
            is_closed: false,
            backlog_drops: 0,
            wake,
        };
        let queue = pin_init!(Self {
            client: client.clone(),
            backlog,
            reject_data,
            state <- new_bh_lock!(state, c"rdma_ulp::RequestQueue"),
        });
        Arc::pin_init(queue, GFP_KERNEL)
    }

    pub(super) fn client(&self) -> &ClientHandle {
        &self.client
    }

    pub(super) fn pop(&self) -> Option<Request> {
        self.state.lock().requests.pop().map(Node::into_inner)
    }

    /// Rejects the waiting requests and all later ones.
    pub(super) fn close(&self) {
        self.state.lock().is_closed = true;
        while self.pop().is_some() {}
    }

    pub(super) fn wake(&self) {
        self.state.lock().wake.wake();
    }

    pub(super) fn take_backlog_drops(&self) -> u64 {
        core::mem::take(&mut self.state.lock().backlog_drops)
    }

    /// Listens through `rdma_cm`, on every device of `node_type`, in the first network namespace.
    pub(super) fn listen_rdma_cm(
        this: &Arc<Self>,
        wildcard: SocketAddr,
        node_type: u8,
    ) -> Result<RdmaCmId> {
        let handler: sys::rdma_cm_event_handler = Some(Self::handle_rdma_cm);
        let netns = NetNs::init();
        // SAFETY: `handle_rdma_cm` expects a `RequestQueue`, and returns 0 for the listening id.
        let mut id = unsafe { RdmaCmId::new(&this.client, &netns, handler, Some(this.clone())) }?;
        id.restrict_node_type(node_type)?;
        id.bind_family(wildcard)?;
        // SAFETY: `handle_rdma_cm` adopts each request's id, or has it destroyed.
        unsafe { id.listen(this.backlog.try_into()?) }?;
        Ok(id)
    }

    /// Listens through `ib_cm`, on one device.
    pub(super) fn listen_ib_cm(
        this: &Arc<Self>,
        device: &Device,
        service_id: u64,
    ) -> Result<IbCmId> {
        // SAFETY: `handle_ib_cm` expects a `RequestQueue`, and adopts each request's id or has it
        // destroyed.
        unsafe {
            IbCmId::listen(
                device.clone(),
                service_id,
                Some(Self::handle_ib_cm),
                this.clone(),
            )
        }
    }

    /// Listens through `iw_cm`, on one device.
    pub(super) fn listen_iw_cm(
        this: &Arc<Self>,
        device: &Device,
        wildcard: SocketAddr,
    ) -> Result<IwCmId> {
        let backlog = this.backlog.try_into()?;
        // SAFETY: `handle_iw_cm` expects a `RequestQueue`, and returns 0 for the listening id. It
        // adopts each request's id, or has it destroyed.
        unsafe {
            IwCmId::listen(
                device.clone(),
                wildcard,
                backlog,
                Some(Self::handle_iw_cm),
                this.clone(),
            )
        }
    }

    /// Makes a request that lacks only its id.
    fn prepare(&self, peer: PeerConnParam, device: *mut sys::ib_device) -> Result<Node<Request>> {
        Step::Connect.check()?;
        let mut endpoint = Endpoint::new(&self.client, Some(peer))?;
        endpoint.watch_removal(device)?;
        Node::new(Request::new(endpoint), GFP_KERNEL)
    }

    /// Queues a prepared request if there is room, and only then calls `adopt` for its id. Returns
    /// whether it did. The protocol is woken either way, so that it can count the drop.
    fn offer<X>(
        &self,
        prepared: Result<(Node<Request>, X)>,
        adopt: impl FnOnce(X, &Arc<EventQueue>) -> CmId,
    ) -> bool {
        let mut state = self.state.lock();
        state.wake.wake();
        if !state.is_closed && state.requests.len() < self.backlog {
            if let Ok((mut request, details)) = prepared {
                let endpoint = request.endpoint_mut();
                endpoint.set_id(adopt(details, endpoint.events()));
                state.requests.push(request);
                return true;
            }
        }
        state.backlog_drops += 1;
        false
    }

    /// # Safety
    ///
    /// `rdma_cm` is reporting `event` for `id`, whose context is a [`RequestQueue`].
    unsafe extern "C" fn handle_rdma_cm(
        id: *mut sys::rdma_cm_id,
        event: *mut sys::rdma_cm_event,
    ) -> c_int {
        // SAFETY: `id` is live during the call. The listening id holds the queue until it is
        // destroyed, which waits for this call.
        let this = unsafe { &*(*id).context.cast::<Self>() };
        // SAFETY: `event` is valid during the call.
        let event = unsafe { &*event };
        if event.event != sys::RDMA_CM_EVENT_CONNECT_REQUEST {
            return 0;
        }
        // SAFETY: `event` is being handled for `id`, and reports a request.
        let peer = unsafe { rdma_cm::peer_param(id, event) };
        // SAFETY: `id` is live during the call.
        let prepared = this.prepare(peer, unsafe { (*id).device });
        let is_queued = this.offer(prepared.map(|request| (request, ())), |(), events| {
            // SAFETY: The request of `id` is being handled, and once it is queued we return 0.
            CmId::Rdma(unsafe { RdmaCmId::adopt(id, events) })
        });
        if is_queued {
            return 0;
        }
        // SAFETY: `id` was not adopted, so it is live until we return.
        unsafe { rdma_cm::reject(id, &this.reject_data) };
        ECONNREFUSED.to_errno()
    }

    /// # Safety
    ///
    /// `ib_cm` is reporting `event` for `id`, whose context is a [`RequestQueue`].
    unsafe extern "C" fn handle_ib_cm(
        id: *mut sys::ib_cm_id,
        event: *const sys::ib_cm_event,
    ) -> c_int {
        // SAFETY: `id` is live during the call. The listening id holds the queue until it is
        // destroyed, which waits for this call.
        let this = unsafe { &*(*id).context.cast::<Self>() };
        // SAFETY: `event` is valid during the call.
        let event = unsafe { &*event };
        if event.event != sys::IB_CM_REQ_RECEIVED {
            // The only other event is a SIDR request, for a datagram service. It has a new id too.
            return ECONNREFUSED.to_errno();
        }
        // SAFETY: `event` is being handled for `id`, and reports a REQ.
        let prepared = unsafe { this.prepare_ib_cm(id, event) };
        let is_queued = this.offer(prepared, |(device, req), events| {
            // SAFETY: `id` is on `device`. Its REQ is being handled, and once it is queued we return 0.
            let id = unsafe { IbCmId::adopt(id, device, events) };
            CmId::IbPassive { id, req }
        });
        if is_queued {
            return 0;
        }
        // SAFETY: `id` was not adopted, so it is live until we return.
        unsafe { ib_cm::send_rej(id, &this.reject_data) };
        ECONNREFUSED.to_errno()
    }

    /// # Safety
    ///
    /// `event` is being handled for `id`, and reports a REQ.
    unsafe fn prepare_ib_cm(
        &self,
        id: *const sys::ib_cm_id,
        event: &sys::ib_cm_event,
    ) -> Result<(Node<Request>, (Device, ReqInfo))> {
        // SAFETY: For a REQ the union `param` holds an `ib_cm_req_event_param`.
        let param = unsafe { &*(&raw const event.param).cast::<sys::ib_cm_req_event_param>() };
        if param.qp_type != sys::IB_QPT_RC {
            return Err(EPROTO);
        }
        // SAFETY: `event` is being handled, and this is the length for a REQ.
        let peer = unsafe { ib_cm::peer_param(event, sys::IB_CM_REQ_PRIVATE_DATA_SIZE) };
        let peer = peer.with_depths(param.initiator_depth, param.responder_resources);
        // SAFETY: `id` is live while its event is handled.
        let device = unsafe { (*id).device };
        // SAFETY: `id` is live while its event is handled.
        let service_id = u64::from_be(unsafe { (*id).service_id });
        let request = self.prepare(peer, device)?;
        let device = self.client.device(device).ok_or(ENODEV)?;
        // SAFETY: `param` is of the REQ that is being handled, on `device`.
        let req = unsafe { ReqInfo::from_ib_cm(&device, service_id, param) };
        Ok((request, (device, req)))
    }

    /// # Safety
    ///
    /// `iw_cm` is reporting `event` for `id`, whose context is a [`RequestQueue`].
    unsafe extern "C" fn handle_iw_cm(
        id: *mut sys::iw_cm_id,
        event: *mut sys::iw_cm_event,
    ) -> c_int {
        // SAFETY: `id` is live during the call. The listening id holds the queue until it is
        // destroyed, which waits for this call.
        let this = unsafe { &*(*id).context.cast::<Self>() };
        // SAFETY: `event` is valid during the call.
        let event = unsafe { &*event };
        if event.event != sys::IW_CM_EVENT_CONNECT_REQUEST {
            return 0;
        }
        // SAFETY: `id` is live during the call, and `event` is being handled for it.
        let prepared = unsafe { this.prepare_iw_cm((*id).device, event) };
        let is_queued = this.offer(prepared, |(device, req), events| {
            // SAFETY: `id` is on `device`. Its request is being handled, and once it is queued we
            // return 0.
            let id = unsafe { IwCmId::adopt(id, device, events) };
            CmId::IwPassive { id, req }
        });
        if is_queued {
            return 0;
        }
        // SAFETY: `id` was not adopted, so it is live until we return.
        unsafe { iw_cm::reject(id, &this.reject_data) };
        ECONNREFUSED.to_errno()
    }

    /// # Safety
    ///
    /// `event` is being handled, and reports a request on `device`.
    unsafe fn prepare_iw_cm(
        &self,
        device: *mut sys::ib_device,
        event: &sys::iw_cm_event,
    ) -> Result<(Node<Request>, (Device, ReqInfo))> {
        // SAFETY: While `event` is handled, its data is null or of the length beside it.
        let data = unsafe { PrivateData::from_raw(event.private_data, event.private_data_len) };
        let peer = PeerConnParam::new(data, true).with_depths(event.ird, event.ord);
        let request = self.prepare(peer, device)?;
        let device = self.client.device(device).ok_or(ENODEV)?;
        let req = ReqInfo::from_iw_cm(&device, event);
        Ok((request, (device, req)))
    }
}
