// SPDX-License-Identifier: GPL-2.0

//! `recvmsg`.

use crate::connection::{Connection, Phase, State};
use crate::counters::Counter;
use crate::inbox::Reader;
use crate::link::Link;
use crate::zero_copy::{self, Deadline};
use kernel::iov::IovIterDest;
use kernel::prelude::*;
use socket::{Flags, Patience, Received, Socket, Timeout};

enum Progress {
    Done,
    Again,
    Blocked,
}

struct Read<'a> {
    connection: &'a Connection,
    socket: &'a Socket,
    flags: Flags,
    len: usize,
    done: usize,
    /// How far one that peeks has come in the inbox.
    ahead: usize,
    /// What is left of `SO_RCVTIMEO`, once that has been needed.
    timeout: Option<Timeout>,
}

impl State {
    #[inline]
    fn refill_after_read(&mut self, connection: &Connection) {
        let lacks_buffers = |link: &Link| link.lacks_buffers(|| self.fill());
        if self.link.as_deref().is_some_and(lacks_buffers) {
            self.pump(connection);
        }
    }

    #[inline]
    fn may_get_more(&self) -> bool {
        !self.shut.read && matches!(self.phase, Phase::Connecting | Phase::Open)
    }
}

impl Read<'_> {
    #[inline]
    fn has_enough(&self, state: &State) -> bool {
        let least = match self.flags.wait_all() {
            true => self.len,
            false => self.len.min(state.options.low_water),
        };
        self.done >= least.max(1)
    }

    fn timeout(&self) -> Timeout {
        (self.timeout).unwrap_or_else(|| self.socket.receive_timeout(false))
    }

    /// Whether it can wait for the peer's memory to be read into its own.
    fn suits_zero_copy(&self) -> bool {
        let Self { flags, len, .. } = *self;
        !(flags.dont_wait() || flags.peek() || flags.discard())
            && len >= zero_copy::LEAST_LEN
            && Deadline::after(self.timeout()).is_distant()
    }

    /// Says what to do when there is nothing to read.
    #[inline]
    fn find_nothing(&self, state: &State) -> Result<Progress> {
        if state.phase == Phase::Listening {
            Err(ENOTCONN)
        } else if self.has_enough(state) {
            Ok(Progress::Done)
        } else if state.may_get_more() {
            Ok(Progress::Blocked)
        } else if self.done != 0 || state.has_all_data {
            Ok(Progress::Done)
        } else {
            self.socket.take_error()?;
            state.shut.read.then_some(Progress::Done).ok_or(ENOTCONN)
        }
    }

    #[inline]
    fn step(&mut self, to: &mut IovIterDest<'_>) -> Result<Progress> {
        let (connection, peeks) = (self.connection, self.flags.peek());
        let Some(mut reader) = connection.lock_reader() else {
            let has_enough = self.has_enough(&connection.state.lock());
            return Ok(if has_enough {
                Progress::Done
            } else {
                Progress::Blocked
            });
        };
        if reader.plain > self.len - self.done && !peeks {
            let run = reader.plain;
            return self.take(&mut reader, run, to);
        }
        let mut state = connection.state.lock();
        let (ahead, is_inline) = (
            peeks.then_some(&mut self.ahead),
            state.options.urgent_inline,
        );
        let Some(run) = state.inbox.next_run(ahead, self.done != 0, is_inline) else {
            return Ok(Progress::Done);
        };
        if run == 0 && state.has_offer() {
            if !self.suits_zero_copy() {
                state.decline_offer(connection);
            } else if !self.has_enough(&state) || self.len - self.done >= zero_copy::LEAST_LEN {
                drop(state);
                let deadline = Deadline::after(self.timeout());
                self.done += zero_copy::read(connection, self.socket, to, deadline);
                self.timeout = Some(deadline.timeout());
                return Ok(if self.done == self.len {
                    Progress::Done
                } else {
                    Progress::Again
                });
            }
        }
        if run == 0 {
            // An urgent byte may have been skipped.
            state.refill_after_read(connection);
            return self.find_nothing(&state);
        }
        let delivery = state.inbox.hand_over();
        drop(state);
        reader.accept(delivery);
        self.take(&mut reader, run, to)
    }

    /// Takes what it can of a `run` of bytes that the reader has.
    #[inline(always)]
    fn take(
        &mut self,
        reader: &mut Reader,
        run: usize,
        to: &mut IovIterDest<'_>,
    ) -> Result<Progress> {
        let (connection, peeks) = (self.connection, self.flags.peek());
        let wanted = run.min(self.len - self.done);
        let copied = match self.flags.discard() {
            true => wanted,
            false => reader.copy(self.ahead, wanted, to),
        };
        self.done += copied;
        if peeks {
            self.ahead += copied;
        } else {
            reader.discard(copied);
            reader.plain = if copied == 0 { 0 } else { run - copied };
        }

        let mut state = connection.state.lock();
        if !peeks {
            state.inbox.consume(copied);
        }
        if state.inbox.collect(reader) {
            state.keep_ticking();
        }
        state.refill_after_read(connection);
        let has_more = || state.inbox.unread() > self.ahead || state.has_offer();
        match copied == wanted {
            false => Err(EFAULT),
            true if self.done == self.len => Ok(Progress::Done),
            true if !has_more() && self.has_enough(&state) => Ok(Progress::Done),
            true => Ok(Progress::Again),
        }
    }

    #[inline]
    fn run(&mut self, to: &mut IovIterDest<'_>) -> Result {
        loop {
            match self.step(to)? {
                Progress::Done => return Ok(()),
                Progress::Again => {}
                Progress::Blocked if self.flags.dont_wait() => return Err(EAGAIN),
                Progress::Blocked => {
                    let mut timeout = self.timeout();
                    self.socket
                        .wait(Patience::Interruptible, &mut timeout, || {
                            let state = self.connection.state.lock();
                            let has_news = state.inbox.unread() > self.ahead
                                || state.has_offer()
                                || !state.may_get_more();
                            has_news && !state.read_turn.is_contended()
                        })?;
                    self.timeout = Some(timeout);
                }
            }
        }
    }
}

fn receive_urgent(state: &mut State, peek: bool) -> Result<Received> {
    if state.phase == Phase::Listening {
        return Err(ENOTCONN);
    }
    if state.options.urgent_inline {
        return Err(EINVAL);
    }
    let was_cut_off = state.phase == Phase::Ended && !state.has_all_data;
    match state.inbox.read_urgent(peek || was_cut_off)? {
        _ if was_cut_off => Err(ENOTCONN),
        Some(byte) => Ok(Received::Urgent(byte)),
        None if state.shut.read => Ok(Received::Bytes(0)),
        None => Err(EAGAIN),
    }
}

#[inline]
pub(crate) fn receive(
    connection: &Connection,
    socket: &Socket,
    to: &mut IovIterDest<'_>,
    flags: Flags,
) -> Result<Received> {
    if flags.urgent() {
        return receive_urgent(&mut connection.state.lock(), flags.peek());
    }
    let mut read = Read {
        connection,
        socket,
        flags,
        len: to.len(),
        done: 0,
        ahead: 0,
        timeout: None,
    };
    match read.run(to) {
        Err(error) if read.done == 0 => return Err(error),
        _ if flags.peek() => {}
        _ => connection.host.stats.add(Counter::BytesRead, read.done),
    }
    Ok(Received::Bytes(read.done))
}
