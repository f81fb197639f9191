// SPDX-License-Identifier: GPL-2.0

//! siw's listening TCP socket: the workarounds for `Quirk::EarlyCloseFreesListener` and
//! `Quirk::ListensInCallersNetns`.
//!
//! Until siw's worker has accepted a TCP connection, that socket points to the listener's endpoint.
//! If the connection closes meanwhile, siw frees the listener. A port scan does that, and so can a
//! peer that gives up a connect on a slow link. A guard clears the pointer as soon as siw has been
//! told of the connection.

use crate::device::Device;
use crate::quirks::Quirk;

/// Whether a listener that a worker makes on `device` would be on that device's own interface.
/// The answer lasts, since moving the interface removes a siw device.
pub(crate) fn can_listen_in_init_net(device: &Device) -> bool {
    if !device.has_quirk(Quirk::ListensInCallersNetns) {
        return true;
    }
    // SAFETY: A `Device` is registered, and the core checks the port.
    unsafe { sys::ulp_netdev_is_in_init_net(device.raw(), 1) }
}

/// Drop it after the listener has been destroyed.
pub(crate) struct ListenerGuard {
    port: u16,
}

impl ListenerGuard {
    /// Guards the listener, if its driver needs that.
    ///
    /// # Safety
    ///
    /// `id` is a live id on `device`, which has just started to listen at a wildcard with `port`.
    pub(crate) unsafe fn new(id: *mut sys::iw_cm_id, device: &Device, port: u16) -> Option<Self> {
        device.has_quirk(Quirk::EarlyCloseFreesListener).then(|| {
            // SAFETY: `id` listens at a wildcard (caller's guarantee), and only siw has the quirk.
            unsafe { sys::ulp_siw_guard_listener(id) };
            Self { port }
        })
    }
}

impl Drop for ListenerGuard {
    fn drop(&mut self) {
        // SAFETY: The shim takes any port, and changes only sockets that still have its callback.
        unsafe { sys::ulp_siw_unguard_connections(self.port) };
    }
}
