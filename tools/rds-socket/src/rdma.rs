// SPDX-License-Identifier: GPL-2.0

//! RDMA reads, writes and atomic operations.

use crate::{checked, Socket, SOL_RDS};
use libc::{c_int, cmsghdr, iovec, msghdr};
use socket2::SockAddr;
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, AtomicU8};

const RDS_GET_MR: c_int = 2;
const RDS_FREE_MR: c_int = 3;
const CMSG_RDMA_ARGS: c_int = 1;
const CMSG_RDMA_DEST: c_int = 2;
const CMSG_RDMA_MAP: c_int = 3;
const CMSG_RDMA_STATUS: c_int = 4;
const CMSG_ATOMIC_FADD: c_int = 6;
const CMSG_ATOMIC_CSWP: c_int = 7;
const CMSG_MASKED_ATOMIC_FADD: c_int = 8;
const CMSG_MASKED_ATOMIC_CSWP: c_int = 9;
const FLAG_WRITE: u64 = 0x01;
const FLAG_FENCE: u64 = 0x02;
const FLAG_INVALIDATE: u64 = 0x04;
const FLAG_USE_ONCE: u64 = 0x08;
const FLAG_NOTIFY: u64 = 0x20;
const FLAG_SILENT: u64 = 0x40;

/// `RDS_RDMA_OTHER_ERROR`: the status of an operation that the device cannot do.
pub const STATUS_OTHER_ERROR: i32 = 4;

/// Memory that a device may touch at any time: so it is atomic, and is never freed.
pub type Memory = &'static [AtomicU64];

/// The same, at any address and of any length.
pub type Bytes = &'static [AtomicU8];

/// The right to use a peer's memory.
#[derive(Clone, Copy, Debug)]
pub struct Cookie(pub u64);

/// An operation on a peer's memory. The message that goes with it arrives after it is done.
#[derive(Clone, Copy, Debug)]
pub enum Operation {
    /// Copies our memory to the peer's.
    Write,
    /// Copies the peer's memory to ours, and ends in an [`Event::Completed`] with this token.
    Read(u64),
    /// As `Write`, and ends in an [`Event::Completed`] with this token.
    NotifiedWrite(u64),
}

/// An atomic operation on 8 bytes of a peer's memory.
#[derive(Clone, Copy, Debug)]
pub enum Atomic {
    /// Adds this.
    FetchAdd(u64),
    /// Has the value to compare with, and the one to store.
    CompareSwap(u64, u64),
    /// Has what to add, and the bits out of which nothing carries.
    MaskedFetchAdd(u64, u64),
    /// As `CompareSwap`, then the bits to compare and the bits to store.
    MaskedCompareSwap(u64, u64, u64, u64),
}

/// What a socket that takes part in RDMA can receive.
#[derive(Clone, Copy, Debug)]
pub enum Event {
    /// A message of this length, and the memory that its sender offers.
    Message(usize, Option<Cookie>),
    /// The end of an operation. A status of 0 is success.
    Completed {
        /// What the operation was given.
        token: u64,
        /// One of the `RDS_RDMA_*` statuses.
        status: i32,
    },
}

/// One control message. Every RDS one is made of 64-bit words.
#[repr(C)]
struct Control<const WORDS: usize> {
    header: cmsghdr,
    words: [u64; WORDS],
}

impl<const WORDS: usize> Control<WORDS> {
    fn new(kind: c_int, words: [u64; WORDS]) -> Self {
        // SAFETY: `cmsghdr` holds only integers.
        let mut header: cmsghdr = unsafe { std::mem::zeroed() };
        header.cmsg_len = size_of::<Self>() as _;
        header.cmsg_level = SOL_RDS;
        header.cmsg_type = kind;
        Self { header, words }
    }

    fn envelope(&mut self, data: &mut iovec) -> msghdr {
        // SAFETY: `msghdr` holds only integers and raw pointers.
        let mut envelope: msghdr = unsafe { std::mem::zeroed() };
        envelope.msg_iov = data;
        envelope.msg_iovlen = 1;
        envelope.msg_control = (&raw mut *self).cast();
        envelope.msg_controllen = size_of::<Self>() as _;
        envelope
    }
}

fn span<T>(memory: &'static [T]) -> [u64; 2] {
    [memory.as_ptr() as u64, size_of_val(memory) as u64]
}

impl Socket {
    /// Registers `memory` for one operation by the peer, and sends the cookie with `message`.
    /// Fails with [`io::ErrorKind::WouldBlock`] while the kernel cannot register it.
    pub fn offer(&self, memory: Memory, message: &[u8], to: SocketAddr) -> io::Result<()> {
        let [address, bytes] = span(memory);
        let map = [address, bytes, 0, FLAG_WRITE | FLAG_USE_ONCE];
        // SAFETY: The only address is of a `Memory`; none is given for the cookie.
        unsafe { self.send_with(Control::new(CMSG_RDMA_MAP, map), message, to) }
    }

    /// Starts an operation between `local` and the start of what `cookie` offers.
    pub fn operate(
        &self,
        operation: Operation,
        local: Memory,
        cookie: Cookie,
        message: &[u8],
        to: SocketAddr,
    ) -> io::Result<()> {
        // SAFETY: It is the span of a `Memory`.
        unsafe { self.operate_on(operation, span(local), (cookie, 0), message, to) }
    }

    /// As [`operate`](Self::operate), at an offset into what the cookie offers.
    pub fn operate_at(
        &self,
        operation: Operation,
        local: Bytes,
        remote: (Cookie, u64),
        message: &[u8],
        to: SocketAddr,
    ) -> io::Result<()> {
        // SAFETY: It is the span of a `Bytes`.
        unsafe { self.operate_on(operation, span(local), remote, message, to) }
    }

    /// # Safety
    ///
    /// `vector` must be the address and length of memory that a device may touch at any time.
    unsafe fn operate_on(
        &self,
        operation: Operation,
        vector: [u64; 2],
        (cookie, offset): (Cookie, u64),
        message: &[u8],
        to: SocketAddr,
    ) -> io::Result<()> {
        let (flags, token) = match operation {
            Operation::Write => (FLAG_WRITE, 0),
            Operation::NotifiedWrite(token) => (FLAG_WRITE | FLAG_NOTIFY, token),
            Operation::Read(token) => (FLAG_FENCE | FLAG_NOTIFY, token),
        };
        let list = vector.as_ptr() as u64;
        let arguments = [cookie.0, offset, vector[1], list, 1, flags, token];
        // SAFETY: `vector` is only read, during the call, and the caller answers for what it names.
        unsafe { self.send_with(Control::new(CMSG_RDMA_ARGS, arguments), message, to) }
    }

    /// Starts an atomic operation at an offset into what the cookie offers. It sends no message,
    /// and ends in an [`Event::Completed`]. `old`, which must be aligned, gets the former value.
    pub fn atomic(
        &self,
        atomic: Atomic,
        old: &'static [AtomicU8; 8],
        (cookie, offset): (Cookie, u64),
        token: u64,
        to: SocketAddr,
    ) -> io::Result<()> {
        let (kind, [a, b, c, d]) = match atomic {
            Atomic::FetchAdd(add) => (CMSG_ATOMIC_FADD, [add, 0, 0, 0]),
            Atomic::CompareSwap(compare, swap) => (CMSG_ATOMIC_CSWP, [compare, swap, 0, 0]),
            Atomic::MaskedFetchAdd(add, mask) => (CMSG_MASKED_ATOMIC_FADD, [add, mask, 0, 0]),
            Atomic::MaskedCompareSwap(a, b, c, d) => (CMSG_MASKED_ATOMIC_CSWP, [a, b, c, d]),
        };
        let (local, flags) = (old.as_ptr() as u64, FLAG_NOTIFY | FLAG_SILENT);
        let arguments = [cookie.0, local, offset, a, b, c, d, flags, token];
        // SAFETY: The only address is of 8 atomic bytes that are never freed.
        unsafe { self.send_with(Control::new(kind, arguments), &[], to) }
    }

    /// Registers `memory` for a peer to read and write until [`free`](Self::free).
    /// Fails with [`io::ErrorKind::WouldBlock`] while the kernel cannot register it.
    pub fn register(&self, memory: Bytes) -> io::Result<Cookie> {
        let [address, bytes] = span(memory);
        let mut cookie = 0u64;
        let arguments = [address, bytes, &raw mut cookie as u64, FLAG_WRITE];
        // SAFETY: One address is of a `Bytes`. The other is of `cookie`, which is written only
        // during the call.
        unsafe { self.set_words(RDS_GET_MR, &arguments) }?;
        Ok(Cookie(cookie))
    }

    /// Invalidates a registration. Only then is the CPU sure to see what the peer wrote.
    pub fn free(&self, cookie: Cookie) -> io::Result<()> {
        // SAFETY: This option takes no address.
        unsafe { self.set_words(RDS_FREE_MR, &[cookie.0, FLAG_INVALIDATE]) }
    }

    /// # Safety
    ///
    /// The kernel must be free to do what `option` asks with each address in `words`.
    unsafe fn set_words(&self, option: c_int, words: &[u64]) -> io::Result<()> {
        let (start, size) = (words.as_ptr().cast(), size_of_val(words) as libc::socklen_t);
        // SAFETY: `start` points at `size` readable bytes. The caller answers for the addresses.
        checked(unsafe { libc::setsockopt(self.as_raw_fd(), SOL_RDS, option, start, size) })
            .map(drop)
    }

    /// Takes one message or one notification.
    pub fn next_event(&self, buffer: &mut [u8]) -> io::Result<Event> {
        let mut data = iovec {
            iov_base: buffer.as_mut_ptr().cast(),
            iov_len: buffer.len(),
        };
        // With room for just one notification, the kernel keeps the others for later.
        let mut control = Control::new(0, [0; 2]);
        let mut envelope = control.envelope(&mut data);
        // SAFETY: The envelope points at `buffer` and `control`, with their sizes, and any
        // bytes are valid in both.
        let length = checked(unsafe { libc::recvmsg(self.as_raw_fd(), &mut envelope, 0) })?;
        let [first, second] = control.words;
        Ok(match control.header.cmsg_type {
            CMSG_RDMA_STATUS => {
                let [a, b, c, d, ..] = second.to_ne_bytes();
                let status = i32::from_ne_bytes([a, b, c, d]);
                Event::Completed {
                    token: first,
                    status,
                }
            }
            CMSG_RDMA_DEST => Event::Message(length, Some(Cookie(first))),
            _ => Event::Message(length, None),
        })
    }

    /// # Safety
    ///
    /// The kernel must be free to do what `control` asks with each address in it.
    unsafe fn send_with<const WORDS: usize>(
        &self,
        mut control: Control<WORDS>,
        message: &[u8],
        to: SocketAddr,
    ) -> io::Result<()> {
        let to = SockAddr::from(to);
        let mut data = iovec {
            iov_base: message.as_ptr().cast_mut().cast(),
            iov_len: message.len(),
        };
        let mut envelope = control.envelope(&mut data);
        envelope.msg_name = to.as_ptr().cast_mut().cast();
        envelope.msg_namelen = to.len();
        // SAFETY: The envelope points at live values with their sizes, which are only read. The
        // caller answers for the addresses inside `control`.
        checked(unsafe { libc::sendmsg(self.as_raw_fd(), &envelope, 0) }).map(drop)
    }
}
