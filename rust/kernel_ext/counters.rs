// SPDX-License-Identifier: GPL-2.0

//! Per-CPU event counters.
//!
//! Wraps `alloc_percpu()` and `this_cpu_add()`. C header: `include/linux/percpu.h`.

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
        // SAFETY: `ulp_alloc_counters` has no requirements.
        let first = NonNull::new(unsafe { sys::ulp_alloc_counters(len.max(1)) }).ok_or(ENOMEM)?;
        // INVARIANT: `first` has just been allocated, with at least `len` counters.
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
            // SAFETY: `counter` is inside the per-CPU allocation, as `index < self.len`.
            unsafe { sys::ulp_counter_add(counter, amount) };
        }
    }

    /// A counter's sum over all CPUs.
    pub fn sum(&self, index: usize) -> Option<u64> {
        // SAFETY: `self.counter` gives only pointers inside the per-CPU allocation.
        Some(unsafe { sys::ulp_counter_sum(self.counter(index)?) })
    }
}

impl Drop for Counters {
    fn drop(&mut self) {
        // SAFETY: Only this value frees `self.first` (type invariant).
        unsafe { sys::free_percpu(self.first.as_ptr().cast()) };
    }
}
