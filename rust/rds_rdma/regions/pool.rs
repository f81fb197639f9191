// SPDX-License-Identifier: GPL-2.0

//! A device's regions of one size.

use super::errand::{Errand, Task};
use super::quota::Quota;
use crate::counters::Counter;
use crate::settings;
use kernel::page::PAGE_SIZE;
use kernel_ext::fifo::Fifo;
use rdma_ulp::DeviceAttr;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Size {
    Small,
    Large,
}

/// What is counted for each size.
#[derive(Clone, Copy)]
pub(super) enum Happening {
    Allocated,
    Freed,
    Used,
    Reused,
    Flushed,
    Waited,
    Depleted,
}

impl Size {
    pub(super) const ALL: [Self; 2] = [Self::Small, Self::Large];

    pub(super) fn of(bytes: usize) -> Self {
        if bytes <= Self::Small.bytes() {
            Self::Small
        } else {
            Self::Large
        }
    }

    fn bytes(self) -> usize {
        match self {
            Self::Small => 8 << 10,
            Self::Large => 1 << 20,
        }
    }

    pub(super) fn counter(self, happening: Happening) -> Counter {
        let (small, large) = match happening {
            Happening::Allocated => (Counter::SmallAllocated, Counter::LargeAllocated),
            Happening::Freed => (Counter::SmallFreed, Counter::LargeFreed),
            Happening::Used => (Counter::SmallUsed, Counter::LargeUsed),
            Happening::Reused => (Counter::SmallReused, Counter::LargeReused),
            Happening::Flushed => (Counter::SmallFlushes, Counter::LargeFlushes),
            Happening::Waited => (Counter::SmallWaits, Counter::LargeWaits),
            Happening::Depleted => (Counter::SmallDepleted, Counter::LargeDepleted),
        };
        if self == Self::Small {
            small
        } else {
            large
        }
    }
}

pub(super) struct Pool {
    /// The pages that each region has room for.
    pub(super) pages: usize,
    pub(super) limit: usize,
    /// Its regions, wherever they are.
    pub(super) allocated: usize,
    /// Of those, the ones that users have freed and that will soon be of use again.
    pub(super) dying: usize,
    pub(super) quota: Quota,
    pub(super) spent: Fifo<Task>,
    pub(super) idle: Fifo<Task>,
}

impl Pool {
    pub(super) fn new(size: Size, limits: &DeviceAttr) -> Self {
        let wanted = if size == Size::Small {
            &settings::SMALL_POOL
        } else {
            &settings::LARGE_POOL
        };
        Self {
            // A range that is not aligned touches one more.
            pages: (size.bytes().div_ceil(PAGE_SIZE) + 1).min(limits.max_fast_reg_page_list_len),
            // Neither pool may take all that the device has. As in the C module, a negative size is
            // a large one.
            limit: (wanted.get() as u32 as usize).min(limits.max_mr / 2),
            allocated: 0,
            dying: 0,
            quota: Quota::new(),
            spent: Fifo::new(),
            idle: Fifo::new(),
        }
    }

    /// A region whose key is dead.
    pub(super) fn take(&mut self) -> Option<Errand> {
        self.idle.pop().or_else(|| self.spent.pop()).map(Errand)
    }
}
