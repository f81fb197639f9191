// SPDX-License-Identifier: GPL-2.0

//! The ring of a send queue: who owns what between staging and completion.
//!
//! A completion finishes its own request and the unsignaled ones before it. Reads and atomics are
//! always signaled, since siw completes later requests ahead of them. Slots are given back in
//! order. After the first failure nothing more is given back until the queue pair is destroyed.

use super::chain::{Chain, Work};
use super::heads::Heads;
use super::probe_mr::ProbeMr;
use super::transfer::{Sinks, Underway, SINKS};
use crate::cm::MAX_DEPTH;
use crate::completion::Completion;
use crate::dma::{self, Way};
use crate::qp_status::{QpError, QpStatus};
use crate::queue_pair::Verbs;
use crate::region::KeyState;
use crate::testing::Step;
use crate::{Config, Device, Direction, FastRegMr, RemoteAddr, SendCompletion, WcStatus};
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel_ext::memory::{Cursor, Memory};
use portable::ring::Ring;

/// The most slots that one call on a [`SendPermit`](super::SendPermit), or one step of a transfer, takes.
const LARGEST_STEP: usize = 3;
/// A completion is asked for after this many bytes, so that large buffers come back soon, and a
/// slow link is not taken for a stalled one.
const MAX_UNSIGNALED_BYTES: usize = 256 << 10;
/// siw answers no read while one of its own waits for room among those that are outstanding, so two
/// hosts could wait for each other. This many probes leave room for the reads of one transfer.
const MOST_PROBES: u8 = MAX_DEPTH - SINKS as u8;

pub(super) enum Held {
    Nothing,
    /// A sink, by its index, that is free again when this request finishes.
    Sink(u8),
    /// One of [`MOST_PROBES`].
    Probe,
    /// A region, and the state of its key if this request succeeds.
    FastRegMr(FastRegMr, KeyState),
}

pub(super) struct Slot<M, T> {
    pub(super) memory: Option<M>,
    pub(super) tag: Option<T>,
    pub(super) held: Held,
    /// Of its `segments`, those from `first_mapped` on are mappings of its own, with `way`.
    segments: u8,
    first_mapped: u8,
    way: Way,
    pub(super) signaled: bool,
    finished: bool,
}

impl<M, T> Slot<M, T> {
    #[inline]
    pub(super) fn new(tag: Option<T>, signaled: bool) -> Self {
        Self {
            memory: None,
            tag,
            held: Held::Nothing,
            segments: 0,
            first_mapped: 0,
            way: dma::TO_DEVICE,
            signaled,
            finished: false,
        }
    }

    #[inline]
    fn owns_nothing(&self) -> bool {
        self.segments == self.first_mapped
            && self.memory.is_none()
            && self.tag.is_none()
            && matches!(self.held, Held::Nothing)
    }
}

/// # Invariants
///
/// The memory that a request names is owned by its slot, by a later one, or by `transfer`.
/// `queue_pair` is alive whenever a [`SendQueue`](super::SendQueue) can reach this value, and if
/// anything was posted it is destroyed before this value is dropped.
pub(crate) struct Requests<M: Memory, T> {
    pub(super) order: Ring,
    slots: KVVec<Slot<M, T>>,
    /// `spans` for each slot.
    segments: KVVec<sys::ib_sge>,
    pub(super) spans: usize,
    pub(super) inline: usize,
    heads: Heads,
    chain: Chain,
    pub(super) sinks: Sinks,
    beacon: Option<Arc<ProbeMr>>,
    /// On iWARP, those that have not been given back.
    probes: u8,
    pub(super) transfer: Option<Underway<M, T>>,
    max_unsignaled: usize,
    pub(super) unsignaled: usize,
    unsignaled_bytes: usize,
    pub(super) awaited: usize,
    pub(super) posted: usize,
    /// The first failure, and the slot to blame.
    failure: Option<(WcStatus, usize)>,
    pub(super) status: Arc<QpStatus>,
    queue_pair: *mut sys::ib_qp,
    pub(super) device: Device,
}

// SAFETY: Any thread may use a queue pair, and the chain points only at what this value owns.
unsafe impl<M: Memory, T: Send> Send for Requests<M, T> {}

impl<M: Memory, T> Requests<M, T> {
    pub(super) fn new(verbs: &Verbs, sizes: &sys::ib_qp_cap, config: &Config) -> Result<Self> {
        let (capacity, spans) = (sizes.max_send_wr as usize, sizes.max_send_sge as usize);
        if capacity <= LARGEST_STEP {
            return Err(EINVAL);
        }
        let mut slots = KVVec::with_capacity(capacity, GFP_KERNEL)?;
        for _ in 0..capacity {
            slots.push(Slot::new(None, false), GFP_KERNEL)?;
        }
        let mut segments = KVVec::with_capacity(capacity * spans, GFP_KERNEL)?;
        for _ in 0..capacity * spans {
            segments.push(dma::NO_SEGMENT, GFP_KERNEL)?;
        }
        let device = &verbs.device;
        Ok(Self {
            order: Ring::new(capacity),
            slots,
            segments,
            spans,
            inline: sizes.max_inline_data as usize,
            heads: Heads::new(device, capacity)?,
            chain: Chain::new(),
            sinks: Sinks::new(device, device.attr().iwarp || config.register_read_sinks)?,
            beacon: verbs.beacon.clone(),
            probes: 0,
            transfer: None,
            // A run that nothing will complete must leave room for the request that does.
            max_unsignaled: config.max_unsignaled.min((capacity - LARGEST_STEP) / 2),
            unsignaled: 0,
            unsignaled_bytes: 0,
            awaited: 0,
            posted: 0,
            failure: None,
            status: verbs.status.clone(),
            queue_pair: verbs.raw(),
            device: device.clone(),
        })
    }

    #[inline]
    pub(super) fn failure(&self) -> Option<WcStatus> {
        self.failure.map(|(status, _)| status)
    }

    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.order.free() >= LARGEST_STEP && self.failure.is_none()
    }

    /// Whether iWARP's reads hold back whatever would follow them.
    #[inline]
    pub(super) fn awaits_reads(&self) -> bool {
        self.sinks.holding_back != 0 || self.probes >= MOST_PROBES
    }

    /// On iWARP nothing is staged behind an unfinished transfer's read. A fence could then wait
    /// only for probes, during which siw would answer none of the peer's.
    pub(super) fn needs_fences(&self) -> bool {
        let limits = self.device.attr();
        !limits.iwarp || limits.atomics
    }

    /// When rxe sends a request again it also repeats the registrations behind it, which then fail.
    /// It holds an invalidation back until all before it is done, so one must go first.
    pub(super) fn may_repeat_registration(&self) -> bool {
        self.device.is_rxe() && self.order.used() != 0
    }

    pub(super) fn stage_invalidation(&mut self, key: u32) {
        let work = Work::Invalidate { key, fenced: false };
        self.stage(Slot::new(None, false), Ok(work));
    }

    /// The place for the next segment of the request that is being made.
    #[inline]
    fn next_segment(&mut self, slot: &Slot<M, T>) -> Option<&mut sys::ib_sge> {
        let used = usize::from(slot.segments);
        let index = self.order.next_free().filter(|_| used < self.spans)?;
        self.segments.get_mut(index * self.spans + used)
    }

    /// Starts a request with a segment that it does not own.
    #[inline]
    pub(super) fn add_borrowed(
        &mut self,
        slot: &mut Slot<M, T>,
        segment: sys::ib_sge,
    ) -> Result<(), WcStatus> {
        self.unsignaled_bytes += segment.length as usize;
        *self.next_segment(slot).ok_or(WcStatus::Unmappable)? = segment;
        (slot.segments, slot.first_mapped) = (1, 1);
        Ok(())
    }

    #[inline(always)]
    pub(super) fn add_head(
        &mut self,
        slot: &mut Slot<M, T>,
        len: usize,
        inline: bool,
        write: impl FnOnce(&mut [u8]),
    ) -> Result<(), WcStatus> {
        let index = self.order.next_free().filter(|_| len != 0);
        let segment = index.and_then(|index| self.heads.write(index, len, inline, write));
        self.add_borrowed(slot, segment.ok_or(WcStatus::Unmappable)?)
    }

    /// Adds to a request the next `len` bytes of `memory`, or as many as it has and as fit in
    /// `spans` segments. Returns how many.
    ///
    /// # Safety
    ///
    /// The slot is staged next, and the memory is kept as the invariant says. If the device is to
    /// write it, it is writable.
    #[inline]
    pub(super) unsafe fn gather(
        &mut self,
        slot: &mut Slot<M, T>,
        memory: &M,
        cursor: &mut Cursor,
        len: usize,
        spans: usize,
        way: Way,
    ) -> Result<usize, WcStatus> {
        Step::Post.check().map_err(|_| WcStatus::Unmappable)?;
        let start = self.order.next_free().ok_or(WcStatus::Unmappable)? * self.spans;
        let places = self
            .segments
            .get_mut(start + usize::from(slot.segments)..start + self.spans.min(spans));
        let mut left = len;
        slot.way = way;
        for place in places.unwrap_or_default() {
            let Some(span) = cursor.take(memory, left) else {
                break;
            };
            // SAFETY: The caller keeps the memory until the slot is given back, which unmaps it.
            *place = unsafe { self.device.map(span, way) }.map_err(|_| WcStatus::Unmappable)?;
            slot.segments += 1;
            left -= span.len;
        }
        self.unsignaled_bytes += len - left;
        Ok(len - left)
    }

    /// Puts a request in the next slot, which [`Requests::has_room`] has promised.
    #[inline(always)]
    pub(super) fn stage(&mut self, mut slot: Slot<M, T>, work: Result<Work, WcStatus>) {
        let Some((index, place)) = self
            .order
            .push()
            .and_then(|index| Some((index, self.slots.get_mut(index)?)))
        else {
            // Unreachable, and the device may be using the memory.
            return core::mem::forget(slot);
        };
        slot.signaled |=
            self.unsignaled >= self.max_unsignaled || self.unsignaled_bytes >= MAX_UNSIGNALED_BYTES;
        let (signaled, start) = (slot.signaled, index * self.spans);
        let segments = self
            .segments
            .get_mut(start..start + usize::from(slot.segments));
        *place = slot;
        match work {
            Ok(work) if self.failure.is_none() => {
                self.chain
                    .push(work, index, segments.unwrap_or_default(), signaled)
            }
            Ok(_) => {}
            Err(status) => {
                self.failure.get_or_insert((status, index));
                self.status.fail(QpError::Staging(status));
            }
        }
        if signaled {
            (self.unsignaled, self.unsignaled_bytes) = (0, 0);
            self.awaited += 1;
        } else {
            self.unsignaled += 1;
        }
        if self.chain.is_full() {
            self.post();
        }
    }

    pub(super) fn has_probe_target(&self) -> bool {
        self.beacon.as_deref().and_then(ProbeMr::probe).is_some()
    }

    pub(super) fn stage_probe(&mut self, tag: Option<T>) {
        let mut slot = Slot::new(tag, true);
        let empty = sys::ib_sge {
            lkey: self.device.lkey(),
            ..dma::NO_SEGMENT
        };
        let aimed = self.beacon.as_ref().and_then(|beacon| beacon.probe());
        let (sink, remote) = aimed.unwrap_or((empty, RemoteAddr::default()));
        // iWARP wants one segment in every read, and some other adapters take length 0 for 2 GiB.
        let added = match self.device.attr().iwarp {
            true => {
                (slot.held, self.probes) = (Held::Probe, self.probes + 1);
                self.add_borrowed(&mut slot, sink)
            }
            false => Ok(()),
        };
        self.stage(
            slot,
            added.map(|()| Work::Transfer(Direction::Read, remote)),
        );
    }

    #[inline(always)]
    pub(super) fn post(&mut self) {
        if !self.chain.is_empty() && self.failure.is_none() {
            self.post_chain();
        }
    }

    fn post_chain(&mut self) {
        let posted = Step::Post.check().and_then(|()| {
            // SAFETY: Both requirements are the invariant.
            unsafe { self.chain.post(&self.device, self.queue_pair) }
        });
        match posted {
            Ok(posted) => self.posted += posted,
            Err(error) => {
                self.failure = Some((WcStatus::NotPosted, usize::MAX));
                self.status.fail(QpError::Post(error));
            }
        }
    }

    /// # Safety
    ///
    /// The completion is of this queue pair's send queue.
    #[inline]
    pub(super) unsafe fn complete(
        &mut self,
        completion: Completion,
        give_back: &mut impl FnMut(SendCompletion<M, T>),
    ) {
        let position = self.order.position(completion.slot);
        let Some(position) = position.filter(|_| completion.status == WcStatus::Success) else {
            let status = if position.is_some() {
                completion.status
            } else {
                WcStatus::WrFlushErr
            };
            let vendor_err = completion.vendor_err;
            self.status.fail(QpError::Completion { status, vendor_err });
            // A real error can follow the flushes of requests before it.
            if self
                .failure
                .is_none_or(|(known, _)| known == WcStatus::WrFlushErr && status != known)
            {
                self.failure = Some((status, completion.slot));
            }
            return;
        };
        for earlier in (0..=position).rev() {
            match self
                .order
                .slot(earlier)
                .and_then(|index| self.slots.get_mut(index))
            {
                Some(slot) if earlier == position || !slot.signaled => slot.finished = true,
                _ => {}
            }
        }
        self.awaited = self.awaited.saturating_sub(1);
        // On iWARP a request can succeed after an earlier one has failed.
        while self.oldest_is_finished()
            && self
                .failure
                .is_none_or(|(_, blamed)| self.order.oldest() != Some(blamed))
        {
            // SAFETY: It has finished, as have all before it.
            unsafe { self.give_back_oldest(WcStatus::Success, give_back) };
        }
    }

    #[inline]
    fn oldest_is_finished(&self) -> bool {
        self.order
            .oldest()
            .and_then(|index| self.slots.get(index))
            .is_some_and(|slot| slot.finished)
    }

    /// # Safety
    ///
    /// The device has finished with the oldest request, and with `status`.
    #[inline]
    unsafe fn give_back_oldest(
        &mut self,
        status: WcStatus,
        give_back: &mut impl FnMut(SendCompletion<M, T>),
    ) {
        let Some((index, slot)) = self
            .order
            .pop()
            .and_then(|index| Some((index, self.slots.get_mut(index)?)))
        else {
            return;
        };
        if status == WcStatus::Success && slot.owns_nothing() {
            return;
        }
        let start = index * self.spans;
        let mapped = self
            .segments
            .get(start + usize::from(slot.first_mapped)..start + usize::from(slot.segments));
        for segment in mapped.unwrap_or_default() {
            // SAFETY: `gather` mapped it for this slot alone.
            unsafe { self.device.unmap(segment, slot.way) };
        }
        let region = match core::mem::replace(&mut slot.held, Held::Nothing) {
            Held::Nothing => None,
            Held::Probe => {
                self.probes -= 1;
                None
            }
            Held::Sink(sink) => {
                // SAFETY: This request invalidated it. After a failure the sinks are gone.
                unsafe { self.sinks.put_back(sink) };
                None
            }
            Held::FastRegMr(mut region, outcome) => {
                if status == WcStatus::Success {
                    region.0.state = outcome;
                    region.0.registered_key = region.remote().rkey;
                }
                Some(region)
            }
        };
        let (memory, tag) = (slot.memory.take(), slot.tag.take());
        if memory.is_some() || tag.is_some() || status != WcStatus::Success {
            give_back(SendCompletion {
                status,
                memory,
                region,
                tag,
            });
        }
    }

    /// # Safety
    ///
    /// The queue pair is destroyed or in RESET, or nothing was ever posted.
    pub(crate) unsafe fn give_back_all(&mut self, mut give_back: impl FnMut(SendCompletion<M, T>)) {
        // Their keys may still be valid, and lead to memory that the slots own.
        self.sinks.deregister();
        while let Some(index) = self.order.oldest() {
            let blamed = self.failure.filter(|&(_, blamed)| blamed == index);
            // SAFETY: The device has let go of everything.
            unsafe {
                self.give_back_oldest(
                    blamed.map_or(WcStatus::WrFlushErr, |(status, _)| status),
                    &mut give_back,
                )
            };
        }
        if let Some(transfer) = self.transfer.take() {
            give_back(transfer.abandon());
        }
    }
}

impl<M: Memory, T> Drop for Requests<M, T> {
    fn drop(&mut self) {
        // SAFETY: This is the invariant.
        unsafe { self.give_back_all(drop) };
    }
}
