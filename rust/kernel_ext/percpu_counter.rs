// SPDX-License-Identifier: GPL-2.0

//! A total that many CPUs change and that is compared with a limit.
//!
//! Wraps `struct percpu_counter`. C header: `include/linux/percpu_counter.h`.

use core::cmp::Ordering;
use kernel::error::to_result;
use kernel::prelude::*;
use kernel::types::Opaque;

/// A signed total. Each CPU keeps its changes to itself until they amount to a batch, and only
/// then takes the shared lock. Everything but [`PercpuCounter::new`] works in any context.
///
/// # Invariants
///
/// `raw` is an initialised `percpu_counter` that only this value destroys.
#[doc(alias = "percpu_counter")]
pub struct PercpuCounter {
    raw: Pin<KBox<Opaque<sys::percpu_counter>>>,
    batch: i32,
}

// SAFETY: Any thread may destroy a `percpu_counter`.
unsafe impl Send for PercpuCounter {}
// SAFETY: A `percpu_counter` is changed only per CPU or under its own lock, with interrupts off.
unsafe impl Sync for PercpuCounter {}

impl PercpuCounter {
    /// Allocates one at 0, which may sleep.
    pub fn new(batch: u32) -> Result<Self> {
        let batch = i32::try_from(batch)?;
        let raw = Opaque::try_ffi_init(|raw| {
            // SAFETY: `raw` is pinned memory for a `percpu_counter`.
            to_result(unsafe { sys::ulp_percpu_counter_init(raw) })
        });
        let raw = KBox::pin_init(raw, GFP_KERNEL)?;
        // INVARIANT: The initialiser above has succeeded.
        Ok(Self { raw, batch })
    }

    /// Adds `amount`, which may be negative.
    #[doc(alias = "percpu_counter_add_batch")]
    #[inline]
    pub fn add(&self, amount: i64) {
        // SAFETY: `self.raw` is an initialised counter (type invariant).
        unsafe { sys::ulp_percpu_counter_add(self.raw.get(), amount, self.batch) };
    }

    /// The total, cheaply. It is off by less than one batch for each CPU, so it can be negative.
    #[inline]
    pub fn read(&self) -> i64 {
        // SAFETY: `self.raw` is an initialised counter (type invariant).
        unsafe { sys::ulp_percpu_counter_read(self.raw.get()) }
    }

    /// The exact total. It takes the lock and visits every CPU.
    pub fn sum(&self) -> i64 {
        // SAFETY: `self.raw` is an initialised counter (type invariant).
        unsafe { sys::ulp_percpu_counter_sum(self.raw.get()) }
    }

    /// Compares the exact total with `other`. It sums only if the two are close.
    #[inline]
    pub fn compare(&self, other: i64) -> Ordering {
        // SAFETY: `self.raw` is an initialised counter (type invariant).
        unsafe { sys::ulp_percpu_counter_compare(self.raw.get(), other, self.batch) }.cmp(&0)
    }
}

impl Drop for PercpuCounter {
    fn drop(&mut self) {
        // SAFETY: Only this value destroys `self.raw` (type invariant).
        unsafe { sys::ulp_percpu_counter_destroy(self.raw.get()) };
    }
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kunit_tests(ext_percpu_counter)]
mod tests {
    use super::*;

    #[test]
    fn less_than_a_batch_shows_in_the_sum_and_in_comparisons() -> Result {
        let counter = PercpuCounter::new(1000)?;
        counter.add(7);
        counter.add(-2);
        assert_eq!(counter.read(), if cfg!(CONFIG_SMP) { 0 } else { 5 });
        assert_eq!(counter.sum(), 5);
        assert_eq!(counter.compare(4), Ordering::Greater);
        assert_eq!(counter.compare(5), Ordering::Equal);
        assert_eq!(counter.compare(6), Ordering::Less);
        Ok(())
    }

    #[test]
    fn a_whole_batch_can_be_read_at_once() -> Result {
        let counter = PercpuCounter::new(1000)?;
        counter.add(1000);
        assert_eq!(counter.read(), 1000);
        counter.add(-(1 << 40));
        assert_eq!(counter.read(), 1000 - (1 << 40));
        assert!(PercpuCounter::new(u32::MAX).is_err());
        Ok(())
    }
}
