// SPDX-License-Identifier: GPL-2.0

//! Wraps `struct rds_incoming`: a received message, on its way to a socket or waiting there.
//!
//! C header: `net/rds/rds.h`

use crate::message::HEADER_LEN;
use crate::transport::{Payload, Transport};
use core::marker::PhantomData;
use core::mem::{ManuallyDrop, MaybeUninit};
use core::ptr::NonNull;
use kernel::iov::IovIterDest;
use kernel::prelude::*;

/// What starts the allocation of a message. Its payload follows: the bytes themselves, or a
/// [`Transport::Payload`].
#[repr(C)]
struct Head {
    raw: MaybeUninit<sys::rds_incoming>,
    /// The next message, while it is in an [`IncomingQueue`].
    next: Option<NonNull<Head>>,
    /// The memory that the message takes in all.
    cost: u32,
    is_inline: bool,
}

/// A whole received message. It owes nothing to the device that it came by.
///
/// # Invariants
///
/// It owns an allocation from `kmalloc`, in which `raw.i_hdr` and the other fields of the head are
/// initialised. The rest of `raw` is the core's, from delivery on. `h_len` bytes follow if it
/// `is_inline`, and otherwise a `T::Payload`.
pub struct Incoming<T: Transport>(NonNull<Head>, PhantomData<T::Payload>);

impl<T: Transport> Incoming<T> {
    /// The least memory that one takes.
    pub const OVERHEAD: usize = size_of::<Head>().next_power_of_two();

    /// The memory that one takes if it has a copy of `len` bytes. `kmalloc` rounds up.
    #[inline]
    pub fn inline_cost(len: usize) -> usize {
        (size_of::<Head>() + len).next_power_of_two()
    }

    /// The memory that one takes together with `payload`.
    #[inline]
    pub fn cost_with(payload: &T::Payload) -> usize {
        Self::inline_cost(size_of::<T::Payload>()).saturating_add(payload.memory())
    }

    /// Allocates a head and `extra` bytes, for a payload of `len`. It fails with `EINVAL` unless
    /// `header` says so too.
    #[inline(always)]
    fn allocate(
        header: [u8; HEADER_LEN],
        len: usize,
        extra: usize,
        cost: usize,
        is_inline: bool,
    ) -> Result<NonNull<Head>> {
        // SAFETY: `header` has the size of an `rds_header`, for which any bytes are valid.
        let header = unsafe { core::mem::transmute::<[u8; HEADER_LEN], sys::rds_header>(header) };
        let claimed = u32::from_be(header.h_len);
        if claimed as usize != len || claimed > sys::ULP_RDS_MAX_MSG_SIZE {
            return Err(EINVAL);
        }
        let cost = cost.try_into()?;
        // SAFETY: `ulp_rds_alloc_incoming` has no requirements.
        let head = unsafe { sys::ulp_rds_alloc_incoming(size_of::<Head>() + extra) }.cast::<Head>();
        let allocation = NonNull::new(head).ok_or(ENOMEM)?;
        // SAFETY: `head` is a new allocation with room for a `Head`, which starts with `raw`.
        unsafe {
            (&raw mut (*head.cast::<sys::rds_incoming>()).i_hdr).write(header);
            (&raw mut (*head).next).write(None);
            (&raw mut (*head).cost).write(cost);
            (&raw mut (*head).is_inline).write(is_inline);
        }
        Ok(allocation)
    }

    /// Makes one that takes `payload`, but only on success.
    #[inline(always)]
    pub(crate) fn new(header: [u8; HEADER_LEN], payload: &mut T::Payload) -> Result<Self> {
        const { assert!(align_of::<T::Payload>() <= align_of::<Head>()) };
        let (extra, cost) = (size_of::<T::Payload>(), Self::cost_with(payload));
        let head = Self::allocate(header, payload.len(), extra, cost, false)?;
        // SAFETY: The allocation has room for a payload behind the head, and that is aligned.
        unsafe { head.add(1).cast().write(core::mem::take(payload)) };
        // INVARIANT: The head and the payload have just been written.
        Ok(Self(head, PhantomData))
    }

    /// Makes one with a copy of `len` bytes. `read` gives those from an offset on, in pieces.
    #[inline(always)]
    pub(crate) fn copy<'a>(
        header: [u8; HEADER_LEN],
        len: usize,
        read: impl Fn(usize) -> &'a [u8],
    ) -> Result<Self> {
        let head = Self::allocate(header, len, len, Self::inline_cost(len), true)?;
        let mut done = 0;
        while done < len {
            let piece = read(done);
            let now = piece.len().min(len - done);
            if now == 0 {
                // SAFETY: `head` is from `kmalloc`, and nothing else has it.
                unsafe { sys::kfree(head.as_ptr().cast()) };
                return Err(EINVAL);
            }
            // SAFETY: The new allocation has `len` bytes behind the head, and `now` fits in both
            // their rest and `piece`.
            unsafe {
                let to = head.as_ptr().add(1).cast::<u8>().add(done);
                piece.as_ptr().copy_to_nonoverlapping(to, now);
            }
            done += now;
        }
        // INVARIANT: The head and all the bytes have just been written.
        Ok(Self(head, PhantomData))
    }

    #[inline]
    pub(crate) fn into_raw(self) -> *mut sys::rds_incoming {
        ManuallyDrop::new(self).0.as_ptr().cast()
    }

    /// # Safety
    ///
    /// `raw` is from [`Incoming::into_raw`]. The result is dropped only if nobody else has `raw`.
    #[inline]
    pub(crate) unsafe fn from_raw(raw: *mut sys::rds_incoming) -> Self {
        // INVARIANT: `raw` was a `Self`.
        // SAFETY: So it is not null.
        Self(unsafe { NonNull::new_unchecked(raw.cast()) }, PhantomData)
    }

    #[inline]
    fn raw_header(&self) -> &sys::rds_header {
        // SAFETY: `i_hdr` is initialised (type invariant), and the core only reads it.
        unsafe { &(*self.0.as_ptr().cast::<sys::rds_incoming>()).i_hdr }
    }

    #[inline]
    pub(crate) fn header(&self) -> &[u8; HEADER_LEN] {
        // SAFETY: An `rds_header` has that size, and no padding.
        unsafe { &*core::ptr::from_ref(self.raw_header()).cast() }
    }

    #[inline]
    pub(crate) fn message_len(&self) -> usize {
        u32::from_be(self.raw_header().h_len) as usize
    }

    #[inline]
    pub(crate) fn cost(&self) -> usize {
        // SAFETY: `cost` is initialised (type invariant), and never changes.
        unsafe { (*self.0.as_ptr()).cost as usize }
    }

    /// The `T::Payload`, unless the bytes are inline.
    #[inline]
    fn payload(&self) -> Option<NonNull<T::Payload>> {
        // SAFETY: `is_inline` is initialised and never changes, and the allocation goes on to the
        // end of the head at least (type invariant).
        unsafe { (!(*self.0.as_ptr()).is_inline).then(|| self.0.add(1).cast()) }
    }

    /// Copies as much of the payload as `to` has room for. Returns how many bytes.
    #[inline]
    pub(crate) fn copy_to_iter(&self, to: &mut IovIterDest<'_>) -> Result<usize> {
        let wanted = to.len().min(u32::from_be(self.raw_header().h_len) as usize);
        let mut left = wanted;
        if let Some(payload) = self.payload() {
            // SAFETY: `payload` is initialised (type invariant), and nothing changes it.
            for piece in unsafe { payload.as_ref() }.pieces() {
                let piece = piece.get(..left).unwrap_or(piece);
                let copied = to.copy_to_iter(piece);
                left -= copied;
                if left == 0 || copied < piece.len() {
                    break;
                }
            }
        } else {
            // SAFETY: At least `wanted` bytes follow the head (type invariant), and never change.
            let bytes = unsafe { core::slice::from_raw_parts(self.0.as_ptr().add(1).cast(), left) };
            left -= to.copy_to_iter(bytes);
        }
        if left != 0 {
            return Err(EFAULT);
        }
        Ok(wanted)
    }
}

impl<T: Transport> Drop for Incoming<T> {
    #[inline]
    fn drop(&mut self) {
        if let Some(payload) = self.payload() {
            // SAFETY: `payload` is initialised (type invariant), and is not used again.
            unsafe { payload.drop_in_place() };
        }
        // SAFETY: It owns this allocation from `kmalloc` (type invariant).
        unsafe { sys::kfree(self.0.as_ptr().cast()) };
    }
}

/// Messages in the order of their arrival. It leaks any that are left in it.
///
/// # Invariants
///
/// It owns a chain of messages from `first`. Unless that is empty, `last` is its end.
pub(crate) struct IncomingQueue<T: Transport> {
    first: Option<NonNull<Head>>,
    last: NonNull<Head>,
    _messages: PhantomData<Incoming<T>>,
}

impl<T: Transport> IncomingQueue<T> {
    #[inline]
    pub(crate) fn new() -> Self {
        Self {
            first: None,
            last: NonNull::dangling(),
            _messages: PhantomData,
        }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    #[inline]
    pub(crate) fn push(&mut self, message: Incoming<T>) {
        let head = ManuallyDrop::new(message).0;
        match self.first {
            // SAFETY: `self.last` ends a chain that `self` owns (type invariant).
            Some(_) => unsafe { (*self.last.as_ptr()).next = Some(head) },
            None => self.first = Some(head),
        }
        // INVARIANT: `head` now ends the chain.
        self.last = head;
    }

    #[inline]
    pub(crate) fn pop(&mut self) -> Option<Incoming<T>> {
        let head = self.first?;
        // SAFETY: `head` is a message that `self` owns (type invariant).
        self.first = unsafe { (*head.as_ptr()).next.take() };
        // INVARIANT: `head` was an `Incoming<T>`, and has left the chain.
        Some(Incoming(head, PhantomData))
    }
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kunit_tests(rds_incoming)]
mod tests {
    use super::*;
    use crate::testing::Unregistered;

    type Message = Incoming<Unregistered>;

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

    fn copy(claimed: usize, len: usize, bytes: &[u8]) -> Result<Message> {
        let two_from = |offset| bytes.get(offset..bytes.len().min(offset + 2));
        Message::copy(header(claimed), len, |at| two_from(at).unwrap_or_default())
    }

    #[test]
    fn a_length_that_the_header_or_the_bytes_belie_is_refused() {
        assert_eq!(copy(4, 3, b"abc").err(), Some(EINVAL));
        assert_eq!(copy(2, 3, b"abc").err(), Some(EINVAL));
        assert_eq!(copy(4, 4, b"abc").err(), Some(EINVAL));
        assert!(copy(3, 3, b"abc").is_ok());
    }

    #[test]
    fn its_cost_is_what_kmalloc_takes() -> Result {
        assert_eq!(copy(72, 72, &[0; 72])?.cost(), Message::OVERHEAD);
        assert_eq!(copy(200, 200, &[0; 200])?.cost(), 512);
        let mut payload = KVec::from_elem(0, 1000, GFP_KERNEL)?;
        let cost = Message::new(header(1000), &mut payload)?.cost();
        assert_eq!(cost, 1000 + Message::OVERHEAD);
        Ok(())
    }
}
