// SPDX-License-Identifier: GPL-2.0

//! The devices that are present, as the `add` and `remove` of a `struct ib_client` report them.

use super::connection_set::Member;
use super::device::RdsDevice;
use crate::counters::Stats;
use kernel::prelude::*;
use kernel::sync::{new_mutex, Arc, Mutex};
use kernel_ext::job::{Job, Trigger};
use rdma_ulp::{Client, Device, DeviceEvents};

struct Entry<C: Member> {
    device: Device,
    rds_device: RdsDevice<C>,
    flush_work: Job,
}

/// All of its methods sleep.
#[pin_data]
pub(crate) struct DeviceList<C: Member> {
    #[pin]
    entries: Mutex<KVec<Entry<C>>>,
    stats: Arc<Stats>,
}

impl<C: Member> DeviceList<C> {
    /// Makes a list that follows the devices of `client`. It schedules `changed` when an address or a
    /// link has changed.
    pub(crate) fn new(
        client: &Client,
        stats: Arc<Stats>,
        changed: Arc<Trigger>,
    ) -> Result<Arc<Self>> {
        let list = pin_init!(Self { entries <- new_mutex!(KVec::new()), stats });
        let list = Arc::pin_init(list, GFP_KERNEL)?;
        client.watch(Watcher {
            list: list.clone(),
            changed,
        })?;
        Ok(list)
    }

    /// It fails with `ENODEV` if `device` is being removed.
    pub(crate) fn get(&self, device: &Device) -> Result<RdsDevice<C>> {
        let entries = self.entries.lock();
        let entry = entries.iter().find(|entry| entry.device == *device);
        entry.map(|entry| entry.rds_device.clone()).ok_or(ENODEV)
    }

    pub(crate) fn find_map<R>(&self, find: impl Fn(&RdsDevice<C>) -> Option<R>) -> Option<R> {
        let entries = self.entries.lock();
        entries.iter().find_map(|entry| find(&entry.rds_device))
    }

    /// Calls `action`, which may sleep for long, on each device that stays present meanwhile.
    pub(crate) fn for_each(&self, action: impl Fn(&RdsDevice<C>)) {
        // From the end, so that a removal makes it repeat a device and not skip one.
        let count = self.entries.lock().len();
        for index in (0..count).rev() {
            let entries = self.entries.lock();
            let device = entries.get(index).map(|entry| entry.rds_device.clone());
            drop(entries);
            if let Some(device) = device {
                action(&device);
            }
        }
    }

    fn add(&self, device: &Device) -> Result {
        let (rds_device, flush_work) = RdsDevice::new(device, self.stats.clone())?;
        let entry = Entry {
            device: device.clone(),
            rds_device,
            flush_work,
        };
        Ok(self.entries.lock().push(entry, GFP_KERNEL)?)
    }

    fn remove(&self, device: &Device) {
        let mut entries = self.entries.lock();
        let index = entries.iter().position(|entry| entry.device == *device);
        let removed = index.and_then(|index| entries.remove(index).ok());
        drop(entries);
        // There is none if `add` has failed.
        if let Some(entry) = removed {
            entry.rds_device.remove(entry.flush_work);
        }
    }
}

struct Watcher<C: Member> {
    list: Arc<DeviceList<C>>,
    changed: Arc<Trigger>,
}

impl<C: Member> DeviceEvents for Watcher<C> {
    fn added(&self, device: &Device) {
        if let Err(error) = self.list.add(device) {
            pr_warn!("cannot use {}: {:?}\n", device.name(), error);
        }
    }

    fn network_changed(&self) {
        self.changed.schedule();
    }

    fn removed(&self, device: &Device) {
        self.list.remove(device);
    }
}
