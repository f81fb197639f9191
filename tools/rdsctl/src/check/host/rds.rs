// SPDX-License-Identifier: GPL-2.0

//! The steps on an RDS socket.

use super::memory;
use crate::bench::payload::{self, Check};
use crate::check::failure::{time_left, Failure, OrFail, Result};
use crate::check::image::Span;
use crate::check::step::{Batch, Direction, Remote};
use rds_socket::rdma::{Atomic, Cookie, Event, Operation};
use rds_socket::{Socket, Transport, MAX_MESSAGE};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

const BUFFER_BYTES: i32 = 4 << 20;
const RETRY_PAUSE: Duration = Duration::from_millis(1);
/// `SO_SNDBUF` does not bound tiny messages. This is enough to wrap the largest ring five times.
const MOST_MESSAGES: u64 = 5 << 14;

pub struct End {
    socket: Socket,
    peer: SocketAddr,
    lent: Option<Cookie>,
    /// Messages and operations so far. It is also the token of the last operation.
    sent: u64,
    /// An operation has had no notification. Each pins pages, so no other may follow it.
    is_waiting: bool,
}

impl End {
    pub fn open(local: SocketAddr, peer: SocketAddr, tos: u8) -> Result<Self> {
        let open = || {
            let socket = Socket::unbound()?;
            socket.set_transport(Transport::Rdma)?;
            socket.bind(local)?;
            socket.set_tos(tos)?;
            socket.set_buffers(BUFFER_BYTES)?;
            Ok(socket)
        };
        Ok(Self {
            socket: open().or_fail("cannot bind an RDS socket (see `rdsctl status`)")?,
            peer,
            lent: None,
            sent: 0,
            is_waiting: false,
        })
    }

    pub fn port_and_room(&self) -> Result<(u16, usize)> {
        let ask = || {
            Ok((
                self.socket.local_address()?.port(),
                self.socket.longest_message()?,
            ))
        };
        ask().or_fail("cannot ask about the socket")
    }

    pub fn join(&mut self, port: u16) {
        self.peer.set_port(port);
    }

    /// Polls, as a blocking send to a congested port has no time limit.
    fn retry<T>(
        &self,
        what: &'static str,
        deadline: Instant,
        call: impl Fn(&Socket) -> io::Result<T>,
    ) -> Result<T> {
        time_left(deadline)?;
        self.socket.set_nonblocking(true).or_fail(what)?;
        loop {
            let result = call(&self.socket);
            let errno = result.as_ref().err().and_then(io::Error::raw_os_error);
            if !matches!(errno, Some(libc::EAGAIN | libc::ENOBUFS)) || Instant::now() >= deadline {
                return result.or_fail(what);
            }
            std::thread::sleep(RETRY_PAUSE);
        }
    }

    fn wait<T>(
        &self,
        what: &'static str,
        deadline: Instant,
        mut call: impl FnMut(&Socket) -> io::Result<T>,
    ) -> Result<T> {
        self.socket.set_nonblocking(false).or_fail(what)?;
        loop {
            let left = time_left(deadline).map_err(|it| it.during(what))?;
            self.socket.set_timeout(Some(left)).or_fail(what)?;
            match call(&self.socket) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                result => return result.or_fail(what),
            }
        }
    }

    fn admit(&mut self, count: u64) -> Result {
        self.sent += count;
        if self.sent > MOST_MESSAGES || self.is_waiting {
            return Err(Failure::new("too much is asked of one socket"));
        }
        Ok(())
    }

    pub fn send(&mut self, batch: Batch, deadline: Instant) -> Result {
        self.admit(batch.count.into())?;
        let mut message = buffer(batch.size)?;
        for number in numbers(batch) {
            payload::fill(&mut message, number, Check::All);
            self.retry("cannot send", deadline, |it| {
                it.send_to(&message, self.peer)
            })?;
        }
        Ok(())
    }

    pub fn receive(&mut self, batch: Batch, deadline: Instant) -> Result {
        let mut buffer = buffer(batch.size)?;
        // The spare byte shows a message that is too long.
        buffer.push(0);
        for number in numbers(batch) {
            let length = loop {
                let (length, sender) = self.wait("no message came", deadline, |it| {
                    it.receive_from(&mut buffer)
                })?;
                if (sender.ip(), sender.port()) == (self.peer.ip(), self.peer.port()) {
                    break length;
                }
            };
            payload::verify(&buffer[..length], number, batch.size, Check::All)
                .map_err(Failure::new)?;
        }
        Ok(())
    }

    pub fn lend(&mut self, span: Span, deadline: Instant) -> Result<u64> {
        self.reclaim()?;
        let memory = memory::at(span)?;
        let cookie = self.retry("cannot register memory", deadline, |it| it.register(memory))?;
        self.lent = Some(cookie);
        Ok(cookie.0)
    }

    pub fn reclaim(&mut self) -> Result {
        let freed = self.lent.take().map_or(Ok(()), |it| self.socket.free(it));
        freed.or_fail("cannot free the region")
    }

    pub fn transfer(
        &mut self,
        direction: Direction,
        span: Span,
        remote: Remote,
        deadline: Instant,
    ) -> Result {
        self.admit(1)?;
        let operation = match direction {
            Direction::Read => Operation::Read(self.sent),
            Direction::Write => Operation::NotifiedWrite(self.sent),
        };
        let (local, remote) = (memory::at(span)?, (Cookie(remote.cookie), remote.offset));
        self.retry("cannot start the operation", deadline, |it| {
            it.operate_at(operation, local, remote, &[], self.peer)
        })?;
        self.notification(deadline)
    }

    pub fn atomic(
        &mut self,
        atomic: Atomic,
        span: Span,
        remote: Remote,
        deadline: Instant,
    ) -> Result {
        self.admit(1)?;
        let old = memory::at(span)?.try_into().map_err(Failure::new)?;
        let remote = (Cookie(remote.cookie), remote.offset);
        self.retry("cannot start the operation", deadline, |it| {
            it.atomic(atomic, old, remote, self.sent, self.peer)
        })?;
        self.notification(deadline)
    }

    fn notification(&mut self, deadline: Instant) -> Result {
        self.is_waiting = true;
        let event = self.wait("no notification came", deadline, |it| {
            it.next_event(&mut [])
        })?;
        match event {
            Event::Completed { token, status } if token == self.sent => {
                self.is_waiting = false;
                if status == 0 {
                    return Ok(());
                }
                Err(Failure {
                    status: Some(status),
                    ..Failure::new("the operation failed")
                })
            }
            _ => Err(Failure::new(
                "something else came in place of the notification",
            )),
        }
    }
}

/// One byte over the limit is allowed, for the kernel to refuse.
fn buffer(size: usize) -> Result<Vec<u8>> {
    if size > MAX_MESSAGE + 1 {
        return Err(Failure::new("the message is longer than any of the test's"));
    }
    Ok(vec![0; size])
}

fn numbers(batch: Batch) -> impl Iterator<Item = u64> {
    (0..batch.count).map(move |index| batch.first.wrapping_add(index.into()))
}
