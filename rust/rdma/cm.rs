// SPDX-License-Identifier: GPL-2.0

//! The connection managers (CMs): `rdma_cm`, `ib_cm` for protocols that have service ids, and
//! `iw_cm` for a well-known port on iWARP.
//!
//! Most protocols need only a [`Listener`] from here, and leave the rest to a
//! [`Connection`](crate::Connection), which runs the steps below.
//!
//! The CMs' handlers run none of a protocol's code. They queue each [`Event`] with its [`Endpoint`],
//! and call a [`Wake`]. The protocol takes the events in a context of its own. So no lock of a CM is
//! ever held around its code, and a late event has nothing to touch.
//!
//! # The active side
//!
//! | Call | Then wait for |
//! |---|---|
//! | [`Endpoint::bind`], [`Endpoint::resolve_address`] | [`Event::AddressResolved`] |
//! | [`Endpoint::resolve_route`] | [`Event::RouteResolved`] |
//! | [`Endpoint::queue_pair`], post receives, [`Endpoint::connect`] | [`Event::Replied`] |
//! | [`Endpoint::establish`] | Nothing: the QP can send |
//!
//! # The passive side
//!
//! | Call | Then wait for |
//! |---|---|
//! | [`Listener::new`] | Its [`Wake`] |
//! | [`Listener::take_request`], [`Endpoint::queue_pair`], post receives, [`Request::accept`] | [`Event::Established`], or the first SEND |
//!
//! On iWARP the passive side must not send before it has received.

mod conn_param;
mod endpoint;
mod event;
mod event_queue;
mod ib_cm;
mod id;
mod interface;
mod iw_cm;
mod iwarp_port;
mod listener;
mod private_data;
mod rdma_cm;
mod req_info;
mod request;
mod request_queue;
mod service;
mod source;
mod tcp_probe;

pub use conn_param::Parameters;
pub use endpoint::{device_at, Endpoint};
pub use event::{Event, Wake};
pub use interface::Interface;
pub use iwarp_port::{Demand, IwarpPort};
pub use listener::{Fabrics, Listener};
pub use private_data::PrivateData;
pub use request::Request;
pub use service::Service;
pub(crate) use source::Loss;
pub use source::Source;
