// SPDX-License-Identifier: GPL-2.0

//! What the core holds of a registration, and how one begins and ends.

use super::errand::{Aim, Errand};
use super::janitor::PATIENCE_MS;
use super::ledger::{Entry, Holding, Ledger};
use super::pool::{Happening, Size};
use super::quota::Applicant;
use crate::adapter::Adapter;
use crate::Path;
use kernel::prelude::*;
use kernel::rbtree::RBTreeNodeReservation;
use kernel::sync::atomic::Relaxed;
use kernel::sync::Arc;
use kernel_ext::pinned::PinnedPages;
use kernel_ext::system::may_sleep;
use kernel_ext::user::User;
use rdma_ulp::{Access, Device, FastRegMr, Lkey, OdpMr};
use rds::{Key, Keys, Lendable};

/// How long to wait for a freed region of an empty pool before answering `EAGAIN`.
const POOL_WAIT_MS: i64 = 100;
/// Each attempt fails only if a link is dropped under it, or a device repeats a key.
const ATTEMPTS: usize = 8;

pub(crate) struct Loan {
    adapter: Arc<Adapter>,
    id: u64,
    kind: Kind,
    _charge: Charge,
}

/// One region of a user's share of a pool.
struct Charge(Arc<Adapter>, Size, User);

impl Charge {
    fn new(adapter: &Arc<Adapter>, size: Size) -> Result<Self> {
        let applicant = Applicant::current()?;
        let (user, mut ledger) = (applicant.0, adapter.ledger.lock());
        let pool = ledger.pool(size);
        pool.quota
            .charge(applicant, pool.limit)
            .inspect_err(|_| adapter.stats.count(size.counter(Happening::Depleted)))?;
        Ok(Self(adapter.clone(), size, user))
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.0.ledger.lock().pool(self.1).quota.uncharge(self.2);
    }
}

#[derive(Clone, Copy)]
enum Kind {
    Pooled(Size),
    OnDemand(Lkey),
}

/// Whether the caller is a user's own task, and free to wait.
fn is_users_call() -> bool {
    may_sleep() && current!().mm().is_some()
}

impl Loan {
    /// `path` is the connection that the key is meant for, if that is known.
    pub(crate) fn new(
        adapter: Arc<Adapter>,
        path: Option<&Path>,
        memory: Lendable,
        keys: &Keys,
    ) -> Result<(Self, Key)> {
        let size = match &memory {
            Lendable::Pinned(pages) => Size::of(pages.bytes()),
            // No pool has it, but it too takes one of the device's regions.
            Lendable::OnDemand { .. } => Size::Large,
        };
        let charge = Charge::new(&adapter, size)?;
        for _ in 0..ATTEMPTS {
            let lent = match &memory {
                Lendable::Pinned(pages) => adapter.lend(pages, path, keys)?,
                &Lendable::OnDemand {
                    start,
                    len,
                    for_peer,
                } => adapter.lend_on_demand(start, len, for_peer, keys)?,
            };
            if let Some((id, key, kind)) = lent {
                let loan = Self {
                    adapter,
                    id,
                    kind,
                    _charge: charge,
                };
                return Ok((loan, key));
            }
        }
        Err(EAGAIN)
    }

    /// The key by which a link of `adapter` reaches the memory.
    pub(crate) fn lkey(&self, adapter: &Arc<Adapter>) -> Option<Lkey> {
        match self.kind {
            Kind::OnDemand(key) if Arc::ptr_eq(adapter, &self.adapter) => Some(key),
            _ => None,
        }
    }
}

impl rds::Region for Loan {
    fn sync(&self, for_cpu: bool) {
        let ledger = self.adapter.ledger.lock();
        if let Some(Holding::Live(errand)) =
            ledger.entries.get(&self.id).map(|entry| &entry.holding)
        {
            errand.0.region.iter().for_each(if for_cpu {
                FastRegMr::sync_for_cpu
            } else {
                FastRegMr::sync_for_device
            });
        }
    }

    fn free(self, invalidate: bool) {
        let Self {
            adapter, id, kind, ..
        } = &self;
        let Kind::Pooled(size) = *kind else {
            let entry = adapter.ledger.lock().entries.remove(id);
            if let Some(Holding::OnDemand(region)) =
                entry.map(|entry| entry.holding).filter(|_| is_users_call())
            {
                region.close();
            }
            return;
        };
        let may_sleep = may_sleep();
        let aim = if may_sleep {
            Aim::Invalidate
        } else {
            Aim::InvalidateQuietly
        };
        adapter.give_up(&mut adapter.ledger.lock(), *id, size, aim);
        if !may_sleep {
            // The caller may hold a sender's lock. It is a poller, which takes errands next.
            return adapter.tend_soon();
        }
        adapter.dispatch(None);
        if invalidate && is_users_call() {
            adapter.wait_for(PATIENCE_MS, |ledger| {
                ledger.entries.get(id).is_none().then_some(())
            });
        }
    }
}

type Lent = Option<(u64, Key, Kind)>;

impl Adapter {
    fn enter(
        &self,
        ledger: &mut Ledger,
        room: RBTreeNodeReservation<u64, Entry>,
        holding: Holding,
    ) -> u64 {
        ledger.last_id += 1;
        ledger.entries.insert(room.into_node(
            ledger.last_id,
            Entry {
                holding,
                freed: None,
            },
        ));
        ledger.last_id
    }

    /// Has the key of an entry ended.
    fn give_up(&self, ledger: &mut Ledger, id: u64, size: Size, aim: Aim) {
        let epoch = ledger.epoch;
        let Some(entry) = ledger.entries.get_mut(&id) else {
            return;
        };
        entry.freed = Some(epoch);
        if let Holding::Live(errand) = core::mem::replace(&mut entry.holding, Holding::Nothing) {
            self.queue(ledger, errand, aim);
        }
        *ledger.dying(epoch) += 1;
        ledger.pool(size).dying += 1;
    }

    /// One attempt. `None` asks for another.
    fn lend(&self, pages: &PinnedPages, path: Option<&Path>, keys: &Keys) -> Result<Lent> {
        let (size, room) = (
            Size::of(pages.bytes()),
            RBTreeNodeReservation::new(GFP_KERNEL)?,
        );
        let (mut errand, is_new) = self.obtain(size, pages.pages())?;
        let key = match self.load(&mut errand, is_new, pages, keys) {
            Ok(Some(key)) => key,
            failed => {
                self.destroy(errand.0);
                return failed.map(|_| None);
            }
        };
        let mut ledger = self.ledger.lock();
        let runner = ledger.runner(path);
        // Only a region's first key can be tried again and again until some link takes it.
        if ledger.device.is_none() || (runner.is_none() && !is_new) {
            drop(ledger);
            self.destroy(errand.0);
            return Ok(None);
        }
        let id = self.enter(&mut ledger, room, Holding::Nothing);
        errand.0.id = id;
        self.unregistered
            .add(usize::from(runner.is_none()), Relaxed);
        self.queue(
            &mut ledger,
            errand,
            if runner.is_some() {
                Aim::Register
            } else {
                Aim::KeepPromise
            },
        );
        drop(ledger);
        if let Some(runner) = runner {
            crate::sender::pump(&runner);
            if !self.await_registration(id) {
                return Ok(None);
            }
        }
        self.stats.count(size.counter(Happening::Used));
        Ok(Some((id, key, Kind::Pooled(size))))
    }

    /// Returns whether the key works. The watchdog ends a link that does not run the errand.
    fn await_registration(&self, id: u64) -> bool {
        let mut ledger = self.ledger.lock();
        loop {
            match ledger.entries.get(&id).map(|entry| &entry.holding) {
                Some(Holding::Nothing) => self.changed.wait(&mut ledger),
                holding => return holding.is_some(),
            }
        }
    }

    /// A region with no key, and whether it has never had one.
    fn obtain(&self, size: Size, pages: usize) -> Result<(Errand, bool)> {
        enum Found {
            Used(Errand),
            /// The right to make one, perhaps in place of another.
            Room(Device, usize, Option<Errand>),
        }
        let mut has_waited = false;
        let found = self.wait_for(POOL_WAIT_MS, |ledger| {
            let (device, has_link) = (ledger.device.clone(), ledger.has_runner());
            let pool = ledger.pool(size);
            let Some(device) = device else {
                return Some(Err(ENODEV));
            };
            if pages > pool.pages {
                return Some(Err(EMSGSIZE));
            }
            let is_full = pool.allocated >= pool.limit;
            match (has_link || is_full).then(|| pool.take()).flatten() {
                Some(errand) if has_link => Some(Ok(Found::Used(errand))),
                None if is_full && pool.dying == 0 => Some(Err(EAGAIN)),
                None if is_full => {
                    has_waited = true;
                    None
                }
                replaced => {
                    pool.allocated += 1;
                    Some(Ok(Found::Room(device, pool.pages, replaced)))
                }
            }
        });
        self.stats
            .add(size.counter(Happening::Waited), has_waited.into());
        match found.unwrap_or(Err(EAGAIN)) {
            Ok(Found::Used(errand)) => {
                self.stats.count(size.counter(Happening::Reused));
                Ok((errand, false))
            }
            Ok(Found::Room(device, pages, replaced)) => {
                if let Some(replaced) = replaced {
                    self.destroy(replaced.0);
                }
                let made =
                    FastRegMr::new(&device, pages).and_then(|region| Errand::new(region, size));
                match made {
                    Ok(_) => self.stats.count(size.counter(Happening::Allocated)),
                    Err(_) => self.ledger.lock().pool(size).allocated -= 1,
                }
                Ok((made?, true))
            }
            Err(error) => {
                self.stats
                    .add(size.counter(Happening::Depleted), (error == EAGAIN).into());
                Err(error)
            }
        }
    }

    /// Gives a region its memory and a key of its own. `None` if that key is taken.
    fn load(
        &self,
        errand: &mut Errand,
        is_new: bool,
        pages: &PinnedPages,
        keys: &Keys,
    ) -> Result<Option<Key>> {
        let region = errand.region()?;
        if !is_new {
            region.inc_rkey()?;
        }
        let Some(key) = keys.claim(region.remote().rkey)? else {
            return Ok(None);
        };
        // The core does not say what the peer may do.
        region.map(pages.clone(), pages.bytes(), Access::ReadWrite)?;
        Ok(Some(key))
    }

    fn lend_on_demand(&self, start: u64, len: u64, for_peer: bool, keys: &Keys) -> Result<Lent> {
        let room = RBTreeNodeReservation::new(GFP_KERNEL)?;
        let device = self.ledger.lock().device.clone().ok_or(ENODEV)?;
        let (address, access) = if for_peer {
            (0, Access::ReadWrite)
        } else {
            (start, Access::Local)
        };
        let region = OdpMr::new(&device, start, len, address, access)?;
        let Some(key) = keys.claim(region.rkey())? else {
            return Ok(None);
        };
        let (kind, mut ledger) = (Kind::OnDemand(region.lkey()), self.ledger.lock());
        ledger.device.as_ref().ok_or(ENODEV)?;
        Ok(Some((
            self.enter(&mut ledger, room, Holding::OnDemand(region)),
            key,
            kind,
        )))
    }
}
