// SPDX-License-Identifier: GPL-2.0

//! Ids of `ib_cm`, for protocols that have service ids of their own on InfiniBand and RoCE.

use super::endpoint::{Proposal, RETRY_FOR_EVER};
use super::mailbox::{Event, Greeting, Mailbox, PrivateData};
use crate::testing::Object;
use crate::Device;
use core::ptr;
use kernel::error::{from_err_ptr, to_result};
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel_ext::system::random;

/// A message of the handshake is sent again after about a second: 4.096 µs times 2 to this power.
const RESPONSE_TIMEOUT: u8 = 18;
const MESSAGE_RETRIES: u8 = 15;

/// # Invariants
///
/// `raw` is null, or an id on `device` that only this value destroys.
pub(super) struct DirectId {
    raw: *mut sys::ib_cm_id,
    /// The number that the peer is to give its first packet.
    first_packet: u32,
    pub(super) device: Device,
}

// SAFETY: Any thread may use an id.
unsafe impl Send for DirectId {}
// SAFETY: The connection manager does its own locking.
unsafe impl Sync for DirectId {}

impl DirectId {
    /// A place for one, whose calls must wait for [`DirectId::adopt`].
    pub(super) fn absent(device: Device) -> Self {
        Self {
            raw: ptr::null_mut(),
            first_packet: random() as u32 & 0x00ff_ffff,
            device,
        }
    }

    /// # Safety
    ///
    /// `context` suits `handler` until the result is dropped.
    unsafe fn new(
        device: Device,
        handler: sys::ib_cm_handler,
        context: *const c_void,
    ) -> Result<Self> {
        // SAFETY: The device is registered, and the caller vouches for the rest.
        let raw = unsafe { sys::ib_create_cm_id(device.raw(), handler, context.cast_mut()) };
        let mut this = Self::absent(device);
        this.raw = from_err_ptr(raw)?;
        Object::CmId.count(1);
        Ok(this)
    }

    /// # Safety
    ///
    /// `mailbox` outlives the result.
    pub(super) unsafe fn for_mailbox(device: Device, mailbox: &Arc<Mailbox>) -> Result<Self> {
        // SAFETY: The handler takes a mailbox, which the caller keeps.
        unsafe { Self::new(device, Some(handle), Arc::as_ptr(mailbox).cast()) }
    }

    /// Takes over the id of a request.
    ///
    /// # Safety
    ///
    /// The first event of `raw`, which is on our device, is being handled, and the handler will
    /// return 0. This value has no id, and `mailbox` outlives it.
    pub(super) unsafe fn adopt(&mut self, raw: *mut sys::ib_cm_id, mailbox: &Arc<Mailbox>) {
        // SAFETY: The events of an id are handled one at a time.
        unsafe {
            (*raw).context = Arc::as_ptr(mailbox).cast_mut().cast();
            (*raw).cm_handler = Some(handle);
        }
        self.raw = raw;
        Object::CmId.count(1);
    }

    /// # Safety
    ///
    /// As for [`DirectId::new`].
    pub(super) unsafe fn listen(
        device: Device,
        service: u64,
        handler: sys::ib_cm_handler,
        context: *const c_void,
    ) -> Result<Self> {
        // SAFETY: The requirements are the same.
        let this = unsafe { Self::new(device, handler, context) }?;
        // SAFETY: The id is alive.
        to_result(unsafe { sys::ib_cm_listen(this.id()?, service.to_be()) }).map(|()| this)
    }

    fn id(&self) -> Result<*mut sys::ib_cm_id> {
        (!self.raw.is_null()).then_some(self.raw).ok_or(EINVAL)
    }

    /// Sends a request along the route of an `rdma_cm` id.
    ///
    /// # Safety
    ///
    /// `routed` is alive, locked and on our device.
    pub(super) unsafe fn request(
        &self,
        routed: *mut sys::rdma_cm_id,
        service: u64,
        proposal: &Proposal,
    ) -> Result {
        // SAFETY: The lock keeps the route still.
        let route = unsafe { &(*routed).route };
        if route.num_pri_alt_paths == 0 {
            return Err(EINVAL);
        }
        let common = proposal.raw();
        let mut request = sys::ib_cm_req_param {
            primary_path: route.path_rec,
            primary_path_inbound: route.path_rec_inbound,
            primary_path_outbound: route.path_rec_outbound,
            ppath_sgid_attr: route.addr.dev_addr.sgid_attr,
            service_id: service.to_be(),
            qp_num: common.qp_num,
            qp_type: sys::IB_QPT_RC,
            starting_psn: self.first_packet,
            private_data: common.private_data,
            private_data_len: common.private_data_len,
            responder_resources: common.responder_resources,
            initiator_depth: common.initiator_depth,
            remote_cm_response_timeout: RESPONSE_TIMEOUT,
            local_cm_response_timeout: RESPONSE_TIMEOUT,
            retry_count: common.retry_count,
            rnr_retry_count: RETRY_FOR_EVER,
            max_cm_retries: MESSAGE_RETRIES,
            // SAFETY: Zero is valid for the rest, and asks for none of it.
            ..unsafe { core::mem::zeroed() }
        };
        // SAFETY: The id is alive, and all that the request points to is copied during the call.
        to_result(unsafe { sys::ib_send_cm_req(self.id()?, &mut request) })
    }

    pub(super) fn reply(&self, proposal: &Proposal) -> Result {
        let common = proposal.raw();
        let mut reply = sys::ib_cm_rep_param {
            qp_num: common.qp_num,
            starting_psn: self.first_packet,
            private_data: common.private_data,
            private_data_len: common.private_data_len,
            responder_resources: common.responder_resources,
            initiator_depth: common.initiator_depth,
            rnr_retry_count: RETRY_FOR_EVER,
            // SAFETY: Zero is valid for the rest, and asks for none of it.
            ..unsafe { core::mem::zeroed() }
        };
        // SAFETY: The id is alive, and the data is copied during the call.
        to_result(unsafe { sys::ib_send_cm_rep(self.id()?, &mut reply) })
    }

    /// Sends the third message of the handshake.
    pub(super) fn confirm(&self) -> Result {
        // SAFETY: The id is alive, and the connection manager checks its state.
        to_result(unsafe { sys::ib_send_cm_rtu(self.id()?, ptr::null(), 0) })
    }

    pub(super) fn reject(&self, data: &[u8]) {
        if let Ok(id) = self.id() {
            // SAFETY: The id is alive.
            unsafe { reject(id, data) };
        }
    }

    /// Fills in what a queue pair needs to reach the state in `attributes`.
    pub(super) fn describe(&self, attributes: &mut sys::ib_qp_attr, mask: &mut c_int) -> Result {
        // SAFETY: The id is alive, and the connection manager checks its state.
        to_result(unsafe { sys::ib_cm_init_qp_attr(self.id()?, attributes, mask) })?;
        // It learns that only from our reply, which comes later.
        attributes.rq_psn = self.first_packet;
        Ok(())
    }
}

impl Drop for DirectId {
    fn drop(&mut self) {
        if let Ok(id) = self.id() {
            // SAFETY: It is ours by the invariant. This waits for a running handler.
            unsafe { sys::ib_destroy_cm_id(id) };
            Object::CmId.count(-1);
        }
    }
}

/// # Safety
///
/// `id` is alive.
pub(super) unsafe fn reject(id: *mut sys::ib_cm_id, data: &[u8]) {
    let (start, len) = (data.as_ptr().cast(), data.len().min(u8::MAX.into()) as u8);
    let reason = sys::IB_CM_REJ_CONSUMER_DEFINED;
    // SAFETY: The data is copied during the call. If it fails, destroying the id rejects.
    unsafe { sys::ib_send_cm_rej(id, reason, ptr::null_mut(), 0, start, len) };
}

/// What the peer said.
///
/// # Safety
///
/// `event` is being handled, and is of a message with `len` bytes of private data.
pub(super) unsafe fn greeting(event: *const sys::ib_cm_event, len: u32) -> Greeting {
    // SAFETY: The caller vouches for the length.
    let bytes = unsafe { core::slice::from_raw_parts((*event).private_data.cast(), len as usize) };
    Greeting {
        data: PrivateData::new(bytes).unwrap_or(PrivateData::EMPTY),
        ..Greeting::SILENCE
    }
}

/// # Safety
///
/// The connection manager is reporting `event` for an id whose context is a mailbox.
unsafe extern "C" fn handle(id: *mut sys::ib_cm_id, event: *const sys::ib_cm_event) -> c_int {
    // SAFETY: Both are valid during the call, and the id's owner keeps the mailbox until it has
    // destroyed the id.
    let (mailbox, kind) = unsafe { (&*(*id).context.cast::<Mailbox>(), (*event).event) };
    let timed_out = ETIMEDOUT.to_errno();
    let (kind, status) = match kind {
        sys::IB_CM_REP_RECEIVED => {
            // SAFETY: That is the length for a reply.
            mailbox.answered(unsafe { greeting(event, sys::IB_CM_REP_PRIVATE_DATA_SIZE) });
            (Event::Replied, 0)
        }
        sys::IB_CM_REJ_RECEIVED => {
            // SAFETY: That is the length for a rejection, and that is its part of the union.
            let (said, reason) = unsafe {
                let details = (&raw const (*event).param).cast::<sys::ib_cm_rej_event_param>();
                let said = greeting(event, sys::IB_CM_REJ_PRIVATE_DATA_SIZE);
                (said, (*details).reason)
            };
            mailbox.answered(said);
            (Event::Rejected, reason as i32)
        }
        sys::IB_CM_RTU_RECEIVED | sys::IB_CM_USER_ESTABLISHED => (Event::Established, 0),
        sys::IB_CM_REQ_ERROR | sys::IB_CM_REP_ERROR => (Event::Unreachable, timed_out),
        sys::IB_CM_DREQ_ERROR => (Event::Disconnected, timed_out),
        sys::IB_CM_DREQ_RECEIVED | sys::IB_CM_DREP_RECEIVED => (Event::Disconnected, 0),
        sys::IB_CM_TIMEWAIT_EXIT => (Event::TimewaitExit, 0),
        // A request for more time, or for an alternate path, needs no answer from us.
        _ => return 0,
    };
    mailbox.file(kind, status);
    0
}
