// SPDX-License-Identifier: GPL-2.0

//! `poll` and the ioctls: TCP's answers, mended for the directions that are away.

use super::mover::Mover;
use super::TcpEnd;
use crate::send_buf::Resend;
use kernel::prelude::*;
use sdp_proto::ways::{Inbound, Outbound};
use socket::events::{HANG_UP, READABLE, READ_HANG_UP, WRITABLE};
use socket::tcp::{Query, TcpSock};

pub(super) fn events(mover: &Mover, sock: &TcpSock, native: impl Fn() -> u32) -> u32 {
    let mut state = mover.connection().lock();
    let mut ready = native();
    let inbound = state.engine.inbound();
    // Until the end of the stream, what TCP has may be only a Resume record and duplicates.
    if inbound != Inbound::Tcp && ready & READ_HANG_UP == 0 {
        ready &= !READABLE;
        if inbound == Inbound::Pulling || state.sock.recv_buf.unread() != 0 {
            ready |= READABLE;
        } else if state.has_src_avail() {
            // A program that polls will not read until the data is here.
            state.decline_src_avail();
        }
    }
    let outbound = state.engine.outbound();
    if outbound != Outbound::Tcp && ready & HANG_UP == 0 {
        ready &= !WRITABLE;
        let is_writable = match outbound {
            Outbound::Rdma => state.poll_writable(),
            _ => state.sock.is_writable_while_returning(),
        };
        if is_writable {
            ready |= WRITABLE;
        } else {
            state.sock.send_buf.set_blocked_writer(true);
        }
    }
    let deferred = state.sock.tcp.deferred;
    if deferred.read {
        ready |= READABLE | READ_HANG_UP;
    }
    if deferred.write {
        ready |= WRITABLE;
    }
    if ready & READ_HANG_UP != 0 && (deferred.write || sock.state().is_write_shut) {
        ready |= HANG_UP;
    }
    ready
}

pub(super) fn query(
    end: &TcpEnd,
    mover: &Mover,
    sock: &TcpSock,
    query: Query,
    native: impl FnOnce() -> Result<usize>,
) -> Result<usize> {
    mover.catch_up(end, sock);
    let connection = mover.connection();
    if matches!(query, Query::Unread | Query::AtMark) {
        // The mutex keeps bytes from being pulled meanwhile. Later a zero-copy read can hold it.
        let may_pull = matches!(
            connection.lock().engine.inbound(),
            Inbound::Tcp | Inbound::Pulling
        );
        let _reader = may_pull.then(|| connection.wait_for_reader());
        let state = connection.lock();
        if state.engine.inbound() != Inbound::Tcp {
            let unread = state.sock.recv_buf.unread();
            return Ok(if query == Query::Unread { unread } else { 0 });
        }
        drop(state);
        return native();
    }
    let resend = mover.lock_resend();
    let waiting = resend.as_ref().map_or(0, Resend::len);
    let queued = native()?;
    let state = &mut *connection.lock();
    let (repeated_end, repeated) = state.sock.tcp.repeated;
    let later = sock.state().write_seq.wrapping_sub(repeated_end) as usize;
    let by_tcp = queued - queued.saturating_sub(later).min(repeated) + waiting;
    if query == Query::Unsent || state.engine.outbound() != Outbound::Rdma {
        return Ok(by_tcp + state.sock.send_buf.len());
    }
    state.engine.confirm_delivery(&mut state.sock);
    Ok(by_tcp + state.undelivered())
}
