// SPDX-License-Identifier: GPL-2.0

//! `rdsctl bench socket`: the stream and the round trips, on a stream socket.
//!
//! The client sends the workload's length and JSON. Each message is then one write, and is read on
//! its own. The server confirms the workload, and each phase, with a byte. With `--connect`,
//! this connection carries only that, and each exchange has one of its own.

use super::client::{timed, Measurement};
use super::family::Family;
use super::payload::{self, Check};
use super::workload::{self, Pattern, Workload};
use super::{connect, ulp};
use crate::endpoint::{self, with_port};
use crate::output;
use anyhow::{ensure, Context, Result};
use serde::{Deserialize, Serialize};
use socket2::Socket;
use std::io::{Read, Write};
use std::net::SocketAddr;
use std::ops::Range;
use std::time::{Duration, Instant};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Answer one `rdsctl bench socket run`
    Serve {
        /// Our address
        #[arg(value_parser = endpoint::parse_host)]
        local: SocketAddr,
        #[command(flatten)]
        link: Link,
    },
    /// Run a workload against `rdsctl bench socket serve`
    Run {
        /// The server's address
        #[arg(value_parser = endpoint::parse_host)]
        peer: SocketAddr,
        /// Our address [default: as the routing table says]
        #[arg(long, value_parser = endpoint::parse_host)]
        local: Option<SocketAddr>,
        #[command(flatten)]
        load: Load,
        #[command(flatten)]
        link: Link,
    },
}

#[derive(clap::Args)]
pub struct Load {
    /// Have the server send each message back before the next, instead of a stream
    #[arg(long)]
    round_trip: bool,
    /// Connect, send a byte each way and close, instead of a stream; for `--family unmoved`, both
    /// ends must be under sdp-run; with `--family moved` each stays open until it has moved
    #[arg(long, conflicts_with_all = ["round_trip", "sizes", "check", "buffers", "nodelay"])]
    connect: bool,
    /// Bytes in a write, from 8 to 1M; of several, each write takes one at random
    #[arg(long = "size", default_value = "64", value_delimiter = ',', value_parser = workload::parse_size)]
    sizes: Vec<usize>,
    /// Writes, round trips or connections to measure
    #[arg(long, default_value_t = 10_000)]
    count: u64,
    /// How much of each message to check
    #[arg(long, value_enum, default_value = "sample")]
    check: Check,
}

#[derive(Serialize, Deserialize)]
struct Request {
    #[serde(flatten)]
    workload: Workload,
    /// An older client sends none.
    #[serde(default)]
    connect: bool,
}

impl From<Load> for Request {
    fn from(load: Load) -> Self {
        let workload = Workload {
            pattern: if load.round_trip || load.connect {
                Pattern::RoundTrip
            } else {
                Pattern::Stream
            },
            sizes: load.sizes,
            count: load.count,
            burst: 1,
            connections: 1,
            sockets: 1,
            check: load.check,
        };
        Self {
            workload,
            connect: load.connect,
        }
    }
}

/// What both ends are told about their sockets.
#[derive(clap::Args)]
pub struct Link {
    /// The kind of socket; a run fails if its data goes any other way
    #[arg(long, value_enum, default_value = "sdp")]
    family: Family,
    /// The server's port
    #[arg(long, default_value_t = 4790, value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
    /// Set SO_SNDBUF and SO_RCVBUF, within the system's limits
    #[arg(long, value_name = "BYTES", value_parser = workload::parse_size)]
    buffers: Option<usize>,
    /// Set TCP_NODELAY
    #[arg(long)]
    nodelay: bool,
    /// Set SO_BINDTODEVICE, so that TCP and SMC cross a link between two addresses of one host
    #[arg(long, value_name = "NAME")]
    interface: Option<String>,
    /// Give up a run after this many seconds without progress; rsockets cannot
    #[arg(long, default_value = "60", value_parser = endpoint::parse_seconds)]
    timeout: Duration,
}

impl Link {
    fn socket(&self, local: SocketAddr) -> Result<Socket> {
        let socket = self.family.open(local)?;
        socket.set_reuse_address(true)?;
        if let Some(bytes) = self.buffers {
            ensure!(bytes < 1 << 30, "--buffers must be less than 1024M");
            socket.set_send_buffer_size(bytes)?;
            socket.set_recv_buffer_size(bytes)?;
        }
        if let Some(name) = &self.interface {
            socket
                .bind_device(Some(name.as_bytes()))
                .with_context(|| format!("cannot bind to {name}"))?;
        }
        socket
            .bind(&local.into())
            .with_context(|| format!("cannot bind to {local}"))?;
        Ok(socket)
    }

    /// A socket for one exchange. It gets no call that it can do without, as each would be measured.
    fn brief_socket(&self, local: SocketAddr) -> Result<Socket> {
        let socket = self.family.open_bare(local)?;
        match &self.interface {
            Some(name) => socket.bind_device(Some(name.as_bytes()))?,
            None => socket.bind(&local.into())?,
        }
        if self.family != Family::Rsockets {
            socket.set_read_timeout(Some(self.timeout))?;
        }
        Ok(socket)
    }

    fn ready(&self, socket: &Socket, local: SocketAddr) -> Result<()> {
        self.family.confirm(socket, local)?;
        socket.set_tcp_nodelay(self.nodelay)?;
        if self.family != Family::Rsockets {
            socket.set_read_timeout(Some(self.timeout))?;
            socket.set_write_timeout(Some(self.timeout))?;
        }
        Ok(())
    }
}

/// One end of a connection.
struct End<'a> {
    socket: &'a Socket,
    link: &'a Link,
    workload: &'a Workload,
    message: Vec<u8>,
}

impl<'a> End<'a> {
    fn new(socket: &'a Socket, link: &'a Link, workload: &'a Workload) -> Self {
        let message = vec![0; workload.largest()];
        Self {
            socket,
            link,
            workload,
            message,
        }
    }

    fn send(&mut self, number: u64) -> Result<()> {
        let message = &mut self.message[..self.workload.size_of(number)];
        payload::fill(message, number, self.workload.check);
        self.socket
            .write_all(message)
            .with_context(|| format!("cannot send message {number}"))
    }

    fn receive(&mut self, number: u64) -> Result<()> {
        let size = self.workload.size_of(number);
        let message = &mut self.message[..size];
        self.socket
            .read_exact(message)
            .with_context(|| format!("message {number} did not arrive"))?;
        payload::verify(message, number, size, self.workload.check)
    }

    fn await_confirmation(&mut self) -> Result<()> {
        self.socket
            .read_exact(&mut [0])
            .context("the server did not confirm: see what it says")
    }

    /// Returns the time of each round trip.
    fn drive(&mut self, mut numbers: Range<u64>) -> Result<Vec<Duration>> {
        let times = if self.workload.pattern == Pattern::RoundTrip {
            timed(numbers, |number| {
                self.send(number).and_then(|()| self.receive(number))
            })?
        } else {
            numbers.try_for_each(|number| self.send(number))?;
            Vec::new()
        };
        self.flush()?;
        self.await_confirmation()?;
        Ok(times)
    }

    fn answer(&mut self, numbers: Range<u64>) -> Result<()> {
        for number in numbers {
            self.receive(number)?;
            if self.workload.pattern == Pattern::RoundTrip {
                self.send(number)?;
            }
        }
        Ok(())
    }

    fn confirm(&mut self) -> Result<()> {
        self.socket.write_all(&[1])?;
        self.flush()
    }

    /// Or the last bytes of a phase could wait for a timer.
    fn flush(&self) -> Result<()> {
        self.socket.set_tcp_nodelay(true)?;
        Ok(self.socket.set_tcp_nodelay(self.link.nodelay)?)
    }
}

fn serve(local: SocketAddr, link: &Link) -> Result<()> {
    let local = with_port(local, link.port);
    let listener = link.socket(local)?;
    listener.listen(16)?;
    output::line(format!("listening on {local}"))?;
    // librspreload has no `accept4`.
    let (socket, _) = listener.accept_raw()?;
    link.ready(&socket, local)?;

    let mut length = [0; 2];
    (&socket)
        .read_exact(&mut length)
        .context("no request came")?;
    let mut request = vec![0; u16::from_be_bytes(length).into()];
    (&socket)
        .read_exact(&mut request)
        .context("no request came")?;
    let Request { workload, connect } =
        serde_json::from_slice(&request).context("the request is not a workload")?;
    workload.validate()?;
    let mut end = End::new(&socket, link, &workload);
    end.confirm()?;
    if link.family == Family::Moved && !connect {
        ulp::answer_until_moved(&socket)?;
    }
    if connect && link.family != Family::Rsockets {
        // This limits `accept`, and accepted sockets inherit it.
        listener.set_read_timeout(Some(link.timeout))?;
    }
    for numbers in workload.phases() {
        if connect {
            connect::answer(&listener, numbers, link.family == Family::Moved)?;
        } else {
            end.answer(numbers)?;
        }
        end.confirm()?;
    }
    // Whoever closes first could cut off the other's last read.
    let _ = (&socket).read(&mut [0]);
    Ok(())
}

fn measure(
    local: SocketAddr,
    server: SocketAddr,
    request: &Request,
    link: &Link,
    json: bool,
) -> Result<()> {
    let workload = &request.workload;
    workload.validate()?;
    let socket = link.socket(local)?;
    socket.connect(&server.into()).with_context(|| {
        format!("cannot connect to {server}: is `rdsctl bench socket serve` running there?")
    })?;
    link.ready(&socket, local)?;
    let text = serde_json::to_vec(request)?;
    (&socket).write_all(&[&u16::try_from(text.len())?.to_be_bytes(), &text[..]].concat())?;
    let mut end = End::new(&socket, link, workload);
    end.await_confirmation()?;
    if request.connect {
        return measure_connects(local, server, &mut end, json);
    }
    if link.family == Family::Moved {
        ulp::send_until_moved(&socket, link.timeout)?;
    }

    let [warm_up, measured] = workload.phases();
    end.drive(warm_up)?;
    let proof = ulp::Proof::begin(link.family, &socket)?;
    let started = Instant::now();
    let times = end.drive(measured)?;
    let measurement = Measurement::new(workload, started.elapsed(), times);
    proof.check(&socket, workload)?;
    measurement.print(json)
}

fn measure_connects(
    local: SocketAddr,
    server: SocketAddr,
    end: &mut End,
    json: bool,
) -> Result<()> {
    let link = end.link;
    let exchange = |number| -> Result<Socket> {
        let socket = connect::exchange(link.brief_socket(local)?, server, number)?;
        if link.family == Family::Moved {
            ulp::send_until_moved(&socket, link.timeout)?;
        }
        Ok(socket)
    };
    let [warm_up, measured] = end.workload.phases();
    // The proofs are made here, where their system calls do not count.
    for number in warm_up {
        let socket = exchange(number)?;
        link.family.confirm(&socket, local)?;
        if link.family == Family::Unmoved {
            ulp::check_unmoved(&socket)?;
        }
    }
    end.await_confirmation()?;
    let started = Instant::now();
    let times = timed(measured, |number| exchange(number).map(drop))?;
    end.await_confirmation()?;
    let elapsed = started.elapsed();
    let workload = Workload {
        sizes: vec![1],
        ..end.workload.clone()
    };
    Measurement::new(&workload, elapsed, times).print(json)
}

pub fn run(command: Command, json: bool) -> Result<()> {
    match command {
        Command::Serve { local, link } => serve(local, &link),
        Command::Run {
            peer,
            local,
            load,
            link,
        } => {
            let (local, server) = (endpoint::source(local, peer)?, with_port(peer, link.port));
            measure(local, server, &load.into(), &link, json)
        }
    }
}
