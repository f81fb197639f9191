// SPDX-License-Identifier: GPL-2.0

//! Time, and the network between the two hosts.

use crate::sockets::Operation;
use fastrand::Rng;
use rds_proto::connect::Instant;
use rds_proto::header::HEADER_LEN;
use rds_proto::host::Stat;
use std::collections::BTreeMap;

/// Microseconds.
pub type Time = u64;
pub const MS: Time = 1000;
pub const SECOND: Time = 1000 * MS;

/// Names a connection attempt, and then the connection, at both ends.
pub type LinkId = u64;

pub struct Packet {
    /// A SEND. Any other WR needs no receive buffer, and has no header or data.
    pub is_send: bool,
    pub header: [u8; HEADER_LEN],
    pub data_len: usize,
    /// Only the data of a pack is carried.
    pub data: Vec<u8>,
    pub solicited: bool,
    /// Its sender obeys credits, so it must find a buffer.
    pub credited: bool,
    /// Its receiver's first try to gather its data fails.
    pub finds_no_memory: bool,
}

impl Packet {
    pub fn send(header: [u8; HEADER_LEN], data_len: usize, solicited: bool) -> Self {
        Self {
            is_send: true,
            header,
            data_len,
            data: Vec::new(),
            solicited,
            credited: false,
            finds_no_memory: false,
        }
    }

    pub fn one_sided() -> Self {
        Self {
            is_send: false,
            ..Self::send([0; HEADER_LEN], 0, false)
        }
    }
}

pub enum Event {
    // What users do.
    Send {
        len: usize,
    },
    SendWith(Operation),
    Congestion,
    FreeMr,
    Reader {
        is_paused: bool,
    },
    // Faults.
    Drop,
    /// The host's device refuses an operation of the peer's.
    RefuseOperation,
    Restart,
    Outage {
        lasts: Time,
    },
    Starve {
        lasts: Time,
    },
    // The host's workers.
    Xmit,
    Connect,
    Work,
    Timer,
    /// For this QP. It probes the peer, or else looks for the answer.
    Heartbeat {
        link: LinkId,
        has_probed: bool,
    },
    Refill,
    Shutdown,
    // What the network brings.
    Probe {
        sent: Time,
    },
    ProbeAnswered {
        sent: Time,
    },
    Request {
        link: LinkId,
        data: Vec<u8>,
    },
    On(LinkId, LinkEvent),
}

pub enum LinkEvent {
    Reply(Vec<u8>),
    /// The RTU.
    Ready,
    Rejected,
    /// A disconnect, or the device's last retry.
    Broken,
    TimedOut,
    Packet(Packet),
    PacketArrived,
    PollSends,
    PollReceives,
}

/// How often the runs reached the cases that they are meant to.
#[derive(Debug, Default)]
pub struct Seen {
    pub frames: u64,
    pub packs: u64,
    pub fills: u64,
    /// Frames that did not wake a poller which was armed for solicited ones.
    pub slept_through: u64,
    pub largest_window: usize,
    pub most_memory: usize,
    pub connections: u64,
    pub stalls: u64,
    pub invalidations: u64,
    stats: BTreeMap<Stat, u64>,
}

impl Seen {
    pub fn add(&mut self, stat: Stat, amount: u64) {
        *self.stats.entry(stat).or_default() += amount;
    }

    pub fn get(&self, stat: Stat) -> u64 {
        self.stats.get(&stat).copied().unwrap_or(0)
    }

    /// Adds what a host has counted.
    pub fn merge(&mut self, host: Self) {
        self.stalls += host.stalls;
        self.invalidations += host.invalidations;
        self.most_memory = self.most_memory.max(host.most_memory);
        for (stat, amount) in host.stats {
            self.add(stat, amount);
        }
    }
}

pub struct Fabric {
    pub now: Time,
    pub rng: Rng,
    pub seen: Seen,
    /// Connect requests so far.
    pub attempts: u64,
    /// Without it the hosts' clocks run 1000 times too slowly, so that no test lasts until a tick.
    pub ticks: bool,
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
            seen: Seen::default(),
            attempts: 0,
            ticks: true,
            lossy_until: 0,
            outage_until: 0,
            last_arrival: [0; 2],
            scheduled: 0,
            events: BTreeMap::new(),
        }
    }

    /// What the hosts' clocks show.
    pub fn clock(&self) -> Instant {
        let ns_per_us = if self.ticks { 1000 } else { 1 };
        Instant(self.now as i64 * ns_per_us)
    }

    pub fn new_attempt(&mut self) -> LinkId {
        self.attempts += 1;
        self.attempts
    }

    /// Takes the first connect request out of the network, with the host that it was for.
    pub fn intercept_request(&mut self) -> (usize, Event) {
        let mut events = self.events.iter();
        let found = events.find(|(_, (_, event))| matches!(event, Event::Request { .. }));
        let key = *found.expect("no request is on its way").0;
        self.events.remove(&key).unwrap()
    }

    /// Loses the packets that are on their way.
    pub fn lose_packets(&mut self) {
        self.events
            .retain(|_, (_, event)| !matches!(event, Event::On(_, LinkEvent::Packet(_))));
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
