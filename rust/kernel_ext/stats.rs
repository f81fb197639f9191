// SPDX-License-Identifier: GPL-2.0

//! A protocol's counters: its events, then its dropped connections and refused requests by reason.

use crate::counters::Counters;
use core::marker::PhantomData;
use kernel::error::Result;
use portable::names::Named;

/// A per-CPU counter for each value of three enumerations, which [`named_enum`](crate::named_enum)
/// declares.
pub struct Stats<Event, Reason, Refusal> {
    counters: Counters,
    _names: PhantomData<fn(Event, Reason, Refusal)>,
}

impl<Event: Named, Reason: Named, Refusal: Named> Stats<Event, Reason, Refusal> {
    const FIRST_DROP: usize = Event::COUNT;
    const FIRST_REFUSAL: usize = Self::FIRST_DROP + Reason::COUNT;

    /// Allocates them, at 0.
    pub fn new() -> Result<Self> {
        Ok(Self {
            counters: Counters::new(Self::FIRST_REFUSAL + Refusal::COUNT)?,
            _names: PhantomData,
        })
    }

    /// Counts one event.
    #[inline]
    pub fn count(&self, event: Event) {
        self.add(event, 1);
    }

    /// Counts `amount` events.
    #[inline]
    pub fn add(&self, event: Event, amount: usize) {
        if amount != 0 {
            self.counters.add(event.index(), amount as u64);
        }
    }

    /// Counts a connection, or an attempt at one, that has failed.
    pub fn count_drop(&self, reason: Reason) {
        self.counters.add(Self::FIRST_DROP + reason.index(), 1);
    }

    /// Counts `amount` connect requests that were refused.
    pub fn count_refusals(&self, refusal: Refusal, amount: u64) {
        self.counters
            .add(Self::FIRST_REFUSAL + refusal.index(), amount);
    }

    /// The name, in two parts, and the value of the counter at `index`. Events come first, each at
    /// its own number.
    pub fn get(&self, index: usize) -> Option<([&'static str; 2], u64)> {
        let name = if index < Self::FIRST_DROP {
            ["", Event::name_at(index)?]
        } else if index < Self::FIRST_REFUSAL {
            ["drop_", Reason::name_at(index - Self::FIRST_DROP)?]
        } else {
            ["reject_", Refusal::name_at(index - Self::FIRST_REFUSAL)?]
        };
        Some((name, self.counters.sum(index)?))
    }
}
