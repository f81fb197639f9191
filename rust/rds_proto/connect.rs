// SPDX-License-Identifier: GPL-2.0

//! What a connection remembers from one attempt to the next, and what it decides by that.
//!
//! The RDMA layer runs each attempt, and calls these methods as the attempt goes on. The functions
//! of [`control`](crate::control) start and end the attempts.

use crate::datapath::{self, Connection};
use crate::handshake::{ConnKey, Negotiated, Offer};
use crate::host::{Failure, Host, Stat};
use crate::private_data::{Features, PrivateData, Serial};
use crate::race::{self, Own, Verdict};
use crate::shared::Work;
use crate::watchdog::TICK_MS;
use crate::window::IDLE_BUFFERS;

/// By default an attempt is given up after waiting this long for a route, or for the peer.
pub const ATTEMPT_TIMEOUT_MS: u32 = 5000;
/// After a drop both ends connect again. The end that would lose the race first waits this long.
pub const RECONNECT_DELAY_MS: u32 = 40;
/// How long a failed QP is kept, so that a device's refusal of an operation can reach its issuer.
pub const LINGER_MS: u32 = 30;
/// With nothing to send, a connection that has been up is still retried for this long.
pub const REDIAL_MS: u32 = 30_000;

/// After a drop or a change of the network, probes are repeated at these intervals: the shortest at
/// first, and then a fifth of the time that has passed. Beyond the longest the CM is as quick.
const PROBE_INTERVAL_MS: core::ops::RangeInclusive<u32> = 20..=1000;
/// All the connections of a host together repeat one probe in this time, at most.
const PROBE_SPACING_MS: u32 = 2;

/// A time, in nanoseconds from any fixed start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Instant(pub i64);

impl Instant {
    fn ms_since(self, earlier: Self) -> u32 {
        let ms = self.0.saturating_sub(earlier.0) / 1_000_000;
        u32::try_from(ms.max(0)).unwrap_or(u32::MAX)
    }
}

portable::named_enum! {
    /// How far a connection has come.
    pub enum Phase {
        /// Nothing is under way.
        Idle = "down",
        /// Waiting for the peer to connect first.
        Yielding = "yielding",
        /// Finding the peer's address and the route to it.
        Resolving = "resolving",
        /// Asking, without a QP, whether the peer's host is there.
        Probing = "probing",
        /// Our request is unanswered.
        Connecting = "dialling",
        /// We have answered the peer's request.
        Accepting = "accepting",
        /// It carries messages.
        Up = "up",
        /// It has failed, and its QP is kept for [`LINGER_MS`].
        Lingering = "lingering",
    }
}

/// What a QP is made for, perhaps before the peer has agreed.
#[derive(Clone, Copy, Debug)]
pub struct QpParams {
    /// The payload of a whole fragment.
    pub fragment: usize,
    /// The extensions.
    pub features: Features,
    /// Whether the peer has agreed to `features`, now or for the last QP. `None` before the first.
    pub is_agreed: Option<bool>,
}

/// Why a new QP cannot be offered to the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SetupError {
    /// Its first receive buffers cannot be allocated.
    NoMemory,
    /// The cap on receive memory allows too few.
    MemoryCap,
    /// The peer's reply is malformed, or names no version of ours.
    BadReply,
    /// The host has called out of order. The connection has been failed with [`Failure::Bug`].
    OutOfOrder,
}

/// What the last attempt has shown of the peer's host.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Peer {
    Unknown,
    Answered,
    Silent,
}

/// The exchange of private data in the present attempt.
#[derive(Clone, Copy)]
enum Exchange {
    NotBegun,
    /// Our request makes this offer.
    Requesting(Offer),
    /// We accept the peer's request.
    Replying(Negotiated),
    /// Both ends have spoken.
    Done {
        negotiated: Negotiated,
        /// When the reply came, if the request was ours.
        replied_at: Option<Instant>,
    },
}

/// The connect logic of one connection. It outlasts each QP.
pub struct Connect {
    phase: Phase,
    /// When the phase began or, while it is up, when the last tick ran.
    since: Instant,
    exchange: Exchange,
    /// What was negotiated for the last QP that came up.
    last_negotiated: Option<Negotiated>,
    /// When the last QP that came up was closed.
    last_up: Option<Instant>,
    /// When an address or a link of this host last changed while it was not up.
    last_change: Instant,
    /// The last attempt came up, so the peer too is about to reconnect.
    was_up: bool,
    was_rejected: bool,
    /// It has lost its path, and has sent nothing since.
    is_recovering: bool,
    /// The present attempt took the place of a request of our own.
    has_yielded: bool,
    /// So did the last one, and it carried nothing. The peer has probably yielded too, as this
    /// module does when it sends no marker.
    yielded_in_vain: bool,
    /// The core's next call to connect is its own retry, and not for a user's send.
    is_retry: bool,
    peer: Peer,
    /// The serial of our latest request.
    serial: Serial,
    /// The serial in the request that we last accepted, or in the peer's last reply.
    peer_serial: Serial,
}

impl Default for Connect {
    fn default() -> Self {
        Self {
            phase: Phase::Idle,
            since: Instant::default(),
            exchange: Exchange::NotBegun,
            last_negotiated: None,
            last_up: None,
            last_change: Instant::default(),
            was_up: false,
            was_rejected: false,
            is_recovering: false,
            has_yielded: false,
            yielded_in_vain: false,
            is_retry: false,
            peer: Peer::Unknown,
            serial: Serial::NONE,
            peer_serial: Serial::NONE,
        }
    }
}

impl Connect {
    /// How far it has come.
    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// What was negotiated in the present attempt, once both ends have spoken.
    pub fn negotiated(&self) -> Option<Negotiated> {
        match self.exchange {
            Exchange::Done { negotiated, .. } => Some(negotiated),
            _ => None,
        }
    }

    /// Notes that a phase has begun, or begun again.
    pub fn enter(&mut self, phase: Phase, now: Instant) {
        self.phase = phase;
        self.since = now;
        self.is_recovering &= matches!(phase, Phase::Idle | Phase::Resolving);
        match phase {
            Phase::Idle | Phase::Resolving => self.exchange = Exchange::NotBegun,
            Phase::Up => self.last_negotiated = self.negotiated(),
            _ => {}
        }
    }

    /// The route is known. Returns whether to probe before making a QP.
    ///
    /// Only a few connections at a time may make a QP for a host that has not answered.
    /// `take_slot` asks to be one of them.
    pub fn should_probe(
        &self,
        host: &impl Host,
        is_iwarp: bool,
        take_slot: impl FnOnce() -> bool,
    ) -> bool {
        let probes = match self.peer {
            Peer::Answered => false,
            // On iWARP a firewall may drop the probe and pass the request, so silence proves nothing.
            Peer::Silent if !is_iwarp => true,
            Peer::Silent | Peer::Unknown => !take_slot(),
        };
        host.count(Stat::ConnectProbes, probes.into());
        probes
    }

    /// How long to wait for the neighbour or for the answer to a probe, if not as long as the CM
    /// does. `join` counts this connection among those that repeat theirs, and returns their number.
    ///
    /// While a network converges on an address's new port it loses packets for a moment. A probe is
    /// cheap to repeat, and unlike a request it does not make the peer send a REQ that would be lost.
    pub fn retry_interval(&self, now: Instant, join: impl FnOnce() -> u32) -> Option<u32> {
        let last_up = self.last_up.filter(|_| self.peer == Peer::Silent)?;
        let disturbed = last_up.max(self.last_change);
        let own = (now.ms_since(disturbed) / 5).max(*PROBE_INTERVAL_MS.start());
        let if_useful = |interval| PROBE_INTERVAL_MS.contains(&interval).then_some(interval);
        if_useful(if_useful(own)?.max(join().saturating_mul(PROBE_SPACING_MS)))
    }

    /// Whether it has lost its path and has sent nothing since, as many may have at once.
    pub fn is_recovering(&self, now: Instant) -> bool {
        let disturbed = self.last_up.unwrap_or_default().max(self.last_change);
        self.is_recovering && now.ms_since(disturbed) < REDIAL_MS
    }

    /// Notes that an address or a link of this host has changed.
    pub fn network_changed(&mut self, now: Instant) {
        self.last_change = now;
    }

    /// Notes that the peer's host has answered a probe.
    pub fn probe_answered(&mut self) {
        self.peer = Peer::Answered;
    }

    /// What to make the next QP for. `offer` counts only if this end is to send the request.
    pub fn qp_params(&mut self, offer: Offer) -> QpParams {
        if let Exchange::Replying(negotiated) = self.exchange {
            return QpParams {
                fragment: negotiated.fragment,
                features: negotiated.features,
                is_agreed: Some(true),
            };
        }
        self.exchange = Exchange::Requesting(offer);
        QpParams {
            fragment: offer.fragment(),
            features: offer.features(),
            is_agreed: self.last_negotiated.map(|last| last.extended),
        }
    }

    /// Posts the first receive buffers of a new QP, and returns the private data of our request or
    /// reply. `refill` allocates the [missing buffers](datapath::missing_buffers), and returns
    /// whether there was memory for all.
    pub fn prepare(
        &mut self,
        conn: &impl Connection,
        key: ConnKey,
        last_received: u64,
        refill: impl FnOnce() -> bool,
    ) -> Result<PrivateData, SetupError> {
        conn.shared().pending().set(Work::Refill);
        let had_memory = refill();
        let posted = datapath::posted(conn);
        if posted < IDLE_BUFFERS {
            return Err(if had_memory {
                SetupError::MemoryCap
            } else {
                SetupError::NoMemory
            });
        }
        let data = match self.exchange {
            Exchange::Requesting(offer) => {
                self.serial = self.serial.next(conn.incarnation() as u8);
                offer.request(key, last_received, posted as u16, self.was_rejected)
            }
            Exchange::Replying(negotiated) => {
                negotiated.private_data(key, last_received, posted as u16)
            }
            Exchange::NotBegun | Exchange::Done { .. } => return Err(out_of_order(conn)),
        };
        Ok(data.with_serial(self.serial))
    }

    /// Takes the private data of the peer's request or reply, just before the pollers start.
    pub fn connected(
        &mut self,
        conn: &impl Connection,
        key: ConnKey,
        peer_data: &[u8],
        now: Instant,
    ) -> Result<(), SetupError> {
        let peer = PrivateData::parse(peer_data, key.local.is_ipv6());
        let peer = peer.ok_or(SetupError::BadReply)?;
        let (negotiated, replied_at) = match self.exchange {
            Exchange::Requesting(offer) => {
                let negotiated = offer.conclude(&peer).map_err(|_| SetupError::BadReply)?;
                (negotiated, Some(now))
            }
            Exchange::Replying(negotiated) => (negotiated, None),
            Exchange::NotBegun | Exchange::Done { .. } => return Err(out_of_order(conn)),
        };
        self.exchange = Exchange::Done {
            negotiated,
            replied_at,
        };
        self.peer_serial = peer.serial();
        self.apply_ack(conn, peer.ack, &negotiated);
        datapath::configure(conn, &negotiated).map_err(|_| out_of_order(conn))
    }

    /// Takes the ack in the peer's private data, unless it may be for messages that this host sent
    /// before it restarted.
    fn apply_ack(&self, host: &impl Host, ack: u64, negotiated: &Negotiated) {
        let has_hello = |negotiated: &Negotiated| negotiated.features.has(Features::INCARNATION);
        // Our Hello may yet make the peer forget what it has received. That cannot concern this ack
        // if the last QP, which it is about, had no Hello.
        let is_ours =
            !has_hello(negotiated) || self.last_negotiated.is_some_and(|last| !has_hello(&last));
        let sequences = host.shared().sequences();
        if is_ours && sequences.was_sent(ack) {
            sequences.acknowledged(ack);
        }
    }

    /// Judges a request of the peer's, which could be accepted as `negotiated`.
    pub(crate) fn judge(
        &self,
        key: ConnKey,
        request: &PrivateData,
        negotiated: &Negotiated,
        arrived: Instant,
        now: Instant,
    ) -> Verdict {
        let is_stale = negotiated.extended && request.serial().is_given_up_by(self.peer_serial);
        let own = match self.phase {
            Phase::Accepting | Phase::Up if is_stale => Own::Successor,
            Phase::Idle | Phase::Yielding | Phase::Probing | Phase::Lingering => Own::Nothing,
            // It is about to probe, and the request answers that question.
            Phase::Resolving if self.peer == Peer::Silent => Own::Nothing,
            Phase::Resolving | Phase::Connecting => Own::Connecting {
                age_ms: now.ms_since(self.since).into(),
            },
            Phase::Accepting => Own::Accepting,
            Phase::Up => Own::Established {
                crossed: matches!(
                    self.exchange,
                    Exchange::Done { replied_at: Some(replied), .. } if arrived < replied
                ),
            },
        };
        race::settle(&key, own, negotiated.extended || self.yielded_in_vain)
    }

    /// Notes that the next QP is for a request of the peer's.
    pub(crate) fn accept(&mut self, negotiated: Negotiated) {
        self.has_yielded = self.phase == Phase::Connecting;
        self.exchange = Exchange::Replying(negotiated);
    }

    /// Whether this call to connect is a retry that only a waiting message would justify.
    pub(crate) fn take_idle_retry(&mut self, now: Instant) -> bool {
        let was_up_lately = self.last_up.is_some_and(|up| now.ms_since(up) < REDIAL_MS);
        core::mem::take(&mut self.is_retry) && !was_up_lately
    }

    /// Whether the peer is about to connect too, and would win the race.
    pub(crate) fn should_yield(&self, key: ConnKey) -> bool {
        let follows_the_rule = self.last_negotiated.is_some_and(|last| last.extended);
        self.was_up && self.peer == Peer::Answered && follows_the_rule && key.local > key.remote
    }

    /// How long until the phase ends or, while it is up, until the next tick. The RDMA layer keeps
    /// the time limits of an attempt.
    pub(crate) fn time_left_ms(&self, now: Instant) -> Option<u32> {
        let span = match self.phase {
            Phase::Yielding => RECONNECT_DELAY_MS,
            Phase::Up => TICK_MS,
            Phase::Lingering => LINGER_MS,
            _ => return None,
        };
        Some(span.saturating_sub(now.ms_since(self.since)))
    }

    pub(crate) fn ticked(&mut self, now: Instant) {
        self.since = now;
    }

    /// Notes that the core has shut the connection down. Returns whether it had been up.
    pub(crate) fn shut_down(&mut self, now: Instant) -> bool {
        self.was_up = matches!(self.phase, Phase::Up | Phase::Lingering);
        if self.was_up {
            self.last_up = Some(now);
        }
        self.is_retry = true;
        self.was_up
    }

    /// Notes how the attempt that has just been shut down ended. `was_open` says that it could send.
    pub(crate) fn attempt_ended(&mut self, was_rejected: bool, is_path_lost: bool, was_open: bool) {
        self.yielded_in_vain = core::mem::take(&mut self.has_yielded) && !was_open;
        self.was_rejected = was_rejected;
        self.is_recovering |= self.was_up && is_path_lost;
        self.peer = if (self.was_up && !is_path_lost) || was_rejected {
            Peer::Answered
        } else {
            Peer::Silent
        };
    }
}

fn out_of_order(host: &impl Host) -> SetupError {
    host.fail(Failure::Bug);
    SetupError::OutOfOrder
}

#[cfg(test)]
mod tests;
