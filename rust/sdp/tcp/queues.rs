// SPDX-License-Identifier: GPL-2.0

//! The steps that take bytes between TCP's queues and SDP's buffers. A socket's job takes them, and
//! so does any call that needs them taken now.

use super::mover::Mover;
use super::TcpEnd;
use crate::budget::Direction;
use crate::connection::{Connection, Kernel};
use crate::recv_buf::Piece;
use crate::recv_buf::{Reader, RecvBuf};
use crate::send_buf::Resend;
use crate::sock_state::SockState;
use kernel::prelude::*;
use kernel_ext::bytes::CHUNK;
use kernel_ext::chunk::Chunk;
use kernel_ext::fifo::Node;
use sdp_proto::inbound::{self, Progress, Receiver, TcpQueue};
use sdp_proto::io::Purpose;
use sdp_proto::stay::Stay;
use sdp_proto::ways::{Inbound, Outbound};
use sdp_proto::Engine;
use socket::tcp::{State, TcpSock};
use socket::{events, Shut};

/// TCP takes one segment of up to this size even into a tiny buffer.
const MAX_SEGMENT: usize = 64 << 10;

/// The socket, while its readers are kept waiting.
struct Queues<'a> {
    connection: &'a Connection,
    reader: &'a mut Reader,
    sock: &'a TcpSock,
    is_restored: bool,
}

impl Queues<'_> {
    fn pull_chunk(&self, len: usize) -> Result {
        let mut chunk = Chunk::with_capacity(CHUNK, GFP_KERNEL)?;
        chunk.extend_with(len, 0, GFP_KERNEL)?;
        // Allocated first, since bytes cannot go back to TCP.
        let mut piece = Node::new(Piece::Copied(Chunk::new()), GFP_KERNEL)?;
        if !self.sock.read(&mut chunk) {
            return Err(EFAULT);
        }
        *piece = Piece::Copied(chunk);
        self.connection.lock().sock.recv_buf.push(piece);
        Ok(())
    }

    /// TCP answers bytes that follow a `shutdown` of both directions with a reset. It could not be
    /// told of this one until the Resume record had come, so it may have taken some.
    fn refuse_bytes_after_shutdown(&self) {
        if !self.connection.lock().sock.tcp.deferred.read {
            return;
        }
        self.sock.shut_down(Shut {
            read: true,
            write: false,
        });
        let tcp = self.sock.exact_state();
        if tcp.unread != 0 && tcp.is_write_shut && !tcp.has_fin && !tcp.is_closed() {
            self.sock.discard(tcp.unread);
            self.sock.abort(ECONNRESET);
        }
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
        self.refuse_bytes_after_shutdown();
        let (delivery, len) = self.lock(|_, sock| {
            let buffer = &mut sock.recv_buf;
            (buffer.hand_over(), buffer.unread())
        });
        self.reader.accept(delivery);
        let mut pieces = self.reader.pieces();
        let mut piece: &[u8] = &[];
        self.is_restored = self.sock.put_back(len, |mut to| {
            while !to.is_empty() {
                if piece.is_empty() {
                    let Some(next) = pieces.next() else { return };
                    piece = next;
                }
                let (head, rest) = piece.split_at(piece.len().min(to.len()));
                let (place, room) = core::mem::take(&mut to).split_at_mut(head.len());
                place.copy_from_slice(head);
                (piece, to) = (rest, room);
            }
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

fn advance_inbound(connection: &Connection, reader: &mut Reader, sock: &TcpSock) -> Progress {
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
pub(super) fn has_ended(tcp: State) -> bool {
    tcp.is_read_shut || tcp.has_error || tcp.is_closed()
}

/// Gives TCP what has not been acknowledged by RDMA, if the link has ended.
pub(super) fn resend(mover: &Mover, sock: &TcpSock) -> Progress {
    let connection = mover.connection();
    // Otherwise it would cut a zero-copy write short for nothing.
    if !matches!(connection.lock().engine.outbound(), Outbound::Returning(_)) {
        return Progress::Idle;
    }
    // The end of a long turn has the job run.
    let Some(_writer) = connection.lock_writer() else {
        return Progress::Idle;
    };
    let mut slot = mover.lock_resend();
    let mut state = mover.connection().lock();
    let Outbound::Returning(record) = state.engine.outbound() else {
        return Progress::Idle;
    };
    let bytes = slot.get_or_insert_with(|| {
        let len = state.engine.repeated();
        state.sock.tcp.repeated = (sock.state().write_seq.wrapping_add(len as u32), len);
        state.sock.tcp.is_resend_in_the_way = !state.sock.is_writable_while_returning();
        Resend::new(record, &mut state.sock.send_buf)
    });
    drop(state);
    let sent = bytes.write(|bytes| sock.force_send(bytes));
    sock.push();
    if sent.is_err_and(|error| error != EPIPE) {
        connection.lock().sock.tcp.is_resend_in_the_way = true;
        return Progress::Starved;
    }
    *slot = None;
    let mut state = mover.connection().lock();
    state.sock.tcp.is_resend_in_the_way = false;
    state.engine.outbound_returned();
    let has_waiter = state.sock.send_buf.has_blocked_writer();
    state.sock.send_buf.set_blocked_writer(false);
    drop(state);
    wake_returned(sock, events::WRITABLE, has_waiter);
    Progress::Idle
}

/// Wakes those who have waited while a direction was away. `ready` is what they can do now.
fn wake_returned(sock: &TcpSock, ready: u32, is_ready: bool) {
    sock.wake(if is_ready { ready } else { events::PRIVATE });
}

impl Mover {
    /// Does what TCP's news call for, if there are any.
    #[inline]
    pub(super) fn catch_up(&self, end: &TcpEnd, sock: &TcpSock) {
        if self.has_news() {
            self.advance(end, sock);
        }
    }

    /// Takes each direction as far as it can go now.
    #[cold]
    pub(super) fn advance(&self, end: &TcpEnd, sock: &TcpSock) {
        if self.try_advance(end, sock) == Progress::Starved {
            self.schedule();
        }
    }

    fn try_advance_inbound(&self, end: &TcpEnd, sock: &TcpSock) -> Progress {
        let connection = self.connection();
        // As for `resend`, with a zero-copy read.
        if connection.lock().engine.inbound() == Inbound::Rdma && !self.has_news() {
            return Progress::Idle;
        }
        let Some(mut reader) = connection.lock_reader() else {
            return Progress::Idle;
        };
        self.clear_news();
        self.follow(end, &connection.lock());
        // Only TCP's own calls report its error.
        if sock.state().has_error {
            self.return_to_tcp(Stay::Peer);
        }
        advance_inbound(connection, &mut reader, sock)
    }

    pub(super) fn try_advance(&self, end: &TcpEnd, sock: &TcpSock) -> Progress {
        let inbound = self.try_advance_inbound(end, sock);
        let outbound = resend(self, sock);
        self.apply_shutdown(sock);

        let state = &mut *self.connection().lock();
        self.follow(end, state);
        if end.receivers.is_clear() {
            state.engine.announce_ready(&mut state.sock);
        }
        if inbound == Progress::Starved {
            inbound
        } else {
            outbound
        }
    }

    /// Tells TCP of a `shutdown` that has waited for its direction to come back.
    fn apply_shutdown(&self, sock: &TcpSock) {
        let state = self.connection().lock();
        let Shut { read, write } = state.sock.tcp.deferred;
        let how = Shut {
            read: read && state.engine.inbound() == Inbound::Tcp,
            write: write && state.engine.outbound() == Outbound::Tcp,
        };
        drop(state);
        if how != Shut::default() {
            sock.shut_down(how);
            let deferred = &mut self.connection().lock().sock.tcp.deferred;
            deferred.read &= !how.read;
            deferred.write &= !how.write;
        }
    }
}
