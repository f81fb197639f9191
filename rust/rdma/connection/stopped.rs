// SPDX-License-Identifier: GPL-2.0

//! The second half of a connection's teardown.

use super::protocol::{Protocol, Queues};
use crate::cm::Endpoint;
use crate::queue_pair::QueuePair;
use crate::reason::{DropReason, ErrorDetail};
use crate::send::SendCompletion;

/// A connection whose QP is in the error state, and whose pollers have stopped.
///
/// The protocol now takes its queues from under its locks and gives them to [`Stopped::close`]. If
/// it merely drops them and this, a worker disconnects, and frees the QP and whatever its WRs own.
#[must_use]
#[non_exhaustive]
pub struct Stopped {
    /// Why it had failed before it was stopped, if it had.
    pub reason: Option<DropReason>,
    /// The codes behind that, or behind an error that was still in a CQ.
    pub detail: ErrorDetail,
    /// It was established, or would have been by the next step.
    pub was_established: bool,
    /// `None` if it never connected.
    pub(super) connected: Option<(Endpoint, QueuePair)>,
}

impl Stopped {
    /// Disconnects, destroys the QP, and gives back each send WR that has not been given back, in order. It
    /// sleeps.
    #[doc(alias = "rdma_disconnect")]
    pub fn close<P: Protocol>(
        self,
        queues: Queues<P>,
        give_back: impl FnMut(SendCompletion<P::Memory, P::Tag>),
    ) {
        if let Some((id, qp)) = self.connected {
            // On iWARP, destroying a QP waits for its CM id.
            id.close();
            qp.close(queues.send, queues.recv, give_back);
        }
    }
}
