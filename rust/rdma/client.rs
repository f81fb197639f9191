// SPDX-License-Identifier: GPL-2.0

//! A protocol's registration with the RDMA core, through which devices come and go.
//!
//! Wraps `struct ib_client`.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)
//!
//! The core's callbacks do not say which `ib_client` they are for. So the layer registers only one,
//! and passes each callback on to every [`Client`].

pub(crate) mod handle;
pub(crate) mod id_table;
pub(crate) mod listen_table;
mod notifiers;

use crate::device::{Device, Name};
use crate::device_attr::DeviceAttr;
use handle::ClientHandle;
use kernel::error::to_result;
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel::types::Opaque;
use kernel_ext::drop_queue::DropQueue;
use kernel_ext::job::{Context, Job, Trigger};
use kernel_ext::new_job;
use kernel_ext::owner::Owner;
use notifiers::{NetworkNotifier, PortNotifier};

/// What a protocol does when devices come and go. The calls may sleep, and never overlap.
///
/// Pass one to [`Client::watch`].
pub trait DeviceEvents: Send + Sync + 'static {
    /// A device can be used from now on.
    fn added(&self, _device: &Device) {}

    /// An address, a link, a GID or a port has changed, or several have. A connect that has failed
    /// for want of one may succeed now.
    fn network_changed(&self) {}

    /// A device is leaving, or the client is. The removal then waits until every clone of `device`
    /// and everything made from it has been dropped, so this must set that in motion.
    fn removed(&self, device: &Device);
}

/// # Invariants
///
/// The core has announced the device, and has not yet returned from withdrawing it.
#[derive(Clone, Copy)]
struct RegisteredDevice(*mut sys::ib_device);

// SAFETY: An `ib_device` may be used from any thread.
unsafe impl Send for RegisteredDevice {}

impl RegisteredDevice {
    fn name(self) -> Name {
        // SAFETY: The device is registered (type invariant).
        unsafe { Name::of(self.0) }
    }

    fn attr(self) -> DeviceAttr {
        // SAFETY: The device is registered (type invariant).
        unsafe { DeviceAttr::of(self.0) }
    }
}

/// The registry's record of a [`Client`].
struct Subscriber {
    handle: ClientHandle,
    events: Option<KBox<dyn DeviceEvents>>,
}

impl Subscriber {
    fn attach(&self, device: RegisteredDevice) {
        if device.attr().obstacle().is_some() {
            return;
        }
        if let Err(error) = self.try_attach(device) {
            let name = self.handle.name();
            pr_warn!("{} cannot use an RDMA device: {:?}\n", name, error);
        }
    }

    fn try_attach(&self, device: RegisteredDevice) -> Result {
        // SAFETY: `device` is registered (its invariant), and `detach` drops the PD before the core
        // has withdrawn the device.
        let device = unsafe { self.handle.add_pd(device.0) }?;
        if let Some(events) = &self.events {
            events.added(&device);
        }
        self.handle.listeners().add_device(&device)
    }

    /// Tells all who may hold the device, and then sleeps until they have let go.
    fn detach(&self, device: RegisteredDevice) {
        // There is none if `attach` has failed, or has passed the device over.
        let Some(pd) = self.handle.remove_pd(device.0) else {
            return;
        };
        let leaving = Device::new(&pd);
        self.handle.listeners().remove_device(&leaving);
        self.handle.ids().announce_removal(device.0);
        if let Some(events) = &self.events {
            events.removed(&leaving);
        }
        drop(leaving);
        drop(pd);
    }
}

struct Registry {
    devices: KVec<RegisteredDevice>,
    port_notifiers: KVec<(RegisteredDevice, PortNotifier)>,
    /// Has [`announce_change`] run.
    changed: Option<Arc<Trigger>>,
    subscribers: KVec<Subscriber>,
}

impl Registry {
    fn add(&mut self, device: RegisteredDevice) -> Result {
        let changed = self.changed.as_ref().ok_or(EINVAL)?;
        // SAFETY: `device` is registered (its invariant), and `remove` drops the notifier before the
        // core has withdrawn it.
        let notifier = unsafe { PortNotifier::new(device.0, changed) }?;
        // Its GIDs may have come before the notifier.
        changed.schedule();
        self.devices.reserve(1, GFP_KERNEL)?;
        self.port_notifiers.push((device, notifier), GFP_KERNEL)?;
        Ok(self.devices.push_within_capacity(device)?)
    }

    fn remove(&mut self, device: *mut sys::ib_device) {
        self.devices.retain(|other| other.0 != device);
        self.port_notifiers.retain(|(other, _)| other.0 != device);
    }

    /// Frees what it holds, since a static is never dropped.
    fn clear() {
        let mut registry = REGISTRY.lock();
        registry.devices = KVec::new();
        registry.port_notifiers = KVec::new();
        registry.changed = None;
        registry.subscribers = KVec::new();
    }
}

kernel::sync::global_lock! {
    // SAFETY: `Registration::new` initialises `REGISTRY` before any other use.
    unsafe(uninit) static REGISTRY: Mutex<Registry> = Registry {
        devices: KVec::new(),
        port_notifiers: KVec::new(),
        changed: None,
        subscribers: KVec::new(),
    };
}

fn announce_change() {
    for subscriber in &REGISTRY.lock().subscribers {
        subscriber.handle.ids().announce_change();
        if let Some(events) = &subscriber.events {
            events.network_changed();
        }
    }
}

/// Calls `each` for every device, even one that cannot be served, until it fails. It sleeps.
pub(crate) fn for_each_device<E>(
    mut each: impl FnMut(&str, &DeviceAttr) -> Result<(), E>,
) -> Result<(), E> {
    let registry = REGISTRY.lock();
    let mut devices = registry.devices.iter();
    devices.try_for_each(|device| each(device.name().as_str(), &device.attr()))
}

/// The layer's own registration with the core.
///
/// # Invariants
///
/// `client` is registered, and only this value unregisters it.
pub(crate) struct Registration {
    client: Pin<KBox<Opaque<sys::ib_client>>>,
    _network: NetworkNotifier,
    _announcer: Job,
}

// SAFETY: `ib_unregister_client()` may be called from any thread.
unsafe impl Send for Registration {}
// SAFETY: `&Registration` has no methods.
unsafe impl Sync for Registration {}

impl Registration {
    /// # Safety
    ///
    /// It is called once, before any [`Client`] is made.
    pub(crate) unsafe fn new() -> Result<Self> {
        // SAFETY: This is the first use of `REGISTRY` (caller's guarantee).
        unsafe { REGISTRY.init() };
        let mut announcer = new_job!(Context::Background, c"rdma_ulp::announcer")?;
        announcer.start(|_| announce_change())?;
        let network = NetworkNotifier::new(announcer.trigger())?;
        let client = sys::ib_client {
            name: c"rdma_ulp".as_char_ptr(),
            add: Some(Self::add),
            remove: Some(Self::remove),
            // SAFETY: An `ib_client` of zeroes is unregistered and has no callbacks.
            ..unsafe { core::mem::zeroed() }
        };
        let client = KBox::pin(Opaque::new(client), GFP_KERNEL)?;
        REGISTRY.lock().changed = Some(announcer.trigger().clone());
        // SAFETY: `client` is pinned, and `drop` unregisters it before it is freed.
        to_result(unsafe { sys::ib_register_client(client.get()) })
            .inspect_err(|_| Registry::clear())?;
        // INVARIANT: It has just been registered.
        Ok(Self {
            client,
            _network: network,
            _announcer: announcer,
        })
    }

    /// # Safety
    ///
    /// The core is announcing `device`, which stays registered until `remove` has returned.
    unsafe extern "C" fn add(device: *mut sys::ib_device) -> c_int {
        // INVARIANT: `remove` takes it out of the registry.
        let device = RegisteredDevice(device);
        let mut registry = REGISTRY.lock();
        if let Err(error) = registry.add(device) {
            return error.to_errno();
        }
        if let Some(obstacle) = device.attr().obstacle() {
            pr_warn!("not using {}: {}\n", device.name().as_str(), obstacle);
        }
        for subscriber in &registry.subscribers {
            subscriber.attach(device);
        }
        0
    }

    /// # Safety
    ///
    /// The core is withdrawing `device`, which it has announced.
    unsafe extern "C" fn remove(device: *mut sys::ib_device, _: *mut c_void) {
        let mut registry = REGISTRY.lock();
        registry.remove(device);
        for subscriber in &registry.subscribers {
            // INVARIANT: The device stays until this callback returns.
            subscriber.detach(RegisteredDevice(device));
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: `self.client` is registered, and only this value unregisters it (type invariant).
        unsafe { sys::ib_unregister_client(self.client.get()) };
        Registry::clear();
    }
}

/// A protocol's use of RDMA devices. It has one PD on each.
///
/// Dropping it removes every device from the protocol's view, and sleeps until all that was made
/// from it is gone. So it is the last field of a module.
#[doc(alias = "ib_client")]
pub struct Client {
    handle: ClientHandle,
    /// Its drop waits for every handle, and for every teardown that was left to a worker.
    _drop_queue: Owner<DropQueue>,
}

impl Client {
    /// Allocates a PD on every device, now and as they appear. `name` shows in `rdma resource`.
    /// It sleeps.
    #[doc(alias = "ib_register_client", alias = "ib_alloc_pd")]
    pub fn new(name: &'static CStr) -> Result<Self> {
        let drop_queue = DropQueue::new(name)?;
        let handle = ClientHandle::new(name, drop_queue.share())?;
        let subscriber = Subscriber {
            handle: handle.clone(),
            events: None,
        };
        let mut registry = REGISTRY.lock();
        // Nothing may fail after the devices are attached.
        registry.subscribers.reserve(1, GFP_KERNEL)?;
        for &device in &registry.devices {
            subscriber.attach(device);
        }
        registry.subscribers.push_within_capacity(subscriber)?;
        Ok(Self {
            handle,
            _drop_queue: drop_queue,
        })
    }

    /// The handle from which endpoints and listeners are made.
    pub fn handle(&self) -> &ClientHandle {
        &self.handle
    }

    /// Has `events` told of every device, starting with those that are present. It fails with
    /// `EEXIST` the second time. It sleeps.
    pub fn watch(&self, events: impl DeviceEvents) -> Result {
        let events: KBox<dyn DeviceEvents> = KBox::new(events, GFP_KERNEL)?;
        let mut registry = REGISTRY.lock();
        let Registry {
            devices,
            subscribers,
            ..
        } = &mut *registry;
        let unwatched =
            |ours: &&mut Subscriber| ours.handle.is(&self.handle) && ours.events.is_none();
        let ours = subscribers.iter_mut().find(unwatched).ok_or(EEXIST)?;
        for device in devices.iter().filter_map(|raw| self.handle.device(raw.0)) {
            events.added(&device);
        }
        ours.events = Some(events);
        Ok(())
    }

    /// The oldest device, for the tests that need one.
    #[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
    pub(crate) fn any_device(&self) -> Result<Device> {
        let registry = REGISTRY.lock();
        let oldest = registry.devices.first().ok_or(ENODEV)?;
        self.handle.device(oldest.0).ok_or(ENODEV)
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        let mut registry = REGISTRY.lock();
        let is_ours = |subscriber: &Subscriber| subscriber.handle.is(&self.handle);
        let index = registry.subscribers.iter().position(is_ours);
        let Some(ours) = index.and_then(|index| registry.subscribers.remove(index).ok()) else {
            kernel::warn_on!(true);
            return;
        };
        for &device in &registry.devices {
            ours.detach(device);
        }
    }
}
