// SPDX-License-Identifier: GPL-2.0

//! Wraps the passive side's `struct iw_cm_id`. C header: `include/rdma/iw_cm.h`.
//!
//! `rdma_cm` cannot listen on one device only, and gives a new device up for good if one of its
//! listeners fails there. So an [`IwarpPort`](super::IwarpPort) goes to `iw_cm` itself.

use super::endpoint::Proposal;
use super::mailbox::{Event, Mailbox};
use crate::testing::Object;
use crate::Device;
use core::net::SocketAddr;
use core::ptr;
use kernel::error::{from_err_ptr, to_result};
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel_ext::address::RawAddress;

/// # Invariants
///
/// `raw` is null, or an id on `device` that only this value destroys.
pub(super) struct IwarpId {
    raw: *mut sys::iw_cm_id,
    pub(super) device: Device,
}

// SAFETY: Any thread may use an id.
unsafe impl Send for IwarpId {}
// SAFETY: `iw_cm` does its own locking.
unsafe impl Sync for IwarpId {}

impl IwarpId {
    /// A place for one, whose calls fail until [`IwarpId::adopt`].
    pub(super) fn absent(device: Device) -> Self {
        Self {
            raw: ptr::null_mut(),
            device,
        }
    }

    /// Listens on one device, for one family.
    ///
    /// # Safety
    ///
    /// `context` suits `handler` until the result is dropped.
    pub(super) unsafe fn listen(
        device: Device,
        wildcard: SocketAddr,
        backlog: c_int,
        handler: sys::iw_cm_handler,
        context: *const c_void,
    ) -> Result<Self> {
        // SAFETY: A `Device` is registered, and the caller vouches for the rest.
        let raw = unsafe { sys::iw_create_cm_id(device.raw(), handler, context.cast_mut()) };
        let this = Self {
            raw: from_err_ptr(raw)?,
            device,
        };
        Object::CmId.count(1);
        // SAFETY: The id is new, so nothing else uses it. A `sockaddr_storage` has room for a
        // `RawAddress`.
        unsafe {
            let local = (&raw mut (*raw).local_addr).cast::<RawAddress>();
            local.write_unaligned(RawAddress::new(wildcard));
            (*raw).set_afonly(true);
        }
        // SAFETY: `raw` is live until `this` is dropped.
        to_result(unsafe { sys::iw_cm_listen(raw, backlog) }).map(|()| this)
    }

    /// Takes over the id of a request.
    ///
    /// # Safety
    ///
    /// The request of `raw`, which is on our device, is being handled, and the handler will return
    /// 0. This value has no id, and `mailbox` outlives it.
    pub(super) unsafe fn adopt(&mut self, raw: *mut sys::iw_cm_id, mailbox: &Arc<Mailbox>) {
        // SAFETY: The id has no other event before it is accepted.
        unsafe {
            (*raw).context = Arc::as_ptr(mailbox).cast_mut().cast();
            (*raw).cm_handler = Some(handle);
        }
        self.raw = raw;
        Object::CmId.count(1);
    }

    fn id(&self) -> Result<*mut sys::iw_cm_id> {
        (!self.raw.is_null()).then_some(self.raw).ok_or(EINVAL)
    }

    pub(super) fn accept(&self, proposal: &Proposal) -> Result {
        let common = proposal.raw();
        let mut reply = sys::iw_cm_conn_param {
            private_data: common.private_data,
            private_data_len: common.private_data_len.into(),
            ord: common.initiator_depth.into(),
            ird: common.responder_resources.into(),
            qpn: common.qp_num,
        };
        // SAFETY: The id is live (type invariant), and the data is copied during the call.
        to_result(unsafe { sys::iw_cm_accept(self.id()?, &mut reply) })
    }

    pub(super) fn reject(&self, data: &[u8]) {
        if let Ok(id) = self.id() {
            // SAFETY: The id is live (type invariant).
            unsafe { reject(id, data) };
        }
    }

    /// Fills in what a QP on `port` needs to reach the state in `attributes`.
    pub(super) fn describe(
        &self,
        port: u32,
        attributes: &mut sys::ib_qp_attr,
        mask: &mut c_int,
    ) -> Result {
        // SAFETY: The id is live (type invariant), and `iw_cm` checks its state.
        to_result(unsafe { sys::iw_cm_init_qp_attr(self.id()?, attributes, mask) })?;
        attributes.port_num = port;
        *mask |= sys::IB_QP_PORT as c_int;
        Ok(())
    }
}

impl Drop for IwarpId {
    fn drop(&mut self) {
        if let Ok(id) = self.id() {
            // SAFETY: Only this value destroys it (type invariant). This waits for a running handler.
            unsafe { sys::iw_destroy_cm_id(id) };
            Object::CmId.count(-1);
        }
    }
}

/// # Safety
///
/// `id` is live.
pub(super) unsafe fn reject(id: *mut sys::iw_cm_id, data: &[u8]) {
    let len = data.len().min(u8::MAX.into()) as u8;
    // SAFETY: The data is copied during the call, and `iw_cm` checks the id's state.
    unsafe { sys::iw_cm_reject(id, data.as_ptr().cast(), len) };
}

/// # Safety
///
/// `iw_cm` is reporting `event` for an id whose context is a mailbox.
unsafe extern "C" fn handle(id: *mut sys::iw_cm_id, event: *mut sys::iw_cm_event) -> c_int {
    // SAFETY: Both are valid during the call, and the id's owner keeps the mailbox until it has
    // destroyed the id.
    let (mailbox, event) = unsafe { (&*(*id).context.cast::<Mailbox>(), &*event) };
    match event.event {
        sys::IW_CM_EVENT_ESTABLISHED => mailbox.file(Event::Established, event.status),
        sys::IW_CM_EVENT_CLOSE => mailbox.file(Event::Disconnected, event.status),
        _ => {}
    }
    0
}
