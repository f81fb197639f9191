// SPDX-License-Identifier: GPL-2.0

//! The transport's part of one of the core's connections. It outlasts each [`Link`](crate::link::Link).

use crate::acceptor::Petition;
use crate::budget::Tally;
use crate::control::Control;
use crate::pending::Pending;
use crate::reason::Reason;
use crate::receiver::{Pongs, Receiver};
use crate::sender::Sender;
use crate::Path;
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, AtomicFlag, Full, Relaxed};
use kernel::sync::{new_mutex, Mutex};
use kernel_ext::lock::BhLock;
use kernel_ext::new_bh_lock;
use kernel_ext::system::Time;
use portable::names::Named;
use rds_proto::credits::{Credits, Word};
use rds_proto::handshake::Terms;

pub(crate) struct CreditWord(Atomic<u64>);

impl Word for CreditWord {
    #[inline]
    fn load(&self) -> u64 {
        self.0.load(Relaxed)
    }

    fn store(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    #[inline]
    fn compare_exchange(&self, old: u64, new: u64) -> Result<(), u64> {
        self.0.cmpxchg(old, new, Full).map(drop)
    }
}

/// What operators are shown of a link that is up.
#[derive(Clone, Copy)]
pub(crate) struct Summary {
    pub(crate) info: rds::ConnectionInfo,
    pub(crate) queue_pair: u32,
    pub(crate) terms: Terms,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Record {
    pub(crate) link: Option<Summary>,
    pub(crate) drops: u64,
    pub(crate) last_drop: Option<(Reason, Time)>,
}

const NO_FAILURE: usize = usize::MAX;

#[pin_data]
pub(crate) struct Connection {
    #[pin]
    pub(crate) control: Mutex<Control>,
    #[pin]
    pub(crate) sender: BhLock<Option<KBox<Sender>>>,
    #[pin]
    pub(crate) receiver: BhLock<Option<KBox<Receiver>>>,
    /// The peer's latest request, until it is judged.
    #[pin]
    pub(crate) petition: BhLock<Option<Petition>>,
    #[pin]
    pub(crate) record: BhLock<Record>,
    pub(crate) credits: Credits<CreditWord>,
    /// The highest message number that any link has sent.
    pub(crate) highest_sent: Atomic<u64>,
    /// The highest that the peer has acknowledged on any link.
    pub(crate) peer_ack: Atomic<u64>,
    pub(crate) peer_incarnation: Atomic<u64>,
    /// Bytes of delivered messages that users still hold.
    pub(crate) unread: Tally,
    pub(crate) pongs: Pongs,
    /// The cap on memory keeps buffers from being posted.
    pub(crate) starved: AtomicFlag,
    /// A frame has arrived on the present link.
    pub(crate) heard: AtomicFlag,
    /// The link has posted an errand that asked for no completion, and a timer is set for that.
    pub(crate) has_quiet_errand: AtomicFlag,
    /// The core has given the sender something that [`flush`](crate::sender::flush) must see to.
    pub(crate) needs_flush: AtomicFlag,
    pub(crate) pending: Pending,
    failure: Atomic<usize>,
}

impl Connection {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            control <- new_mutex!(Control::default()),
            sender <- new_bh_lock!(None, c"rds_rdma::sender"),
            receiver <- new_bh_lock!(None, c"rds_rdma::receiver"),
            petition <- new_bh_lock!(None, c"rds_rdma::petition"),
            record <- new_bh_lock!(Record::default(), c"rds_rdma::record"),
            credits: Credits::new(CreditWord(Atomic::new(0))),
            highest_sent: Atomic::new(0),
            peer_ack: Atomic::new(0),
            peer_incarnation: Atomic::new(0),
            unread: Tally::new(),
            pongs: Pongs::new(),
            starved: AtomicFlag::new(false),
            heard: AtomicFlag::new(false),
            has_quiet_errand: AtomicFlag::new(false),
            needs_flush: AtomicFlag::new(false),
            pending: Pending::new(),
            failure: Atomic::new(NO_FAILURE),
        })
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.failure.load(Relaxed) != NO_FAILURE
    }

    /// Notes why the link must end. Returns whether that is news.
    pub(crate) fn note_failure(&self, reason: Reason) -> bool {
        let mut known = NO_FAILURE;
        while let Err(current) = self.failure.cmpxchg(known, reason.index(), Full) {
            if Reason::at(current).is_some_and(|current| current.weight() >= reason.weight()) {
                return false;
            }
            known = current;
        }
        known == NO_FAILURE
    }

    pub(crate) fn failure(&self) -> Option<Reason> {
        Reason::at(self.failure.load(Relaxed))
    }

    pub(crate) fn take_failure(&self) -> Option<Reason> {
        Reason::at(self.failure.xchg(NO_FAILURE, Full))
    }
}

/// Has the link, or the attempt at one, ended. It may be called in any context, and again.
#[cold]
pub(crate) fn fail(path: &Path, reason: impl Into<Reason>) {
    if path.note_failure(reason.into()) {
        path.wake();
    }
}
