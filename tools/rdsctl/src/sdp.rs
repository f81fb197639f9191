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
    let row = |socket: &Socket| {
        columns.map(|(_, key)| {
            let value = socket.details.get(key).filter(|&it| it != "none");
            value.map_or("-".into(), String::clone)
        })
    };
    output::table(columns.map(|(heading, _)| heading), sockets.iter().map(row))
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

    #[test]
    fn listeners_and_connections_share_a_table() {
        let text = table(&parse_sockets(
            "local=0.0.0.0:80 remote=none state=listen backlog=0/128
            local=[::2]:80 remote=[::3]:9 state=closed id=7 device=rxe0 send_queue=1 recv_queue=2 \
            credits=16 last_drop=reset",
        ));
        let words = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
        let expected = [
            "0.0.0.0:80 - - listen 0/128 - - - - -",
            "[::2]:80 [::3]:9 7 closed - 2 1 16 rxe0 reset",
        ];
        assert_eq!(
            text.lines().skip(1).map(words).collect::<Vec<_>>(),
            expected
        );
    }

    #[test]
    fn counters_get_their_prefix() {
        let found = parse_counters("connects   3\n").unwrap();
        assert_eq!(found, [("sdp_connects".to_owned(), 3)]);
        assert!(parse_counters("connects many\n").is_err());
    }
}
