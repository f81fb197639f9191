// SPDX-License-Identifier: GPL-2.0

//! Where each region of one device is, and the moves between those places. None of it sleeps.

use super::errand::{Aim, Errand, Task};
use super::pool::{Pool, Size};
use crate::adapter::{Adapter, Users};
use crate::{sender, Path};
use kernel::rbtree::RBTree;
use kernel::sync::atomic::{Relaxed, Release};
use kernel_ext::fifo::Fifo;
use rdma_ulp::{Device, FastRegMr, OdpMr, WcStatus};
use rds::ConnectionInfo;

/// Pages are unpinned this long after their key has died, unless a user's call does it first.
const SWEEP_DELAY_MS: u32 = 10;

pub(super) enum Holding {
    /// The region is in an errand, or condemned.
    Nothing,
    Live(Errand),
    OnDemand(OdpMr),
}

/// It exists for as long as a key may work, or is yet to.
pub(super) struct Entry {
    pub(super) holding: Holding,
    /// If its user has freed it, the epoch of that.
    pub(super) freed: Option<bool>,
}

pub(crate) struct Ledger {
    /// `None` once it is leaving.
    pub(crate) device: Option<Device>,
    pub(crate) users: Users,
    small: Pool,
    large: Pool,
    pub(super) entries: RBTree<u64, Entry>,
    pub(super) last_id: u64,
    pub(super) errands: Fifo<Task>,
    pub(super) condemned: Fifo<Task>,
    /// A flush starts a new epoch, and waits only for what was freed in the old one.
    pub(super) epoch: bool,
    dying: (usize, usize),
    /// The last promise has been kept, and senders that waited for it have not been told.
    pub(super) owes_restart: bool,
}

impl Ledger {
    pub(crate) fn new(device: &Device) -> Self {
        Self {
            device: Some(device.clone()),
            users: Users::default(),
            small: Pool::new(Size::Small, device.attr()),
            large: Pool::new(Size::Large, device.attr()),
            entries: RBTree::new(),
            last_id: 0,
            errands: Fifo::new(),
            condemned: Fifo::new(),
            epoch: false,
            dying: (0, 0),
            owes_restart: false,
        }
    }

    pub(super) fn pool(&mut self, size: Size) -> &mut Pool {
        match size {
            Size::Small => &mut self.small,
            Size::Large => &mut self.large,
        }
    }

    /// How many of the entries freed in `epoch` are left.
    pub(super) fn dying(&mut self, epoch: bool) -> &mut usize {
        if epoch {
            &mut self.dying.1
        } else {
            &mut self.dying.0
        }
    }

    pub(super) fn is_freed(&self, id: u64) -> bool {
        self.entries
            .get(&id)
            .is_none_or(|entry| entry.freed.is_some())
    }

    /// Forgets a key that is dead.
    pub(super) fn bury(&mut self, id: u64, size: Size) {
        if let Some(epoch) = self.entries.remove(&id).and_then(|entry| entry.freed) {
            *self.dying(epoch) -= 1;
            self.pool(size).dying -= 1;
        }
    }

    pub(super) fn has_runner(&self) -> bool {
        self.users.ready.iter().any(|path| !path.has_failed())
    }

    /// A link to run errands: `preferred` if it can.
    pub(super) fn runner(&self, preferred: Option<&Path>) -> Option<Path> {
        let mut ready = self.users.ready.iter().filter(|path| !path.has_failed());
        let first = ready.next()?;
        let other = preferred
            .filter(|&path| path != first)
            .and_then(|path| ready.find(|&ready| ready == path));
        Some(other.unwrap_or(first).clone())
    }
}

impl Adapter {
    pub(super) fn queue(&self, ledger: &mut Ledger, mut errand: Errand, aim: Aim) {
        errand.0.aim = aim;
        ledger.errands.push(errand.0);
        self.has_errands.store(true, Relaxed);
    }

    pub(super) fn tend_soon(&self) {
        self.janitor.schedule_after(SWEEP_DELAY_MS);
    }

    /// Has queued errands run. Hold no lock.
    pub(super) fn dispatch(&self, preferred: Option<&Path>) {
        let runner = self.ledger.lock().runner(preferred);
        match runner {
            Some(path) => sender::pump(&path),
            None => self.janitor.schedule_now(),
        }
    }

    pub(crate) fn next_errand(&self) -> Option<Errand> {
        let mut ledger = self.ledger.lock();
        let errand = ledger.errands.pop().map(Errand);
        self.has_errands.store(!ledger.errands.is_empty(), Relaxed);
        errand
    }

    /// Notes that an errand no longer holds senders back.
    pub(super) fn release_senders(&self, ledger: &mut Ledger, errand: &Task) {
        if errand.aim == Aim::KeepPromise && self.unregistered.fetch_sub(1, Release) == 1 {
            ledger.owes_restart = true;
            self.janitor.schedule_now();
        }
    }

    pub(crate) fn finish_errand(
        &self,
        mut errand: Errand,
        region: Option<FastRegMr>,
        status: WcStatus,
    ) {
        errand.0.region = region;
        let (Task { id, size, aim, .. }, mut guard) = (&*errand.0, self.ledger.lock());
        let (id, size, aim, ledger) = (*id, *size, *aim, &mut *guard);
        let is_wanted = !ledger.is_freed(id) && ledger.device.is_some();
        if aim == Aim::KeepPromise && status == WcStatus::WrFlushErr && is_wanted {
            self.queue(ledger, errand, aim);
            return self.janitor.schedule_now();
        }
        self.release_senders(ledger, &errand.0);
        if ledger.device.is_none() {
            // The janitor has gone, and the removal waits for the worker that this leaves it to.
            ledger.bury(id, size);
        } else if status != WcStatus::Success {
            ledger.condemned.push(errand.0);
            self.janitor.schedule_now();
        } else if matches!(aim, Aim::Invalidate | Aim::InvalidateQuietly) {
            ledger.bury(id, size);
            ledger.pool(size).spent.push(errand.0);
            self.tend_soon();
        } else if let Some(entry) = ledger.entries.get_mut(&id).filter(|_| is_wanted) {
            entry.holding = Holding::Live(errand);
        } else {
            // The link that ran this errand takes the next one too.
            self.queue(ledger, errand, Aim::Invalidate);
        }
        self.changed.notify_all();
    }

    pub(crate) fn describe_pool(&self) -> ConnectionInfo {
        let large = &self.ledger.lock().large;
        ConnectionInfo {
            rdma_mr_max: large.limit as u32,
            rdma_mr_size: large.pages as u32,
            ..ConnectionInfo::default()
        }
    }
}
