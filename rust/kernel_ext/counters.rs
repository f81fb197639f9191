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

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kunit_tests(ext_counters)]
mod tests {
    use super::*;
    use crate::thread::Thread;
    use kernel::sync::Arc;

    #[test]
    fn the_sum_has_what_every_thread_added() -> Result {
        let counters = Arc::new(Counters::new(2)?, GFP_KERNEL)?;
        let mut threads = KVec::new();
        for _ in 0..8 {
            let counters = counters.clone();
            let add = move || {
                for _ in 0..100_000 {
                    counters.add(1, 3);
                }
            };
            threads.push(Thread::spawn(c"kunit", add)?, GFP_KERNEL)?;
        }
        for thread in threads {
            thread.wait(60_000);
        }
        assert_eq!(counters.sum(0), Some(0));
        assert_eq!(counters.sum(1), Some(2_400_000));
        Ok(())
    }

    #[test]
    fn there_is_no_counter_past_the_end() -> Result {
        assert_eq!(Counters::new(2)?.sum(2), None);
        assert_eq!(Counters::new(0)?.sum(0), None);
        Ok(())
    }
}
