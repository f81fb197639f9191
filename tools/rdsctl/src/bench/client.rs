// SPDX-License-Identifier: GPL-2.0

//! `rdsctl bench run`.

use super::control::{self, Reply, Request};
use super::messages::{self, Receiver, Sender};
use super::workload::{Pattern, Workload};
use super::{burst, rdma, Link};
use crate::endpoint::{self, with_port};
use crate::output;
use anyhow::{anyhow, bail, Context, Result};
use rds_socket::Socket;
use serde::Serialize;
use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::ops::Range;
use std::time::{Duration, Instant, SystemTime};

const ASK_AGAIN: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Arguments {
    /// The server's address
    #[arg(value_parser = endpoint::parse_host)]
    peer: SocketAddr,
    /// Our address [default: as the routing table says]
    #[arg(long, value_parser = endpoint::parse_host)]
    local: Option<SocketAddr>,
    #[command(flatten)]
    workload: Workload,
    #[command(flatten)]
    link: Link,
}

#[derive(Serialize)]
struct Latency {
    median_us: f64,
    p99_us: f64,
    worst_us: f64,
}

/// A round trip or an RDMA operation counts as one message; two-way traffic counts both ways.
#[derive(Serialize)]
pub struct Measurement<'a> {
    workload: &'a Workload,
    messages: u64,
    /// Those that went before, and are in no other figure.
    warm_up_messages: u64,
    bytes: u64,
    /// When the measured part began, in Unix time, by which to pick its samples out of a profile.
    started: f64,
    seconds: f64,
    ns_per_message: f64,
    messages_per_second: f64,
    bytes_per_second: f64,
    latency: Option<Latency>,
}

impl<'a> Measurement<'a> {
    /// The measured part has just ended, and took `elapsed`.
    pub fn new(workload: &'a Workload, elapsed: Duration, mut times: Vec<Duration>) -> Self {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let ways = if workload.pattern == Pattern::TwoWay {
            2
        } else {
            1
        };
        let [warm_up, measured] = workload.phases();
        let measured = workload.messages_of(measured);
        let messages = ways * (measured.end - measured.start);
        let bytes = ways * measured.map(|it| workload.size_of(it) as u64).sum::<u64>();
        let without_pauses = match workload.pattern {
            Pattern::Burst => times.iter().sum(),
            _ => elapsed,
        };
        let seconds = without_pauses.as_secs_f64();
        times.sort_unstable();
        let percentile = |rank: usize| times[(times.len() * rank).div_ceil(100) - 1];
        let us = |rank| percentile(rank).as_nanos() as f64 / 1e3;
        Self {
            workload,
            messages,
            warm_up_messages: ways * workload.messages_of(warm_up).end,
            bytes,
            started: now.saturating_sub(elapsed).as_secs_f64(),
            seconds,
            ns_per_message: seconds * 1e9 / messages as f64,
            messages_per_second: messages as f64 / seconds,
            bytes_per_second: bytes as f64 / seconds,
            latency: (!times.is_empty()).then(|| Latency {
                median_us: us(50),
                p99_us: us(99),
                worst_us: us(100),
            }),
        }
    }

    pub fn print(&self, json: bool) -> Result<()> {
        if json {
            output::json(self)
        } else {
            output::line(self.summary())
        }
    }

    fn summary(&self) -> String {
        let latency = self.latency.as_ref().map_or(String::new(), |it| {
            format!(
                ", round trip {:.1} us (median), {:.1} us (99%), {:.1} us (worst)",
                it.median_us, it.p99_us, it.worst_us
            )
        });
        format!(
            "{} messages checked in {:.3} s: {:.0} messages/s, {:.2} MB/s{latency}",
            self.messages,
            self.seconds,
            self.messages_per_second,
            self.bytes_per_second / 1e6
        )
    }
}

/// Returns the server's data port. RDS drops what is sent to a port that is not yet bound.
fn greet(control: &Socket, request: &Request, server: SocketAddr, limit: Duration) -> Result<u16> {
    let started = Instant::now();
    control.set_timeout(Some(ASK_AGAIN))?;
    while started.elapsed() < limit {
        control::send(control, request, server)?;
        match control::receive(control)? {
            Some((Reply::Ready { data_port }, _)) => {
                control.set_timeout(Some(limit))?;
                return Ok(data_port);
            }
            Some((Reply::Failed(reason), _)) => bail!("the server refused: {reason}"),
            _ => {}
        }
    }
    bail!("no answer from {server}: is `rdsctl bench serve` running there, and free?")
}

fn confirmation(control: &Socket) -> Result<()> {
    match control::receive(control)? {
        Some((Reply::Done, _)) => Ok(()),
        Some((Reply::Failed(reason), _)) => bail!("the server says: {reason}"),
        _ => bail!("the server did not confirm that everything arrived"),
    }
}

/// When the server gave up first, its reason says more than our time-out.
fn root_cause(control: &Socket, ours: anyhow::Error) -> anyhow::Error {
    match control
        .set_timeout(Some(ASK_AGAIN))
        .map(|()| control::receive(control))
    {
        Ok(Ok(Some((Reply::Failed(reason), _)))) => anyhow!("{ours:#}; the server says: {reason}"),
        _ => ours,
    }
}

pub fn timed(
    numbers: Range<u64>,
    mut exchange: impl FnMut(u64) -> Result<()>,
) -> Result<Vec<Duration>> {
    let mut last = Instant::now();
    let time = |number| {
        exchange(number)?;
        let now = Instant::now();
        Ok(now - std::mem::replace(&mut last, now))
    };
    numbers.map(time).collect()
}

fn data_sockets(link: &Link, workload: &Workload, local: SocketAddr) -> Result<Vec<Socket>> {
    let open = |index| {
        let socket = link.socket(local)?;
        match u8::try_from(index % u64::from(workload.connections))? {
            0 => {}
            tos => socket
                .set_tos(tos)
                .context("cannot set the type of service")?,
        }
        Ok(socket)
    };
    (0..workload.senders()).map(open).collect()
}

pub fn run(arguments: Arguments, json: bool) -> Result<()> {
    let Arguments {
        peer,
        local,
        workload,
        link,
    } = &arguments;
    workload.validate()?;
    let local = endpoint::source(*local, *peer)?;
    let control = link.socket(local)?;
    let data = data_sockets(link, workload, local)?;
    if !workload.pattern.is_rdma() {
        messages::check_room(workload, &data[0])?;
    }
    let request = Request {
        run: RandomState::new().hash_one(Instant::now()),
        data_port: data[0].local_address()?.port(),
        workload: workload.clone(),
    };
    let data_port = greet(
        &control,
        &request,
        with_port(*peer, link.port),
        link.timeout,
    )?;
    let server = with_port(*peer, data_port);

    let mut sender = Sender::new(workload, &data, server);
    let replies = workload.replies();
    let mut receiver = Receiver::new(&replies, &data[0]);
    let mut rdma = rdma::End::new(workload, &data[0], server);
    let mut phase = |numbers| -> Result<_> {
        let started = Instant::now();
        let times = match workload.pattern {
            Pattern::Stream => sender.stream(numbers).map(|()| Vec::new()),
            Pattern::TwoWay => {
                messages::two_way(&mut sender, &mut receiver, numbers).map(|()| Vec::new())
            }
            Pattern::RoundTrip => timed(numbers, |number| {
                sender.send(number).and_then(|()| receiver.receive())
            }),
            Pattern::RdmaRead | Pattern::RdmaWrite => {
                timed(numbers, |number| rdma.request(number, link.timeout))
            }
            Pattern::Burst => burst::send(workload, &mut sender, &mut receiver, numbers),
        };
        let times = times.map_err(|error| root_cause(&control, error))?;
        confirmation(&control)?;
        Ok((started.elapsed(), times))
    };
    let [warm_up, measured] = workload.phases();
    phase(warm_up)?;
    let (elapsed, times) = phase(measured)?;
    let measurement = Measurement::new(workload, elapsed, times);
    part(&data[0], server)?;
    measurement.print(json)
}

/// Lets the server go. Closing would cancel the farewell, so a ping follows it, whose answer from
/// the peer's kernel shows that it has arrived.
fn part(data: &Socket, server: SocketAddr) -> Result<()> {
    data.send_to(&[], server)?;
    data.send_to(&[], with_port(server, 0))?;
    // The run is complete even if the server's host goes away just now.
    let _ = data.receive(&mut [0]);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::super::workload::tests::workload;
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let round_trips = workload("--pattern round-trip --count 200");
        let times = (1..=200).rev().map(Duration::from_micros).collect();
        let latency = Measurement::new(&round_trips, Duration::from_secs(1), times)
            .latency
            .unwrap();
        assert_eq!((latency.median_us, latency.p99_us), (100.0, 198.0));
        assert_eq!(latency.worst_us, 200.0);
    }

    #[test]
    fn bursts_count_their_messages_and_not_their_pauses() {
        let bursts = workload("--pattern burst --burst 5 --count 2 --size 1K");
        let times = vec![Duration::from_secs(1); 2];
        let found = Measurement::new(&bursts, Duration::from_secs(9), times);
        assert_eq!((found.messages, found.bytes_per_second), (10, 5120.0));
    }

    #[test]
    fn two_way_traffic_counts_both_ways() {
        let two_way = workload("--pattern two-way --count 10 --size 1K");
        let found = Measurement::new(&two_way, Duration::from_secs(2), Vec::new());
        assert_eq!((found.messages, found.bytes_per_second), (20, 10240.0));
    }
}
