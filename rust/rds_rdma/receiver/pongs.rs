// SPDX-License-Identifier: GPL-2.0

//! Charges a connection's pongs to the cap on receive memory.
//!
//! The core queues a pong for each ping, belonging to no socket, and frees it only on an ack. Taking
//! no more frames would also keep out those acks, so past the limit it is pings that are discarded.

use crate::{settings, Path};
use kernel::sync::atomic::{Atomic, Relaxed};
use rds::Message;

/// A connection may have so many even at the cap.
const RESERVE: usize = 64;

/// Only the connection's receive poller changes it, or its workqueue while that is stopped.
pub(crate) struct Pongs {
    /// At least as many as are unacknowledged.
    count: Atomic<usize>,
    /// No pong has a higher number.
    last: Atomic<u64>,
}

impl Pongs {
    pub(crate) const fn new() -> Self {
        Self {
            count: Atomic::new(0),
            last: Atomic::new(0),
        }
    }

    pub(crate) fn memory(&self) -> usize {
        self.count.load(Relaxed) * Message::OVERHEAD
    }

    /// Charges for the answer to a ping. Returns `false` if the ping must be discarded.
    #[cold]
    pub(super) fn admit(&self, path: &Path) -> bool {
        let (count, cap) = (self.count.load(Relaxed), settings::receive_memory());
        // One peer's pongs must leave room for the other connections.
        let has_room = self.memory() < cap / 8 && path.transport().receive_memory.get() < cap;
        let is_admitted = count < RESERVE || has_room;
        if is_admitted {
            self.set_count(path, count + 1);
        }
        is_admitted
    }

    /// Gives back what the peer has acknowledged. Call it after each delivery.
    #[inline]
    pub(super) fn settle(&self, path: &Path, had_pings: bool) {
        if self.count.load(Relaxed) != 0 {
            self.settle_some(path, had_pings);
        }
    }

    #[cold]
    fn settle_some(&self, path: &Path, had_pings: bool) {
        if had_pings {
            self.last.store(path.last_queued(), Relaxed);
        }
        let unacknowledged = (self.last.load(Relaxed)).saturating_sub(path.peer_ack.load(Relaxed));
        self.set_count(path, self.count.load(Relaxed).min(unacknowledged as usize));
    }

    /// Gives back all, once the core has discarded them.
    pub(crate) fn forget(&self, path: &Path) {
        self.set_count(path, 0);
    }

    fn set_count(&self, path: &Path, count: usize) {
        let change = count as isize - self.count.xchg(count, Relaxed) as isize;
        let transport = path.transport();
        (transport.receive_memory).change(change * Message::OVERHEAD as isize);
        if change < 0 {
            transport.refiller.freed(path);
        }
    }
}
