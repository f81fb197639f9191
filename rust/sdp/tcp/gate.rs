// SPDX-License-Identifier: GPL-2.0

//! Counts the calls that are inside TCP's code for one direction, and turns new ones away.
//!
//! It uses the atomics of `core`, since each of the kernel's is a function call on most kernels.

use core::sync::atomic::{AtomicU32, Ordering};

const DIVERTED: u32 = 1 << 31;

#[derive(Default)]
pub(super) struct Gate(AtomicU32);

impl Gate {
    #[inline]
    pub(super) fn is_diverted(&self) -> bool {
        self.0.load(Ordering::Acquire) & DIVERTED != 0
    }

    /// Whether new calls are turned away, and none is left inside.
    pub(super) fn is_clear(&self) -> bool {
        self.0.load(Ordering::Acquire) == DIVERTED
    }

    pub(super) fn set_diverted(&self, is_diverted: bool) {
        if is_diverted {
            self.0.fetch_or(DIVERTED, Ordering::AcqRel);
        } else {
            self.0.fetch_and(!DIVERTED, Ordering::AcqRel);
        }
    }

    /// Counts a call, unless it is turned away. If that leaves the gate clear it calls `cleared`.
    #[inline(always)]
    pub(super) fn try_enter(&self, cleared: impl FnOnce()) -> bool {
        if self.is_diverted() {
            return false;
        }
        let is_open = self.0.fetch_add(1, Ordering::AcqRel) & DIVERTED == 0;
        if !is_open && self.leave() {
            cleared();
        }
        is_open
    }

    /// Counts a call that has been turned away, and has found that it must go to TCP after all.
    pub(super) fn enter(&self) {
        self.0.fetch_add(1, Ordering::AcqRel);
    }

    /// Follows each entry. Returns whether the gate has become clear.
    #[inline]
    pub(super) fn leave(&self) -> bool {
        self.0.fetch_sub(1, Ordering::AcqRel) == DIVERTED + 1
    }
}
