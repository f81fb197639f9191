// SPDX-License-Identifier: GPL-2.0

//! `shutdown`, `close` and a dissolved connection. A stream always ends on TCP, so each first
//! brings back the directions that it concerns.

use super::control::{Life, Pinned};
use super::mover::Mover;
use super::send::{self, Way};
use super::{offers, Call, TcpEnd};
use crate::recv_buf::{Reader, RecvBuf};
use crate::send_buf::SendBuf;
use kernel::prelude::*;
use sdp_proto::io::Millis;
use sdp_proto::stay::Stay;
use sdp_proto::ways::{Inbound, Outbound};
use socket::tcp::{Closing, TcpSock};
use socket::{events, Patience, Shut, Timeout};

pub(super) fn shutdown(
    end: &TcpEnd,
    call: &Call<'_>,
    how: Shut,
    native: impl FnOnce() -> Result,
) -> Result {
    let _pinned = Pinned::new(end);
    let Some(mover) = end.mover() else {
        return native();
    };
    if how.read {
        mover.return_to_tcp(Stay::Shutdown);
    }
    // While this is held the sending direction stays on TCP. The other one need not come back.
    let mut way = how.write.then(|| send::find_way(end, call, false));
    if matches!(way, Some(Way::Rdma)) {
        mover.return_to_tcp(Stay::Shutdown);
        way = Some(send::find_way(end, call, false));
    }
    mover.advance(end, call);

    let mut state = mover.connection().lock();
    let is_away = (how.read && state.engine.inbound() != Inbound::Tcp)
        || !matches!(way, None | Some(Way::Tcp(_)));
    if !is_away {
        drop(state);
        return native();
    }
    state.sock.tcp.deferred.read |= how.read;
    state.sock.tcp.deferred.write |= how.write;
    drop(state);
    mover.advance(end, call);
    call.wake_all();
    Ok(())
}

/// `connect` with `AF_UNSPEC`, which resets the connection and drops all that has not been read.
pub(super) fn dissolve(end: &TcpEnd, call: &Call<'_>, native: impl FnOnce() -> Result) -> Result {
    let _pinned = Pinned::new(end);
    let Some(mover) = end.mover() else {
        return native();
    };
    mover.return_to_tcp(Stay::Shutdown);
    mover.advance(end, call);
    let connection = mover.connection();
    let mut reader = connection.wait_for_reader();
    let _writer = connection.wait_for_writer();
    native()?;
    *reader = Reader::default();
    *mover.lock_resend() = None;
    let mut state = connection.lock();
    state.sock.recv_buf = RecvBuf::default();
    state.sock.send_buf = SendBuf::keeping_sent();
    state.sock.tcp.deferred = Shut::default();
    state.sock.tcp.is_resend_in_the_way = false;
    state.engine.forget_stream();
    mover.follow(end, &state);
    drop(state);
    call.wake(events::PRIVATE);
    Ok(())
}

/// Frees all that holds the socket. If it has lingered, TCP closes it now.
pub(super) fn finish(end: &TcpEnd) {
    let mut control = end.lock_control();
    let life = core::mem::replace(&mut control.life, Life::Gone);
    let parts = (control.job.take(), control.keeper.take());
    if let Some(mover) = end.mover() {
        offers::conclude(end, mover, &mut control);
        mover.connection().lock().sock.waiters.release_socket();
    }
    // Every other reason has been counted when it arose.
    let why = match control.history.why {
        Stay::Short | Stay::NoOffer if control.is_barred => Stay::Rule,
        why => why,
    };
    if control.is_connected
        && control.history.number == 0
        && matches!(why, Stay::Short | Stay::NoOffer | Stay::Rule)
    {
        end.host.shared().count_stay(why);
    }
    drop(control);
    drop((life, parts));
}

pub(super) fn close(end: &TcpEnd, closing: Closing<'_, TcpEnd>) {
    end.lock_control().life = Life::Closing;
    if !end.mover().is_some_and(|mover| defer(end, mover, closing)) {
        finish(end);
    }
}

/// Keeps a closed socket while TCP still has to take bytes from it, or to drop some. An orphan of
/// TCP's would answer the peer's Resume record with a reset. Returns whether it has.
fn defer(end: &TcpEnd, mover: &Mover, closing: Closing<'_, TcpEnd>) -> bool {
    let connection = mover.connection();
    mover.return_to_tcp(Stay::Shutdown);
    mover.advance(end, &closing);
    let linger = closing.options().linger;
    let mut state = connection.lock();
    if state.engine.is_all_on_tcp() {
        return false;
    }
    if state.sock.recv_buf.unread() != 0 || linger == Some(Timeout::NONE) {
        drop(state);
        closing.reset_on_close();
        return false;
    }
    state.sock.tcp.deferred.write = true;
    drop(state);
    mover.advance(end, &closing);
    if let Some(mut timeout) = linger {
        let is_delivered = || closing.state().has_delivered_fin() && has_sent_all(mover);
        // `close` succeeds however the wait ends.
        let socket = closing.socket();
        let _ = socket.wait(Patience::Interruptible, &mut timeout, is_delivered);
    }
    let Some(keeper) = end.lock_control().keeper.take() else {
        return false;
    };
    let socket = closing.defer(keeper);
    end.lock_control().life = Life::Lingering {
        _socket: socket,
        closed_at: mover.now(),
        fin_delivered_at: None,
    };
    mover.schedule();
    true
}

fn has_sent_all(mover: &Mover) -> bool {
    mover.connection().lock().engine.outbound() == Outbound::Tcp
}

/// Ends the lingering of a closed socket, or returns how soon to look again.
pub(super) fn linger(end: &TcpEnd, mover: &Mover, sock: &TcpSock) -> Option<Millis> {
    let mut control = end.lock_control();
    let Life::Lingering {
        closed_at,
        fin_delivered_at,
        ..
    } = &mut control.life
    else {
        return None;
    };
    let now = mover.now();
    let timeouts = mover.connection().settings().timeouts();
    // Until the peer has all our data, a reset would lose some.
    let deadline = if sock.state().has_delivered_fin() {
        *fin_delivered_at.get_or_insert(now) + timeouts.close_timeout
    } else {
        *closed_at + timeouts.close_stall
    };
    drop(control);
    if !mover.connection().lock().engine.is_all_on_tcp() && now < deadline {
        return Some(deadline - now);
    }
    if !has_sent_all(mover) {
        // FIN would pass the stream off as whole.
        sock.reset_on_close();
    }
    finish(end);
    None
}
