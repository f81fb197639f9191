// SPDX-License-Identifier: GPL-2.0

//! The limits on connections that exist only because a peer asked for them.
//!
//! Most of a connection's memory goes with its QP, and `max_peer_connections` counts those that have
//! one. The core frees the rest only when the module is unloaded, so `max_known_connections` bounds
//! how many peers may ever create.

use crate::settings;
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, AtomicFlag, Full, Relaxed};
use kernel_ext::param::Param;

struct Limit {
    name: &'static str,
    setting: &'static Param<u32>,
    used: Atomic<u32>,
    has_logged: AtomicFlag,
}

impl Limit {
    fn new(name: &'static str, setting: &'static Param<u32>) -> Self {
        Self {
            name,
            setting,
            used: Atomic::new(0),
            has_logged: AtomicFlag::new(false),
        }
    }

    /// Whether there is room for one beside `used`. The first refusal is logged.
    fn admits(&self, used: u32) -> bool {
        let limit = self.setting.get();
        if used >= limit && !self.has_logged.xchg(true, Full) {
            let name = self.name;
            pr_warn!("{} ({}) is reached: peers are refused\n", name, limit);
        }
        used < limit
    }

    fn has_room(&self) -> bool {
        self.admits(self.used.load(Relaxed))
    }

    fn usage(&self) -> (&'static str, usize, usize) {
        let used = self.used.load(Relaxed);
        (self.name, used as usize, self.setting.get() as usize)
    }
}

/// A connection's share of `max_peer_connections`. It must be given up by [`PeerLimit::release`].
#[derive(Default)]
pub(crate) struct Share {
    is_held: bool,
}

pub(crate) struct PeerLimit {
    open: Limit,
    known: Limit,
}

impl PeerLimit {
    pub(crate) fn new() -> Self {
        Self {
            open: Limit::new("max_peer_connections", &settings::MAX_PEER_CONNECTIONS),
            known: Limit::new("max_known_connections", &settings::MAX_KNOWN_CONNECTIONS),
        }
    }

    /// Whether one more of the peers' connections could have a QP.
    pub(crate) fn has_room(&self) -> bool {
        self.open.has_room()
    }

    /// Whether a peer may create a connection. Only the listeners' one job does that.
    pub(crate) fn admits_new(&self) -> bool {
        self.has_room() && self.known.has_room()
    }

    pub(crate) fn count_new(&self) {
        self.known.used.add(1, Relaxed);
    }

    /// Takes a share, if `share` holds none and there is room. Returns whether it holds one.
    pub(crate) fn try_take(&self, share: &mut Share) -> bool {
        let mut used = self.open.used.load(Relaxed);
        while !share.is_held && self.open.admits(used) {
            match self.open.used.cmpxchg(used, used + 1, Relaxed) {
                Ok(_) => share.is_held = true,
                Err(now) => used = now,
            }
        }
        share.is_held
    }

    pub(crate) fn release(&self, share: &mut Share) {
        if core::mem::take(&mut share.is_held) {
            self.open.used.fetch_sub(1, Relaxed);
        }
    }

    /// The name, the use and the size of each limit.
    pub(crate) fn usage(&self) -> [(&'static str, usize, usize); 2] {
        [self.open.usage(), self.known.usage()]
    }
}
