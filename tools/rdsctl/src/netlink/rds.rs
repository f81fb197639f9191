// SPDX-License-Identifier: GPL-2.0

//! The family `rds_rdma`. `docs/operate.md` lists its commands and attributes.

use super::attributes::Attributes;
use super::family::{Family, Subscription};
use anyhow::{bail, Context, Result};
use serde::Serialize;
use std::collections::BTreeMap;
use std::net::IpAddr;

const FAMILY: &str = "rds_rdma";
const GROUP: &str = "events";
/// What to say when the family is not there.
pub const ABSENT: &str = "this needs the Rust module, and the initial network namespace";

mod command {
    pub const GET_CONNECTION: u8 = 1;
    pub const GET_USAGE: u8 = 2;
    pub const RESET: u8 = 3;
    pub const EVENT: u8 = 4;
}

mod attribute {
    pub const LOCAL: u16 = 1;
    pub const REMOTE: u16 = 2;
    pub const TOS: u16 = 3;
    pub const SCOPE: u16 = 4;
    pub const PASSIVE: u16 = 5;
    pub const STATE: u16 = 6;
    pub const AGE_MS: u16 = 7;
    pub const DEVICE: u16 = 8;
    pub const QP: u16 = 9;
    pub const VERSION: u16 = 10;
    pub const FEATURES: u16 = 11;
    pub const FRAGMENT: u16 = 12;
    pub const CREDITS: u16 = 13;
    pub const SEND_RING_USED: u16 = 14;
    pub const SEND_RING_SIZE: u16 = 15;
    pub const RECV_RING_USED: u16 = 16;
    pub const RECV_RING_SIZE: u16 = 17;
    pub const MEMORY: u16 = 18;
    pub const SENT_MESSAGES: u16 = 19;
    pub const SENT_BYTES: u16 = 20;
    pub const RECEIVED_MESSAGES: u16 = 21;
    pub const RECEIVED_BYTES: u16 = 22;
    pub const QUEUED: u16 = 23;
    pub const UNACKED: u16 = 24;
    pub const WAITING: u16 = 25;
    pub const DROPS: u16 = 26;
    pub const FAILED_ATTEMPTS: u16 = 27;
    pub const LAST_DROP: u16 = 28;
    pub const LAST_FAILED_ATTEMPT: u16 = 29;
    pub const HISTORY: u16 = 30;
    pub const EVENT: u16 = 31;
    pub const REASON: u16 = 32;
    pub const COUNT: u16 = 33;
    pub const NAME: u16 = 34;
    pub const USED: u16 = 35;
    pub const LIMIT: u16 = 36;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    #[default]
    Down,
    Connecting,
    Up,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Down => "down",
            Self::Connecting => "connecting",
            Self::Up => "up",
        }
    }
}

/// One connection. Two can have the same `local`, `remote` and `tos`: see `scope` and `passive`.
#[derive(Clone, Debug, Serialize)]
pub struct Connection {
    #[serde(skip)]
    pub local: IpAddr,
    #[serde(skip)]
    pub remote: IpAddr,
    #[serde(skip)]
    pub tos: u8,
    #[serde(skip)]
    pub state: State,
    /// The index of the interface of link-local addresses, or 0.
    pub scope: u32,
    /// It is the accepting half of a connection from an address to itself.
    pub passive: bool,
    /// For how long it has been up, or has not been. Failed attempts do not restart it.
    pub state_age_ms: u64,
    /// The RDMA device, while it has a QP.
    pub device: Option<String>,
    /// While it is up.
    pub qp: Option<Qp>,
    pub send_ring: Ring,
    pub recv_ring: Ring,
    /// Bytes of receive memory.
    pub memory: u64,
    /// Since the module was loaded. A message that is sent again after a drop counts again.
    pub sent: Traffic,
    pub received: Traffic,
    /// Messages that the core has yet to send.
    pub queued: u64,
    /// Messages that were sent, and that the peer has not acknowledged.
    pub unacked: u64,
    /// A message of a user is among those two. A pong is not one.
    pub waiting: bool,
    /// Drops while it was up, by reason.
    pub drops_by_reason: BTreeMap<String, u64>,
    /// Attempts that ended before it was up, by reason.
    pub failed_attempts_by_reason: BTreeMap<String, u64>,
    pub last_drop: Option<Failure>,
    pub last_failed_attempt: Option<Failure>,
    /// Oldest first.
    pub history: Vec<HistoryEntry>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Qp {
    pub number: u64,
    /// Such as `4.1`.
    pub version: String,
    /// The extensions' names with commas, or `none`.
    pub features: String,
    pub fragment: u64,
    /// `None` without flow control.
    pub credits: Option<u64>,
}

/// Both are 0 without a QP.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Ring {
    pub used: u64,
    pub size: u64,
}

/// `bytes` is the messages' payload, without that of RDMA operations.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Traffic {
    pub messages: u64,
    pub bytes: u64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Failure {
    pub reason: String,
    pub age_ms: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    Up,
    Dropped,
    AttemptFailed,
}

impl EventKind {
    /// In the words of the kernel's log.
    pub fn describe(self, reason: Option<&str>, count: u64) -> String {
        let reason = reason.unwrap_or_default();
        match self {
            Self::Up => "up".into(),
            Self::Dropped => format!("dropped: {reason}"),
            Self::AttemptFailed if count == 1 => format!("not made: {reason}"),
            Self::AttemptFailed => format!("not made: {reason} ({count} attempts)"),
        }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct HistoryEntry {
    pub event: EventKind,
    pub reason: Option<String>,
    /// Failed attempts in a row are one entry, with the reason and the age of the last.
    pub count: u64,
    pub age_ms: u64,
}

/// A change, as it happens.
#[derive(Clone, Debug, Serialize)]
pub struct Event {
    pub local: IpAddr,
    pub remote: IpAddr,
    pub tos: u8,
    pub event: EventKind,
    pub reason: Option<String>,
    /// The failed attempts in a row so far, or 1.
    pub count: u64,
    /// The device on which it has come up.
    pub device: Option<String>,
}

/// The use of one limit or pool.
///
/// The names are `recv_memory` (in bytes), `connect_slots`, those of the limits on peers'
/// connections, and for each device `mr_8k_pool` and `mr_1m_pool`. All connect slots are often in
/// use, and that refuses nothing.
#[derive(Clone, Debug, Serialize)]
pub struct Usage {
    pub name: String,
    pub device: Option<String>,
    pub used: u64,
    pub limit: u64,
}

fn required<T>(value: Result<Option<T>>) -> Result<T> {
    value?.context("the module's answer lacks an attribute")
}

fn parse_event_kind(it: &Attributes) -> Result<EventKind> {
    Ok(match required(it.number(attribute::EVENT))? {
        1 => EventKind::Up,
        2 => EventKind::Dropped,
        3 => EventKind::AttemptFailed,
        other => bail!("the module reports an unknown event, {other}"),
    })
}

impl Connection {
    /// One that is down, and has never carried anything.
    #[cfg(test)]
    pub fn sample(local: &str, remote: &str, tos: u8) -> Self {
        use attribute::*;
        let attributes = Attributes::new()
            .with_address(LOCAL, local.parse().unwrap())
            .with_address(REMOTE, remote.parse().unwrap());
        Self::parse(&attributes.with(TOS, [tos]).with(STATE, [0])).unwrap()
    }

    pub fn drops(&self) -> u64 {
        self.drops_by_reason.values().sum()
    }

    pub fn failed_attempts(&self) -> u64 {
        self.failed_attempts_by_reason.values().sum()
    }

    /// Whether it joins these addresses. A `tos` of `None` matches any.
    pub fn is(&self, local: IpAddr, remote: IpAddr, tos: Option<u8>) -> bool {
        (self.local, self.remote) == (local, remote) && tos.is_none_or(|tos| tos == self.tos)
    }

    /// The words of its line in debugfs.
    pub fn details(&self) -> BTreeMap<String, String> {
        let name = |it: Option<&String>| it.map_or("none".into(), String::clone);
        let number = |it: Option<u64>| it.unwrap_or(0).to_string();
        let ring = |it: Ring| format!("{}/{}", it.used, it.size);
        let qp = self.qp.as_ref();
        let credits = match qp {
            Some(Qp { credits: None, .. }) => "unlimited".into(),
            _ => number(qp.and_then(|it| it.credits)),
        };
        let drop = self.last_drop.as_ref();
        let attempt = self.last_failed_attempt.as_ref();
        let words = [
            ("local", self.local.to_string()),
            ("remote", self.remote.to_string()),
            ("tos", self.tos.to_string()),
            ("state", self.state.name().into()),
            ("device", name(self.device.as_ref())),
            ("send_ring", ring(self.send_ring)),
            ("recv_ring", ring(self.recv_ring)),
            ("memory", self.memory.to_string()),
            ("qp", number(qp.map(|it| it.number))),
            ("version", name(qp.map(|it| &it.version))),
            ("features", name(qp.map(|it| &it.features))),
            ("fragment", number(qp.map(|it| it.fragment))),
            ("credits", credits),
            ("drops", self.drops().to_string()),
            ("last_drop", name(drop.map(|it| &it.reason))),
            ("last_drop_age_ms", number(drop.map(|it| it.age_ms))),
            ("failed_attempts", self.failed_attempts().to_string()),
            ("last_failed_attempt", name(attempt.map(|it| &it.reason))),
            (
                "last_failed_attempt_age_ms",
                number(attempt.map(|it| it.age_ms)),
            ),
        ];
        words.map(|(key, value)| (key.into(), value)).into()
    }

    fn parse(it: &Attributes) -> Result<Self> {
        use attribute::*;
        let number = |kind| anyhow::Ok(it.number(kind)?.unwrap_or(0));
        let by_reason = |kind| -> Result<BTreeMap<_, _>> {
            let pair =
                |it: &Attributes| Ok((required(it.string(REASON))?, required(it.number(COUNT))?));
            it.nests(kind)?.iter().map(pair).collect()
        };
        let failure = |kind| it.nests(kind)?.first().map(Failure::parse).transpose();
        Ok(Self {
            local: required(it.address(LOCAL))?,
            remote: required(it.address(REMOTE))?,
            tos: required(it.number(TOS))?.try_into()?,
            state: match required(it.number(STATE))? {
                0 => State::Down,
                1 => State::Connecting,
                2 => State::Up,
                other => bail!("the module reports an unknown state, {other}"),
            },
            scope: number(SCOPE)?.try_into()?,
            passive: it.has(PASSIVE),
            state_age_ms: number(AGE_MS)?,
            device: it.string(DEVICE)?,
            qp: it.has(QP).then(|| Qp::parse(it)).transpose()?,
            send_ring: Ring {
                used: number(SEND_RING_USED)?,
                size: number(SEND_RING_SIZE)?,
            },
            recv_ring: Ring {
                used: number(RECV_RING_USED)?,
                size: number(RECV_RING_SIZE)?,
            },
            memory: number(MEMORY)?,
            sent: Traffic {
                messages: number(SENT_MESSAGES)?,
                bytes: number(SENT_BYTES)?,
            },
            received: Traffic {
                messages: number(RECEIVED_MESSAGES)?,
                bytes: number(RECEIVED_BYTES)?,
            },
            queued: number(QUEUED)?,
            unacked: number(UNACKED)?,
            waiting: it.has(WAITING),
            drops_by_reason: by_reason(DROPS)?,
            failed_attempts_by_reason: by_reason(FAILED_ATTEMPTS)?,
            last_drop: failure(LAST_DROP)?,
            last_failed_attempt: failure(LAST_FAILED_ATTEMPT)?,
            history: parse_each(&it.nests(HISTORY)?, HistoryEntry::parse)?,
        })
    }
}

impl Qp {
    fn parse(it: &Attributes) -> Result<Self> {
        Ok(Self {
            number: required(it.number(attribute::QP))?,
            version: required(it.string(attribute::VERSION))?,
            features: required(it.string(attribute::FEATURES))?,
            fragment: required(it.number(attribute::FRAGMENT))?,
            credits: it.number(attribute::CREDITS)?,
        })
    }
}

impl Failure {
    fn parse(it: &Attributes) -> Result<Self> {
        Ok(Self {
            reason: required(it.string(attribute::REASON))?,
            age_ms: required(it.number(attribute::AGE_MS))?,
        })
    }
}

impl HistoryEntry {
    fn parse(it: &Attributes) -> Result<Self> {
        Ok(Self {
            event: parse_event_kind(it)?,
            reason: it.string(attribute::REASON)?,
            count: required(it.number(attribute::COUNT))?,
            age_ms: required(it.number(attribute::AGE_MS))?,
        })
    }
}

impl Event {
    fn parse(it: &Attributes) -> Result<Self> {
        Ok(Self {
            local: required(it.address(attribute::LOCAL))?,
            remote: required(it.address(attribute::REMOTE))?,
            tos: required(it.number(attribute::TOS))?.try_into()?,
            event: parse_event_kind(it)?,
            reason: it.string(attribute::REASON)?,
            count: required(it.number(attribute::COUNT))?,
            device: it.string(attribute::DEVICE)?,
        })
    }
}

impl Usage {
    fn parse(it: &Attributes) -> Result<Self> {
        Ok(Self {
            name: required(it.string(attribute::NAME))?,
            device: it.string(attribute::DEVICE)?,
            used: required(it.number(attribute::USED))?,
            limit: required(it.number(attribute::LIMIT))?,
        })
    }
}

fn parse_each<T>(all: &[Attributes], parse: fn(&Attributes) -> Result<T>) -> Result<Vec<T>> {
    all.iter().map(parse).collect()
}

fn dump<T>(command: u8, parse: fn(&Attributes) -> Result<T>) -> Result<Option<Vec<T>>> {
    let Some(family) = Family::open(FAMILY)? else {
        return Ok(None);
    };
    parse_each(&family.dump(command, &Attributes::new())?, parse).map(Some)
}

/// Every connection, oldest first. `None` with the C module, with none, and in another namespace.
pub fn connections() -> Result<Option<Vec<Connection>>> {
    dump(command::GET_CONNECTION, Connection::parse).context("cannot read rds_rdma's connections")
}

/// Every limit and pool. `None` as for [`connections`].
pub fn usage() -> Result<Option<Vec<Usage>>> {
    dump(command::GET_USAGE, Usage::parse).context("cannot read rds_rdma's limits")
}

fn open() -> Result<Family> {
    Family::open(FAMILY)?.context(ABSENT)
}

/// Drops the connections between a local and a remote address, or all. A `tos` of `None` is any.
pub fn reset(ends: Option<(IpAddr, IpAddr)>, tos: Option<u8>) -> Result<()> {
    let mut chosen = Attributes::new();
    if let Some((local, remote)) = ends {
        chosen = chosen.with_address(attribute::LOCAL, local);
        chosen = chosen.with_address(attribute::REMOTE, remote);
    }
    if let Some(tos) = tos {
        chosen = chosen.with(attribute::TOS, [tos]);
    }
    open()?.request(command::RESET, &chosen).map(drop)
}

pub struct Events(Subscription);

impl Events {
    pub fn subscribe() -> Result<Self> {
        open()?.subscribe(GROUP).map(Self)
    }

    /// As [`Subscription::wait`].
    pub fn wait(&self) -> Result<Option<Vec<Event>>> {
        let Some(all) = self.0.wait()? else {
            return Ok(None);
        };
        let events = all.iter().filter(|it| it.command == command::EVENT);
        let events = events.map(|it| Event::parse(&it.attributes));
        events.collect::<Result<_>>().map(Some)
    }
}
