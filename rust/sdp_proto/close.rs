// SPDX-License-Identifier: GPL-2.0

//! The progress of our DisConn and our AbortConn.

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Abort {
    /// None is wanted, it has arrived, or it cannot be sent.
    #[default]
    None,
    Due,
    Sent,
}

#[derive(Default)]
pub(crate) struct CloseState {
    is_disconn_delivered: bool,
    abort: Abort,
    has_queue_failed: bool,
}

impl CloseState {
    #[inline]
    pub(crate) fn is_disconn_delivered(&self) -> bool {
        self.is_disconn_delivered
    }

    pub(crate) fn disconn_delivered(&mut self) {
        self.is_disconn_delivered = true;
    }

    pub(crate) fn request_abort(&mut self) {
        if !self.has_queue_failed {
            self.abort = Abort::Due;
        }
    }

    pub(crate) fn is_abort_due(&self) -> bool {
        self.abort == Abort::Due
    }

    pub(crate) fn abort_sent(&mut self) {
        self.abort = Abort::Sent;
    }

    /// Stops waiting for AbortConn, because it has arrived or never will.
    pub(crate) fn end_abort(&mut self) {
        self.abort = Abort::None;
    }

    /// Whether the peer has yet to learn of an abort.
    pub(crate) fn is_aborting(&self) -> bool {
        self.abort != Abort::None
    }

    pub(crate) fn queue_failed(&mut self) {
        self.has_queue_failed = true;
        self.end_abort();
    }

    pub(crate) fn has_queue_failed(&self) -> bool {
        self.has_queue_failed
    }
}
