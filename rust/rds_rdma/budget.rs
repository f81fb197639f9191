// SPDX-License-Identifier: GPL-2.0

//! The cap on receive memory: posted buffers, half-received and unread messages, and pongs.

use crate::settings;
use kernel::sync::atomic::{Atomic, Relaxed};
use rds_proto::window::IDLE_BUFFERS;
use rds_proto::MAX_MESSAGE;

/// Bytes held. A release may be noted before its charge, so it is signed.
pub(crate) struct Tally(Atomic<isize>);

impl Tally {
    pub(crate) const fn new() -> Self {
        Self(Atomic::new(0))
    }

    #[inline]
    pub(crate) fn change(&self, bytes: isize) {
        if bytes != 0 {
            self.0.add(bytes, Relaxed);
        }
    }

    #[inline]
    pub(crate) fn get(&self) -> usize {
        self.0.load(Relaxed).max(0) as usize
    }
}

/// How many more buffers of `cost` bytes a connection may post, up to `wanted`. Each of those and
/// of the `posted` ones can turn into messages that take `growth` bytes more.
///
/// At the cap, a connection whose own readers keep up still gets a few. One socket that never reads
/// thus stops only its own connection.
#[inline]
pub(crate) fn affordable(
    total: &Tally,
    unread: &Tally,
    posted: usize,
    wanted: usize,
    cost: usize,
    growth: usize,
) -> usize {
    let room = settings::receive_memory().saturating_sub(total.get() + posted * growth);
    let cost = cost + growth;
    if wanted * cost <= room {
        return wanted;
    }
    let reserve = if unread.get() < MAX_MESSAGE {
        IDLE_BUFFERS.saturating_sub(posted)
    } else {
        0
    };
    room.checked_div(cost)
        .unwrap_or(wanted)
        .max(reserve)
        .min(wanted)
}
