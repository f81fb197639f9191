// SPDX-License-Identifier: GPL-2.0

//! Notices a connection that has stopped moving.
//!
//! It counts ticks and never reads a clock, so a host that was itself held up does not blame its
//! peer.

/// The time between ticks.
pub const TICK_MS: u32 = 500;
/// Work that makes no progress for this many ticks has stalled, unless the path is a slow one.
pub const STALL_TICKS: u32 = 10;
/// The same on the slowest path. A user's wait for an invalidation is longer.
const MAX_STALL_TICKS: u32 = 36;
/// A device may take four times its ACK timeout to send a packet again. This leaves it two tries.
const ACK_TIMEOUTS: u32 = 8;
/// A peer that is silent for this many ticks is probed.
pub const SILENT_TICKS: u32 = 4;
/// An idle connection has no tick. Its peer is probed at every other heartbeat, and the next one
/// looks for the answer.
pub const HEARTBEAT_MS: u32 = SILENT_TICKS / 2 * TICK_MS;

/// What happened since the last tick.
#[derive(Clone, Copy, Debug, Default)]
pub struct Activity {
    /// A completion is awaited.
    pub waiting: bool,
    /// A request has completed.
    pub progressed: bool,
    /// A frame has arrived.
    pub heard: bool,
}

/// What a tick found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// Nothing is amiss.
    Fine,
    /// The peer should be asked for a sign of life.
    Silent,
    /// Work has waited for a whole tick.
    Slow,
    /// The connection should be remade.
    Stalled,
}

/// The watchdog of one connection.
#[derive(Debug, Default)]
pub struct Watchdog {
    ack_timeout_ms: u32,
    was_waiting: bool,
    stuck: u32,
    silent: u32,
}

impl Watchdog {
    /// For a QP that waits `ack_timeout_ms` before it sends a packet again.
    pub fn new(ack_timeout_ms: u32) -> Self {
        Self {
            ack_timeout_ms,
            ..Self::default()
        }
    }

    fn stall_ticks(&self) -> u32 {
        let ticks = self
            .ack_timeout_ms
            .saturating_mul(ACK_TIMEOUTS)
            .div_ceil(TICK_MS);
        ticks.clamp(STALL_TICKS, MAX_STALL_TICKS)
    }

    /// Notes that another connection has waited a heartbeat for the same peer in vain, and that this
    /// one now probes it too. That time counts, so both stall together.
    pub fn suspect(&mut self) {
        self.was_waiting = true;
        self.stuck = HEARTBEAT_MS / TICK_MS;
    }

    /// Judges one tick.
    pub fn tick(&mut self, activity: Activity) -> Health {
        let stuck = self.was_waiting && activity.waiting && !activity.progressed;
        self.was_waiting = activity.waiting;
        let count = |ticks: u32, goes_on: bool| if goes_on { ticks.saturating_add(1) } else { 0 };
        self.stuck = count(self.stuck, stuck);
        self.silent = count(self.silent, !activity.heard);
        if self.stuck >= self.stall_ticks() {
            Health::Stalled
        } else if stuck {
            Health::Slow
        } else if self.silent >= SILENT_TICKS {
            self.silent = 0;
            Health::Silent
        } else {
            Health::Fine
        }
    }
}

#[cfg(test)]
mod tests;
