// SPDX-License-Identifier: GPL-2.0

//! Atomic operations on 8 bytes of a peer's memory.
//!
//! Wraps the operands of `struct ib_atomic_wr`.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use crate::device_attr::DeviceAttr;
use crate::mr::RemoteAddr;

/// An atomic operation, for [`SendPermit::atomic`](crate::SendPermit::atomic).
///
/// Few devices have the masked opcodes, so the plain one is posted whenever the masks allow.
#[doc(alias = "ib_atomic_wr")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomic {
    /// Adds to the value.
    #[doc(alias = "IB_WR_ATOMIC_FETCH_AND_ADD")]
    FetchAdd {
        /// The amount.
        add: u64,
        /// The bits from which nothing is carried. It is 0 for the plain operation.
        no_carry: u64,
    },
    /// Replaces the value if it is as expected.
    #[doc(alias = "IB_WR_ATOMIC_CMP_AND_SWP")]
    CompareSwap {
        /// The expected value.
        compare: u64,
        /// The new value.
        swap: u64,
        /// The bits that are compared. All are set for the plain operation.
        compare_mask: u64,
        /// The bits that are stored. All are set for the plain operation.
        swap_mask: u64,
    },
}

impl Atomic {
    fn is_masked(&self) -> bool {
        match *self {
            // The top bit's carry is lost anyway.
            Self::FetchAdd { no_carry, .. } => no_carry << 1 != 0,
            Self::CompareSwap {
                compare_mask,
                swap_mask,
                ..
            } => compare_mask & swap_mask != u64::MAX,
        }
    }

    /// Whether a device has the opcode for it, and `remote` is aligned to 8 bytes and has an
    /// [allowed](DeviceAttr::allows_rkey) rkey.
    pub fn is_possible(&self, attr: &DeviceAttr, remote: RemoteAddr) -> bool {
        attr.atomics
            && remote.addr % 8 == 0
            && attr.allows_rkey(remote.rkey)
            && (attr.masked_atomics || !self.is_masked())
    }

    /// Its opcode, then its operands as `struct ib_atomic_wr` orders them.
    pub(crate) fn encode(&self) -> (sys::ib_wr_opcode, [u64; 4]) {
        let pick = |plain, masked| if self.is_masked() { masked } else { plain };
        match *self {
            Self::FetchAdd { add, no_carry } => (
                pick(
                    sys::IB_WR_ATOMIC_FETCH_AND_ADD,
                    sys::IB_WR_MASKED_ATOMIC_FETCH_AND_ADD,
                ),
                [add, 0, no_carry, 0],
            ),
            Self::CompareSwap {
                compare,
                swap,
                compare_mask,
                swap_mask,
            } => (
                pick(
                    sys::IB_WR_ATOMIC_CMP_AND_SWP,
                    sys::IB_WR_MASKED_ATOMIC_CMP_AND_SWP,
                ),
                [compare, swap, compare_mask, swap_mask],
            ),
        }
    }
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kernel::prelude::kunit_tests(rdma_atomic)]
mod tests {
    use super::*;

    #[test]
    fn masks_that_change_nothing_give_the_plain_opcode() {
        let add = |no_carry| Atomic::FetchAdd { add: 5, no_carry }.encode().0;
        assert_eq!(add(0), sys::IB_WR_ATOMIC_FETCH_AND_ADD);
        assert_eq!(add(1 << 63), sys::IB_WR_ATOMIC_FETCH_AND_ADD);
        assert_eq!(add(1 << 62), sys::IB_WR_MASKED_ATOMIC_FETCH_AND_ADD);
        let swap = |compare_mask, swap_mask| Atomic::CompareSwap {
            compare: 0,
            swap: 0,
            compare_mask,
            swap_mask,
        };
        assert_eq!(
            swap(u64::MAX, u64::MAX).encode().0,
            sys::IB_WR_ATOMIC_CMP_AND_SWP
        );
        assert!(swap(u64::MAX - 1, u64::MAX).is_masked());
        assert!(swap(u64::MAX, u64::MAX - 1).is_masked());
    }
}
