// SPDX-License-Identifier: GPL-2.0

//! Translates between the RDMA layer's reasons for a drop, SDP's, and a socket's errors.

use kernel::prelude::*;
use rdma_ulp::{DropReason, WcStatus};
use sdp_proto::lifecycle::SocketError;
use sdp_proto::reason::{Cause, Fault, Reason};

/// The reason under which SDP counts a failure that the layer has found.
#[cold]
pub(crate) fn of_layer(reason: DropReason) -> Reason {
    let cause = match reason {
        // The peer has sent more than our buffers hold, or advertised memory that it cannot serve.
        DropReason::MessageTooLong => return Fault::BadLength.into(),
        DropReason::RemoteAccess => return Fault::BadSrcAvail.into(),
        DropReason::PeerClosed | DropReason::Withdrawn => Cause::PeerClosed,
        DropReason::QpError
        | DropReason::RemoteRefusal
        | DropReason::PeerRequest
        | DropReason::PostFailed
        | DropReason::CompletionError => Cause::QueueError,
        DropReason::RetriesExceeded => Cause::RetriesExceeded,
        DropReason::NoMemory => Cause::NoMemory,
        DropReason::NoDevice | DropReason::DeviceRemoved => Cause::DeviceRemoved,
        DropReason::AddressChanged | DropReason::AddressMoved => Cause::AddressChanged,
        DropReason::NoRoute | DropReason::NoNeighbour | DropReason::LinkDown => Cause::NoRoute,
        DropReason::NoPort => Cause::NoPort,
        DropReason::Unreachable | DropReason::Timeout => Cause::ConnectTimeout,
        DropReason::Rejected => Cause::Rejected,
        DropReason::BadReply => Cause::BadReply,
        DropReason::SetupFailed => Cause::SetupFailed,
    };
    cause.into()
}

/// The same for the failure of a queue.
#[cold]
pub(crate) fn of_status(status: WcStatus) -> Reason {
    of_layer(status.into())
}

/// What the socket's program is told.
pub(crate) fn errno(error: SocketError) -> Error {
    let reset = if error.in_close_wait {
        EPIPE
    } else {
        ECONNRESET
    };
    let Reason::Other(cause) = error.reason else {
        return reset;
    };
    match cause {
        Cause::Aborted
        | Cause::Returned
        | Cause::PeerAborted
        | Cause::PeerClosed
        | Cause::QueueError => reset,
        Cause::Reset | Cause::DeviceRemoved | Cause::AddressChanged => ECONNABORTED,
        Cause::Rejected | Cause::BadReply => ECONNREFUSED,
        Cause::NoRoute => EHOSTUNREACH,
        Cause::NoPort => EADDRNOTAVAIL,
        Cause::NoMemory | Cause::SetupFailed => ENOBUFS,
        Cause::ConnectTimeout
        | Cause::RetriesExceeded
        | Cause::Keepalive
        | Cause::UserTimeout
        | Cause::Stalled
        | Cause::CloseTimeout => ETIMEDOUT,
    }
}
