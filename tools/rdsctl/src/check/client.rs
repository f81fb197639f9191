// SPDX-License-Identifier: GPL-2.0

//! `rdsctl check run`.

use super::channel::Channel;
use super::facts::Facts;
use super::failure;
use super::host::Host;
use super::parts::{Outcome, Part, Verdict};
use super::session::Session;
use super::step::{Hello, LONGEST_WAIT};
use super::{report, Link};
use crate::endpoint::{self, with_port, Transport};
use crate::output;
use anyhow::{ensure, Context, Result};
use clap::ValueEnum;
use socket2::{Domain, Socket, Type};
use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// RDS probes a peer after 2 s of silence, at its next tick.
const SHORTEST_IDLE: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Arguments {
    /// The server's address
    #[arg(value_parser = endpoint::parse_host)]
    peer: SocketAddr,
    /// Our address [default: as the routing table says]
    #[arg(long, alias = "from", value_parser = endpoint::parse_host)]
    local: Option<SocketAddr>,
    /// Write a report for a bug tracker, with no addresses; it has more if both ends are root
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Run only these parts
    #[arg(long = "part", value_name = "PART", value_enum, value_delimiter = ',')]
    parts: Vec<Part>,
    /// Seconds that each part may take, beside its idle spell; up to 300
    #[arg(long, default_value = "10", value_parser = |text: &str| parse_wait(text, Duration::from_secs(1)))]
    timeout: Duration,
    /// Seconds of each idle spell, from 3 to 300
    #[arg(long, default_value = "8", value_parser = |text: &str| parse_wait(text, SHORTEST_IDLE))]
    idle: Duration,
    #[command(flatten)]
    link: Link,
}

fn parse_wait(text: &str, least: Duration) -> Result<Duration> {
    let time = endpoint::parse_seconds(text).ok();
    time.filter(|it| (least..=LONGEST_WAIT).contains(it))
        .with_context(|| format!("not a time from {least:?} to {LONGEST_WAIT:?}"))
}

fn greet(arguments: &Arguments, local: SocketAddr) -> Result<(Channel, Facts)> {
    let Arguments {
        peer,
        timeout,
        link,
        ..
    } = arguments;
    let server = with_port(*peer, link.port);
    let socket = Socket::new(Domain::for_address(server), Type::STREAM, None)?;
    // The server sends its RDS messages to the address that this comes from.
    socket
        .bind(&local.into())
        .with_context(|| format!("cannot bind to {}", local.ip()))?;
    socket
        .connect_timeout(&server.into(), *timeout)
        .with_context(|| {
            format!("cannot connect to TCP port {server}: is `rdsctl check serve` running there?")
        })?;
    let deadline = Instant::now() + *timeout;
    let mut channel = Channel::open(socket.into(), deadline)
        .with_context(|| format!("{server} is not a free `rdsctl check serve` of this version"))?;
    channel.send(&Hello {
        tos: link.tos,
        part_ms: (*timeout + arguments.idle).as_millis() as u32,
    })?;
    let facts: failure::Result<Facts> = channel
        .receive(deadline)
        .context("the server did not start the run")?;
    Ok((channel, facts.context("the server refused")?))
}

/// A reader that has left must not end the run, whose status would then be success.
fn print(outcome: &Outcome, json: bool) -> Result<()> {
    let printed = if json {
        output::json(outcome)
    } else {
        output::line(report::outcome(outcome))
    };
    match printed {
        Err(error) if output::reader_left(&error) => Ok(()),
        printed => printed,
    }
}

fn write(file: &Path, text: &str) -> Result<()> {
    // As text, since `main` takes a broken pipe for success.
    let written = fs::write(file, text).map_err(|error| anyhow::anyhow!("{error}"));
    written.with_context(|| format!("cannot write {}", file.display()))
}

pub fn run(arguments: Arguments, json: bool) -> Result<()> {
    let Arguments {
        peer,
        timeout,
        idle,
        ..
    } = arguments;
    let (local, tos) = (endpoint::source(arguments.local, peer)?, arguments.link.tos);
    // This may load the module, so it precedes the facts. The parts report its failure.
    let _ = endpoint::open(Transport::Rdma);
    let (host, ours) = (Host::new(local, peer, tos), Facts::gather(local.ip()));
    let (channel, theirs) = greet(&arguments, local)?;
    // A wrong path should not cost a whole run.
    if let Some(file) = &arguments.report {
        write(file, "")?;
    }

    let mut session = Session::new(host, channel, [ours, theirs]);
    let mut outcomes = Vec::new();
    for part in Part::value_variants() {
        if arguments.parts.is_empty() || arguments.parts.contains(part) {
            let outcome = part.run(&mut session, timeout, idle);
            print(&outcome, json)?;
            outcomes.push(outcome);
        }
    }
    let failed = outcomes
        .iter()
        .filter(|it| it.verdict == Verdict::Fail)
        .count();
    let facts = session.end(failed == 0);
    if let Some(file) = &arguments.report {
        write(file, &report::text(peer.is_ipv6(), tos, &facts, &outcomes))?;
    }
    ensure!(failed == 0, "{failed} of {} parts failed", outcomes.len());
    Ok(())
}
