// SPDX-License-Identifier: GPL-2.0

//! Why a connection, or an attempt at one, ends otherwise than in good order.

use kernel::prelude::*;
use rdma_ulp::WcStatus;
use sdp_proto::Fault;

portable::named_enum! {
    /// Any reason but a bad frame.
    pub(crate) enum Cause {
        Aborted = "aborted",
        Reset = "reset",
        PeerAborted = "peer_aborted",
        PeerClosed = "peer_closed",
        Rejected = "rejected",
        NoRoute = "no_route",
        NoPort = "no_port",
        ConnectTimeout = "connect_timeout",
        Unanswered = "retries_exceeded",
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
    }
}

portable::named_either! {
    pub(crate) enum Reason {
        Frame(Fault),
        Other(Cause),
    }
}

impl Reason {
    /// What the socket's program is told.
    pub(crate) fn error(self) -> Error {
        let Self::Other(cause) = self else {
            return ECONNRESET;
        };
        match cause {
            Cause::Aborted | Cause::PeerAborted | Cause::PeerClosed | Cause::QueueError => {
                ECONNRESET
            }
            Cause::Reset | Cause::DeviceRemoved | Cause::AddressChanged => ECONNABORTED,
            Cause::Rejected | Cause::BadReply => ECONNREFUSED,
            Cause::NoRoute => EHOSTUNREACH,
            Cause::NoPort => EADDRNOTAVAIL,
            Cause::NoMemory | Cause::SetupFailed => ENOBUFS,
            Cause::ConnectTimeout
            | Cause::Unanswered
            | Cause::Keepalive
            | Cause::UserTimeout
            | Cause::Stalled
            | Cause::CloseTimeout => ETIMEDOUT,
        }
    }

    /// Whether programs cause it in their ordinary course, so that it is not worth a log line.
    pub(crate) fn is_routine(self) -> bool {
        matches!(
            self,
            Self::Other(Cause::Aborted | Cause::PeerAborted | Cause::Rejected)
        )
    }

    /// Whether it is only how a peer's disconnect shows, which any other reason explains better.
    pub(crate) fn is_a_disconnect(self) -> bool {
        matches!(self, Self::Other(Cause::PeerClosed | Cause::QueueError))
    }
}

impl From<WcStatus> for Reason {
    fn from(status: WcStatus) -> Self {
        match status {
            WcStatus::LocLenErr => Fault::BadLength.into(),
            WcStatus::RemAccessErr => Fault::BadAdvert.into(),
            WcStatus::RetryExcErr | WcStatus::RnrRetryExcErr => Cause::Unanswered.into(),
            _ => Cause::QueueError.into(),
        }
    }
}

/// An error of a step in setting up.
impl From<Error> for Reason {
    fn from(error: Error) -> Self {
        Self::Other(match error {
            error if error == ENOMEM => Cause::NoMemory,
            error if error == ENODEV || error == ENETUNREACH => Cause::DeviceRemoved,
            _ => Cause::SetupFailed,
        })
    }
}
