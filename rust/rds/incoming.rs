// SPDX-License-Identifier: GPL-2.0

//! Received messages, on their way to a socket and waiting there.

use crate::{CoreCounter, Path, Transport, HEADER_LEN};
use core::mem::MaybeUninit;
use kernel::iov::IovIterDest;
use kernel::prelude::*;
use kernel_ext::bytes::Bytes;
use kernel_ext::fifo::{Fifo, Node};

/// A whole received message. It owes nothing to the device that it came by.
#[repr(C)]
pub struct Incoming<T: Transport> {
    /// Only the header is set until it is delivered.
    raw: MaybeUninit<sys::rds_incoming>,
    payload: Bytes,
    cost: usize,
    path: Path<T>,
}

// SAFETY: The core's part is unused until the core has it, and the rest is `Send`.
unsafe impl<T: Transport> Send for Incoming<T> {}

impl<T: Transport> Drop for Incoming<T> {
    #[inline]
    fn drop(&mut self) {
        T::consumed(&self.path, self.cost);
    }
}

/// Messages to be delivered together.
pub struct Incomings<'a, T: Transport> {
    path: &'a Path<T>,
    messages: Fifo<Incoming<T>>,
}

impl<'a, T: Transport> Incomings<'a, T> {
    /// None yet.
    #[inline]
    pub fn new(path: &'a Path<T>) -> Self {
        Self {
            path,
            messages: Fifo::new(),
        }
    }

    /// Adds a message, whose header must give its length. Succeed or fail, `cost` is later passed
    /// to [`Transport::consumed`].
    #[inline(always)]
    pub fn push(&mut self, header: [u8; HEADER_LEN], payload: Bytes, cost: usize) -> Result {
        let make = || Incoming {
            raw: MaybeUninit::uninit(),
            payload,
            cost,
            path: self.path.clone(),
        };
        let mut incoming =
            Node::with(make, GFP_ATOMIC).inspect_err(|_| T::consumed(self.path, cost))?;
        // SAFETY: The field is ours to write, of that size, and valid with any bytes.
        let len = unsafe {
            let raw = &raw mut (*incoming.raw.as_mut_ptr()).i_hdr;
            raw.cast::<[u8; HEADER_LEN]>().write(header);
            u32::from_be((*raw).h_len)
        };
        if len as usize != incoming.payload.len() || len > sys::ULP_RDS_MAX_MSG_SIZE {
            return Err(EINVAL);
        }
        self.messages.push(incoming);
        Ok(())
    }

    /// Hands them to the core, in order.
    #[inline]
    pub fn deliver(&mut self) {
        if self.messages.is_empty() {
            return;
        }
        let (connection, _delivery) = (self.path.raw(), self.path.0.delivery.lock());
        while let Some(message) = self.messages.pop() {
            let raw = message.into_raw().cast::<sys::rds_incoming>();
            // SAFETY: The core's part starts a leaked node, which `free` takes back when the last
            // reference goes. The connection is alive for as long, and the lock is held.
            unsafe {
                let (from, to) = (
                    &raw mut (*connection).c_faddr,
                    &raw mut (*connection).c_laddr,
                );
                sys::rds_inc_init(raw, connection, from);
                sys::ulp_rds_stamp_arrival(raw);
                sys::rds_recv_incoming(connection, from, to, raw, sys::GFP_ATOMIC);
                sys::rds_inc_put(raw);
            }
        }
    }
}

/// # Safety
///
/// The caller holds `raw`, a delivered `Incoming<T>`, and owns `to`, a destination.
pub(crate) unsafe extern "C" fn copy_to_user<T: Transport>(
    raw: *mut sys::rds_incoming,
    to: *mut sys::iov_iter,
) -> c_int {
    // SAFETY: It starts an `Incoming` that the caller holds, whose payload is only ever read. The
    // iterator is a destination, and the caller's own.
    let (payload, to) = unsafe {
        (
            &(*raw.cast::<Incoming<T>>()).payload,
            IovIterDest::from_raw(to),
        )
    };
    match payload.copy_to_iter(to) {
        Ok(copied) => {
            CoreCounter::CopiedToUser.add(copied as u64);
            copied as c_int
        }
        Err(error) => error.to_errno(),
    }
}

/// # Safety
///
/// `raw` is a delivered `Incoming<T>` whose last reference has gone.
pub(crate) unsafe extern "C" fn free<T: Transport>(raw: *mut sys::rds_incoming) {
    // SAFETY: It starts a node that `deliver` leaked, and its last reference has gone.
    drop(unsafe { Node::<Incoming<T>>::from_raw(raw.cast()) });
}
