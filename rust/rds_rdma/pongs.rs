// SPDX-License-Identifier: GPL-2.0

//! Charges a connection's pongs to the cap on receive memory.
//!
//! The core queues a pong for each ping. A pong belongs to no socket, and only its ack frees it. We
//! cannot stop receiving at the cap, as that would keep those acks out too. So we discard pings.

use kernel::sync::atomic::{Atomic, Relaxed};
use kernel_ext::once::Once;
use rds::Message;
use rds_proto::budget::Budget;

/// A connection may have this many pongs even at the cap.
const RESERVE: usize = 64;

/// Only the connection's receive poller changes it, or its worker while that poller is stopped.
pub(crate) struct Pongs {
    /// At least as many as are unacknowledged.
    count: Atomic<usize>,
    /// No pong has a higher sequence number.
    last_sequence: Atomic<u64>,
}

impl Pongs {
    pub(crate) const fn new() -> Self {
        Self {
            count: Atomic::new(0),
            last_sequence: Atomic::new(0),
        }
    }

    #[inline]
    pub(crate) fn memory(&self) -> usize {
        self.count.read_once() * Message::OVERHEAD
    }

    /// Charges for the answer to a ping. Returns `false` if the ping must be discarded.
    #[cold]
    pub(crate) fn admit(&self, budget: &impl Budget) -> bool {
        let count = self.count.read_once();
        // One peer's pongs must leave room for the other connections.
        let is_within_share = self.memory() < budget.limit() / 8;
        let is_admitted = count < RESERVE || (is_within_share && budget.has_room_for(1));
        if is_admitted {
            self.set_count(budget, count + 1);
        }
        is_admitted
    }

    /// Notes that the core has queued the pongs of a batch, up to message number `last_queued`.
    pub(crate) fn queued(&self, last_queued: u64) {
        self.last_sequence.store(last_queued, Relaxed);
    }

    /// Gives back the memory of those that the peer has acknowledged.
    #[cold]
    pub(crate) fn acknowledged(&self, budget: &impl Budget, peer_ack: u64) {
        let unacknowledged = self.last_sequence.load(Relaxed).saturating_sub(peer_ack);
        let count = self.count.read_once().min(unacknowledged as usize);
        self.set_count(budget, count);
    }

    /// Gives back all, once the core has discarded them.
    pub(crate) fn discarded(&self, budget: &impl Budget) {
        self.set_count(budget, 0);
    }

    fn set_count(&self, budget: &impl Budget, count: usize) {
        let change = count as isize - self.count.xchg(count, Relaxed) as isize;
        budget.charge(change * Message::OVERHEAD as isize);
    }
}
