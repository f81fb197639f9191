// SPDX-License-Identifier: GPL-2.0

//! A TCP upper-layer protocol: code that a program puts between itself and a TCP socket, with
//! `setsockopt(TCP_ULP)`.
//!
//! Wraps `struct tcp_ulp_ops`. C header: `include/net/tcp.h`.
//!
//! A protocol implements [`Ulp`] and holds a [`Registration`]. The socket stays TCP's in every way
//! that the kernel can see. Each system call that concerns its bytes comes to the protocol, with a
//! [`Call`] through which it can have TCP do the work.

mod attachment;
mod call;
mod callbacks;
mod message;
mod option;
mod registration;
mod sock;

pub use attachment::{Attachment, Cursor, Lookup};
pub use call::{Call, Closing, Keeper, Lingering};
pub use message::{Incoming, Outgoing};
pub use option::{GetOption, OptionKind, SetOption};
pub use registration::Registration;
pub use sock::{Obstacle, State, TcpOptions, TcpSock};

use crate::Shut;
use kernel::prelude::*;

/// An ioctl that answers with a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Query {
    /// `FIONREAD`.
    Unread,
    /// `SIOCATMARK`.
    AtMark,
    /// `SIOCOUTQ`.
    Unacknowledged,
    /// `SIOCOUTQNSD`.
    Unsent,
}

/// The direction of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Direction {
    Send,
    Receive,
}

/// Where `splice` takes its bytes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SpliceFrom {
    /// TCP's queue, on which it may sleep.
    Tcp,
    /// [`Ulp::receive`].
    Ulp,
}

/// The protocol's state for one socket. Its methods may run at the same time, and may sleep unless
/// they say otherwise. So may its drop. Each `native` has TCP carry the call out.
#[doc(alias = "tcp_ulp_ops")]
pub trait Ulp: Send + Sync + Sized + 'static {
    /// What `TCP_ULP` is set to.
    const NAME: &'static CStr;
    /// What its sockets share.
    type Context: Send + Sync + 'static;

    /// `TCP_ULP` is being set on a socket that is new, or listens. The socket is locked, so no
    /// method of `sock` that takes the lock may be called.
    fn create(context: &Self::Context, sock: &TcpSock) -> Result<Self>;

    /// Makes the state of a connection that this listener has accepted. After an error it is plain
    /// TCP.
    fn accept(&self, sock: &TcpSock) -> Result<Self>;

    /// An accepted connection has its state, and its program is about to get it.
    fn accepted(&self, call: &Call<'_, Self>);

    /// `listen` is about to be carried out.
    fn listen(&self, call: &Call<'_, Self>);

    /// `connect`. With `AF_UNSPEC` it `dissolves` the connection.
    fn connect(
        &self,
        call: &Call<'_, Self>,
        dissolves: bool,
        native: impl FnOnce() -> Result,
    ) -> Result;

    /// Whether TCP may carry out a send or a receive of `len` bytes, with no further call of the
    /// protocol than [`Ulp::leave`]. It is on the path of every such call.
    fn enter(&self, direction: Direction, len: usize) -> bool;

    /// TCP has moved `bytes` for a call that has entered. Returns whether [`Ulp::follow_up`] is due.
    fn leave(&self, direction: Direction, bytes: usize) -> bool;

    /// See [`Ulp::leave`].
    fn follow_up(&self, call: &Call<'_, Self>);

    /// `sendmsg`, and whatever else writes, unless it has entered.
    fn send(&self, call: &Call<'_, Self>, message: &mut Outgoing<'_>) -> Result<usize>;

    /// `sendfile` or `splice` has nothing more to write, although its last write said `MSG_MORE`.
    fn splice_ended(&self);

    /// `recvmsg`, and whatever else reads but `splice`, unless it has entered.
    fn receive(&self, call: &Call<'_, Self>, message: &mut Incoming<'_>) -> Result<usize>;

    /// `splice` from the socket.
    fn splice(
        &self,
        call: &Call<'_, Self>,
        splice: impl FnOnce(SpliceFrom) -> Result<usize>,
    ) -> Result<usize>;

    /// `poll`: its [`events`](crate::events). It may not sleep, and `native` does not.
    fn poll(&self, sock: &TcpSock, native: impl Fn() -> u32) -> u32;

    /// `ioctl`, after [`TcpSock::engage`].
    fn query(
        &self,
        sock: &TcpSock,
        query: Query,
        native: impl FnOnce() -> Result<usize>,
    ) -> Result<usize>;

    /// `shutdown`.
    fn shutdown(&self, call: &Call<'_, Self>, how: Shut, native: impl FnOnce() -> Result)
        -> Result;

    /// `setsockopt`, at any level.
    fn set_option(&self, call: &Call<'_, Self>, option: SetOption<'_>) -> Result;

    /// `getsockopt`, at any level but `SOL_SOCKET`.
    fn get_option(&self, call: &Call<'_, Self>, option: GetOption<'_>) -> Result;

    /// After [`TcpSock::engage`]: data has arrived, or else the socket has an error or a new state.
    /// It may not sleep, and may not wake the socket.
    fn wake(&self, is_data: bool);

    /// The last `close`. TCP closes the connection next, unless that is deferred.
    fn release(&self, closing: Closing<'_, Self>);
}
