// SPDX-License-Identifier: GPL-2.0

//! The connections of either `rds_rdma`, with what both can tell of them.

use crate::endpoint;
use crate::netlink::rds;
use anyhow::{Context, Result};
use rds_socket::info;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

/// The core's name for `rds_rdma`, whatever the fabric.
const RDMA: &str = "infiniband";

/// What tells one connection from every other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Key {
    pub local: IpAddr,
    pub remote: IpAddr,
    /// The core leaves it out for IPv6.
    pub tos: Option<u8>,
    pub scope: u32,
    pub passive: bool,
}

#[derive(Clone, Debug)]
pub struct Lane {
    pub up: bool,
    /// A program's message is queued or unacknowledged.
    pub waiting: bool,
    /// `None` with the C module.
    pub details: Option<rds::Connection>,
}

pub type Lanes = BTreeMap<Key, Lane>;

pub fn from_module(connections: Vec<rds::Connection>) -> Lanes {
    let entry = |it: rds::Connection| {
        let key = Key {
            local: it.local,
            remote: it.remote,
            tos: Some(it.tos),
            scope: it.scope,
            passive: it.passive,
        };
        let lane = Lane {
            up: it.state == rds::State::Up,
            waiting: it.waiting,
            details: Some(it),
        };
        (key, lane)
    };
    connections.into_iter().map(entry).collect()
}

/// Connections that the core lists alike become one, which is up if they all are.
pub fn from_core(connections: &[info::Connection], outgoing: &[info::Outgoing]) -> Lanes {
    // Port 0 is the core's own. Nobody waits for its pongs.
    let waiting: BTreeSet<_> = outgoing
        .iter()
        .filter(|it| it.local_port != 0)
        .map(|it| (it.local, it.remote, it.local.is_ipv4().then_some(it.tos)))
        .collect();
    let mut lanes = Lanes::new();
    for it in connections.iter().filter(|it| it.transport == RDMA) {
        let key = Key {
            local: it.local,
            remote: it.remote,
            tos: it.tos,
            scope: 0,
            passive: false,
        };
        let lane = lanes.entry(key).or_insert(Lane {
            up: true,
            waiting: waiting.contains(&(it.local, it.remote, it.tos)),
            details: None,
        });
        lane.up &= it.state == info::State::Up;
    }
    lanes
}

pub fn read() -> Result<Lanes> {
    if let Some(connections) = rds::connections()? {
        return Ok(from_module(connections));
    }
    let socket = endpoint::unbound()?;
    let connections = info::connections(&socket).context("cannot list the connections")?;
    let outgoing = info::outgoing(&socket).context("cannot list the queued messages")?;
    Ok(from_core(&connections, &outgoing))
}

#[cfg(test)]
mod tests {
    use super::*;
    use info::State::{Connecting, Down, Up};

    fn listed(address: &str, tos: Option<u8>, state: info::State) -> info::Connection {
        info::Connection {
            local: address.parse().unwrap(),
            remote: address.parse().unwrap(),
            tos,
            transport: RDMA.into(),
            state,
            next_sent: 1,
            next_received: 1,
        }
    }

    fn message(address: &str, tos: u8, local_port: u16) -> info::Outgoing {
        info::Outgoing {
            local: address.parse().unwrap(),
            remote: address.parse().unwrap(),
            tos,
            local_port,
        }
    }

    #[test]
    fn the_cores_lists_are_joined_by_lane_without_pongs_or_tcp() {
        let mut tcp = listed("192.0.2.1", Some(0), Down);
        tcp.transport = "tcp".into();
        let connections = [
            tcp,
            listed("192.0.2.1", Some(0), Up),
            listed("192.0.2.1", Some(1), Down),
            listed("192.0.2.1", Some(2), Connecting),
            listed("2001:db8::1", None, Down),
            listed("2001:db8::1", None, Up),
        ];
        let outgoing = [
            message("192.0.2.1", 1, 0),
            message("192.0.2.1", 2, 4000),
            message("2001:db8::1", 5, 4000),
        ];
        let lanes = from_core(&connections, &outgoing);
        let found = lanes.iter().map(|(key, it)| (key.tos, it.up, it.waiting));
        let expected = [
            (Some(0), true, false),
            (Some(1), false, false),
            (Some(2), false, true),
            (None, false, true),
        ];
        assert_eq!(found.collect::<Vec<_>>(), expected);
    }
}
