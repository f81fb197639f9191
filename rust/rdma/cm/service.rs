// SPDX-License-Identifier: GPL-2.0

//! Listening for a service id. `ib_cm` and `iw_cm` have one listener for each device, so services
//! and iWARP ports follow the devices.

use super::direct::DirectId;
use super::iwarp_port::Port;
use super::listener::Queue;
use crate::{ClientHandle, Device};
use kernel::prelude::*;
use kernel::rbtree::RBTree;
use kernel::sync::{new_mutex, Arc, Mutex};

/// The ids whose first byte is this are handed out by the connection manager.
const ASSIGNED: u64 = 0x02;

struct Served {
    /// Before the queue, which is their context.
    ids: KVec<DirectId>,
    queue: Arc<Queue>,
}

impl Served {
    fn listen(&mut self, device: &Device, service: u64) -> Result {
        let context = Arc::as_ptr(&self.queue).cast();
        // SAFETY: The handler takes a queue, which is dropped after the ids.
        let id = unsafe {
            DirectId::listen(device.clone(), service, Some(Queue::handle_direct), context)
        }?;
        Ok(self.ids.push(id, GFP_KERNEL)?)
    }
}

struct Table {
    devices: KVec<Device>,
    services: RBTree<u64, Served>,
    iwarp_devices: KVec<Device>,
    iwarp_ports: KVec<Arc<Port>>,
}

/// The services of a client.
#[pin_data]
pub(crate) struct Services {
    #[pin]
    table: Mutex<Table>,
}

impl Services {
    pub(crate) fn new() -> impl PinInit<Self> {
        let table = Table {
            devices: KVec::new(),
            services: RBTree::new(),
            iwarp_devices: KVec::new(),
            iwarp_ports: KVec::new(),
        };
        pin_init!(Self {
            table <- new_mutex!(table, "rdma_ulp::Services"),
        })
    }

    /// Has a new device serve as many as it can.
    pub(crate) fn attach(&self, device: &Device) -> Result {
        let mut table = self.table.lock();
        let mut outcome = Ok(());
        if device.attr().iwarp {
            table.iwarp_devices.push(device.clone(), GFP_KERNEL)?;
            for port in &table.iwarp_ports {
                outcome = outcome.and(port.attach(device));
            }
            return outcome;
        }
        table.devices.push(device.clone(), GFP_KERNEL)?;
        for (&service, served) in &mut table.services {
            outcome = outcome.and(served.listen(device, service));
        }
        outcome
    }

    pub(crate) fn detach(&self, device: &Device) {
        let mut table = self.table.lock();
        table.devices.retain(|other| other != device);
        for served in table.services.values_mut() {
            served.ids.retain(|id| id.device != *device);
        }
        table.iwarp_devices.retain(|other| other != device);
        for port in &table.iwarp_ports {
            port.detach(device);
        }
    }

    pub(super) fn add_port(&self, port: &Arc<Port>) -> Result {
        let mut table = self.table.lock();
        table.iwarp_ports.push(port.clone(), GFP_KERNEL)?;
        let mut devices = table.iwarp_devices.iter();
        devices.try_for_each(|device| port.attach(device))
    }

    pub(super) fn remove_port(&self, port: &Arc<Port>) {
        let mut table = self.table.lock();
        table.iwarp_ports.retain(|other| !Arc::ptr_eq(other, port));
        port.clear();
    }
}

/// A service id that a [`Listener`](super::Listener) takes requests for. Dropping it sleeps.
pub struct Service {
    client: ClientHandle,
    id: u64,
}

impl Service {
    pub(super) fn new(client: &ClientHandle, id: u64, queue: Arc<Queue>) -> Result<Self> {
        let mut table = client.services().table.lock();
        if id >> 56 == ASSIGNED {
            return Err(EINVAL);
        }
        if table.services.get(&id).is_some() {
            return Err(EADDRINUSE);
        }
        let mut served = Served {
            ids: KVec::new(),
            queue,
        };
        for device in &table.devices {
            let listening = served.listen(device, id);
            listening.map_err(|error| if error == EBUSY { EADDRINUSE } else { error })?;
        }
        table
            .services
            .try_create_and_insert(id, served, GFP_KERNEL)?;
        Ok(Self {
            client: client.clone(),
            id,
        })
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let mut table = self.client.services().table.lock();
        drop(table.services.remove(&self.id));
    }
}
