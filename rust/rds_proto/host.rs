// SPDX-License-Identifier: GPL-2.0

//! What all three engines need of the host that runs them, for one connection.

use crate::atomic::Word;
use crate::shared::Shared;
use crate::Fault;

/// Why an engine ends the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The peer broke the protocol.
    Frame(Fault),
    /// Posted work has made no progress for too long.
    Stalled,
    /// The peer has lost the connection, and asks for a new one.
    Replaced,
    /// An invariant of this host's own is broken. The host warns.
    Bug,
}

impl From<Fault> for Failure {
    #[inline]
    fn from(fault: Fault) -> Self {
        Self::Frame(fault)
    }
}

/// What the engines count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stat {
    /// WRs posted to the send queue.
    SendsPosted,
    /// Completions taken from the send CQ.
    SendCompletions,
    /// The core was stopped by a full send queue.
    SendRingFull,
    /// The core was stopped for lack of credits.
    Throttled,
    /// A tick found that posted work had made no progress.
    SendStalled,
    /// Frames sent that grant credits.
    GrantsSent,
    /// Bare acks sent.
    AcksSent,
    /// An ack was wanted and could not go at once.
    AcksDelayed,
    /// Frames with data that carried a new ack.
    AcksPiggybacked,
    /// Buffers posted to the receive queue.
    RecvsPosted,
    /// Completions taken from the receive CQ.
    RecvCompletions,
    /// A batch left no buffer posted.
    RecvRingEmpty,
    /// Refills by the receive poller.
    PollerRefills,
    /// Refills by the worker.
    WorkerRefills,
    /// Refills that the cap on memory cut short.
    MemoryCapped,
    /// Chunks allocated for receive buffers.
    ChunksAllocated,
    /// Whole messages received.
    MessagesReceived,
    /// Frames received that grant credits.
    GrantsReceived,
    /// Bare frames received.
    AcksReceived,
    /// Batches in which the peer asked for an ack.
    AcksRequired,
    /// Headers with a wrong checksum.
    BadChecksum,
    /// Requests that met an attempt of our own.
    ConnectRaced,
    /// Connections dropped because the peer asked for a new one.
    ClosedStale,
    /// Probes sent ahead of a request.
    ConnectProbes,
    /// Ticks that found work which an event should have started. Each one is a bug.
    TickRescues,
}

/// One connection of the host. None of these methods sleeps.
pub trait Host {
    /// Its atomic word.
    type Word: Word;

    /// The connection's atomics.
    fn shared(&self) -> &Shared<Self::Word>;
    /// A number that tells this load of the module from any other. It is not 0.
    fn incarnation(&self) -> u64;
    /// Whether the peer is this host.
    fn is_loopback(&self) -> bool;
    /// Adds to a counter.
    fn count(&self, stat: Stat, amount: usize);
    /// Has the connection dropped soon.
    fn fail(&self, failure: Failure);
    /// Whether the connection is about to be dropped.
    fn has_failed(&self) -> bool;
    /// Runs the connection's worker soon.
    fn wake(&self);
    /// Runs the connection's worker after a delay, in place of any earlier such request.
    fn wake_after(&self, delay_ms: u32);
    /// The same, but an earlier request stands.
    fn wake_within(&self, delay_ms: u32);
}
