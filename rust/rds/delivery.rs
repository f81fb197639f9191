// SPDX-License-Identifier: GPL-2.0

//! Gives messages to `rds_recv_incoming()`, and takes them back in `inc_free`.
//!
//! The core finds a socket by its address alone. So a socket of RDS over TCP, which does not hold
//! this module, can get our messages. Unloading could only wait for that socket, so it must be
//! refused: each connection holds the module for as long as any of its messages is on a socket.

use crate::counters::CoreCounter;
use crate::incoming::{Incoming, IncomingQueue};
use crate::instance::Instance;
use crate::message::HEADER_LEN;
use crate::path::Path;
use crate::transport::Transport;
use core::mem::ManuallyDrop;
use kernel::iov::IovIterDest;
use kernel::prelude::*;

/// Messages of one path, to be delivered together.
pub struct IncomingBatch<'a, T: Transport> {
    path: &'a Path<T>,
    messages: IncomingQueue<T>,
}

impl<'a, T: Transport> IncomingBatch<'a, T> {
    /// An empty one.
    #[inline]
    pub fn new(path: &'a Path<T>) -> Self {
        Self {
            path,
            messages: IncomingQueue::new(),
        }
    }

    /// Adds a message, whose header must give its length. Only on success does it take `payload`.
    /// [`Transport::inc_free`] is then later given [`Incoming::cost_with`].
    #[inline(always)]
    pub fn push(&mut self, header: [u8; HEADER_LEN], payload: &mut T::Payload) -> Result {
        self.messages.push(Incoming::new(header, payload)?);
        Ok(())
    }

    /// The same for a copy of `len` bytes, at [`Incoming::inline_cost`]. `read` gives the bytes from
    /// an offset on, as far as they are contiguous.
    #[inline(always)]
    pub fn push_copy<'b>(
        &mut self,
        header: [u8; HEADER_LEN],
        len: usize,
        read: impl Fn(usize) -> &'b [u8],
    ) -> Result {
        self.messages.push(Incoming::copy(header, len, read)?);
        Ok(())
    }

    /// Hands them to the core, in order. They are discarded if the module is being unloaded.
    #[inline(always)]
    #[doc(alias = "rds_recv_incoming")]
    pub fn deliver(&mut self) {
        if self.messages.is_empty() {
            return;
        }
        let path = self.path;
        let instance = Instance::of(path);
        let module = instance.module();
        let conn = path.conn();
        // Unloading may begin between the delivery of a message and `hold_module`. A reference across
        // both prevents that, but makes `rmmod` fail now and then under traffic that no socket wants.
        // So it is taken only once a socket that does not hold the module has been seen.
        let is_held = instance.has_foreign_readers();
        // SAFETY: `module` is null, or is the module that this code is in.
        if !unsafe { sys::ulp_rds_begin_delivery(module, is_held) } {
            return self.discard();
        }
        // SAFETY: `ulp_rds_clock` has no requirements.
        let now = unsafe { sys::ulp_rds_clock() };
        let delivery = path.lock_delivery();
        while let Some(message) = self.messages.pop() {
            path.count_received(message.message_len());
            let raw = message.into_raw();
            // SAFETY: `raw` is a leaked message, and `path` keeps `conn` alive. We hold the lock that
            // serialises delivery on `conn`.
            let is_queued = unsafe { sys::ulp_rds_deliver(conn, raw, now) };
            if is_queued {
                if path.add_unread() {
                    // The unread messages of a path share one reference to it.
                    core::mem::forget(path.clone());
                    hold_module(instance);
                }
                // SAFETY: `ulp_rds_deliver` has left us a reference to `raw`.
                unsafe { sys::rds_inc_put(raw) };
            } else {
                // SAFETY: `raw` is from `into_raw`, and the core has no reference to it.
                free(path, unsafe { Incoming::from_raw(raw) });
            }
        }
        drop(delivery);
        if is_held {
            // SAFETY: `ulp_rds_begin_delivery` has taken this reference to `module`.
            unsafe { sys::module_put(module) };
        }
    }

    #[cold]
    fn discard(&mut self) {
        while let Some(message) = self.messages.pop() {
            free(self.path, message);
        }
    }
}

impl<T: Transport> Drop for IncomingBatch<'_, T> {
    #[inline]
    fn drop(&mut self) {
        if !self.messages.is_empty() {
            self.discard();
        }
    }
}

#[inline]
fn free<T: Transport>(path: &Path<T>, message: Incoming<T>) {
    T::inc_free(path, message.header(), message.cost());
}

#[inline]
fn hold_module<T: Transport>(instance: &Instance<T>) {
    // SAFETY: `instance.module()` is null, or is the module that this code is in.
    let was_held = unsafe { sys::ulp_rds_hold_module(instance.module()) };
    if !was_held {
        instance.note_foreign_reader();
    }
}

/// # Safety
///
/// `raw` starts an `Incoming<T>` that `deliver` has queued, and its last reference has gone.
pub(crate) unsafe extern "C" fn inc_free<T: Transport>(raw: *mut sys::rds_incoming) {
    // SAFETY: `ulp_rds_deliver` has set `i_conn`. This message is unread, so the reference that such
    // messages share keeps that connection alive until `remove_unread`.
    let path = unsafe { Path::<T>::from_conn((*raw).i_conn) };
    // SAFETY: `raw` is from `into_raw` in `deliver`, and nobody else has it.
    free(&path, unsafe { Incoming::from_raw(raw) });
    if path.remove_unread() {
        // The shared reference is now ours. Unloading can begin, but waits until that is dropped.
        let path = ManuallyDrop::into_inner(path);
        // SAFETY: `hold_module` has taken this reference to the module.
        unsafe { sys::module_put(Instance::of(&path).module()) };
    }
}

/// # Safety
///
/// `raw` starts an `Incoming<T>` that the caller holds. `to` is a destination that the caller owns.
pub(crate) unsafe extern "C" fn inc_copy_to_user<T: Transport>(
    raw: *mut sys::rds_incoming,
    to: *mut sys::iov_iter,
) -> c_int {
    // SAFETY: `to` is a valid destination that nobody else uses during the call.
    let to = unsafe { IovIterDest::from_raw(to) };
    // SAFETY: `raw` is from `into_raw`, and `message` is not dropped.
    let message = ManuallyDrop::new(unsafe { Incoming::<T>::from_raw(raw) });
    match message.copy_to_iter(to) {
        Ok(copied) => {
            CoreCounter::CopiedToUser.add(copied as u64);
            copied as c_int
        }
        Err(error) => error.to_errno(),
    }
}
