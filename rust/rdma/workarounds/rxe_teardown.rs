// SPDX-License-Identifier: GPL-2.0

//! Makes an rxe QP safe to destroy: the workaround for `Quirk::UsesQpAfterDestroy`.
//!
//! `rxe_comp_queue_pkt()` and `rxe_resp_queue_pkt()` queue a packet, which gives away their only
//! reference to the QP, and then schedule the QP's task. `ib_destroy_qp()` waits only for
//! references. So [`quiesce`] turns new packets away, and waits a grace period for the others.
//!
//! A QP in RESET touches no WR. So its owner can take the buffers back after [`reset`], and leave
//! the grace period to a worker, for which it needs a [`BacklogSlot`].

use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};

/// The most closed QPs that may wait for a grace period in the background. They need a limit of
/// their own, since they no longer count against any protocol's limit on connections.
const BACKLOG_LIMIT: u32 = 256;

static BACKLOG: Atomic<u32> = Atomic::new(0);

/// A place among the closed QPs that wait in the background.
pub(crate) struct BacklogSlot(());

impl BacklogSlot {
    pub(crate) fn take() -> Option<Self> {
        if BACKLOG.fetch_add(1, Relaxed) < BACKLOG_LIMIT {
            return Some(Self(()));
        }
        BACKLOG.fetch_sub(1, Relaxed);
        None
    }
}

impl Drop for BacklogSlot {
    fn drop(&mut self) {
        BACKLOG.fetch_sub(1, Relaxed);
    }
}

/// Whether the packets that `qp` sends on `path` stay within its device. They are then delivered
/// from a task, and not from the network stack.
///
/// # Safety
///
/// `qp` is a live QP, and `ib_modify_qp()` has just given it `path`.
pub(crate) unsafe fn is_loopback(qp: *mut sys::ib_qp, path: &sys::rdma_ah_attr) -> bool {
    // SAFETY: `qp` is live, and has a source GID since it has a path (caller's guarantee).
    unsafe { sys::ulp_path_is_to_own_mac(qp, path) }
}

/// Moves `qp` to RESET, which waits for its tasks and empties its queues of WRs and of packets.
///
/// # Safety
///
/// `qp` is a live QP of rxe, which nobody else posts to or modifies any more.
pub(crate) unsafe fn reset(qp: *mut sys::ib_qp) {
    // SAFETY: `qp` is live (caller's guarantee). rxe allows RESET from every state but a draining
    // SQD, which the layer never enters, so this cannot fail.
    unsafe { sys::ulp_reset_rxe_qp(qp) };
}

/// Makes a multicast address the QP's peer. No packet comes from one, so rxe's `check_addr()` drops
/// them all. RESET would refuse them too, but does not last: a task that was running, or a link
/// that goes down, moves the QP on to ERR, in which it takes packets.
///
/// # Safety
///
/// As for [`reset`], and `sgid` is the QP's `av_sgid_attr`.
unsafe fn refuse_packets(qp: *mut sys::ib_qp, sgid: &sys::ib_gid_attr) {
    // SAFETY: `ib_qp_attr` has only integers and pointers, for which zero is valid.
    let mut attr: sys::ib_qp_attr = unsafe { core::mem::zeroed() };
    let path = &mut attr.ah_attr;
    path.type_ = sys::RDMA_AH_ATTR_TYPE_ROCE;
    path.ah_flags = sys::IB_AH_GRH as u8;
    path.port_num = sgid.port_num;
    path.grh.sgid_attr = sgid;
    path.grh.sgid_index = sgid.index as u8;
    path.grh.dgid.bindgen_union_field = [u64::MAX; 2];
    // `rdma_update_sgid_attr()` puts the old entry before it holds the new one. If the address has
    // been deleted, the QP's reference can be the last.
    // SAFETY: `qp` holds `sgid` (caller's guarantee).
    unsafe { sys::rdma_hold_gid_attr(sgid) };
    // SAFETY: `qp` is live (caller's guarantee), and `sgid` is held. rxe takes a path in any state if
    // the state is not set with it, and has accepted `sgid` before, so this cannot fail.
    unsafe { sys::ib_modify_qp(qp, &mut attr, sys::IB_QP_AV as c_int) };
    // SAFETY: This is the reference that was taken above. `qp` still has its own.
    unsafe { sys::rdma_put_gid_attr(sgid) };
}

/// Makes `qp` safe to destroy. It sleeps for a grace period.
///
/// # Safety
///
/// As for [`reset`].
pub(crate) unsafe fn quiesce(qp: *mut sys::ib_qp, is_loopback: bool) {
    // SAFETY: `qp` is live, and holds its GID's entry until it gets another or is destroyed.
    let Some(sgid) = (unsafe { (*qp).av_sgid_attr.as_ref() }) else {
        // It never had a path, so `check_addr()` has let no packet through.
        return;
    };
    // SAFETY: `qp` is live and ours alone (caller's guarantee).
    unsafe { reset(qp) };
    // SAFETY: `qp` is as above, and `sgid` is its own. In RESET it sends nothing on the new path.
    unsafe { refuse_packets(qp, sgid) };
    if is_loopback {
        // `rxe_loopback()` delivers from the sender's worker, outside RCU. That can be preempted,
        // but does not sleep.
        // SAFETY: `synchronize_rcu_tasks()` only needs a context that may sleep, as this is.
        unsafe { sys::ulp_synchronize_rcu_tasks() };
    } else {
        // SAFETY: `synchronize_rcu()` only needs a context that may sleep, as this is.
        unsafe { sys::synchronize_rcu() };
    }
    // A packet that was queued while the first reset had the tasks disabled still holds the QP.
    // SAFETY: `qp` is live and ours alone (caller's guarantee).
    unsafe { reset(qp) };
}
