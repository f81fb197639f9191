// SPDX-License-Identifier: GPL-2.0

//! The Rust module's files in debugfs.

use std::collections::BTreeMap;

pub const DEVICES: &str = "/sys/kernel/debug/rdma_ulp/devices";

/// The `key=value` words of one connection.
pub type Details = BTreeMap<String, String>;

pub fn parse(text: &str) -> Vec<Details> {
    let pairs = |line: &str| {
        let words = line
            .split_whitespace()
            .filter_map(|word| word.split_once('='));
        words
            .map(|(key, value)| (key.into(), value.into()))
            .collect()
    };
    text.lines().map(pairs).collect()
}
