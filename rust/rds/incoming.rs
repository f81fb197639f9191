// SPDX-License-Identifier: GPL-2.0

//! Received messages, on their way to a socket and waiting there.

use crate::{delivery, CoreCounter, Path, Transport, HEADER_LEN};
use core::mem::MaybeUninit;
use kernel::iov::IovIterDest;
use kernel::prelude::*;
use kernel_ext::bytes::Bytes;
use kernel_ext::fifo::{Fifo, Node};

/// The longest payload that fits in the 256 bytes that a message takes in any case.
pub const SHORT_PAYLOAD: usize = 78;

enum Payload {
    Short(u8, [u8; SHORT_PAYLOAD]),
    /// With the bytes that are allocated for it.
    Long(Bytes, usize),
    /// Likewise, with more pieces than a list of one page has room for.
    Parts(KVec<Bytes>, usize),
}

/// A whole received message. It owes nothing to the device that it came by.
#[repr(C)]
pub struct Incoming<T: Transport> {
    /// Only the header is set until it is delivered.
    raw: MaybeUninit<sys::rds_incoming>,
    payload: Payload,
    pub(crate) path: Path<T>,
}

// SAFETY: The core's part is unused until the core has it, and the rest is `Send`.
unsafe impl<T: Transport> Send for Incoming<T> {}

impl<T: Transport> Incoming<T> {
    /// The memory that one takes besides its payload's own.
    pub const OVERHEAD: usize = size_of::<Self>().next_power_of_two();
}

impl<T: Transport> Drop for Incoming<T> {
    #[inline]
    fn drop(&mut self) {
        let memory = match self.payload {
            Payload::Short(..) => 0,
            Payload::Long(_, memory) | Payload::Parts(_, memory) => memory,
        };
        // SAFETY: `make` has written `i_hdr`, which has no padding, and the core only reads it.
        let header = unsafe { &*(&raw const (*self.raw.as_ptr()).i_hdr).cast() };
        T::consumed(&self.path, header, memory.saturating_add(Self::OVERHEAD));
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

    /// Adds a message, whose header must give its length. On success, [`Transport::consumed`] is
    /// later told of `memory` and [`Incoming::OVERHEAD`].
    #[inline(always)]
    pub fn push(&mut self, header: [u8; HEADER_LEN], payload: Bytes, memory: usize) -> Result {
        let incoming = self.make(header, payload.len(), || Payload::Long(payload, memory))?;
        self.messages.push(incoming);
        Ok(())
    }

    /// The same for a payload in several parts.
    pub fn push_parts(
        &mut self,
        header: [u8; HEADER_LEN],
        parts: KVec<Bytes>,
        memory: usize,
    ) -> Result {
        let len = parts.iter().map(Bytes::len).sum();
        let incoming = self.make(header, len, || Payload::Parts(parts, memory))?;
        self.messages.push(incoming);
        Ok(())
    }

    /// The same for a payload of at most [`SHORT_PAYLOAD`] bytes, which takes no memory of its own.
    #[inline(always)]
    pub fn push_short(&mut self, header: [u8; HEADER_LEN], payload: &[u8]) -> Result {
        let len = payload.len();
        if len > SHORT_PAYLOAD {
            return Err(EMSGSIZE);
        }
        let mut incoming = self.make(header, len, || {
            Payload::Short(len as u8, [0; SHORT_PAYLOAD])
        })?;
        if let Payload::Short(_, bytes) = &mut incoming.payload {
            bytes.split_at_mut(len).0.copy_from_slice(payload);
        }
        self.messages.push(incoming);
        Ok(())
    }

    #[inline(always)]
    fn make(
        &self,
        header: [u8; HEADER_LEN],
        len: usize,
        payload: impl FnOnce() -> Payload,
    ) -> Result<Node<Incoming<T>>> {
        // SAFETY: The sizes are the same, and any bytes are a valid header.
        let header = unsafe { core::mem::transmute::<[u8; HEADER_LEN], sys::rds_header>(header) };
        let claimed = u32::from_be(header.h_len);
        if claimed as usize != len || claimed > sys::ULP_RDS_MAX_MSG_SIZE {
            return Err(EINVAL);
        }
        let make = || Incoming {
            raw: MaybeUninit::uninit(),
            payload: payload(),
            path: self.path.clone(),
        };
        let mut incoming = Node::with(make, GFP_ATOMIC)?;
        // SAFETY: The field is ours to write.
        unsafe { (&raw mut (*incoming.raw.as_mut_ptr()).i_hdr).write(header) };
        Ok(incoming)
    }

    /// Hands them to the core, in order.
    #[inline(always)]
    pub fn deliver(&mut self) {
        if !self.messages.is_empty() {
            delivery::deliver(self.path, &mut self.messages);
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
    let copied = match payload {
        Payload::Short(len, bytes) => {
            let bytes = bytes.get(..to.len().min((*len).into())).unwrap_or_default();
            let copied = to.copy_to_iter(bytes);
            (copied == bytes.len()).then_some(copied).ok_or(EFAULT)
        }
        Payload::Long(bytes, _) => bytes.copy_to_iter(to),
        Payload::Parts(parts, _) => parts.iter().map(|part| part.copy_to_iter(to)).sum(),
    };
    match copied {
        Ok(copied) => {
            CoreCounter::CopiedToUser.add(copied as u64);
            copied as c_int
        }
        Err(error) => error.to_errno(),
    }
}
