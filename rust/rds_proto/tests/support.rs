// SPDX-License-Identifier: GPL-2.0

//! What the tests share.

use proptest::test_runner::{Config, RngSeed};
use rds_proto::credits::{Credits, Word};
use rds_proto::handshake::{Lane, Terms};
use rds_proto::header::Header;
use rds_proto::private_data::{Features, Version};
use rds_proto::BASE_FRAGMENT;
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

pub fn lane(local: &str, remote: &str) -> Lane {
    Lane {
        local: local.parse().unwrap(),
        remote: remote.parse().unwrap(),
        tos: 0,
    }
}

pub fn low() -> Lane {
    lane("192.0.2.1", "192.0.2.2")
}

pub fn high() -> Lane {
    lane("192.0.2.2", "192.0.2.1")
}

/// Terms without flow control.
pub fn terms(features: Features) -> Terms {
    Terms {
        version: Version::V4_1,
        fragment: BASE_FRAGMENT,
        extended: features != Features::NONE,
        features,
        send_credits: None,
        grants: false,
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

#[derive(Default)]
pub struct PlainWord(Cell<u64>);

impl Word for PlainWord {
    fn load(&self) -> u64 {
        self.0.get()
    }

    fn store(&self, value: u64) {
        self.0.set(value);
    }

    fn compare_exchange(&self, old: u64, new: u64) -> Result<(), u64> {
        assert_eq!(self.0.replace(new), old);
        Ok(())
    }
}

/// Credits where the peer allows `send` frames and has been allowed `granted`.
pub fn credits_in<W: Word>(word: W, send: Option<u16>, granted: Option<u16>) -> Credits<W> {
    let terms = Terms {
        send_credits: send,
        grants: granted.is_some(),
        ..terms(Features::NONE)
    };
    let credits = Credits::new(word);
    credits.reset(&terms, granted.unwrap_or(1000));
    credits
}

pub fn credits(send: Option<u16>, granted: Option<u16>) -> Credits<PlainWord> {
    credits_in(PlainWord::default(), send, granted)
}
