// SPDX-License-Identifier: GPL-2.0

//! Limits the QPs that are made for addresses that may never answer.
//!
//! A connect request needs a QP with its buffers, about 500 KiB, and any user can send to any
//! number of addresses. So only a few requests go out on trust. The other connections send a probe,
//! which needs no QP, and dial when that is answered.

use crate::Path;
use kernel::prelude::*;
use kernel_ext::fifo::{Fifo, Node};
use kernel_ext::lock::BhLock;
use kernel_ext::new_bh_lock;

/// Requests that may be under way to addresses which have not answered.
const SLOTS: usize = 4;

/// What a connection's last attempt, or link, has shown of its peer.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Peer {
    #[default]
    Unknown,
    Answered,
    Silent,
}

#[derive(Default)]
struct State {
    taken: usize,
    waiting: Fifo<Path>,
}

impl State {
    fn wake_next(&self) {
        if let Some(path) = self.waiting.iter().next().filter(|_| self.taken < SLOTS) {
            path.wake();
        }
    }
}

pub(crate) struct Slots(Pin<KBox<BhLock<State>>>);

impl Slots {
    pub(crate) fn new() -> Result<Self> {
        let state = new_bh_lock!(State::default(), c"rds_rdma::dial_slots");
        KBox::pin_init(state, GFP_KERNEL).map(Self)
    }
}

/// One connection's hold on the [`Slots`]. It must be given up by [`Ticket::release`].
#[derive(Default, PartialEq, Eq)]
pub(crate) enum Ticket {
    #[default]
    None,
    Waiting,
    Slot,
}

impl Ticket {
    /// Takes a slot, if it has none and one is free. Returns whether it has one.
    pub(crate) fn try_take(&mut self, path: &Path) -> bool {
        let mut state = path.transport().dial_slots.0.lock();
        if *self != Self::Slot && state.taken < SLOTS {
            state.taken += 1;
            if core::mem::replace(self, Self::Slot) == Self::Waiting {
                state.waiting.remove(|waiting| waiting == path);
                state.wake_next();
            }
        }
        *self == Self::Slot
    }

    /// Has `path` woken when a slot is free for it.
    pub(crate) fn wait(&mut self, path: &Path) -> Result {
        let node = Node::new(path.clone(), GFP_KERNEL)?;
        let mut state = path.transport().dial_slots.0.lock();
        state.waiting.push(node);
        state.wake_next();
        *self = Self::Waiting;
        Ok(())
    }

    pub(crate) fn release(&mut self, path: &Path) {
        let held = core::mem::take(self);
        if held != Self::None {
            let mut state = path.transport().dial_slots.0.lock();
            if held == Self::Slot {
                state.taken -= 1;
            } else {
                state.waiting.remove(|waiting| waiting == path);
            }
            state.wake_next();
        }
    }
}
