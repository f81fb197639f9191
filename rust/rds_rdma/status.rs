// SPDX-License-Identifier: GPL-2.0

//! What operators are shown of a connection: its present QP, and how its earlier ones ended.

use crate::reason::Reason;
use kernel::prelude::*;
use kernel_ext::lock::BhLock;
use kernel_ext::new_bh_lock;
use kernel_ext::system::Time;
use portable::names::Named;
use rds::ConnectionInfo;
use rds_proto::handshake::Negotiated;

const HISTORY_LEN: usize = 16;

/// A QP that is up.
#[derive(Clone, Copy)]
pub(crate) struct QpSummary {
    pub(crate) info: ConnectionInfo,
    pub(crate) qp_num: u32,
    pub(crate) negotiated: Negotiated,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Event {
    Up,
    Dropped(Reason),
    AttemptFailed(Reason),
}

impl Event {
    pub(crate) fn reason(self) -> Option<Reason> {
        match self {
            Self::Up => None,
            Self::Dropped(reason) | Self::AttemptFailed(reason) => Some(reason),
        }
    }

    fn is_attempt(self) -> bool {
        matches!(self, Self::AttemptFailed(_))
    }
}

/// Failed attempts in a row share one, which has the reason and the time of the last.
#[derive(Clone, Copy)]
pub(crate) struct HistoryEntry {
    pub(crate) event: Event,
    pub(crate) count: u32,
    pub(crate) time: Time,
}

/// Either the drops of a connection, or its failed attempts.
#[derive(Clone, Copy)]
pub(crate) struct Failures {
    counts: [u32; Reason::COUNT],
    pub(crate) last: Option<(Reason, Time)>,
}

impl Failures {
    const NONE: Self = Self {
        counts: [0; Reason::COUNT],
        last: None,
    };

    fn add(&mut self, reason: Reason, time: Time) {
        if let Some(count) = self.counts.get_mut(reason.index()) {
            *count = count.saturating_add(1);
        }
        self.last = Some((reason, time));
    }

    /// The reasons that have occurred, and how often.
    pub(crate) fn by_reason(&self) -> impl Iterator<Item = (Reason, u32)> + '_ {
        let counted = self
            .counts
            .iter()
            .enumerate()
            .filter(|(_, &count)| count != 0);
        counted.filter_map(|(index, &count)| Some((Reason::at(index)?, count)))
    }

    pub(crate) fn total(&self) -> u64 {
        self.counts.iter().copied().map(u64::from).sum()
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Snapshot {
    pub(crate) qp: Option<QpSummary>,
    /// When it last came up or was dropped, or else when it was created.
    pub(crate) since: Time,
    pub(crate) drops: Failures,
    pub(crate) failed_attempts: Failures,
    /// Oldest first, with the unused entries before those.
    history: [Option<HistoryEntry>; HISTORY_LEN],
}

impl Snapshot {
    /// Oldest first.
    pub(crate) fn history(&self) -> impl Iterator<Item = &HistoryEntry> {
        self.history.iter().flatten()
    }

    /// Whether `since` is when it came up.
    pub(crate) fn last_event_is_up(&self) -> bool {
        matches!(self.history, [.., Some(last)] if last.event == Event::Up)
    }
}

/// What [`Status::record`] has made of an event.
pub(crate) struct Recorded {
    pub(crate) entry: HistoryEntry,
    /// An attempt has failed for the reason that ended the attempt, or the QP, before it.
    pub(crate) is_repeat: bool,
}

#[pin_data]
pub(crate) struct Status {
    #[pin]
    latest: BhLock<Snapshot>,
}

impl Status {
    pub(crate) fn new() -> impl PinInit<Self> {
        let snapshot = || Snapshot {
            qp: None,
            since: Time::now(),
            drops: Failures::NONE,
            failed_attempts: Failures::NONE,
            history: [None; HISTORY_LEN],
        };
        pin_init!(Self { latest <- new_bh_lock!(snapshot(), c"rds_rdma::status") })
    }

    pub(crate) fn get(&self) -> Snapshot {
        *self.latest.lock()
    }

    pub(crate) fn set_qp(&self, qp: Option<QpSummary>) {
        self.latest.lock().qp = qp;
    }

    pub(crate) fn record(&self, event: Event) -> Recorded {
        let time = Time::now();
        let mut latest = self.latest.lock();
        let [.., previous] = latest.history;
        let mut entry = HistoryEntry {
            event,
            count: 1,
            time,
        };
        match event {
            Event::Up => latest.since = time,
            Event::Dropped(reason) => {
                latest.since = time;
                latest.drops.add(reason, time);
            }
            Event::AttemptFailed(reason) => latest.failed_attempts.add(reason, time),
        }
        match previous {
            Some(previous) if previous.event.is_attempt() && event.is_attempt() => {
                entry.count = previous.count.saturating_add(1);
            }
            _ => latest.history.copy_within(1.., 0),
        }
        let [.., last] = &mut latest.history;
        *last = Some(entry);
        let has_same_reason = previous.is_some_and(|it| it.event.reason() == event.reason());
        Recorded {
            entry,
            is_repeat: event.is_attempt() && has_same_reason,
        }
    }
}
