// SPDX-License-Identifier: GPL-2.0

//! Keeps rxe from using a QP after it is destroyed.
//!
//! In Linux 7.3, `rxe_comp_queue_pkt` and `rxe_resp_queue_pkt` queue a packet, which gives away its
//! reference to the QP, and then schedule the QP's task. Destroying a QP waits only for references.
//!
//! A QP in RESET takes no new packet, and rxe no longer touches its work requests. So its buffers
//! are free at once, and only its destruction waits for the packets that are being handed over.

use kernel::prelude::*;

/// # Safety
///
/// `qp` is a live QP of rxe, to which nobody posts any more.
pub(crate) unsafe fn reset(qp: *mut sys::ib_qp) {
    // SAFETY: Zero is valid for every attribute.
    let mut attributes: sys::ib_qp_attr = unsafe { core::mem::zeroed() };
    attributes.qp_state = sys::IB_QPS_RESET;
    // A task that is running can still fail a request, which moves the QP to ERR, where it takes
    // packets. The first pass waits for the tasks and empties the queues, so the second is final.
    for _ in 0..2 {
        // SAFETY: `qp` is live. rxe allows RESET from every state but a draining SQD, which we
        // never enter, so this cannot fail.
        unsafe { sys::ib_modify_qp(qp, &mut attributes, sys::IB_QP_STATE as c_int) };
    }
}

/// Makes `qp` safe to destroy. It sleeps for a grace period.
///
/// # Safety
///
/// As for [`reset`].
pub(crate) unsafe fn quiesce(qp: *mut sys::ib_qp, peer_is_on_same_device: bool) {
    // SAFETY: The caller guarantees what `reset` needs.
    unsafe { reset(qp) };
    if peer_is_on_same_device {
        // `rxe_loopback` delivers from the sender's worker, outside RCU. That can be preempted, but
        // does not sleep.
        // SAFETY: It has no requirement but that it may sleep.
        unsafe { sys::ulp_synchronize_rcu_tasks() };
    } else {
        // SAFETY: As above.
        unsafe { sys::synchronize_rcu() };
    }
    // A packet that was queued while the reset had the tasks disabled still holds the QP.
    // SAFETY: The caller guarantees what `reset` needs.
    unsafe { reset(qp) };
}
