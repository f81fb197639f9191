// SPDX-License-Identifier: GPL-2.0

//! The host tests of the `wire` crate. Every random choice is seeded.

mod beacon;
mod credits;
mod credits_loom;
mod frame;
mod handshake;
mod header;
mod job_loom;
mod mainline;
mod names;
mod outbound;
mod pack;
mod private_data;
mod race;
mod ring;
mod sdp_formats;
mod sdp_simulation;
mod simulation;
mod support;
mod watchdog;
mod window;
