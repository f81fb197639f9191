// SPDX-License-Identifier: GPL-2.0

//! What `sdp.ko` shows and takes in debugfs.

use crate::debugfs::{self, Details};
use crate::output;
use anyhow::{bail, Context, Result};
use serde::Serialize;
use std::fs;
use std::path::Path;
use std::str::FromStr;

const DIRECTORY: &str = "/sys/kernel/debug/sdp";
/// What `rdsctl stats` puts before the names of its counters.
pub const PREFIX: &str = "sdp_";
pub const NOT_LOADED: &str = "sdp is not loaded: run `modprobe sdp` as root";

pub fn loaded() -> bool {
    Path::new("/sys/module/sdp").exists()
}

fn read(file: &str) -> Result<String> {
    if !loaded() {
        bail!(NOT_LOADED);
    }
    fs::read_to_string(Path::new(DIRECTORY).join(file))
        .with_context(|| format!("SDP's {file} can be read only by root, with debugfs"))
}

/// What can be had of RDS and of SDP, each `None` if it cannot be read. One of them must be.
pub fn either<R, S>(rds: Result<R>, sdp: Result<S>) -> Result<(Option<R>, Option<S>)> {
    match (rds, sdp) {
        (Err(_), Err(error)) if loaded() => Err(error),
        (Err(error), Err(_)) => Err(error),
        (rds, sdp) => Ok((rds.ok(), sdp.ok())),
    }
}

/// A listener or a connection.
#[derive(Serialize)]
pub struct Socket {
    local: String,
    remote: Option<String>,
    transport: &'static str,
    state: String,
    pub details: Details,
}

impl Socket {
    fn new(details: Details) -> Self {
        let word = |key: &str| details.get(key).cloned();
        Self {
            local: word("local").unwrap_or_default(),
            remote: word("remote").filter(|it| it != "none"),
            transport: "sdp",
            state: word("state").unwrap_or_default(),
            details,
        }
    }

    pub fn is_listener(&self) -> bool {
        self.state == "listen"
    }
}

fn parse_sockets(text: &str) -> Vec<Socket> {
    debugfs::parse(text).into_iter().map(Socket::new).collect()
}

pub fn sockets() -> Result<Vec<Socket>> {
    Ok(parse_sockets(&read("sockets")?))
}

/// Each column is a heading, and the key whose values it shows.
fn tabulate<'a, const N: usize>(
    columns: [(&str, &str); N],
    lines: impl Iterator<Item = &'a Details>,
) -> String {
    let row = |details: &Details| {
        columns.map(|(_, key)| match details.get(key).map(String::as_str) {
            None | Some("none") => "-".into(),
            Some("0") if key == "id" => "-".into(),
            Some(value) => value.into(),
        })
    };
    output::table(columns.map(|(heading, _)| heading), lines.map(row))
}

pub fn table(sockets: &[Socket]) -> String {
    let columns = [
        ("LOCAL", "local"),
        ("REMOTE", "remote"),
        ("SDP-ID", "id"),
        ("STATE", "state"),
        ("BACKLOG", "backlog"),
        ("RECV-Q", "recv_queue"),
        ("SEND-Q", "send_queue"),
        ("CREDITS", "credits"),
        ("DEVICE", "device"),
        ("LAST-DROP", "last_drop"),
    ];
    tabulate(columns, sockets.iter().map(|it| &it.details))
}

/// A TCP connection with the ULP. While it has an RDMA connection, a [`Socket`] has the same id.
#[derive(Serialize)]
pub struct TcpConnection {
    local: String,
    remote: String,
    /// Not `tcp`, which is a transport of RDS.
    transport: &'static str,
    state: &'static str,
    way: String,
    why: Option<String>,
    details: Details,
}

impl TcpConnection {
    fn new(details: Details) -> Self {
        let word = |key: &str| details.get(key).cloned();
        Self {
            local: word("local").unwrap_or_default(),
            remote: word("remote").unwrap_or_default(),
            transport: "sdp-ulp",
            state: "connected",
            way: word("way").unwrap_or_default(),
            why: word("why").filter(|it| it != "none"),
            details,
        }
    }
}

fn parse_tcp(text: &str) -> Vec<TcpConnection> {
    let lines = debugfs::parse(text).into_iter();
    lines.map(TcpConnection::new).collect()
}

/// Empty where [`sockets`] fails, which says why.
pub fn tcp_connections() -> Vec<TcpConnection> {
    parse_tcp(&read("tcp").unwrap_or_default())
}

pub fn tcp_table(connections: &[TcpConnection]) -> String {
    let columns = [
        ("TCP-LOCAL", "local"),
        ("TCP-REMOTE", "remote"),
        ("SDP-ID", "id"),
        ("WAY", "way"),
        ("WHY", "why"),
        ("MOVES", "moves"),
        ("RETURNS", "returns"),
        ("RDMA-TX", "sent"),
        ("RDMA-RX", "received"),
    ];
    tabulate(columns, connections.iter().map(|it| &it.details))
}

fn parse_counters(text: &str) -> Result<Vec<(String, u64)>> {
    let counter = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [name, value] => Some((format!("{PREFIX}{name}"), value.parse().ok()?)),
        _ => None,
    };
    let understood = |line| counter(line).with_context(|| format!("`{line}` is not a counter"));
    text.lines().map(understood).collect()
}

pub fn counters() -> Result<Vec<(String, u64)>> {
    parse_counters(&read("counters")?)
}

/// The connections to abort.
#[derive(Clone, Copy)]
pub enum Choice {
    All,
    Id(u64),
}

impl FromStr for Choice {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "all" => Ok(Self::All),
            _ => text
                .parse()
                .map(Self::Id)
                .context("not `all` or an SDP-ID of `rdsctl conns`"),
        }
    }
}

pub fn reset(choice: Choice) -> Result<()> {
    let listed = sockets()?;
    let order = match choice {
        Choice::All => "all".to_owned(),
        Choice::Id(id) => {
            let id = id.to_string();
            if !listed.iter().any(|it| it.details.get("id") == Some(&id)) {
                bail!("no SDP connection has the id {id}: see `rdsctl conns`");
            }
            id
        }
    };
    fs::write(Path::new(DIRECTORY).join("reset"), order + "\n").context("the module refused")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rows(table: &str) -> Vec<String> {
        let words = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
        table.lines().skip(1).map(words).collect()
    }

    #[test]
    fn listeners_and_connections_share_a_table() {
        let text = table(&parse_sockets(
            "local=0.0.0.0:80 remote=none state=listen backlog=0/128
            local=[::2]:80 remote=[::3]:9 state=closed id=7 device=rxe0 send_queue=1 recv_queue=2 \
            credits=16 last_drop=reset",
        ));
        let expected = [
            "0.0.0.0:80 - - listen 0/128 - - - - -",
            "[::2]:80 [::3]:9 7 closed - 2 1 16 rxe0 reset",
        ];
        assert_eq!(rows(&text), expected);
    }

    #[test]
    fn a_tcp_connection_shows_its_way_and_why() {
        let all = parse_tcp(
            "local=[::2]:80 remote=[::3]:9 id=7 way=rdma why=none moves=2 returns=1 sent=5 received=6
            local=[::2]:80 remote=[::3]:8 id=0 way=tcp why=new_word moves=0 returns=0 sent=0 \
            received=0 netns=4",
        );
        let expected = [
            "[::2]:80 [::3]:9 7 rdma - 2 1 5 6",
            "[::2]:80 [::3]:8 - tcp new_word 0 0 0 0",
        ];
        assert_eq!(rows(&tcp_table(&all)), expected);
        let json = serde_json::to_value(&all).unwrap();
        assert!(json[0]["way"] == "rdma" && json[0]["why"].is_null());
        assert!(json[1]["why"] == "new_word" && json[1]["details"]["netns"] == "4");
    }

    #[test]
    fn counters_get_their_prefix() {
        let found = parse_counters("connects   3\n").unwrap();
        assert_eq!(found, [("sdp_connects".to_owned(), 3)]);
        assert!(parse_counters("connects many\n").is_err());
    }
}
