// SPDX-License-Identifier: GPL-2.0

//! Probes: RDMA reads of no bytes, which the peer's device answers by itself.
//!
//! An answer shows that the peer is alive and that all earlier data has arrived. Its completion
//! also frees the unsignaled SENDs before it.

use crate::reason::BrokenInvariant;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Idle,
    Due,
    Sent {
        data_before: u64,
    },
}

#[derive(Default)]
pub(crate) struct Prober {
    state: State,
    signs_of_life: u64,
    /// The bytes of Data that are known to have arrived, whatever the peer has acknowledged.
    confirmed: u64,
}

impl Prober {
    /// Has a probe sent, unless one is under way.
    pub(crate) fn request(&mut self) {
        if self.state == State::Idle {
            self.state = State::Due;
        }
    }

    #[inline]
    pub(crate) fn is_due(&self) -> bool {
        self.state == State::Due
    }

    pub(crate) fn is_pending(&self) -> bool {
        self.state != State::Idle
    }

    pub(crate) fn sent(&mut self, data_before: u64) {
        self.state = State::Sent { data_before };
    }

    pub(crate) fn answered(&mut self) -> Result<(), BrokenInvariant> {
        let State::Sent { data_before } = core::mem::take(&mut self.state) else {
            return Err(BrokenInvariant);
        };
        self.confirm(data_before);
        self.peer_is_alive();
        Ok(())
    }

    pub(crate) fn confirm(&mut self, data: u64) {
        self.confirmed = self.confirmed.max(data);
    }

    pub(crate) fn confirmed(&self) -> u64 {
        self.confirmed
    }

    #[inline]
    pub(crate) fn peer_is_alive(&mut self) {
        self.signs_of_life = self.signs_of_life.wrapping_add(1);
    }

    pub(crate) fn signs_of_life(&self) -> u64 {
        self.signs_of_life
    }
}
