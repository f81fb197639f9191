// SPDX-License-Identifier: GPL-2.0

//! The module's lines in the kernel's log. Peers can cause them, so they are rationed.

use crate::reason::Reason;
use crate::Path;
use kernel::prelude::*;
use kernel_ext::ratelimit::RateLimit;

pub(crate) struct Log(RateLimit);

impl Log {
    pub(crate) fn new() -> Result<Self> {
        RateLimit::new().map(Self)
    }

    pub(crate) fn dropped(&self, path: &Path, reason: Reason, was_up: bool) {
        if let Some(withheld) = self.0.admit() {
            pr_info!(
                "connection {:?} to {:?} tos {} {}: {}{}\n",
                path.local().ip,
                path.remote().ip,
                path.tos(),
                if was_up { "dropped" } else { "not made" },
                reason.name(),
                withheld
            );
        }
    }
}
