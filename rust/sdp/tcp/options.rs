// SPDX-License-Identifier: GPL-2.0

//! `setsockopt` and `getsockopt`. TCP keeps every option, and SDP follows those that concern it.

use super::control::{self, Pinned};
use super::mover::Mover;
use super::status::Status;
use super::{ending, offers, Call, TcpEnd};
use crate::tuning::{OptionId, TCP_CORK, TCP_INFO, TCP_NODELAY};
use kernel::prelude::*;
use kernel::time::Msecs;
use sdp_proto::stay::Stay;
use socket::tcp::{GetOption, OptionKind, SetOption, TcpSock};
use socket::{Patience, Timeout};

const TCP_QUICKACK: OptionId = (6, 12);
const TCP_ULP: OptionId = (6, 31);
const TCP_ZEROCOPY_RECEIVE: OptionId = (6, 35);
const SDP_STATUS: OptionId = (1027, 2);
const SDP_OFFER_TIMEOUT: OptionId = (1027, 3);
const SDP_STAY: OptionId = (1027, 4);

/// Brings both directions back, and keeps them on TCP while the result lives.
fn hold_on_tcp<'a>(end: &'a TcpEnd, call: &Call<'_>, why: Stay) -> Result<Pinned<'a>> {
    let pinned = Pinned::new(end);
    let Some(mover) = end.mover() else {
        return Ok(pinned);
    };
    let connection = mover.connection();
    connection.lock().sock.tcp.expects_link = false;
    mover.return_to_tcp(why);
    mover.advance(end, call);
    let mut timeout = Timeout::after(connection.settings().peer_timeout_ms.get() as Msecs);
    let is_back = || connection.lock().engine.is_all_on_tcp();
    let waited = call
        .socket()
        .wait(Patience::Killable, &mut timeout, is_back);
    waited.map_err(|_| ETIMEDOUT)?;
    mover.advance(end, call);
    Ok(pinned)
}

/// Gives the socket to another upper-layer protocol.
fn make_way(end: &TcpEnd, call: &Call<'_>, option: SetOption<'_>) -> Result {
    option.try_other_ulp()?;
    let _pinned = hold_on_tcp(end, call, Stay::Ulp)?;
    offers::stay_for_good(end, Stay::Ulp);
    if let Some(mover) = end.mover() {
        mover.update_tcp_info(call);
    }
    option.retire_ulp();
    ending::finish(end);
    option.native()
}

pub(super) fn set(end: &TcpEnd, call: &Call<'_>, option: SetOption<'_>) -> Result {
    let id = option.id();
    if id == SDP_OFFER_TIMEOUT {
        let timeout = Msecs::try_from(option.int()?)?;
        end.lock_control().offer_timeout = (timeout != 0).then_some(timeout);
        return Ok(());
    }
    if id == SDP_STAY {
        let is_barred = option.int()? != 0;
        end.lock_control().is_barred = is_barred;
        match end.mover() {
            _ if !is_barred => end.offer_after(end.move_after_bytes(call)),
            Some(mover) => mover.return_to_tcp(Stay::Rule),
            None => {}
        }
        return Ok(());
    }
    let mut _pinned = None;
    match option.kind() {
        OptionKind::Ordinary => {}
        OptionKind::NeedsQueues => _pinned = Some(hold_on_tcp(end, call, Stay::Option)?),
        OptionKind::OtherUlp => return make_way(end, call, option),
    }
    option.native()?;
    let Some(mover) = end.mover() else {
        return Ok(());
    };
    let has_new_tos = mover.reload_options(call);
    match id {
        TCP_NODELAY if call.tcp_options().no_delay => mover.flush(),
        // Programs set these for each message, and none is an obstacle.
        TCP_NODELAY | TCP_CORK | TCP_QUICKACK => {}
        _ => follow_route(end, mover, call, has_new_tos),
    }
    Ok(())
}

/// Comes back to TCP if a new option stands against the RDMA connection that it has.
fn follow_route(end: &TcpEnd, mover: &Mover, sock: &TcpSock, has_new_tos: bool) {
    // An offer that has not seen the option is being made or accepted under this lock.
    let control = end.lock_control();
    if !mover.connection().lock().engine.wants_link() {
        return;
    }
    drop(control);
    // A QP keeps the type of service that it was made with.
    if let Some(why) = control::obstacle(sock).or(has_new_tos.then_some(Stay::Route)) {
        mover.return_to_tcp(why);
        mover.advance(end, sock);
    }
}

pub(super) fn get(end: &TcpEnd, call: &Call<'_>, option: GetOption<'_>) -> Result {
    let mut _pinned = None;
    match (option.id(), end.mover()) {
        (SDP_STATUS, _) => return option.answer(&Status::of(end).encode()),
        // A program may refuse a socket with a ULP that it has not set. `ss` still shows ours.
        (TCP_ULP, _) => return option.answer(&[]),
        (TCP_ZEROCOPY_RECEIVE, _) => {
            offers::stay_for_good(end, Stay::Option);
            _pinned = Some(hold_on_tcp(end, call, Stay::Option)?);
        }
        (TCP_INFO, Some(mover)) => {
            mover.catch_up(end, call);
            mover.update_tcp_info(call);
        }
        _ => {}
    }
    option.native()
}
