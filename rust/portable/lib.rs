// SPDX-License-Identifier: GPL-2.0

//! The parts of the RDMA layer that need no kernel.
//!
//! Kbuild and `cargo test` compile these same files, so a protocol's engine can use them too.

// Kbuild adds `no_std` by itself.
#![cfg_attr(not(any(CONFIG_RUST, test)), no_std)]
#![forbid(unsafe_code)]
#![cfg_attr(
    not(test),
    deny(
        clippy::unwrap_used,
        clippy::expect_used,
        clippy::panic,
        clippy::indexing_slicing,
        clippy::arithmetic_side_effects
    )
)]

pub mod job_state;
pub mod names;
pub mod poll;
pub mod probe_mr;
pub mod ring;
