// SPDX-License-Identifier: GPL-2.0

//! Counts the connections that repeat their probes, so that together they keep to one rate.

use kernel::sync::atomic::{Atomic, Relaxed};

/// A connection's place in the count. It must be given up by [`Probers::leave`].
#[derive(Default)]
pub(crate) struct Prober {
    is_counted: bool,
}

pub(crate) struct Probers(Atomic<u32>);

impl Probers {
    pub(crate) const fn new() -> Self {
        Self(Atomic::new(0))
    }

    /// Returns how many there are with this one.
    pub(crate) fn join(&self, prober: &mut Prober) -> u32 {
        if !core::mem::replace(&mut prober.is_counted, true) {
            self.0.add(1, Relaxed);
        }
        self.0.load(Relaxed)
    }

    pub(crate) fn leave(&self, prober: &mut Prober) {
        if core::mem::take(&mut prober.is_counted) {
            self.0.fetch_sub(1, Relaxed);
        }
    }
}
