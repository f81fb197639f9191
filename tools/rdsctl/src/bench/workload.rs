// SPDX-License-Identifier: GPL-2.0

//! What a run sends.

use super::payload::{self, Check};
use anyhow::{ensure, Context, Result};
use rds_socket::MAX_MESSAGE;
use serde::{Deserialize, Serialize};
use std::ops::Range;

const MAX_SIZES: usize = 64;
const MAX_SOCKETS: u16 = 1000;
const MAX_CONNECTIONS: u16 = 256;
const MAX_BURST: u32 = 100_000;
const MAX_COUNT: u64 = 1 << 40;
/// The client keeps the time of each exchange.
const MAX_TIMED_COUNT: u64 = 10_000_000;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Pattern {
    /// The client sends as fast as it can
    Stream,
    /// Both ends send as fast as they can
    TwoWay,
    /// The server sends each message back before the client sends the next
    RoundTrip,
    /// The client registers memory and the server reads it, one at a time
    RdmaRead,
    /// The client registers memory and the server writes it, one at a time
    RdmaWrite,
    /// The client pauses for up to 2.6 s and sends a burst, which the server answers
    Burst,
}

impl Pattern {
    pub fn is_rdma(self) -> bool {
        matches!(self, Self::RdmaRead | Self::RdmaWrite)
    }
}

#[derive(Clone, Debug, clap::Args, Serialize, Deserialize)]
pub struct Workload {
    /// The shape of the traffic
    #[arg(long, value_enum, default_value = "stream")]
    pub pattern: Pattern,
    /// Bytes in a message, from 8 to 1M; of several, each message takes one at random
    #[arg(long = "size", default_value = "64", value_delimiter = ',', value_parser = parse_size)]
    pub sizes: Vec<usize>,
    /// Messages, round trips, operations or bursts to measure
    #[arg(long, default_value_t = 10_000)]
    pub count: u64,
    /// Messages in each burst, up to 100000
    #[arg(long, default_value_t = 1)]
    #[serde(default = "one")]
    pub burst: u32,
    /// Connections that a stream takes turns on, one for each type of service, up to 256
    #[arg(long, default_value_t = 1)]
    pub connections: u16,
    /// Sockets that a stream takes turns on, up to 1000; at least one for each connection is used
    #[arg(long, default_value_t = 1)]
    pub sockets: u16,
    /// How much of each message to check, beside its length and its place in the order
    #[arg(long, value_enum, default_value = "sample")]
    pub check: Check,
}

/// An older client sends no `burst`.
fn one() -> u32 {
    1
}

pub fn parse_size(text: &str) -> Result<usize> {
    let (digits, unit) = match text.char_indices().last() {
        Some((end, 'k' | 'K')) => (&text[..end], 1 << 10),
        Some((end, 'm' | 'M')) => (&text[..end], 1 << 20),
        _ => (text, 1),
    };
    let size = digits
        .parse::<usize>()
        .ok()
        .and_then(|it| it.checked_mul(unit));
    size.context("not a size such as 64, 8K or 1M")
}

impl Workload {
    /// The server calls this too, as the workload comes from the network.
    pub fn validate(&self) -> Result<()> {
        let rdma = self.pattern.is_rdma();
        let timed = rdma || matches!(self.pattern, Pattern::RoundTrip | Pattern::Burst);
        let most = if timed { MAX_TIMED_COUNT } else { MAX_COUNT };
        ensure!(
            (1..=most).contains(&self.count),
            "--count must be from 1 to {most}"
        );
        ensure!(
            (1..=MAX_SIZES).contains(&self.sizes.len()),
            "give from 1 to {MAX_SIZES} sizes"
        );
        for size in &self.sizes {
            ensure!(
                (payload::WORD..=MAX_MESSAGE).contains(size),
                "--size must be from 8 to 1M"
            );
            ensure!(
                !rdma || size % payload::WORD == 0,
                "for RDMA, --size must be a multiple of 8"
            );
        }
        ensure!(
            (1..=MAX_CONNECTIONS).contains(&self.connections),
            "--connections must be from 1 to {MAX_CONNECTIONS}"
        );
        ensure!(
            (1..=MAX_SOCKETS).contains(&self.sockets),
            "--sockets must be from 1 to {MAX_SOCKETS}"
        );
        ensure!(
            self.pattern == Pattern::Stream || self.senders() == 1,
            "only a stream can use several sockets or connections"
        );
        ensure!(
            (1..=MAX_BURST).contains(&self.burst),
            "--burst must be from 1 to {MAX_BURST}"
        );
        ensure!(
            self.pattern == Pattern::Burst || self.burst == 1,
            "--burst needs --pattern burst"
        );
        Ok(())
    }

    /// What the server sends.
    pub fn replies(&self) -> Self {
        let mut replies = self.clone();
        if self.pattern == Pattern::Burst {
            replies.sizes = vec![payload::WORD];
        }
        replies
    }

    /// The numbers of the client's messages in a part of a phase, which may count bursts.
    pub fn messages_of(&self, numbers: Range<u64>) -> Range<u64> {
        numbers.start * u64::from(self.burst)..numbers.end * u64::from(self.burst)
    }

    /// Message `n` is sent by socket `n % senders`.
    pub fn senders(&self) -> u64 {
        self.sockets.max(self.connections).into()
    }

    /// The numbers of the messages that warm up, and of those that are measured. Warming up uses
    /// every connection, and both begin at the first socket.
    pub fn phases(&self) -> [Range<u64>; 2] {
        let warm_up = (self.count / 5).max(1).next_multiple_of(self.senders());
        [0..warm_up, warm_up..warm_up + self.count]
    }

    pub fn size_of(&self, number: u64) -> usize {
        match self.sizes[..] {
            [only] => only,
            _ => self.sizes[(payload::scramble(number) >> 32) as usize % self.sizes.len()],
        }
    }

    pub fn largest(&self) -> usize {
        self.sizes.iter().copied().max().unwrap_or(0)
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use clap::Parser;

    pub fn workload(flags: &str) -> Workload {
        #[derive(Parser)]
        struct Flags {
            #[command(flatten)]
            workload: Workload,
        }
        Flags::parse_from(["test"].into_iter().chain(flags.split_whitespace())).workload
    }

    #[test]
    fn sizes_take_units() {
        assert_eq!(workload("--size 9,8K,1m").sizes, [9, 8192, 1 << 20]);
        for bad in ["", "K", "-1", "1G", "1é", "18446744073709551615M"] {
            assert!(parse_size(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn limits_are_enforced() {
        workload("--size 8,1M --connections 256 --sockets 1000")
            .validate()
            .unwrap();
        for flags in [
            "--size 7",
            "--size 1048577",
            "--count 0",
            "--count 18446744073709551615",
            "--connections 0",
            "--connections 257",
            "--sockets 1001",
            "--pattern rdma-read --size 9",
            "--pattern round-trip --sockets 2",
            "--pattern burst --burst 0",
            "--pattern burst --burst 100001",
            "--burst 2",
        ] {
            assert!(workload(flags).validate().is_err(), "{flags}");
        }
    }

    #[test]
    fn warming_up_reaches_every_connection() {
        assert_eq!(
            workload("--count 10 --connections 7").phases(),
            [0..7, 7..17]
        );
    }

    #[test]
    fn mixed_sizes_are_all_used() {
        let mixed = workload("--size 8,16,32");
        for size in [8, 16, 32] {
            let uses = (0..3000)
                .filter(|&number| mixed.size_of(number) == size)
                .count();
            assert!((900..1100).contains(&uses), "{size}: {uses}");
        }
    }
}
