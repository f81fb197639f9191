// SPDX-License-Identifier: GPL-2.0

//! Wraps `struct ib_cm_id`, for protocols that have service ids of their own on InfiniBand and RoCE.
//!
//! C header: [`include/rdma/ib_cm.h`](srctree/include/rdma/ib_cm.h)
//!
//! `rdma_cm` would choose the service id itself, and put its own header in the private data.

use super::conn_param::{ConnParam, PeerConnParam};
use super::event::Event;
use super::event_queue::EventQueue;
use super::private_data::{self, PrivateData};
use super::rdma_cm::RdmaCmId;
use crate::device::Device;
use crate::testing::Object;
use core::ptr;
use kernel::error::{from_err_ptr, to_result};
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel_ext::system::random;

/// A REQ or a REP is sent again after about a second: 4.096 µs times 2 to this power.
const CM_RESPONSE_TIMEOUT: u8 = 18;
const MAX_CM_RETRIES: u8 = 15;
const PSN_MASK: u32 = 0x00ff_ffff;

/// Dropping it sleeps, and waits for a running handler.
///
/// # Invariants
///
/// `raw` is a live id on `device` that only this value destroys. Its context is `_context`, which
/// suits its handler.
pub(super) struct IbCmId {
    raw: *mut sys::ib_cm_id,
    /// The PSN that the peer is to give its first packet.
    starting_psn: u32,
    device: Device,
    _context: Arc<dyn Send + Sync>,
}

// SAFETY: `raw` may be used and destroyed from any thread.
unsafe impl Send for IbCmId {}
// SAFETY: `ib_cm` locks `raw` in each of its calls.
unsafe impl Sync for IbCmId {}

impl IbCmId {
    /// # Safety
    ///
    /// `raw`, `device` and `context` meet the type's invariant.
    unsafe fn from_raw(
        raw: *mut sys::ib_cm_id,
        device: Device,
        context: Arc<dyn Send + Sync>,
    ) -> Self {
        Object::CmId.count(1);
        // INVARIANT: The caller guarantees it.
        Self {
            raw,
            starting_psn: random() as u32 & PSN_MASK,
            device,
            _context: context,
        }
    }

    /// # Safety
    ///
    /// `handler` expects the value in `context`, and returns 0 for this id.
    unsafe fn new(
        device: Device,
        handler: sys::ib_cm_handler,
        context: Arc<dyn Send + Sync>,
    ) -> Result<Self> {
        let raw_context = Arc::as_ptr(&context).cast_mut().cast();
        // SAFETY: A `Device` is registered. `raw_context` suits `handler` (caller's guarantee), and
        // the result holds it until the id is destroyed.
        let raw = unsafe { sys::ib_create_cm_id(device.raw(), handler, raw_context) };
        let raw = from_err_ptr(raw)?;
        // SAFETY: `raw` is a new id on `device`, with `context`.
        Ok(unsafe { Self::from_raw(raw, device, context) })
    }

    /// Creates an id whose events go to `events`.
    pub(super) fn with_events(device: Device, events: &Arc<EventQueue>) -> Result<Self> {
        // SAFETY: `handle_event` expects an `EventQueue`, and returns 0.
        unsafe { Self::new(device, Some(handle_event), events.clone()) }
    }

    /// Takes over the new id of a REQ, whose later events go to `events`.
    ///
    /// # Safety
    ///
    /// `raw` is on `device`. Its `IB_CM_REQ_RECEIVED` is being handled, and that handler will return 0.
    pub(super) unsafe fn adopt(
        raw: *mut sys::ib_cm_id,
        device: Device,
        events: &Arc<EventQueue>,
    ) -> Self {
        // SAFETY: `raw` is live, and `ib_cm` handles the events of an id one at a time.
        unsafe {
            (*raw).context = Arc::as_ptr(events).cast_mut().cast();
            (*raw).cm_handler = Some(handle_event);
        }
        // SAFETY: A handler that returns 0 leaves `raw` to us, and it now has `events` as its context.
        unsafe { Self::from_raw(raw, device, events.clone()) }
    }

    /// Listens for a service id on one device.
    ///
    /// # Safety
    ///
    /// `handler` expects the value in `context`. Each request is for a new id that inherits both,
    /// and `handler` adopts that id or has it destroyed.
    pub(super) unsafe fn listen(
        device: Device,
        service_id: u64,
        handler: sys::ib_cm_handler,
        context: Arc<dyn Send + Sync>,
    ) -> Result<Self> {
        // SAFETY: `handler` expects `context` (caller's guarantee). A listening id has no event of
        // its own.
        let this = unsafe { Self::new(device, handler, context) }?;
        // SAFETY: `this.raw` is live (type invariant), and its handler takes requests.
        to_result(unsafe { sys::ib_cm_listen(this.raw, service_id.to_be()) })?;
        Ok(this)
    }

    pub(super) fn device(&self) -> &Device {
        &self.device
    }

    /// Sends a REQ along the route that an `rdma_cm` id of the same device has resolved.
    pub(super) fn send_req(&self, routed: &RdmaCmId, service_id: u64, param: &ConnParam) -> Result {
        let locked = routed.lock();
        let route = locked.route();
        if route.num_pri_alt_paths == 0 || routed.device() != self.device.raw() {
            return Err(EINVAL);
        }
        let common = param.as_raw();
        let mut req = sys::ib_cm_req_param {
            primary_path: route.path_rec,
            primary_path_inbound: route.path_rec_inbound,
            primary_path_outbound: route.path_rec_outbound,
            ppath_sgid_attr: route.addr.dev_addr.sgid_attr,
            service_id: service_id.to_be(),
            qp_num: common.qp_num,
            qp_type: sys::IB_QPT_RC,
            starting_psn: self.starting_psn,
            private_data: common.private_data,
            private_data_len: common.private_data_len,
            responder_resources: common.responder_resources,
            initiator_depth: common.initiator_depth,
            remote_cm_response_timeout: CM_RESPONSE_TIMEOUT,
            local_cm_response_timeout: CM_RESPONSE_TIMEOUT,
            retry_count: common.retry_count,
            rnr_retry_count: common.rnr_retry_count,
            max_cm_retries: MAX_CM_RETRIES,
            // SAFETY: The other fields are integers and pointers, and zero leaves each unused.
            ..unsafe { core::mem::zeroed() }
        };
        // SAFETY: `self.raw` is live (type invariant). `req` points into `param` and into the locked
        // route, which is on this device, and both are copied during the call.
        to_result(unsafe { sys::ib_send_cm_req(self.raw, &mut req) })
    }

    pub(super) fn send_rep(&self, param: &ConnParam) -> Result {
        let common = param.as_raw();
        let mut rep = sys::ib_cm_rep_param {
            qp_num: common.qp_num,
            starting_psn: self.starting_psn,
            private_data: common.private_data,
            private_data_len: common.private_data_len,
            responder_resources: common.responder_resources,
            initiator_depth: common.initiator_depth,
            rnr_retry_count: common.rnr_retry_count,
            // SAFETY: The other fields are integers, and zero leaves each unused.
            ..unsafe { core::mem::zeroed() }
        };
        // SAFETY: `self.raw` is live (type invariant), and the data is copied during the call.
        to_result(unsafe { sys::ib_send_cm_rep(self.raw, &mut rep) })
    }

    pub(super) fn send_rtu(&self) -> Result {
        // SAFETY: `self.raw` is live (type invariant), and `ib_cm` checks its state.
        to_result(unsafe { sys::ib_send_cm_rtu(self.raw, ptr::null(), 0) })
    }

    pub(super) fn send_rej(&self, data: &[u8]) {
        // SAFETY: `self.raw` is live (type invariant).
        unsafe { send_rej(self.raw, data) };
    }

    /// Fills in what a QP needs to reach `attr.qp_state`.
    pub(super) fn init_qp_attr(&self, attr: &mut sys::ib_qp_attr, mask: &mut c_int) -> Result {
        // SAFETY: `self.raw` is live (type invariant), and `ib_cm` checks its state.
        to_result(unsafe { sys::ib_cm_init_qp_attr(self.raw, attr, mask) })?;
        // `ib_cm` does not know our starting PSN before the REP, which is sent after the QP is ready.
        attr.rq_psn = self.starting_psn;
        Ok(())
    }
}

impl Drop for IbCmId {
    fn drop(&mut self) {
        // SAFETY: Only this value destroys `self.raw` (type invariant).
        unsafe { sys::ib_destroy_cm_id(self.raw) };
        Object::CmId.count(-1);
    }
}

/// Rejects a REQ. If that fails, destroying the id still rejects it.
///
/// # Safety
///
/// `id` is live.
pub(super) unsafe fn send_rej(id: *mut sys::ib_cm_id, data: &[u8]) {
    let (start, len) = private_data::as_raw(data);
    let reason = sys::IB_CM_REJ_CONSUMER_DEFINED;
    // SAFETY: `id` is live (caller's guarantee), `ib_cm` checks its state, and `data` is copied during
    // the call.
    unsafe { sys::ib_send_cm_rej(id, reason, ptr::null_mut(), 0, start, len) };
}

/// What the peer said.
///
/// # Safety
///
/// `event` is being handled, and its kind of message has `len` bytes of private data.
pub(super) unsafe fn peer_param(event: &sys::ib_cm_event, len: u32) -> PeerConnParam {
    // SAFETY: `len` bytes are readable while `event` is handled (caller's guarantee).
    let data = unsafe { PrivateData::from_raw(event.private_data, len as u8) };
    PeerConnParam::new(data, false)
}

/// # Safety
///
/// `ib_cm` is reporting `event` for `id`, whose context is an [`EventQueue`].
unsafe extern "C" fn handle_event(id: *mut sys::ib_cm_id, event: *const sys::ib_cm_event) -> c_int {
    // SAFETY: `id` is live during the call, and its `IbCmId` holds the queue until it is destroyed.
    let events = unsafe { &*(*id).context.cast::<EventQueue>() };
    // SAFETY: `event` is valid during the call.
    let event = unsafe { &*event };
    let timed_out = ETIMEDOUT.to_errno();
    match event.event {
        sys::IB_CM_REP_RECEIVED => {
            // SAFETY: `event` is being handled, and this is the length for a REP.
            events.set_answer(unsafe { peer_param(event, sys::IB_CM_REP_PRIVATE_DATA_SIZE) });
            events.push(Event::Replied, 0);
        }
        sys::IB_CM_REJ_RECEIVED => {
            // SAFETY: `event` is being handled, and this is the length for a REJ.
            events.set_answer(unsafe { peer_param(event, sys::IB_CM_REJ_PRIVATE_DATA_SIZE) });
            // SAFETY: For a REJ the union `param` holds an `ib_cm_rej_event_param`.
            let rej = unsafe { &*(&raw const event.param).cast::<sys::ib_cm_rej_event_param>() };
            events.push(Event::Rejected, rej.reason as i32);
        }
        sys::IB_CM_RTU_RECEIVED | sys::IB_CM_USER_ESTABLISHED => events.push(Event::Established, 0),
        sys::IB_CM_REQ_ERROR | sys::IB_CM_REP_ERROR => events.push(Event::Unreachable, timed_out),
        sys::IB_CM_DREQ_ERROR => events.push(Event::Disconnected, timed_out),
        sys::IB_CM_DREQ_RECEIVED | sys::IB_CM_DREP_RECEIVED => events.push(Event::Disconnected, 0),
        sys::IB_CM_TIMEWAIT_EXIT => events.push(Event::TimewaitExit, 0),
        // An MRA, or a request for an alternate path, needs no answer from us.
        _ => {}
    }
    0
}
