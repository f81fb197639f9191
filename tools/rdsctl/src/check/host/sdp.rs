// SPDX-License-Identifier: GPL-2.0

//! The steps on an SDP socket.

use crate::bench::family::Family;
use crate::check::failure::{time_left, Failure, OrFail, Result};
use crate::check::image::{Content, Image, Span, ALIGNMENT, ARENA};
use crate::check::step::ZERO_COPY;
use crate::endpoint::with_port;
use socket2::{Socket, TcpKeepalive};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::time::{Duration, Instant};

/// SDP copies for a call that has no more than this left of its time-out.
const ZERO_COPY_TIME: Duration = Duration::from_secs(10);
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

pub struct End {
    local: SocketAddr,
    peer: SocketAddr,
    listener_port: Option<u16>,
    listener: Option<Socket>,
    stream: Option<Socket>,
    /// Holds an aligned arena.
    buffer: Vec<u8>,
}

impl End {
    pub fn new(local: SocketAddr, peer: SocketAddr) -> Self {
        Self {
            local,
            peer,
            listener_port: None,
            listener: None,
            stream: None,
            buffer: vec![0; ALIGNMENT + ARENA],
        }
    }

    /// Whichever host has the listener.
    pub fn listener_port(&self) -> Option<u16> {
        self.listener_port
    }

    fn bind(&self) -> Result<Socket> {
        let socket = Family::Sdp.open(self.local).map_err(|error| Failure {
            errno: error.downcast_ref().and_then(io::Error::raw_os_error),
            ..Failure::new("cannot make an SDP socket")
        })?;
        let bound = socket.bind(&self.local.into());
        bound.or_fail("cannot bind an SDP socket")?;
        Ok(socket)
    }

    pub fn listen(&mut self) -> Result<u16> {
        let listener = self.bind()?;
        let address = listener.listen(1).and_then(|()| listener.local_addr());
        let address = address.or_fail("cannot listen")?.as_socket();
        self.listener = Some(listener);
        self.listener_port = address.map(|it| it.port());
        let port = self.listener_port;
        port.ok_or_else(|| Failure::new("the listener has no port"))
    }

    pub fn connect(&mut self, port: u16, deadline: Instant) -> Result {
        self.listener_port = Some(port);
        let socket = self.bind()?;
        socket
            .connect_timeout(&with_port(self.peer, port).into(), time_left(deadline)?)
            .or_fail("cannot connect")?;
        self.adopt(socket)
    }

    pub fn accept(&mut self, deadline: Instant) -> Result {
        let listener = self.listener.take();
        let listener = listener.ok_or_else(|| Failure::new("there is no listener"))?;
        loop {
            let (socket, from) = listener
                .set_read_timeout(Some(time_left(deadline)?))
                .and_then(|()| listener.accept())
                .or_fail("cannot accept")?;
            if from.as_socket().map(|it| it.ip()) == Some(self.peer.ip()) {
                return self.adopt(socket);
            }
        }
    }

    fn adopt(&mut self, socket: Socket) -> Result {
        // After a failure, a socket that went on sending would keep `sdp.ko` from unloading.
        socket
            .set_linger(Some(Duration::ZERO))
            .and_then(|()| socket.set_tcp_nodelay(true))
            .or_fail("cannot set the socket's options")?;
        self.stream = Some(socket);
        Ok(())
    }

    /// Moves the data of `before` by `call`, after which the buffer must hold `after`.
    fn transfer(
        &mut self,
        before: Image,
        after: Content,
        deadline: Instant,
        what: &'static str,
        call: impl Fn(&Socket, &mut [u8], Duration) -> io::Result<usize>,
    ) -> Result {
        let stream = connected(&self.stream)?;
        let start = self.buffer.as_ptr().align_offset(ALIGNMENT);
        let (arena, span) = (&mut self.buffer[start..], before.span);
        arena[span.with_guards()?].copy_from_slice(&before.bytes()?);
        let mut rest = span.range()?;
        while !rest.is_empty() {
            let mut timeout = time_left(deadline).map_err(|it| it.during(what))?;
            if span.len >= ZERO_COPY {
                timeout += ZERO_COPY_TIME;
            }
            match call(stream, &mut arena[rest.clone()], timeout) {
                Ok(0) => return Err(Failure::new("the stream ended early")),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                moved => rest.start += moved.or_fail(what)?,
            }
        }
        Image::new(span, before.number, after).verify(&arena[span.with_guards()?])
    }

    pub fn write(&mut self, span: Span, number: u64, deadline: Instant) -> Result {
        let write = |mut stream: &Socket, data: &mut [u8], timeout| {
            stream.set_write_timeout(Some(timeout))?;
            stream.write(data)
        };
        let source = Image::new(span, number, Content::Source);
        self.transfer(source, Content::Source, deadline, "cannot write", write)
    }

    pub fn read(&mut self, span: Span, number: u64, deadline: Instant) -> Result {
        let sink = Image::new(span, number, Content::EmptySink);
        self.transfer(sink, Content::FullSink, deadline, "no data came", read)
    }

    pub fn keep_alive(&self) -> Result {
        let timing = TcpKeepalive::new()
            .with_time(PROBE_INTERVAL)
            .with_interval(PROBE_INTERVAL);
        let set = connected(&self.stream)?.set_tcp_keepalive(&timing);
        set.or_fail("cannot set SO_KEEPALIVE")
    }

    pub fn finish(&self, deadline: Instant) -> Result {
        let stream = connected(&self.stream)?;
        stream
            .shutdown(Shutdown::Write)
            .or_fail("cannot shut down")?;
        if read(stream, &mut [0], time_left(deadline)?).or_fail("the stream did not end")? != 0 {
            return Err(Failure::new("more bytes came than were written"));
        }
        stream.set_linger(None).or_fail("cannot set SO_LINGER")
    }
}

fn connected(stream: &Option<Socket>) -> Result<&Socket> {
    let stream = stream.as_ref();
    stream.ok_or_else(|| Failure::new("there is no SDP connection"))
}

fn read(mut stream: &Socket, data: &mut [u8], timeout: Duration) -> io::Result<usize> {
    stream.set_read_timeout(Some(timeout))?;
    stream.read(data)
}
