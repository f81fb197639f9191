// SPDX-License-Identifier: GPL-2.0

//! A TCP connection's queues, options and route. Wraps `struct tcp_sock`. C header:
//! `include/linux/tcp.h`.

use super::message::count;
use crate::{Handle, Shut};
use core::mem::MaybeUninit;
use core::net::SocketAddr;
use core::ops::Deref;
use core::ptr::{self, NonNull};
use kernel::prelude::*;
use sys::RawAddress;

const ESTABLISHED: u8 = 1;
const SYN_SENT: u8 = 2;
const SYN_RECV: u8 = 3;
const FIN_WAIT2: u8 = 5;
const CLOSE: u8 = 7;
const CLOSE_WAIT: u8 = 8;
const LISTEN: u8 = 10;

/// A connection at one moment.
#[derive(Clone, Copy, Debug)]
pub struct State {
    state: u8,
    /// The sequence number after the last byte that has arrived.
    pub rcv_end: u32,
    /// The one after the last byte that has been written.
    pub write_seq: u32,
    /// The bytes that have arrived and have not been read.
    pub unread: usize,
    /// How many of those a read with `MSG_PEEK` would pass over.
    pub hidden: usize,
    /// An urgent mark has yet to be passed.
    pub has_urgent: bool,
    /// That mark is next.
    pub is_at_mark: bool,
    /// The peer's FIN has arrived.
    pub has_fin: bool,
    /// An error waits to be reported.
    pub has_error: bool,
    /// A read that finds nothing gets the end of the stream.
    pub is_read_shut: bool,
    /// A write gets `EPIPE`.
    pub is_write_shut: bool,
    /// The send buffer is not full.
    pub has_room: bool,
}

impl State {
    /// Whether it listens.
    pub fn is_listening(&self) -> bool {
        self.state == LISTEN
    }

    /// Whether it is in its handshake.
    pub fn is_connecting(&self) -> bool {
        matches!(self.state, SYN_SENT | SYN_RECV)
    }

    /// Whether it has no connection, or none any more.
    pub fn is_closed(&self) -> bool {
        matches!(self.state, CLOSE | LISTEN)
    }

    /// Whether it is connected, and has not sent FIN.
    pub fn takes_data(&self) -> bool {
        matches!(self.state, ESTABLISHED | CLOSE_WAIT)
    }

    /// Whether the peer has acknowledged FIN, or never will.
    pub fn has_delivered_fin(&self) -> bool {
        self.state == FIN_WAIT2 || self.is_closed()
    }
}

/// The options that are TCP's own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TcpOptions {
    /// `TCP_NOTSENT_LOWAT`, or its sysctl.
    pub notsent_lowat: usize,
    /// `TCP_USER_TIMEOUT`, or 0.
    pub user_timeout_ms: u32,
    /// `IP_TOS` or `IPV6_TCLASS`, without ECN.
    pub tos: u8,
    /// `TCP_NODELAY`.
    pub no_delay: bool,
    /// `TCP_CORK`.
    pub cork: bool,
    /// `TCP_INQ`.
    pub wants_inq: bool,
    /// The program has set `SO_SNDBUF`.
    pub has_own_sndbuf: bool,
    /// The program has set `SO_RCVBUF`.
    pub has_own_rcvbuf: bool,
}

/// Why a connection's bytes may not simply leave by the interface that has its local address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// That address is on the loopback interface, or on none.
    NoInterface,
    /// TCP's packets go another way, or carry a mark or IP options.
    Route,
    /// An IPsec policy covers them.
    Ipsec,
    /// TCP-MD5 or TCP-AO signs them.
    Signed,
    /// A socket filter or a least TTL judges them.
    Filter,
    /// The socket has an option that works on TCP's packets or queues.
    Option,
    /// The kernel itself uses the socket.
    KernelUser,
}

/// A TCP sock that has, or has had, the protocol.
///
/// A method that *locks* the socket sleeps, for as long as a program's call that holds the lock
/// waits for a page. Those that use its queues are about the connection that it had at the last
/// [`TcpSock::engage`]. Once that is dissolved, or the protocol is off, they find it closed and empty.
///
/// # Invariants
///
/// The handle's sock is a full TCP one, and not the kernel's own.
#[derive(Clone)]
#[doc(alias = "tcp_sock")]
pub struct TcpSock(Handle);

impl TcpSock {
    /// # Safety
    ///
    /// `raw` is null, or a reference that the caller gives up, to a TCP sock that may have the
    /// protocol.
    #[inline]
    pub(super) unsafe fn from_counted(raw: *mut sys::sock) -> Option<Self> {
        // SAFETY: The caller gives up the reference, and no sock of the kernel's own has the protocol.
        // INVARIANT: The caller guarantees that it is TCP's.
        NonNull::new(raw).map(|raw| Self(unsafe { Handle::from_counted(raw) }))
    }

    #[inline]
    fn read_state(&self, lock: bool) -> State {
        let mut raw = MaybeUninit::uninit();
        // SAFETY: `self` holds a TCP sock (type invariant), and the call writes all fields of `raw`.
        let raw = unsafe {
            sys::ulp_tcp_state(self.raw(), lock, raw.as_mut_ptr());
            raw.assume_init()
        };
        State {
            state: raw.state,
            rcv_end: raw.rcv_end,
            write_seq: raw.write_seq,
            unread: raw.unread as usize,
            hidden: raw.hidden as usize,
            has_urgent: raw.has_urgent,
            is_at_mark: raw.is_at_mark,
            has_fin: raw.has_fin,
            has_error: raw.has_error,
            is_read_shut: raw.is_read_shut,
            is_write_shut: raw.is_write_shut,
            has_room: raw.has_room,
        }
    }

    /// Its state. If that is just changing, the fields may not agree.
    #[inline]
    pub fn state(&self) -> State {
        self.read_state(false)
    }

    /// Its state, for which it locks.
    pub fn exact_state(&self) -> State {
        self.read_state(true)
    }

    /// The options that are TCP's own.
    pub fn tcp_options(&self) -> TcpOptions {
        let mut raw = MaybeUninit::uninit();
        // SAFETY: `self` holds a TCP sock (type invariant), and the call writes all fields of `raw`.
        let raw = unsafe {
            sys::ulp_tcp_options(self.raw(), raw.as_mut_ptr());
            raw.assume_init()
        };
        TcpOptions {
            notsent_lowat: raw.notsent_lowat as usize,
            user_timeout_ms: raw.user_timeout_ms,
            tos: raw.tos,
            no_delay: raw.no_delay,
            cork: raw.cork,
            wants_inq: raw.wants_inq,
            has_own_sndbuf: raw.has_own_sndbuf,
            has_own_rcvbuf: raw.has_own_rcvbuf,
        }
    }

    /// The local and the remote address. An IPv4 address is never in its IPv6 form.
    pub fn addresses(&self) -> [SocketAddr; 2] {
        let nowhere = SocketAddr::from(([0; 4], 0));
        let [mut local, mut remote] = [nowhere; 2].map(RawAddress::new);
        // SAFETY: `self` holds a TCP sock (type invariant), and each address has room for either family.
        unsafe { sys::ulp_tcp_addresses(self.raw(), local.as_ptr(), remote.as_ptr()) };
        [local, remote].map(|raw| raw.decode().unwrap_or(nowhere))
    }

    /// What its options and its route now have against its bytes going another way. It may sleep.
    pub fn obstacle(&self) -> Option<Obstacle> {
        // SAFETY: `self` holds a TCP sock (type invariant).
        Some(match unsafe { sys::ulp_tcp_obstacle(self.raw()) } {
            sys::ULP_TCP_NO_OBSTACLE => return None,
            sys::ULP_TCP_NO_INTERFACE => Obstacle::NoInterface,
            sys::ULP_TCP_ROUTE => Obstacle::Route,
            sys::ULP_TCP_IPSEC => Obstacle::Ipsec,
            sys::ULP_TCP_SIGNED => Obstacle::Signed,
            sys::ULP_TCP_FILTER => Obstacle::Filter,
            sys::ULP_TCP_KERNEL_USER => Obstacle::KernelUser,
            _ => Obstacle::Option,
        })
    }

    /// The sequence numbers of the first byte that it has sent and of the first that it has
    /// received, until [`TcpSock::add_bytes`]. `is_active` says that it has connected. It locks.
    pub fn first_sequences(&self, is_active: bool) -> [u32; 2] {
        // SAFETY: `self` holds a TCP sock (type invariant).
        let both = unsafe { sys::ulp_tcp_first_sequences(self.raw(), is_active) };
        [(both >> 32) as u32, both as u32]
    }

    /// Adds to the counts of bytes in `TCP_INFO`. It locks.
    pub fn add_bytes(&self, sent: i64, received: i64) {
        // SAFETY: `self` holds a TCP sock (type invariant).
        unsafe { sys::ulp_tcp_add_bytes(self.raw(), sent, received) };
    }

    /// Has [`Ulp::wake`](super::Ulp::wake) and [`Ulp::query`](super::Ulp::query) called from now on,
    /// and notes which connection it has.
    pub fn engage(&self) {
        // SAFETY: `self` holds a TCP sock (type invariant).
        unsafe { sys::ulp_tcp_engage(self.raw()) };
    }

    /// Fills `bytes` from the receive queue. Returns whether so many were there, before any urgent
    /// mark. It locks.
    pub fn read(&self, bytes: &mut [u8]) -> bool {
        // SAFETY: `self` holds a TCP sock (type invariant), and the call writes only `bytes`.
        unsafe { sys::ulp_tcp_take(self.raw(), bytes.as_mut_ptr(), bytes.len()) }
    }

    /// The same, for `len` bytes that are not wanted.
    pub fn discard(&self, len: usize) -> bool {
        // SAFETY: `self` holds a TCP sock (type invariant), and nothing is written.
        unsafe { sys::ulp_tcp_take(self.raw(), ptr::null_mut(), len) }
    }

    /// Puts `len` bytes in front of the receive queue, and wakes nobody. `fill` is asked for them in
    /// order. Returns whether there was the memory. It locks.
    pub fn put_back<F: FnMut(&mut [u8])>(&self, len: usize, mut fill: F) -> bool {
        /// # Safety
        ///
        /// `fill` is an `F`, and `start` has `len` initialised bytes. Nothing else uses either.
        unsafe extern "C" fn ask<F: FnMut(&mut [u8])>(
            fill: *mut c_void,
            start: *mut u8,
            len: usize,
        ) {
            // SAFETY: The caller guarantees both.
            unsafe { (*fill.cast::<F>())(core::slice::from_raw_parts_mut(start, len)) }
        }
        // SAFETY: `self` holds a TCP sock (type invariant). The shim gives `ask::<F>` this `F`, and
        // zeroed bytes of a new skb.
        unsafe { sys::ulp_tcp_put_back(self.raw(), len, Some(ask::<F>), (&raw mut fill).cast()) }
    }

    /// Queues bytes whatever the limits of the send buffer, and returns how many. They may be held
    /// back until [`TcpSock::push`]. It fails with `EPIPE` if they can never be sent. It locks.
    pub fn force_send(&self, bytes: &[u8]) -> Result<usize> {
        // SAFETY: `self` holds a TCP sock (type invariant), and the call only reads `bytes`.
        count(unsafe { sys::ulp_tcp_force_send(self.raw(), bytes.as_ptr(), bytes.len()) })
    }

    /// Ends the last segment, and sends what Nagle's algorithm, a cork or `MSG_MORE` holds back. It
    /// locks.
    pub fn push(&self) {
        // SAFETY: `self` holds a TCP sock (type invariant).
        unsafe { sys::ulp_tcp_push(self.raw()) };
    }

    /// Sends a segment without data. It locks.
    pub fn send_ack(&self) {
        // SAFETY: `self` holds a TCP sock (type invariant).
        unsafe { sys::ulp_tcp_send_ack(self.raw()) };
    }

    /// `shutdown`, for a connection that has been made. It locks.
    pub fn shut_down(&self, how: Shut) {
        // SAFETY: `self` holds a TCP sock (type invariant).
        unsafe { sys::ulp_tcp_shutdown(self.raw(), how.read, how.write) };
    }

    /// Resets the connection, unless it is over, and gives the program `error`. It locks.
    pub fn abort(&self, error: Error) {
        // SAFETY: `self` holds a TCP sock (type invariant).
        unsafe { sys::ulp_tcp_abort(self.raw(), error.to_errno()) };
    }

    /// Resets the connection. A reader gets `ECONNRESET`, even if FIN has arrived. It locks.
    pub fn abort_damaged(&self) {
        // SAFETY: `self` holds a TCP sock (type invariant).
        unsafe { sys::ulp_tcp_abort_damaged(self.raw()) };
    }

    /// Has its closing reset the connection, as `SO_LINGER` with no time does. It locks.
    pub fn reset_on_close(&self) {
        // SAFETY: `self` holds a sock (type invariant).
        unsafe { sys::sock_no_linger(self.raw()) };
    }
}

impl Deref for TcpSock {
    type Target = Handle;

    #[inline]
    fn deref(&self) -> &Handle {
        &self.0
    }
}
