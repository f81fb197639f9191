// SPDX-License-Identifier: GPL-2.0

//! `recvmsg`.

use crate::connection::{Connection, State};
use crate::recv_buf::Reader;
use crate::zero_copy::sink;
use crate::zero_copy::wait::{Deadline, MIN_LEN};
use core::ops::Range;
use kernel::iov::IovIterDest;
use kernel::prelude::*;
use kernel::sync::lock::Guard;
use kernel_ext::lock::BhBackend;
use sdp_proto::lifecycle::Phase;
use sdp_proto::Counter;
use socket::{Flags, Patience, Received, Socket, Timeout};

enum Progress {
    Done,
    Again,
    Blocked,
}

/// Copies a `part` of the reader's bytes, which has a `run` of them up to any urgent mark, and unless
/// it peeks consumes them. Returns how many, which are fewer after a fault, and holds the lock.
#[inline(always)]
pub(crate) fn copy_out<'a>(
    connection: &'a Connection,
    reader: &mut Reader,
    flags: Flags,
    part: Range<usize>,
    run: usize,
    to: &mut IovIterDest<'_>,
) -> (usize, Guard<'a, State, BhBackend>) {
    let wanted = part.end - part.start;
    let copied = if flags.discard() {
        wanted
    } else {
        reader.copy(part.start, wanted, to)
    };
    if !flags.peek() {
        reader.discard(copied);
        // After a fault an urgent byte may still be next, so the next read must look at the mark.
        reader.set_plain(if copied == 0 { 0 } else { run - copied });
    }

    let mut guard = connection.lock();
    let state = &mut *guard;
    if !flags.peek() {
        state.sock.recv_buf.consume(copied);
    }
    if state.sock.recv_buf.collect(reader) {
        state.engine.request_tick(&mut state.sock);
    }
    state.engine.data_read(&mut state.sock);
    (copied, guard)
}

/// One call.
struct Read<'a> {
    connection: &'a Connection,
    socket: &'a Socket,
    flags: Flags,
    len: usize,
    done: usize,
    /// For `MSG_PEEK`, how many bytes of the receive buffer it has passed.
    ahead: usize,
    /// What is left of `SO_RCVTIMEO`, once that has been needed.
    timeout: Option<Timeout>,
}

impl Read<'_> {
    #[inline]
    fn has_enough(&self, state: &State) -> bool {
        let least = if self.flags.wait_all() {
            self.len
        } else {
            self.len.min(state.sock.options.low_water)
        };
        self.done >= least.max(1)
    }

    fn timeout(&self) -> Timeout {
        self.timeout
            .unwrap_or_else(|| self.socket.receive_timeout(false))
    }

    /// Says what to do when there is nothing to read.
    #[inline]
    fn find_nothing(&self, state: &State) -> Result<Progress> {
        if state.life().phase() == Phase::Listening {
            Err(ENOTCONN)
        } else if self.has_enough(state) {
            Ok(Progress::Done)
        } else if state.life().may_get_more() {
            Ok(Progress::Blocked)
        } else if self.done != 0 || state.life().has_all_data() {
            Ok(Progress::Done)
        } else {
            self.socket.take_error()?;
            if state.life().is_read_shut() {
                Ok(Progress::Done)
            } else {
                Err(ENOTCONN)
            }
        }
    }

    #[inline]
    fn step(&mut self, to: &mut IovIterDest<'_>) -> Result<Progress> {
        let connection = self.connection;
        let peeks = self.flags.peek();
        let Some(mut reader) = connection.lock_reader() else {
            let has_enough = self.has_enough(&connection.lock());
            return Ok(if has_enough {
                Progress::Done
            } else {
                Progress::Blocked
            });
        };
        let run = reader.plain();
        if run > self.len - self.done && !peeks {
            return self.take(&mut reader, run, to);
        }
        let mut guard = connection.lock();
        let state = &mut *guard;
        let ahead = peeks.then_some(&mut self.ahead);
        let is_inline = state.sock.options.urgent_inline;
        let Some(run) = state
            .sock
            .recv_buf
            .next_run(ahead, self.done != 0, is_inline)
        else {
            return Ok(Progress::Done);
        };
        if run == 0 && state.has_src_avail() {
            if !sink::suits(self.flags, self.len, self.timeout()) {
                state.decline_src_avail();
            } else if !self.has_enough(state) || self.len - self.done >= MIN_LEN {
                drop(guard);
                let deadline = Deadline::after(self.timeout());
                self.done += sink::read(connection, self.socket, to, deadline);
                self.timeout = Some(deadline.timeout());
                return Ok(if self.done == self.len {
                    Progress::Done
                } else {
                    Progress::Again
                });
            }
        }
        if run == 0 {
            // Skipping an urgent byte may have made room.
            state.engine.data_read(&mut state.sock);
            return self.find_nothing(state);
        }
        let delivery = state.sock.recv_buf.hand_over();
        drop(guard);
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
        let wanted = run.min(self.len - self.done);
        let part = self.ahead..self.ahead + wanted;
        let (copied, guard) = copy_out(self.connection, reader, self.flags, part, run, to);
        self.done += copied;
        if self.flags.peek() {
            self.ahead += copied;
        }
        let state = &*guard;
        let has_more = || state.sock.recv_buf.unread() > self.ahead || state.has_src_avail();
        if copied != wanted {
            Err(EFAULT)
        } else if self.done == self.len || (!has_more() && self.has_enough(state)) {
            Ok(Progress::Done)
        } else {
            Ok(Progress::Again)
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
                            let state = self.connection.lock();
                            let has_news = state.sock.recv_buf.unread() > self.ahead
                                || state.has_src_avail()
                                || !state.life().may_get_more();
                            has_news && !state.sock.read_turn.is_contended()
                        })?;
                    self.timeout = Some(timeout);
                }
            }
        }
    }
}

fn receive_urgent(state: &mut State, peek: bool) -> Result<Received> {
    if state.life().phase() == Phase::Listening {
        return Err(ENOTCONN);
    }
    if state.sock.options.urgent_inline {
        return Err(EINVAL);
    }
    let was_cut_off = state.life().phase() == Phase::Ended && !state.life().has_all_data();
    match state.sock.recv_buf.read_urgent(peek || was_cut_off)? {
        _ if was_cut_off => Err(ENOTCONN),
        Some(byte) => Ok(Received::Urgent(byte)),
        None if state.life().is_read_shut() => Ok(Received::Bytes(0)),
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
        return receive_urgent(&mut connection.lock(), flags.peek());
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
        _ => connection.stats().add(Counter::RxBytes, read.done),
    }
    Ok(Received::Bytes(read.done))
}
