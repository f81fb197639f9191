// SPDX-License-Identifier: GPL-2.0

//! The state machine that takes a connection from an address or a request to its teardown.
//!
//! ```text
//!              .--------- port taken, or probe answered ----------.
//!              v                                                  |
//! connect -> Resolving -> Probing, or Connecting -----------------+-> Established -> stop
//!              ^                          |                              ^
//!              '-- Backoff <- rejected ---'                              |
//! accept  -> Accepting ---------------- RTU, or the first SEND ----------'
//! ```
//!
//! Each attempt has a CM id and a QP of its own, so a late event has nothing to touch.

use super::drain;
use super::pollers::{CmWake, Pollers};
use super::protocol::{ConnectionInfo, Phase, Protocol, Queues, Rejection};
use super::retry::{self, Retries};
use super::stopped::Stopped;
use super::target::{Target, Timeouts};
use crate::client::handle::ClientHandle;
use crate::cm::{Endpoint, Event, Loss, Parameters, PrivateData, Request};
use crate::qp_status::QpError;
use crate::queue_pair::QueuePair;
use crate::quirks::Quirk;
use crate::reason::{DropReason, ErrorDetail};
use crate::wc::WcStatus;
use core::mem;
use kernel::prelude::*;
use kernel::time::{delay::fsleep, Delta, Msecs};
use kernel_ext::system::Time;

/// What the CM is given for resolving an address, and again for a route.
const RESOLVE_MS: Msecs = 5000;
/// The CM misses a neighbour's answer that comes at once, and looks again only when its time is up.
/// So a resolution that takes this long is begun again once, and then finds the neighbour known.
const FIRST_RESOLVE_MS: i64 = 100;
/// How soon receive buffers that could not be allocated are tried again.
const REFILL_RETRY_MS: i64 = 20;
/// How long a peer that has been sent a NAK is given to disconnect first.
const NAK_GRACE_MS: i64 = 500;

/// What a connection holds at each point. The CM id comes before the QP, since on iWARP
/// destroying a QP waits for its id.
enum Stage {
    /// The first step has yet to resolve the address.
    Bound(Endpoint),
    /// This and the next may have a time after which to begin again.
    Resolving(Endpoint, Option<i64>),
    Probing(Endpoint, Option<i64>),
    Connecting(Endpoint, QueuePair),
    /// With the length of the pause.
    Backoff(i64),
    /// The first step has yet to answer.
    Requested(Request),
    Accepting(Endpoint, QueuePair),
    Established(Endpoint, QueuePair),
    /// A step has failed halfway, and has dropped what it held.
    Failed,
}

impl Stage {
    fn endpoint(&self) -> Option<&Endpoint> {
        match self {
            Self::Bound(id) | Self::Resolving(id, _) | Self::Probing(id, _) => Some(id),
            Self::Connecting(id, _) | Self::Accepting(id, _) | Self::Established(id, _) => Some(id),
            Self::Backoff(_) | Self::Requested(_) | Self::Failed => None,
        }
    }

    /// The QP, once it is connected.
    fn qp(&self) -> Option<&QueuePair> {
        match self {
            Self::Accepting(_, qp) | Self::Established(_, qp) => Some(qp),
            _ => None,
        }
    }
}

/// What the active side needs to start an attempt.
struct Active {
    client: ClientHandle,
    target: Target,
    retries: Retries,
}

impl Active {
    fn bind(&self) -> Result<Endpoint> {
        let mut local = self.target.local;
        local.set_port(0);
        Endpoint::bind_in(&self.client, &self.target.netns, local)
    }
}

/// A reliable connection: one QP, from resolving the peer's address to teardown.
///
/// It has no thread of its own. Its owner calls [`step`](Self::step) whenever
/// [`Protocol::wake`] asks and whenever the delay that `step` returned has passed, and
/// [`stop`](Self::stop) in the end. A [`Worker`](crate::Worker) does that for a protocol which has
/// no workqueue to do it on. Every method may sleep.
///
/// The removal of a device waits for its connections, which fail with
/// [`DropReason::DeviceRemoved`]. A connection that is merely dropped leaves its teardown to a
/// worker.
#[doc(alias = "rdma_cm_id")]
pub struct Connection<P: Protocol> {
    protocol: P,
    stage: Stage,
    active: Option<Active>,
    timeouts: Timeouts,
    created: Time,
    phase_began: Time,
    failure: Option<DropReason>,
    detail: ErrorDetail,
    /// The CM has reported the passive side established.
    has_rtu: bool,
    /// The CM has reported its end.
    is_disconnected: bool,
}

impl<P: Protocol> Connection<P> {
    /// Binds to the local address. The first step goes on from there.
    ///
    /// It fails with `EADDRNOTAVAIL` unless an RDMA device has that address, with `EADDRINUSE` if no
    /// port is free, and with `EOPNOTSUPP` on iWARP outside the first network namespace.
    #[doc(alias = "rdma_connect")]
    pub fn connect(
        client: &ClientHandle,
        target: Target,
        timeouts: Timeouts,
        protocol: P,
    ) -> Result<Self> {
        let active = Active {
            client: client.clone(),
            target,
            retries: Retries::default(),
        };
        let stage = Stage::Bound(active.bind()?);
        Ok(Self::new(protocol, stage, Some(active), timeouts))
    }

    /// Takes a peer's request. The first step accepts it, and until then stopping rejects it.
    #[doc(alias = "rdma_accept")]
    pub fn accept(request: Request, timeouts: Timeouts, protocol: P) -> Self {
        Self::new(protocol, Stage::Requested(request), None, timeouts)
    }

    fn new(protocol: P, stage: Stage, active: Option<Active>, timeouts: Timeouts) -> Self {
        let now = Time::now();
        Self {
            protocol,
            stage,
            active,
            timeouts,
            created: now,
            phase_began: now,
            failure: None,
            detail: ErrorDetail::default(),
            has_rtu: false,
            is_disconnected: false,
        }
    }

    /// Its protocol.
    pub fn protocol(&self) -> &P {
        &self.protocol
    }

    /// Does all that is due. Returns how soon it must be called again if nothing wakes it first,
    /// which for a connection that is up is seldom anything but `None`.
    ///
    /// After an error, all that is left is to [`stop`](Self::stop) it.
    pub fn step(&mut self, state: &mut P::State) -> Result<Option<Msecs>, DropReason> {
        if self.failure.is_none() {
            if let Err(error) = self.advance(state) {
                self.fail_setup(error);
            }
        }
        // A reply may have come since `advance` looked. It must stay queued for the next step.
        if self.failure.is_some() {
            self.take_late_events(state);
        }
        self.check_qp();
        let deadline = self.time_left_ms();
        if matches!(deadline, Some(..=0)) && self.failure.is_none() {
            self.fail(DropReason::Timeout);
        }
        if self.failure.is_some() {
            self.check_source(state);
        }
        if let Some(reason) = self.failure {
            return Err(reason);
        }
        let delays = [deadline, self.backoff_left_ms(), self.refill()];
        let soonest = delays.into_iter().flatten().min();
        Ok(soonest.map(|delay| delay.clamp(1, Msecs::MAX.into()) as Msecs))
    }

    /// The best reason so far why it has failed, for a protocol that has given it up and so no
    /// longer calls `step`. The handshake cannot go on after this.
    pub fn failure(&mut self, state: &mut P::State) -> Option<DropReason> {
        self.take_late_events(state);
        self.check_qp();
        self.check_source(state);
        self.failure
    }

    /// Stops waiting for the answer to a probe, and resolves again at the next step.
    pub fn cancel_probe(&mut self) {
        if matches!(self.stage, Stage::Probing(..)) {
            self.stage = Stage::Backoff(0);
            self.phase_began = Time::now();
        }
    }

    /// Moves the QP to the error state, stops the pollers, and has
    /// [`Protocol::poll_recv`] and [`Protocol::poll_send`] take what is left in the CQs.
    ///
    /// If the device has refused a request of the peer's, it first waits up to 0.5 s for the peer to
    /// disconnect.
    pub fn stop(mut self, state: &mut P::State) -> Stopped {
        // What the teardown itself brings about is no reason for it.
        let reason = self.failure(state);
        let mut stopped = Stopped {
            reason,
            detail: self.detail,
            was_established: self.has_rtu || matches!(self.stage, Stage::Established(..)),
            connected: None,
        };
        self.let_nak_arrive(state);
        // Any other stage is dropped, which defers: on iWARP an id waits for its request's answer.
        if let Stage::Accepting(id, mut qp) | Stage::Established(id, mut qp) = self.stage {
            drain::stop_and_drain(&self.protocol, &mut qp);
            stopped.was_established |= qp.status().has_received();
            if stopped.was_established && reason == Some(DropReason::Withdrawn) {
                stopped.reason = Some(DropReason::PeerClosed);
            }
            if let Some(error) = qp.status().error().filter(|error| !error.is_symptom()) {
                stopped.detail.qp_error = Some(error);
                stopped.reason = stopped.reason.map(|known| known.or_better(error.into()));
            }
            stopped.connected = Some((id, qp));
        }
        stopped
    }

    /// A NAK tells the peer which of its WRs was refused, and why. rxe reports the refusal before it
    /// sends the NAK, and sends none once the QP has been stopped. A DREQ can also overtake it.
    /// The NAK fails the peer's QP, so the peer's own DREQ shows that it has arrived.
    fn let_nak_arrive(&mut self, state: &mut P::State) {
        let has_sent_nak = |qp: &QueuePair| qp.status().has_refused() && !qp.device().attr().iwarp;
        if !self.stage.qp().is_some_and(has_sent_nak) {
            return;
        }
        let began = Time::now();
        while !self.is_disconnected && began.elapsed().as_millis() < NAK_GRACE_MS {
            fsleep(Delta::from_millis(1));
            self.take_late_events(state);
        }
    }

    fn advance(&mut self, state: &mut P::State) -> Result {
        let is_paused = matches!(self.backoff_left_ms(), Some(1..));
        match mem::replace(&mut self.stage, Stage::Failed) {
            Stage::Bound(id) => self.resolve(state, id, Some(FIRST_RESOLVE_MS))?,
            Stage::Backoff(_) if !is_paused => self.resolve_again(state)?,
            Stage::Requested(request) => self.answer(state, request)?,
            stage => self.stage = stage,
        }
        while self.failure.is_none() {
            let Some((event, status)) = self.take_event(state) else {
                break;
            };
            self.handle_event(state, event, status)?;
        }
        let is_unanswered = matches!(self.stage, Stage::Resolving(..) | Stage::Probing(..));
        if is_unanswered && self.failure.is_none() && matches!(self.backoff_left_ms(), Some(..=0)) {
            let was_probing = matches!(self.stage, Stage::Probing(..));
            self.stage = Stage::Failed;
            let id = self.active()?.bind()?;
            self.resolve(state, id, was_probing.then_some(FIRST_RESOLVE_MS))?;
        }
        self.finish_accept(state);
        Ok(())
    }

    fn take_event(&mut self, state: &mut P::State) -> Option<(Event, i32)> {
        let id = self.stage.endpoint()?;
        let event = id.take_event()?;
        let status = id.status();
        self.protocol.cm_event(state, event.name(), status);
        Some((event, status))
    }

    fn take_late_events(&mut self, state: &mut P::State) {
        while let Some((event, status)) = self.take_event(state) {
            self.note_event(state, event, status);
        }
    }

    fn handle_event(&mut self, state: &mut P::State, event: Event, status: i32) -> Result {
        match (event, mem::replace(&mut self.stage, Stage::Failed)) {
            (Event::AddressResolved, Stage::Resolving(mut id, _)) => {
                id.resolve_route(self.active()?.target.tos, RESOLVE_MS)?;
                // On InfiniBand that asks the subnet manager, which is not to be hurried.
                self.stage = Stage::Resolving(id, None);
            }
            (Event::RouteResolved, Stage::Resolving(mut id, _)) => {
                if self.protocol.should_probe(state, &id.device()?)? {
                    id.probe()?;
                    let interval = self.protocol.retry_interval(state).map(i64::from);
                    self.enter(state, Phase::Probing, Stage::Probing(id, interval));
                } else {
                    self.request(state, id)?;
                }
            }
            (Event::Rejected, Stage::Probing(id, _)) => {
                drop(id);
                self.protocol.probe_answered(state);
                self.resolve_again(state)?;
            }
            (Event::PortTaken, Stage::Connecting(id, qp)) => {
                drop((id, qp));
                if self.active()?.retries.port_taken() {
                    self.protocol.discard(state);
                    self.resolve_again(state)?;
                } else {
                    self.note_event(state, event, status);
                }
            }
            (Event::Rejected, Stage::Connecting(id, qp)) => {
                let peer_data = id.peer_data();
                let may_be_lost = qp.device().has_quirk(Quirk::LosesRejectData);
                drop((id, qp));
                self.rejected(state, peer_data, status, may_be_lost)?;
            }
            (Event::Replied, Stage::Connecting(id, qp)) => self.finish_connect(state, id, qp)?,
            (_, stage) => {
                self.stage = stage;
                self.note_event(state, event, status);
            }
        }
        Ok(())
    }

    /// Takes an event that calls for no step of the handshake.
    fn note_event(&mut self, state: &mut P::State, event: Event, status: i32) {
        let is_up = self.is_up();
        let reason = match (event, &self.stage) {
            (Event::Established, _) => {
                self.has_rtu = true;
                return;
            }
            (Event::SourceLost, _) => return self.check_source(state),
            // That is how `rdma_cm` tells the active side on RoCE that the peer has a new MAC address.
            (Event::Unreachable, _) if is_up && self.is_peer_a_neighbour() => {
                if self.protocol.fails_over(state, DropReason::AddressChanged) {
                    self.fail(DropReason::AddressChanged);
                }
                return;
            }
            // The RTU never came, but SENDs have. Or `rdma_cm` has taken an unanswered ARP request for
            // a new MAC address, though the peer may be behind a router.
            (Event::Unreachable, _) if is_up => return,
            // That is how a peer disconnects before its CM has had the RTU.
            (Event::Rejected, _) if is_up => DropReason::PeerClosed,
            (Event::Rejected, Stage::Accepting(..)) => DropReason::Withdrawn,
            _ => match DropReason::of_cm_event(event, status) {
                Some(reason) => reason,
                None => return,
            },
        };
        self.is_disconnected |= reason != DropReason::AddressChanged;
        if status != 0 {
            self.detail.cm_event.get_or_insert((event, status));
        }
        self.fail(reason);
    }

    /// Fails if it has lost what it needs to send. If it has failed anyway, that is the likely cause.
    fn check_source(&mut self, state: &mut P::State) {
        let Some(source) = self.stage.endpoint().and_then(Endpoint::source) else {
            return;
        };
        let (reason, is_fatal) = match source.loss() {
            None => return,
            Some(Loss::Gid) => (DropReason::AddressMoved, true),
            Some(Loss::Address) => (DropReason::AddressMoved, source.is_roce()),
            Some(Loss::Link) => (DropReason::LinkDown, false),
        };
        if is_fatal || self.protocol.fails_over(state, reason) {
            self.fail(reason);
        }
    }

    /// It is `false` on the passive side.
    fn is_peer_a_neighbour(&self) -> bool {
        let source = self.stage.endpoint().and_then(Endpoint::source);
        let ends = source.zip(self.active.as_ref());
        ends.is_some_and(|(source, active)| source.has_neighbour(active.target.remote.ip()))
    }

    fn is_up(&self) -> bool {
        match &self.stage {
            Stage::Accepting(_, qp) => self.has_rtu || qp.status().has_received(),
            stage => matches!(stage, Stage::Established(..)),
        }
    }

    fn active(&mut self) -> Result<&mut Active> {
        kernel::warn_on!(self.active.is_none());
        self.active.as_mut().ok_or(EINVAL)
    }

    fn enter(&mut self, state: &mut P::State, phase: Phase, stage: Stage) {
        self.stage = stage;
        self.phase_began = Time::now();
        self.protocol.entered(state, phase);
    }

    /// `interval` stands in for the protocol's [`Protocol::retry_interval`], if that has none.
    fn resolve(&mut self, state: &mut P::State, mut id: Endpoint, interval: Option<i64>) -> Result {
        let target = self.active()?.target.clone();
        let mut remote = target.remote;
        if let (Some(port), true) = (target.iwarp_port, id.device()?.attr().iwarp) {
            remote.set_port(port);
        }
        id.set_wake(CmWake(self.protocol.clone()))?;
        id.watch_source()?;
        // Asking for the neighbour now would hold the next question back by up to a second.
        let source = id.source().ok_or(EINVAL)?;
        let is_to_itself = target.local.ip() == remote.ip();
        if source.loss() == Some(Loss::Link)
            && !is_to_itself
            && (source.must_not_send() || self.protocol.fails_over(state, DropReason::LinkDown))
        {
            return Err(ENETDOWN);
        }
        id.resolve_address(remote, RESOLVE_MS)?;
        let own = self.protocol.retry_interval(state).map(i64::from);
        let stage = Stage::Resolving(id, own.or(interval));
        self.enter(state, Phase::Resolving, stage);
        Ok(())
    }

    /// A CM id serves for one request or probe.
    fn resolve_again(&mut self, state: &mut P::State) -> Result {
        let id = self.active()?.bind()?;
        self.resolve(state, id, Some(FIRST_RESOLVE_MS))
    }

    /// Makes a QP, and gives its queues to the protocol. Returns our private data.
    fn create_qp(
        &self,
        state: &mut P::State,
        id: &Endpoint,
        request: Option<&[u8]>,
    ) -> Result<(QueuePair, PrivateData)> {
        self.protocol.bound(state, id.source().ok_or(EINVAL)?);
        let config = self.protocol.config(state, &id.device()?);
        let (qp, send, recv) = id.queue_pair(&config)?;
        qp.status().manage();
        let data = self
            .protocol
            .prepare(state, Queues { send, recv }, request)?;
        Ok((qp, data))
    }

    fn request(&mut self, state: &mut P::State, mut id: Endpoint) -> Result {
        let target = self.active()?.target.clone();
        if let Some(level) = target.service_level {
            id.set_service_level(level);
        }
        let (qp, data) = self.create_qp(state, &id, None)?;
        let mut parameters = Parameters::new(&data);
        parameters.retries = target.retry_count;
        parameters.service = target.service_id;
        let sent = id.connect(&qp, &parameters);
        self.stage = Stage::Connecting(id, qp);
        sent?;
        self.phase_began = Time::now();
        self.protocol.entered(state, Phase::Connecting);
        Ok(())
    }

    fn rejected(
        &mut self,
        state: &mut P::State,
        peer_data: PrivateData,
        status: i32,
        may_be_lost: bool,
    ) -> Result {
        let rejection = Rejection {
            is_transient: self
                .active()?
                .retries
                .rejected(&peer_data, status, may_be_lost),
            peer_data,
        };
        if self.protocol.should_retry(state, &rejection) {
            self.protocol.discard(state);
            let pause = retry::backoff_ms(self.created.elapsed().as_millis());
            self.enter(state, Phase::Backoff, Stage::Backoff(pause));
        } else {
            self.note_event(state, Event::Rejected, status);
        }
        Ok(())
    }

    fn finish_connect(&mut self, state: &mut P::State, mut id: Endpoint, qp: QueuePair) -> Result {
        let info = connection_info(&id, &qp, true);
        let connected = self.protocol.connected(state, &info);
        if let Err(error) = connected.and_then(|()| id.establish(&qp)) {
            self.stage = Stage::Connecting(id, qp);
            return Err(error);
        }
        // Only now does the QP have its ACK timeout.
        let info = connection_info(&id, &qp, true);
        qp.status().open(!id.forbids_early_probes());
        self.enter(state, Phase::Established, Stage::Established(id, qp));
        // First, so that the active side never receives before it knows that it is up.
        self.protocol.established(state, &info);
        self.start_pollers()
    }

    fn answer(&mut self, state: &mut P::State, request: Request) -> Result {
        self.protocol.entered(state, Phase::Accepting);
        let id = request.endpoint();
        let woken = id.set_wake(CmWake(self.protocol.clone()));
        let woken = woken.and_then(|()| id.watch_source());
        let (qp, data) = match woken.and_then(|()| self.create_qp(state, id, Some(&id.peer_data())))
        {
            Ok(created) => created,
            Err(error) => {
                request.reject(self.protocol.rejecting(state));
                return Err(error);
            }
        };
        let id = request.accept(&qp, &Parameters::new(&data))?;
        let info = connection_info(&id, &qp, false);
        if let Err(error) = self.protocol.connected(state, &info) {
            // Not kept, so that `stop` gives the protocol nothing from a peer that it has refused.
            drop((id, qp));
            return Err(error);
        }
        self.stage = Stage::Accepting(id, qp);
        // The time that a busy host took to answer is not the peer's.
        self.phase_began = Time::now();
        self.start_pollers()
    }

    /// The RTU may be lost, or overtaken by the first SEND, so either will do.
    fn finish_accept(&mut self, state: &mut P::State) {
        if !self.is_up() {
            return;
        }
        match mem::replace(&mut self.stage, Stage::Failed) {
            Stage::Accepting(id, qp) => {
                // MPA forbids the passive side to send before it has received.
                if !qp.device().attr().iwarp {
                    qp.status().open(true);
                }
                let info = connection_info(&id, &qp, false);
                self.enter(state, Phase::Established, Stage::Established(id, qp));
                self.protocol.established(state, &info);
            }
            stage => self.stage = stage,
        }
    }

    fn start_pollers(&mut self) -> Result {
        let (Stage::Accepting(_, qp) | Stage::Established(_, qp)) = &mut self.stage else {
            kernel::warn_on!(true);
            return Err(EINVAL);
        };
        let pollers = Pollers::new(self.protocol.clone(), qp.status().clone());
        qp.start(pollers)
    }

    /// Returns how soon to try again, if memory did not suffice.
    fn refill(&self) -> Option<i64> {
        let refilled = self.protocol.refill(self.stage.qp()?.device());
        refilled.is_err().then_some(REFILL_RETRY_MS)
    }

    fn time_left_ms(&self) -> Option<i64> {
        if matches!(self.stage, Stage::Established(..)) {
            return None;
        }
        let left = |limit: Option<Msecs>, since: Time| {
            limit.map(|limit| i64::from(limit) - since.elapsed().as_millis())
        };
        let phase = left(self.timeouts.phase, self.phase_began);
        let total = left(self.timeouts.total, self.created);
        [phase, total].into_iter().flatten().min()
    }

    fn backoff_left_ms(&self) -> Option<i64> {
        match self.stage {
            Stage::Backoff(pause)
            | Stage::Resolving(_, Some(pause))
            | Stage::Probing(_, Some(pause)) => {
                Some(pause - self.phase_began.elapsed().as_millis())
            }
            _ => None,
        }
    }

    fn check_qp(&mut self) {
        let Some(error) = self.stage.qp().and_then(|qp| qp.status().error()) else {
            return;
        };
        // Every disconnect flushes the receive queue.
        if !matches!(
            error,
            QpError::Completion {
                status: WcStatus::WrFlushErr,
                ..
            }
        ) {
            self.detail.qp_error = Some(error);
        }
        self.fail(error.into());
    }

    fn fail_setup(&mut self, error: Error) {
        self.detail.errno = Some(error);
        self.fail(error.into());
    }

    fn fail(&mut self, reason: DropReason) {
        self.failure = Some(self.failure.map_or(reason, |known| known.or_better(reason)));
    }
}

fn connection_info(id: &Endpoint, qp: &QueuePair, is_active: bool) -> ConnectionInfo {
    ConnectionInfo {
        is_active,
        must_send_first: id.forbids_early_probes() || (is_active && qp.device().attr().iwarp),
        peer_data: id.peer_data(),
        qp_num: qp.number(),
        gids: id.gids(),
        ack_timeout: qp.ack_timeout(),
    }
}
