// SPDX-License-Identifier: GPL-2.0

//! SDP's sockets and the TCP connections that may move, as JSON and as tables.
//!
//! `details` has the words of the line in debugfs, all as strings. The numbers among them are also
//! keys of their own.

use super::family::attribute;
use super::owner::Owner;
use crate::debugfs::Details;
use crate::netlink::Attributes;
use crate::output;
use anyhow::{Context, Result};
use serde::Serialize;
use std::collections::BTreeMap;
use std::net::SocketAddr;

type Numbers = BTreeMap<&'static str, u64>;

const LISTENER_NUMBERS: &[(&str, u16)] = &[
    ("backlog", attribute::BACKLOG),
    ("backlog_limit", attribute::BACKLOG_LIMIT),
    ("netns", attribute::NETNS),
];
const CONNECTION_NUMBERS: &[(&str, u16)] = &[
    ("id", attribute::ID),
    ("qp", attribute::QP),
    ("send_queue", attribute::SEND_QUEUE),
    ("recv_queue", attribute::RECV_QUEUE),
    ("credits", attribute::CREDITS),
    ("posted", attribute::POSTED),
    ("send_size", attribute::SEND_SIZE),
    ("recv_size", attribute::RECV_SIZE),
    ("sent", attribute::SENT),
    ("received", attribute::RECEIVED),
    ("memory", attribute::MEMORY),
    ("netns", attribute::NETNS),
];
const TCP_NUMBERS: &[(&str, u16)] = &[
    ("id", attribute::ID),
    ("moves", attribute::MOVES),
    ("returns", attribute::RETURNS),
    ("sent", attribute::SENT),
    ("received", attribute::RECEIVED),
    ("netns", attribute::NETNS),
];

pub(super) fn required<T>(value: Result<Option<T>>) -> Result<T> {
    value?.context("sdp's answer lacks an attribute")
}

fn numbers(message: &Attributes, keys: &[(&'static str, u16)]) -> Result<Numbers> {
    let mut numbers = Numbers::new();
    for &(key, kind) in keys {
        numbers.extend(message.number(kind)?.map(|value| (key, value)));
    }
    Ok(numbers)
}

fn details<const N: usize>(numbers: &Numbers, words: [(&str, &str); N]) -> Details {
    let numbers = numbers.iter().map(|(key, value)| (*key, value.to_string()));
    let words = words.map(|(key, word)| (key, word.to_owned()));
    let all = numbers.chain(words);
    all.map(|(key, value)| (key.to_owned(), value)).collect()
}

fn end(message: &Attributes, kind: u16) -> Result<String> {
    let nest = required(message.nests(kind).map(|mut all| all.pop()))?;
    let port = required(nest.number(attribute::PORT))?.try_into()?;
    let mut end = SocketAddr::new(required(nest.address(attribute::ADDRESS))?, port);
    if let SocketAddr::V6(end) = &mut end {
        end.set_scope_id(required(nest.number(attribute::SCOPE))?.try_into()?);
    }
    Ok(end.to_string())
}

fn owner(message: &Attributes) -> Result<Owner> {
    Ok(Owner {
        uid: message.number(attribute::UID)?,
        inode: message.number(attribute::INODE)?.filter(|it| *it != 0),
    })
}

/// A listener or a connection.
#[derive(Serialize)]
pub struct Socket {
    local: String,
    remote: Option<String>,
    transport: &'static str,
    state: String,
    device: Option<String>,
    last_drop: Option<String>,
    orphan: bool,
    #[serde(flatten)]
    numbers: Numbers,
    #[serde(flatten)]
    owner: Owner,
    pub details: Details,
}

impl Socket {
    pub(super) fn listener(message: &Attributes) -> Result<Self> {
        let local = end(message, attribute::LOCAL)?;
        let backlog = format!(
            "{}/{}",
            required(message.number(attribute::BACKLOG))?,
            required(message.number(attribute::BACKLOG_LIMIT))?
        );
        let words = [
            ("local", local.as_str()),
            ("remote", "none"),
            ("state", "listen"),
            ("backlog", &backlog),
        ];
        let details = details(&numbers(message, &[("netns", attribute::NETNS)])?, words);
        Ok(Self {
            local,
            remote: None,
            transport: "sdp",
            state: "listen".into(),
            device: None,
            last_drop: None,
            orphan: false,
            numbers: numbers(message, LISTENER_NUMBERS)?,
            owner: owner(message)?,
            details,
        })
    }

    pub(super) fn connection(message: &Attributes) -> Result<Self> {
        let local = end(message, attribute::LOCAL)?;
        let remote = end(message, attribute::REMOTE)?;
        let state = required(message.string(attribute::STATE))?;
        let device = message.string(attribute::DEVICE)?;
        let last_drop = message.string(attribute::LAST_DROP)?;
        let orphan = message.has(attribute::ORPHAN);
        let numbers = numbers(message, CONNECTION_NUMBERS)?;
        let words = [
            ("local", local.as_str()),
            ("remote", &remote),
            ("state", &state),
            ("device", device.as_deref().unwrap_or("none")),
            ("last_drop", last_drop.as_deref().unwrap_or("none")),
            ("orphan", if orphan { "1" } else { "0" }),
        ];
        Ok(Self {
            details: details(&numbers, words),
            local,
            remote: Some(remote),
            transport: "sdp",
            state,
            device,
            last_drop,
            orphan,
            numbers,
            owner: owner(message)?,
        })
    }

    pub fn is_listener(&self) -> bool {
        self.state == "listen"
    }
}

/// A TCP connection with the ULP. While it has an RDMA connection, a [`Socket`] has the same id.
#[derive(Serialize)]
pub struct TcpConnection {
    local: String,
    remote: String,
    /// Not `tcp`, which is a transport of RDS.
    transport: &'static str,
    state: &'static str,
    way: &'static str,
    why: Option<String>,
    #[serde(flatten)]
    numbers: Numbers,
    #[serde(flatten)]
    owner: Owner,
    details: Details,
}

impl TcpConnection {
    pub(super) fn new(message: &Attributes) -> Result<Self> {
        let way = |is_rdma| if is_rdma { "rdma" } else { "tcp" };
        let local = end(message, attribute::LOCAL)?;
        let remote = end(message, attribute::REMOTE)?;
        let why = message.string(attribute::WHY)?;
        let numbers = numbers(message, TCP_NUMBERS)?;
        let words = [
            ("local", local.as_str()),
            ("remote", &remote),
            ("way", way(why.is_none())),
            ("why", why.as_deref().unwrap_or("none")),
            ("sending", way(message.has(attribute::SENDING))),
            ("receiving", way(message.has(attribute::RECEIVING))),
        ];
        Ok(Self {
            details: details(&numbers, words),
            local,
            remote,
            transport: "sdp-ulp",
            state: "connected",
            way: way(why.is_none()),
            why,
            numbers,
            owner: owner(message)?,
        })
    }
}

/// Each column is a heading, and the key whose values it shows.
fn tabulate<'a, const N: usize>(
    columns: [(&str, &str); N],
    lines: impl Iterator<Item = (&'a Details, &'a Owner)>,
) -> String {
    let row = |(details, owner): (&Details, &Owner)| {
        let [user, process] = owner.cells();
        columns.map(|(_, key)| match details.get(key).map(String::as_str) {
            _ if key == "uid" => user.clone(),
            _ if key == "processes" => process.clone(),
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
        ("UID", "uid"),
        ("PROCESS", "processes"),
    ];
    tabulate(columns, sockets.iter().map(|it| (&it.details, &it.owner)))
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
        ("UID", "uid"),
        ("PROCESS", "processes"),
    ];
    let lines = connections.iter().map(|it| (&it.details, &it.owner));
    tabulate(columns, lines)
}

#[cfg(test)]
mod tests {
    use super::*;
    use attribute::*;

    fn rows(table: &str) -> Vec<String> {
        let words = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
        table.lines().skip(1).map(words).collect()
    }

    /// The nest for port 80 of `192.0.2.HOST`.
    fn nest(host: u8) -> Vec<u8> {
        let values = [(ADDRESS, [192, 0, 2, host]), (PORT, 80u32.to_ne_bytes())];
        let encode = |(kind, value): (u16, [u8; 4])| {
            [&8u16.to_ne_bytes()[..], &kind.to_ne_bytes(), &value].concat()
        };
        values.map(encode).concat()
    }

    fn message(numbers: &[(u16, u64)]) -> Attributes {
        let ends = Attributes::new().with(LOCAL, nest(1)).with(REMOTE, nest(2));
        let add =
            |all: Attributes, (kind, value): &(u16, u64)| all.with(*kind, value.to_ne_bytes());
        numbers.iter().fold(ends, add)
    }

    #[test]
    fn listeners_and_connections_share_a_table() {
        let listener = message(&[(BACKLOG, 0), (BACKLOG_LIMIT, 128), (UID, 1000)]);
        let connection = message(&[(ID, 7), (SEND_QUEUE, 1), (RECV_QUEUE, 2), (CREDITS, 16)])
            .with(STATE, "closed\0")
            .with(DEVICE, "rxe0\0")
            .with(LAST_DROP, "reset\0");
        let all = [Socket::listener(&listener), Socket::connection(&connection)];
        let expected = [
            "192.0.2.1:80 - - listen 0/128 - - - - - 1000 -",
            "192.0.2.1:80 192.0.2.2:80 7 closed - 2 1 16 rxe0 reset - -",
        ];
        assert_eq!(rows(&table(&all.map(Result::unwrap))), expected);
        assert!(Socket::connection(&listener).is_err());
    }

    #[test]
    fn a_tcp_connection_shows_its_way_and_why() {
        let moved = message(&[(ID, 7), (MOVES, 2), (RETURNS, 1), (SENT, 5), (RECEIVED, 6)]);
        let unmoved = message(&[(ID, 0), (NETNS, 4), (UID, 0), (INODE, 0)]).with(WHY, "new_word\0");
        let all = [moved, unmoved].map(|it| TcpConnection::new(&it).unwrap());
        let expected = [
            "192.0.2.1:80 192.0.2.2:80 7 rdma - 2 1 5 6 - -",
            "192.0.2.1:80 192.0.2.2:80 - tcp new_word - - - - 0 -",
        ];
        assert_eq!(rows(&tcp_table(&all)), expected);
        let json = serde_json::to_value(&all).unwrap();
        assert!(json[0]["way"] == "rdma" && json[0]["why"].is_null());
        assert!(json[1]["why"] == "new_word" && json[1]["inode"].is_null());
        assert!(json[1]["netns"] == 4 && json[1]["details"]["netns"] == "4");
    }
}
