// SPDX-License-Identifier: GPL-2.0

//! The safe face of `proto_ops`, for a family of stream sockets with Internet addresses.
//!
//! A protocol implements [`Stream`] and holds a [`Registration`]. A system call lends it a
//! [`Socket`], on which it may sleep, and it keeps a [`Handle`] to wake sleepers from any context.
//!
//! [`tcp`] does the same for a protocol that works on top of a TCP socket.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    clippy::indexing_slicing
)]

extern crate socket_sys as sys;

mod account;
mod callbacks;
pub mod inet;
mod registration;
mod sock;
mod stream;
pub mod tcp;
pub mod trace;

pub use account::Account;
pub use registration::Registration;
pub use sock::{Handle, Options, Patience, Socket, Timeout};
pub use stream::{events, Flags, OptionValue, Query, Received, Shut, Stream};
