// SPDX-License-Identifier: GPL-2.0

//! Wraps the passive side's `struct iw_cm_id`.
//!
//! C header: [`include/rdma/iw_cm.h`](srctree/include/rdma/iw_cm.h)
//!
//! `rdma_cm` cannot listen on one device only, and gives a new device up for good if one of its
//! listeners fails there (`cma_add_one()`, Linux 7.3.8). So an [`IwarpPort`](super::IwarpPort) goes
//! to `iw_cm` itself.

use super::conn_param::ConnParam;
use super::event::Event;
use super::event_queue::EventQueue;
use super::private_data;
use crate::device::Device;
use crate::testing::Object;
use crate::workarounds::siw_listener::ListenerGuard;
use core::net::SocketAddr;
use kernel::error::{from_err_ptr, to_result};
use kernel::prelude::*;
use kernel::sync::Arc;
use sys::RawAddress;

/// Dropping it sleeps, and waits for a running handler.
///
/// # Invariants
///
/// `raw` is a live id on `device` that only this value destroys. Its context is `_context`, which
/// suits its handler.
pub(super) struct IwCmId {
    raw: *mut sys::iw_cm_id,
    /// Before `device`, which keeps the driver loaded for it.
    guard: Option<ListenerGuard>,
    device: Device,
    _context: Arc<dyn Send + Sync>,
}

// SAFETY: `raw` may be used and destroyed from any thread.
unsafe impl Send for IwCmId {}
// SAFETY: `iw_cm` locks `raw` in each of its calls.
unsafe impl Sync for IwCmId {}

impl IwCmId {
    /// Listens on one device, for one address family.
    ///
    /// # Safety
    ///
    /// `handler` expects the value in `context`, and returns 0 for this id. Each request is for a new
    /// id that inherits both, and `handler` adopts that id or has it destroyed.
    pub(super) unsafe fn listen(
        device: Device,
        wildcard: SocketAddr,
        backlog: c_int,
        handler: sys::iw_cm_handler,
        context: Arc<dyn Send + Sync>,
    ) -> Result<Self> {
        let raw_context = Arc::as_ptr(&context).cast_mut().cast();
        // SAFETY: A `Device` is registered. `raw_context` suits `handler` (caller's guarantee), and
        // the result holds it until the id is destroyed.
        let raw = unsafe { sys::iw_create_cm_id(device.raw(), handler, raw_context) };
        let raw = from_err_ptr(raw)?;
        Object::CmId.count(1);
        // INVARIANT: `raw` is a new id on `device`, with `context`.
        let mut this = Self {
            raw,
            guard: None,
            device,
            _context: context,
        };
        // SAFETY: `raw` is new, so nothing else uses it. A `sockaddr_storage` has room for a
        // `RawAddress`.
        unsafe {
            let local = (&raw mut (*raw).local_addr).cast::<RawAddress>();
            local.write_unaligned(RawAddress::new(wildcard));
            (*raw).set_afonly(true);
        }
        // SAFETY: `raw` is live until `this` is dropped, and its handler takes requests.
        to_result(unsafe { sys::iw_cm_listen(raw, backlog) })?;
        // SAFETY: `raw` is on `this.device`, and now listens at `wildcard`.
        this.guard = unsafe { ListenerGuard::new(raw, &this.device, wildcard.port()) };
        Ok(this)
    }

    /// Takes over the new id of a request, whose later events go to `events`.
    ///
    /// # Safety
    ///
    /// `raw` is on `device`. Its `IW_CM_EVENT_CONNECT_REQUEST` is being handled, and that handler
    /// will return 0.
    pub(super) unsafe fn adopt(
        raw: *mut sys::iw_cm_id,
        device: Device,
        events: &Arc<EventQueue>,
    ) -> Self {
        // SAFETY: `raw` is live, and has no other event before it is accepted.
        unsafe {
            (*raw).context = Arc::as_ptr(events).cast_mut().cast();
            (*raw).cm_handler = Some(handle_event);
        }
        Object::CmId.count(1);
        // INVARIANT: A handler that returns 0 leaves `raw` to us, and it now has this context.
        Self {
            raw,
            guard: None,
            device,
            _context: events.clone(),
        }
    }

    pub(super) fn device(&self) -> &Device {
        &self.device
    }

    pub(super) fn accept(&self, param: &ConnParam) -> Result {
        let common = param.as_raw();
        let mut reply = sys::iw_cm_conn_param {
            private_data: common.private_data,
            private_data_len: common.private_data_len.into(),
            ord: common.initiator_depth.into(),
            ird: common.responder_resources.into(),
            qpn: common.qp_num,
        };
        // SAFETY: `self.raw` is live (type invariant), and the data is copied during the call.
        to_result(unsafe { sys::iw_cm_accept(self.raw, &mut reply) })
    }

    pub(super) fn reject(&self, data: &[u8]) {
        // SAFETY: `self.raw` is live (type invariant).
        unsafe { reject(self.raw, data) };
    }

    /// Fills in what a QP on `port` needs to reach `attr.qp_state`.
    pub(super) fn init_qp_attr(
        &self,
        port: u32,
        attr: &mut sys::ib_qp_attr,
        mask: &mut c_int,
    ) -> Result {
        // SAFETY: `self.raw` is live (type invariant), and `iw_cm` checks its state.
        to_result(unsafe { sys::iw_cm_init_qp_attr(self.raw, attr, mask) })?;
        attr.port_num = port;
        *mask |= sys::IB_QP_PORT as c_int;
        Ok(())
    }
}

impl Drop for IwCmId {
    fn drop(&mut self) {
        // SAFETY: Only this value destroys `self.raw` (type invariant).
        unsafe { sys::iw_destroy_cm_id(self.raw) };
        Object::CmId.count(-1);
    }
}

/// Rejects a request. If that fails, destroying the id still rejects it.
///
/// # Safety
///
/// `id` is live.
pub(super) unsafe fn reject(id: *mut sys::iw_cm_id, data: &[u8]) {
    let (start, len) = private_data::as_raw(data);
    // SAFETY: `id` is live (caller's guarantee), `iw_cm` checks its state, and `data` is copied during
    // the call.
    unsafe { sys::iw_cm_reject(id, start, len) };
}

/// # Safety
///
/// `iw_cm` is reporting `event` for `id`, whose context is an [`EventQueue`].
unsafe extern "C" fn handle_event(id: *mut sys::iw_cm_id, event: *mut sys::iw_cm_event) -> c_int {
    // SAFETY: `id` is live during the call, and its `IwCmId` holds the queue until it is destroyed.
    let events = unsafe { &*(*id).context.cast::<EventQueue>() };
    // SAFETY: `event` is valid during the call.
    let event = unsafe { &*event };
    match event.event {
        sys::IW_CM_EVENT_ESTABLISHED => events.push(Event::Established, event.status),
        sys::IW_CM_EVENT_CLOSE => events.push(Event::Disconnected, event.status),
        _ => {}
    }
    0
}
