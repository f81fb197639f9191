// SPDX-License-Identifier: GPL-2.0

//! `sendmsg`, which is also where the sending direction goes over to RDMA.

use super::mover::Mover;
use super::queues::resend;
use super::{offers, Call, TcpEnd};
use crate::writer;
use kernel::prelude::*;
use sdp_proto::inbound::Progress;
use sdp_proto::stay::Stay;
use sdp_proto::ways::Outbound;
use socket::tcp::{Outgoing, TcpSock};
use socket::{Patience, Timeout};

/// TCP is given a blocking write in parts of this size, so that the rest of it can go by RDMA.
pub(super) const PART: usize = 1 << 20;

/// A call is inside TCP's sending code, so the direction cannot go over.
pub(super) struct Inside<'a>(&'a TcpEnd);

impl Drop for Inside<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.senders.leave();
    }
}

/// Where a write goes now.
pub(super) enum Way<'a> {
    Tcp(Inside<'a>),
    Rdma,
    /// Earlier bytes are still on their way back to TCP.
    Blocked,
    /// The same, and the program has shut the direction down.
    Shut,
}

/// Finds the way for a write. If it `may_switch`, and the peer is ready, that is RDMA from now on.
pub(super) fn find_way<'a>(end: &'a TcpEnd, sock: &TcpSock, may_switch: bool) -> Way<'a> {
    if end.senders.try_enter(|| {}) {
        return Way::Tcp(Inside(end));
    }
    let Some(mover) = end.mover() else {
        return Way::Blocked;
    };
    if resend(mover, sock) == Progress::Starved {
        mover.schedule();
    }
    let mut guard = mover.connection().lock();
    let state = &mut *guard;
    mover.follow(end, state);
    match state.engine.outbound() {
        _ if state.sock.tcp.deferred.write => return Way::Shut,
        Outbound::Rdma => return Way::Rdma,
        Outbound::Returning(_) => return Way::Blocked,
        Outbound::Tcp => {}
    }
    if may_switch && state.engine.may_switch() && end.senders.is_clear() {
        let tcp = sock.state();
        // Otherwise each move would let a program whose peer reads nothing fill another buffer.
        if tcp.takes_data() && tcp.has_room {
            state.engine.switch_at(&mut state.sock, tcp.write_seq);
            drop(guard);
            sock.push();
            return Way::Rdma;
        }
    }
    end.senders.enter();
    Way::Tcp(Inside(end))
}

/// One call that does not simply go to TCP.
struct Send<'a, 'b> {
    end: &'a TcpEnd,
    call: &'a Call<'a>,
    message: &'a mut Outgoing<'b>,
    /// Why it must go by TCP, and as a whole.
    needs_tcp: Option<Stay>,
    done: usize,
}

impl Send<'_, '_> {
    /// Returns whether the call is over.
    #[inline]
    fn by_rdma(&mut self, mover: &Mover) -> Result<bool> {
        let flags = self.message.flags();
        let lets_go = mover.hold(flags.more());
        let (done, outcome) = writer::copy_in(
            mover.connection(),
            self.call.socket(),
            self.message.bytes(),
            flags,
        );
        self.done += done;
        if lets_go {
            mover.flush();
        }
        match outcome {
            Err(error) if error == EPIPE => Ok(false),
            Err(error) if error == ENOMEM => {
                mover.return_to_tcp(Stay::Limit);
                Ok(false)
            }
            outcome => outcome.map(|()| true),
        }
    }

    /// Returns whether the call is over.
    fn by_tcp(&mut self) -> Result<bool> {
        let Self { end, call, .. } = *self;
        let left = self.message.len();
        // Each part would have all of `SO_SNDTIMEO`.
        let timeout = call.socket().send_timeout(self.message.flags().dont_wait());
        let part = match (self.needs_tcp, timeout) {
            (None, Timeout::ENDLESS) => left.min(PART),
            _ => left,
        };
        let sent = call.send_part(self.message, part, self.done == 0);
        // TCP leaves the connection's error to the next call, if this one has sent anything.
        let own = [EPIPE, EAGAIN, EINTR, ERESTARTSYS, EFAULT, ENOMEM, ENOBUFS];
        match sent {
            Err(error) if self.done != 0 && !own.contains(&error) => call.set_error(error),
            _ => {}
        }
        let sent = end.count(call, sent)?;
        self.done += sent;
        Ok(sent < part || part == left)
    }

    fn await_return(&self, mover: &Mover) -> Result {
        let socket = self.call.socket();
        let mut timeout = socket.send_timeout(self.message.flags().dont_wait());
        socket.wait(Patience::Interruptible, &mut timeout, || {
            let mut state = mover.connection().lock();
            let is_returning = matches!(state.engine.outbound(), Outbound::Returning(_));
            if is_returning {
                state.sock.send_buf.set_blocked_writer(true);
            }
            !is_returning || state.sock.tcp.deferred.write
        })
    }

    #[inline]
    fn run(&mut self) -> Result {
        let Self { end, call, .. } = *self;
        if let (Some(mover), true) = (end.mover(), end.senders.is_diverted()) {
            mover.catch_up(end, call);
            if self.needs_tcp.is_none() && self.by_rdma(mover)? {
                return Ok(());
            }
        }
        self.run_slowly()
    }

    #[cold]
    fn run_slowly(&mut self) -> Result {
        let Self { end, call, .. } = *self;
        loop {
            let way = find_way(end, call, self.needs_tcp.is_none());
            let is_over = match (way, end.mover(), self.needs_tcp) {
                (Way::Tcp(_inside), ..) => self.by_tcp()?,
                (Way::Rdma, Some(mover), None) => self.by_rdma(mover)?,
                (Way::Rdma, Some(mover), Some(why)) => {
                    mover.return_to_tcp(why);
                    false
                }
                (Way::Blocked, Some(mover), _) => self.await_return(mover).map(|()| false)?,
                _ if self.done == 0 => return Err(self.message.broken_pipe()),
                _ => true,
            };
            if is_over {
                return Ok(());
            }
        }
    }
}

#[inline]
pub(super) fn send(end: &TcpEnd, call: &Call<'_>, message: &mut Outgoing<'_>) -> Result<usize> {
    let len = message.len();
    let is_ordinary = !message.flags().urgent() && !call.needs_tcp(message);
    if let (Some(mover), true) = (end.mover(), is_ordinary) {
        if mover.is_steady(message.flags().more())
            && writer::join_waiting(mover.connection(), message.bytes(), len)
        {
            return Ok(len);
        }
    }
    send_in_steps(end, call, message)
}

#[inline(never)]
fn send_in_steps(end: &TcpEnd, call: &Call<'_>, message: &mut Outgoing<'_>) -> Result<usize> {
    let mut needs_tcp = message.flags().urgent().then_some(Stay::Urgent);
    if call.needs_tcp(message) {
        needs_tcp = Some(Stay::Option);
        // A program that asks for notices goes on doing so.
        offers::stay_for_good(end, Stay::Option);
    }
    let mut send = Send {
        end,
        call,
        message,
        needs_tcp,
        done: 0,
    };
    match send.run() {
        Err(error) if send.done == 0 => Err(error),
        _ => Ok(send.done),
    }
}
