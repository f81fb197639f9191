// SPDX-License-Identifier: GPL-2.0

//! Safe abstractions over `ib_core`, `rdma_cm`, `ib_cm` and `iw_cm`, for kernel protocols over
//! InfiniBand, RoCE and iWARP.
//!
//! # Where to start
//!
//! A protocol makes one [`Client`], and then picks one of three levels:
//!
//! | Level | The layer does | For |
//! |---|---|---|
//! | [`blocking`] | All but the messages | A first protocol, or a simple one |
//! | [`Connection`] and [`Protocol`] | Connecting, retries, time limits and teardown | A protocol with its own locks and queues |
//! | [`cm::Endpoint`] and [`QueuePair`] | One CM call or verb at a time | What the others cannot express |
//!
//! The search box also finds types and methods by their C names, such as `ib_post_send`.
//!
//! | In C | Here |
//! |---|---|
//! | `ib_client` | [`Client`] |
//! | `ib_device` and its protection domain (PD) | [`Device`] |
//! | `rdma_cm_id` | [`cm::Endpoint`], [`cm::Listener`] |
//! | A queue pair (QP) and its completion queues (CQs) | [`QueuePair`], [`SendQueue`], [`RecvQueue`] |
//! | A send work request (WR) and its scatter/gather entries (SGEs) | The methods of [`SendPermit`] |
//! | A receive WR | [`RecvBuffer`] |
//! | A work completion (WC) | [`SendCompletion`], [`Received`], [`WcStatus`] |
//! | A memory region (MR) and its remote key (rkey) | [`FastRegMr`], [`OdpMr`], [`RemoteAddr`] |
//!
//! There are no shared receive queues, no immediate data, no SEND with invalidate and no datagram
//! QPs. Everything is in the first network namespace, but for connections with another
//! [`Target::netns`] and requests for a [`cm::Service`].
//!
//! # Ownership
//!
//! Posting moves a buffer into its queue, and a WC or [`QueuePair::close`] gives it back. Each value
//! holds what it was made from, so no order of drops is wrong. `docs/safety.md` has the whole
//! argument.
//!
//! # Contexts
//!
//! A method that sleeps says so, or takes allocation flags. The queues' methods never sleep, and may
//! be called under a spinlock or in a softirq. Nothing may be called with interrupts off.
//!
//! A type whose drop sleeps says so. Any other may be dropped in any of those contexts, and a
//! teardown that must sleep then runs in a worker. A method called `close` does it at once instead.
//!
//! # Lock order
//!
//! An earlier lock is taken before a later one:
//!
//! 1. The registry's mutex, under which [`DeviceEvents`] is called.
//! 2. The mutex of a client's `ListenTable`.
//! 3. The mutex of a [`cm::IwarpPort`].
//! 4. The CMs' own mutexes, under which their handlers run.
//! 5. The mutex of a client's `IdTable`.
//! 6. A protocol's own spinlocks, such as those around its queues.
//! 7. The spinlocks of a `RequestQueue`, an `EventQueue`, a `QpStatus`, a chunk pool's shards and
//!    a client's PDs. None of them is held while another is taken. The only code of a protocol
//!    that runs under one is [`cm::Wake`], which must only schedule.
//!
//! The mutex that lets one rxe QP be reset at a time is taken with none of 4 to 7 held.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    clippy::indexing_slicing
)]

mod atomic;
pub mod blocking;
mod chunk_pool;
mod client;
pub mod cm;
mod connection;
mod cq;
mod debugfs;
mod device;
mod device_attr;
mod dma;
mod mr;
mod poll_mode;
mod qp;
mod qp_status;
mod queue_pair;
mod quirks;
mod reason;
mod recv;
mod recv_buffer;
mod recv_pool;
mod send;
mod sg_list;
mod testing;
mod verbs;
mod wc;
mod work_queue;
mod workarounds;
mod wr;

pub use atomic::Atomic;
pub use chunk_pool::{ChunkList, PoolChunk};
pub use client::handle::ClientHandle;
pub use client::{Client, DeviceEvents};
pub use connection::{
    Acceptor, Connection, ConnectionInfo, Phase, Protocol, Queues, Rejection, Stopped, Target,
    Timeouts, Worker, WorkerHandle,
};
pub use device::Device;
pub use device_attr::DeviceAttr;
pub use mr::fast_reg::{Coherence, FastRegMr};
pub use mr::odp::{Lkey, OdpMr};
pub use mr::{Access, RemoteAddr};
pub use poll_mode::PollMode;
#[doc(inline)]
pub use portable::poll::{Next, Polled, BATCH};
pub use qp::Config;
pub use qp_status::{QpError, QpEvent};
pub use queue_pair::{Poll, QueuePair};
pub use reason::{DropReason, ErrorDetail};
pub use recv::RecvQueue;
pub use recv_buffer::{Received, RecvBuffer};
pub use recv_pool::{RecvLayout, RecvPool};
pub use send::{
    Body, Local, MrPermit, RdmaRw, SendCompletion, SendFlags, SendPermit, SendQueue, HEAD_CAPACITY,
};
pub use wc::WcStatus;
pub use wr::Direction;

use kernel::prelude::*;

module! {
    type: Layer,
    name: "rdma_ulp",
    description: "Safe Rust layer for protocols over RDMA",
    license: "GPL",
}

struct Layer {
    _files: debugfs::Files,
    _registration: client::Registration,
}

impl kernel::Module for Layer {
    fn init(_: &'static ThisModule) -> Result<Self> {
        Ok(Self {
            // SAFETY: `init` runs once, and before any module that depends on this one.
            _registration: unsafe { client::Registration::new() }?,
            // Last, since an open file would not keep a module whose `init` fails.
            _files: debugfs::Files::new()?,
        })
    }
}
