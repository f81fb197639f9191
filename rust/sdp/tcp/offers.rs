// SPDX-License-Identifier: GPL-2.0

//! Making and answering offers, and noting what has become of them.

use super::control::{self, Control, History, Life, Pinned};
use super::mover::Mover;
use super::{Call, TcpEnd, NOT_COUNTING};
use crate::connection::State;
use crate::host::Host;
use crate::protocol::Handshake;
use crate::worker::{self, Attempt};
use core::sync::atomic::Ordering::Relaxed;
use kernel::prelude::*;
use kernel::time::Msecs;
use kernel_ext::netns::NetNs;
use kernel_ext::system::random;
use rdma_ulp::cm::Request;
use sdp_proto::hello::Refusal;
use sdp_proto::io::Millis;
use sdp_proto::lifecycle::Phase;
use sdp_proto::offer::{Key, Offer, Unverified, OFFER_PORT};
use sdp_proto::reason::{Cause, Reason};
use sdp_proto::stay::Stay;
use sdp_proto::{Counter, Engine};
use socket::tcp::{Attachment, Lookup, TcpSock};
use socket::Shut;

/// After so many more bytes an obstacle is looked at again, if `move_after_bytes` is less.
const RECHECK_BYTES: usize = 1 << 20;
/// A shorter offer says nothing of a host, so that no user can have a good one taken for silent.
const MIN_SILENCE_MS: Msecs = 1000;

/// `connect`, with an address.
pub(super) fn connect(end: &TcpEnd, call: &Call<'_>, native: impl FnOnce() -> Result) -> Result {
    let state = call.state();
    if !state.is_closed() || state.is_listening() {
        return native();
    }
    if let Some(mover) = end.mover() {
        // An RDMA connection must not outlast the TCP connection that it was made for.
        let _pinned = Pinned::new(end);
        mover.advance(end, call);
        conclude(end, mover, &mut end.lock_control());
    }
    let outcome = native();
    if outcome.is_ok() || !call.state().is_closed() {
        let mut control = end.lock_control();
        control.history = History::new(None);
        control.is_connected = true;
        drop(control);
        match end.move_after_bytes(call) {
            0 => want(end, call, true),
            bytes => end.offer_after(bytes),
        }
    }
    outcome
}

/// Gives a connection that has no obstacle its mover. If it `is_expected` to move at once, no read
/// waits inside TCP meanwhile.
fn prepare(
    end: &TcpEnd,
    call: &Call<'_>,
    control: &mut Control,
    is_expected: bool,
) -> Result<(), Stay> {
    if let Some(why) = control::obstacle(call) {
        return Err(why);
    }
    let attachment = call.attachment();
    let mover = Mover::ensure(&attachment, control, call).map_err(|_| Stay::Limit)?;
    let mut state = mover.connection().lock();
    state.sock.tcp.expects_link |= is_expected;
    mover.follow(end, &state);
    mover.schedule();
    Ok(())
}

/// Enough has gone by TCP for an offer.
#[cold]
pub(super) fn want(end: &TcpEnd, call: &Call<'_>, is_at_once: bool) {
    let mut control = end.lock_control();
    end.until_offer.store(NOT_COUNTING, Relaxed);
    if !control.history.is_active || !control.may_move() {
        return;
    }
    match prepare(end, call, &mut control, is_at_once) {
        Ok(()) => control.history.is_offer_due = true,
        Err(why) => {
            control.history.stay(end.host.shared(), why);
            end.offer_after(end.move_after_bytes(call).max(RECHECK_BYTES));
        }
    }
}

/// The peer of an accepted connection will probably make an offer at once.
pub(super) fn expect(end: &TcpEnd, call: &Call<'_>) {
    let mut control = end.lock_control();
    if !control.may_move() {
        return;
    }
    if let Err(why) = prepare(end, call, &mut control, true) {
        control.history.stay(end.host.shared(), why);
    }
}

/// Gives up RDMA for the rest of the connection.
#[cold]
pub(super) fn stay_for_good(end: &TcpEnd, why: Stay) {
    let mut control = end.lock_control();
    if core::mem::replace(&mut control.history.is_final, true) {
        return;
    }
    if let Some(mover) = end.mover() {
        mover.return_to_tcp(why);
        conclude(end, mover, &mut control);
    }
    control.history.stay(end.host.shared(), why);
}

/// Whether the last RDMA connection has left nothing behind, so that the engine can start afresh.
fn is_idle(state: &State) -> bool {
    let State { engine, sock, .. } = state;
    !engine.wants_link()
        && engine.is_all_on_tcp()
        && !sock.waiters.has_jobs()
        && sock.tcp.deferred == Shut::default()
}

/// Why the engine's link, or its attempt at one, has ended.
pub(super) fn verdict(state: &State) -> Stay {
    let cause = match (state.engine.why_returned(), state.life().failure()) {
        (Some(why), _) => return why,
        (_, Some(Reason::Other(cause))) => cause,
        _ => return Stay::Failed,
    };
    match cause {
        Cause::Rejected | Cause::BadReply => Stay::Refused,
        Cause::ConnectTimeout | Cause::NoRoute => Stay::NoAnswer,
        Cause::NoMemory | Cause::NoPort | Cause::SetupFailed => Stay::Limit,
        Cause::PeerAborted | Cause::PeerClosed => Stay::Peer,
        Cause::Reset => Stay::Operator,
        _ => Stay::Failed,
    }
}

/// Notes the end of an attempt, if one has ended.
pub(super) fn conclude(end: &TcpEnd, mover: &Mover, control: &mut Control) {
    let connection = mover.connection();
    let is_open = matches!(control.life, Life::Open);
    let history = &mut control.history;
    let state = connection.lock();
    let Some(began) = history.attempt.take_if(|_| !state.engine.wants_link()) else {
        return;
    };
    let why = verdict(&state);
    let has_moved = state.engine.has_moved();
    let by_rdma = state.engine.bytes_by_rdma();
    let peer = state.sock.label.remote.ip();
    drop(state);

    let now = mover.now();
    history.moves += u32::from(has_moved);
    history.by_rdma.sent += by_rdma.sent;
    history.by_rdma.received += by_rdma.received;
    if !is_open {
        // Its own closing is no reason for staying.
        if why == Stay::Shutdown {
            history.why = why;
        }
        history.stay(connection.shared(), why);
        return;
    }
    if has_moved {
        connection.stats().count(Counter::Returns);
    }
    if by_rdma != Default::default() {
        history.backoff.forgive(why, now - began);
    }
    // A peer that has taken the connection before is only busy with something, such as its device.
    let is_new_peer = history.is_active && history.moves == 0;
    history.is_final |= is_new_peer && why == Stay::Refused;
    let has_waited = control.offer_timeout.is_none_or(|it| it >= MIN_SILENCE_MS);
    if is_new_peer && why == Stay::NoAnswer && has_waited {
        let namespace = end.host.namespace(connection.netns());
        namespace.lock_silent_hosts().add(peer);
    }
    put_off(end, mover, control, why);
}

/// Stays on TCP for now.
fn put_off(end: &TcpEnd, mover: &Mover, control: &mut Control, why: Stay) {
    let connection = mover.connection();
    let history = &mut control.history;
    history.stay(connection.shared(), why);
    history.backoff.start(why, mover.now());
    // Only a peer that is about to be ready is asked again without further traffic.
    history.is_offer_due = history.is_active && why == Stay::Busy && history.backoff.is_brief();
    if history.is_active && !history.is_offer_due {
        end.offer_after(connection.settings().move_after_bytes.get());
    }
    let mut state = connection.lock();
    state.sock.tcp.expects_link &= history.is_offer_due;
    mover.follow(end, &state);
}

/// Starts the engine afresh, for an attempt.
fn begin(end: &TcpEnd, mover: &Mover, history: &mut History, sock: &TcpSock, phase: Phase) {
    sock.engage();
    mover.reload_options(sock);
    let [local, remote] = sock.addresses();
    let mut state = mover.connection().lock();
    state.engine = Engine::for_tcp_after(&state.engine);
    state.sock.label.local = local;
    state.sock.label.remote = remote;
    state.restart(phase);
    mover.follow(end, &state);
    history.why = Stay::Offering;
    history.attempt = Some(mover.now());
}

/// The job's part. Returns how soon it must run again.
pub(super) fn step(end: &TcpEnd, mover: &Mover, sock: &TcpSock) -> Option<Millis> {
    let mut control = end.lock_control();
    conclude(end, mover, &mut control);
    let mut state = mover.connection().lock();
    if !is_idle(&state) {
        return None;
    }
    let charge = state.sock.memory.take_charge();
    drop(state);
    drop(charge);
    let history = &control.history;
    if !history.is_offer_due || !control.may_move() || sock.state().is_connecting() {
        return None;
    }
    if let left @ 1.. = history.backoff.left(mover.now()) {
        return Some(left);
    }
    let Some(key) = history.key else {
        drop(control);
        let [active, passive] = sock.first_sequences(true);
        end.lock_control().history.key = Some(Key { active, passive });
        mover.schedule();
        return None;
    };
    if control.pins == 0 {
        control.history.is_offer_due = false;
        if let Err(why) = make(end, mover, &mut control, sock, key) {
            put_off(end, mover, &mut control, why);
        }
    }
    None
}

fn make(
    end: &TcpEnd,
    mover: &Mover,
    control: &mut Control,
    sock: &TcpSock,
    key: Key,
) -> Result<(), Stay> {
    if let Some(why) = control::obstacle(sock) {
        return Err(why);
    }
    let connection = mover.connection();
    let settings = connection.settings();
    let [source, destination] = sock.addresses();
    let namespace = end.host.namespace(connection.netns());
    let silence = settings.silent_host_ms.get() as Millis;
    if namespace.lock_silent_hosts().has(destination.ip(), silence) {
        return Err(Stay::NoAnswer);
    }
    let attempt = Attempt::bind(
        &end.host,
        connection,
        [source, destination],
        OFFER_PORT,
        control.offer_timeout,
    );
    let attempt = attempt.map_err(|error| {
        if [ENETUNREACH, EOPNOTSUPP].contains(&error) {
            Stay::NoDevice
        } else {
            Stay::Limit
        }
    })?;
    control.history.number += 1;
    let offer = Offer {
        source,
        destination,
        number: control.history.number,
        nonce: random(),
    };
    begin(end, mover, &mut control.history, sock, Phase::Connecting);
    let handshake = Handshake::active().with_offer(offer, key);
    if attempt.start(&end.host, connection, handshake).is_err() {
        mover.return_to_tcp(Stay::Limit);
        mover.schedule();
    }
    Ok(())
}

/// Answers an offer that has come by `interface`, and whose addresses are those of its way.
pub(crate) fn answer(
    host: &Host,
    request: Request,
    offer: &Unverified,
    netns: &NetNs,
    interface: u32,
) {
    let refuse = |request: Request, refusal| request.reject(host.shared().refuse(refusal));
    let hello = &offer.hello;
    let (end, sock) =
        match Attachment::<TcpEnd>::lookup(netns, [hello.destination, hello.source], interface) {
            Lookup::Found(end, sock) => (end, sock),
            Lookup::Unaccepted => return refuse(request, Refusal::Busy),
            Lookup::Absent => return refuse(request, Refusal::NoConnection),
        };
    let mut control = end.lock_control();
    match admit(&end, &mut control, &sock, offer) {
        Ok((mover, handshake)) => {
            if worker::accept(&end.host, mover.connection(), handshake, request).is_err() {
                mover.return_to_tcp(Stay::Limit);
                mover.schedule();
            }
        }
        Err(refusal) => {
            drop(control);
            refuse(request, refusal);
        }
    }
}

fn admit<'a>(
    end: &'a Attachment<TcpEnd>,
    control: &mut Control,
    sock: &TcpSock,
    unverified: &Unverified,
) -> Result<(&'a Mover, Handshake), Refusal> {
    let history = &control.history;
    let key = history.key.filter(|_| !history.is_active);
    let key = key.ok_or(Refusal::NoConnection)?;
    let offer = unverified.verify(key).ok_or(Refusal::BadProof)?;
    if offer.number <= history.number {
        return Err(Refusal::StaleOffer);
    }
    if !control.may_move() {
        return Err(Refusal::NoConnection);
    }
    if control.pins != 0 || sock.state().is_connecting() {
        return Err(Refusal::Busy);
    }
    if let Some(mover) = end.mover() {
        // The peer would not make an offer if it still had the last RDMA connection.
        mover.return_to_tcp(Stay::Peer);
        conclude(end, mover, control);
        if !is_idle(&mover.connection().lock()) || control.history.backoff.left(mover.now()) != 0 {
            return Err(Refusal::Busy);
        }
    }
    if let Some(why) = control::obstacle(sock) {
        control.history.stay(end.host.shared(), why);
        return Err(Refusal::NoConnection);
    }
    let mover = Mover::ensure(end, control, sock).map_err(|_| Refusal::NoMemory)?;
    control.history.number = offer.number;
    begin(end, mover, &mut control.history, sock, Phase::Accepting);
    let handshake = Handshake::passive(unverified.hello.buffers, None);
    Ok((mover, handshake.with_offer(offer, key)))
}
