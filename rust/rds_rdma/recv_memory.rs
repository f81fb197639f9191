// SPDX-License-Identifier: GPL-2.0

//! The receive memory of all connections, which `max_recv_allocation` caps.

use crate::settings;
use kernel::prelude::*;
use kernel::rbtree::{RBTree, RBTreeNode};
use kernel::sync::atomic::{Acquire, AtomicFlag, Full, Relaxed, Release};
use kernel::sync::{barrier::smp_mb, Arc};
use kernel_ext::job::{Context, Job};
use kernel_ext::lock::BhLock;
use kernel_ext::once::{Flag, Once};
use kernel_ext::percpu_counter::PercpuCounter;
use kernel_ext::{new_bh_lock, new_job};
use rds::PathId;
use rds_proto::rx::BUFFER_OVERHEAD;
use rds_proto::MAX_FRAGMENT;

/// The bytes that a CPU counts by itself before it adds them to the shared total. Comparisons are
/// still exact: one that is within this of the total, for each CPU, sums them all.
const PERCPU_BATCH: u32 = 256 << 10;
/// With this much room under the cap, any connection can post a buffer.
const LARGEST_BUFFER: usize = MAX_FRAGMENT + BUFFER_OVERHEAD;

/// A connection's place in the set of those that wait for memory. It is allocated beforehand.
pub(crate) type Waiter = RBTreeNode<PathId, ()>;

pub(crate) struct RecvMemory {
    total: PercpuCounter,
    /// A set, as each new QP of a connection brings a waiter, while the last one may still be here.
    waiters: Arc<BhLock<RBTree<PathId, ()>>>,
    /// Some connection may be waiting for memory.
    has_waiters: Flag,
    wakeup_is_pending: Arc<AtomicFlag>,
    /// Memory is freed in any context, but finding the waiters takes a mutex.
    wakeup: Job,
}

impl RecvMemory {
    /// `wake` starts a refill on a connection that waits for memory. It may sleep.
    pub(crate) fn new(wake: impl Fn(PathId, Waiter) + Send + Sync + 'static) -> Result<Self> {
        let wakeup_is_pending = Arc::new(AtomicFlag::new(false), GFP_KERNEL)?;
        let is_pending = wakeup_is_pending.clone();
        let waiters = new_bh_lock!(RBTree::new(), c"rds_rdma::waiters");
        let waiters = Arc::pin_init(waiters, GFP_KERNEL)?;
        let listed = waiters.clone();
        let mut wakeup = new_job!(Context::Background, c"rds_rdma::recv_memory")?;
        wakeup.start(move |_| {
            let mut waiters = core::mem::replace(&mut *listed.lock(), RBTree::new());
            while let Some(first) = waiters.cursor_front_mut() {
                let id = *first.current().0;
                wake(id, first.remove_current().1);
            }
            is_pending.store(false, Release);
        })?;
        Ok(Self {
            total: PercpuCounter::new(PERCPU_BATCH)?,
            waiters,
            has_waiters: Flag::new(false),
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

    /// The total. It visits every CPU.
    pub(crate) fn used(&self) -> usize {
        // A release may be counted before its charge.
        self.total.sum().max(0) as usize
    }

    /// What is left under the cap. It visits every CPU.
    pub(crate) fn room(&self) -> usize {
        settings::receive_memory().saturating_sub(self.used())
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
        self.has_waiters.load_acquire()
    }

    /// Notes that a connection waits, with its `waiter` unless that is listed. It must then look at
    /// the room again.
    pub(crate) fn add_waiter(&self, waiter: Option<Waiter>) {
        if let Some(waiter) = waiter {
            self.waiters.lock().insert(waiter);
        }
        self.has_waiters.store_release(true);
        smp_mb(Full);
    }

    /// Wakes all waiters, if there is room for any of them to go on.
    pub(crate) fn wake_waiters(&self) {
        if self.has_room_for(LARGEST_BUFFER) && self.has_waiters.xchg(false) {
            self.wakeup_is_pending.store(true, Relaxed);
            self.wakeup.trigger().schedule();
        }
    }

    pub(crate) fn wakeup_is_pending(&self) -> bool {
        self.wakeup_is_pending.load(Acquire)
    }
}
