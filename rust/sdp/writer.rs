// SPDX-License-Identifier: GPL-2.0

//! `sendmsg`.

use crate::connection::{Connection, Phase, State};
use crate::counters::Counter;
use crate::outbox::Segment;
use crate::zero_copy::{self, Deadline};
use kernel::iov::IovIterSource;
use kernel::prelude::*;
use kernel_ext::bytes::{CHUNK, LARGE_CHUNK};
use kernel_ext::fifo::Node;
use socket::{Flags, Patience, Socket};

/// The longest write that is copied under the connection's lock.
const SMALL: usize = 512;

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
        && state.outbox.room(state.send_limit(&connection.host)) >= len
        && state.outbox.try_append(from, len, capacity)
}

struct Write<'a> {
    connection: &'a Connection,
    socket: &'a Socket,
    flags: Flags,
    len: usize,
    done: usize,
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
        let limit = state.send_limit(&connection.host);
        let room = state.outbox.room(limit);
        if left == 0 || room == 0 {
            state.outbox.watch_room(limit);
            return Ok(left == 0);
        }
        let capacity = state
            .link
            .as_ref()
            .ok_or(EPIPE)?
            .segment_len(state.tuning.may_delay());
        let lent = state.outbox.lend();
        drop(state);

        let mut segment = lent.map_or_else(|| Node::new(Segment::default(), GFP_KERNEL), Ok)?;
        let before = segment.bytes.len();
        let len = left.min(room).min(capacity.saturating_sub(before));
        let piece = match before {
            0 => len.next_power_of_two().clamp(CHUNK, LARGE_CHUNK),
            _ => LARGE_CHUNK,
        };
        let copied = segment.bytes.append_from_iter(from, len, piece);
        let added = segment.bytes.len() - before;
        let is_urgent = self.flags.urgent() && copied.is_ok() && len == left.min(room);
        segment.is_urgent = is_urgent;

        let mut state = connection.state.lock();
        state.is_open_for_writing()?;
        state.outbox.put(segment, added, before + added >= capacity);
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
        let mut reluctance = self.connection.lock_writer();
        let may_lend = is_first && !self.flags.dont_wait() && !self.flags.urgent();
        let mut lends = may_lend && reluctance.allows(self.len);
        let patience = lends.then(|| Deadline::after(self.socket.send_timeout(false)));
        while let Some(deadline) = patience.filter(|_| lends) {
            if !self.connection.state.lock().is_open_for_writing()? {
                break;
            }
            let (taken, goes_on) = zero_copy::lend(
                self.connection,
                self.socket,
                from,
                &mut reluctance,
                deadline,
            );
            self.done += taken;
            if self.done == self.len {
                return Ok(true);
            }
            lends = goes_on && zero_copy::is_large(self.len - self.done);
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
        let mut timeout = self.socket.send_timeout(self.flags.dont_wait());
        loop {
            self.socket
                .wait(Patience::Interruptible, &mut timeout, || {
                    let mut state = connection.state.lock();
                    let limit = state.send_limit(&connection.host);
                    (state.is_open_for_writing())
                        .map_or(true, |is_open| is_open && state.outbox.watch_room(limit))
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
