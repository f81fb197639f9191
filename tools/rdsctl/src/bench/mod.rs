// SPDX-License-Identifier: GPL-2.0

//! `rdsctl bench`: a client tells a server a workload, and the two run it twice, first to warm up.

mod burst;
mod client;
mod connect;
mod control;
pub mod family;
mod messages;
pub mod payload;
mod rdma;
mod server;
mod socket;
mod ulp;
mod workload;

use crate::endpoint::{self, Transport};
use anyhow::Result;
use rds_socket::Socket;
use std::net::SocketAddr;
use std::time::Duration;

const BUFFER_BYTES: i32 = 4 << 20;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Answer `rdsctl bench run`, one client at a time
    Serve(server::Arguments),
    /// Run a workload against `rdsctl bench serve`
    Run(client::Arguments),
    /// The same on a stream socket: SDP, TCP that may move onto it, or rsockets, SMC or plain TCP
    #[command(subcommand)]
    Socket(socket::Command),
}

/// What both ends are told about their sockets.
#[derive(clap::Args)]
struct Link {
    /// The server's RDS port
    #[arg(long, default_value_t = 4790, value_parser = clap::value_parser!(u16).range(2..))]
    port: u16,
    /// The transport to insist on
    #[arg(long, value_enum, default_value = "rdma")]
    transport: Transport,
    /// Give up a run after this many seconds without progress
    #[arg(long, default_value = "60", value_parser = endpoint::parse_seconds)]
    timeout: Duration,
}

impl Link {
    fn socket(&self, address: SocketAddr) -> Result<Socket> {
        let socket = endpoint::bind(address, self.transport)?;
        socket.set_buffers(BUFFER_BYTES)?;
        socket.set_timeout(Some(self.timeout))?;
        Ok(socket)
    }
}

pub fn run(command: Command, json: bool) -> Result<()> {
    match command {
        Command::Serve(arguments) => server::run(arguments),
        Command::Run(arguments) => client::run(arguments, json),
        Command::Socket(command) => socket::run(command, json),
    }
}
