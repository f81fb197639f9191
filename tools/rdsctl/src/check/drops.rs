// SPDX-License-Identifier: GPL-2.0

//! Whether the RDS connection was dropped. RDS remakes it and sends again, so no socket can tell.

use super::failure::{Failure, OrFail, Result};
use crate::netlink::rds;
use rds_socket::{info, Socket};
use serde::{Deserialize, Serialize};
use std::net::IpAddr;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Drops {
    /// Of the connection under test, with the Rust module.
    connection: Option<u64>,
    /// Of all the host's connections, and of its attempts at them.
    host: u64,
}

impl Drops {
    pub fn read(local: IpAddr, peer: IpAddr, tos: u8) -> Result<Self> {
        let all = rds::connections().map_err(|error| Failure::new(format!("{error:#}")))?;
        // A connection to oneself has two halves.
        let connection = (all.iter().flatten())
            .filter(|it| it.is(local, peer, Some(tos)))
            .map(rds::Connection::drops)
            .reduce(u64::wrapping_add);
        let counters = Socket::unbound()
            .and_then(|socket| info::counters(&socket))
            .or_fail("cannot read the counters")?;
        match counters.iter().find(|(name, _)| name == "conn_reset") {
            Some(&(_, host)) => Ok(Self { connection, host }),
            None => Err(Failure::new("the kernel has no counter conn_reset")),
        }
    }
}

/// Takes the counts of both hosts.
pub fn expect_none(before: [Drops; 2], after: [Drops; 2]) -> Result {
    let hosts = || before.iter().zip(&after);
    let exact = hosts().filter_map(|(old, new)| Some(old.connection? != new.connection?));
    match exact.max() {
        Some(true) => Err(Failure::new("the connection was dropped")),
        // A connection that is remade counts at both ends.
        None if hosts().all(|(old, new)| old.host != new.host) => Err(Failure::new(
            "a connection was dropped on both hosts; the C module cannot tell if it was another",
        )),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether these rises in each host's counts are taken for a drop.
    fn is_drop(rises: [(Option<u64>, u64); 2]) -> bool {
        let after = rises.map(|(connection, host)| Drops { connection, host });
        let before = after.map(|it| Drops {
            connection: it.connection.and(Some(0)),
            host: 0,
        });
        expect_none(before, after).is_err()
    }

    #[test]
    fn the_rust_module_on_either_host_decides() {
        assert!(is_drop([(None, 0), (Some(1), 1)]));
        assert!(is_drop([(Some(1), 1), (Some(0), 0)]));
        assert!(!is_drop([(None, 5), (Some(0), 5)]));
    }

    #[test]
    fn without_it_both_hosts_must_have_counted_one() {
        assert!(is_drop([(None, 1), (None, 1)]));
        assert!(!is_drop([(None, 3), (None, 0)]));
    }
}
