// SPDX-License-Identifier: GPL-2.0

//! The verbs that C has as inline functions, under their C names.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)
//!
//! Those of the data path are written in Rust, so that they are inlined as in C. Unlike C's, they
//! take the device as an argument: the caller has it at hand, which saves a load.

use core::ptr;
use kernel::prelude::*;

/// Turns a driver's return value into a result. Some drivers return a positive errno.
#[inline(always)]
fn post_result(status: c_int) -> Result {
    if status == 0 {
        Ok(())
    } else {
        Err(Error::from_errno(-status.saturating_abs()))
    }
}

/// Posts a chain of send WRs. On an error the driver may have taken a part of it, and `bad_wr` is
/// as a rule the one that it refused.
///
/// # Safety
///
/// `qp` is a live QP on `device`, and `first` starts a chain of valid WRs. The memory and the MRs
/// that they name stay until they complete, or `qp` is destroyed.
#[inline(always)]
pub(crate) unsafe fn ib_post_send(
    device: *mut sys::ib_device,
    qp: *mut sys::ib_qp,
    first: *const sys::ib_send_wr,
    bad_wr: &mut *const sys::ib_send_wr,
) -> Result {
    // SAFETY: `device` has a live QP, so it is registered and its `ops` do not change.
    let post_send = unsafe { (*device).ops.post_send }.ok_or(EINVAL)?;
    // SAFETY: `post_send` is the driver's for `qp`, and the caller guarantees the chain.
    post_result(unsafe { post_send(qp, first, bad_wr) })
}

/// Posts a chain of receive WRs. On an error the driver may have taken a part of it.
///
/// # Safety
///
/// As for [`ib_post_send`].
#[inline(always)]
pub(crate) unsafe fn ib_post_recv(
    device: *mut sys::ib_device,
    qp: *mut sys::ib_qp,
    first: *const sys::ib_recv_wr,
) -> Result {
    // SAFETY: `device` has a live QP, so it is registered and its `ops` do not change.
    let post_recv = unsafe { (*device).ops.post_recv }.ok_or(EINVAL)?;
    // SAFETY: `post_recv` is the driver's for `qp`, and the caller guarantees the chain.
    post_result(unsafe { post_recv(qp, first, &mut ptr::null()) })
}

/// Takes up to `max` WCs into `wcs`, and returns how many.
///
/// # Safety
///
/// `cq` is a live CQ on `device`, and `wcs` has room for `max` entries.
#[inline(always)]
pub(crate) unsafe fn ib_poll_cq(
    device: *mut sys::ib_device,
    cq: *mut sys::ib_cq,
    max: usize,
    wcs: *mut sys::ib_wc,
) -> Result<usize> {
    // SAFETY: `device` has a live CQ, so it is registered and its `ops` do not change.
    let poll_cq = unsafe { (*device).ops.poll_cq }.ok_or(EINVAL)?;
    // SAFETY: `poll_cq` is the driver's for `cq`, and `wcs` has the room (caller's guarantee).
    let taken = unsafe { poll_cq(cq, max as c_int, wcs) };
    Ok(usize::try_from(taken)?)
}

/// Arms a CQ. With `IB_CQ_REPORT_MISSED_EVENTS` the result is positive if it may hold a WC already.
///
/// # Safety
///
/// `cq` is a live CQ.
#[inline(always)]
pub(crate) unsafe fn ib_req_notify_cq(
    cq: *mut sys::ib_cq,
    flags: sys::ib_cq_notify_flags,
) -> c_int {
    // SAFETY: `cq` is live (caller's guarantee).
    unsafe { sys::ulp_req_notify_cq(cq, flags) }
}

/// The next key of the same MR: the low byte, which is the consumer's, goes up by one.
pub(crate) fn ib_inc_rkey(rkey: u32) -> u32 {
    // SAFETY: The function only computes with its argument.
    unsafe { sys::ulp_inc_rkey(rkey) }
}

/// Sets the low byte of an MR's lkey and rkey, for its next REG_MR.
///
/// # Safety
///
/// `mr` is a live MR, which neither the driver nor another thread is using.
pub(crate) unsafe fn ib_update_fast_reg_key(mr: *mut sys::ib_mr, key: u8) {
    // SAFETY: `mr` is live and ours alone (caller's guarantee).
    unsafe { sys::ulp_update_fast_reg_key(mr, key) };
}

/// Whether a device speaks iWARP. Like `rdma_cm`, this goes by its first port.
///
/// # Safety
///
/// `device` is registered.
pub(crate) unsafe fn rdma_protocol_iwarp(device: *const sys::ib_device) -> bool {
    // SAFETY: `device` is registered (caller's guarantee), so its ports' data is set.
    unsafe { sys::ulp_protocol_iwarp(device) }
}

/// Whether a device's first port has `IB_WR_RDMA_READ_WITH_INV`.
///
/// # Safety
///
/// `device` is registered.
pub(crate) unsafe fn rdma_cap_read_inv(device: *mut sys::ib_device) -> bool {
    // SAFETY: `device` is registered (caller's guarantee), so its ports' data is set.
    unsafe { sys::ulp_cap_read_inv(device) }
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kunit_tests(rdma_verbs)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_post_keeps_its_errno_whatever_the_sign() {
        assert_eq!(post_result(0), Ok(()));
        assert_eq!(post_result(ENOMEM.to_errno()), Err(ENOMEM));
        assert_eq!(post_result(-ENOMEM.to_errno()), Err(ENOMEM));
    }
}
