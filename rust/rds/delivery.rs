// SPDX-License-Identifier: GPL-2.0

//! Gives messages to `rds_recv_incoming()`, and takes them back in `inc_free`.
//!
//! The core finds a socket by its address alone. So a socket of RDS over TCP, which does not hold
//! this module, can get our messages. Unloading could only wait for that socket, so it must be
//! refused: each connection holds the module for as long as any of its messages is on a socket.

use crate::counters::CoreCounter;
use crate::incoming::{Incoming, Payload};
use crate::instance::Instance;
use crate::message::HEADER_LEN;
use crate::path::Path;
use crate::transport::Transport;
use core::mem::take;
use kernel::iov::IovIterDest;
use kernel::prelude::*;
use kernel::types::ForeignOwnable;
use kernel_ext::bytes::Bytes;
use kernel_ext::fifo::{Fifo, Node};

/// Messages of one path, to be delivered together.
pub struct IncomingBatch<'a, T: Transport> {
    path: &'a Path<T>,
    messages: Fifo<Incoming<T>>,
}

impl<'a, T: Transport> IncomingBatch<'a, T> {
    /// An empty one.
    #[inline]
    pub fn new(path: &'a Path<T>) -> Self {
        Self {
            path,
            messages: Fifo::new(),
        }
    }

    /// Adds a message, whose header must give its length. Only on success does it take `payload`.
    /// [`Transport::inc_free`] is then later given the sum of `memory` and [`Incoming::OVERHEAD`].
    #[inline(always)]
    pub fn push(&mut self, header: [u8; HEADER_LEN], payload: &mut Bytes, memory: usize) -> Result {
        let len = payload.len();
        let incoming = Incoming::new(self.path, header, len, || {
            Payload::Long(take(payload), memory)
        })?;
        self.messages.push(incoming);
        Ok(())
    }

    /// The same for a payload in several parts.
    pub fn push_parts(
        &mut self,
        header: [u8; HEADER_LEN],
        parts: &mut KVec<Bytes>,
        memory: usize,
    ) -> Result {
        let len = parts.iter().map(Bytes::len).sum();
        let incoming = Incoming::new(self.path, header, len, || {
            Payload::Parts(take(parts), memory)
        })?;
        self.messages.push(incoming);
        Ok(())
    }

    /// The same for a payload of at most [`SHORT_PAYLOAD`](crate::SHORT_PAYLOAD) bytes, which takes
    /// no memory of its own.
    #[inline(always)]
    pub fn push_short(&mut self, header: [u8; HEADER_LEN], payload: &[u8]) -> Result {
        let incoming = Incoming::new_short(self.path, header, payload)?;
        self.messages.push(incoming);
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
            self.messages = Fifo::new();
            return;
        }
        let delivery = path.lock_delivery();
        while let Some(message) = self.messages.pop() {
            let raw = message.into_foreign().cast::<sys::rds_incoming>();
            // SAFETY: `raw` starts a leaked node, whose path keeps `conn` alive. We hold the lock that
            // serialises delivery on `conn`.
            let is_queued = unsafe { sys::ulp_rds_deliver(conn, raw) };
            if is_queued {
                if path.add_unread() {
                    hold_module(instance);
                }
                // SAFETY: `ulp_rds_deliver` has left us a reference to `raw`.
                unsafe { sys::rds_inc_put(raw) };
            } else {
                // SAFETY: `raw` is from `into_foreign`, and the core has no reference to it.
                drop(unsafe { Node::<Incoming<T>>::from_foreign(raw.cast()) });
            }
        }
        drop(delivery);
        if is_held {
            // SAFETY: `ulp_rds_begin_delivery` has taken this reference to `module`.
            unsafe { sys::module_put(module) };
        }
    }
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
    // SAFETY: `raw` starts a node that `deliver` has leaked, and nobody else has it.
    let message = unsafe { Node::<Incoming<T>>::from_foreign(raw.cast()) };
    if message.path().remove_unread() {
        // Unloading can then begin, but still waits for the path in `message`.
        // SAFETY: `hold_module` has taken this reference to the module.
        unsafe { sys::module_put(Instance::of(message.path()).module()) };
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
    // SAFETY: `raw` starts an `Incoming<T>` that the caller holds.
    match unsafe { Incoming::<T>::copy_to_iter(raw, to) } {
        Ok(copied) => {
            CoreCounter::CopiedToUser.add(copied as u64);
            copied as c_int
        }
        Err(error) => error.to_errno(),
    }
}
