// SPDX-License-Identifier: GPL-2.0

//! A safe binding of `sdp.ko`'s TCP upper-layer protocol (ULP), which moves a connection's bytes
//! onto RDMA. Nothing here allocates.

#![deny(unsafe_code)]

mod ffi;

pub use ffi::{option, set_option};

use libc::c_int;
use std::ffi::CStr;
use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

const SOL_SDP: c_int = 1027;
const SDP_STATUS: c_int = 2;
const SDP_OFFER_TIMEOUT: c_int = 3;
const SDP_STAY: c_int = 4;

/// Sets the ULP on a TCP socket that is not connected.
///
/// Fails with `ENOENT` without the module, and with `EEXIST` if the socket has a ULP.
pub fn attach(socket: impl AsFd) -> io::Result<()> {
    set_option(socket, libc::IPPROTO_TCP, libc::TCP_ULP, b"sdp")
}

/// Sets how long an offer of an RDMA connection waits for its answer.
pub fn set_offer_timeout(socket: impl AsFd, limit: Duration) -> io::Result<()> {
    let ms = c_int::try_from(limit.as_millis()).unwrap_or(c_int::MAX);
    set_option(socket, SOL_SDP, SDP_OFFER_TIMEOUT, &ms.to_ne_bytes())
}

/// Keeps a socket that has the ULP on TCP, and the connections that it accepts.
pub fn stay_on_tcp(socket: impl AsFd) -> io::Result<()> {
    set_option(socket, SOL_SDP, SDP_STAY, &1i32.to_ne_bytes())
}

/// Which way a connection goes, and has gone.
#[derive(Clone, Copy, Debug)]
pub struct Status {
    /// Bytes sent by RDMA.
    pub sent: u64,
    /// Bytes received by RDMA.
    pub received: u64,
    /// How often it has got an RDMA connection.
    pub moves: u32,
    /// How often it has given one up.
    pub returns: u32,
    /// Whether it sends by RDMA now.
    pub sending: bool,
    /// Whether it receives by RDMA now.
    pub receiving: bool,
    why: [u8; 30],
}

impl Status {
    /// Fails on a socket without the ULP.
    pub fn of(socket: impl AsFd) -> io::Result<Self> {
        option(socket, SOL_SDP, SDP_STATUS).map(Self::from)
    }

    /// The kernel's word for why it is on TCP, or `None` while it has an RDMA connection.
    pub fn why(&self) -> Option<&str> {
        let word = CStr::from_bytes_until_nul(&self.why).map_or(&self.why[..], CStr::to_bytes);
        (word != b"none").then(|| std::str::from_utf8(word).unwrap_or("unknown"))
    }
}

impl From<[u8; 56]> for Status {
    fn from(raw: [u8; 56]) -> Self {
        fn field<const N: usize>(raw: &[u8], offset: usize) -> [u8; N] {
            std::array::from_fn(|index| raw[offset + index])
        }
        Self {
            sent: u64::from_ne_bytes(field(&raw, 0)),
            received: u64::from_ne_bytes(field(&raw, 8)),
            moves: u32::from_ne_bytes(field(&raw, 16)),
            returns: u32::from_ne_bytes(field(&raw, 20)),
            sending: raw[24] != 0,
            receiving: raw[25] != 0,
            why: field(&raw, 26),
        }
    }
}
