// SPDX-License-Identifier: GPL-2.0

//! The public handle of a send queue. Wraps `ib_post_send()`.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use super::permit::{MrPermit, SendPermit};
use super::rw::RwCtx;
use super::sq::{SendCompletion, Sq};
use crate::device::Device;
use crate::qp::{Config, SharedQp, Side};
use crate::wc::WcStatus;
use crate::work_queue::WorkQueue;
use core::mem::ManuallyDrop;
use kernel::prelude::*;
use kernel_ext::memory::Memory;
use portable::poll::Polled;

struct State<M: Memory, T> {
    /// First, because its WRs may name the memory that `rw` owns.
    sq: Sq<M, T>,
    rw: RwCtx<M, T>,
}

/// The send queue of a QP. It owns each WR's memory until the device has finished with it.
///
/// `M` is the type of that memory, and `T` a tag of the protocol's that comes back with a WR.
///
/// 1. [`SendQueue::room`] gives a [`SendPermit`], which stages one operation.
/// 2. [`SendQueue::post`] hands all that is staged to the device, as one chain.
/// 3. [`SendQueue::poll`] gives back, in order, what has succeeded.
///
/// After an error the queue takes no more WRs, and keeps the one that failed and all after it.
/// [`QueuePair::close`](crate::QueuePair::close) gives those back.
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
///     queue.post()?;
///     Ok(())
/// }
/// ```
#[doc(alias = "SQ")]
pub struct SendQueue<M: Memory, T: Send + 'static>(WorkQueue<State<M, T>>);

impl<M: Memory, T: Send + 'static> SendQueue<M, T> {
    pub(crate) fn new(qp: &SharedQp, cap: &sys::ib_qp_cap, config: &Config) -> Result<Self> {
        let state = State {
            sq: Sq::new(qp, cap, config)?,
            rw: RwCtx::new(),
        };
        Ok(Self(WorkQueue::new(state, qp, Side::Send)?))
    }

    #[inline(always)]
    fn sq(&self) -> &Sq<M, T> {
        &self.0.ring().sq
    }

    /// The QP's device.
    #[inline]
    pub fn device(&self) -> &Device {
        self.sq().device()
    }

    /// The most WRs that the queue can hold. One operation can take up to three at once, so the
    /// queue has no room when fewer than three are free.
    #[doc(alias = "max_send_wr")]
    pub fn capacity(&self) -> usize {
        self.sq().ring().capacity()
    }

    /// The WRs that the queue holds, whether posted or only staged.
    #[inline]
    pub fn held(&self) -> usize {
        self.sq().ring().used()
    }

    /// The most SGEs in one SEND, of which its head takes one.
    #[doc(alias = "max_send_sge")]
    pub fn max_sge(&self) -> usize {
        self.sq().max_sge()
    }

    /// Whether a signaled WR has yet to complete.
    #[inline]
    pub fn awaits_completion(&self) -> bool {
        self.sq().ring().awaits_wc()
    }

    /// Whether the newest WRs are unsignaled. Those come back only after a later WR is signaled.
    pub fn has_unsignaled(&self) -> bool {
        self.sq().ring().has_unsignaled()
    }

    /// Whether [`SendPermit::probe`] is harmless at any time.
    ///
    /// It is not on iWARP with a peer that does not use this layer: if that is siw, and busy, a
    /// probe may end the connection.
    pub fn has_safe_probes(&self) -> bool {
        !self.device().attr().iwarp || self.sq().has_probe_target()
    }

    /// Whether the peer may be sent to.
    ///
    /// The queue of a [`Connection`](crate::Connection) opens when that is established, or when a
    /// SEND arrives. On iWARP the accepting end must wait for the SEND. Any other queue is open.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.sq().status().may_send()
    }

    /// Whether a probe, or a SEND that is to be [confirmed](crate::SendFlags::confirmed), may be
    /// staged.
    ///
    /// That needs an [open](SendQueue::is_open) queue, and on iWARP perhaps the peer's first SEND.
    #[inline]
    pub fn may_probe(&self) -> bool {
        self.sq().status().may_probe()
    }

    /// Whether [`SendQueue::room`] would succeed. If not, the queue is not open yet, has failed, or
    /// awaits a WC.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.has_slots() && self.is_open()
    }

    #[inline]
    fn has_slots(&self) -> bool {
        let State { sq, rw } = self.0.ring();
        sq.ring().has_room() && rw.is_idle() && !sq.awaits_reads()
    }

    #[inline(always)]
    fn permit(&mut self) -> SendPermit<'_, M, T> {
        let State { sq, rw } = self.0.ring_mut();
        SendPermit::new(sq, rw)
    }

    /// The right to stage one operation, if the queue [has room](SendQueue::has_room).
    #[inline]
    pub fn room(&mut self) -> Option<SendPermit<'_, M, T>> {
        self.has_room().then(|| self.permit())
    }

    /// The right to stage one REG_MR or LOCAL_INV. They do not reach the peer, so the queue need
    /// only be connected, and not yet open.
    #[inline]
    pub fn mr_room(&mut self) -> Option<MrPermit<'_, M, T>> {
        self.has_slots().then(|| MrPermit::new(self.permit()))
    }

    /// Posts what is staged. Returns how many WRs have been posted since the last call.
    ///
    /// An error is for good: all that is left then is to close the QP.
    #[doc(alias = "ib_post_send")]
    #[inline(always)]
    pub fn post(&mut self) -> Result<usize, WcStatus> {
        let State { sq, rw } = self.0.ring_mut();
        rw.resume(sq);
        sq.post();
        let posted = sq.take_posted();
        match sq.ring().failure() {
            None => Ok(posted),
            Some(status) => Err(status),
        }
    }

    /// Takes one batch of WCs, and gives back in order the WRs that have succeeded.
    ///
    /// Call [`SendQueue::post`] afterwards if an RDMA READ or WRITE may be waiting for room.
    #[doc(alias = "ib_poll_cq")]
    #[inline]
    pub fn poll(&mut self, mut give_back: impl FnMut(SendCompletion<M, T>)) -> Polled<WcStatus> {
        let (State { sq, .. }, qp) = self.0.ring_and_qp();
        let completions = qp.send_cq().poll(|wc| {
            // SAFETY: `wc` is from the send CQ of this queue's QP.
            unsafe { sq.complete(wc, &mut give_back) };
        });
        Polled::new(completions, sq.ring().failure())
    }

    /// Frees the memory that it keeps for the next large WRs. Call it when the queue falls idle.
    pub fn trim(&mut self) {
        self.0.ring_mut().sq.trim();
    }

    pub(crate) fn belongs_to(&self, qp: &SharedQp) -> bool {
        self.0.belongs_to(qp)
    }

    /// Lets go of the QP, and keeps the WRs that have not been given back.
    pub(crate) fn into_unfinished(self) -> UnfinishedWrs<M, T> {
        UnfinishedWrs(self.0.into_ring())
    }
}

/// The WRs of a send queue whose QP is being closed. Dropping it leaks them.
pub(crate) struct UnfinishedWrs<M: Memory, T>(ManuallyDrop<KBox<State<M, T>>>);

impl<M: Memory, T> UnfinishedWrs<M, T> {
    /// # Safety
    ///
    /// The QP is destroyed or in RESET.
    pub(crate) unsafe fn give_back_all(self, mut give_back: impl FnMut(SendCompletion<M, T>)) {
        let mut state = ManuallyDrop::into_inner(self.0);
        // SAFETY: The QP is destroyed or in RESET (caller's guarantee).
        unsafe { state.sq.flush(&mut give_back) };
        // SAFETY: `state.sq` has just been flushed.
        if let Some(unstaged) = unsafe { state.rw.flush() } {
            give_back(unstaged);
        }
    }
}
