// SPDX-License-Identifier: GPL-2.0

//! The receive memory of all connections, which `max_recv_allocation` caps.

use crate::settings;
use kernel::prelude::*;
use kernel::sync::atomic::{Acquire, AtomicFlag, Full, Relaxed, Release};
use kernel::sync::{barrier::smp_mb, Arc};
use kernel_ext::job::{Context, Job};
use kernel_ext::new_job;
use kernel_ext::percpu_counter::PercpuCounter;
use rds_proto::rx::BUFFER_OVERHEAD;
use rds_proto::MAX_FRAGMENT;

/// The bytes that a CPU counts by itself before it adds them to the shared total. Comparisons are
/// still exact: one that is within this of the total, for each CPU, sums them all.
const PERCPU_BATCH: u32 = 256 << 10;
/// With this much room under the cap, any connection can post a buffer.
const LARGEST_BUFFER: usize = MAX_FRAGMENT + BUFFER_OVERHEAD;

pub(crate) struct RecvMemory {
    total: PercpuCounter,
    /// Some connection may be waiting for memory.
    has_waiters: AtomicFlag,
    wakeup_is_pending: Arc<AtomicFlag>,
    /// Memory is freed in any context, but finding the waiters takes a mutex.
    wakeup: Job,
}

impl RecvMemory {
    /// `wake_waiters` starts a refill on each connection that waits for memory. It may sleep.
    pub(crate) fn new(wake_waiters: impl Fn() + Send + Sync + 'static) -> Result<Self> {
        let wakeup_is_pending = Arc::new(AtomicFlag::new(false), GFP_KERNEL)?;
        let is_pending = wakeup_is_pending.clone();
        let mut wakeup = new_job!(Context::Background, c"rds_rdma::recv_memory")?;
        wakeup.start(move |_| {
            wake_waiters();
            is_pending.store(false, Release);
        })?;
        Ok(Self {
            total: PercpuCounter::new(PERCPU_BATCH)?,
            has_waiters: AtomicFlag::new(false),
            wakeup_is_pending,
            wakeup,
        })
    }

    /// Whether the total is over `bytes`.
    #[inline]
    pub(crate) fn exceeds(&self, bytes: usize) -> bool {
        // The kernel subtracts this from the total, which may be slightly negative.
        let bytes = bytes.min(isize::MAX as usize / 2);
        self.total.compare(bytes as i64).is_gt()
    }

    #[inline]
    pub(crate) fn has_room_for(&self, bytes: usize) -> bool {
        match settings::receive_memory().checked_sub(bytes) {
            Some(most) => !self.exceeds(most),
            None => false,
        }
    }

    /// What is left under the cap. It visits every CPU.
    pub(crate) fn room(&self) -> usize {
        // A release may be counted before its charge.
        let total = self.total.sum().max(0) as usize;
        settings::receive_memory().saturating_sub(total)
    }

    #[inline]
    pub(crate) fn charge(&self, bytes: usize) {
        self.total.add(bytes as i64);
    }

    /// Returns whether a connection may be waiting, in which case the caller must call
    /// [`RecvMemory::wake_waiters`].
    #[inline]
    #[must_use]
    pub(crate) fn release(&self, bytes: usize) -> bool {
        self.total.add(-(bytes as i64));
        // Pairs with `add_waiter`: either that one's caller sees the room, or this sees the waiter.
        smp_mb(Full);
        self.has_waiters.load(Acquire)
    }

    /// Notes that a connection waits. It must then look at the room again.
    pub(crate) fn add_waiter(&self) {
        self.has_waiters.store(true, Release);
        smp_mb(Full);
    }

    /// Wakes all waiters, if there is room for any of them to go on.
    pub(crate) fn wake_waiters(&self) {
        if self.has_room_for(LARGEST_BUFFER) && self.has_waiters.xchg(false, Full) {
            self.wakeup_is_pending.store(true, Relaxed);
            self.wakeup.trigger().schedule();
        }
    }

    pub(crate) fn wakeup_is_pending(&self) -> bool {
        self.wakeup_is_pending.load(Acquire)
    }
}
