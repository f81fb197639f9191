// SPDX-License-Identifier: GPL-2.0

//! Wraps `struct rds_incoming`: a received message, on its way to a socket or waiting there.
//!
//! C header: `net/rds/rds.h`

use crate::message::HEADER_LEN;
use crate::path::Path;
use crate::transport::Transport;
use core::mem::MaybeUninit;
use kernel::iov::IovIterDest;
use kernel::prelude::*;
use kernel_ext::bytes::Bytes;
use kernel_ext::fifo::Node;

/// The longest payload that fits in the 256 bytes that a message takes in any case.
pub const SHORT_PAYLOAD: usize = 78;

pub(crate) enum Payload {
    /// With its length.
    Short(u8, [u8; SHORT_PAYLOAD]),
    /// With the bytes that are allocated for it.
    Long(Bytes, usize),
    /// Likewise, with more pieces than a list of one page has room for.
    Parts(KVec<Bytes>, usize),
}

impl Payload {
    /// Copies as much as `to` has room for. Returns how many bytes.
    #[inline]
    fn copy_to_iter(&self, to: &mut IovIterDest<'_>) -> Result<usize> {
        match self {
            Self::Short(len, bytes) => {
                let bytes = bytes.get(..to.len().min((*len).into())).unwrap_or_default();
                if to.copy_to_iter(bytes) != bytes.len() {
                    return Err(EFAULT);
                }
                Ok(bytes.len())
            }
            Self::Long(bytes, _) => bytes.copy_to_iter(to),
            Self::Parts(parts, _) => parts.iter().map(|part| part.copy_to_iter(to)).sum(),
        }
    }
}

/// A whole received message. It owes nothing to the device that it came by.
///
/// # Invariants
///
/// `raw.i_hdr` is initialised, and its `h_len` is the length of `payload`. The rest of `raw` is the
/// core's, from delivery on.
#[repr(C)]
pub struct Incoming<T: Transport> {
    raw: MaybeUninit<sys::rds_incoming>,
    payload: Payload,
    path: Path<T>,
}

// SAFETY: The pointers in `raw` are used only by the core, from any thread. The rest is `Send`.
unsafe impl<T: Transport> Send for Incoming<T> {}

impl<T: Transport> Incoming<T> {
    /// The memory that one takes besides its payload's own.
    pub const OVERHEAD: usize = size_of::<Self>().next_power_of_two();

    /// Makes one whose `payload` has `len` bytes. It fails with `EINVAL` unless `header` says so too.
    #[inline(always)]
    pub(crate) fn new(
        path: &Path<T>,
        header: [u8; HEADER_LEN],
        len: usize,
        payload: impl FnOnce() -> Payload,
    ) -> Result<Node<Self>> {
        // SAFETY: `header` has the size of an `rds_header`, for which any bytes are valid.
        let header = unsafe { core::mem::transmute::<[u8; HEADER_LEN], sys::rds_header>(header) };
        let claimed = u32::from_be(header.h_len);
        if claimed as usize != len || claimed > sys::ULP_RDS_MAX_MSG_SIZE {
            return Err(EINVAL);
        }
        let make = || Self {
            raw: MaybeUninit::uninit(),
            payload: payload(),
            path: path.clone(),
        };
        let mut incoming = Node::with(make, GFP_ATOMIC)?;
        // INVARIANT: This writes the header, whose length was checked above.
        // SAFETY: `i_hdr` is within `incoming.raw`, which we own.
        unsafe { (&raw mut (*incoming.raw.as_mut_ptr()).i_hdr).write(header) };
        Ok(incoming)
    }

    /// Makes one with a copy of `payload`, in place. It fails with `EMSGSIZE` past [`SHORT_PAYLOAD`].
    #[inline(always)]
    pub(crate) fn new_short(
        path: &Path<T>,
        header: [u8; HEADER_LEN],
        payload: &[u8],
    ) -> Result<Node<Self>> {
        let len = payload.len();
        if len > SHORT_PAYLOAD {
            return Err(EMSGSIZE);
        }
        let zeroed = || Payload::Short(len as u8, [0; SHORT_PAYLOAD]);
        let mut incoming = Self::new(path, header, len, zeroed)?;
        if let Payload::Short(_, bytes) = &mut incoming.payload {
            bytes.split_at_mut(len).0.copy_from_slice(payload);
        }
        Ok(incoming)
    }

    #[inline]
    pub(crate) fn path(&self) -> &Path<T> {
        &self.path
    }

    /// Copies as much of the payload as `to` has room for. Returns how many bytes.
    ///
    /// # Safety
    ///
    /// `raw` starts a `Self`, to which the caller holds a reference.
    #[inline]
    pub(crate) unsafe fn copy_to_iter(
        raw: *mut sys::rds_incoming,
        to: &mut IovIterDest<'_>,
    ) -> Result<usize> {
        // SAFETY: `raw` starts a live `Self`. Nothing writes its payload after delivery.
        unsafe { &(*raw.cast::<Self>()).payload }.copy_to_iter(to)
    }
}

impl<T: Transport> Drop for Incoming<T> {
    #[inline]
    fn drop(&mut self) {
        let memory = match self.payload {
            Payload::Short(..) => 0,
            Payload::Long(_, memory) | Payload::Parts(_, memory) => memory,
        };
        // SAFETY: `i_hdr` is initialised (type invariant) and has no padding, and `&mut self` shows
        // that the core has let go of it.
        let header = unsafe { &*(&raw const (*self.raw.as_ptr()).i_hdr).cast() };
        T::inc_free(&self.path, header, memory.saturating_add(Self::OVERHEAD));
    }
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kunit_tests(rds_incoming)]
mod tests {
    use super::*;
    use crate::testing::{FakeConn, Unregistered};
    use kernel::sync::atomic::Relaxed;

    fn header(len: usize) -> [u8; HEADER_LEN] {
        let mut header = [0; HEADER_LEN];
        let h_len = header
            .split_at_mut(core::mem::offset_of!(sys::rds_header, h_len))
            .1;
        h_len
            .split_at_mut(4)
            .0
            .copy_from_slice(&(len as u32).to_be_bytes());
        header
    }

    #[test]
    fn a_header_that_lies_about_the_length_is_refused_and_not_charged() -> Result {
        let conn = FakeConn::new()?;
        // SAFETY: `conn` is dropped last, and nothing is delivered.
        let (_data, path) = unsafe { conn.path() }?;
        let refusal = |claimed, payload| Incoming::new_short(&path, header(claimed), payload).err();
        assert_eq!(refusal(4, b"abc".as_slice()), Some(EINVAL));
        assert_eq!(refusal(2, b"abc"), Some(EINVAL));
        assert_eq!(
            refusal(SHORT_PAYLOAD + 1, &[0; SHORT_PAYLOAD + 1]),
            Some(EMSGSIZE)
        );
        assert_eq!(path.load(Relaxed), 0);
        Ok(())
    }

    #[test]
    fn the_transport_is_told_what_a_freed_message_cost() -> Result {
        let conn = FakeConn::new()?;
        // SAFETY: `conn` is dropped last, and nothing is delivered.
        let (_data, path) = unsafe { conn.path() }?;
        let incoming = Incoming::new(&path, header(0), 0, || {
            Payload::Long(Bytes::default(), 1000)
        })?;
        assert_eq!(path.load(Relaxed), 0);
        drop(incoming);
        assert_eq!(
            path.load(Relaxed),
            1000 + Incoming::<Unregistered>::OVERHEAD
        );
        Ok(())
    }
}
