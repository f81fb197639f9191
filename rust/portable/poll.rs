// SPDX-License-Identifier: GPL-2.0

//! What a poll of a CQ found, and what the poller does next.

/// The most WCs that one call of a queue's `poll` takes.
pub const BATCH: usize = 16;

/// What one call of a queue's `poll` found. `E` says why a queue has failed.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Polled<E> {
    /// The WCs taken from the CQ.
    pub completions: usize,
    /// The batch was full, so more WCs may wait.
    pub has_more: bool,
    /// Why the queue has failed, if it has. All that is left then is to close the QP.
    pub failure: Option<E>,
}

impl<E> Polled<E> {
    /// The outcome of a poll that asked for [`BATCH`] WCs.
    #[inline]
    pub fn new(completions: usize, failure: Option<E>) -> Self {
        Self {
            completions,
            has_more: completions == BATCH,
            failure,
        }
    }

    /// The same, with the failure in a protocol's own terms.
    #[inline]
    pub fn map_failure<F>(self, convert: impl FnOnce(E) -> F) -> Polled<F> {
        Polled {
            completions: self.completions,
            has_more: self.has_more,
            failure: self.failure.map(convert),
        }
    }

    /// What the poller should do next: go on after a full batch, and otherwise wait, or stop if the
    /// queue has failed.
    ///
    /// A refused post fails a queue at once, while good WCs may still be in its CQ. The peer takes
    /// those for delivered, so a failure does not cut them off.
    #[inline]
    pub fn next(&self) -> Next {
        match self.failure {
            _ if self.has_more => Next::Again,
            Some(_) => Next::Stop,
            None => Next::Wait,
        }
    }
}

/// What a poller does after a batch.
#[doc(alias = "ib_req_notify_cq")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// Poll again.
    Again,
    /// Arm the CQ for any WC.
    #[doc(alias = "IB_CQ_NEXT_COMP")]
    Wait,
    /// Arm the CQ for an error, or a SEND that the peer marked as solicited. Other WCs may wake the
    /// poller too.
    #[doc(alias = "IB_CQ_SOLICITED")]
    WaitForSolicited,
    /// Leave the CQ unarmed.
    Stop,
}
