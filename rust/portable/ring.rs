// SPDX-License-Identifier: GPL-2.0

//! The arithmetic of a first-in, first-out ring of any size.

/// Which of `capacity` slots are in use. The slots themselves are the caller's.
#[derive(Clone, Copy, Debug)]
pub struct Ring {
    capacity: usize,
    oldest: usize,
    /// The slot after the newest.
    next: usize,
    used: usize,
}

impl Ring {
    /// An empty ring.
    pub const fn new(capacity: usize) -> Self {
        Self {
            capacity,
            oldest: 0,
            next: 0,
            used: 0,
        }
    }

    /// The number of slots.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// The number of slots in use.
    #[inline]
    pub fn used(&self) -> usize {
        self.used
    }

    /// The number of slots not in use.
    #[inline]
    pub fn free(&self) -> usize {
        self.capacity.wrapping_sub(self.used)
    }

    #[inline]
    fn slot_after(&self, distance: usize) -> usize {
        let slot = self.oldest.wrapping_add(distance);
        slot.checked_sub(self.capacity).unwrap_or(slot)
    }

    #[inline]
    fn following(&self, slot: usize) -> usize {
        match slot.wrapping_add(1) {
            end if end == self.capacity => 0,
            next => next,
        }
    }

    /// The slot that [`Ring::pop`] would free.
    #[inline]
    pub fn oldest(&self) -> Option<usize> {
        (self.used != 0).then_some(self.oldest)
    }

    /// The used slot that has `position` older ones before it.
    #[inline]
    pub fn slot(&self, position: usize) -> Option<usize> {
        (position < self.used).then(|| self.slot_after(position))
    }

    /// How many older slots precede `slot`, if it is in use.
    #[inline]
    pub fn position(&self, slot: usize) -> Option<usize> {
        let position = slot
            .checked_sub(self.oldest)
            .unwrap_or(slot.wrapping_add(self.capacity).wrapping_sub(self.oldest));
        (slot < self.capacity && position < self.used).then_some(position)
    }

    /// The slot that [`Ring::push`] would take.
    #[inline]
    pub fn next_free(&self) -> Option<usize> {
        (self.used < self.capacity).then_some(self.next)
    }

    /// Takes a slot.
    #[inline]
    pub fn push(&mut self) -> Option<usize> {
        let slot = self.next_free()?;
        self.next = self.following(slot);
        self.used = self.used.wrapping_add(1);
        Some(slot)
    }

    /// Frees the oldest slot.
    #[inline]
    pub fn pop(&mut self) -> Option<usize> {
        let slot = self.oldest()?;
        self.oldest = self.following(slot);
        self.used = self.used.wrapping_sub(1);
        Some(slot)
    }
}

#[cfg(test)]
mod tests {
    use super::Ring;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};
    use std::collections::VecDeque;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(18634), failure_persistence: None, ..Config::default() })]

        #[test]
        fn behaves_as_a_queue_of_slots(capacity in prop_oneof![0..9usize, 255..258usize], seed: u64) {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut ring = Ring::new(capacity);
            let mut used = VecDeque::new();
            let mut free: VecDeque<_> = (0..capacity).collect();
            for _ in 0..40 {
                for _ in 0..rng.usize(..capacity + 2) {
                    prop_assert_eq!(ring.next_free(), free.front().copied());
                    prop_assert_eq!(ring.push(), free.front().copied());
                    used.extend(free.pop_front());
                }
                for _ in 0..rng.usize(..capacity + 2) {
                    prop_assert_eq!(ring.pop(), used.front().copied());
                    free.extend(used.pop_front());
                }
                prop_assert_eq!((ring.capacity(), ring.used(), ring.free()), (capacity, used.len(), free.len()));
                for n in [0, rng.usize(..=capacity), used.len(), capacity, usize::MAX] {
                    prop_assert_eq!(ring.slot(n), used.get(n).copied());
                    prop_assert_eq!(ring.position(n), used.iter().position(|&slot| slot == n));
                }
            }
        }
    }
}
