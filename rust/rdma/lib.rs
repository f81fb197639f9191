// SPDX-License-Identifier: GPL-2.0

//! Safe abstractions over `ib_core`, `rdma_cm` and `ib_cm`, for kernel protocols over InfiniBand,
//! RoCE and iWARP.
//!
//! A protocol makes one [`Client`]. It finds a [`Device`] through a [`cm::Endpoint`], makes a
//! [`QueuePair`] there, and moves data with its [`SendQueue`] and [`RecvQueue`].
//!
//! Posting moves a buffer into its queue, and a completion or [`QueuePair::close`] gives it back.
//!
//! Every value but a [`Client`], a [`cm::Listener`], a [`cm::Service`], a [`cm::IwarpPort`] and a
//! [`cm::Demand`] may be dropped in any context but with interrupts off: a teardown that sleeps
//! then runs in a worker. Methods called `close` do it at once instead, and sleep.
//! `docs/safety.md` has the whole argument.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    clippy::indexing_slicing
)]

pub mod blocking;
mod client;
pub mod cm;
mod completion;
mod connection;
mod device;
mod dma;
mod mr;
mod poll_mode;
mod qp_status;
mod queue_pair;
mod reason;
mod recv;
mod recv_buffer;
mod recv_pool;
mod region;
mod rxe;
mod send;
mod testing;
mod wc;

pub use client::{Client, ClientHandle, DeviceEvents};
pub use completion::{Next, Polled, BATCH};
pub use connection::{
    Connection, ConnectionInfo, Phase, Protocol, Queues, Rejection, Stopped, Target, Timeouts,
    Worker, WorkerHandle,
};
pub use device::{Device, DeviceAttr};
pub use poll_mode::PollMode;
pub use qp_status::{QpError, QpEvent};
pub use queue_pair::{Config, Poll, QueuePair};
pub use reason::{DropReason, ErrorDetail};
pub use recv::RecvQueue;
pub use recv_buffer::{Received, RecvBuffer};
pub use recv_pool::{RecvLayout, RecvPool};
pub use region::{Access, FastRegMr, Lkey, OdpMr};
pub use send::{
    Atomic, Body, Direction, Local, MrPermit, RdmaRw, RemoteAddr, SendCompletion, SendFlags,
    SendPermit, SendQueue, HEAD_CAPACITY,
};
pub use wc::WcStatus;

use kernel::prelude::*;

module! {
    type: Layer,
    name: "rdma_ulp",
    description: "Safe Rust layer for protocols over RDMA",
    license: "GPL",
}

struct Layer {
    _controls: testing::Controls,
    _registration: client::Registration,
}

impl kernel::Module for Layer {
    fn init(_: &'static ThisModule) -> Result<Self> {
        Ok(Self {
            // SAFETY: This runs once, and before any module that depends on this one.
            _registration: unsafe { client::Registration::new() }?,
            // Last, since an open file would not keep a module whose `init` fails.
            _controls: testing::Controls::new()?,
        })
    }
}
