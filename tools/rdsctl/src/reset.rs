// SPDX-License-Identifier: GPL-2.0

//! `rdsctl reset`.

use crate::{debugfs, sdp};
use anyhow::{bail, Context, Result};
use std::fs;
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
    let listed = fs::read_to_string(debugfs::CONNECTIONS)
        .context("resetting needs root, debugfs and the Rust module")?;
    let order = |text: &str| fs::write(debugfs::RESET, text).context("the module refused");
    let (Some(local), Some(remote)) = (arguments.local, arguments.remote) else {
        return order("all\n");
    };
    let mut chosen = debugfs::parse(&listed);
    chosen.retain(|it| {
        debugfs::describes(
            it,
            local.to_canonical(),
            remote.to_canonical(),
            arguments.tos,
        )
    });
    if chosen.is_empty() {
        bail!("no such connection from {local} to {remote}: see `rdsctl conns`");
    }
    chosen.iter().try_for_each(|details| {
        let words = ["local", "remote", "tos"].map(|key| details.get(key).map_or("", |it| it));
        order(&(words.join(" ") + "\n"))
    })
}
