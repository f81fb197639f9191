// SPDX-License-Identifier: GPL-2.0

//! The safe face of the RDS core, `rds.ko`, for a transport in its `RDS_TRANS_IB` slot.
//!
//! A transport implements [`Transport`] and makes a [`Registration`]. The core then hands it a
//! [`Path`] for each connection and a [`Message`] to send, and takes each [`Incoming`] back.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    clippy::indexing_slicing
)]

extern crate rds_sys as sys;

mod callbacks;
mod congestion;
mod delivery;
mod incoming;
mod info;
mod keys;
mod message;
mod path;
mod registration;
mod trace;
mod transport;

pub use incoming::{Incoming, Incomings, SHORT_PAYLOAD};
pub use info::{ConnectionInfo, CoreCounter};
pub use keys::{Key, Keys};
pub use message::{AtomicRequest, Message, Operation, Outcome, Pages, Traits, TransferRequest};
pub use path::{Address, Path, State};

pub use registration::{Handle, Registration};
pub use trace::Queue;
pub use transport::{Lendable, Position, Region, Transport};

/// The length of a message's header.
pub const HEADER_LEN: usize = size_of::<sys::rds_header>();
