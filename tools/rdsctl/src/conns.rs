// SPDX-License-Identifier: GPL-2.0

//! `rdsctl conns`.

use crate::debugfs::{self, Details};
use crate::{endpoint, output};
use anyhow::{Context, Result};
use rds_socket::info::{self, State};
use serde::Serialize;
use std::net::IpAddr;

/// The core's name for `rds_rdma`, whatever the fabric.
const RDMA: &str = "infiniband";

#[derive(Serialize)]
struct Connection {
    local: IpAddr,
    remote: IpAddr,
    tos: Option<u8>,
    transport: String,
    state: &'static str,
    next_sent: u64,
    next_received: u64,
    details: Details,
}

fn join(listed: info::Connection, unclaimed: &mut Vec<Details>) -> Connection {
    let rdma = listed.transport == RDMA;
    let own =
        |it: &Details| rdma && debugfs::describes(it, listed.local, listed.remote, listed.tos);
    let details = match unclaimed.iter().position(own) {
        Some(index) => unclaimed.remove(index),
        None => Details::new(),
    };
    Connection {
        local: listed.local,
        remote: listed.remote,
        tos: listed.tos,
        transport: if rdma {
            "rdma".into()
        } else {
            listed.transport
        },
        state: match listed.state {
            State::Down => "down",
            State::Connecting => "connecting",
            State::Up => "up",
        },
        next_sent: listed.next_sent,
        next_received: listed.next_received,
        details,
    }
}

fn row(connection: &Connection) -> [String; 10] {
    let detail = |key: &str| connection.details.get(key).map_or("-", |it| it).to_owned();
    [
        connection.local.to_string(),
        connection.remote.to_string(),
        connection
            .tos
            .map_or_else(|| detail("tos"), |tos| tos.to_string()),
        connection.transport.clone(),
        connection.state.into(),
        connection.next_sent.to_string(),
        connection.next_received.to_string(),
        detail("device"),
        detail("drops"),
        detail("last_drop"),
    ]
}

pub fn run(json: bool) -> Result<()> {
    let listed = info::connections(&endpoint::unbound()?).context("cannot list the connections")?;
    // The C module has no such file, and only root can read ours.
    let mut details =
        debugfs::parse(&std::fs::read_to_string(debugfs::CONNECTIONS).unwrap_or_default());
    let mut all: Vec<_> = listed
        .into_iter()
        .map(|it| join(it, &mut details))
        .collect();
    all.sort_by_key(|it| (it.local, it.remote, it.tos));
    if json {
        return output::json(&all);
    }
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
    output::line(output::table(heading, all.iter().map(row)))
}
