// SPDX-License-Identifier: GPL-2.0

//! The module's lines in the kernel's log. Peers can cause them, so they are rationed.

use crate::reason::Reason;
use crate::Path;
use kernel::prelude::*;
use kernel::sync::{new_mutex, Mutex};
use kernel_ext::system::Time;

const LINES: u32 = 10;
const PERIOD_MS: i64 = 5000;

struct Ration {
    since: Time,
    used: u32,
    withheld: u64,
}

pub(crate) struct Log(Pin<KBox<Mutex<Ration>>>);

impl Log {
    pub(crate) fn new() -> Result<Self> {
        let ration = Ration {
            since: Time::now(),
            used: 0,
            withheld: 0,
        };
        KBox::pin_init(new_mutex!(ration), GFP_KERNEL).map(Self)
    }

    /// If a line may go, how many were withheld before it.
    fn admit(&self) -> Option<u64> {
        let mut ration = self.0.lock();
        if ration.since.elapsed().as_millis() >= PERIOD_MS {
            (ration.since, ration.used) = (Time::now(), 0);
        }
        if ration.used == LINES {
            ration.withheld += 1;
            return None;
        }
        ration.used += 1;
        Some(core::mem::take(&mut ration.withheld))
    }

    pub(crate) fn dropped(&self, path: &Path, reason: Reason, was_up: bool) {
        let (local, remote, tos) = (path.local().ip, path.remote().ip, path.tos());
        let (what, why) = (if was_up { "dropped" } else { "not made" }, reason.name());
        match self.admit() {
            None => {}
            Some(0) => pr_info!(
                "connection {:?} to {:?} tos {} {}: {}\n",
                local,
                remote,
                tos,
                what,
                why
            ),
            Some(withheld) => pr_info!(
                "connection {:?} to {:?} tos {} {}: {} ({} lines withheld)\n",
                local,
                remote,
                tos,
                what,
                why,
                withheld
            ),
        }
    }
}
