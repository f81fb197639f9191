// SPDX-License-Identifier: GPL-2.0

//! `rdsctl conns`.

use crate::debugfs::{self, Details};
use crate::{endpoint, output, sdp};
use anyhow::{Context, Result};
use rds_socket::info::{self, State};
use serde::Serialize;
use std::collections::BTreeMap;
use std::net::IpAddr;

/// The core's name for `rds_rdma`, whatever the fabric.
const RDMA: &str = "infiniband";

#[derive(Serialize)]
struct Connection {
    local: IpAddr,
    remote: IpAddr,
    tos: Option<u8>,
    transport: String,
    state: String,
    next_sent: Option<u64>,
    next_received: Option<u64>,
    details: Details,
}

impl From<&info::Connection> for Connection {
    fn from(listed: &info::Connection) -> Self {
        let transport = match listed.transport.as_str() {
            RDMA => "rdma",
            other => other,
        };
        let state = match listed.state {
            State::Down => "down",
            State::Connecting => "connecting",
            State::Up => "up",
        };
        Self {
            local: listed.local,
            remote: listed.remote,
            tos: listed.tos,
            transport: transport.into(),
            state: state.into(),
            next_sent: Some(listed.next_sent),
            next_received: Some(listed.next_received),
            details: Details::new(),
        }
    }
}

/// Gives each connection that the core lists what the module says of it.
fn join(listed: &[info::Connection], details: Vec<Details>) -> Vec<Connection> {
    let mut unclaimed: BTreeMap<_, Vec<Details>> = BTreeMap::new();
    for line in details {
        unclaimed
            .entry(debugfs::ends(&line))
            .or_default()
            .push(line);
    }
    let mut lookalikes: BTreeMap<_, usize> = BTreeMap::new();
    for it in listed.iter().filter(|it| it.transport == RDMA) {
        *lookalikes.entry((it.local, it.remote, it.tos)).or_default() += 1;
    }
    let mut claim = |it: &info::Connection| {
        let lines = unclaimed.get_mut(&Some((it.local, it.remote)));
        let lines = lines.filter(|_| it.transport == RDMA)?;
        let own = |line: &Details| debugfs::describes(line, it.local, it.remote, it.tos);
        Some(lines.remove(lines.iter().position(own)?))
    };
    let joined = listed.iter().map(|it| {
        let mut connection = Connection::from(it);
        let Some(details) = claim(it) else {
            return connection;
        };
        // The core lists IPv6 connections without their type of service, and the two ends of a
        // connection to oneself alike. What it says of one may then be of another.
        if lookalikes[&(it.local, it.remote, it.tos)] > 1 {
            (connection.next_sent, connection.next_received) = (None, None);
            connection.state = details.get("state").cloned().unwrap_or_default();
        }
        connection.tos = details.get("tos").and_then(|tos| tos.parse().ok());
        connection.details = details;
        connection
    });
    let mut all: Vec<_> = joined.collect();
    all.sort_by_key(|it| (it.local, it.remote, it.tos));
    all
}

fn cell(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |it| it.to_string())
}

fn row(connection: &Connection) -> [String; 10] {
    let detail = |key: &str| cell(connection.details.get(key));
    [
        connection.local.to_string(),
        connection.remote.to_string(),
        cell(connection.tos),
        connection.transport.clone(),
        connection.state.clone(),
        cell(connection.next_sent),
        cell(connection.next_received),
        detail("device"),
        detail("drops"),
        detail("last_drop"),
    ]
}

fn connections() -> Result<Vec<Connection>> {
    let listed = info::connections(&endpoint::unbound()?).context("cannot list the connections")?;
    // The C module has no such file, and only root can read ours.
    let details = std::fs::read_to_string(debugfs::CONNECTIONS).unwrap_or_default();
    Ok(join(&listed, debugfs::parse(&details)))
}

fn table(all: &[Connection]) -> String {
    let heading = [
        "LOCAL",
        "REMOTE",
        "TOS",
        "TRANSPORT",
        "STATE",
        "NEXT-TX",
        "NEXT-RX",
        "DEVICE",
        "DROPS",
        "LAST-DROP",
    ];
    output::table(heading, all.iter().map(row))
}

#[derive(Serialize)]
#[serde(untagged)]
enum Entry<'a> {
    Rds(&'a Connection),
    Sdp(&'a sdp::Socket),
    Tcp(&'a sdp::TcpConnection),
}

pub fn run(json: bool) -> Result<()> {
    let (rds, sdp) = sdp::either(connections(), sdp::sockets())?;
    if sdp.is_none() && sdp::loaded() {
        eprintln!("rdsctl: SDP's sockets are left out, as they need root and debugfs");
    }
    let tcp = sdp::tcp_connections();
    if json {
        let rds = rds.iter().flatten().map(Entry::Rds);
        let sdp = sdp.iter().flatten().map(Entry::Sdp);
        let all: Vec<_> = rds.chain(sdp).chain(tcp.iter().map(Entry::Tcp)).collect();
        return output::json(&all);
    }
    let tables = [
        rds.as_deref().map(table),
        sdp.as_deref().map(sdp::table),
        (!tcp.is_empty()).then(|| sdp::tcp_table(&tcp)),
    ];
    output::line(
        tables
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
            .join("\n\n"),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed(local: &str, remote: &str, tos: Option<u8>, transport: &str) -> info::Connection {
        info::Connection {
            local: local.parse().unwrap(),
            remote: remote.parse().unwrap(),
            tos,
            transport: transport.into(),
            state: State::Up,
            next_sent: 7,
            next_received: 9,
        }
    }

    fn rows(listed: &[info::Connection], details: &str) -> Vec<String> {
        let all = join(listed, debugfs::parse(details));
        all.iter().map(|it| row(it)[2..].join(" ")).collect()
    }

    #[test]
    fn details_go_to_their_own_lane_and_transport() {
        let lanes = [(4, RDMA), (0, "tcp"), (0, RDMA)]
            .map(|(tos, transport)| listed("192.0.2.1", "192.0.2.2", Some(tos), transport));
        let details = "local=192.0.2.1 remote=192.0.2.2 tos=0 device=rxe0 drops=0 last_drop=none
            local=192.0.2.1 remote=192.0.2.2 tos=4 device=rxe0 drops=2 last_drop=bad_ack";
        let expected = [
            "0 tcp up 7 9 - - -",
            "0 rdma up 7 9 rxe0 0 none",
            "4 rdma up 7 9 rxe0 2 bad_ack",
        ];
        assert_eq!(rows(&lanes, details), expected);
    }

    #[test]
    fn ipv6_lanes_never_show_the_numbers_of_another() {
        let lane = listed("2001:db8::1", "2001:db8::2", None, RDMA);
        let details = "local=2001:db8::1 remote=2001:db8::2 tos=3 state=up
            local=2001:db8::1 remote=2001:db8::2 tos=1 state=down";
        let lanes = [lane.clone(), lane];
        assert_eq!(rows(&lanes[..1], details), ["3 rdma up 7 9 - - -"]);
        assert_eq!(
            rows(&lanes, details),
            ["1 rdma down - - - - -", "3 rdma up - - - - -"]
        );
        assert_eq!(rows(&lanes, ""), ["- rdma up 7 9 - - -"; 2]);
    }
}
