// SPDX-License-Identifier: GPL-2.0

//! `rdsctl conns`.

use crate::debugfs::Details;
use crate::netlink::rds;
use crate::{endpoint, output, sdp};
use anyhow::{Context, Result};
use rds_socket::info::{self, State};
use serde::Serialize;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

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
    #[serde(flatten)]
    module: Option<FromModule>,
}

/// What only the Rust module tells.
#[derive(Serialize)]
struct FromModule {
    drops: u64,
    failed_attempts: u64,
    #[serde(flatten)]
    connection: rds::Connection,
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
            module: None,
        }
    }
}

/// Gives each connection that the core lists what the module says of it.
fn join(listed: &[info::Connection], known: Vec<rds::Connection>) -> Vec<Connection> {
    let mut unclaimed: BTreeMap<_, Vec<rds::Connection>> = BTreeMap::new();
    for it in known {
        unclaimed.entry((it.local, it.remote)).or_default().push(it);
    }
    let mut lookalikes: BTreeMap<_, usize> = BTreeMap::new();
    for it in listed.iter().filter(|it| it.transport == RDMA) {
        *lookalikes.entry((it.local, it.remote, it.tos)).or_default() += 1;
    }
    let mut claim = |it: &info::Connection| {
        let lanes = unclaimed.get_mut(&(it.local, it.remote));
        let lanes = lanes.filter(|_| it.transport == RDMA)?;
        let own = |lane: &rds::Connection| lane.is(it.local, it.remote, it.tos);
        Some(lanes.remove(lanes.iter().position(own)?))
    };
    let joined = listed.iter().map(|it| {
        let mut connection = Connection::from(it);
        let Some(known) = claim(it) else {
            return connection;
        };
        // The core lists IPv6 connections without their type of service, and the two ends of a
        // connection to oneself alike. What it says of one may then be of another.
        if lookalikes[&(it.local, it.remote, it.tos)] > 1 {
            (connection.next_sent, connection.next_received) = (None, None);
        }
        connection.state = known.state.name().into();
        connection.tos = Some(known.tos);
        connection.details = known.details();
        connection.module = Some(FromModule {
            drops: known.drops(),
            failed_attempts: known.failed_attempts(),
            connection: known,
        });
        connection
    });
    let mut all: Vec<_> = joined.collect();
    all.sort_by_key(|it| (it.local, it.remote, it.tos));
    all
}

fn cell(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |it| it.to_string())
}

fn row(connection: &Connection) -> [String; 12] {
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
        detail("failed_attempts"),
        detail("last_failed_attempt"),
    ]
}

fn connections() -> Result<Vec<Connection>> {
    let listed = info::connections(&endpoint::unbound()?).context("cannot list the connections")?;
    Ok(join(&listed, rds::connections()?.unwrap_or_default()))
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
        "FAILED",
        "LAST-FAILED",
    ];
    output::table(heading, all.iter().map(row))
}

fn history_table(mut all: Vec<rds::Connection>) -> String {
    all.sort_by_key(|it| (it.local, it.remote, it.tos));
    let rows = all.iter().flat_map(|it| {
        it.history.iter().map(|entry| {
            [
                it.local.to_string(),
                it.remote.to_string(),
                it.tos.to_string(),
                format!("{:.3}", Duration::from_millis(entry.age_ms).as_secs_f64()),
                entry.event.describe(entry.reason.as_deref(), entry.count),
            ]
        })
    });
    output::table(["LOCAL", "REMOTE", "TOS", "SECONDS-AGO", "EVENT"], rows)
}

#[derive(Serialize)]
#[serde(untagged)]
enum Entry<'a> {
    Rds(&'a Connection),
    Sdp(&'a sdp::Socket),
    Tcp(&'a sdp::TcpConnection),
}

/// JSON always has the history.
pub fn run(history: bool, json: bool) -> Result<()> {
    if history && !json {
        let all = rds::connections()?.context(rds::ABSENT)?;
        return output::line(history_table(all));
    }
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

    fn rows(listed: &[info::Connection], known: &[rds::Connection]) -> Vec<String> {
        let all = join(listed, known.to_vec());
        all.iter().map(|it| row(it)[2..].join(" ")).collect()
    }

    fn dropped_twice() -> rds::Connection {
        let failure = |reason: &str| {
            Some(rds::Failure {
                reason: reason.into(),
                age_ms: 5,
            })
        };
        rds::Connection {
            state: rds::State::Up,
            device: Some("rxe0".into()),
            drops_by_reason: [("bad_ack".into(), 1), ("reset".into(), 1)].into(),
            failed_attempts_by_reason: [("rejected".into(), 60)].into(),
            last_drop: failure("bad_ack"),
            last_failed_attempt: failure("rejected"),
            ..rds::Connection::sample("192.0.2.1", "192.0.2.2", 4)
        }
    }

    #[test]
    fn details_go_to_their_own_lane_and_transport() {
        let lanes = [(4, RDMA), (0, "tcp"), (0, RDMA)]
            .map(|(tos, transport)| listed("192.0.2.1", "192.0.2.2", Some(tos), transport));
        let unused = rds::Connection::sample("192.0.2.1", "192.0.2.2", 0);
        let expected = [
            "0 tcp up 7 9 - - - - -",
            "0 rdma down 7 9 none 0 none 0 none",
            "4 rdma up 7 9 rxe0 2 bad_ack 60 rejected",
        ];
        assert_eq!(rows(&lanes, &[unused, dropped_twice()]), expected);
    }

    #[test]
    fn json_has_numbers_beside_the_words_of_details() {
        let lane = listed("192.0.2.1", "192.0.2.2", Some(4), RDMA);
        let json = serde_json::to_value(&join(&[lane], vec![dropped_twice()])[0]).unwrap();
        assert_eq!(json["details"]["drops"], "2");
        assert_eq!(json["drops"], 2);
        assert_eq!(json["failed_attempts_by_reason"]["rejected"], 60);
        assert_eq!(json["last_drop"]["age_ms"], 5);
    }

    #[test]
    fn ipv6_lanes_never_show_the_numbers_of_another() {
        let lane = listed("2001:db8::1", "2001:db8::2", None, RDMA);
        let mut known =
            [3, 1].map(|tos| rds::Connection::sample("2001:db8::1", "2001:db8::2", tos));
        known[0].state = rds::State::Up;
        let lanes = [lane.clone(), lane];
        assert_eq!(
            rows(&lanes[..1], &known),
            ["3 rdma up 7 9 none 0 none 0 none"]
        );
        let expected = [
            "1 rdma down - - none 0 none 0 none",
            "3 rdma up - - none 0 none 0 none",
        ];
        assert_eq!(rows(&lanes, &known), expected);
        assert_eq!(rows(&lanes, &[]), ["- rdma up 7 9 - - - - -"; 2]);
    }
}
