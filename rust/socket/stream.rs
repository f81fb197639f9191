// SPDX-License-Identifier: GPL-2.0

//! What a protocol implements.
//!
//! [`Stream`] stands for `struct proto_ops`. C header: `include/linux/net.h`.

use crate::Socket;
use core::net::SocketAddr;
use kernel::error::to_result;
use kernel::iov::{IovIterDest, IovIterSource};
use kernel::prelude::*;

/// The bits of `poll`.
pub mod events {
    /// A read or an accept would not block.
    pub const READABLE: u32 = sys::POLLIN | sys::POLLRDNORM;
    /// Urgent data can be read.
    pub const URGENT: u32 = sys::POLLPRI;
    /// A write would not block.
    pub const WRITABLE: u32 = sys::POLLOUT | sys::POLLWRNORM;
    /// Neither direction is open.
    pub const HANG_UP: u32 = sys::POLLHUP;
    /// Nothing more will arrive.
    pub const READ_HANG_UP: u32 = sys::POLLRDHUP;
    /// For waking only those who are in [`Socket::wait`](crate::Socket::wait).
    pub const PRIVATE: u32 = sys::POLLMSG;
}

/// The flags of a send or a receive.
#[derive(Clone, Copy, Debug)]
pub struct Flags(pub(crate) u32);

impl Flags {
    /// `MSG_DONTWAIT`, or a file that does not block.
    #[inline]
    pub fn dont_wait(self) -> bool {
        self.0 & sys::MSG_DONTWAIT != 0
    }

    /// `MSG_OOB`.
    #[inline]
    pub fn urgent(self) -> bool {
        self.0 & sys::MSG_OOB != 0
    }

    /// `MSG_MORE`.
    #[inline]
    pub fn more(self) -> bool {
        self.0 & sys::MSG_MORE != 0
    }

    /// Sends the calling task `SIGPIPE`, unless `MSG_NOSIGNAL` is set.
    pub(crate) fn raise_sigpipe(self) {
        if self.0 & sys::MSG_NOSIGNAL == 0 {
            // SAFETY: The current task is alive.
            unsafe { sys::send_sig(sys::SIGPIPE as c_int, current!().as_ptr(), 0) };
        }
    }

    /// `MSG_PEEK`.
    #[inline]
    pub fn peek(self) -> bool {
        self.0 & sys::MSG_PEEK != 0
    }

    /// `MSG_TRUNC`: the bytes are counted and not copied.
    #[inline]
    pub fn discard(self) -> bool {
        self.0 & sys::MSG_TRUNC != 0
    }

    /// `MSG_WAITALL`.
    #[inline]
    pub fn wait_all(self) -> bool {
        self.0 & sys::MSG_WAITALL != 0
    }
}

/// What a receive got.
#[derive(Clone, Copy, Debug)]
pub enum Received {
    /// So many bytes of the stream.
    Bytes(usize),
    /// The urgent byte, for the caller to copy.
    Urgent(u8),
}

/// The directions of a `shutdown`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Shut {
    /// Receiving.
    pub read: bool,
    /// Sending.
    pub write: bool,
}

impl Shut {
    /// Reads the argument of `shutdown`.
    pub(crate) fn parse(how: c_int) -> Option<Self> {
        let (read, write) = match how as sys::sock_shutdown_cmd {
            sys::sock_shutdown_cmd_SHUT_RD => (true, false),
            sys::sock_shutdown_cmd_SHUT_WR => (false, true),
            sys::sock_shutdown_cmd_SHUT_RDWR => (true, true),
            _ => return None,
        };
        Some(Self { read, write })
    }
}

/// An ioctl that answers with a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Query {
    /// `FIONREAD`.
    Unread,
    /// `SIOCOUTQ`.
    Undelivered,
    /// `SIOCATMARK`.
    AtMark,
}

/// The value that a program gives to `setsockopt`.
///
/// # Invariants
///
/// `start` is a user's address, or has `len` readable bytes while this value can be borrowed.
pub struct OptionValue {
    start: sys::sockptr_t,
    len: usize,
}

impl OptionValue {
    /// # Safety
    ///
    /// `start` is a user's address, or has `len` readable bytes while the result lives.
    pub(crate) unsafe fn new(start: sys::sockptr_t, len: usize) -> Self {
        // INVARIANT: The caller guarantees it.
        Self { start, len }
    }

    /// Reads it as an `int`.
    pub fn int(&self) -> Result<i32> {
        let mut value = 0i32;
        if self.len < size_of_val(&value) {
            return Err(EINVAL);
        }
        let to = (&raw mut value).cast();
        // SAFETY: `to` is an `i32`. `self.start` is a user's address, or has `self.len` readable
        // bytes (type invariant), which is at least as many.
        to_result(unsafe { sys::ulp_copy_from_sockptr(to, self.start, size_of_val(&value)) })?;
        Ok(value)
    }
}

/// One socket of a protocol. Its methods may sleep, and may run at the same time.
#[doc(alias = "proto_ops")]
pub trait Stream: Send + Sync + Sized + 'static {
    /// The number of its family.
    const FAMILY: u16;
    /// Its name in `/proc/net/protocols`.
    const NAME: &'static CStr;
    /// What its sockets share.
    type Context: Send + Sync + 'static;

    /// `socket`. It is followed by [`Stream::attach`].
    fn create(context: &Self::Context, socket: &Socket, protocol: i32) -> Result<Self>;

    /// Gives one that was created or accepted its socket.
    fn attach(&self, socket: &Socket);

    /// The last `close`. There is no socket if `accept` could not make one.
    fn release(self, socket: Option<&Socket>);

    /// `bind`.
    fn bind(&self, socket: &Socket, address: SocketAddr) -> Result;

    /// `connect`.
    fn connect(&self, socket: &Socket, address: SocketAddr, dont_wait: bool) -> Result;

    /// `listen`, with a backlog that has been cut to `somaxconn`.
    fn listen(&self, socket: &Socket, backlog: usize) -> Result;

    /// Takes a connection that waits for `accept`, if there is one.
    fn take_connection(&self) -> Result<Option<Self>>;

    /// `getsockname`.
    fn local_address(&self) -> SocketAddr;

    /// `getpeername`, or with `even_if_ended` the address for `accept`.
    fn peer_address(&self, even_if_ended: bool) -> Result<SocketAddr>;

    /// `poll`: its [`events`]. The caller adds `POLLERR` if an error is pending.
    fn poll(&self) -> u32;

    /// `ioctl`.
    fn query(&self, socket: &Socket, query: Query) -> Result<usize>;

    /// `shutdown`.
    fn shutdown(&self, socket: &Socket, how: Shut) -> Result;

    /// `sendmsg`. On `EPIPE` the caller raises `SIGPIPE`.
    fn send(&self, socket: &Socket, from: &mut IovIterSource<'_>, flags: Flags) -> Result<usize>;

    /// `recvmsg`.
    fn receive(&self, socket: &Socket, to: &mut IovIterDest<'_>, flags: Flags) -> Result<Received>;

    /// Notes that [`Socket::options`] may have changed.
    fn options_changed(&self, socket: &Socket);

    /// `setsockopt` at any level but `SOL_SOCKET`.
    fn set_option(&self, socket: &Socket, level: u32, name: u32, value: &OptionValue) -> Result;

    /// `getsockopt` at any level but `SOL_SOCKET`. It calls `answer` once if it succeeds.
    fn get_option(&self, level: u32, name: u32, answer: impl FnOnce(&[u8]) -> Result) -> Result;
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kunit_tests(socket_option_value)]
mod tests {
    use super::*;

    #[test]
    fn an_int_is_not_read_from_a_shorter_value() {
        let mut value = [-7i32, 1];
        let mut start = sys::sockptr_t::default();
        start.__bindgen_anon_1.kernel = value.as_mut_ptr().cast();
        start.set_is_kernel(true);
        for (len, expected) in [(3, Err(EINVAL)), (4, Ok(-7)), (8, Ok(-7))] {
            // SAFETY: `value` has at least `len` bytes, and outlives the `OptionValue`.
            assert_eq!(unsafe { OptionValue::new(start, len) }.int(), expected);
        }
    }
}
