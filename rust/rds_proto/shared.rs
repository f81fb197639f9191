// SPDX-License-Identifier: GPL-2.0

//! What the engines of one connection share without a lock. It outlasts each QP.

use crate::atomic::Word;
use crate::credits::Credits;

/// The atomics of one connection.
pub struct Shared<W> {
    credits: Credits<W>,
    sequences: Sequences<W>,
    pending: Pending<W>,
}

impl<W: Word + Default> Default for Shared<W> {
    fn default() -> Self {
        Self {
            credits: Credits::new(W::default()),
            sequences: Sequences::default(),
            pending: Pending(Default::default()),
        }
    }
}

impl<W> Shared<W> {
    /// The credits of the present QP.
    #[inline]
    pub fn credits(&self) -> &Credits<W> {
        &self.credits
    }

    /// The message numbers.
    #[inline]
    pub fn sequences(&self) -> &Sequences<W> {
        &self.sequences
    }

    #[inline]
    pub(crate) fn pending(&self) -> &Pending<W> {
        &self.pending
    }
}

/// The message numbers that carry over from one QP to the next.
#[derive(Default)]
pub struct Sequences<W> {
    /// Only the sending side writes it.
    highest_sent: W,
    /// Only the receiving side writes it, or the handshake while that side is stopped.
    peer_ack: W,
    peer_incarnation: W,
}

impl<W: Word> Sequences<W> {
    /// The highest number that the peer has acknowledged.
    #[inline]
    pub fn peer_ack(&self) -> u64 {
        self.peer_ack.load_acquire()
    }

    /// Notes an ack. Returns whether it acknowledges anything new.
    #[inline]
    pub(crate) fn acknowledged(&self, ack: u64) -> bool {
        let is_new = ack > self.peer_ack.load();
        if is_new {
            self.peer_ack.store_release(ack);
        }
        is_new
    }

    /// Notes a message whose last byte is about to be posted.
    #[inline]
    pub(crate) fn sent(&self, sequence: u64) {
        if sequence > self.highest_sent.load() {
            self.highest_sent.store_release(sequence);
        }
    }

    /// Whether the peer can have received the message with this number.
    #[inline]
    pub(crate) fn was_sent(&self, sequence: u64) -> bool {
        sequence <= self.highest_sent.load_acquire()
    }

    /// Notes the incarnation in a Hello. Returns whether it differs from the last one.
    pub(crate) fn peer_has_restarted(&self, incarnation: u64) -> bool {
        self.peer_incarnation.swap(incarnation) != incarnation
    }
}

/// Work that an event has started and that has not finished.
#[derive(Clone, Copy)]
pub(crate) enum Work {
    /// The receive poller is running. It may have changed the credits, and not yet told `Tx`.
    Poll,
    /// The connection's worker is to fill the receive window.
    Refill,
    /// The connection's worker is to look again at what can be sent.
    Resume,
    /// The connection's worker is to call `rds_send_xmit()`, which was busy.
    Restart,
    /// The core has staged WRs, which `xmit_path_complete` will post.
    Flush,
    /// An unsignaled LOCAL_INV has been posted, and a timer is set to get its completion.
    UnsignaledInv,
    /// The receive poller has stopped for lack of memory, and a timer is set to restart it.
    RetryRecv,
}

/// A flag for each kind of [`Work`].
///
/// A tick that finds something to do looks here first, and counts a rescue only if no event is
/// about to do the same. The tick and the workers that clear these flags share the connection's
/// ordered workqueue, so the tick never sees one of them halfway.
pub(crate) struct Pending<W>([W; 7]);

impl<W: Word> Pending<W> {
    #[inline(always)]
    fn flag(&self, work: Work) -> &W {
        let [poll, refill, resume, restart, flush, unsignaled_inv, retry_recv] = &self.0;
        match work {
            Work::Poll => poll,
            Work::Refill => refill,
            Work::Resume => resume,
            Work::Restart => restart,
            Work::Flush => flush,
            Work::UnsignaledInv => unsignaled_inv,
            Work::RetryRecv => retry_recv,
        }
    }

    #[inline(always)]
    pub(crate) fn has(&self, work: Work) -> bool {
        self.flag(work).load_acquire() != 0
    }

    #[inline(always)]
    pub(crate) fn set(&self, work: Work) {
        self.flag(work).store_release(1);
    }

    #[inline(always)]
    pub(crate) fn clear(&self, work: Work) {
        self.flag(work).store_release(0);
    }

    /// Returns whether it was set already. Fully ordered.
    #[inline]
    pub(crate) fn test_and_set(&self, work: Work) -> bool {
        self.flag(work).swap(1) != 0
    }

    /// Returns whether it was set. Fully ordered.
    #[inline]
    pub(crate) fn test_and_clear(&self, work: Work) -> bool {
        self.flag(work).swap(0) != 0
    }
}
