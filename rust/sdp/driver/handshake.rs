// SPDX-License-Identifier: GPL-2.0

//! A driver's dealings with the connection manager.

use super::{endpoint_at, Driver, Hasten, Stage};
use crate::acceptor;
use crate::connection::Phase;
use crate::counters::Counter;
use crate::link::{Link, Pollers, Queues, FIRST_SIZE};
use crate::reason::{Cause, Reason};
use kernel::prelude::*;
use kernel::time::Msecs;
use rdma_ulp::cm::{Event, Parameters, Request, PORT_TRIES};
use sdp_proto::hello::{Buffers, Hello, Refusal, BUSY, HELLO_LEN};
use sdp_proto::SERVICE_BASE;

const RESOLVE_MS: Msecs = 5000;
/// How long a refused request waits to be made again: a quarter of its age, within these bounds.
const LEAST_PAUSE_MS: i64 = 20;
const MOST_PAUSE_MS: i64 = 1000;
/// InfiniBand's reason for a rejection when the peer knows our queue pair from before a reboot.
const STALE_CONNECTION: i32 = 10;
/// So many requests in a row that end without an answer are a refusal. One is not: siw leaves an
/// answer unread if TCP hands it over together with the close that follows it.
const MOST_HANG_UPS: u8 = 5;

impl Driver {
    /// Takes every step that is due, and every event.
    pub(super) fn shake_hands(&mut self) -> Result<(), Reason> {
        let is_wanted = self.connection.state.lock().failure.is_none();
        match core::mem::replace(&mut self.stage, Stage::Linked) {
            Stage::Answer(request, hello) if is_wanted => self.answer(request, hello)?,
            Stage::Dial(at) if is_wanted && self.age() >= at => self.resolve()?,
            stage => self.stage = stage,
        }
        while let Some(event) = self.endpoint.as_ref().and_then(|end| end.take_event()) {
            (self.connection.state.lock().label(&self.connection)).event(event.name());
            match event {
                Event::AddressResolved | Event::RouteResolved | Event::Replied if !is_wanted => {}
                event => self.handle(event)?,
            }
        }
        self.admit_if_heard();
        Ok(())
    }

    fn handle(&mut self, event: Event) -> Result<(), Reason> {
        let endpoint = self.endpoint.as_mut().ok_or(EINVAL)?;
        let (is_dialling, status) = (matches!(self.stage, Stage::Dialling(_)), endpoint.status());
        let cause = match event {
            Event::AddressResolved => {
                let tos = self.connection.state.lock().tuning.tos;
                return Ok(endpoint.resolve_route(tos, RESOLVE_MS)?);
            }
            Event::RouteResolved => return Ok(self.ask()?),
            Event::Replied => return self.establish(),
            Event::Established => {
                self.admit(true);
                return Ok(());
            }
            Event::Rejected if !is_dialling => Cause::PeerClosed,
            Event::Rejected => {
                let data = endpoint.peer_data();
                return self.ask_again(&data, status);
            }
            Event::PortTaken if self.taken_ports + 1 < PORT_TRIES => {
                self.taken_ports += 1;
                self.dial_after(0);
                return Ok(());
            }
            Event::PortTaken => Cause::NoPort,
            Event::AddressError | Event::RouteError => Cause::NoRoute,
            // The last message of the handshake never came, but frames have.
            Event::Unreachable if !is_dialling && self.ticket.is_none() => return Ok(()),
            Event::Unreachable if status == EHOSTUNREACH.to_errno() => Cause::NoRoute,
            Event::Unreachable => Cause::ConnectTimeout,
            Event::ConnectError => Cause::SetupFailed,
            Event::Disconnected | Event::TimewaitExit => Cause::PeerClosed,
            Event::AddressChanged => Cause::AddressChanged,
            Event::DeviceRemoved => Cause::DeviceRemoved,
        };
        Err(cause.into())
    }

    /// Takes a rejection of our request. It fails if that is final.
    fn ask_again(&mut self, data: &[u8], status: i32) -> Result<(), Reason> {
        let has_hung_up = data.is_empty() && status == ECONNRESET.to_errno();
        self.hang_ups = if has_hung_up { self.hang_ups + 1 } else { 0 };
        let may_pass = has_hung_up && self.hang_ups < MOST_HANG_UPS;
        if !(may_pass || data.starts_with(BUSY) || status == STALE_CONNECTION) {
            return Err(Cause::Rejected.into());
        }
        let pause = (i64::from(self.age()) / 4).clamp(LEAST_PAUSE_MS, MOST_PAUSE_MS);
        self.taken_ports = 0;
        self.dial_after(pause as Msecs);
        Ok(())
    }

    fn dial_after(&mut self, pause: Msecs) {
        (self.endpoint, self.queue_pair) = (None, None);
        self.stage = Stage::Dial(self.age().saturating_add(pause));
    }

    fn resolve(&mut self) -> Result {
        self.stage = Stage::Dialling(None);
        let host = &self.connection.host;
        let mut label = self.connection.state.lock().label(&self.connection);
        let endpoint = (self.endpoint.take()).map_or_else(|| endpoint_at(host, label.local), Ok)?;
        let endpoint = self.endpoint.insert(endpoint);
        endpoint.set_wake(Hasten(self.trigger.clone()))?;
        label.remote.set_port(host.iwarp_port);
        endpoint.resolve_address(label.remote, RESOLVE_MS)
    }

    fn ask(&mut self) -> Result {
        let endpoint = self.endpoint.as_mut().ok_or(EINVAL)?;
        let state = self.connection.state.lock();
        let (source, destination) = (state.local, state.remote);
        drop(state);
        let (queue_pair, queues) = Queues::new(endpoint, &self.connection)?;
        let hello = Hello {
            source,
            destination,
            buffers: queues.buffers,
            wanted_size: FIRST_SIZE,
        };
        let hello = hello.encode();
        let mut parameters = Parameters::new(match queue_pair.device().attr().iwarp {
            true => &hello,
            false => hello.get(..HELLO_LEN).unwrap_or_default(),
        });
        parameters.service = Some(SERVICE_BASE + u64::from(destination.port()));
        self.stage = Stage::Dialling(Some(queues));
        endpoint.connect(self.queue_pair.insert(queue_pair), &parameters)
    }

    fn establish(&mut self) -> Result<(), Reason> {
        let Stage::Dialling(Some(queues)) = core::mem::replace(&mut self.stage, Stage::Linked)
        else {
            return Err(EINVAL.into());
        };
        let (endpoint, queue_pair) =
            (self.endpoint.as_mut().zip(self.queue_pair.as_mut())).ok_or(EINVAL)?;
        let peer = Buffers::parse_ack(&endpoint.peer_data()).ok_or(Cause::BadReply)?;
        let link = Link::new(queues, queue_pair, peer, endpoint, true)?;
        endpoint.establish(queue_pair)?;
        let connection = &self.connection;
        connection.host.stats.count(Counter::Connects);
        let mut state = connection.state.lock();
        state.link = Some(link);
        state.enter(connection, Phase::Open);
        state.pump(connection);
        drop(state);
        Ok(queue_pair.start(Pollers(connection.clone()))?)
    }

    fn answer(&mut self, request: Request, hello: Hello) -> Result {
        let connection = &self.connection;
        let prepare = || {
            request.endpoint().set_wake(Hasten(self.trigger.clone()))?;
            let (queue_pair, queues) = Queues::new(request.endpoint(), connection)?;
            Link::new(
                queues,
                &queue_pair,
                hello.buffers,
                request.endpoint(),
                false,
            )
            .map(|link| (queue_pair, link))
        };
        let (queue_pair, link) = match prepare() {
            Ok(prepared) => prepared,
            Err(error) => {
                acceptor::refuse(&connection.host, request, Refusal::NoMemory);
                return Err(error);
            }
        };
        let (ack, queue_pair) = (
            link.queues.buffers.ack(),
            self.queue_pair.insert(queue_pair),
        );
        self.endpoint = Some(request.accept(queue_pair, &Parameters::new(&ack))?);
        connection.state.lock().link = Some(link);
        queue_pair.start(Pollers(connection.clone()))
    }

    /// A frame shows that the peer is ready, even if the last message of the handshake is lost.
    pub(super) fn admit_if_heard(&mut self) {
        let has_heard =
            || (self.connection.state.lock().link.as_ref()).is_some_and(|link| link.heard != 0);
        if self.ticket.is_some() && has_heard() {
            self.admit(false);
        }
    }

    /// Offers a connection that we have accepted to its listener.
    fn admit(&mut self, is_established: bool) {
        let (connection, Some(ticket)) = (&self.connection, self.ticket.take()) else {
            return;
        };
        let mut state = connection.state.lock();
        if let Some(link) = &mut state.link {
            link.may_speak |= is_established && !link.queues.send.device().attr().iwarp;
        }
        if state.phase == Phase::Accepting {
            state.enter(connection, Phase::Open);
        }
        state.pump(connection);
        drop(state);
        connection.host.stats.count(Counter::Accepts);
        if !ticket.redeem() {
            connection.state.lock().abort(connection, Cause::Aborted);
        }
    }
}
