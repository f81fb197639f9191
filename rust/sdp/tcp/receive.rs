// SPDX-License-Identifier: GPL-2.0

//! `recvmsg`, and the receiving direction's way to RDMA and back.
//!
//! Only TCP's own bytes wake a call that sleeps inside TCP. So while there is an RDMA connection,
//! or may soon be one, a call asks TCP only for what is there and does its waiting here.

use super::mover::{wake_returned, Mover};
use super::{Call, TcpEnd};
use crate::budget::Direction;
use crate::connection::{Connection, Kernel};
use crate::reader;
use crate::recv_buf::{Reader, RecvBuf};
use crate::sock_state::SockState;
use kernel::prelude::*;
use kernel_ext::bytes::CHUNK;
use kernel_ext::chunk::Chunk;
use kernel_ext::fifo::Node;
use sdp_proto::inbound::{self, Progress, Receiver, TcpQueue};
use sdp_proto::io::Purpose;
use sdp_proto::ways::Inbound;
use sdp_proto::Engine;
use socket::tcp::{Incoming, State, TcpSock};
use socket::{events, Patience};

/// TCP takes one segment of up to this size even into a tiny buffer.
const MAX_SEGMENT: usize = 64 << 10;

/// A call is inside TCP's receiving code, so the peer cannot be told that we are ready.
pub(super) struct Inside<'a>(&'a TcpEnd);

impl Drop for Inside<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.0.receivers.leave() {
            if let Some(mover) = self.0.mover() {
                mover.schedule();
            }
        }
    }
}

#[inline]
pub(super) fn enter(end: &TcpEnd) -> Option<Inside<'_>> {
    if end.receivers.is_diverted() {
        return None;
    }
    let may_go_on = end.receivers.enter();
    let inside = Inside(end);
    may_go_on.then_some(inside)
}

/// The socket, while its readers are kept waiting.
struct Queues<'a> {
    connection: &'a Connection,
    reader: &'a mut Reader,
    sock: &'a TcpSock,
    is_restored: bool,
}

impl Queues<'_> {
    fn pull_chunk(&self, len: usize) -> Result {
        let mut chunk = Node::new(Chunk::with_capacity(CHUNK, GFP_KERNEL)?, GFP_KERNEL)?;
        chunk.extend_with(len, 0, GFP_KERNEL)?;
        if !self.sock.read(&mut chunk) {
            return Err(EFAULT);
        }
        self.connection.lock().sock.recv_buf.push(chunk);
        Ok(())
    }
}

impl Receiver for Queues<'_> {
    type Io = Kernel;

    fn lock<R>(&mut self, call: impl FnOnce(&mut Engine<Kernel>, &mut SockState) -> R) -> R {
        let state = &mut *self.connection.lock();
        call(&mut state.engine, &mut state.sock)
    }

    fn queue(&mut self) -> TcpQueue {
        let state = self.sock.exact_state();
        TcpQueue {
            end: state.rcv_end,
            unread: state.unread,
            has_urgent: state.has_urgent,
            has_fin: state.has_fin,
            is_closed: state.is_closed(),
        }
    }

    fn read(&mut self, bytes: &mut [u8]) -> bool {
        self.sock.read(bytes)
    }

    fn discard(&mut self, len: usize) -> bool {
        self.sock.discard(len)
    }

    fn pull(&mut self, len: usize) -> bool {
        let is_allowed = self.lock(|_, sock| {
            // Otherwise each move would let a peer add to what a program does not read.
            let memory = sock.memory.reserved(Direction::Receive) + len + len / 64;
            len <= 2 * sock.options.receive_buffer + MAX_SEGMENT
                && (sock.memory).reserve(Direction::Receive, memory, Purpose::Speed)
        });
        let mut starts = (0..len).step_by(CHUNK);
        is_allowed && starts.all(|at| self.pull_chunk(CHUNK.min(len - at)).is_ok())
    }

    fn restore(&mut self) -> bool {
        let (delivery, len) = self.lock(|_, sock| {
            let buffer = &mut sock.recv_buf;
            (buffer.hand_over(), buffer.unread())
        });
        self.reader.accept(delivery);
        let mut done = 0;
        self.is_restored = self.sock.put_back(len, |part| {
            self.reader.copy_to_slice(done, part);
            done += part.len();
        });
        self.is_restored
    }

    fn clear(sock: &mut SockState) {
        sock.recv_buf = RecvBuf::default();
    }

    fn reset(&mut self) {
        self.sock.abort_damaged();
    }
}

pub(super) fn advance(connection: &Connection, reader: &mut Reader, sock: &TcpSock) -> Progress {
    let mut queues = Queues {
        connection,
        reader,
        sock,
        is_restored: false,
    };
    let progress = inbound::advance(&mut queues);
    if queues.is_restored {
        *reader = Reader::default();
        let tcp = sock.state();
        wake_returned(sock, events::READABLE, tcp.unread != 0 || has_ended(tcp));
    }
    progress
}

/// Whether a read on TCP that finds nothing returns at once.
fn has_ended(tcp: State) -> bool {
    tcp.is_read_shut || tcp.has_error || tcp.is_closed()
}

/// One call.
struct Read<'a, 'b> {
    end: &'a TcpEnd,
    mover: &'a Mover,
    call: &'a Call<'a>,
    message: &'a mut Incoming<'b>,
    len: usize,
    done: usize,
}

impl Read<'_, '_> {
    /// How many bytes the call waits for.
    fn target(&self) -> usize {
        if self.message.flags().wait_all() {
            self.len
        } else {
            self.len.min(self.call.options().low_water)
        }
    }

    /// Takes what is there. Returns whether the call is over, whatever its target.
    #[inline]
    fn step(&mut self) -> Result<bool> {
        let connection = self.mover.connection();
        let flags = self.message.flags();
        let left = self.len - self.done;
        let mut reader = connection.wait_for_reader();
        let mut run = reader.plain();
        if run <= left {
            let mut state = connection.lock();
            if state.engine.inbound() == Inbound::Tcp {
                drop(state);
                return self.step_on_tcp();
            }
            run = state.sock.recv_buf.unread();
            if run == 0 {
                return Ok(state.sock.tcp.deferred.read);
            }
            let delivery = state.sock.recv_buf.hand_over();
            drop(state);
            reader.accept(delivery);
        }
        let wanted = run.min(left);
        let to = self.message.buffer();
        let (copied, state) = reader::copy_out(connection, &mut reader, flags, 0..wanted, run, to);
        let unread = state.sock.recv_buf.unread();
        let wants_inq = state.sock.tcp.wants_inq;
        drop(state);
        self.done += copied;
        if copied != wanted {
            return Err(EFAULT);
        }
        self.message.report_unread(unread, wants_inq);
        // `SO_RCVLOWAT` is 1, or the stream would not be here.
        Ok(self.done == self.len || flags.peek() || !flags.wait_all())
    }

    fn step_on_tcp(&mut self) -> Result<bool> {
        if self.done != 0 {
            // A second call of TCP's would pass the mark, and take the error that is the next call's.
            let tcp = self.call.state();
            if tcp.is_at_mark || tcp.unread == 0 {
                return Ok(tcp.is_at_mark || has_ended(tcp));
            }
        }
        match self
            .end
            .count(self.call, self.call.receive(self.message, true))
        {
            Err(error) if error == EAGAIN => Ok(false),
            Ok(0) => Ok(true),
            read => {
                self.done += read?;
                Ok(self.message.flags().peek() || self.done >= self.target())
            }
        }
    }

    /// Whether `least` bytes are there, or no more will come.
    fn is_ready(&self, least: usize) -> bool {
        let state = self.mover.connection().lock();
        if state.engine.inbound() != Inbound::Tcp {
            return state.sock.recv_buf.unread() >= least || state.sock.tcp.deferred.read;
        }
        let tcp = self.call.state();
        let peeks = self.message.flags().peek();
        let unread = tcp
            .unread
            .saturating_sub(if peeks { tcp.hidden } else { 0 });
        // A read stops at the mark.
        let least = if tcp.has_urgent && !tcp.is_at_mark {
            1
        } else {
            least
        };
        unread >= least || has_ended(tcp) || (tcp.is_at_mark && self.done != 0)
    }

    #[inline]
    fn run(&mut self) -> Result {
        let flags = self.message.flags();
        let socket = self.call.socket();
        let mut timeout = None;
        // A peek cannot go on where it has stopped, so it first waits for all that it wants.
        if flags.peek() && !flags.dont_wait() {
            let least = self.target().max(1);
            let timeout = timeout.insert(socket.receive_timeout(false));
            let waited = socket.wait(Patience::Interruptible, timeout, || {
                self.mover.catch_up(self.end, self.call);
                self.is_ready(least)
            });
            if waited.is_err() {
                return self.step().and(waited);
            }
        }
        loop {
            self.mover.catch_up(self.end, self.call);
            if self.step()? {
                return Ok(());
            }
            if flags.dont_wait() {
                return Err(EAGAIN);
            }
            let timeout = timeout.get_or_insert_with(|| socket.receive_timeout(false));
            socket.wait(Patience::Interruptible, timeout, || self.is_ready(1))?;
        }
    }
}

#[inline(never)]
pub(super) fn diverted(end: &TcpEnd, call: &Call<'_>, message: &mut Incoming<'_>) -> Result<usize> {
    let mut read = Read {
        end,
        mover: end.mover().ok_or(EINVAL)?,
        call,
        len: message.room(),
        message,
        done: 0,
    };
    match read.run() {
        Err(error) if read.done == 0 => Err(error),
        _ => Ok(read.done),
    }
}
