// SPDX-License-Identifier: GPL-2.0

//! The host tests of the `rds_proto` crate. Every random choice is seeded.

mod credits;
mod credits_loom;
mod frame;
mod handshake;
mod header;
mod mainline;
mod outbound;
mod pack;
mod private_data;
mod race;
mod simulation;
mod support;
mod watchdog;
mod window;
