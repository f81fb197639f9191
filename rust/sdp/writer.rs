// SPDX-License-Identifier: GPL-2.0

//! `sendmsg`.

use crate::budget::{Direction, Purpose};
use crate::connection::{Connection, Phase, State};
use crate::counters::Counter;
use crate::outbox::{Segment, LEAST_WRITE_MEMORY, WRITE_OVERHEAD};
use crate::zero_copy::{self, Deadline};
use kernel::iov::IovIterSource;
use kernel::prelude::*;
use kernel_ext::bytes::{CHUNK, LARGE_CHUNK};
use kernel_ext::fifo::Node;
use socket::{Flags, Patience, Socket, Timeout};

/// The longest write that is copied under the connection's lock.
const SMALL: usize = 512;
/// How long `SIOCOUTQ` waits for its probe, which takes one round trip.
const PROBE_MS: kernel::time::Msecs = 20;

impl State {
    /// Whether it takes data now. It fails with `EPIPE` if it never will.
    #[inline]
    fn is_open_for_writing(&self) -> Result<bool> {
        match self.phase {
            Phase::Connecting => Ok(false),
            Phase::Open if !self.shut.write => Ok(true),
            _ => Err(EPIPE),
        }
    }

    /// The memory that data on its way to the peer takes.
    #[inline]
    pub(crate) fn send_memory(&self) -> usize {
        self.outbox.memory() + self.link.as_ref().map_or(0, |link| link.in_flight)
    }

    /// Reserves `wanted` bytes of memory for a write if it can. Returns how many it has, at most.
    #[inline]
    fn reserve_to_send(&mut self, connection: &Connection, wanted: usize) -> usize {
        let held = self.send_memory();
        let Some(charge) = &mut self.charge else {
            return wanted;
        };
        if charge.reserve(Direction::Send, held + wanted, Purpose::Speed) {
            return wanted;
        }
        connection.host.stats.count(Counter::MemoryLimited);
        self.outbox.is_out_of_budget = true;
        charge.reserved(Direction::Send).saturating_sub(held)
    }

    /// Whether it is worth writing.
    #[inline]
    pub(crate) fn is_writable(&mut self, connection: &Connection) -> bool {
        self.outbox.has_ample_room(self.options.send_buffer)
            && !self.write_turn.is_contended()
            && self.reserve_to_send(connection, LEAST_WRITE_MEMORY) == LEAST_WRITE_MEMORY
    }

    /// The same, but if it is not, those who wait are woken when it is.
    #[inline]
    pub(crate) fn watch_writable(&mut self, connection: &Connection) -> bool {
        let is_writable = self.is_writable(connection);
        if !is_writable {
            self.await_room(connection);
        }
        is_writable
    }

    fn await_room(&mut self, connection: &Connection) {
        self.outbox.is_watched = true;
        if let Some(link) = &mut self.link {
            if self.outbox.is_out_of_budget && link.holds_unsignaled() && !link.is_probing() {
                link.ask_for_probe();
                self.pump(connection);
            }
        }
    }
}

/// Adds a small write to a segment that is waiting anyway. Returns whether it could.
#[inline]
fn join_waiting(connection: &Connection, from: &mut IovIterSource<'_>, len: usize) -> bool {
    let state = &mut *connection.state.lock();
    let may_delay = state.tuning.may_delay();
    let Some(link) = state
        .link
        .as_ref()
        .filter(|link| link.holds_back(may_delay))
    else {
        return false;
    };
    let capacity = link.segment_len(may_delay);
    !state.shut.write
        && state.outbox.room(state.options.send_buffer) >= len
        && state.outbox.try_append(from, len, capacity)
}

struct Write<'a> {
    connection: &'a Connection,
    socket: &'a Socket,
    flags: Flags,
    len: usize,
    done: usize,
    /// Once zero copy has been tried, which uses some of its time.
    deadline: Option<Deadline>,
}

impl Write<'_> {
    /// Copies into one segment. Returns `false` if the outbox has no room.
    #[inline]
    fn copy(&mut self, from: &mut IovIterSource<'_>) -> Result<bool> {
        let (connection, left) = (self.connection, self.len - self.done);
        let mut state = connection.state.lock();
        if !state.is_open_for_writing()? {
            return Ok(false);
        }
        let mut room = state.outbox.room(state.options.send_buffer);
        if left == 0 || room == 0 {
            return Ok(left == 0);
        }
        let link = state.link.as_ref().ok_or(EPIPE)?;
        let (capacity, most_chunks) = (
            link.segment_len(state.tuning.may_delay()),
            link.most_chunks(),
        );
        let before = state.outbox.tail_len();
        let mut len = left.min(room).min(capacity.saturating_sub(before));
        let mut piece = match before {
            0 => len.next_power_of_two().clamp(CHUNK, LARGE_CHUNK),
            _ if capacity <= CHUNK => CHUNK,
            _ => LARGE_CHUNK,
        };
        let wanted = ((len + piece - 1) & !(piece - 1)) + WRITE_OVERHEAD;
        let memory = state.reserve_to_send(connection, wanted);
        if memory < wanted {
            if memory < LEAST_WRITE_MEMORY {
                return Ok(false);
            }
            piece = CHUNK;
            room = room.min((memory - WRITE_OVERHEAD) / CHUNK * CHUNK);
            len = len.min(room);
        }
        let lent = state.outbox.lend(memory);
        drop(state);

        let mut copied = Ok(());
        let segment = lent.map_or_else(|| Node::new(Segment::default(), GFP_KERNEL), Ok);
        let segment = segment.map(|mut segment| {
            copied = segment.append(from, len, piece, most_chunks);
            segment
        });

        let mut state = connection.state.lock();
        // An ended connection has a new outbox, which knows nothing of this loan.
        if state.phase == Phase::Open {
            state.outbox.end_loan(memory);
        }
        state.is_open_for_writing()?;
        let mut segment = segment?;
        let added = segment.bytes.len() - before;
        let is_last = added == left || (added == room && memory == wanted);
        let is_urgent = self.flags.urgent() && copied.is_ok() && is_last;
        segment.is_urgent = is_urgent;
        let is_full = before + added >= capacity || (copied.is_ok() && added < len);
        state.outbox.put(segment, added, is_full);
        if let Some(link) = state.link.as_mut().filter(|_| is_urgent) {
            link.talk.set_urgent(true);
            connection.host.stats.count(Counter::UrgentSent);
        }
        state.pump(connection);
        self.done += added;
        copied.map(|()| true)
    }

    /// Writes what it can without waiting for room. Returns whether that was all.
    #[inline]
    fn advance(&mut self, from: &mut IovIterSource<'_>, is_first: bool) -> Result<bool> {
        let Some(mut reluctance) = self.connection.lock_writer() else {
            return Ok(false);
        };
        let may_lend = is_first && !self.flags.dont_wait() && !self.flags.urgent();
        if may_lend && reluctance.allows(self.len) {
            let deadline = Deadline::after(self.socket.send_timeout(false));
            self.deadline = Some(deadline);
            let (connection, socket) = (self.connection, self.socket);
            self.done += zero_copy::write(connection, socket, from, &mut reluctance, deadline);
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

    #[inline]
    fn run(&mut self, from: &mut IovIterSource<'_>) -> Result {
        if self.advance(from, true)? {
            return Ok(());
        }
        let connection = self.connection;
        let mut timeout = match self.deadline {
            Some(deadline) => deadline.timeout(),
            None => self.socket.send_timeout(self.flags.dont_wait()),
        };
        loop {
            self.socket
                .wait(Patience::Interruptible, &mut timeout, || {
                    let mut state = connection.state.lock();
                    (state.is_open_for_writing())
                        .map_or(true, |is_open| is_open && state.watch_writable(connection))
                })?;
            if self.advance(from, false)? {
                return Ok(());
            }
        }
    }
}

#[inline]
pub(crate) fn send(
    connection: &Connection,
    socket: &Socket,
    from: &mut IovIterSource<'_>,
    flags: Flags,
) -> Result<usize> {
    let len = from.len();
    if len <= SMALL && !flags.urgent() && join_waiting(connection, from, len) {
        connection.host.stats.add(Counter::BytesWritten, len);
        return Ok(len);
    }
    let mut write = Write {
        connection,
        socket,
        flags,
        len,
        done: 0,
        deadline: None,
    };
    match write.run(from) {
        Err(error) if write.done == 0 && error == EPIPE => socket.take_error().and(Err(EPIPE)),
        Err(error) if write.done == 0 => Err(error),
        _ => {
            connection.host.stats.add(Counter::BytesWritten, write.done);
            Ok(write.done)
        }
    }
}

/// `SIOCOUTQ`. The last frames of a burst ask for no completion and get no acknowledgement, so it
/// takes a probe to learn that they have arrived. Only the caller that sends it waits for it.
pub(crate) fn undelivered(connection: &Connection, socket: &Socket) -> usize {
    let mut guard = connection.state.lock();
    let state = &mut *guard;
    let is_all_sent = state.phase == Phase::Open && state.outbox.len() == 0;
    match &mut state.link {
        Some(link) if is_all_sent && link.unconfirmed() != 0 && !link.is_probing() => {
            link.ask_for_probe()
        }
        _ => return state.undelivered(),
    }
    state.pump(connection);
    drop(guard);
    let _ = socket.wait(
        Patience::Interruptible,
        &mut Timeout::after(PROBE_MS),
        || {
            let state = connection.state.lock();
            state.phase != Phase::Open || state.link.as_ref().is_none_or(|link| !link.is_probing())
        },
    );
    connection.state.lock().undelivered()
}
