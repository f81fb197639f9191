// SPDX-License-Identifier: GPL-2.0

//! `rdsctl bench serve`.

use super::control::{self, Reply, Request};
use super::messages::{self, Receiver, Sender};
use super::workload::Pattern;
use super::{burst, rdma, Link};
use crate::endpoint::{self, with_port};
use anyhow::{Context, Result};
use rds_socket::Socket;
use std::collections::VecDeque;
use std::net::SocketAddr;

const REMEMBERED_RUNS: usize = 256;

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

/// Clients ask again while they wait their turn, so repeats come mixed with others' requests.
#[derive(Default)]
struct Served(VecDeque<u64>);

impl Served {
    fn is_new(&mut self, run: u64) -> bool {
        let new = !self.0.contains(&run);
        if new {
            self.0.push_front(run);
            self.0.truncate(REMEMBERED_RUNS);
        }
        new
    }
}

fn serve(
    arguments: &Arguments,
    control: &Socket,
    request: Request,
    client: SocketAddr,
) -> Result<()> {
    let workload = &request.workload;
    workload.validate()?;
    let data = [arguments.link.socket(arguments.local)?];
    if matches!(workload.pattern, Pattern::TwoWay | Pattern::RoundTrip) {
        messages::check_room(workload, &data[0])?;
    }
    let peer = with_port(client, request.data_port);
    let replies = workload.replies();
    let mut sender = Sender::new(&replies, &data, peer);
    let mut receiver = Receiver::new(workload, &data[0]);
    let mut rdma = rdma::End::new(workload, &data[0], peer);
    let data_port = data[0].local_address()?.port();
    control::send(control, &Reply::Ready { data_port }, client)?;
    for mut numbers in workload.phases() {
        match workload.pattern {
            Pattern::Stream => receiver.stream(numbers),
            Pattern::TwoWay => messages::two_way(&mut sender, &mut receiver, numbers),
            Pattern::RoundTrip => {
                numbers.try_for_each(|number| receiver.receive().and_then(|()| sender.send(number)))
            }
            Pattern::RdmaRead | Pattern::RdmaWrite => numbers.try_for_each(|it| rdma.serve(it)),
            Pattern::Burst => burst::answer(workload, &mut receiver, &mut sender, numbers),
        }?;
        control::send(control, &Reply::Done, client)?;
    }
    linger(&data[0]);
    Ok(())
}

/// Closing a socket cancels what it has not yet delivered, so wait for the client's farewell.
fn linger(data: &Socket) {
    let _ = data.receive(&mut [0]);
}

pub fn run(arguments: Arguments) -> Result<()> {
    let control = arguments
        .link
        .socket(with_port(arguments.local, arguments.link.port))?;
    let mut served = Served::default();
    loop {
        let Some((request, client)) = control::receive::<Request>(&control)? else {
            continue;
        };
        if !served.is_new(request.run) {
            continue;
        }
        let result = serve(&arguments, &control, request, client);
        if let Err(error) = &result {
            // The client may be what failed, so not reaching it is no news.
            let _ = control::send(&control, &Reply::Failed(format!("{error:#}")), client);
        }
        match result.with_context(|| format!("the run of {} failed", client.ip())) {
            result if arguments.once => return result,
            Err(error) => eprintln!("rdsctl: {error:#}"),
            Ok(()) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn clients_that_wait_together_are_served_once_each() {
        let mut served = super::Served::default();
        let mut requests = vec![1, 1, 2, 3, 2, 1, 3, 2];
        requests.retain(|&run| served.is_new(run));
        assert_eq!(requests, [1, 2, 3]);
    }
}
