// SPDX-License-Identifier: GPL-2.0

//! A protocol's registration with the RDMA core, through which devices come and go.
//!
//! The core tells a client of a new device without saying which client it means. So this layer is
//! one client of the core, and passes the news on to each [`Client`].

use crate::cm::{Roll, Services};
use crate::device::{Device, Opened};
use kernel::error::to_result;
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel::types::Opaque;
use kernel_ext::drop_queue::DropQueue;
use kernel_ext::fifo::{Fifo, Node};
use kernel_ext::lock::BhLock;
use kernel_ext::new_bh_lock;
use kernel_ext::owner::{Owner, Ref};

/// What a protocol does when devices come and go. The calls may sleep, and never overlap.
pub trait DeviceEvents: Send + Sync + 'static {
    /// A device can be used.
    fn added(&self, _device: &Device) {}

    /// A device is leaving, or the client is. Removal then waits until every clone of `device`
    /// and everything made from it has been dropped, so this must set that in motion.
    fn removed(&self, device: &Device);
}

/// A device that the core has announced and not yet withdrawn.
#[derive(Clone, Copy, PartialEq)]
struct Present(*mut sys::ib_device);

// SAFETY: Any thread may use a device.
unsafe impl Send for Present {}

struct Subscriber {
    devices: Arc<Devices>,
    events: Option<KBox<dyn DeviceEvents>>,
}

struct Registry {
    present: KVec<Present>,
    subscribers: KVec<Subscriber>,
}

kernel::sync::global_lock! {
    // SAFETY: `Registration::new` initialises it before any other use.
    unsafe(uninit) static REGISTRY: Mutex<Registry> = Registry {
        present: KVec::new(),
        subscribers: KVec::new(),
    };
}

/// The devices that one client has open.
#[pin_data]
struct Devices {
    name: &'static CStr,
    drop_queue: Ref<DropQueue>,
    #[pin]
    open: BhLock<Fifo<Owner<Opened>>>,
    #[pin]
    endpoints: Roll,
    #[pin]
    services: Services,
}

impl Subscriber {
    fn attach(&self, device: Present) -> Result {
        // SAFETY: The device is present, and `detach` drops the result before it is withdrawn.
        let opened = unsafe { Opened::new(device.0, self.devices.name, &self.devices.drop_queue) }?;
        let opened = Node::new(opened, GFP_KERNEL)?;
        let device = Device::new(&opened);
        self.devices.open.lock().push(opened);
        if let Some(events) = &self.events {
            events.added(&device);
        }
        self.devices.services.attach(&device)
    }

    fn attach_or_warn(&self, device: Present) {
        if let Err(error) = self.attach(device) {
            pr_warn!(
                "{} cannot use an RDMA device: {:?}\n",
                self.devices.name,
                error
            );
        }
    }

    fn detach(&self, device: Present) {
        let opened = self
            .devices
            .open
            .lock()
            .remove(|opened| opened.raw() == device.0);
        if let Some(opened) = opened {
            self.devices.services.detach(&Device::new(&opened));
            self.devices.endpoints.announce_removal(device.0);
            if let Some(events) = &self.events {
                events.removed(&Device::new(&opened));
            }
        }
    }
}

/// This layer's own registration with the core.
pub(crate) struct Registration(Pin<KBox<Opaque<sys::ib_client>>>);

// SAFETY: Any thread may unregister a client.
unsafe impl Send for Registration {}
// SAFETY: It has no methods.
unsafe impl Sync for Registration {}

impl Registration {
    /// # Safety
    ///
    /// It is called once, before any [`Client`] is made.
    pub(crate) unsafe fn new() -> Result<Self> {
        // SAFETY: By our own requirement this is the first use.
        unsafe { REGISTRY.init() };
        let client = sys::ib_client {
            name: c"rdma_ulp".as_char_ptr(),
            add: Some(Self::add),
            remove: Some(Self::remove),
            // SAFETY: All zeroes is an unregistered client without callbacks.
            ..unsafe { core::mem::zeroed() }
        };
        let client = KBox::pin(Opaque::new(client), GFP_KERNEL)?;
        // SAFETY: The client is pinned, and is unregistered before it is freed.
        to_result(unsafe { sys::ib_register_client(client.get()) })?;
        Ok(Self(client))
    }

    /// # Safety
    ///
    /// The core is announcing `device`, which stays registered until it calls `remove`.
    unsafe extern "C" fn add(device: *mut sys::ib_device) -> c_int {
        let mut registry = REGISTRY.lock();
        if registry.present.push(Present(device), GFP_KERNEL).is_err() {
            return ENOMEM.to_errno();
        }
        for subscriber in &registry.subscribers {
            subscriber.attach_or_warn(Present(device));
        }
        0
    }

    /// # Safety
    ///
    /// The registry is initialised.
    unsafe extern "C" fn remove(device: *mut sys::ib_device, _: *mut c_void) {
        let mut registry = REGISTRY.lock();
        registry.present.retain(|present| present.0 != device);
        for subscriber in &registry.subscribers {
            subscriber.detach(Present(device));
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: `new` registered it.
        unsafe { sys::ib_unregister_client(self.0.get()) };
        let mut registry = REGISTRY.lock();
        registry.present = KVec::new();
        registry.subscribers = KVec::new();
    }
}

/// A protocol's use of RDMA devices. It has one protection domain on each.
///
/// Dropping it removes every device from the protocol's view, and sleeps until all that was made
/// from it is gone. So it is the last field of a module.
pub struct Client {
    handle: ClientHandle,
    _reaper: Owner<DropQueue>,
}

/// Stands for a [`Client`] where that cannot be borrowed, and holds up its drop.
#[derive(Clone)]
pub struct ClientHandle(Arc<Devices>);

impl Client {
    /// Opens every device, now and as they appear. `name` shows in `rdma resource`.
    pub fn new(name: &'static CStr) -> Result<Self> {
        let drop_queue = DropQueue::new(name)?;
        let shared = drop_queue.share();
        let devices = pin_init!(Devices {
            name,
            drop_queue: shared,
            open <- new_bh_lock!(Fifo::new(), c"rdma_ulp::Devices"),
            endpoints <- Roll::new(),
            services <- Services::new(),
        });
        let devices = Arc::pin_init(devices, GFP_KERNEL)?;
        let subscriber = Subscriber {
            devices: devices.clone(),
            events: None,
        };
        let mut registry = REGISTRY.lock();
        registry.subscribers.push(subscriber, GFP_KERNEL)?;
        if let Some(subscriber) = registry.subscribers.last() {
            registry
                .present
                .iter()
                .for_each(|&device| subscriber.attach_or_warn(device));
        }
        Ok(Self {
            handle: ClientHandle(devices),
            _reaper: drop_queue,
        })
    }

    /// The handle from which endpoints are made.
    pub fn handle(&self) -> &ClientHandle {
        &self.handle
    }

    /// Has `events` told of every device, starting with those that are present. It fails with
    /// `EEXIST` the second time.
    pub fn watch(&self, events: impl DeviceEvents) -> Result {
        let events: KBox<dyn DeviceEvents> = KBox::new(events, GFP_KERNEL)?;
        let mut registry = REGISTRY.lock();
        let Registry {
            present,
            subscribers,
        } = &mut *registry;
        let ours = subscribers
            .iter_mut()
            .find(|s| Arc::ptr_eq(&s.devices, &self.handle.0));
        let ours = ours.filter(|ours| ours.events.is_none()).ok_or(EEXIST)?;
        for device in present
            .iter()
            .filter_map(|device| self.handle.device(device.0))
        {
            events.added(&device);
        }
        ours.events = Some(events);
        Ok(())
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        let mut registry = REGISTRY.lock();
        let is_ours = |subscriber: &Subscriber| Arc::ptr_eq(&subscriber.devices, &self.handle.0);
        let index = registry.subscribers.iter().position(is_ours);
        if let Some(ours) = index.and_then(|index| registry.subscribers.remove(index).ok()) {
            registry
                .present
                .iter()
                .for_each(|&device| ours.detach(device));
        }
    }
}

impl ClientHandle {
    pub(crate) fn name(&self) -> &'static CStr {
        self.0.name
    }

    pub(crate) fn endpoints(&self) -> &Roll {
        &self.0.endpoints
    }

    pub(crate) fn services(&self) -> &Services {
        &self.0.services
    }

    pub(crate) fn drop_queue(&self) -> &Ref<DropQueue> {
        &self.0.drop_queue
    }

    pub(crate) fn device(&self, raw: *mut sys::ib_device) -> Option<Device> {
        let open = self.0.open.lock();
        let device = open
            .iter()
            .find(|opened| opened.raw() == raw)
            .map(Device::new);
        device
    }
}
