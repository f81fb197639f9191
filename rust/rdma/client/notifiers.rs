// SPDX-License-Identifier: GPL-2.0

//! Schedules a job whenever an address, a link, a GID or a port has changed.
//!
//! Wraps `struct notifier_block` and `struct ib_event_handler`. C header: `rust/sys/source_shims.h`

use kernel::error::to_result;
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel::types::Opaque;
use kernel_ext::job::Trigger;

/// # Safety
///
/// `trigger` is a [`Trigger`] that is alive during the call.
unsafe extern "C" fn schedule(trigger: *mut c_void) {
    // SAFETY: The caller guarantees it.
    unsafe { &*trigger.cast::<Trigger>() }.schedule();
}

fn listener(trigger: &Arc<Trigger>) -> sys::ulp_listener {
    sys::ulp_listener {
        call: Some(schedule),
        context: Arc::as_ptr(trigger).cast_mut().cast(),
    }
}

/// For the addresses and the links of the first network namespace. Dropping it sleeps.
///
/// # Invariants
///
/// `raw` is registered with `_trigger`, and only this value unregisters it.
pub(super) struct NetworkNotifier {
    raw: Pin<KBox<Opaque<sys::ulp_network_notifier>>>,
    _trigger: Arc<Trigger>,
}

impl NetworkNotifier {
    /// It sleeps.
    pub(super) fn new(trigger: &Arc<Trigger>) -> Result<Self> {
        let raw = KBox::pin(Opaque::zeroed(), GFP_KERNEL)?;
        // SAFETY: `raw` is zeroed and pinned. If this succeeds, the result keeps it and `trigger`
        // until it has been unregistered.
        to_result(unsafe { sys::ulp_register_network_notifier(raw.get(), listener(trigger)) })?;
        // INVARIANT: It has just been registered.
        Ok(Self {
            raw,
            _trigger: trigger.clone(),
        })
    }
}

impl Drop for NetworkNotifier {
    fn drop(&mut self) {
        // SAFETY: `self.raw` is registered, and only this value unregisters it (type invariant).
        unsafe { sys::ulp_unregister_network_notifier(self.raw.get()) };
    }
}

/// For the ports and the GIDs of one device. Dropping it sleeps.
///
/// # Invariants
///
/// `raw` is registered with `_trigger` on a registered device, and only this value unregisters it.
pub(super) struct PortNotifier {
    raw: Pin<KBox<Opaque<sys::ulp_port_notifier>>>,
    _trigger: Arc<Trigger>,
}

// SAFETY: `ib_unregister_event_handler()` may be called from any thread.
unsafe impl Send for PortNotifier {}

impl PortNotifier {
    /// It sleeps.
    ///
    /// # Safety
    ///
    /// `device` stays registered until the result is dropped.
    pub(super) unsafe fn new(device: *mut sys::ib_device, trigger: &Arc<Trigger>) -> Result<Self> {
        let raw = KBox::pin(Opaque::zeroed(), GFP_KERNEL)?;
        // SAFETY: `device` is registered (caller's guarantee), and `raw` is pinned. The result keeps
        // it and `trigger` until it has been unregistered.
        unsafe { sys::ulp_register_port_notifier(raw.get(), device, listener(trigger)) };
        // INVARIANT: It has just been registered, and the caller keeps `device` so.
        Ok(Self {
            raw,
            _trigger: trigger.clone(),
        })
    }
}

impl Drop for PortNotifier {
    fn drop(&mut self) {
        // SAFETY: `self.raw` is registered, and only this value unregisters it (type invariant).
        unsafe { sys::ib_unregister_event_handler(&raw mut (*self.raw.get()).handler) };
    }
}
