// SPDX-License-Identifier: GPL-2.0

//! Why a connection, or an attempt at one, ends. `docs/troubleshooting.md` explains each name.

use rdma_ulp::cm::Event;
use rdma_ulp::WcStatus;
use rds_proto::Fault;

portable::named_enum! {
    /// Any reason but a bad frame.
    pub(crate) enum Cause {
        Reset = "reset",
        Core = "core",
        Replaced = "replaced",
        PeerClosed = "peer_closed",
        QueueError = "queue_error",
        RemoteAccess = "remote_access",
        RemoteRefusal = "remote_refusal",
        PeerRequest = "peer_bad_request",
        Unanswered = "retries_exceeded",
        Stalled = "stalled",
        PostFailed = "post_failed",
        CompletionError = "completion_error",
        NoMemory = "no_memory",
        MemoryCap = "memory_cap",
        NoDevice = "no_device",
        DeviceRemoved = "device_removed",
        AddressChanged = "address_changed",
        NoRoute = "no_route",
        NoPort = "no_port",
        Unreachable = "unreachable",
        Rejected = "rejected",
        Timeout = "connect_timeout",
        BadReply = "bad_reply",
        SetupFailed = "setup_failed",
    }
}

portable::named_either! {
    pub(crate) enum Reason {
        Frame(Fault),
        Other(Cause),
    }
}

impl Reason {
    /// How much it explains. One failure shows in several ways, and in any order.
    pub(crate) fn weight(self) -> u8 {
        match self {
            Self::Other(Cause::QueueError | Cause::PostFailed) => 0,
            Self::Other(Cause::PeerClosed) => 1,
            _ => 2,
        }
    }

    /// The reason, if the event is the end of a connection.
    pub(crate) fn of_event(event: Event) -> Option<Self> {
        Some(Self::Other(match event {
            Event::AddressResolved | Event::RouteResolved | Event::Replied | Event::Established => {
                return None
            }
            Event::AddressError | Event::RouteError => Cause::NoRoute,
            Event::PortTaken => Cause::NoPort,
            Event::ConnectError => Cause::SetupFailed,
            Event::Unreachable => Cause::Unreachable,
            Event::Rejected => Cause::Rejected,
            Event::Disconnected | Event::TimewaitExit => Cause::PeerClosed,
            Event::AddressChanged => Cause::AddressChanged,
            Event::DeviceRemoved => Cause::DeviceRemoved,
        }))
    }
}

impl From<WcStatus> for Reason {
    fn from(status: WcStatus) -> Self {
        Self::Other(match status {
            WcStatus::LocLenErr => return Self::Frame(Fault::LongFrame),
            WcStatus::Success | WcStatus::WrFlushErr => Cause::QueueError,
            WcStatus::RemAccessErr => Cause::RemoteAccess,
            WcStatus::RemInvReqErr | WcStatus::RemOpErr => Cause::RemoteRefusal,
            WcStatus::RetryExcErr | WcStatus::RnrRetryExcErr => Cause::Unanswered,
            WcStatus::Unmappable | WcStatus::NotPosted => Cause::PostFailed,
            _ => Cause::CompletionError,
        })
    }
}

/// An error of a step in setting up.
impl From<kernel::error::Error> for Reason {
    fn from(error: kernel::error::Error) -> Self {
        use kernel::error::code::{EADDRNOTAVAIL, ENODEV, ENOMEM};
        Self::Other(match error {
            error if error == ENOMEM => Cause::NoMemory,
            error if error == ENODEV || error == EADDRNOTAVAIL => Cause::NoDevice,
            _ => Cause::SetupFailed,
        })
    }
}
