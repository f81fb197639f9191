// SPDX-License-Identifier: GPL-2.0

//! The two sizes of MR, which the C module calls the 8K pool and the 1M pool.

use crate::counters::Counter;
use crate::settings;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SizeClass {
    Small,
    Large,
}

/// What is counted for each class.
#[derive(Clone, Copy)]
pub(super) enum PoolStat {
    Alloc,
    Free,
    Used,
    Reused,
    Flush,
    Wait,
    Depleted,
}

impl SizeClass {
    pub(super) const ALL: [Self; 2] = [Self::Small, Self::Large];

    pub(super) fn of(bytes: usize) -> Self {
        if bytes <= Self::Small.max_bytes() {
            Self::Small
        } else {
            Self::Large
        }
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Small => "mr_8k_pool",
            Self::Large => "mr_1m_pool",
        }
    }

    pub(super) fn max_bytes(self) -> usize {
        match self {
            Self::Small => 8 << 10,
            Self::Large => 1 << 20,
        }
    }

    /// How many MRs its module parameter asks for.
    pub(super) fn configured_mrs(self) -> usize {
        let parameter = match self {
            Self::Small => &settings::SMALL_POOL,
            Self::Large => &settings::LARGE_POOL,
        };
        // As in the C module, a negative size is a large one.
        parameter.get() as u32 as usize
    }

    pub(super) fn counter(self, stat: PoolStat) -> Counter {
        let (small, large) = match stat {
            PoolStat::Alloc => (Counter::SmallAllocated, Counter::LargeAllocated),
            PoolStat::Free => (Counter::SmallFreed, Counter::LargeFreed),
            PoolStat::Used => (Counter::SmallUsed, Counter::LargeUsed),
            PoolStat::Reused => (Counter::SmallReused, Counter::LargeReused),
            PoolStat::Flush => (Counter::SmallFlushes, Counter::LargeFlushes),
            PoolStat::Wait => (Counter::SmallWaits, Counter::LargeWaits),
            PoolStat::Depleted => (Counter::SmallDepleted, Counter::LargeDepleted),
        };
        match self {
            Self::Small => small,
            Self::Large => large,
        }
    }
}

/// One `T` for each class.
#[derive(Default)]
pub(super) struct PerClass<T> {
    small: T,
    large: T,
}

impl<T> PerClass<T> {
    pub(super) fn new(make: impl Fn(SizeClass) -> T) -> Self {
        Self {
            small: make(SizeClass::Small),
            large: make(SizeClass::Large),
        }
    }

    pub(super) fn of(&mut self, class: SizeClass) -> &mut T {
        match class {
            SizeClass::Small => &mut self.small,
            SizeClass::Large => &mut self.large,
        }
    }
}
