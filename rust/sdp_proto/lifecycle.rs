// SPDX-License-Identifier: GPL-2.0

//! The life of a socket as its program sees it: its phase, its two directions, and its error.

use crate::reason::{Cause, Reason};

/// Where a socket is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Neither listening nor connected.
    Idle,
    /// After `listen`.
    Listening,
    /// In the handshake, as the active side.
    Connecting,
    /// In the handshake, as the passive side. `accept` cannot take it yet.
    Accepting,
    /// Connected. Either direction may be shut down.
    Open,
    /// An attempt to connect has failed. `connect` reports that, and makes it idle again.
    Failed,
    /// The connection is over. What had arrived stays readable.
    Ended,
}

/// The nearest of TCP's states, with the number that `TCP_INFO` gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum TcpState {
    Established = 1,
    SynSent = 2,
    SynRecv = 3,
    FinWait2 = 5,
    Close = 7,
    CloseWait = 8,
    LastAck = 9,
    Listen = 10,
}

impl TcpState {
    /// The name in debugfs and in traces.
    pub fn name(self) -> &'static str {
        match self {
            Self::Established => "established",
            Self::SynSent => "connecting",
            Self::SynRecv => "accepting",
            Self::FinWait2 => "fin_wait",
            Self::Close => "closed",
            Self::CloseWait => "close_wait",
            Self::LastAck => "closing",
            Self::Listen => "listen",
        }
    }
}

/// What the program of a failed connection is told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SocketError {
    /// Why it failed.
    pub reason: Reason,
    /// Only the peer had closed. TCP reports a reset in that state as `EPIPE`.
    pub in_close_wait: bool,
}

/// The state of a socket that outlasts its queues.
pub struct Lifecycle {
    phase: Phase,
    is_read_shut: bool,
    is_write_shut: bool,
    has_all_data: bool,
    is_orphan: bool,
    failure: Option<Reason>,
    lost: usize,
}

impl Lifecycle {
    pub(crate) fn new() -> Self {
        Self {
            phase: Phase::Idle,
            is_read_shut: false,
            is_write_shut: false,
            has_all_data: false,
            is_orphan: false,
            failure: None,
            lost: 0,
        }
    }

    /// Its phase.
    #[inline]
    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// Whether its phase is [`Phase::Open`].
    #[inline]
    pub fn is_open(&self) -> bool {
        self.phase == Phase::Open
    }

    /// Whether a reader that finds nothing gets the end of the stream.
    #[inline]
    pub fn is_read_shut(&self) -> bool {
        self.is_read_shut
    }

    /// Whether the program may write no more.
    #[inline]
    pub fn is_write_shut(&self) -> bool {
        self.is_write_shut
    }

    /// Whether the peer's DisConn has arrived, and all data before it is in the receive buffer.
    #[inline]
    pub fn has_all_data(&self) -> bool {
        self.has_all_data
    }

    /// Whether the program has closed the socket.
    #[inline]
    pub fn is_orphan(&self) -> bool {
        self.is_orphan
    }

    /// Why the connection has been, or is about to be, torn down.
    pub fn failure(&self) -> Option<Reason> {
        self.failure
    }

    /// Whether it is worth waiting for data.
    #[inline]
    pub fn may_get_more(&self) -> bool {
        !self.is_read_shut && matches!(self.phase, Phase::Connecting | Phase::Open)
    }

    /// Its state in TCP's terms.
    pub fn tcp_state(&self) -> TcpState {
        match self.phase {
            Phase::Listening => TcpState::Listen,
            Phase::Connecting => TcpState::SynSent,
            Phase::Accepting => TcpState::SynRecv,
            Phase::Open if self.is_write_shut && self.has_all_data => TcpState::LastAck,
            Phase::Open if self.is_write_shut => TcpState::FinWait2,
            Phase::Open if self.has_all_data => TcpState::CloseWait,
            Phase::Open => TcpState::Established,
            Phase::Idle | Phase::Failed | Phase::Ended => TcpState::Close,
        }
    }

    /// Whether anything but AbortConn may still be sent.
    #[inline]
    pub(crate) fn is_live(&self) -> bool {
        self.failure.is_none() && self.phase != Phase::Ended
    }

    /// The bytes that had not been delivered when the connection ended.
    pub(crate) fn lost(&self) -> usize {
        self.lost
    }

    /// Enters a phase that has no connection yet, with both directions open.
    pub(crate) fn restart(&mut self, phase: Phase) {
        self.phase = phase;
        self.is_read_shut = false;
        self.is_write_shut = false;
        self.failure = None;
    }

    pub(crate) fn open(&mut self) {
        self.phase = Phase::Open;
    }

    pub(crate) fn shut_down(&mut self, read: bool, write: bool) {
        self.is_read_shut |= read;
        self.is_write_shut |= write;
    }

    pub(crate) fn reach_end_of_stream(&mut self) {
        self.has_all_data = true;
        self.is_read_shut = true;
    }

    pub(crate) fn orphan(&mut self) {
        self.is_orphan = true;
    }

    /// Records the first failure. A later one replaces it only if the first was a bare disconnect
    /// and the later one says more than a flushed queue does.
    pub(crate) fn fail(&mut self, failure: Reason) {
        let has_connection = matches!(
            self.phase,
            Phase::Connecting | Phase::Accepting | Phase::Open
        );
        let explains_more = self
            .failure
            .is_none_or(|known| known.is_a_disconnect() && failure != Cause::QueueError.into());
        if has_connection && explains_more {
            self.failure = Some(failure);
        }
    }

    /// Replaces the failure with the outcome that teardown has found.
    pub(crate) fn overrule(&mut self, failure: Option<Reason>) {
        self.failure = failure;
    }

    /// Ends the connection with `lost` bytes undelivered. Returns the program's error, if any.
    pub(crate) fn end(&mut self, lost: usize) -> Option<SocketError> {
        let in_close_wait = self.has_all_data && !self.is_write_shut;
        self.lost = lost;
        self.shut_down(true, true);
        self.phase = match self.phase {
            Phase::Connecting => Phase::Failed,
            _ => Phase::Ended,
        };
        let reason = self.failure?;
        // As with TCP, a peer that has closed and then forgets the connection has broken nothing.
        if self.has_all_data && lost == 0 && reason.is_a_disconnect() {
            return None;
        }
        Some(SocketError {
            reason,
            in_close_wait,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failed_by(causes: &[Cause]) -> Lifecycle {
        let mut life = Lifecycle::new();
        life.open();
        for &cause in causes {
            life.fail(cause.into());
        }
        life
    }

    #[test]
    fn only_a_bare_disconnect_gives_way_to_a_later_reason() {
        use Cause::*;
        for (causes, kept) in [
            ([QueueError, PeerClosed], PeerClosed),
            ([PeerClosed, QueueError], PeerClosed),
            ([PeerClosed, PeerAborted], PeerAborted),
            ([Keepalive, PeerAborted], Keepalive),
        ] {
            assert_eq!(failed_by(&causes).failure(), Some(kept.into()));
        }
    }

    #[test]
    fn a_disconnect_after_disconn_is_an_error_only_if_data_is_lost() {
        let end = |lost| {
            let mut life = failed_by(&[Cause::PeerClosed]);
            life.reach_end_of_stream();
            life.end(lost)
        };
        let error = SocketError {
            reason: Cause::PeerClosed.into(),
            in_close_wait: true,
        };
        assert_eq!(end(0), None);
        assert_eq!(end(1), Some(error));
    }

    #[test]
    fn an_ended_connection_takes_no_failure() {
        let mut life = failed_by(&[]);
        assert_eq!(life.end(0), None);
        life.fail(Cause::Reset.into());
        assert_eq!(life.failure(), None);
    }
}
