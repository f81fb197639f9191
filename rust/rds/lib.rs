// SPDX-License-Identifier: GPL-2.0

//! The safe face of the RDS core, `rds.ko`, for a transport in its `RDS_TRANS_IB` slot.
//!
//! C header: `net/rds/rds.h`
//!
//! A transport implements [`Transport`], with [`PathOps`] and [`MrOps`], and makes a
//! [`Registration`]. The core then hands it a [`Path`] for each connection and each [`Message`] to
//! send. The transport hands the core each [`Incoming`] that it has received.
//!
//! # Contexts
//!
//! The core may sleep when it frees a message in task context, since it then dirties the user's
//! pages. So [`Path::drop_acked`] and [`Path::try_send_xmit`] are for a softirq, or for a task that
//! holds no spinlock. Dropping a [`Message`] is safe anywhere, and [`Mr::free_mr`] never sleeps.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    clippy::indexing_slicing
)]

extern crate rds_sys as sys;

mod address;
mod callbacks;
pub mod congestion;
mod counters;
mod delivery;
mod flags;
mod incoming;
mod info;
mod instance;
mod message;
mod mr;
mod mr_callbacks;
mod mr_pages;
mod path;
mod path_table;
mod registration;
mod rkey;
#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
mod testing;
mod trace;
mod traffic;
mod transport;
mod xmit_task;

pub use address::Address;
pub use counters::CoreCounter;
pub use delivery::IncomingBatch;
pub use flags::MessageFlags;
pub use incoming::Incoming;
pub use message::{AtomicOp, Message, OpPages, Operation, RdmaOp, RdmaStatus, HEADER_LEN};
pub use mr::{FreedBy, Mr, MrMemory, MrOps, OdpRange};
pub use mr_pages::{MrPages, SgPages};
pub use path::{Path, PathId, PathOps, State};
pub use registration::{Handle, Registration};
pub use rkey::{Rkey, RkeySet};
pub use trace::{Queue, Tracer};
pub use traffic::{Backlog, Traffic};
pub use transport::{ConnectionInfo, Payload, Position, Transport};
pub use xmit_task::caller_may_be_sending;
