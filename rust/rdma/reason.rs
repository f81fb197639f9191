// SPDX-License-Identifier: GPL-2.0

//! Why a connection ends: a [`DropReason`] to act on, and an [`ErrorDetail`] for the log.

use crate::cm::Event;
use crate::qp_status::{QpError, QpEvent};
use crate::wc::WcStatus;
use core::fmt::{self, Display, Formatter};
use kernel::prelude::*;

portable::named_enum! {
    /// Why a connection, or an attempt at one, has failed.
    ///
    /// iWARP tells less than InfiniBand does. There a peer's orderly close can show as `QpError`, and
    /// its refusal of an rkey or a range as `PeerClosed`. So a protocol that must know a clean end
    /// from a failure says goodbye in a message.
    pub enum DropReason {
        /// The peer has disconnected.
        PeerClosed = "peer_closed",
        /// The QP has failed, and nothing says why.
        QpError = "queue_error",
        /// The peer refused an rkey or a range: `IB_WC_REM_ACCESS_ERR`.
        RemoteAccess = "remote_access",
        /// The peer found a WR invalid, or could not carry it out.
        RemoteRefusal = "remote_refusal",
        /// Our device, or the protocol, refused a request of the peer's.
        PeerRequest = "peer_bad_request",
        /// The transport or RNR retries ran out.
        RetriesExceeded = "retries_exceeded",
        /// A SEND was longer than the receive buffer: `IB_WC_LOC_LEN_ERR`.
        MessageTooLong = "message_too_long",
        /// A WR could not be mapped or posted.
        PostFailed = "post_failed",
        /// A WC had any other error.
        CompletionError = "completion_error",
        /// An allocation failed during set-up.
        NoMemory = "no_memory",
        /// No RDMA device has the local address.
        NoDevice = "no_device",
        /// The device is leaving.
        DeviceRemoved = "device_removed",
        /// The hardware address of the local interface, or of the peer, has changed.
        AddressChanged = "address_changed",
        /// The local address has left the port, by itself or with a bond's failover.
        AddressMoved = "address_moved",
        /// The port's link is down.
        LinkDown = "link_down",
        /// The next hop does not answer ARP or neighbour discovery.
        NoNeighbour = "no_neighbour",
        /// The peer's address, or the route to it, cannot be resolved.
        NoRoute = "no_route",
        /// No local port is free.
        NoPort = "no_port",
        /// The CM has given up waiting for the peer.
        Unreachable = "unreachable",
        /// The peer has rejected our request.
        Rejected = "rejected",
        /// The peer has withdrawn a request that we had accepted.
        Withdrawn = "withdrawn",
        /// One of the connection's [`Timeouts`](crate::Timeouts) has run out.
        Timeout = "connect_timeout",
        /// The protocol refused the peer's private data, with `EPROTO`.
        BadReply = "bad_reply",
        /// Set-up failed in any other way.
        SetupFailed = "setup_failed",
    }
}

impl DropReason {
    /// How much it explains, from 0 to 3. One failure shows in several ways and in any order, so a
    /// reason should replace an earlier one of a lower rank.
    pub const fn rank(self) -> u8 {
        match self {
            Self::QpError | Self::PostFailed => 0,
            Self::PeerClosed => 1,
            Self::DeviceRemoved | Self::AddressMoved | Self::LinkDown => 3,
            _ => 2,
        }
    }

    /// This, unless `later` explains more.
    pub fn or_better(self, later: Self) -> Self {
        if later.rank() > self.rank() {
            later
        } else {
            self
        }
    }

    /// The reason, if `event` with `status` ends a connection.
    pub(crate) fn of_cm_event(event: Event, status: i32) -> Option<Self> {
        Some(match event {
            Event::AddressResolved | Event::RouteResolved | Event::Replied | Event::Established => {
                return None
            }
            // What it means depends on what is lost, and on the protocol.
            Event::SourceLost => return None,
            Event::AddressError if status == ETIMEDOUT.to_errno() => Self::NoNeighbour,
            Event::AddressError | Event::RouteError => Self::NoRoute,
            // iWARP resolves no neighbour in advance, so it learns this only while it connects.
            Event::Unreachable if status == EHOSTUNREACH.to_errno() => Self::NoNeighbour,
            Event::Unreachable => Self::Unreachable,
            Event::PortTaken => Self::NoPort,
            Event::ConnectError => Self::SetupFailed,
            Event::Rejected => Self::Rejected,
            Event::Disconnected | Event::TimewaitExit => Self::PeerClosed,
            Event::AddressChanged => Self::AddressChanged,
            Event::DeviceRemoved => Self::DeviceRemoved,
        })
    }
}

impl From<WcStatus> for DropReason {
    fn from(status: WcStatus) -> Self {
        match status {
            WcStatus::Success | WcStatus::WrFlushErr => Self::QpError,
            WcStatus::RemAccessErr => Self::RemoteAccess,
            WcStatus::RemInvReqErr | WcStatus::RemOpErr => Self::RemoteRefusal,
            WcStatus::RetryExcErr | WcStatus::RnrRetryExcErr => Self::RetriesExceeded,
            WcStatus::LocLenErr => Self::MessageTooLong,
            WcStatus::Unmappable | WcStatus::NotPosted => Self::PostFailed,
            WcStatus::Other(_) => Self::CompletionError,
        }
    }
}

impl From<QpError> for DropReason {
    fn from(error: QpError) -> Self {
        match error {
            QpError::Completion { status, .. } => status.into(),
            QpError::Post(_) | QpError::Staging(_) => Self::PostFailed,
            QpError::Event(QpEvent::AccessError | QpEvent::RequestError) => Self::PeerRequest,
            QpError::Event(_) => Self::QpError,
        }
    }
}

/// The reason for an error during set-up.
impl From<Error> for DropReason {
    fn from(error: Error) -> Self {
        if error == ENOMEM {
            Self::NoMemory
        } else if error == ENODEV || error == EADDRNOTAVAIL {
            Self::NoDevice
        } else if error == ENETUNREACH || error == EHOSTUNREACH {
            Self::NoRoute
        } else if error == ENETDOWN {
            Self::LinkDown
        } else if error == EADDRINUSE {
            Self::NoPort
        } else if error == EPROTO {
            Self::BadReply
        } else {
            Self::SetupFailed
        }
    }
}

/// The error that a socket would give.
impl From<DropReason> for Error {
    fn from(reason: DropReason) -> Self {
        use DropReason::*;
        match reason {
            PeerClosed | Withdrawn | QpError | PeerRequest => ECONNRESET,
            RemoteAccess => EACCES,
            RemoteRefusal | PostFailed | CompletionError | SetupFailed => EIO,
            RetriesExceeded | Unreachable | Timeout => ETIMEDOUT,
            MessageTooLong => EMSGSIZE,
            NoMemory => ENOMEM,
            NoDevice | DeviceRemoved => ENODEV,
            AddressChanged | AddressMoved => ECONNABORTED,
            LinkDown => ENETDOWN,
            NoRoute | NoNeighbour => EHOSTUNREACH,
            NoPort => EADDRNOTAVAIL,
            Rejected => ECONNREFUSED,
            BadReply => EPROTO,
        }
    }
}

/// The codes behind a [`DropReason`].
///
/// It displays as nothing if it has none, and otherwise as the end of a log line, such as
/// `" (WC status 12: transport retry counter exceeded, vendor_err 0x81)"`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ErrorDetail {
    /// The error of the step of set-up that failed.
    pub errno: Option<Error>,
    /// The CM event that ended it, if that had a status: a negative errno, or for a REJ on
    /// InfiniBand and RoCE an `enum ib_cm_rej_reason`.
    pub cm_event: Option<(Event, i32)>,
    /// The QP's first error, unless that was a flush.
    pub qp_error: Option<QpError>,
}

/// For an error that came before there was a connection.
impl From<Error> for ErrorDetail {
    fn from(error: Error) -> Self {
        Self {
            errno: Some(error),
            ..Self::default()
        }
    }
}

impl Display for ErrorDetail {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if let Some(errno) = self.errno {
            write!(f, " ({errno:?})")?;
        }
        match self.cm_event {
            Some((event, status @ ..0)) => write!(
                f,
                " (CM event {}: {:?})",
                event.name(),
                Error::from_errno(status)
            )?,
            Some((Event::Rejected, reason)) => {
                // SAFETY: `ibcm_reject_msg` returns a static C string for any number.
                let text = unsafe { CStr::from_char_ptr(sys::ibcm_reject_msg(reason)) };
                write!(
                    f,
                    " (REJ reason {reason}: {})",
                    text.to_str().unwrap_or_default()
                )?
            }
            Some((event, status)) => write!(f, " (CM event {}: status {status})", event.name())?,
            None => {}
        }
        if let Some(error) = self.qp_error {
            write!(f, " ({error})")?;
        }
        Ok(())
    }
}

impl kernel::fmt::Display for ErrorDetail {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        Display::fmt(self, f)
    }
}
