// SPDX-License-Identifier: GPL-2.0

//! A connection for a simple user: connect, send and receive, each by a call that sleeps.
//!
//! A [`Link`] carries messages of up to [`MAX_MESSAGE`] bytes, whole and in order, and either end
//! may send first. It has flow control of its own, so both ends must be `Link`s. A protocol that
//! has its own wire format, or wants the last microsecond, implements
//! [`Protocol`](crate::Protocol) instead, as this module does.
//!
//! # Examples
//!
//! ```
//! use core::net::SocketAddr;
//! use kernel::prelude::*;
//! use rdma_ulp::{blocking::Link, Client};
//!
//! pub fn is_there(client: &Client, local: SocketAddr, server: SocketAddr) -> Result<bool> {
//!     let link = Link::connect(client, local, server)?;
//!     link.send(b"ping")?;
//!     Ok(*link.recv(5000)? == *b"pong")
//! }
//! ```

mod channel;
mod link;
mod server;
mod shared;

pub use channel::MAX_MESSAGE;
pub use link::Link;
pub use server::Server;
