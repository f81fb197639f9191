// SPDX-License-Identifier: GPL-2.0

//! The entry points that make, watch and end a connection's QPs.
//!
//! They run on the connection's ordered workqueue, and may sleep. Other contexts only record a CM
//! event, a connect request or a failure, and wake the worker. So nothing changes [`Connect`] while
//! one of these functions runs.

use crate::connect::{Connect, Instant, Phase};
use crate::datapath::{self, Connection};
use crate::handshake::{ConnKey, Negotiated, Offer, Refusal};
use crate::host::{Failure, Host, Stat};
use crate::private_data::PrivateData;
use crate::race::Verdict;

/// The RDS core's view of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CoreState {
    /// Idle, or waiting to try again.
    Down,
    /// Connecting, or up.
    Active,
    /// Dropped, and not yet shut down.
    Closing,
}

/// Why a connection has failed, as far as that changes what happens next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureKind {
    /// The peer has rejected our request.
    Rejected,
    /// The peer has disconnected.
    PeerClosed,
    /// Our device has refused an operation of the peer's.
    RefusedOperation,
    /// Packets may no longer get through, as when an address has moved or the device has given up.
    PathLost,
    /// Anything else.
    Other,
}

/// A connect request of the peer's, which waits for its answer.
pub trait ConnectRequest {
    /// Its private data.
    fn data(&self) -> &PrivateData;
    /// Whether the peer has taken it back.
    fn is_withdrawn(&self) -> bool;
    /// What this host is willing to do on the device that it came by.
    fn offer(&self) -> Result<Offer, Refusal>;
}

/// The RDMA layer's connection and the RDS core, as the worker of one connection sees them.
pub trait Control {
    /// The connection.
    type Connection: Connection;
    /// A request of the peer's.
    type Request: ConnectRequest;

    /// The connection.
    fn connection(&self) -> &Self::Connection;
    /// Its addresses.
    fn key(&self) -> ConnKey;
    /// Its connect logic.
    fn engine(&mut self) -> &mut Connect;
    /// The time.
    fn now(&self) -> Instant;
    /// Calls [`Connect::enter`].
    fn enter(&mut self, phase: Phase);

    /// The core's view of it.
    fn core_state(&self) -> CoreState;
    /// Whether it is the accepting half of a connection to this host's own address.
    fn is_passive_half(&self) -> bool;
    /// Has the core take it for connecting, though no user has sent on it.
    fn begin_accepting(&self);
    /// Has the core stop retrying, unless something waits for it. Returns whether it has stopped.
    fn stop_if_unused(&self) -> bool;
    /// Has the core call [`shutdown`], and later [`connect`].
    fn drop_connection(&self);

    /// Why it has failed, if it has.
    fn failure(&self) -> Option<FailureKind>;
    /// Forgets a failure that concerns an earlier attempt.
    fn clear_failure(&self);
    /// Counts and logs the end of an attempt, and forgets its failure.
    fn report_drop(&mut self, was_up: bool);

    /// Whether a request of the peer's waits. Only the latest one does.
    fn has_request(&self) -> bool;
    /// Takes that request, with the time when it arrived.
    fn take_request(&self) -> Option<(Self::Request, Instant)>;
    /// Lets a request wait again, unless a later one has come.
    fn put_back(&self, request: Self::Request);
    /// Rejects a request.
    fn reject(&mut self, request: Self::Request, refusal: Refusal);

    /// Starts an attempt by a request of our own.
    fn connect(&mut self);
    /// Starts an attempt by accepting a request.
    fn accept(&mut self, request: Self::Request);
    /// Lets the present attempt go on, if there is one, and allocates its
    /// [missing buffers](datapath::missing_buffers). After a failure it only looks for a better
    /// reason. Returns in how many milliseconds it must be called again.
    fn step(&mut self) -> Option<u32>;
    /// Ends the present attempt, if there is one, and delivers what had arrived.
    fn close(&mut self);
}

/// The core wants the connection made.
pub fn connect(control: &mut impl Control) {
    control.clear_failure();
    let now = control.now();
    let is_idle_retry = control.engine().take_idle_retry(now);
    // A passive half only waits: its other half sends the request.
    if !control.is_passive_half() {
        if is_idle_retry && control.stop_if_unused() {
            return;
        }
        let key = control.key();
        if control.engine().should_yield(key) {
            control.enter(Phase::Yielding);
        }
    }
    work(control);
}

/// Does whatever is due. It is the connection's worker.
pub fn work(control: &mut impl Control) {
    if control.core_state() == CoreState::Down && control.has_request() {
        control.clear_failure();
        control.begin_accepting();
    }
    if control.core_state() != CoreState::Active {
        return;
    }
    let attempt_delay = advance(control);
    if control.engine().phase() == Phase::Up && may_hide_refusal(control) {
        control.enter(Phase::Lingering);
    }

    let time_left = time_left_ms(control);
    let is_lingering = control.engine().phase() == Phase::Lingering && time_left != Some(0);
    let conn = control.connection();
    if conn.has_failed() && !is_lingering {
        control.drop_connection();
    } else if let Some(delay) = time_left.into_iter().chain(attempt_delay).min() {
        conn.wake_after(delay.max(1));
    }
    // The timer is shared. This comes after it has been set, which may have replaced a shorter
    // one of the data path's.
    datapath::work(conn);
}

/// The core has dropped the connection, perhaps without having connected it.
pub fn shutdown(control: &mut impl Control) {
    let had_begun = control.engine().phase() != Phase::Idle;
    let was_open = datapath::is_open(control.connection());
    control.close();
    let now = control.now();
    let was_up = control.engine().shut_down(now);
    control.enter(Phase::Idle);
    let failure = control.failure();
    if had_begun || failure.is_some() {
        let was_rejected = failure == Some(FailureKind::Rejected);
        let is_path_lost = failure == Some(FailureKind::PathLost);
        let engine = control.engine();
        engine.attempt_ended(was_rejected, is_path_lost, was_open);
        control.report_drop(was_up);
    }
}

/// How long until the phase ends, or until the next tick.
fn time_left_ms(control: &mut impl Control) -> Option<u32> {
    if control.engine().phase() == Phase::Up && datapath::is_idle(control.connection()) {
        return None;
    }
    let now = control.now();
    control.engine().time_left_ms(now)
}

/// Returns in how many milliseconds the attempt must be stepped again.
fn advance(control: &mut impl Control) -> Option<u32> {
    let mut delay = control.step();
    if control.connection().has_failed() {
        return None;
    }
    let has_accepted = match control.take_request() {
        Some((request, arrived)) => answer(control, request, arrived),
        None => false,
    };
    if has_accepted {
        return control.step();
    }

    let now = control.now();
    let is_due = time_left_ms(control) == Some(0);
    let must_connect = match control.engine().phase() {
        // The core takes it for connecting, and no request of the peer's has been accepted.
        Phase::Idle => !control.is_passive_half(),
        Phase::Yielding => is_due,
        Phase::Up if is_due => {
            control.engine().ticked(now);
            datapath::tick(control.connection());
            false
        }
        _ => false,
    };
    if must_connect {
        control.connect();
        delay = control.step();
    }
    delay
}

/// Answers a request of the peer's. Returns whether it has started an attempt.
fn answer<C: Control>(control: &mut C, request: C::Request, arrived: Instant) -> bool {
    if request.is_withdrawn() {
        return false;
    }
    // The settings may have changed since the listener vetted it.
    let negotiated = match request.offer().and_then(|it| it.answer(request.data())) {
        Ok(negotiated) => negotiated,
        Err(refusal) => {
            control.reject(request, refusal);
            return false;
        }
    };
    match judge(control, request.data(), &negotiated, arrived) {
        Verdict::Reject => {
            control.reject(request, Refusal::Raced);
            false
        }
        Verdict::Replace => {
            control.connection().count(Stat::ClosedStale, 1);
            control.connection().fail(Failure::Replaced);
            // It is judged again once the connection is down.
            control.put_back(request);
            false
        }
        Verdict::Accept => {
            control.close();
            control.clear_failure();
            control.engine().accept(negotiated);
            control.accept(request);
            true
        }
    }
}

fn judge(
    control: &mut impl Control,
    request: &PrivateData,
    negotiated: &Negotiated,
    arrived: Instant,
) -> Verdict {
    let key = control.key();
    let now = control.now();
    let engine = control.engine();
    let verdict = engine.judge(key, request, negotiated, arrived, now);
    if matches!(engine.phase(), Phase::Resolving | Phase::Connecting) {
        control.connection().count(Stat::ConnectRaced, 1);
    }
    verdict
}

/// Whether closing the QP now could make an operation's remote error look like a mere drop.
fn may_hide_refusal(control: &impl Control) -> bool {
    match control.failure() {
        // Our device may tell us of its refusal before it has told the peer.
        Some(FailureKind::RefusedOperation) => true,
        // The peer's disconnect can overtake its device's refusal.
        Some(FailureKind::PeerClosed) => {
            let tx = control.connection().lock_tx();
            tx.as_ref().is_some_and(|tx| tx.has_operations())
        }
        _ => false,
    }
}
