// SPDX-License-Identifier: GPL-2.0

//! Per-CPU event counters.

use core::ptr::NonNull;
use kernel::prelude::*;

/// A row of counters that any context may add to without sharing a cache line.
///
/// # Invariants
///
/// `first` is a per-CPU allocation of `len` counters, which only this value frees.
pub struct Counters {
    first: NonNull<u64>,
    len: usize,
}

// SAFETY: Any thread may free a per-CPU allocation.
unsafe impl Send for Counters {}
// SAFETY: Each CPU writes only its own copy, with an operation that is safe against interrupts.
unsafe impl Sync for Counters {}

impl Counters {
    /// Allocates `len` counters at 0.
    pub fn new(len: usize) -> Result<Self> {
        // SAFETY: It has no requirements.
        let first = NonNull::new(unsafe { sys::ulp_alloc_counters(len.max(1)) }).ok_or(ENOMEM)?;
        Ok(Self { first, len })
    }

    #[inline]
    fn counter(&self, index: usize) -> Option<*mut u64> {
        (index < self.len).then(|| self.first.as_ptr().wrapping_add(index))
    }

    /// Adds to a counter, if there is one at `index`.
    #[inline]
    pub fn add(&self, index: usize, amount: u64) {
        if let Some(counter) = self.counter(index) {
            // SAFETY: It is inside the allocation.
            unsafe { sys::ulp_counter_add(counter, amount) };
        }
    }

    /// A counter's sum over all CPUs.
    pub fn sum(&self, index: usize) -> Option<u64> {
        // SAFETY: It is inside the allocation.
        Some(unsafe { sys::ulp_counter_sum(self.counter(index)?) })
    }
}

impl Drop for Counters {
    fn drop(&mut self) {
        // SAFETY: By the invariant it is ours to free.
        unsafe { sys::free_percpu(self.first.as_ptr().cast()) };
    }
}
