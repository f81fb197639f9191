// SPDX-License-Identifier: GPL-2.0

//! `rdsctl check serve`.

use super::channel::Channel;
use super::facts::Facts;
use super::failure::{self, Failure};
use super::host::Host;
use super::parts::Part;
use super::step::{Hello, Request, Step, LONGEST_OVERRUN, LONGEST_WAIT};
use super::Link;
use crate::endpoint::{self, with_port, Transport};
use crate::output;
use anyhow::{bail, ensure, Context, Result};
use clap::ValueEnum;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

/// Less than a client's default time-out, so that one silent stranger does not cost it its turn.
const GREETING_TIME: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Arguments {
    /// Our address
    #[arg(value_parser = endpoint::parse_host)]
    local: SocketAddr,
    /// Exit after one run, and fail if it did
    #[arg(long)]
    once: bool,
    #[command(flatten)]
    link: Link,
}

/// Returns how long the client's longest part can take.
fn greet(arguments: &Arguments, stream: TcpStream) -> Result<(Channel, Duration)> {
    let deadline = Instant::now() + GREETING_TIME;
    let mut channel = Channel::open(stream, deadline)?;
    let hello: Hello = channel.receive(deadline)?;
    // Or a client could use the connection of this host's programs.
    let tos = arguments.link.tos;
    if hello.tos != tos {
        let refusal = Failure::new(format!(
            "the server has --tos {tos}, and the client {}",
            hello.tos
        ));
        channel.send(&failure::Result::<Facts>::Err(refusal.clone()))?;
        bail!(refusal);
    }
    channel.send(&failure::Result::Ok(Facts::gather(arguments.local.ip())))?;
    let part = Duration::from_millis(hello.part_ms.into()).min(2 * LONGEST_WAIT);
    Ok((channel, part + LONGEST_OVERRUN))
}

fn serve(mut host: Host, mut channel: Channel, patience: Duration) -> Result<()> {
    let end = Instant::now() + patience * Part::value_variants().len() as u32;
    let within = |time: Duration| end.min(Instant::now() + time.min(patience));
    loop {
        let answer = match channel.receive(within(patience))? {
            Request::Step {
                step: Step::Connect(_),
                ..
            } => bail!("only a client connects"),
            Request::Step { step, limit_ms } => {
                host.run(step, within(Duration::from_millis(limit_ms.into())))
            }
            Request::End { passed } => {
                ensure!(passed, "some parts failed");
                return Ok(());
            }
        };
        channel.send(&answer)?;
    }
}

pub fn run(arguments: Arguments, json: bool) -> Result<()> {
    let address = with_port(arguments.local, arguments.link.port);
    let listener = TcpListener::bind(address)
        .with_context(|| format!("cannot listen on TCP port {address}"))?;
    // SDP may still work, and the report may say why RDS does not.
    if let Err(error) = endpoint::bind(arguments.local, Transport::Rdma) {
        eprintln!("rdsctl: the RDS parts will fail: {error:#}");
    }
    if json {
        output::json(&serde_json::json!({ "listening": address }))?;
    } else {
        output::line(format!("listening on {address}"))?;
    }
    loop {
        let (stream, client) = listener.accept().context("cannot accept")?;
        let (channel, patience) = match greet(&arguments, stream) {
            Ok(greeted) => greeted,
            Err(error) => {
                eprintln!("rdsctl: {} was turned away: {error:#}", client.ip());
                continue;
            }
        };
        let host = Host::new(arguments.local, with_port(client, 0), arguments.link.tos);
        let result = serve(host, channel, patience);
        match result.with_context(|| format!("the run of {} failed", client.ip())) {
            result if arguments.once => return result,
            Err(error) => eprintln!("rdsctl: {error:#}"),
            Ok(()) => {}
        }
    }
}
