// SPDX-License-Identifier: GPL-2.0

//! Tells whether a tick has found something to send that an event should have sent.

use super::{Gate, Sender};
use crate::Path;
use kernel::sync::atomic::{Acquire, Relaxed};
use kernel::sync::barrier::{smp_mb, Read};
use rds_proto::credits::Purpose;

impl Sender {
    /// Only the tick may call it, and before it adds work of its own.
    pub(super) fn needs_rescue(&self, path: &Path) -> bool {
        if self.gate != Gate::Open || !self.queue.has_room() || !self.has_ready_work(path) {
            return false;
        }
        // Each event sets its flag before it makes work ready, so read them in the other order.
        smp_mb(Read);
        !self.expects_event(path) && !path.has_failed()
    }

    fn has_ready_work(&self, path: &Path) -> bool {
        let balance = path.credits.balance();
        let is_unreaped = self.quiet_errands != 0
            && !self.outbound.completion_is_wanted()
            && !path.has_quiet_errand.load(Relaxed);
        self.can_restart(path)
            || (!self.pack.is_empty() && balance.allows(Purpose::Data))
            || (self.outbound.has_bare(&path.credits) && balance.allows(Purpose::Bare))
            || self.has_unstaged_operations()
            || is_unreaped
    }

    /// Whether something is under way that ends in `pump`, which needs the lock that we hold.
    fn expects_event(&self, path: &Path) -> bool {
        self.queue.awaits_completion()
            || path.needs_flush.load(Relaxed)
            || path.pending.poll.load(Acquire)
            // In this order: the janitor turns the first into the second.
            || self.mr_pool.owes_resume()
            || path.pending.resume.load(Relaxed)
    }
}
