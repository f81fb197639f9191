// SPDX-License-Identifier: GPL-2.0

//! `rdsctl check`: the acceptance test of an adapter.
//!
//! The client runs each of the [`parts`] as a script of [`step`]s, which a [`host`] at either end
//! carries out. The server gets its steps over TCP. So it can be asked what went wrong when RDMA
//! does not work at all, and the connection under test can be truly idle.

mod channel;
mod client;
mod device;
mod drops;
mod evidence;
mod facts;
mod failure;
mod host;
mod image;
mod parts;
mod report;
mod server;
mod session;
mod sizes;
mod step;

use anyhow::Result;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Answer `rdsctl check run`, one client at a time
    Serve(server::Arguments),
    /// Test RDS and SDP against `rdsctl check serve`
    ///
    /// Prints pass, fail or unsupported for each part, and fails if any part did. It checks every
    /// byte, in both directions, on connections of its own.
    Run(client::Arguments),
}

/// What both ends are told.
#[derive(clap::Args)]
struct Link {
    /// The server's TCP port, through which the client directs the test
    #[arg(long, default_value_t = 4792, value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
    /// The type of service, which chooses the RDS connection; the same at both ends
    ///
    /// Choose one that no program uses, as a failure can drop its connection. The low 4 bits are
    /// the service level, and on RoCE the high 6 are the DSCP. 16 is service level 0 and DSCP 4,
    /// which most fabrics treat as they do 0.
    #[arg(long, default_value_t = 16)]
    tos: u8,
}

pub fn run(command: Command, json: bool) -> Result<()> {
    match command {
        Command::Serve(arguments) => server::run(arguments, json),
        Command::Run(arguments) => client::run(arguments, json),
    }
}
