// SPDX-License-Identifier: GPL-2.0

//! `sendmsg`.

use crate::connection::{Connection, State};
use crate::send_buf::{Segment, MIN_WRITE_MEMORY, WRITE_OVERHEAD};
use crate::zero_copy::source;
use crate::zero_copy::wait::Deadline;
use kernel::iov::IovIterSource;
use kernel::prelude::*;
use kernel::time::Msecs;
use kernel_ext::bytes::{CHUNK, LARGE_CHUNK};
use kernel_ext::fifo::Node;
use sdp_proto::lifecycle::Phase;
use sdp_proto::ways::Outbound;
use sdp_proto::Counter;
use socket::{Flags, Patience, Socket, Timeout};

/// The longest write that is copied under the connection's lock.
const SMALL: usize = 512;
/// How long `SIOCOUTQ` waits for its probe, which takes one round trip.
const PROBE_MS: Msecs = 20;
/// How soon a blocking write tries again after a failed allocation.
const ALLOCATION_RETRY_MS: Msecs = 20;

/// Whether the socket takes data now. It fails with `EPIPE` if it never will.
#[inline]
fn is_open_for_writing(state: &State) -> Result<bool> {
    match state.life().phase() {
        _ if state.engine.outbound() != Outbound::Rdma => Err(EPIPE),
        Phase::Connecting => Ok(false),
        Phase::Open if !state.life().is_write_shut() => Ok(true),
        _ => Err(EPIPE),
    }
}

/// The fast path: adds a small write to a segment that is held back anyway. Returns whether it has.
#[inline(always)]
pub(crate) fn join_waiting(
    connection: &Connection,
    from: &mut IovIterSource<'_>,
    len: usize,
) -> bool {
    if len > SMALL {
        return false;
    }
    let State { engine, sock, .. } = &mut *connection.lock();
    let nagle = sock.tuning.nagle();
    let Some(link) = engine.link() else {
        return false;
    };
    link.holds_back(nagle)
        && !engine.life().is_write_shut()
        && sock.send_buf.room(sock.options.send_buffer) >= len
        && sock.send_buf.try_append(from, len, link.segment_len(nagle))
}

/// One call.
struct Write<'a> {
    connection: &'a Connection,
    socket: &'a Socket,
    flags: Flags,
    len: usize,
    done: usize,
    /// The socket is TCP's. So the call does not wait for memory.
    is_for_tcp: bool,
    /// Once zero copy has been tried, which uses some of its time.
    deadline: Option<Deadline>,
}

impl Write<'_> {
    /// Copies into one segment. Returns `false` if the send buffer has no room.
    #[inline]
    fn copy(&mut self, from: &mut IovIterSource<'_>) -> Result<bool> {
        let connection = self.connection;
        let left = self.len - self.done;
        let mut state = connection.lock();
        if !is_open_for_writing(&state)? {
            return Ok(false);
        }
        let mut room = state.sock.send_buf.room(state.sock.options.send_buffer);
        if left == 0 || room == 0 {
            return Ok(left == 0);
        }
        let link = state.engine.link().ok_or(EPIPE)?;
        let capacity = link.segment_len(state.sock.tuning.nagle());
        let max_chunks = link.send_queue().max_chunks();
        let in_flight = state.engine.in_flight();
        let before = state.sock.send_buf.tail_len();
        let mut len = left.min(room).min(capacity.saturating_sub(before));
        // The size of new chunks. A segment that a second write adds to will probably fill up.
        let mut piece = match before {
            0 => len.next_power_of_two().clamp(CHUNK, LARGE_CHUNK),
            _ if capacity <= CHUNK => CHUNK,
            _ => LARGE_CHUNK,
        };
        // `piece` is a power of two.
        let wanted = ((len + piece - 1) & !(piece - 1)) + WRITE_OVERHEAD;
        let memory = state.sock.reserve_to_send(in_flight, wanted);
        if memory < wanted {
            if memory < MIN_WRITE_MEMORY {
                return if self.is_for_tcp {
                    Err(ENOMEM)
                } else {
                    Ok(false)
                };
            }
            piece = CHUNK;
            room = room.min((memory - WRITE_OVERHEAD) / CHUNK * CHUNK);
            len = len.min(room);
        }
        let mut existing = state.sock.send_buf.begin_write(memory);
        let in_large_chunks = match piece {
            LARGE_CHUNK => {
                len.saturating_sub(existing.as_mut().map_or(0, |it| it.spare_capacity()))
            }
            _ => 0,
        };
        let spares = state.sock.take_spare_chunks(in_flight, in_large_chunks);
        drop(state);

        let mut copied = Ok(());
        let segment = existing.map_or_else(|| Node::new(Segment::default(), GFP_KERNEL), Ok);
        let segment = segment.map(|mut segment| {
            if self.is_for_tcp {
                copied = segment.make_shareable();
            }
            copied = copied.and_then(|()| segment.append(from, len, piece, max_chunks, spares));
            segment
        });

        let mut state = connection.lock();
        // An ended connection has a new send buffer, which never counted this memory. That of a TCP
        // socket stays until the writer's mutex is free, and is then given to TCP.
        if self.is_for_tcp || state.life().is_open() {
            state.sock.send_buf.end_write(memory);
        }
        if !self.is_for_tcp {
            is_open_for_writing(&state)?;
        }
        let segment = segment?;
        let added = segment.len() - before;
        // As with TCP, `MSG_OOB` marks the last byte before the call returns or blocks.
        let is_last = added == left || (added == room && memory == wanted);
        let is_urgent = self.flags.urgent() && copied.is_ok() && is_last;
        let is_full = before + added >= capacity || (copied.is_ok() && added < len);
        state.sock.send_buf.put(segment, added, is_full, is_urgent);
        if is_urgent {
            let State { engine, sock, .. } = &mut *state;
            engine.urgent_written(sock);
        }
        state.pump();
        self.done += added;
        copied.map(|()| true)
    }

    /// Writes what it can without waiting for room. Returns whether that was all.
    #[inline]
    fn advance(&mut self, from: &mut IovIterSource<'_>, is_first: bool) -> Result<bool> {
        let Some(mut backoff) = self.connection.lock_writer() else {
            // That turn can outlast the connection, and then there is no room to wait for.
            return is_open_for_writing(&self.connection.lock()).map(|_| false);
        };
        let may_advertise = is_first && !self.flags.dont_wait() && !self.flags.urgent();
        if may_advertise && source::is_large(self.connection, self.len) && backoff.allows() {
            let deadline = Deadline::after(self.socket.send_timeout(false));
            self.deadline = Some(deadline);
            self.done += source::write(self.connection, self.socket, from, &mut backoff, deadline);
            if self.done == self.len {
                return Ok(true);
            }
        }
        while self.copy(from)? {
            if self.done == self.len {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn await_room(&self, timeout: &mut Timeout) -> Result {
        self.socket.wait(Patience::Interruptible, timeout, || {
            let mut state = self.connection.lock();
            match is_open_for_writing(&state) {
                Ok(is_open) => is_open && state.poll_writable(),
                Err(_) => true,
            }
        })
    }

    /// Pauses after a failed allocation, as TCP does. Nothing announces that memory is back.
    #[cold]
    fn await_memory(&self, timeout: &mut Timeout) -> Result {
        let deadline = Deadline::after(*timeout);
        if deadline.left() == 0 {
            return Err(EAGAIN);
        }
        let mut pause = Timeout::after(deadline.left().min(ALLOCATION_RETRY_MS));
        let has_ended = || is_open_for_writing(&self.connection.lock()).is_err();
        let waited = self
            .socket
            .wait(Patience::Interruptible, &mut pause, has_ended);
        *timeout = deadline.timeout();
        match waited {
            Err(error) if error == EAGAIN => Ok(()),
            // The pause's own limit must not keep a call without a timeout from being restarted.
            Err(_) if *timeout == Timeout::ENDLESS => Err(ERESTARTSYS),
            waited => waited,
        }
    }

    #[inline]
    fn run(&mut self, from: &mut IovIterSource<'_>) -> Result {
        let mut advanced = self.advance(from, true);
        if advanced == Ok(true) {
            return Ok(());
        }
        let mut timeout = match self.deadline {
            Some(deadline) => deadline.timeout(),
            None => self.socket.send_timeout(self.flags.dont_wait()),
        };
        loop {
            match advanced {
                Ok(true) => return Ok(()),
                Ok(false) => self.await_room(&mut timeout)?,
                // A call that may not wait gets `ENOMEM`: after `EAGAIN` no event would follow.
                Err(error) if error == ENOMEM && !self.flags.dont_wait() && !self.is_for_tcp => {
                    self.await_memory(&mut timeout)?
                }
                Err(error) => return Err(error),
            }
            advanced = self.advance(from, false);
        }
    }
}

/// Returns how many bytes it has taken, and why no more.
#[inline(always)]
fn write(
    connection: &Connection,
    socket: &Socket,
    from: &mut IovIterSource<'_>,
    flags: Flags,
    is_for_tcp: bool,
) -> (usize, Result) {
    let len = from.len();
    let mut write = Write {
        connection,
        socket,
        flags,
        len,
        done: 0,
        is_for_tcp,
        deadline: None,
    };
    let outcome = write.run(from);
    (write.done, outcome)
}

/// The same for a TCP socket. `EPIPE` says that the rest must go by TCP.
#[inline]
pub(crate) fn copy_in(
    connection: &Connection,
    socket: &Socket,
    from: &mut IovIterSource<'_>,
    flags: Flags,
) -> (usize, Result) {
    write(connection, socket, from, flags, true)
}

#[inline]
pub(crate) fn send(
    connection: &Connection,
    socket: &Socket,
    from: &mut IovIterSource<'_>,
    flags: Flags,
) -> Result<usize> {
    let len = from.len();
    if !flags.urgent() && join_waiting(connection, from, len) {
        connection.stats().add(Counter::TxBytes, len);
        return Ok(len);
    }
    match write(connection, socket, from, flags, false) {
        (0, Err(error)) if error == EPIPE => socket.take_error().and(Err(EPIPE)),
        (0, Err(error)) => Err(error),
        (done, _) => {
            connection.stats().add(Counter::TxBytes, done);
            Ok(done)
        }
    }
}

/// `SIOCOUTQ`. A caller that has to send a probe waits briefly for the answer.
pub(crate) fn undelivered(connection: &Connection, socket: &Socket) -> usize {
    let mut guard = connection.lock();
    let state = &mut *guard;
    if !state.engine.confirm_delivery(&mut state.sock) {
        return state.undelivered();
    }
    drop(guard);
    let is_answered = || {
        let state = connection.lock();
        !state.life().is_open() || state.engine.link().is_none_or(|link| !link.is_probing())
    };
    let _ = socket.wait(
        Patience::Interruptible,
        &mut Timeout::after(PROBE_MS),
        is_answered,
    );
    connection.lock().undelivered()
}
