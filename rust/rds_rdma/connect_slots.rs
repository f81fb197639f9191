// SPDX-License-Identifier: GPL-2.0

//! Limits the QPs that are made for addresses that may never answer.
//!
//! A connect request needs a QP with its buffers, up to 500 KiB, and any user can send to any
//! number of addresses. So only a few connections at a time may send a request to an address that
//! has not answered. The others send a probe, which needs no QP, and connect when that is answered.
//!
//! A second set paces the connections that have lost their path together. Thousands of attempts at
//! once would all run out of time, and begin again.

use kernel::prelude::*;
use kernel::rbtree::{RBTree, RBTreeNodeReservation};
use kernel_ext::lock::BhLock;
use kernel_ext::new_bh_lock;
use rds::{Path, PathOps};

/// Requests that may be under way to addresses which have not answered.
pub(crate) const REQUEST_SLOTS: usize = 4;
/// First attempts that may be under way after a lost path.
pub(crate) const RECOVERY_SLOTS: usize = 32;
/// An attempt then goes on without its slot, so that a dead peer holds the others up no longer.
pub(crate) const RECOVERY_SLOT_MS: i64 = 1000;

/// A connection's claim on the slots. It must be given up by [`ConnectSlots::release`].
#[derive(Default)]
pub(crate) struct Claim(Standing);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Standing {
    #[default]
    None,
    /// With its place in the queue.
    Waiting(u64),
    Holding,
}

impl Claim {
    pub(crate) fn is_waiting(&self) -> bool {
        matches!(self.0, Standing::Waiting(_))
    }
}

struct State<T: PathOps> {
    slots: usize,
    taken: usize,
    waiting: RBTree<u64, Path<T>>,
    next_place: u64,
}

impl<T: PathOps> State<T> {
    fn release(&mut self, claim: &mut Claim) {
        match core::mem::take(&mut claim.0) {
            Standing::None => {}
            Standing::Waiting(place) => drop(self.waiting.remove(&place)),
            Standing::Holding => self.taken -= 1,
        }
    }

    fn wake_next(&self) {
        if self.taken < self.slots {
            if let Some(path) = self.waiting.values().next() {
                path.wake();
            }
        }
    }
}

pub(crate) struct ConnectSlots<T: PathOps>(Pin<KBox<BhLock<State<T>>>>);

impl<T: PathOps> ConnectSlots<T> {
    pub(crate) fn new(slots: usize) -> Result<Self> {
        let state = State {
            slots,
            taken: 0,
            waiting: RBTree::new(),
            next_place: 0,
        };
        KBox::pin_init(new_bh_lock!(state, c"rds_rdma::connect_slots"), GFP_KERNEL).map(Self)
    }

    /// How many are taken, and how many there are.
    pub(crate) fn usage(&self) -> (usize, usize) {
        let state = self.0.lock();
        (state.taken, state.slots)
    }

    /// Takes a slot, if `claim` holds none and one is free. Returns whether it holds one.
    pub(crate) fn try_take(&self, claim: &mut Claim) -> bool {
        let mut state = self.0.lock();
        if claim.0 != Standing::Holding && state.taken < state.slots {
            state.release(claim);
            state.taken += 1;
            claim.0 = Standing::Holding;
            state.wake_next();
        }
        claim.0 == Standing::Holding
    }

    /// Has `path` woken when a slot is free for it.
    pub(crate) fn wait(&self, claim: &mut Claim, path: &Path<T>) -> Result {
        let node = RBTreeNodeReservation::new(GFP_KERNEL)?;
        let mut state = self.0.lock();
        state.release(claim);
        let place = state.next_place;
        state.next_place += 1;
        state.waiting.insert(node.into_node(place, path.clone()));
        claim.0 = Standing::Waiting(place);
        state.wake_next();
        Ok(())
    }

    pub(crate) fn release(&self, claim: &mut Claim) {
        if claim.0 != Standing::None {
            let mut state = self.0.lock();
            state.release(claim);
            state.wake_next();
        }
    }
}
