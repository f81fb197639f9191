// SPDX-License-Identifier: GPL-2.0

//! The limits on connections and on their memory.

use crate::host::Host;
use crate::settings;
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel::sync::Arc;
use kernel_ext::owner::Ref;
use kernel_ext::system::total_memory;

const LEAST_SHARE: usize = 64 << 10;

pub(crate) struct Budget {
    charges: Atomic<usize>,
    share: Atomic<usize>,
}

impl Budget {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let budget = Self {
            charges: Atomic::new(0),
            share: Atomic::new(usize::MAX),
        };
        Ok(Arc::new(budget, GFP_KERNEL)?)
    }

    /// The most bytes that a connection may buffer in one direction, whatever its options say.
    #[inline]
    pub(crate) fn share(&self) -> usize {
        self.share.load(Relaxed)
    }

    fn divide_memory(&self, connections: usize) {
        let share = total_memory() / 8 / connections.max(1);
        self.share.store(share.max(LEAST_SHARE), Relaxed);
    }
}

/// Counts as one connection.
pub(crate) struct Charge(Arc<Budget>);

impl Charge {
    /// It fails with `ENOBUFS` if there are too many.
    pub(crate) fn new(host: &Ref<Host>) -> Result<Self> {
        let charge = Self(host.budget.clone());
        let others = host.budget.charges.fetch_add(1, Relaxed);
        host.budget.divide_memory(others + 1);
        (others < settings::MAX_CONNECTIONS.get())
            .then_some(charge)
            .ok_or(ENOBUFS)
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.0
            .divide_memory(self.0.charges.fetch_sub(1, Relaxed) - 1);
    }
}
