// SPDX-License-Identifier: GPL-2.0

//! Writes messages and their attributes.
//!
//! Wraps `genlmsg_put()` and `nla_reserve()`. C headers: `include/net/genetlink.h` and
//! `include/net/netlink.h`.

use core::marker::PhantomData;
use core::mem::ManuallyDrop;
use core::net::IpAddr;
use core::ptr::{self, NonNull};
use kernel::prelude::*;

/// The attributes of a message that is being written. There is room for at least 3,500 bytes, and
/// what does not fit fails with `EMSGSIZE`. No method sleeps.
///
/// # Invariants
///
/// `skb` is a linear buffer that only this value uses during `'a`. No two messages have the same
/// `'a`, so they cannot be swapped.
pub struct Message<'a> {
    skb: *mut sys::sk_buff,
    is_empty: bool,
    _borrow: PhantomData<fn(&'a ()) -> &'a ()>,
}

/// What the headers of a message say.
pub(super) struct Header<'a> {
    pub(super) family: &'a sys::genl_family,
    pub(super) port: u32,
    pub(super) sequence: u32,
    pub(super) flags: u32,
    pub(super) command: u8,
}

impl Message<'_> {
    /// Appends a message to `skb`, and takes it back unless `write` returns `true`.
    ///
    /// # Safety
    ///
    /// `skb` is a linear buffer that nothing else uses during the call.
    pub(super) unsafe fn append(
        skb: *mut sys::sk_buff,
        header: &Header<'_>,
        write: impl FnOnce(&mut Message<'_>) -> Result<bool>,
    ) -> Result<bool> {
        let Header { port, sequence, .. } = *header;
        let flags = header.flags as c_int;
        // SAFETY: `skb` is ours to write (caller's guarantee), and the family is only read.
        let start =
            unsafe { sys::genlmsg_put(skb, port, sequence, header.family, flags, header.command) };
        if start.is_null() {
            return Err(EMSGSIZE);
        }
        // INVARIANT: The caller guarantees the first part, and `write` must take any lifetime.
        let written = write(&mut Message {
            skb,
            is_empty: true,
            _borrow: PhantomData,
        });
        if written == Ok(true) {
            // SAFETY: `start` is from `genlmsg_put` on `skb`, which has only grown since.
            unsafe { sys::ulp_genlmsg_end(skb, start) };
        } else {
            // SAFETY: As above.
            unsafe { sys::ulp_genlmsg_cancel(skb, start) };
        }
        written
    }

    pub(super) fn is_empty(&self) -> bool {
        self.is_empty
    }

    /// Appends an attribute whose payload is `parts` and then `zeros` bytes of 0.
    fn put(&mut self, kind: u16, parts: &[&[u8]], zeros: usize) -> Result<*mut sys::nlattr> {
        let len = parts
            .iter()
            .fold(zeros, |len, part| len.saturating_add(part.len()));
        let len = i16::try_from(len).map_err(|_| EMSGSIZE)?;
        // SAFETY: Only `self` uses `skb` (type invariant), and `len` is not negative.
        let attribute = unsafe { sys::nla_reserve(self.skb, kind.into(), len.into()) };
        if attribute.is_null() {
            return Err(EMSGSIZE);
        }
        let mut to = attribute.wrapping_add(1).cast::<u8>();
        for part in parts {
            // SAFETY: The payload follows the header, and was reserved for all parts and the zeros.
            unsafe { ptr::copy_nonoverlapping(part.as_ptr(), to, part.len()) };
            to = to.wrapping_add(part.len());
        }
        // SAFETY: The last `zeros` bytes of the payload are at `to`.
        unsafe { to.write_bytes(0, zeros) };
        self.is_empty = false;
        Ok(attribute)
    }

    /// Appends bytes as they are.
    pub fn put_bytes(&mut self, kind: u16, bytes: &[u8]) -> Result {
        self.put(kind, &[bytes], 0).map(drop)
    }

    /// Appends an attribute with no payload, if `is_set`.
    pub fn put_flag(&mut self, kind: u16, is_set: bool) -> Result {
        if is_set {
            self.put_bytes(kind, &[])?;
        }
        Ok(())
    }

    /// Appends a byte.
    pub fn put_u8(&mut self, kind: u16, value: u8) -> Result {
        self.put_bytes(kind, &[value])
    }

    /// Appends a number in the host's order.
    pub fn put_u32(&mut self, kind: u16, value: u32) -> Result {
        self.put_bytes(kind, &value.to_ne_bytes())
    }

    /// Appends a number in the host's order. Like `NLA_UINT`, it is aligned only to 4 bytes.
    pub fn put_u64(&mut self, kind: u16, value: u64) -> Result {
        self.put_bytes(kind, &value.to_ne_bytes())
    }

    /// Appends a string and a NUL.
    pub fn put_str(&mut self, kind: u16, text: &str) -> Result {
        self.put_joined(kind, [text])
    }

    /// Appends one string that is made of several, and a NUL.
    pub fn put_joined<const N: usize>(&mut self, kind: u16, parts: [&str; N]) -> Result {
        self.put(kind, &parts.map(str::as_bytes), 1).map(drop)
    }

    /// Appends the 4 or 16 bytes of an address, in the network's order.
    pub fn put_ip(&mut self, kind: u16, address: IpAddr) -> Result {
        match address {
            IpAddr::V4(address) => self.put_bytes(kind, &address.octets()),
            IpAddr::V6(address) => self.put_bytes(kind, &address.octets()),
        }
    }

    /// Appends an attribute with `NLA_F_NESTED`, which holds those that `write` appends.
    pub fn nest(&mut self, kind: u16, write: impl FnOnce(&mut Message<'_>) -> Result) -> Result {
        let start = self.put(kind | sys::NLA_F_NESTED as u16, &[], 0)?;
        let written = write(self);
        // SAFETY: Only `self` uses `skb` (type invariant).
        let end = unsafe { sys::ulp_skb_tail_pointer(self.skb) };
        let len = u16::try_from(end.addr() - start.addr()).map_err(|_| EMSGSIZE)?;
        // SAFETY: `start` is an attribute in `skb`, whose data has not moved or shrunk.
        unsafe { (*start).nla_len = len };
        written
    }
}

/// A buffer for one message.
///
/// # Invariants
///
/// It owns a linear `sk_buff`.
pub(super) struct Buffer(NonNull<sys::sk_buff>);

impl Buffer {
    /// Allocates a buffer and writes a message. There is none if `write` returns `false`.
    pub(super) fn with(
        flags: sys::gfp_t,
        header: &Header<'_>,
        write: impl FnOnce(&mut Message<'_>) -> Result<bool>,
    ) -> Result<Option<Self>> {
        // SAFETY: `ulp_genlmsg_new` has no requirements.
        let skb = unsafe { sys::ulp_genlmsg_new(flags) };
        // INVARIANT: It is new, and linear.
        let buffer = Self(NonNull::new(skb).ok_or(ENOMEM)?);
        // SAFETY: `buffer` owns `skb`, and is not used during the call.
        let is_written = unsafe { Message::append(skb, header, write) }?;
        Ok(is_written.then_some(buffer))
    }

    pub(super) fn into_raw(self) -> *mut sys::sk_buff {
        ManuallyDrop::new(self).0.as_ptr()
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: `self` owns the buffer (type invariant).
        unsafe { sys::ulp_nlmsg_free(self.0.as_ptr()) };
    }
}
