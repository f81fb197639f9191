// SPDX-License-Identifier: GPL-2.0

//! The host tests of the `sdp_proto` crate. Every random choice is seeded.

mod formats;
mod simulation;
