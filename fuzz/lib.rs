// SPDX-License-Identifier: GPL-2.0

//! The bodies of the fuzz targets.
//!
//! Each `check` hands any bytes to a parser, panics if what comes out could mislead the module, and
//! returns the parser's verdict.

pub mod frames;
pub mod handshake;
pub mod packs;
pub mod sdp_frames;
pub mod sdp_hello;
pub mod sdp_offer;
