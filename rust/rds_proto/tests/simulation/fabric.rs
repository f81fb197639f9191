// SPDX-License-Identifier: GPL-2.0

//! Time, and the network between the two hosts.

use super::device::Packet;
use fastrand::Rng;
use std::collections::BTreeMap;

/// Microseconds.
pub type Time = u64;
pub const MS: Time = 1000;
pub const SECOND: Time = 1000 * MS;

/// Names a connection attempt, and then the connection, at both ends.
pub type LinkId = u64;

pub enum Event {
    Send {
        len: usize,
    },
    Congestion,
    Connect,
    Drop,
    Restart,
    Outage {
        lasts: Time,
    },
    Starve {
        lasts: Time,
    },
    Recover,
    Request {
        link: LinkId,
        data: Vec<u8>,
    },
    /// A request waits for a worker. `crossed` is our own request that was then unanswered.
    Judge {
        link: LinkId,
        data: Vec<u8>,
        crossed: Option<LinkId>,
    },
    On(LinkId, LinkEvent),
}

pub enum LinkEvent {
    Reply(Vec<u8>),
    Ready,
    Rejected,
    /// A disconnect, or the device's last retry.
    Broken,
    TimedOut,
    Frame(Packet),
    FrameArrived,
    Probe,
    ProbeAnswered,
    PollSends,
    PollReceives,
    Tick,
}

pub struct Fabric {
    pub now: Time,
    pub rng: Rng,
    /// Packets are lost and retried until then.
    pub lossy_until: Time,
    pub outage_until: Time,
    latency: Time,
    last_arrival: [Time; 2],
    scheduled: u64,
    events: BTreeMap<(Time, u64), (usize, Event)>,
}

impl Fabric {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self {
            now: 0,
            latency: 1 << rng.u8(1..8),
            rng,
            lossy_until: 0,
            outage_until: 0,
            last_arrival: [0; 2],
            scheduled: 0,
            events: BTreeMap::new(),
        }
    }

    pub fn after(&mut self, delay: Time, host: usize, event: Event) {
        self.scheduled += 1;
        self.events
            .insert((self.now + delay, self.scheduled), (host, event));
    }

    /// As long as a poller or a worker takes to run.
    pub fn soon(&mut self, host: usize, event: Event) {
        let longest = if self.rng.u8(..16) == 0 { 500 } else { 20 };
        let delay = self.rng.u64(..longest);
        self.after(delay, host, event);
    }

    fn transit(&mut self) -> Time {
        let retried = self.now < self.lossy_until && self.rng.u16(..500) == 0;
        let retries = if retried { self.rng.u64(..700 * MS) } else { 0 };
        self.outage_until.saturating_sub(self.now)
            + retries
            + self.latency
            + self.rng.u64(..self.latency)
    }

    /// Sends in order, as a queue pair does.
    pub fn carry(&mut self, to: usize, event: Event) {
        self.last_arrival[to] = self.last_arrival[to].max(self.now + self.transit());
        self.after(self.last_arrival[to] - self.now, to, event);
    }

    /// Sends for the connection manager, whose messages can be late or lost for good.
    pub fn signal(&mut self, to: usize, event: Event) {
        match self.rng.u8(..12) {
            0 if self.now < self.lossy_until => {}
            1 if self.now < self.lossy_until => {
                let delay = self.rng.u64(..3 * SECOND);
                self.after(delay, to, event);
            }
            _ => self.carry(to, event),
        }
    }

    pub fn next(&mut self, until: Time) -> Option<(usize, Event)> {
        let entry = self
            .events
            .first_entry()
            .filter(|entry| entry.key().0 <= until);
        self.now = entry.as_ref().map_or(until, |entry| entry.key().0);
        entry.map(|entry| entry.remove())
    }
}
