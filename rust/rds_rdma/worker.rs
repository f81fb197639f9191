// SPDX-License-Identifier: GPL-2.0

//! A connection's worker: it joins the connect engine to the RDMA layer's `Connection` and to the
//! core's connection states. It runs only on the connection's ordered workqueue.

use crate::conn::Conn;
use crate::events;
use crate::link::{self, Link, LinkState, LinkTransport};
use crate::reason::{Cause, FirstReason, Reason};
use crate::request::{self, ConnectRequest, RequestSlot};
use crate::settings;
use crate::status::Event;
use kernel::prelude::*;
use kernel::sync::atomic::Relaxed;
use kernel_ext::ratelimit::RateLimit;
use rdma_ulp::{ClientHandle, Connection, DropReason, ErrorDetail, Target};
use rds::{Path, State};
use rds_proto::connect::{Connect, Instant, Phase};
use rds_proto::control::{Control, CoreState, FailureKind};
use rds_proto::handshake::{ConnKey, Refusal};
use rds_proto::{PORT, PORT_IPV6};

/// What the worker needs of the transport.
pub(crate) trait WorkerTransport: LinkTransport {
    fn request_slot(path: &Path<Self>) -> &RequestSlot;
    fn client(&self) -> &ClientHandle;
    /// Peers can cause drops, so the lines that report them are limited.
    fn log_limit(&self) -> &RateLimit;
}

/// What the worker keeps from one run to the next.
pub(crate) struct WorkerState<T: WorkerTransport> {
    link: Option<Connection<Link<T>>>,
    link_state: LinkState<T>,
    /// The codes behind the end of the last attempt, until that is reported.
    detail: ErrorDetail,
}

impl<T: WorkerTransport> WorkerState<T> {
    pub(crate) fn new() -> Self {
        Self {
            link: None,
            link_state: LinkState::new(),
            detail: ErrorDetail::default(),
        }
    }
}

/// One run of the worker.
pub(crate) struct Worker<'a, T: WorkerTransport> {
    path: &'a Path<T>,
    conn: Conn<'a, T>,
    state: &'a mut WorkerState<T>,
}

impl<'a, T: WorkerTransport> Worker<'a, T> {
    pub(crate) fn new(path: &'a Path<T>, state: &'a mut WorkerState<T>) -> Self {
        Self {
            path,
            conn: Conn(path),
            state,
        }
    }

    /// Has a connection that is not up try again now, and then quickly.
    pub(crate) fn network_changed(&mut self) {
        if self.path.state() != State::Up {
            let now = self.now();
            self.engine().network_changed(now);
            self.path.retry_now();
        }
    }

    fn reason(&self) -> &FirstReason {
        T::data_path(self.path).failure()
    }

    fn target(&self) -> Target {
        let remote = self.path.remote();
        let port = if remote.ip.is_ipv4() { PORT } else { PORT_IPV6 };
        let mut target = Target::new(self.path.local().with_port(0), remote.with_port(port));
        target.iwarp_port = Some(PORT);
        target.tos = self.path.tos();
        // Lane 0 keeps what goes with the default traffic class.
        target.service_level = Some(self.path.tos()).filter(|&tos| tos != 0);
        target.retry_count = settings::retries();
        target
    }

    fn log_drop(&self, reason: Reason, was_up: bool, detail: ErrorDetail) {
        let Some(suppressed) = self.path.transport().log_limit().admit() else {
            return;
        };
        pr_info!(
            "connection {:?} to {:?} tos {} {}: {}{}{}\n",
            self.path.local().ip,
            self.path.remote().ip,
            self.path.tos(),
            if was_up { "dropped" } else { "not made" },
            reason.name(),
            detail,
            suppressed
        );
    }
}

impl<'a, T: WorkerTransport> Control for Worker<'a, T> {
    type Connection = Conn<'a, T>;
    type Request = ConnectRequest;

    fn connection(&self) -> &Conn<'a, T> {
        &self.conn
    }

    fn key(&self) -> ConnKey {
        self.conn.key()
    }

    fn engine(&mut self) -> &mut Connect {
        self.state.link_state.engine()
    }

    fn now(&self) -> Instant {
        self.state.link_state.now()
    }

    fn enter(&mut self, phase: Phase) {
        self.state.link_state.enter(self.path, phase);
    }

    fn core_state(&self) -> CoreState {
        match self.path.state() {
            State::Down => CoreState::Down,
            State::Connecting | State::Up => CoreState::Active,
            State::Closing => CoreState::Closing,
        }
    }

    fn is_passive_half(&self) -> bool {
        self.path.is_passive_half()
    }

    fn begin_accepting(&self) {
        self.path.begin_accepting();
    }

    fn stop_if_unused(&self) -> bool {
        let has_stopped = self.path.stop_if_unused();
        if has_stopped {
            T::data_path(self.path).pongs().discarded(&self.conn);
        }
        has_stopped
    }

    fn drop_connection(&self) {
        self.path.conn_drop();
    }

    fn failure(&self) -> Option<FailureKind> {
        self.reason().get().map(Reason::kind)
    }

    fn clear_failure(&self) {
        self.reason().take();
    }

    fn report_drop(&mut self, was_up: bool) {
        let reason = self.reason().take().unwrap_or(Cause::Core.into());
        let detail = core::mem::take(&mut self.state.detail);
        let event = if was_up {
            Event::Dropped(reason)
        } else {
            Event::AttemptFailed(reason)
        };
        let recorded = T::status(self.path).record(event);
        self.path.transport().stats().count_drop(reason);
        let cm_status = detail.cm_event.map_or(0, |(_, status)| status);
        self.path.trace().dropped(reason.name(), cm_status);
        // A peer that is gone is retried for as long as a message waits, so log no repeats.
        if !recorded.is_repeat {
            self.log_drop(reason, was_up, detail);
        }
        events::notify(self.path, &recorded);
    }

    fn has_request(&self) -> bool {
        T::request_slot(self.path).is_occupied()
    }

    fn take_request(&self) -> Option<(ConnectRequest, Instant)> {
        let request = T::request_slot(self.path).take()?;
        let arrived = self.state.link_state.instant(request.arrived());
        Some((request, arrived))
    }

    fn put_back(&self, request: ConnectRequest) {
        T::request_slot(self.path).put_back(request);
    }

    fn reject(&mut self, request: ConnectRequest, refusal: Refusal) {
        request::reject(self.path.transport().stats(), request.into_inner(), refusal);
    }

    fn connect(&mut self) {
        let is_for_peer = T::is_for_peer(self.path);
        // Otherwise a peer could pass the limit by dropping each connection, for us to make again.
        if is_for_peer.load(Relaxed) && !self.path.transport().peer_limit().has_room() {
            if self.stop_if_unused() {
                return self.enter(Phase::Idle);
            }
            if self.path.backlog().has_user_message {
                is_for_peer.store(false, Relaxed);
            }
        }
        if !self.state.link_state.take_turn(self.path) {
            return;
        }
        let client = self.path.transport().client();
        let timeouts = settings::timeouts();
        match Connection::connect(client, self.target(), timeouts, Link::new(self.path)) {
            Ok(link) => self.state.link = Some(link),
            Err(error) => {
                self.state.detail = error.into();
                self.reason().note(DropReason::from(error).into());
            }
        }
    }

    fn accept(&mut self, request: ConnectRequest) {
        let timeouts = settings::timeouts();
        let link = Connection::accept(request.into_inner(), timeouts, Link::new(self.path));
        self.state.link = Some(link);
    }

    fn step(&mut self) -> Option<u32> {
        let reason = T::data_path(self.path).failure();
        let link_state = &mut self.state.link_state;
        let link = self.state.link.as_mut()?;
        let failure = if reason.get().is_some() {
            link.failure(link_state)?
        } else {
            if link_state.got_slot(self.path) {
                link.cancel_probe();
            }
            match link.step(link_state) {
                Ok(delay) => {
                    let turn = link_state.turn_left_ms(self.path);
                    return [delay, turn].into_iter().flatten().min();
                }
                Err(failure) => failure,
            }
        };
        reason.note(match (failure, link_state.engine().phase()) {
            (DropReason::Timeout, Phase::Resolving) => Cause::NoNeighbour.into(),
            (DropReason::Timeout, Phase::Probing | Phase::Connecting) => Cause::SilentHost.into(),
            _ => failure.into(),
        });
        None
    }

    fn close(&mut self) {
        let Some(link) = self.state.link.take() else {
            return;
        };
        self.state.link_state.detach(self.path);
        let stopped = link.stop(&mut self.state.link_state);
        if let Some(reason) = stopped.reason {
            self.reason().note(reason.into());
        }
        self.state.detail = stopped.detail;
        link::close(self.path, stopped);
    }
}
