// SPDX-License-Identifier: GPL-2.0

//! Gives messages to the core, and holds the module for as long as a socket has one.
//!
//! The core finds a socket by its address alone, so one of RDS over TCP, which does not hold this
//! module, can get our messages. Unloading could only wait for that socket, so it must be refused.

use crate::{Incoming, Path, Transport};
use kernel::sync::atomic::{Full, Relaxed};
use kernel_ext::fifo::{Fifo, Node};

/// Empties `messages`, which are of `path`. They are discarded if the module is being unloaded.
#[inline(always)]
pub(crate) fn deliver<T: Transport>(path: &Path<T>, messages: &mut Fifo<Incoming<T>>) {
    let (module, connection) = (path.inner().module(), path.raw());
    // Unloading may begin between the delivery of a message and `hold_module`. A reference across
    // both prevents that, but makes `rmmod` fail now and then under traffic that no socket wants.
    let is_held = path.inner().has_foreign_readers.load(Relaxed);
    // SAFETY: `module` is null or has this code.
    if !unsafe { sys::ulp_rds_begin_delivery(module, is_held) } {
        *messages = Fifo::new();
        return;
    }
    let delivery = path.0.delivery.lock();
    while let Some(message) = messages.pop() {
        let raw = message.into_raw().cast::<sys::rds_incoming>();
        // SAFETY: `raw` starts a leaked node, which keeps `connection` alive. The lock is held.
        let is_queued = unsafe { sys::ulp_rds_deliver(connection, raw) };
        if is_queued {
            if path.0.unread.fetch_add(1, Full) == 0 {
                hold_module(path);
            }
            // SAFETY: `ulp_rds_deliver` has left us a reference to `raw`.
            unsafe { sys::rds_inc_put(raw) };
        } else {
            // SAFETY: `raw` is from `into_raw`, and the core has no reference to it.
            drop(unsafe { Node::<Incoming<T>>::from_raw(raw.cast()) });
        }
    }
    drop(delivery);
    if is_held {
        // SAFETY: `ulp_rds_begin_delivery` has taken this reference.
        unsafe { sys::module_put(module) };
    }
}

#[inline]
fn hold_module<T: Transport>(path: &Path<T>) {
    // SAFETY: The module is null or has this code.
    if !unsafe { sys::ulp_rds_hold_module(path.inner().module()) } {
        path.inner().has_foreign_readers.store(true, Relaxed);
    }
}

/// # Safety
///
/// `raw` is an `Incoming<T>` that was queued on a socket, and whose last reference has gone.
pub(crate) unsafe extern "C" fn free<T: Transport>(raw: *mut sys::rds_incoming) {
    // SAFETY: `raw` starts a node that `deliver` leaked.
    let message = unsafe { Node::<Incoming<T>>::from_raw(raw.cast()) };
    if message.path.0.unread.fetch_sub(1, Full) == 1 {
        // SAFETY: `hold_module` has taken this reference. Unloading still waits for `message`.
        unsafe { sys::module_put(message.path.inner().module()) };
    }
}
