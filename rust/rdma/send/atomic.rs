// SPDX-License-Identifier: GPL-2.0

//! Atomic operations on 8 bytes of a peer's memory.

use crate::{DeviceAttr, RemoteAddr};

/// An atomic operation. The plain opcode is used whenever the masks allow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomic {
    /// Adds.
    FetchAdd {
        /// What it adds.
        add: u64,
        /// The bits from which nothing is carried.
        no_carry: u64,
    },
    /// Swaps if equal.
    CompareSwap {
        /// What it expects.
        compare: u64,
        /// What it stores.
        swap: u64,
        /// The bits that are compared.
        compare_mask: u64,
        /// The bits that are stored.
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

    /// Whether a device can run it at `remote`.
    pub fn is_possible(&self, limits: &DeviceAttr, remote: RemoteAddr) -> bool {
        limits.atomics && remote.addr % 8 == 0 && (limits.masked_atomics || !self.is_masked())
    }

    /// Its opcode, then its operands as `struct ib_atomic_wr` orders them.
    pub(super) fn encode(&self) -> (sys::ib_wr_opcode, [u64; 4]) {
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
