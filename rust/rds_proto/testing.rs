// SPDX-License-Identifier: GPL-2.0

//! What the unit tests share.

pub mod mainline;

use crate::atomic::Word;
use crate::credits::Credits;
use crate::handshake::{ConnKey, Negotiated};
use crate::header::Header;
use crate::private_data::{Features, Version};
use crate::BASE_FRAGMENT;
use proptest::test_runner::{Config, RngSeed};
use std::cell::Cell;

pub fn seeded() -> Config {
    Config {
        rng_seed: RngSeed::Fixed(18634),
        failure_persistence: None,
        ..Config::default()
    }
}

/// Bytes from hexadecimal digits, with any spacing.
pub fn hex(text: &str) -> Vec<u8> {
    let digits: Vec<_> = text
        .chars()
        .filter(|c| !c.is_whitespace())
        .map(|c| c.to_digit(16).unwrap() as u8)
        .collect();
    digits.chunks(2).map(|d| (d[0] << 4) | d[1]).collect()
}

pub fn conn_key(local: &str, remote: &str) -> ConnKey {
    ConnKey {
        local: local.parse().unwrap(),
        remote: remote.parse().unwrap(),
        tos: 0,
    }
}

pub fn low() -> ConnKey {
    conn_key("192.0.2.1", "192.0.2.2")
}

pub fn high() -> ConnKey {
    conn_key("192.0.2.2", "192.0.2.1")
}

/// Negotiated without flow control.
pub fn terms(features: Features) -> Negotiated {
    Negotiated {
        version: Version::V4_1,
        fragment: BASE_FRAGMENT,
        extended: features != Features::NONE,
        features,
        send_credits: None,
        grants: false,
        may_discard: false,
    }
}

/// Extensions off, and every subset of them.
pub fn every_extension_setting() -> impl Iterator<Item = Option<Features>> {
    let subsets = (0..=Features::ALL.bits()).map(Features::from_bits);
    [None].into_iter().chain(subsets.map(Some))
}

pub fn message(sequence: u64, len: usize) -> Header {
    let mut header = Header::default();
    header.sequence = sequence.into();
    header.len = (len as u32).into();
    header.source_port = 0x1001.into();
    header.destination_port = 0x2002.into();
    header
}

pub fn flagged(mut header: Header, flags: u8) -> Header {
    header.flags = flags;
    header
}

/// Credits where the peer allows `send` frames and has been allowed `granted`.
pub fn credits_in<W: Word>(word: W, send: Option<u16>, granted: Option<u16>) -> Credits<W> {
    let terms = Negotiated {
        send_credits: send,
        grants: granted.is_some(),
        ..terms(Features::NONE)
    };
    let credits = Credits::new(word);
    credits.reset(&terms, granted.unwrap_or(1000));
    credits
}

pub fn credits(send: Option<u16>, granted: Option<u16>) -> Credits<Cell<u64>> {
    credits_in(Cell::new(0), send, granted)
}
