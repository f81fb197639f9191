// SPDX-License-Identifier: GPL-2.0

//! Makes, watches and ends a connection's links.
//!
//! All of it runs on the connection's ordered workqueue. Other contexts only leave word, as an
//! event, a petition or a failure, and wake it. So each step sees a state that nothing else changes.

use crate::acceptor::{self, refuse, Petition};
use crate::connection::fail;
use crate::counters::Counter;
use crate::dialling::{Peer, Ticket};
use crate::link::{self, Link, Shape};
use crate::pollers::Pollers;
use crate::reason::{Cause, Reason};
use crate::{receiver, sender, Path};
use kernel::prelude::*;
use kernel::sync::atomic::{Relaxed, Release};
use kernel_ext::system::Time;
use rdma_ulp::cm::{Endpoint, Event, PORT_TRIES};
use rds::State;
use rds_proto::handshake::{Offer, Refusal, Terms};
use rds_proto::private_data::{Features, PrivateData};
use rds_proto::race::{self, Own, Serial, Verdict, ATTEMPT_TIMEOUT_MS};
use rds_proto::watchdog::TICK_MS;
use rds_proto::{PORT, PORT_IPV6};

/// After a drop both ends connect again. The one that would lose the race waits this long instead.
const COURTESY_MS: u32 = 40;
/// How long a failed link is kept so that a device's refusal of an operation can reach its issuer.
const LINGER_MS: u32 = 30;
/// With nothing to send, a connection that has been up is still dialled for so long.
const REDIAL_MS: i64 = 30_000;
const ATTEMPT_MS: u32 = ATTEMPT_TIMEOUT_MS as u32;

#[derive(Clone, Copy, Default)]
enum Phase {
    #[default]
    Idle,
    /// Waiting for the peer to connect first.
    Yielding,
    Resolving,
    /// Asking, without a QP, whether the peer is there.
    Probing,
    Dialling(Offer),
    Accepting,
    /// With the time of the reply, if the request was ours.
    Up(Option<Time>),
    Lingering,
}

impl Phase {
    fn name(self) -> &'static str {
        match self {
            Self::Idle => "down",
            Self::Yielding => "yielding",
            Self::Resolving => "resolving",
            Self::Probing => "probing",
            Self::Dialling(_) => "dialling",
            Self::Accepting => "accepting",
            Self::Up(_) => "up",
            Self::Lingering => "lingering",
        }
    }

    /// How long it lasts, or for `Up` how long until the next tick.
    fn span_ms(self) -> Option<u32> {
        match self {
            Self::Idle => None,
            Self::Yielding => Some(COURTESY_MS),
            Self::Resolving | Self::Probing | Self::Dialling(_) | Self::Accepting => {
                Some(ATTEMPT_MS)
            }
            Self::Up(_) => Some(TICK_MS),
            Self::Lingering => Some(LINGER_MS),
        }
    }
}

#[derive(Default)]
pub(crate) struct Control {
    phase: Phase,
    since: Option<Time>,
    endpoint: Option<Endpoint>,
    link: Option<Link>,
    /// The terms of the last link that came up.
    last_terms: Option<Terms>,
    /// The last link came up, so the peer too is about to connect.
    was_up: bool,
    was_rejected: bool,
    /// When the last link ended.
    last_up: Option<Time>,
    /// The next connect is the core's retry, and not for a user's send.
    is_retry: bool,
    peer: Peer,
    ticket: Ticket,
    /// How many of this attempt's requests have found their port taken.
    taken_ports: u8,
    /// Of our latest request.
    serial: Serial,
    /// What the peer said in the request that we last accepted, or in its last reply.
    peer_serial: Serial,
}

impl Control {
    pub(crate) fn connect(&mut self, path: &Path) {
        path.take_failure();
        if self.stop_if_unused(path) {
            return;
        }
        self.enter(path, Phase::Yielding);
        let lane = link::lane(path);
        let would_lose =
            self.last_terms.is_some_and(|terms| terms.extended) && lane.local > lane.remote;
        if path.is_passive_half() {
            self.enter(path, Phase::Idle);
        } else if !(self.was_up && would_lose) {
            self.since = None;
        }
        self.attend(path);
    }

    /// Ends the core's retries once nothing waits for them. Returns whether it has.
    fn stop_if_unused(&mut self, path: &Path) -> bool {
        let is_recent = |time: Time| time.elapsed().as_millis() < REDIAL_MS;
        let stops = core::mem::take(&mut self.is_retry)
            && !self.last_up.is_some_and(is_recent)
            && !path.is_passive_half()
            && path.stop_if_unused();
        if stops {
            path.pongs.forget(path);
        }
        stops
    }

    pub(crate) fn attend(&mut self, path: &Path) {
        if path.state() == State::Down && path.petition.lock().is_some() {
            path.take_failure();
            path.begin_accepting();
        }
        if !matches!(path.state(), State::Connecting | State::Up) {
            return;
        }
        if let Err(reason) = self.advance(path) {
            path.note_failure(reason);
        }
        if matches!(self.phase, Phase::Up(_)) && may_hide_a_refusal(path) {
            self.enter(path, Phase::Lingering);
        }
        match self.time_left() {
            Some(left @ 1..) if matches!(self.phase, Phase::Lingering) => path.wake_after(left),
            _ if path.has_failed() => path.conn_drop(),
            Some(left) => path.wake_after(left.max(1)),
            None => {}
        }
        // After the timer is set, which would otherwise replace the one for a new errand.
        sender::attend(path);
    }

    pub(crate) fn shut_down(&mut self, path: &Path) {
        let (phase, was_up) = (
            self.phase,
            matches!(self.phase, Phase::Up(_) | Phase::Lingering),
        );
        let status = self.endpoint.as_ref().map_or(0, Endpoint::status);
        // The peer's farewell may have come after the failure that it caused.
        while let Some(event) = self.next_event(path) {
            Reason::of_event(event).map(|reason| path.note_failure(reason));
        }
        self.let_go(path);
        self.enter(path, Phase::Idle);
        (self.was_up, self.taken_ports, self.is_retry) = (was_up, 0, true);
        self.last_up = was_up.then(Time::now).or(self.last_up);
        let by_the_core = (!matches!(phase, Phase::Idle)).then_some(Cause::Core.into());
        let Some(reason) = path.take_failure().or(by_the_core) else {
            return;
        };
        self.was_rejected = reason == Cause::Rejected.into();
        self.peer = match was_up || self.was_rejected {
            true => Peer::Answered,
            false => Peer::Silent,
        };
        let mut record = path.record.lock();
        record.drops += 1;
        let previous = record.last_drop.replace((reason, Time::now()));
        drop(record);
        path.transport().stats.count_drop(reason);
        path.trace().dropped(reason.name(), status);
        // A peer that is gone is tried for as long as a message waits for it.
        if was_up || previous.is_none_or(|(previous, _)| previous != reason) {
            path.transport().log.dropped(path, reason, was_up);
        }
    }

    fn enter(&mut self, path: &Path, phase: Phase) {
        if !matches!(phase, Phase::Resolving | Phase::Dialling(_)) {
            self.ticket.release(path);
        }
        (self.phase, self.since) = (phase, Some(Time::now()));
        path.trace().state(phase.name());
    }

    fn age_ms(&self) -> u64 {
        self.since
            .map_or(u64::MAX, |since| since.elapsed().as_millis() as u64)
    }

    fn time_left(&self) -> Option<u32> {
        Some(u64::from(self.phase.span_ms()?).saturating_sub(self.age_ms()) as u32)
    }

    fn next_event(&self, path: &Path) -> Option<Event> {
        let endpoint = self.endpoint.as_ref()?;
        let event = endpoint.take_event()?;
        path.trace().cm(event.name(), endpoint.status());
        Some(match (event, self.phase) {
            // That is how a peer closes before it has the handshake's last message.
            (Event::Rejected, Phase::Up(_) | Phase::Lingering) => Event::Disconnected,
            _ => event,
        })
    }

    /// Ends the link or the attempt, if there is one.
    fn let_go(&mut self, path: &Path) {
        let endpoint = self.endpoint.take();
        match self.link.take() {
            Some(link) if link.terms().is_some() => link.close(path, endpoint),
            Some(link) => {
                drop(endpoint);
                link.abandon(path);
            }
            None => {}
        }
    }

    fn advance(&mut self, path: &Path) -> Result<(), Reason> {
        loop {
            if path.has_failed() {
                return Ok(());
            }
            let Some(event) = self.next_event(path) else {
                break;
            };
            self.follow(path, event)?;
        }
        self.judge_petition(path)?;
        if self.ticket == Ticket::Waiting && self.ticket.try_take(path) {
            self.resolve_again(path)?;
        }
        // The handshake's last message may be lost, or overtaken by the first frame.
        if matches!(self.phase, Phase::Accepting) && path.heard.load(Relaxed) {
            self.come_up(path, None);
        }
        match self.phase {
            _ if self.time_left() != Some(0) => Ok(()),
            Phase::Idle | Phase::Lingering => Ok(()),
            Phase::Yielding => Ok(self.resolve(path)?),
            Phase::Resolving | Phase::Probing | Phase::Dialling(_) | Phase::Accepting => {
                Err(Cause::Timeout.into())
            }
            Phase::Up(_) => {
                self.since = Some(Time::now());
                sender::tick(path, receiver::tick(path));
                Ok(())
            }
        }
    }

    fn follow(&mut self, path: &Path, event: Event) -> Result<(), Reason> {
        match (event, self.phase) {
            (Event::AddressResolved, Phase::Resolving) => Ok(self
                .endpoint
                .as_mut()
                .ok_or(ENOTCONN)?
                .resolve_route(path.tos(), ATTEMPT_MS)?),
            (Event::RouteResolved, Phase::Resolving) => self.dial_or_probe(path),
            (Event::Rejected, Phase::Probing) => {
                self.peer = Peer::Answered;
                self.ticket.release(path);
                Ok(self.resolve_again(path)?)
            }
            (Event::PortTaken, Phase::Dialling(_)) if self.taken_ports + 1 < PORT_TRIES => {
                self.taken_ports += 1;
                Ok(self.resolve_again(path)?)
            }
            (Event::Replied, Phase::Dialling(offer)) => self.conclude(path, &offer),
            (Event::Established, Phase::Accepting) => {
                self.come_up(path, None);
                Ok(())
            }
            _ => Reason::of_event(event).map_or(Ok(()), Err),
        }
    }

    fn resolve(&mut self, path: &Path) -> Result {
        self.enter(path, Phase::Resolving);
        let endpoint = Endpoint::bind(&path.transport().client, path.local().with_port(0))?;
        let endpoint = self.endpoint.insert(endpoint);
        endpoint.set_wake(Pollers(path.clone()))?;
        let usual_port = path.remote().ip.is_ipv4() || endpoint.device()?.attr().iwarp;
        endpoint.resolve_address(
            path.remote()
                .with_port(if usual_port { PORT } else { PORT_IPV6 }),
            ATTEMPT_MS,
        )
    }

    /// An endpoint serves for one request or probe.
    fn resolve_again(&mut self, path: &Path) -> Result {
        self.let_go(path);
        self.resolve(path)
    }

    fn dial_or_probe(&mut self, path: &Path) -> Result<(), Reason> {
        let device = self.endpoint.as_ref().ok_or(ENOTCONN)?.device()?;
        // There a firewall may drop the probe and pass the request, so silence proves nothing.
        let iwarp = device.attr().iwarp;
        let may_trust = self.peer == Peer::Unknown || iwarp;
        if self.peer == Peer::Answered || (may_trust && self.ticket.try_take(path)) {
            return self.dial(path);
        }
        self.enter(path, Phase::Probing);
        path.transport().stats.count(Counter::Probes);
        if iwarp {
            self.ticket.wait(path)?;
        }
        Ok(self.endpoint.as_mut().ok_or(ENOTCONN)?.probe()?)
    }

    fn dial(&mut self, path: &Path) -> Result<(), Reason> {
        let endpoint = self.endpoint.as_mut().ok_or(ENOTCONN)?;
        endpoint.set_service_level(path.tos());
        let offer = link::offer(&endpoint.device()?);
        let likely = self.last_terms.is_none_or(|terms| terms.extended);
        let shape = Shape {
            fragment: offer.fragment(),
            features: offer.features(),
            likely,
        };
        let link = self.link.insert(Link::new(path, endpoint, &shape)?);
        let request = offer.request(
            link::lane(path),
            path.last_received(),
            link.prime(path)?,
            self.was_rejected,
        );
        self.serial = self.serial.next(path.transport().incarnation as u8);
        let request = request.with_serial(self.serial).encode();
        endpoint.connect(&link.queue_pair, &link::parameters(request.as_bytes()))?;
        self.enter(path, Phase::Dialling(offer));
        Ok(())
    }

    fn conclude(&mut self, path: &Path, offer: &Offer) -> Result<(), Reason> {
        let (endpoint, link) = self
            .endpoint
            .as_mut()
            .zip(self.link.as_mut())
            .ok_or(ENOTCONN)?;
        let reply = PrivateData::parse(&endpoint.peer_data(), path.local().ip.is_ipv6())
            .ok_or(Cause::BadReply)?;
        let terms = offer.conclude(&reply).map_err(|_| Cause::BadReply)?;
        endpoint.establish(&link.queue_pair)?;
        self.peer_serial = reply.serial();
        heed_ack(path, reply.ack, &terms, self.last_terms);
        link.start(path, terms)?;
        self.come_up(path, Some(Time::now()));
        Ok(())
    }

    fn come_up(&mut self, path: &Path, replied: Option<Time>) {
        self.enter(path, Phase::Up(replied));
        if let (Some(link), Some(endpoint)) = (&self.link, &self.endpoint) {
            self.last_terms = link.terms();
            link.open(path, endpoint, replied.is_some());
        }
    }

    fn judge_petition(&mut self, path: &Path) -> Result<(), Reason> {
        let Some(petition) = path.petition.lock().take() else {
            return Ok(());
        };
        if petition.request.is_withdrawn() {
            return self.dial_if_stranded(path);
        }
        let stats = &path.transport().stats;
        let terms = match acceptor::terms(&petition.request, &petition.data) {
            Ok(terms) => terms,
            Err(refusal) => {
                refuse(stats, petition.request, refusal);
                return self.dial_if_stranded(path);
            }
        };
        let is_given_up = terms.extended && petition.data.serial().is_given_up_by(self.peer_serial);
        let own = match self.phase {
            Phase::Accepting | Phase::Up(_) if is_given_up => Own::Successor,
            Phase::Idle | Phase::Yielding | Phase::Probing | Phase::Lingering => Own::Nothing,
            Phase::Resolving | Phase::Dialling(_) => {
                stats.count(Counter::ConnectRaced);
                Own::Connecting {
                    age_ms: self.age_ms(),
                }
            }
            Phase::Accepting => Own::Accepting,
            Phase::Up(replied) => Own::Established {
                crossed: replied
                    .is_some_and(|replied| (petition.request.arrived() - replied).is_negative()),
            },
        };
        match race::settle(&link::lane(path), own, terms.extended) {
            Verdict::Reject => refuse(stats, petition.request, Refusal::Raced),
            Verdict::Replace => {
                stats.count(Counter::ClosedStale);
                fail(path, Cause::Replaced);
                // It is judged again once the connection is down, unless a later one has come.
                path.petition.lock().get_or_insert(petition);
            }
            Verdict::Accept => {
                self.let_go(path);
                path.take_failure();
                self.enter(path, Phase::Accepting);
                self.accept(path, petition, terms)?;
            }
        }
        Ok(())
    }

    /// After a petition that came to nothing, the core would otherwise stay connecting for ever.
    fn dial_if_stranded(&mut self, path: &Path) -> Result<(), Reason> {
        if matches!(self.phase, Phase::Idle) && !path.is_passive_half() {
            self.resolve(path)?;
        }
        Ok(())
    }

    fn accept(&mut self, path: &Path, petition: Petition, terms: Terms) -> Result<(), Reason> {
        let Petition { request, data } = petition;
        let shape = Shape {
            fragment: terms.fragment,
            features: terms.features,
            likely: true,
        };
        let prepared = Link::new(path, request.endpoint(), &shape)
            .map_err(Reason::from)
            .and_then(|link| {
                let link = self.link.insert(link);
                request.endpoint().set_wake(Pollers(path.clone()))?;
                Ok((link.prime(path)?, link))
            });
        let (posted, link) = match prepared {
            Ok(prepared) => prepared,
            Err(reason) => {
                refuse(&path.transport().stats, request, Refusal::Resources);
                return Err(reason);
            }
        };
        let reply = terms
            .private_data(link::lane(path), path.last_received(), posted)
            .with_serial(self.serial)
            .encode();
        self.peer_serial = data.serial();
        self.endpoint =
            Some(request.accept(&link.queue_pair, &link::parameters(reply.as_bytes()))?);
        // The time that a busy host took to answer is not the peer's.
        self.since = Some(Time::now());
        heed_ack(path, data.ack, &terms, self.last_terms);
        Ok(link.start(path, terms)?)
    }
}

/// Whether ending the link now could turn an operation's remote error into a mere drop.
fn may_hide_a_refusal(path: &Path) -> bool {
    match path.failure() {
        // A device may tell us before it has told the peer.
        Some(Reason::Other(Cause::PeerRequest)) => true,
        // The peer's farewell can overtake its device's answer.
        Some(Reason::Other(Cause::PeerClosed)) => path
            .sender
            .lock()
            .as_ref()
            .is_some_and(|sender| sender.has_operations()),
        _ => false,
    }
}

/// Takes the ack in the peer's private data, unless it may be of messages from before we restarted.
fn heed_ack(path: &Path, ack: u64, terms: &Terms, last_terms: Option<Terms>) {
    let names_incarnation = |terms: &Terms| terms.features.has(Features::INCARNATION);
    // A peer that has yet to learn our incarnation is about to forget what it received.
    let is_ours =
        !names_incarnation(terms) || last_terms.is_some_and(|last| !names_incarnation(&last));
    if is_ours && (path.peer_ack.load(Relaxed)..=path.highest_sent.load(Relaxed)).contains(&ack) {
        path.peer_ack.store(ack, Release);
    }
}
