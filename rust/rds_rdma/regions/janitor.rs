// SPDX-License-Identifier: GPL-2.0

//! The work on a ledger that sleeps: unpinning, destroying regions, and waiting.

use super::errand::{Aim, Task};
use super::ledger::{Holding, Ledger};
use super::pool::{Happening, Size};
use crate::adapter::Adapter;
use crate::sender;
use kernel::sync::atomic::{Full, Relaxed};
use kernel::sync::CondVarTimeoutResult;
use kernel::time::{delay::fsleep, msecs_to_jiffies, Delta};
use kernel_ext::fifo::{Fifo, Node};
use kernel_ext::system::Time;

/// Idle regions beyond this many in a pool are destroyed.
const MAX_IDLE: usize = 256;
/// A link that has stalled is dropped well within this time, which ends its errands.
pub(super) const PATIENCE_MS: i64 = 20_000;

impl Adapter {
    /// One run of the janitor.
    pub(crate) fn tend(&self) {
        self.sweep();
        if self.has_errands() && self.ledger.lock().has_runner() {
            self.dispatch(None);
        }
        let mut ledger = self.ledger.lock();
        if core::mem::take(&mut ledger.owes_restart) {
            ledger.users.ready.iter().for_each(sender::request_resume);
        }
    }

    /// Whether the janitor is about to resume the senders that waited for a key.
    pub(crate) fn owes_restart(&self) -> bool {
        self.ledger.lock().owes_restart
    }

    /// Whether a task may be waiting for an invalidation, which must then be signaled.
    pub(crate) fn has_waiters(&self) -> bool {
        self.waiters.load(Relaxed) != 0
    }

    /// Starts at once the invalidations, and the completions of those, that were left to a timer.
    fn begin_waiting(&self, ledger: &Ledger) {
        // Pairs with `Sender::run_errand`: it sees the waiter, or its flag is seen here.
        self.waiters.fetch_add(1, Full);
        if self.has_errands() {
            self.janitor.schedule_now();
        }
        for path in ledger.users.ready.iter() {
            if path.has_quiet_errand.load(Relaxed) {
                path.wake();
            }
        }
    }

    /// Unpins the pages of dead keys, and destroys the regions whose keys no link will end.
    pub(super) fn sweep(&self) {
        let _sweeping = self.sweeping.lock();
        let condemned = || {
            let mut ledger = self.ledger.lock();
            if ledger.condemned.is_empty() && self.has_errands() && !ledger.has_runner() {
                self.condemn_errands(&mut ledger);
            }
            ledger.condemned.pop()
        };
        while let Some(task) = condemned() {
            self.destroy(task);
        }
        for size in Size::ALL {
            let spent = || self.ledger.lock().pool(size).spent.pop();
            while let Some(mut task) = spent() {
                let is_clean = task
                    .region
                    .as_mut()
                    .is_some_and(|region| region.unmap().is_ok());
                let mut ledger = self.ledger.lock();
                if is_clean && ledger.device.is_some() && ledger.pool(size).idle.len() < MAX_IDLE {
                    ledger.pool(size).idle.push(task);
                    self.changed.notify_all();
                } else {
                    drop(ledger);
                    self.destroy(task);
                }
            }
        }
    }

    /// With no link, only promises that are still wanted can wait for one.
    fn condemn_errands(&self, ledger: &mut Ledger) {
        let mut errands = core::mem::take(&mut ledger.errands);
        while let Some(task) = errands.pop() {
            if task.aim == Aim::KeepPromise && !ledger.is_freed(task.id) && ledger.device.is_some()
            {
                ledger.errands.push(task);
            } else {
                self.release_senders(ledger, &task);
                ledger.condemned.push(task);
            }
        }
    }

    pub(super) fn destroy(&self, task: Node<Task>) {
        let Task {
            region, size, id, ..
        } = task.into_inner();
        if let Some(region) = region {
            region.close();
        }
        self.stats.count(size.counter(Happening::Freed));
        let mut ledger = self.ledger.lock();
        ledger.bury(id, size);
        ledger.pool(size).allocated -= 1;
        self.changed.notify_all();
    }

    /// Sleeps until `check` gives a result, or for `limit_ms`. A signal does not end the wait.
    pub(super) fn wait_for<R>(
        &self,
        limit_ms: i64,
        mut check: impl FnMut(&mut Ledger) -> Option<R>,
    ) -> Option<R> {
        let mut ledger = self.ledger.lock();
        if let Some(result) = check(&mut ledger) {
            return Some(result);
        }
        self.begin_waiting(&ledger);
        let start = Time::now();
        let result = loop {
            let left = limit_ms - start.elapsed().as_millis();
            if left <= 0 {
                break None;
            }
            let woken = self
                .changed
                .wait_interruptible_timeout(&mut ledger, msecs_to_jiffies(left as u32));
            if let CondVarTimeoutResult::Signal { .. } = woken {
                drop(ledger);
                fsleep(Delta::from_micros(200));
                ledger = self.ledger.lock();
            }
            if let Some(result) = check(&mut ledger) {
                break Some(result);
            }
        };
        self.waiters.fetch_sub(1, Relaxed);
        result
    }

    /// Waits for the keys of all that has been freed to die, and unpins their pages.
    pub(crate) fn flush(&self) {
        let _flushing = self.flushing.lock();
        let mut ledger = self.ledger.lock();
        let old = ledger.epoch;
        ledger.epoch = !old;
        drop(ledger);
        self.wait_for(PATIENCE_MS, |ledger| {
            (*ledger.dying(old) == 0).then_some(())
        });
        self.sweep();
        Size::ALL
            .iter()
            .for_each(|size| self.stats.count(size.counter(Happening::Flushed)));
    }

    /// Destroys every region but those that links hold, for a device that is leaving.
    pub(crate) fn revoke_all(&self) {
        let mut ledger = self.ledger.lock();
        let mut revoked = Fifo::new();
        for entry in ledger.entries.values_mut() {
            if let Holding::Live(errand) = core::mem::replace(&mut entry.holding, Holding::Nothing)
            {
                revoked.push(errand.0);
            }
        }
        for size in Size::ALL {
            while let Some(task) = ledger.pool(size).idle.pop() {
                revoked.push(task);
            }
        }
        self.condemn_errands(&mut ledger);
        drop(ledger);
        while let Some(task) = revoked.pop() {
            self.destroy(task);
        }
        self.sweep();
    }
}
