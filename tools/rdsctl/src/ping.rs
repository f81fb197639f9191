// SPDX-License-Identifier: GPL-2.0

//! `rdsctl ping`. The RDS core answers an empty message to port 0.

use crate::endpoint::{self, Transport};
use crate::output;
use anyhow::{ensure, Context, Result};
use serde::Serialize;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

#[derive(clap::Args)]
pub struct Arguments {
    /// The host to ping
    #[arg(value_parser = endpoint::parse_host)]
    peer: SocketAddr,
    /// Our address [default: as the routing table says]
    #[arg(long, value_parser = endpoint::parse_host)]
    local: Option<SocketAddr>,
    /// How many pings to send
    #[arg(short, long, default_value_t = 4, value_parser = clap::value_parser!(u32).range(1..))]
    count: u32,
    /// Seconds between pings
    #[arg(short, long, default_value = "1", value_parser = endpoint::parse_seconds)]
    interval: Duration,
    /// Seconds to wait for each answer
    #[arg(long, default_value = "5", value_parser = endpoint::parse_seconds)]
    timeout: Duration,
    /// The type of service, which chooses the connection
    #[arg(long, default_value_t = 0)]
    tos: u8,
    /// The transport to insist on
    #[arg(long, value_enum, default_value = "rdma")]
    transport: Transport,
}

#[derive(Serialize)]
struct Answer {
    peer: IpAddr,
    number: u32,
    round_trip_us: Option<f64>,
}

/// Answers carry no number, so each ping has a socket of its own and a late one is not mistaken.
fn once(arguments: &Arguments, local: SocketAddr) -> Result<Option<Duration>> {
    let socket = endpoint::bind(local, arguments.transport)?;
    socket.set_timeout(Some(arguments.timeout))?;
    if arguments.tos != 0 {
        socket
            .set_tos(arguments.tos)
            .context("cannot set the type of service")?;
    }
    let sent = Instant::now();
    socket.send_to(&[], arguments.peer).context("cannot send")?;
    match socket.receive_from(&mut [0]) {
        Ok(_) => Ok(Some(sent.elapsed())),
        Err(error) if error.kind() == ErrorKind::TimedOut => Ok(None),
        Err(error) => Err(error).context("cannot receive"),
    }
}

pub fn run(arguments: Arguments, json: bool) -> Result<()> {
    let local = endpoint::source(arguments.local, arguments.peer)?;
    let peer = arguments.peer.ip();
    let mut unanswered = 0;
    for number in 1..=arguments.count {
        if number > 1 {
            std::thread::sleep(arguments.interval);
        }
        let round_trip_us = once(&arguments, local)?.map(|time| time.as_nanos() as f64 / 1e3);
        unanswered += u32::from(round_trip_us.is_none());
        match round_trip_us {
            _ if json => output::json(&Answer {
                peer,
                number,
                round_trip_us,
            })?,
            Some(time) => output::line(format!("{number}: {peer} answered in {time:.0} us"))?,
            None => output::line(format!("{number}: no answer from {peer}"))?,
        }
    }
    ensure!(
        unanswered == 0,
        "{unanswered} of {} pings had no answer",
        arguments.count
    );
    Ok(())
}
