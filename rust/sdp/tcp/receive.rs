// SPDX-License-Identifier: GPL-2.0

//! `recvmsg`.
//!
//! Only TCP's own bytes wake a call that sleeps inside TCP. So while there is an RDMA connection,
//! or may soon be one, a call asks TCP only for what is there and does its waiting here.

use super::mover::Mover;
use super::queues::has_ended;
use super::{Call, TcpEnd};
use crate::connection::Connection;
use crate::reader;
use crate::recv_buf::Reader;
use crate::zero_copy::sink;
use crate::zero_copy::wait::Deadline;
use kernel::prelude::*;
use sdp_proto::ways::Inbound;
use socket::tcp::Incoming;
use socket::{Patience, Timeout};

/// One call.
struct Read<'a, 'b> {
    end: &'a TcpEnd,
    mover: &'a Mover,
    call: &'a Call<'a>,
    message: &'a mut Incoming<'b>,
    len: usize,
    done: usize,
    /// What is left of `SO_RCVTIMEO`, once that has been needed.
    timeout: Option<Timeout>,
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
    #[inline(always)]
    fn step(&mut self) -> Result<bool> {
        let connection = self.mover.connection();
        let flags = self.message.flags();
        let left = self.len - self.done;
        let Some(mut reader) = connection.lock_reader() else {
            return Ok(self.has_enough());
        };
        let mut state = connection.lock();
        if state.engine.inbound() == Inbound::Tcp {
            drop(state);
            return self.step_on_tcp();
        }
        let run = state.sock.recv_buf.unread();
        if run == 0 && state.has_src_avail() {
            drop(state);
            return Ok(self.take_advertised());
        }
        if run == 0 {
            return Ok(state.sock.tcp.deferred.read || self.has_enough());
        }
        let delivery = state.sock.recv_buf.hand_over();
        drop(state);
        reader.accept(delivery);
        let (copied, is_more_offered) = take(connection, &mut reader, self.message, run, left);
        self.done += copied?;
        let has_faulted = copied != Ok(run.min(left));
        Ok(has_faulted
            || self.done == self.len
            || flags.peek()
            || (self.has_enough() && !is_more_offered))
    }

    /// For a stream that is away, whose `SO_RCVLOWAT` is therefore 1.
    #[inline]
    fn has_enough(&self) -> bool {
        self.done != 0 && !self.message.flags().wait_all()
    }

    /// Reads what the peer advertises, or has it sent as Data. Returns whether the call is over.
    fn take_advertised(&mut self) -> bool {
        let connection = self.mover.connection();
        let socket = self.call.socket();
        let timeout = self.timeout();
        if sink::suits(self.message.flags(), self.len - self.done, timeout) {
            let deadline = Deadline::after(timeout);
            self.done += sink::read(connection, socket, self.message.buffer(), deadline);
            self.timeout = Some(deadline.timeout());
            let wants_inq = connection.lock().sock.tcp.wants_inq;
            self.message.report_unread(0, wants_inq);
        } else {
            connection.lock().decline_src_avail();
        }
        (self.done == self.len && self.len != 0) || self.has_enough()
    }

    fn timeout(&self) -> Timeout {
        let whole = || self.call.socket().receive_timeout(false);
        self.timeout.unwrap_or_else(whole)
    }

    /// Sleeps until `is_ready`.
    fn wait(&mut self, is_ready: impl Fn(&Self) -> bool) -> Result {
        let mut timeout = self.timeout();
        let socket = self.call.socket();
        let waited = socket.wait(Patience::Interruptible, &mut timeout, || is_ready(self));
        self.timeout = Some(timeout);
        waited
    }

    fn step_on_tcp(&mut self) -> Result<bool> {
        if self.done != 0 {
            // A second call of TCP's would pass the mark, and take the error that is the next call's.
            let tcp = self.call.state();
            if tcp.is_at_mark || tcp.unread == 0 {
                return Ok(tcp.is_at_mark || has_ended(tcp) || self.done >= self.target());
            }
        }
        // With `MSG_TRUNC` the buffer does not shrink as it is used.
        let read = self.call.receive_part(self.message, self.len - self.done);
        match self.end.count(self.call, read) {
            Err(error) if error == EAGAIN => Ok(false),
            Ok(0) => Ok(true),
            read => {
                self.done += read?;
                let state = &mut *self.mover.connection().lock();
                state.engine.tcp_data_read(&mut state.sock);
                Ok(self.message.flags().peek() || self.done >= self.target())
            }
        }
    }

    /// Whether `least` bytes are there, or no more will come.
    fn is_ready(&self, least: usize) -> bool {
        let peeks = self.message.flags().peek();
        let mut state = self.mover.connection().lock();
        if state.sock.read_turn.is_contended() {
            return false;
        }
        if state.engine.inbound() != Inbound::Tcp {
            if peeks && state.has_src_avail() {
                state.decline_src_avail();
            }
            // Nothing wakes it when a pull ends, but the reader's mutex lets it wait for that.
            return state.engine.inbound() == Inbound::Pulling
                || state.sock.recv_buf.unread() >= least
                || state.has_src_avail()
                || state.sock.tcp.deferred.read;
        }
        let tcp = self.call.state();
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

    /// A peek cannot go on where it has stopped, so it first waits for all that it wants.
    #[cold]
    fn await_peek(&mut self) -> Result {
        let least = self.target().max(1);
        self.wait(|this| {
            let connection = this.mover.connection();
            let is_pulling = connection.lock().engine.inbound() == Inbound::Pulling;
            let _reader = is_pulling.then(|| connection.wait_for_reader());
            this.is_ready(least)
        })
    }

    #[inline]
    fn run(&mut self) -> Result {
        let flags = self.message.flags();
        let mut waited = Ok(());
        if flags.peek() && !flags.dont_wait() {
            waited = self.await_peek();
        }
        loop {
            self.mover.catch_up(self.end, self.call);
            if self.step()? {
                return Ok(());
            }
            waited?;
            if flags.dont_wait() {
                return Err(EAGAIN);
            }
            // TCP does not pass an urgent mark while a signal is pending, however ready it looks.
            self.timeout().check_signals()?;
            // With enough it goes on only for a SrcAvail, and does not wait for that.
            if self.done < self.target().max(1) {
                self.wait(|this| this.is_ready(1))?;
            }
        }
    }
}

/// Takes what it can of a `run` of bytes that the reader has. Returns how many, and whether the peer
/// advertises more that the call could take.
#[inline(always)]
fn take(
    connection: &Connection,
    reader: &mut Reader,
    message: &mut Incoming<'_>,
    run: usize,
    left: usize,
) -> (Result<usize>, bool) {
    let flags = message.flags();
    let wanted = run.min(left);
    let to = message.buffer();
    let (copied, mut state) = reader::copy_out(connection, reader, flags, 0..wanted, run, to);
    if copied == 0 && wanted != 0 {
        return (Err(EFAULT), false);
    }
    let unread = state.sock.recv_buf.unread();
    let wants_inq = state.sock.tcp.wants_inq;
    let is_more_offered = copied != left && copied == wanted && state.has_src_avail();
    if is_more_offered && flags.dont_wait() {
        state.decline_src_avail();
    }
    drop(state);
    message.report_unread(unread, wants_inq);
    (Ok(copied), is_more_offered)
}

#[inline]
pub(super) fn receive(end: &TcpEnd, call: &Call<'_>, message: &mut Incoming<'_>) -> Result<usize> {
    let mover = end.mover().ok_or(EINVAL)?;
    let connection = mover.connection();
    let len = message.room();
    if let Some(mut reader) = connection.try_lock_reader() {
        let run = reader.plain();
        if run > len {
            return take(connection, &mut reader, message, run, len).0;
        }
    }
    receive_in_steps(end, mover, call, message)
}

#[inline(never)]
fn receive_in_steps(
    end: &TcpEnd,
    mover: &Mover,
    call: &Call<'_>,
    message: &mut Incoming<'_>,
) -> Result<usize> {
    let mut read = Read {
        end,
        mover,
        call,
        len: message.room(),
        message,
        done: 0,
        timeout: None,
    };
    match read.run() {
        Err(error) if read.done == 0 => Err(error),
        _ => Ok(read.done),
    }
}
