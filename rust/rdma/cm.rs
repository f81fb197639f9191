// SPDX-License-Identifier: GPL-2.0

//! The connection managers: `rdma_cm`, `ib_cm` for protocols that have service ids, and `iw_cm` for
//! a well-known port on iWARP.
//!
//! Its callbacks run none of a protocol's logic: they file each [`Event`] with its [`Endpoint`] and
//! call a [`Wake`]. The protocol takes events in a context of its own, so no lock of the
//! connection manager's is ever held around its code, and a late event has nothing to touch.
//!
//! The active side calls [`Endpoint::bind`], [`Endpoint::resolve_address`],
//! [`Endpoint::resolve_route`], [`Endpoint::connect`] and [`Endpoint::establish`], each after the
//! event of the one before. The passive side takes a [`Request`] from a [`Listener`].

mod arrival;
mod direct;
mod endpoint;
mod iwarp;
mod iwarp_port;
mod listener;
mod mailbox;
mod request;
mod roll;
mod service;
mod tcp_probe;

pub(crate) use endpoint::MAX_DEPTH;
pub use endpoint::{Endpoint, Parameters};
pub use iwarp_port::{Demand, IwarpPort};
pub use listener::{Fabrics, Listener};
pub use mailbox::{Event, PrivateData, Wake, PORT_TRIES};
pub use request::Request;
pub(crate) use roll::Roll;
pub use service::Service;
pub(crate) use service::Services;
