// SPDX-License-Identifier: GPL-2.0

//! `rdsctl reset`.

use crate::{netlink, sdp};
use anyhow::{anyhow, Result};
use std::net::IpAddr;

#[derive(clap::Args)]
pub struct Arguments {
    /// Our end of the connections
    #[arg(required_unless_present_any = ["all", "sdp"])]
    local: Option<IpAddr>,
    /// The other end
    #[arg(required_unless_present_any = ["all", "sdp"])]
    remote: Option<IpAddr>,
    /// Only the connection with this type of service
    #[arg(long)]
    tos: Option<u8>,
    /// Every RDS connection
    #[arg(long, conflicts_with_all = ["local", "remote", "tos"])]
    all: bool,
    /// Abort the SDP connection with this id, or all of them; their programs get an error
    #[arg(long, value_name = "ID|all", conflicts_with_all = ["local", "remote", "tos", "all"])]
    sdp: Option<sdp::Choice>,
}

pub fn run(arguments: Arguments) -> Result<()> {
    if let Some(choice) = arguments.sdp {
        return sdp::reset(choice);
    }
    let ends = arguments.local.zip(arguments.remote);
    let ends = ends.map(|(local, remote)| (local.to_canonical(), remote.to_canonical()));
    netlink::rds::reset(ends, arguments.tos).map_err(|error| match netlink::errno(&error) {
        Some(libc::EPERM) => anyhow!("resetting needs root, or CAP_NET_ADMIN"),
        Some(libc::ENOENT) => anyhow!("no such connection: see `rdsctl conns`"),
        _ => error.context("cannot reset"),
    })
}
