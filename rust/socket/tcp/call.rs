// SPDX-License-Identifier: GPL-2.0

//! A TCP socket during a system call, and after its last one.

use super::attachment::{Attached, Attachment};
use super::message::{count, Incoming, Outgoing};
use super::{TcpSock, Ulp};
use crate::Socket;
use core::mem::ManuallyDrop;
use core::ops::Deref;
use core::ptr::NonNull;
use core::sync::atomic::{AtomicPtr, Ordering};
use kernel::prelude::*;
use kernel::sync::ArcBorrow;

/// A socket during a call on it.
///
/// # Invariants
///
/// `raw` is a TCP socket that has had the protocol, and is not released while this value lives.
/// `sock` and `socket` borrow its reference to its sock.
pub struct Call<'a, U> {
    raw: *mut sys::socket,
    sock: ManuallyDrop<TcpSock>,
    socket: Socket,
    attached: ArcBorrow<'a, Attached<U>>,
}

impl<'a, U: Ulp> Call<'a, U> {
    /// `None` if the socket has no data of the protocol's.
    ///
    /// # Safety
    ///
    /// `raw` has a TCP sock, and is not released during `'a`. `U` is the registered protocol.
    #[inline]
    pub(super) unsafe fn new(raw: *mut sys::socket) -> Option<Self> {
        // SAFETY: The caller guarantees that `raw` is valid.
        let sk: *mut u8 = unsafe { (*raw).sk }.cast();
        let load = |offset: u32| {
            // SAFETY: A TCP sock has a pointer at each of the two offsets, which the kernel writes
            // only as a whole.
            let field = unsafe { AtomicPtr::<u8>::from_ptr(sk.add(offset as usize).cast()) };
            field.load(Ordering::Acquire)
        };
        // Another thread may be giving the socket to another protocol, which has other data.
        let data = load(sys::ULP_TCP_DATA_OFFSET);
        let is_ours = load(sys::ULP_TCP_OPS_OFFSET) == (&raw mut sys::ulp_tcp_ops).cast();
        if !is_ours || data.is_null() || data != load(sys::ULP_TCP_DATA_OFFSET) {
            return None;
        }
        // SAFETY: `raw` has a sock and outlives the result. `data` is the protocol's, and is held
        // until the socket has been released, even if it is retired before.
        // INVARIANT: The socket has the protocol.
        unsafe {
            Some(Self {
                raw,
                sock: ManuallyDrop::new(TcpSock::from_counted(sk.cast())?),
                socket: Socket::new(raw),
                attached: Attached::borrow(data.cast()),
            })
        }
    }

    #[inline]
    pub(super) fn ulp(&self) -> &U {
        &self.attached.ulp
    }

    /// A reference to the protocol's state, to keep.
    pub fn attachment(&self) -> Attachment<U> {
        Attachment(self.attached.into())
    }

    /// The socket, to sleep on.
    #[inline]
    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    /// Has TCP send the next `max_len` bytes of the message, or fewer. Unless they are its first,
    /// it raises no `SIGPIPE`.
    pub fn send_part(
        &self,
        message: &mut Outgoing<'_>,
        max_len: usize,
        is_first: bool,
    ) -> Result<usize> {
        // SAFETY: `raw` is a live TCP socket (type invariant), and `message` is one to send.
        count(unsafe { sys::ulp_tcp_send_part(self.raw, message.raw(), max_len, is_first) })
    }

    /// Whether the message asks for what only TCP can give: a zero-copy notice, a time stamp, or a
    /// connection.
    #[inline]
    pub fn needs_tcp(&self, message: &Outgoing<'_>) -> bool {
        // SAFETY: `raw` is a live TCP socket (type invariant), and `message` is only read.
        message.may_need_tcp() && unsafe { sys::ulp_tcp_wants_notice(self.raw, message.raw()) }
    }

    /// Has TCP put up to `max_len` bytes that are there into the message. It does not sleep for more.
    pub fn receive_part(&self, message: &mut Incoming<'_>, max_len: usize) -> Result<usize> {
        message.rewind_control();
        let flags = message.flags().0 | sys::MSG_DONTWAIT;
        let len = message.room().min(max_len);
        // SAFETY: `raw` is a live TCP socket (type invariant), and `message` has room for `len`.
        count(unsafe { sys::inet_recvmsg(self.raw, message.raw(), len, flags as c_int) })
    }
}

impl<U> Deref for Call<'_, U> {
    type Target = TcpSock;

    #[inline]
    fn deref(&self) -> &TcpSock {
        &self.sock
    }
}

/// A socket during its last `close`.
pub struct Closing<'a, U>(pub(super) Call<'a, U>);

impl<U> Closing<'_, U> {
    /// Keeps the connection open, as it is, for as long as the result lives.
    pub fn defer(self, keeper: Keeper) -> Lingering {
        let keeper = ManuallyDrop::new(keeper).0;
        // SAFETY: The socket is being released, so no other call uses it, and `self` is not used
        // again. `keeper` has no sock (type invariant).
        unsafe { sys::ulp_tcp_keep(self.0.raw, keeper.as_ptr()) };
        // INVARIANT: `keeper` has the sock now.
        Lingering(keeper)
    }
}

impl<'a, U> Deref for Closing<'a, U> {
    type Target = Call<'a, U>;

    fn deref(&self) -> &Call<'a, U> {
        &self.0
    }
}

/// The memory that [`Closing::defer`] needs. Dropping it sleeps.
///
/// # Invariants
///
/// It owns a socket that has neither a sock nor a file.
pub struct Keeper(NonNull<sys::socket>);

// SAFETY: Any thread may release a socket.
unsafe impl Send for Keeper {}

impl Keeper {
    /// Allocates it.
    pub fn new() -> Result<Self> {
        // SAFETY: `ulp_tcp_alloc_keeper` has no requirements.
        let raw = NonNull::new(unsafe { sys::ulp_tcp_alloc_keeper() }).ok_or(ENOMEM)?;
        // INVARIANT: It is new.
        Ok(Self(raw))
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        // SAFETY: `self` owns the socket (type invariant).
        unsafe { sys::sock_release(self.0.as_ptr()) };
    }
}

/// A connection whose program has closed it. Dropping it has TCP close it, and sleeps.
///
/// # Invariants
///
/// It owns a socket that has a TCP sock, and no file.
pub struct Lingering(NonNull<sys::socket>);

// SAFETY: Any thread may release a socket.
unsafe impl Send for Lingering {}

impl Drop for Lingering {
    fn drop(&mut self) {
        // SAFETY: `self` owns the socket and its sock (type invariant).
        unsafe { sys::ulp_tcp_release_keeper(self.0.as_ptr()) };
    }
}
