// SPDX-License-Identifier: GPL-2.0

//! The slots of a send queue: which WRs are signaled, which a WC finishes, and which is to blame.
//!
//! Each WR has a slot, whose index is its `wr_id`. A slot is in one of five states, which decide who
//! may touch the memory that its WR names:
//!
//! 1. **Free.** It has no WR.
//! 2. **Staged,** after [`SendRing::push`]. The slot owns the memory, and the device has not seen it.
//! 3. **Posted.** The slot owns the memory, and the device may be using it. The ring does not tell
//!    this from 2, since a post that fails may have handed over any part of a chain.
//! 4. **Finished,** after [`SendRing::complete`]. The device has let go. The slot waits for all
//!    before it, and then [`SendRing::pop_finished`] frees it.
//! 5. **Stranded,** in a failed queue. The device may be using the memory until the QP is destroyed,
//!    and only then may [`SendRing::pop_unfinished`] free the slot.
//!
//! A WC finishes its own WR and the unsignaled ones before it. It does not finish an earlier
//! signaled one, because siw completes a SEND ahead of a READ that came first.

use crate::wc::WcStatus;
use crate::wr::NO_SLOT;
use kernel::prelude::*;
use kernel::warn_on;
use portable::ring::Ring;

/// The most slots that one call on a `SendPermit`, or one step of an RDMA READ or WRITE, takes.
const MAX_SLOTS_PER_STEP: usize = 3;
/// A WR is signaled after this many bytes, so that large buffers come back soon, and a slow link is
/// not taken for a stalled one.
const MAX_UNSIGNALED_BYTES: usize = 256 << 10;

struct Slot<R> {
    resources: R,
    signaled: bool,
    finished: bool,
}

#[derive(Clone, Copy)]
struct Failure {
    status: WcStatus,
    /// The WR that has the status. All others are flushed.
    wr_id: usize,
}

/// `R` is what a WR owns. A slot that is freed keeps its `R`, from which the caller takes all
/// that needs a drop.
pub(super) struct SendRing<R> {
    order: Ring,
    slots: KVVec<Slot<R>>,
    max_unsignaled: usize,
    /// The WRs since the last signaled one, and their bytes.
    unsignaled: usize,
    unsignaled_bytes: usize,
    /// The signaled WRs whose WC has not come.
    awaited: usize,
    failure: Option<Failure>,
}

impl<R: Default> SendRing<R> {
    pub(super) fn new(capacity: usize, max_unsignaled: usize) -> Result<Self> {
        if capacity <= MAX_SLOTS_PER_STEP {
            return Err(EINVAL);
        }
        let mut slots = KVVec::with_capacity(capacity, GFP_KERNEL)?;
        for _ in 0..capacity {
            slots.push_within_capacity(Slot {
                resources: R::default(),
                signaled: false,
                finished: false,
            })?;
        }
        Ok(Self {
            order: Ring::new(capacity),
            slots,
            // A run of unsignaled WRs must leave room for the signaled one that finishes it.
            max_unsignaled: max_unsignaled.min((capacity - MAX_SLOTS_PER_STEP) / 2),
            unsignaled: 0,
            unsignaled_bytes: 0,
            awaited: 0,
            failure: None,
        })
    }

    pub(super) fn capacity(&self) -> usize {
        self.order.capacity()
    }

    #[inline]
    pub(super) fn used(&self) -> usize {
        self.order.used()
    }

    #[inline]
    pub(super) fn awaits_wc(&self) -> bool {
        self.awaited != 0
    }

    #[inline]
    pub(super) fn has_unsignaled(&self) -> bool {
        self.unsignaled != 0
    }

    #[inline]
    pub(super) fn failure(&self) -> Option<WcStatus> {
        self.failure.map(|failure| failure.status)
    }

    /// Whether it can take [`MAX_SLOTS_PER_STEP`] more WRs.
    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.order.free() >= MAX_SLOTS_PER_STEP && self.failure.is_none()
    }

    /// The slot that the next WR will get.
    #[inline]
    pub(super) fn next_free(&self) -> Option<usize> {
        self.order.next_free()
    }

    /// Counts bytes of the next WR.
    #[inline]
    pub(super) fn add_bytes(&mut self, len: usize) {
        self.unsignaled_bytes = self.unsignaled_bytes.saturating_add(len);
    }

    /// Gives a WR the next slot. Returns that, and whether the WR must be signaled.
    ///
    /// The caller has checked [`SendRing::has_room`], so `None` is a bug. The queue has then failed.
    #[inline(always)]
    pub(super) fn push(&mut self, resources: R, wants_signal: bool) -> Option<(usize, bool)> {
        let Some((index, signaled, place)) = self.push_empty(wants_signal) else {
            // The last WR of a READ or a WRITE owns memory that earlier WRs may still be using.
            core::mem::forget(resources);
            return None;
        };
        *place = resources;
        Some((index, signaled))
    }

    /// As [`SendRing::push`], for a caller that fills in the slot's `R` itself.
    #[inline(always)]
    pub(super) fn push_empty(&mut self, wants_signal: bool) -> Option<(usize, bool, &mut R)> {
        let index = self.order.push();
        let Some((index, slot)) = index.and_then(|index| Some((index, self.slots.get_mut(index)?)))
        else {
            warn_on!(true);
            self.failure.get_or_insert(Failure {
                status: WcStatus::NotPosted,
                wr_id: NO_SLOT,
            });
            return None;
        };
        let signaled = wants_signal
            || self.unsignaled >= self.max_unsignaled
            || self.unsignaled_bytes >= MAX_UNSIGNALED_BYTES;
        slot.signaled = signaled;
        slot.finished = false;
        if signaled {
            self.unsignaled = 0;
            self.unsignaled_bytes = 0;
            self.awaited += 1;
        } else {
            self.unsignaled += 1;
        }
        Some((index, signaled, &mut slot.resources))
    }

    /// Fails the queue for a WR that never reached the device, unless it has failed already.
    #[cold]
    pub(super) fn fail(&mut self, status: WcStatus, wr_id: usize) {
        self.failure.get_or_insert(Failure { status, wr_id });
    }

    /// Takes a WC. If that fails the queue, it returns the status to report.
    #[inline]
    pub(super) fn complete(&mut self, wr_id: usize, status: WcStatus) -> Result<(), WcStatus> {
        let (Some(position), WcStatus::Success) = (self.order.position(wr_id), status) else {
            return Err(self.complete_in_error(wr_id, status));
        };
        // The WRs up to this one are at most two runs of slots, since the ring may wrap.
        let oldest = self.order.oldest().unwrap_or(0);
        let (wrapped, from_oldest) = self.slots.split_at_mut(oldest);
        for slot in Iterator::chain(from_oldest.iter_mut(), wrapped).take(position) {
            slot.finished |= !slot.signaled;
        }
        if let Some(slot) = self.slots.get_mut(wr_id) {
            slot.finished = true;
        }
        self.awaited = self.awaited.saturating_sub(1);
        Ok(())
    }

    #[cold]
    fn complete_in_error(&mut self, wr_id: usize, mut status: WcStatus) -> WcStatus {
        if self.order.position(wr_id).is_some() {
            // It has had a WC of its own, so no later one may finish it.
            if let Some(slot) = self.slots.get_mut(wr_id) {
                slot.signaled = true;
            }
        } else {
            // The probe MR's WRs have no slot. But they are unsignaled, so no WC reports a success.
            warn_on!(status == WcStatus::Success && self.failure.is_none());
            status = WcStatus::WrFlushErr;
        }
        // The WC with the cause can follow the flushes of the WRs before it.
        let is_better =
            |known: Failure| known.status == WcStatus::WrFlushErr && status != known.status;
        if self.failure.is_none_or(is_better) {
            self.failure = Some(Failure { status, wr_id });
        }
        status
    }

    /// Frees the oldest slot if its WR has succeeded, and returns its index.
    #[inline]
    pub(super) fn pop_finished(&mut self) -> Option<usize> {
        let index = self.order.oldest()?;
        // On iWARP a WR can succeed after an unsignaled one has failed, which marks that as finished.
        let is_blamed = self.failure.is_some_and(|failure| failure.wr_id == index);
        if !self.slots.get(index)?.finished || is_blamed {
            return None;
        }
        self.order.pop()
    }

    /// Frees the oldest slot whatever its state, and returns its index and its WR's status.
    pub(super) fn pop_unfinished(&mut self) -> Option<(usize, WcStatus)> {
        let index = self.order.pop()?;
        match self.failure {
            Some(failure) if failure.wr_id == index => Some((index, failure.status)),
            _ => Some((index, WcStatus::WrFlushErr)),
        }
    }

    #[inline]
    pub(super) fn resources_mut(&mut self, index: usize) -> Option<&mut R> {
        Some(&mut self.slots.get_mut(index)?.resources)
    }
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kunit_tests(rdma_send_ring)]
mod tests {
    use super::*;

    /// Pushes a WR for each entry of `signaled`. Each owns its own `wr_id`.
    fn ring_with(signaled: &[bool]) -> Result<SendRing<usize>> {
        let mut ring = SendRing::new(16, 16)?;
        for (wr_id, &signaled) in signaled.iter().enumerate() {
            ring.push(wr_id, signaled).ok_or(ENOSPC)?;
        }
        Ok(ring)
    }

    /// Frees the slots that can be freed, and returns a bit for each.
    fn finished(ring: &mut SendRing<usize>) -> u32 {
        core::iter::from_fn(|| ring.pop_finished())
            .map(|index| 1 << index)
            .sum()
    }

    #[test]
    fn a_wc_finishes_the_unsignaled_wrs_before_it() -> Result {
        let mut ring = ring_with(&[false, false, true, false])?;
        assert_eq!(finished(&mut ring), 0);
        assert!(ring.awaits_wc());
        assert_eq!(ring.complete(2, WcStatus::Success), Ok(()));
        assert_eq!(finished(&mut ring), 0b111);
        assert_eq!(ring.used(), 1);
        assert!(!ring.awaits_wc());
        assert!(ring.has_unsignaled());
        Ok(())
    }

    #[test]
    fn a_send_that_overtakes_a_read_waits_for_it() -> Result {
        let mut ring = ring_with(&[false, true, false, true])?;
        assert_eq!(ring.complete(3, WcStatus::Success), Ok(()));
        assert_eq!(finished(&mut ring), 0b1);
        assert_eq!(ring.complete(1, WcStatus::Success), Ok(()));
        assert_eq!(finished(&mut ring), 0b1110);
        Ok(())
    }

    #[test]
    fn a_slot_that_is_used_again_is_not_finished() -> Result {
        let mut ring = SendRing::<usize>::new(4, 0)?;
        for turn in 0..10 {
            assert_eq!(ring.push(turn, true), Some((turn % 4, true)));
            assert_eq!(ring.pop_finished(), None);
            assert_eq!(ring.complete(turn % 4, WcStatus::Success), Ok(()));
            assert_eq!(ring.pop_finished(), Some(turn % 4));
            assert_eq!(ring.resources_mut(turn % 4).copied(), Some(turn));
        }
        Ok(())
    }

    #[test]
    fn a_ring_without_room_always_awaits_a_wc() -> Result {
        for capacity in 4..40 {
            let mut ring = SendRing::<usize>::new(capacity, usize::MAX)?;
            while ring.has_room() {
                ring.push(0, false).ok_or(ENOSPC)?;
            }
            assert_eq!(ring.used(), capacity - 2);
            assert!(ring.awaits_wc());
        }
        assert!(SendRing::<usize>::new(3, 1).is_err());
        Ok(())
    }

    #[test]
    fn a_wr_is_signaled_after_so_many_wrs_or_bytes() -> Result {
        let mut ring = SendRing::<usize>::new(64, 2)?;
        let mut push = |bytes| {
            ring.add_bytes(bytes);
            ring.push(0, false).map(|(_, signaled)| signaled)
        };
        for signaled in [false, false, true, false, false, true] {
            assert_eq!(push(1), Some(signaled));
        }
        assert_eq!(push(MAX_UNSIGNALED_BYTES - 1), Some(false));
        assert_eq!(push(1), Some(true));
        assert_eq!(push(1), Some(false));
        Ok(())
    }

    #[test]
    fn the_cause_replaces_a_flush_and_then_stays() -> Result {
        let mut ring = ring_with(&[true; 4])?;
        assert!(ring.complete(0, WcStatus::WrFlushErr).is_err());
        assert!(!ring.has_room());
        assert_eq!(
            ring.complete(1, WcStatus::RemAccessErr),
            Err(WcStatus::RemAccessErr)
        );
        assert!(ring.complete(2, WcStatus::RetryExcErr).is_err());
        ring.fail(WcStatus::NotPosted, 3);
        assert_eq!(ring.failure(), Some(WcStatus::RemAccessErr));
        assert_eq!(finished(&mut ring), 0);
        assert_eq!(ring.pop_unfinished(), Some((0, WcStatus::WrFlushErr)));
        assert_eq!(ring.pop_unfinished(), Some((1, WcStatus::RemAccessErr)));
        assert_eq!(ring.pop_unfinished(), Some((2, WcStatus::WrFlushErr)));
        assert_eq!(ring.pop_unfinished(), Some((3, WcStatus::WrFlushErr)));
        assert_eq!(ring.pop_unfinished(), None);
        Ok(())
    }

    #[test]
    fn a_later_success_does_not_cover_a_failed_wr() -> Result {
        let mut ring = ring_with(&[false, false, true])?;
        assert!(ring.complete(1, WcStatus::RemAccessErr).is_err());
        assert_eq!(ring.complete(2, WcStatus::Success), Ok(()));
        assert_eq!(finished(&mut ring), 0b1);
        assert_eq!(ring.pop_unfinished(), Some((1, WcStatus::RemAccessErr)));
        Ok(())
    }

    #[test]
    fn nor_one_that_is_not_the_cause() -> Result {
        let mut ring = ring_with(&[false, false, true])?;
        ring.fail(WcStatus::NotPosted, usize::MAX);
        assert!(ring.complete(1, WcStatus::WrFlushErr).is_err());
        assert_eq!(ring.complete(2, WcStatus::Success), Ok(()));
        assert_eq!(finished(&mut ring), 0b1);
        assert_eq!(ring.pop_unfinished(), Some((1, WcStatus::WrFlushErr)));
        Ok(())
    }

    #[test]
    fn an_error_of_the_probe_mr_is_a_flush() -> Result {
        let mut ring = ring_with(&[true])?;
        assert_eq!(
            ring.complete(NO_SLOT, WcStatus::RemOpErr),
            Err(WcStatus::WrFlushErr)
        );
        assert_eq!(ring.pop_unfinished(), Some((0, WcStatus::WrFlushErr)));
        Ok(())
    }
}
