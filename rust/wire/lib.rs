// SPDX-License-Identifier: GPL-2.0

//! Wire formats, and every protocol decision that needs no kernel.
//!
//! The kernel build and `cargo test` compile these same files. `docs/wire.md` gives the formats.

// Kbuild adds `no_std` by itself.
#![cfg_attr(not(CONFIG_RUST), no_std)]
#![forbid(unsafe_code)]
#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    clippy::indexing_slicing,
    clippy::arithmetic_side_effects
)]

pub mod beacon;
pub mod names;
pub mod rds;
pub mod ring;
pub mod sdp;
pub mod watchdog;
