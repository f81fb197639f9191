// SPDX-License-Identifier: GPL-2.0

//! A connection, written once for every protocol: the handshake, its retries and time limits, the
//! rules on who sends first, the refill of receive buffers, and the teardown.

mod acceptor;
mod drain;
mod machine;
mod pollers;
mod protocol;
mod retry;
mod stopped;
mod target;
mod worker;

pub(crate) use acceptor::Accepted;
pub use acceptor::Acceptor;
pub use machine::Connection;
pub use protocol::{ConnectionInfo, Phase, Protocol, Queues, Rejection};
pub use stopped::Stopped;
pub use target::{Target, Timeouts};
pub use worker::{Worker, WorkerHandle};
