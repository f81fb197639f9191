// SPDX-License-Identifier: GPL-2.0

//! `shutdown` and `close`.

use crate::connection::Connection;
use crate::host::Host;
use crate::recv_buf::{Reader, RecvBuf};
use crate::setup;
use kernel::prelude::*;
use sdp_proto::lifecycle::Phase;
use sdp_proto::reason::Cause;
use socket::{Patience, Shut, Socket, Timeout};

pub(crate) fn shutdown(host: &Host, connection: &Connection, socket: &Socket, how: Shut) -> Result {
    // Wait for a write that is half way into the send buffer. A zero-copy writer is not waited
    // for: it copies nothing, and DisConn stays behind its SrcAvail.
    let (_writer, mut guard) = loop {
        let writer = how.write.then(|| connection.lock_writer());
        let guard = connection.lock();
        // That writer may have gone over to copying while we held no lock.
        if !matches!(writer, Some(None)) || guard.sock.write_turn.is_long() {
            break (writer, guard);
        }
    };
    let state = &mut *guard;
    match state.life().phase() {
        Phase::Listening if how.read => {
            drop(guard);
            setup::withdraw(host, connection, true);
            socket.set_listening(false);
        }
        Phase::Listening => {}
        Phase::Connecting => state.engine.fail(&mut state.sock, Cause::Aborted.into()),
        phase => {
            // As with TCP, the directions are shut even if the call fails.
            state.engine.shutdown(&mut state.sock, how.read, how.write);
            if phase != Phase::Open {
                return Err(ENOTCONN);
            }
        }
    }
    Ok(())
}

pub(crate) fn close(host: &Host, connection: &Connection, socket: Option<&Socket>) {
    setup::withdraw(host, connection, false);
    *connection.wait_for_reader() = Reader::default();
    let linger = socket.and_then(|socket| socket.options().linger);
    let mut guard = connection.lock();
    let state = &mut *guard;
    state
        .engine
        .close(&mut state.sock, linger == Some(Timeout::NONE));
    state.sock.recv_buf = RecvBuf::default();
    drop(guard);

    if let (Some(socket), Some(mut timeout)) = (socket, linger) {
        let is_done = || !connection.lock().engine.awaits_disconn_delivery();
        // `close` succeeds however the wait ends.
        let _ = socket.wait(Patience::Interruptible, &mut timeout, is_done);
    }

    // If only DisConn is still under way, the module may be unloaded: the AbortConn that this
    // causes arrives behind the DisConn, so the peer loses nothing.
    let mut state = connection.lock();
    let has_sent_disconn = state
        .engine
        .link()
        .is_some_and(|link| link.sdp().has_closed());
    if has_sent_disconn && state.undelivered() == 0 {
        state.sock.waiters.release_socket();
    }
}
