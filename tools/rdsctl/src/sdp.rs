// SPDX-License-Identifier: GPL-2.0

//! What `sdp.ko` shows and takes through generic netlink.

mod family;
mod owner;
mod sockets;

pub use sockets::{table, tcp_table, Socket, TcpConnection};

use crate::netlink::{self, Attributes, Family};
use anyhow::{bail, Context, Result};
use family::{attribute, command};
use serde::Serialize;
use sockets::required;
use std::path::Path;
use std::str::FromStr;

/// What `rdsctl stats` puts before the names of its counters.
pub const PREFIX: &str = "sdp_";
pub const NOT_LOADED: &str = "sdp is not loaded: run `modprobe sdp` as root";

pub fn loaded() -> bool {
    Path::new("/sys/module/sdp").exists()
}

fn open() -> Result<Family> {
    match Family::open(family::NAME)? {
        Some(family) => Ok(family),
        None if loaded() => bail!("the loaded sdp is older than this rdsctl: reload it"),
        None => bail!(NOT_LOADED),
    }
}

fn dump<T>(family: &Family, command: u8, parse: fn(&Attributes) -> Result<T>) -> Result<Vec<T>> {
    match family.dump(command, &Attributes::new()) {
        Ok(messages) => messages.iter().map(parse).collect(),
        Err(error) if netlink::errno(&error) == Some(libc::EPERM) => {
            bail!("SDP's counters are the whole host's: read them in the first network namespace")
        }
        Err(error) => Err(error.context("sdp did not answer")),
    }
}

/// What can be had of RDS and of SDP, each `None` if it cannot be read. One of them must be.
pub fn either<R, S>(rds: Result<R>, sdp: Result<S>) -> Result<(Option<R>, Option<S>)> {
    match (rds, sdp) {
        (Err(_), Err(error)) if loaded() => Err(error),
        (Err(error), Err(_)) => Err(error),
        (rds, sdp) => Ok((rds.ok(), sdp.ok())),
    }
}

/// The listeners of this network namespace, and then its connections.
pub fn sockets() -> Result<Vec<Socket>> {
    let family = open()?;
    let mut all = dump(&family, command::GET_LISTENER, Socket::listener)?;
    all.extend(dump(&family, command::GET_CONNECTION, Socket::connection)?);
    Ok(all)
}

/// Empty where [`sockets()`] fails, which says why.
pub fn tcp_connections() -> Vec<TcpConnection> {
    let all = open().and_then(|family| dump(&family, command::GET_TCP, TcpConnection::new));
    all.unwrap_or_default()
}

pub fn counters() -> Result<Vec<(String, u64)>> {
    dump(&open()?, command::GET_COUNTER, |it| {
        let name = required(it.string(attribute::NAME))?;
        let value = required(it.number(attribute::VALUE))?;
        Ok((format!("{PREFIX}{name}"), value))
    })
}

/// The use of one of the host's limits: `connections`, or `send_memory` or `recv_memory` in bytes.
///
/// One ordinary user is refused at 7/8 of a limit. Buffers stop growing at 3/4.
#[derive(Clone, Debug, Serialize)]
pub struct Usage {
    pub name: String,
    pub used: u64,
    pub limit: u64,
}

pub fn usage() -> Result<Vec<Usage>> {
    dump(&open()?, command::GET_USAGE, |it| {
        Ok(Usage {
            name: required(it.string(attribute::NAME))?,
            used: required(it.number(attribute::VALUE))?,
            limit: required(it.number(attribute::LIMIT))?,
        })
    })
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
    let request = match choice {
        Choice::All => Attributes::new().with(attribute::ALL, []),
        Choice::Id(id) => Attributes::new().with(attribute::ID, id.to_ne_bytes()),
    };
    let Err(error) = open()?.request(command::RESET, &request) else {
        return Ok(());
    };
    match (netlink::errno(&error), choice) {
        (Some(libc::EPERM), _) => bail!("resetting needs CAP_NET_ADMIN: run it as root"),
        (Some(libc::ENOENT), Choice::Id(id)) => {
            bail!("no SDP connection has the id {id}: see `rdsctl conns`")
        }
        _ => Err(error.context("the module refused")),
    }
}
