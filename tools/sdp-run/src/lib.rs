// SPDX-License-Identifier: GPL-2.0

//! What `sdp-run` tells its preload library.

#![forbid(unsafe_code)]

pub mod rules;
pub mod settings;
