// SPDX-License-Identifier: GPL-2.0

//! What `sdp-run`, its supervisor and its preload library share.

#![forbid(unsafe_code)]

pub mod log;
pub mod marker;
pub mod program;
pub mod rules;
pub mod settings;
pub mod socket;

/// The file name of the preload library.
pub const LIBRARY: &str = "libsdp_preload.so";
/// `sdp-run --launch PATH ARGV0 ARGV1...` executes a program under a supervisor, with the settings
/// that are in the environment. The library puts this in the place of a program that bypasses it.
pub const LAUNCH: &std::ffi::CStr = c"--launch";
