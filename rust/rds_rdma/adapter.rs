// SPDX-License-Identifier: GPL-2.0

//! The devices that are present, and what the transport keeps for each.

use crate::connection::fail;
use crate::counters::Stats;
use crate::reason::Cause;
use crate::regions::Ledger;
use crate::Path;
use kernel::prelude::*;
use kernel::sync::atomic::{Acquire, Atomic, AtomicFlag, Relaxed};
use kernel::sync::{new_condvar, new_mutex, Arc, CondVar, Mutex};
use kernel_ext::fifo::{Fifo, Node};
use kernel_ext::job::{Context, Job, Trigger};
use kernel_ext::lock::BhLock;
use kernel_ext::{new_bh_lock, new_job};
use rdma_ulp::{Device, DeviceEvents};
use rds::Address;

/// The connections that have a link on one device.
#[derive(Default)]
pub(crate) struct Users {
    connecting: Fifo<Path>,
    /// Their links can register memory.
    pub(crate) ready: Fifo<Path>,
}

/// One device. The core's loans may hold it long after the device has gone.
#[pin_data]
pub(crate) struct Adapter {
    #[pin]
    pub(crate) ledger: BhLock<Ledger>,
    /// Signals any change of the ledger that somebody may be waiting for.
    #[pin]
    pub(crate) changed: CondVar,
    #[pin]
    pub(crate) sweeping: Mutex<()>,
    #[pin]
    pub(crate) flushing: Mutex<()>,
    /// Whether the ledger has errands. Senders read it and the next without the lock.
    pub(crate) has_errands: AtomicFlag,
    /// Keys that users have been given and that do not work yet.
    pub(crate) unregistered: Atomic<usize>,
    /// Tasks that sleep until the ledger changes.
    pub(crate) waiters: Atomic<usize>,
    /// Does for the ledger what needs to sleep.
    pub(crate) janitor: Arc<Trigger>,
    pub(crate) stats: Arc<Stats>,
}

impl Adapter {
    /// Has a connection told when the device leaves.
    pub(crate) fn attach(&self, path: &Path) -> Result {
        let node = Node::new(path.clone(), GFP_KERNEL)?;
        let mut ledger = self.ledger.lock();
        ledger.device.as_ref().ok_or(ENODEV)?;
        ledger.users.connecting.push(node);
        Ok(())
    }

    pub(crate) fn set_ready(&self, path: &Path) {
        let users = &mut self.ledger.lock().users;
        if let Some(node) = users.connecting.remove(|user| user == path) {
            users.ready.push(node);
        }
    }

    pub(crate) fn detach(&self, path: &Path) {
        let users = &mut self.ledger.lock().users;
        if users.connecting.remove(|user| user == path).is_none() {
            users.ready.remove(|user| user == path);
        }
        // Errands may have been left to it.
        self.janitor.schedule_now();
    }

    #[inline]
    pub(crate) fn has_errands(&self) -> bool {
        self.has_errands.load(Relaxed)
    }

    #[inline]
    pub(crate) fn has_unregistered_keys(&self) -> bool {
        self.unregistered.load(Acquire) != 0
    }
}

struct Present {
    device: Device,
    adapter: Arc<Adapter>,
    janitor: Job,
}

#[pin_data]
pub(crate) struct Adapters {
    #[pin]
    present: Mutex<KVec<Present>>,
    stats: Arc<Stats>,
}

impl Adapters {
    pub(crate) fn new(stats: Arc<Stats>) -> Result<Arc<Self>> {
        Arc::pin_init(
            pin_init!(Self { present <- new_mutex!(KVec::new()), stats }),
            GFP_KERNEL,
        )
    }

    fn find(&self, wanted: impl Fn(&Present) -> bool) -> Option<Arc<Adapter>> {
        let present = self.present.lock();
        present
            .iter()
            .find(|present| wanted(present))
            .map(|present| present.adapter.clone())
    }

    pub(crate) fn of(&self, device: &Device) -> Result<Arc<Adapter>> {
        self.find(|present| present.device == *device).ok_or(ENODEV)
    }

    /// The adapter on which a link from `local` is up, if there is one.
    pub(crate) fn serving(&self, local: Address) -> Option<Arc<Adapter>> {
        let is_from = |path: &Path| {
            path.local().ip == local.ip
                && (!local.is_link_local() || path.local().scope == local.scope)
        };
        self.find(|present| {
            present
                .adapter
                .ledger
                .lock()
                .users
                .ready
                .iter()
                .any(is_from)
        })
    }

    /// Calls `action`, which may sleep for long, on each adapter that stays present meanwhile.
    pub(crate) fn each(&self, action: impl Fn(&Adapter)) {
        // From the end, so that a removal makes it repeat one and not skip one.
        let count = self.present.lock().len();
        for index in (0..count).rev() {
            let adapter = self
                .present
                .lock()
                .get(index)
                .map(|present| present.adapter.clone());
            adapter.inspect(|adapter| action(adapter));
        }
    }

    fn add(&self, device: &Device) -> Result {
        let mut janitor = new_job!(Context::Background, c"rds_rdma::janitor")?;
        let trigger = janitor.trigger().clone();
        let adapter = pin_init!(Adapter {
            ledger <- new_bh_lock!(Ledger::new(device), c"rds_rdma::ledger"),
            changed <- new_condvar!(),
            sweeping <- new_mutex!(()),
            flushing <- new_mutex!(()),
            has_errands: AtomicFlag::new(false),
            unregistered: Atomic::new(0),
            waiters: Atomic::new(0),
            janitor: trigger,
            stats: self.stats.clone(),
        });
        let adapter = Arc::pin_init(adapter, GFP_KERNEL)?;
        let tended = adapter.clone();
        janitor.start(move |_| tended.tend())?;
        Ok(self.present.lock().push(
            Present {
                device: device.clone(),
                adapter,
                janitor,
            },
            GFP_KERNEL,
        )?)
    }

    fn remove(&self, device: &Device) {
        let mut present = self.present.lock();
        let index = present.iter().position(|present| present.device == *device);
        let Some(Present {
            adapter, janitor, ..
        }) = index.and_then(|index| present.remove(index).ok())
        else {
            return;
        };
        drop(present);
        let mut ledger = adapter.ledger.lock();
        ledger.device = None;
        for path in [&ledger.users.connecting, &ledger.users.ready]
            .into_iter()
            .flat_map(Fifo::iter)
        {
            fail(path, Cause::DeviceRemoved);
        }
        drop(ledger);
        drop(janitor);
        adapter.revoke_all();
    }
}

pub(crate) struct Watcher(pub(crate) Arc<Adapters>);

impl DeviceEvents for Watcher {
    fn added(&self, device: &Device) {
        if let Err(error) = self.0.add(device) {
            pr_warn!("cannot use {}: {:?}\n", device.name(), error);
        }
    }

    fn removed(&self, device: &Device) {
        self.0.remove(device);
    }
}
