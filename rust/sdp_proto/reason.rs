// SPDX-License-Identifier: GPL-2.0

//! Why a connection, or an attempt at one, ends otherwise than by an exchange of DisConn.

portable::named_enum! {
    /// A way in which a peer's message breaks the protocol.
    pub enum Fault {
        /// Its length is not what its BSDH or its type says.
        BadLength = "bad_length",
        /// Its type is unknown or out of place.
        BadMessage = "bad_message",
        /// Its `mseq` is not the next in order.
        BadSequence = "bad_sequence",
        /// It acknowledges a message that was never sent, or takes an acknowledgement back.
        BadAck = "bad_ack",
        /// It was sent without the credits that its type needs.
        CreditOverrun = "credit_overrun",
        /// It carries data after the peer's DisConn.
        DataAfterClose = "data_after_close",
        /// It contradicts the outstanding SrcAvail, or answers one that was never sent.
        BadSrcAvail = "bad_advert",
        /// It contradicts the outstanding ChRcvBuf, or answers one that was never sent.
        BadResize = "bad_resize",
        /// It comes in place of a Confirm that proves its sender.
        BadProof = "bad_proof",
        /// It has no place, or none yet, on a connection that carries a TCP stream.
        BadSwitch = "bad_switch",
    }
}

portable::named_enum! {
    /// Any reason but a [`Fault`]. `docs/sdp.md` describes each.
    #[allow(missing_docs)]
    pub enum Cause {
        Aborted = "aborted",
        Reset = "reset",
        PeerAborted = "peer_aborted",
        PeerClosed = "peer_closed",
        Rejected = "rejected",
        NoRoute = "no_route",
        NoPort = "no_port",
        ConnectTimeout = "connect_timeout",
        RetriesExceeded = "retries_exceeded",
        Keepalive = "keepalive",
        UserTimeout = "user_timeout",
        Stalled = "stalled",
        CloseTimeout = "close_timeout",
        DeviceRemoved = "device_removed",
        AddressChanged = "address_changed",
        NoMemory = "no_memory",
        SetupFailed = "setup_failed",
        QueueError = "queue_error",
        BadReply = "bad_reply",
        Returned = "returned",
    }
}

portable::named_either! {
    /// What a `drop_` counter is named after.
    #[allow(missing_docs)]
    pub enum Reason {
        Frame(Fault),
        Other(Cause),
    }
}

impl Reason {
    /// Whether programs cause it in their ordinary course, so that it is not worth a log line.
    pub fn is_routine(self) -> bool {
        matches!(
            self,
            Self::Other(Cause::Aborted | Cause::PeerAborted | Cause::Rejected | Cause::Returned)
        )
    }

    /// Whether it may only mean that the peer has disconnected, which also flushes our queues.
    pub fn is_a_disconnect(self) -> bool {
        matches!(self, Self::Other(Cause::PeerClosed | Cause::QueueError))
    }
}

/// The engine has found its own state inconsistent. That is a bug here, never the peer's doing.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct BrokenInvariant;
