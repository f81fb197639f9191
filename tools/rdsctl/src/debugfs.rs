// SPDX-License-Identifier: GPL-2.0

//! The Rust module's files in debugfs.

use std::collections::BTreeMap;
use std::net::IpAddr;

pub const CONNECTIONS: &str = "/sys/kernel/debug/rds_rdma/connections";
pub const DEVICES: &str = "/sys/kernel/debug/rdma_ulp/devices";
pub const RESET: &str = "/sys/kernel/debug/rds_rdma/reset";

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

/// The local and the remote address.
pub fn ends(details: &Details) -> Option<(IpAddr, IpAddr)> {
    let address = |key: &str| {
        let unscoped = details.get(key)?.split('%').next()?;
        Some(unscoped.parse::<IpAddr>().ok()?.to_canonical())
    };
    address("local").zip(address("remote"))
}

/// Whether `details` are of this connection. A `tos` of `None` matches any.
pub fn describes(details: &Details, local: IpAddr, remote: IpAddr, tos: Option<u8>) -> bool {
    ends(details) == Some((local, remote))
        && tos.is_none_or(|tos| details.get("tos") == Some(&tos.to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_match_however_they_are_spelt() {
        let all = parse("local=::ffff:192.0.2.1 remote=fe80:0::2%3 tos=4 state=up\n");
        let (local, remote) = ("192.0.2.1".parse().unwrap(), "fe80::2".parse().unwrap());
        assert!(describes(&all[0], local, remote, Some(4)));
        assert!(describes(&all[0], local, remote, None));
        assert!(!describes(&all[0], local, remote, Some(0)));
        assert!(!describes(&all[0], remote, local, None));
    }
}
