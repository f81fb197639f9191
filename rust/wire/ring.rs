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
