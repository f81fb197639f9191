// SPDX-License-Identifier: GPL-2.0

//! What the KUnit tests of this crate share.

use kernel::prelude::*;
use kernel::sync::atomic::{Acquire, Atomic, Full};
use kernel::sync::Arc;
use kernel::time::{delay::fsleep, Delta, Instant, Monotonic};

/// A count of events that threads share.
#[derive(Clone)]
pub(crate) struct Count(Arc<Atomic<u32>>);

impl Count {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self(Arc::new(Atomic::new(0), GFP_KERNEL)?))
    }

    pub(crate) fn inc(&self) {
        self.0.fetch_add(1, Full);
    }

    pub(crate) fn get(&self) -> u32 {
        self.0.load(Acquire)
    }

    /// Waits up to 10 seconds for the count to be at least `count`.
    pub(crate) fn reaches(&self, count: u32) -> bool {
        let start = Instant::<Monotonic>::now();
        while self.get() < count && start.elapsed().as_millis() < 10_000 {
            fsleep(Delta::from_millis(1));
        }
        self.get() >= count
    }
}

/// Counts its own drop.
pub(crate) struct CountsDrop(pub(crate) Count);

impl Drop for CountsDrop {
    fn drop(&mut self) {
        self.0.inc();
    }
}

/// Sleeps long enough for something that must not happen to have happened.
pub(crate) fn pause() {
    fsleep(Delta::from_millis(100));
}
