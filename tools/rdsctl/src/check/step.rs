// SPDX-License-Identifier: GPL-2.0

//! What the client can ask of a host.

use super::image::{Image, Span};
use rds_socket::rdma;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// SDP's default `zero_copy_threshold`.
pub const ZERO_COPY: usize = 512 << 10;
/// The kernel can hold a call for 20 s while it takes memory back from a device.
pub const LONGEST_OVERRUN: Duration = Duration::from_secs(30);
/// The most that `--timeout` and `--idle` can be.
pub const LONGEST_WAIT: Duration = Duration::from_secs(300);

/// The client's first line. The answer is a `Result<Facts>`.
#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub tos: u8,
    /// The time limit of its longest part.
    pub part_ms: u32,
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// The answer is a `Result` of what the step gives.
    Step {
        step: Step,
        limit_ms: u32,
    },
    End {
        passed: bool,
    },
}

/// `count` messages, numbered from `first`.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Batch {
    pub first: u64,
    pub count: u16,
    pub size: usize,
}

/// A place in the other host's region.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Remote {
    pub cookie: u64,
    pub offset: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Direction {
    Read,
    Write,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "rdma::Atomic")]
enum Atomic {
    FetchAdd(u64),
    CompareSwap(u64, u64),
    MaskedFetchAdd(u64, u64),
    MaskedCompareSwap(u64, u64, u64, u64),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Step {
    /// Makes the RDS socket. Gives its port, and the longest message that it can send.
    Open,
    /// Tells it the other host's port.
    Join(u16),
    Send(Batch),
    Receive(Batch),
    /// Sets the memory that RDMA uses.
    Fill(Image),
    Verify(Image),
    /// Registers some of that memory. Gives the cookie.
    Lend(Span),
    Reclaim,
    /// Sends an empty message along, and waits for the notification.
    Transfer(Direction, Span, Remote),
    Atomic(#[serde(with = "Atomic")] rdma::Atomic, Span, Remote),
    /// Gives the `Drops` so far.
    Drops,

    /// Makes an SDP listener. Gives its port.
    Listen,
    Connect(u16),
    Accept,
    /// Writes the data of a source with this number.
    Write(Span, u64),
    Read(Span, u64),
    KeepAlive,
    /// Closes in good order, and expects the other host to.
    Finish,
    /// Gives a counter of `sdp.ko`, if it can be read.
    Count(SdpCounter),

    /// Gives the `Evidence` about the sockets that are open.
    Explain,
    /// Closes all sockets.
    Close,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum SdpCounter {
    ZeroCopyBytes,
    Probes,
}

impl Step {
    /// How long after its time limit a host that is alive may answer.
    pub fn overrun(&self) -> Duration {
        match self {
            Self::Lend(_) | Self::Reclaim | Self::Close => LONGEST_OVERRUN,
            Self::Write(span, _) | Self::Read(span, _) if span.len >= ZERO_COPY => LONGEST_OVERRUN,
            _ => Duration::from_secs(5),
        }
    }
}
