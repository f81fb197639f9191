// SPDX-License-Identifier: GPL-2.0

//! What the `kernel` crate lacks and a network protocol needs.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    clippy::indexing_slicing
)]

pub mod bytes;
pub mod chunk;
pub mod counters;
pub mod debugfs;
pub mod drop_queue;
pub mod fifo;
pub mod job;
pub mod lock;
pub mod memory;
pub mod netlink;
pub mod netns;
pub mod once;
pub mod owner;
pub mod param;
pub mod percpu_counter;
pub mod pernet;
pub mod pinned;
pub mod ratelimit;
pub mod shrinker;
pub mod stats;
pub mod sysctl;
pub mod system;
pub mod tcp_port;
#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
mod test_support;
pub mod thread;
mod trace;
pub mod user;
pub mod wait_queue;

pub use portable::{named_either, named_enum, names::Named};
