// SPDX-License-Identifier: GPL-2.0

//! A client's listeners that follow its devices.
//!
//! An id of `ib_cm` or `iw_cm` listens on one device. So to listen on all, a listener has to hear of
//! each device that comes or goes.

use crate::device::Device;
use kernel::prelude::*;
use kernel::rbtree::RBTree;
use kernel::sync::{new_mutex, Mutex};

/// Listens on each device that suits it. Its calls and its drop run under the table's mutex.
pub(crate) trait DeviceListener: Send + 'static {
    fn attach(&mut self, device: &Device) -> Result;

    /// Lets go of `device`, if it has it.
    fn detach(&mut self, device: &Device);
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ListenKey {
    /// By its service id.
    Service(u64),
    /// By the address of its state.
    IwarpPort(usize),
}

struct Entries {
    devices: KVec<Device>,
    listeners: RBTree<ListenKey, KBox<dyn DeviceListener>>,
}

#[pin_data]
pub(crate) struct ListenTable {
    #[pin]
    entries: Mutex<Entries>,
}

impl ListenTable {
    pub(super) fn new() -> impl PinInit<Self> {
        let entries = Entries {
            devices: KVec::new(),
            listeners: RBTree::new(),
        };
        pin_init!(Self {
            entries <- new_mutex!(entries, "rdma_ulp::ListenTable"),
        })
    }

    /// Attaches every listener that can be attached, and returns the first error.
    pub(super) fn add_device(&self, device: &Device) -> Result {
        let mut entries = self.entries.lock();
        entries.devices.push(device.clone(), GFP_KERNEL)?;
        let mut outcome = Ok(());
        for listener in entries.listeners.values_mut() {
            outcome = outcome.and(listener.attach(device));
        }
        outcome
    }

    pub(super) fn remove_device(&self, device: &Device) {
        let mut entries = self.entries.lock();
        entries.devices.retain(|other| other != device);
        for listener in entries.listeners.values_mut() {
            listener.detach(device);
        }
    }

    /// Attaches `listener` to every device, or to none. It fails with `EADDRINUSE` if `key` is taken.
    pub(crate) fn insert(&self, key: ListenKey, listener: impl DeviceListener) -> Result {
        let mut entries = self.entries.lock();
        // Declared after the guard, so that on an error it is dropped under the mutex.
        let mut listener: KBox<dyn DeviceListener> = KBox::new(listener, GFP_KERNEL)?;
        if entries.listeners.get(&key).is_some() {
            return Err(EADDRINUSE);
        }
        for device in &entries.devices {
            listener.attach(device)?;
        }
        entries
            .listeners
            .try_create_and_insert(key, listener, GFP_KERNEL)?;
        Ok(())
    }

    pub(crate) fn remove(&self, key: ListenKey) {
        let mut entries = self.entries.lock();
        drop(entries.listeners.remove(&key));
    }
}
