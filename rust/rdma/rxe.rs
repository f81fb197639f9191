// SPDX-License-Identifier: GPL-2.0

//! Keeps rxe from using a QP after it is destroyed.
//!
//! In Linux 7.3, `rxe_comp_queue_pkt` and `rxe_resp_queue_pkt` queue a packet, which gives away its
//! reference to the QP, and then schedule the QP's task. Destroying a QP waits only for references.
//!
//! After a RESET rxe no longer touches a QP's work requests. So its buffers are free at once, and
//! only its destruction waits for the packets that are being handed over.

use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};

/// The most closed QPs that wait for their grace period in the background. No protocol's limit on
/// connections counts them any more.
const BACKLOG_LIMIT: u32 = 256;

static BACKLOG: Atomic<u32> = Atomic::new(0);

/// A place among the closed QPs that wait in the background.
pub(crate) struct BacklogSlot(());

impl BacklogSlot {
    pub(crate) fn take() -> Option<Self> {
        let ahead = BACKLOG.fetch_add(1, Relaxed);
        Some(Self(())).filter(|_| ahead < BACKLOG_LIMIT)
    }
}

impl Drop for BacklogSlot {
    fn drop(&mut self) {
        BACKLOG.fetch_sub(1, Relaxed);
    }
}

/// Waits for the QP's tasks, and empties its queues of work requests and of packets.
///
/// # Safety
///
/// `qp` is a live QP of rxe, which nobody else posts to or modifies any more.
pub(crate) unsafe fn reset(qp: *mut sys::ib_qp) {
    // SAFETY: `qp` is live. rxe allows RESET from every state but a draining SQD, which we never
    // enter, so this cannot fail.
    unsafe { sys::ulp_reset_rxe_qp(qp) };
}

/// Makes a multicast address the QP's peer. No packet comes from one, so rxe's `check_addr` drops
/// them all. RESET would refuse them too, but does not last: a task that was running, or a link
/// that goes down, moves the QP on to ERR, which takes packets.
///
/// # Safety
///
/// As for [`reset`], and `source` is the QP's `av_sgid_attr`.
unsafe fn refuse_packets(qp: *mut sys::ib_qp, source: &sys::ib_gid_attr) {
    // SAFETY: Zero is valid for every attribute.
    let mut attributes: sys::ib_qp_attr = unsafe { core::mem::zeroed() };
    let path = &mut attributes.ah_attr;
    path.type_ = sys::RDMA_AH_ATTR_TYPE_ROCE;
    path.ah_flags = sys::IB_AH_GRH as u8;
    path.port_num = source.port_num;
    path.grh.sgid_attr = source;
    path.grh.sgid_index = source.index as u8;
    path.grh.dgid.bindgen_union_field = [u64::MAX; 2];
    // SAFETY: `qp` is live and holds `source`. rxe takes a path in any state if the state is not
    // set with it, and accepted `source` before, so this cannot fail.
    unsafe { sys::ib_modify_qp(qp, &mut attributes, sys::IB_QP_AV as c_int) };
}

/// Makes `qp` safe to destroy. It sleeps for a grace period.
///
/// # Safety
///
/// As for [`reset`].
pub(crate) unsafe fn quiesce(qp: *mut sys::ib_qp, is_loopback: bool) {
    // SAFETY: `qp` is live, and holds its GID's entry until it gets another or is destroyed.
    let Some(source) = (unsafe { (*qp).av_sgid_attr.as_ref() }) else {
        // It never had a path, so `check_addr` has let no packet through.
        return;
    };
    // SAFETY: The caller guarantees what both need. After the reset nothing is sent on the path.
    unsafe {
        reset(qp);
        refuse_packets(qp, source);
    }
    if is_loopback {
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
