// SPDX-License-Identifier: GPL-2.0

//! The send queue of a queue pair.
//!
//! Requests are staged through a [`SendPermit`], and [`SendQueue::post`] hands them over as one chain.
//! Staging always takes the request. If it cannot be carried out the queue fails, as it would had
//! the device refused it, and [`QueuePair::close`](crate::QueuePair::close) gives it back.

mod atomic;
mod chain;
mod heads;
mod probe_mr;
mod requests;
mod transfer;

pub use atomic::Atomic;
pub use heads::HEAD_CAPACITY;
pub(crate) use probe_mr::ProbeMr;
pub use transfer::{Direction, Local, RdmaRw};

use crate::queue_pair::{Half, SharedVerbs};
use crate::region::KeyState;
use crate::{dma, Config, Device, FastRegMr, Polled, WcStatus};
use chain::Work;
use kernel::prelude::*;
use kernel_ext::memory::{Cursor, Memory};
use requests::{Held, Requests, Slot};

/// A place in a peer's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RemoteAddr {
    /// The key of its region.
    pub rkey: u32,
    /// Its address there.
    pub addr: u64,
}

/// The part of a frame that is sent without a copy.
pub struct Body<M> {
    /// What it is part of.
    pub memory: M,
    /// Where it starts.
    pub start: Cursor,
    /// Its length. With the head it must fit in [`SendQueue::max_sge`] pieces.
    pub len: usize,
}

/// How a frame is sent.
#[derive(Clone, Copy, Debug, Default)]
pub struct SendFlags {
    /// Ask for a completion. The queue also asks for as many as it needs to keep moving.
    pub signaled: bool,
    /// Give the tag back only when the frame, and all before it, has reached the peer. On iWARP a
    /// completion alone does not mean that.
    pub confirmed: bool,
    /// Wake a peer that waits for solicited frames, by this frame or by one posted right behind it.
    /// A signaled frame always does.
    pub solicited: bool,
    /// Start only when earlier reads and atomics have finished.
    pub fenced: bool,
}

/// What a finished request gives back.
#[non_exhaustive]
pub struct SendCompletion<M, T> {
    /// How it ended. Of the requests that a failed queue holds, one has the cause and the rest
    /// are [`WcStatus::WrFlushErr`].
    pub status: WcStatus,
    /// Its memory.
    pub memory: Option<M>,
    /// Its region.
    pub region: Option<FastRegMr>,
    /// Its tag.
    pub tag: Option<T>,
}

/// Holds requests, and all that they name, until the device has finished with them.
///
/// # Examples
///
/// ```
/// use kernel::prelude::*;
/// use kernel_ext::{bytes::Bytes, memory::Cursor};
/// use rdma_ulp::{Body, SendFlags, SendQueue};
///
/// /// Sends `data` without a copy. A later `poll` gives it back, with the tag 7.
/// pub fn send(queue: &mut SendQueue<Bytes, u32>, data: Bytes) -> Result {
///     let body = Body { len: data.len(), start: Cursor::default(), memory: data };
///     let flags = SendFlags { signaled: true, ..SendFlags::default() };
///     queue.room().ok_or(EAGAIN)?.send(b"head", Some(body), flags, Some(7));
///     queue.post().map(drop).map_err(|_| EIO)
/// }
/// ```
pub struct SendQueue<M: Memory, T: Send + 'static>(pub(crate) Half<Requests<M, T>>);

impl<M: Memory, T: Send + 'static> SendQueue<M, T> {
    pub(crate) fn new(
        verbs: &SharedVerbs,
        sizes: &sys::ib_qp_cap,
        config: &Config,
    ) -> Result<Self> {
        let requests = Requests::new(verbs, sizes, config)?;
        Ok(Self(Half::new(requests, verbs, |verbs| {
            &verbs.send_remains
        })?))
    }

    /// Its device.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.0.ring.device
    }

    /// The most requests that it can hold.
    pub fn capacity(&self) -> usize {
        self.0.ring.order.capacity()
    }

    /// The requests that it holds.
    #[inline]
    pub fn held(&self) -> usize {
        self.0.ring.order.used()
    }

    /// The most pieces of memory in one frame, its head included.
    pub fn max_sge(&self) -> usize {
        self.0.ring.spans
    }

    /// Whether a completion has been asked for and has not come.
    #[inline]
    pub fn awaits_completion(&self) -> bool {
        self.0.ring.awaited != 0
    }

    /// Whether it holds requests that no awaited completion will give back.
    pub fn has_unsignaled(&self) -> bool {
        self.0.ring.unsignaled != 0
    }

    /// Whether [`SendPermit::probe`] is harmless at any time. An iWARP peer that has named no target for
    /// probes may end the connection if one finds it busy.
    pub fn has_safe_probes(&self) -> bool {
        !self.device().attr().iwarp || self.0.ring.has_probe_target()
    }

    /// Whether the peer may be sent to.
    ///
    /// The queue of a [`Connection`](crate::Connection) opens when that is established, or when a
    /// SEND arrives. On iWARP the accepting end must wait for the SEND. Any other queue is open.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.0.ring.status.may_send()
    }

    /// Whether a probe, or a SEND that is to be [confirmed](SendFlags::confirmed), may be staged.
    ///
    /// That needs an [open](SendQueue::is_open) queue, and on iWARP perhaps the peer's first SEND.
    #[inline]
    pub fn may_probe(&self) -> bool {
        self.0.ring.status.may_probe()
    }

    /// Whether [`SendQueue::room`] would succeed. If not, the queue is not open yet, has failed, or
    /// awaits a completion.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.has_slots() && self.is_open()
    }

    #[inline]
    fn has_slots(&self) -> bool {
        let ring = &self.0.ring;
        ring.has_room() && ring.transfer.is_none() && !ring.awaits_reads()
    }

    /// The right to stage one request.
    #[inline]
    pub fn room(&mut self) -> Option<SendPermit<'_, M, T>> {
        self.has_room().then(|| SendPermit(&mut self.0.ring))
    }

    /// The right to stage one REG_MR or LOCAL_INV. They do not reach the peer, so the queue need
    /// only be connected, and not yet open.
    #[inline]
    pub fn mr_room(&mut self) -> Option<MrPermit<'_, M, T>> {
        self.has_slots()
            .then(|| MrPermit(SendPermit(&mut self.0.ring)))
    }

    /// Posts what is staged. Returns how many requests have been posted since the last call.
    ///
    /// An error is for good: closing the queue pair is all that is left.
    #[inline(always)]
    pub fn post(&mut self) -> Result<usize, WcStatus> {
        let requests = &mut **self.0.ring;
        requests.continue_transfer();
        requests.post();
        requests
            .failure()
            .map_or(Ok(core::mem::take(&mut requests.posted)), Err)
    }

    /// Takes one batch of completions, and gives back in order what has succeeded. Call
    /// [`SendQueue::post`] afterwards if a transfer may be waiting for room.
    #[inline]
    pub fn poll(&mut self, mut give_back: impl FnMut(SendCompletion<M, T>)) -> Polled {
        let requests = &mut **self.0.ring;
        let completions = self.0.verbs.send_completions.poll(|completion| {
            // SAFETY: It is from this queue's own completion queue.
            unsafe { requests.complete(completion, &mut give_back) };
        });
        Polled {
            completions,
            failure: requests.failure(),
        }
    }
}

/// Room for one request in a [`SendQueue`].
pub struct SendPermit<'a, M: Memory, T>(&'a mut Requests<M, T>);

impl<M: Memory, T> SendPermit<'_, M, T> {
    /// Stages a frame: a copy of `head`, which is 1 to [`HEAD_CAPACITY`] bytes, and then `body`.
    #[inline]
    pub fn send(self, head: &[u8], body: Option<Body<M>>, flags: SendFlags, tag: Option<T>) {
        self.stage_frame(
            head.len(),
            |room| room.copy_from_slice(head),
            body,
            flags,
            tag,
        );
    }

    /// Stages a frame of `len` bytes, 1 to [`HEAD_CAPACITY`], which `write` makes in place. What it
    /// leaves unwritten is of an earlier frame of this queue.
    #[inline]
    pub fn send_with(
        self,
        len: usize,
        flags: SendFlags,
        tag: Option<T>,
        write: impl FnOnce(&mut [u8]),
    ) {
        self.stage_frame(len, write, None, flags, tag);
    }

    #[inline(always)]
    fn stage_frame(
        self,
        head_len: usize,
        write: impl FnOnce(&mut [u8]),
        body: Option<Body<M>>,
        flags: SendFlags,
        mut tag: Option<T>,
    ) {
        let requests = self.0;
        let confirming = tag.take_if(|_| flags.confirmed && requests.device.attr().iwarp);
        let mut slot = Slot::new(tag, flags.signaled || flags.confirmed);
        let inline = body.is_none() && head_len <= requests.inline;
        let mut work = requests.add_head(&mut slot, head_len, inline, write);
        if let Some(Body {
            memory,
            mut start,
            len,
        }) = body
        {
            // SAFETY: The memory goes into the slot.
            let gathered = unsafe {
                requests.gather(
                    &mut slot,
                    &memory,
                    &mut start,
                    len,
                    usize::MAX,
                    dma::TO_DEVICE,
                )
            };
            slot.memory = Some(memory);
            work = work.and(
                gathered.and_then(|got| (got == len).then_some(()).ok_or(WcStatus::Unmappable)),
            );
        }
        requests.stage(
            slot,
            work.map(|()| Work::Send {
                inline,
                solicited: flags.solicited,
                fenced: flags.fenced && requests.needs_fences(),
            }),
        );
        if confirming.is_some() {
            requests.stage_probe(confirming);
        }
    }

    /// Stages a read of nothing, which the peer's device answers without its protocol's help.
    pub fn probe(self, tag: T) {
        self.0.stage_probe(Some(tag));
    }

    /// Stages a read or a write of any size. The queue has no more room until all of it is staged,
    /// or on iWARP until a read has finished. A `tag` comes back when the bytes are there.
    pub fn rdma_rw(self, transfer: RdmaRw<M>, tag: Option<T>) {
        self.0.begin_transfer(transfer, tag);
    }

    /// Stages an atomic, which leaves the old value in the first 8 bytes of `result`.
    pub fn atomic(self, atomic: Atomic, remote: RemoteAddr, result: M, tag: Option<T>) {
        let mut slot = Slot::new(tag, true);
        let fits = result.is_writable() && atomic.is_possible(self.0.device.attr(), remote);
        let gathered = match fits {
            // SAFETY: The memory is writable, and goes into the slot.
            true => unsafe {
                self.0.gather(
                    &mut slot,
                    &result,
                    &mut Cursor::default(),
                    8,
                    1,
                    dma::FROM_DEVICE,
                )
            },
            false => Err(WcStatus::NotPosted),
        };
        slot.memory = Some(result);
        let work = gathered.and_then(|got| {
            (got == 8)
                .then_some(Work::Atomic(atomic, remote))
                .ok_or(WcStatus::Unmappable)
        });
        self.0.stage(slot, work);
    }

    /// Stages the registration of a bound region. Its key works from the next request on.
    pub fn reg_mr(self, region: FastRegMr, tag: T) {
        let may_be_repeated = self.0.may_repeat_registration();
        let stale_key = match region.is_invalid() {
            true => may_be_repeated.then_some(region.0.registered_key),
            false => Some(region.remote().rkey),
        };
        if let Some(key) = stale_key.filter(|_| self.can_use(&region)) {
            self.0.stage_invalidation(key);
        }
        let work = Work::register(&region.0.mr, region.0.access);
        self.change_key(region, KeyState::Valid, work, Slot::new(Some(tag), true));
    }

    /// Stages the end of a region's key. It is dead when the region comes back with success, which
    /// unless it is `signaled` waits for a later request's completion.
    pub fn local_inv(self, region: FastRegMr, signaled: bool, tag: T) {
        let work = Work::invalidate(&region);
        self.change_key(
            region,
            KeyState::Invalid,
            work,
            Slot::new(Some(tag), signaled),
        );
    }

    fn can_use(&self, region: &FastRegMr) -> bool {
        region.is_bound() && region.0.mr.mr.device == self.0.device
    }

    fn change_key(
        self,
        mut region: FastRegMr,
        outcome: KeyState,
        work: Work,
        mut slot: Slot<M, T>,
    ) {
        let usable = self.can_use(&region);
        if usable {
            region.0.state = KeyState::Unknown;
        }
        slot.held = Held::FastRegMr(region, outcome);
        self.0
            .stage(slot, usable.then_some(work).ok_or(WcStatus::NotPosted));
    }
}

/// Room for one WR on an MR, from [`SendQueue::mr_room`].
pub struct MrPermit<'a, M: Memory, T>(SendPermit<'a, M, T>);

impl<M: Memory, T> MrPermit<'_, M, T> {
    /// As [`SendPermit::reg_mr`].
    pub fn reg_mr(self, mr: FastRegMr, tag: T) {
        self.0.reg_mr(mr, tag);
    }

    /// As [`SendPermit::local_inv`].
    pub fn local_inv(self, mr: FastRegMr, signaled: bool, tag: T) {
        self.0.local_inv(mr, signaled, tag);
    }
}
