// SPDX-License-Identifier: GPL-2.0

//! Why a connection, or an attempt at one, ends. `docs/troubleshooting.md` explains each name.

use kernel::sync::atomic::{Atomic, Full, Relaxed};
use portable::names::Named;
use rdma_ulp::DropReason;
use rds_proto::control::FailureKind;
use rds_proto::host::Failure;
use rds_proto::Fault;

portable::named_enum! {
    /// Any reason but a bad frame.
    pub(crate) enum Cause {
        Reset = "reset",
        Core = "core",
        Replaced = "replaced",
        PeerClosed = "peer_closed",
        QpError = "queue_error",
        RemoteAccess = "remote_access",
        RemoteRefusal = "remote_refusal",
        PeerRequest = "peer_bad_request",
        RetriesExceeded = "retries_exceeded",
        Stalled = "stalled",
        PostFailed = "post_failed",
        CompletionError = "completion_error",
        NoMemory = "no_memory",
        MemoryCap = "memory_cap",
        NoDevice = "no_device",
        DeviceRemoved = "device_removed",
        AddressChanged = "address_changed",
        AddressMoved = "address_moved",
        LinkDown = "link_down",
        NoRoute = "no_route",
        NoNeighbour = "no_neighbour",
        SilentHost = "silent_host",
        PeerLimit = "peer_limit",
        NoPort = "no_port",
        Unreachable = "unreachable",
        Rejected = "rejected",
        Timeout = "connect_timeout",
        BadReply = "bad_reply",
        SetupFailed = "setup_failed",
        Bug = "internal_error",
    }
}

portable::named_either! {
    pub(crate) enum Reason {
        Frame(Fault),
        Other(Cause),
    }
}

impl Reason {
    /// How much it explains, as [`DropReason::rank`] does.
    fn rank(self) -> u8 {
        match self {
            Self::Other(Cause::QpError | Cause::PostFailed) => 0,
            Self::Other(Cause::PeerClosed) => 1,
            Self::Other(Cause::DeviceRemoved | Cause::AddressMoved | Cause::LinkDown) => 3,
            _ => 2,
        }
    }

    pub(crate) fn kind(self) -> FailureKind {
        match self {
            Self::Other(Cause::Rejected) => FailureKind::Rejected,
            Self::Other(Cause::PeerClosed) => FailureKind::PeerClosed,
            Self::Other(Cause::PeerRequest) => FailureKind::RefusedOperation,
            Self::Other(
                Cause::RetriesExceeded
                | Cause::Stalled
                | Cause::CompletionError
                | Cause::AddressChanged
                | Cause::AddressMoved
                | Cause::LinkDown,
            ) => FailureKind::PathLost,
            _ => FailureKind::Other,
        }
    }
}

impl From<Failure> for Reason {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Frame(fault) => fault.into(),
            Failure::Stalled => Cause::Stalled.into(),
            Failure::Replaced => Cause::Replaced.into(),
            Failure::Bug => Cause::Bug.into(),
        }
    }
}

impl From<DropReason> for Reason {
    fn from(reason: DropReason) -> Self {
        Self::Other(match reason {
            DropReason::MessageTooLong => return Fault::LongFrame.into(),
            DropReason::PeerClosed => Cause::PeerClosed,
            DropReason::QpError => Cause::QpError,
            DropReason::RemoteAccess => Cause::RemoteAccess,
            DropReason::RemoteRefusal => Cause::RemoteRefusal,
            DropReason::PeerRequest => Cause::PeerRequest,
            DropReason::RetriesExceeded => Cause::RetriesExceeded,
            DropReason::PostFailed => Cause::PostFailed,
            DropReason::CompletionError => Cause::CompletionError,
            DropReason::NoMemory => Cause::NoMemory,
            DropReason::NoDevice => Cause::NoDevice,
            DropReason::DeviceRemoved => Cause::DeviceRemoved,
            DropReason::AddressChanged => Cause::AddressChanged,
            DropReason::AddressMoved => Cause::AddressMoved,
            DropReason::LinkDown => Cause::LinkDown,
            DropReason::NoRoute => Cause::NoRoute,
            DropReason::NoNeighbour => Cause::NoNeighbour,
            DropReason::NoPort => Cause::NoPort,
            DropReason::Unreachable => Cause::Unreachable,
            DropReason::Rejected | DropReason::Withdrawn => Cause::Rejected,
            DropReason::Timeout => Cause::Timeout,
            DropReason::BadReply => Cause::BadReply,
            DropReason::SetupFailed => Cause::SetupFailed,
        })
    }
}

/// The first of the best reasons so far. One failure shows in several ways, on any CPU and in any
/// order.
pub(crate) struct FirstReason(Atomic<usize>);

impl FirstReason {
    const NONE: usize = usize::MAX;

    pub(crate) const fn new() -> Self {
        Self(Atomic::new(Self::NONE))
    }

    /// Keeps `reason` unless it has one that explains as much. Returns whether it had none.
    pub(crate) fn note(&self, reason: Reason) -> bool {
        let mut known = Self::NONE;
        while let Err(current) = self.0.cmpxchg(known, reason.index(), Full) {
            if Reason::at(current).is_some_and(|current| current.rank() >= reason.rank()) {
                return false;
            }
            known = current;
        }
        known == Self::NONE
    }

    #[inline]
    pub(crate) fn get(&self) -> Option<Reason> {
        Reason::at(self.0.load(Relaxed))
    }

    pub(crate) fn take(&self) -> Option<Reason> {
        Reason::at(self.0.xchg(Self::NONE, Full))
    }
}
