// SPDX-License-Identifier: GPL-2.0

//! The RDMA layer's connection and the core's connection states, as the engines see them.

use crate::device::QueuePair;
use crate::fabric::{Event, Fabric, LinkEvent, LinkId, Time, MS};
use crate::queues::{Qp, Rq, Sq};
use crate::rds_core::{Core, State};
use crate::scenario::Setup;
use portable::poll::Next;
use rds_proto::connect::{Connect, Instant, Phase, ATTEMPT_TIMEOUT_MS};
use rds_proto::control::{ConnectRequest, Control, CoreState, FailureKind};
use rds_proto::datapath::{self, Connection};
use rds_proto::handshake::{ConnKey, Offer, Refusal};
use rds_proto::host::Host;
use rds_proto::private_data::PrivateData;
use rds_proto::rx::Rx;
use rds_proto::tx::Tx;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

/// How soon the layer tries again to allocate receive buffers.
const REFILL_RETRY_MS: u32 = 20;

pub struct Request {
    pub link: LinkId,
    pub data: PrivateData,
    pub offer: Offer,
    pub arrived: Instant,
}

impl ConnectRequest for Request {
    fn data(&self) -> &PrivateData {
        &self.data
    }

    fn is_withdrawn(&self) -> bool {
        false
    }

    fn offer(&self) -> Result<Offer, Refusal> {
        Ok(self.offer)
    }
}

/// What lasts from one run of the worker to the next.
#[derive(Default)]
pub struct Cm {
    engine: Connect,
    pub qp: Option<Rc<Qp>>,
    pub events: VecDeque<LinkEvent>,
    pub request: RefCell<Option<Request>>,
    /// When the probe that awaits its answer was sent.
    pub probe: Option<Time>,
    pub probe_is_answered: bool,
    deadline: Option<Time>,
}

/// One run of the connection's worker.
pub struct Worker<'a> {
    pub index: usize,
    pub setup: &'a Setup,
    pub core: &'a Core,
    pub cm: &'a mut Cm,
    pub fabric: &'a mut Fabric,
}

impl Worker<'_> {
    fn signal(&mut self, event: Event) {
        self.fabric.signal(1 - self.index, event);
    }

    fn wait_for_peer(&mut self, phase: Phase) {
        self.cm.deadline = Some(self.fabric.now + Time::from(ATTEMPT_TIMEOUT_MS) * MS);
        self.enter(phase);
    }

    /// Makes a QP and posts its buffers. Returns our private data.
    fn prepare(&mut self, id: LinkId) -> Option<Vec<u8>> {
        let params = self.cm.engine.qp_params(self.setup.offer());
        let qp = Rc::new(Qp {
            device: RefCell::new(QueuePair::new(id)),
            is_open: Cell::new(false),
            has_received: Cell::new(false),
            probes_wait: self.setup.is_iwarp,
            is_credited: Cell::new(false),
        });
        let machine = &self.core.machine;
        machine.is_old_release.set(self.setup.refills_late);
        let sq = Sq::new(qp.clone(), machine.clone(), self.setup.send_ring);
        let rq = Rq::new(qp.clone(), machine.clone(), self.setup.receive_ring);
        *self.core.lock_tx() = Some(Box::new(Tx::new(sq)));
        *self.core.lock_rx() = Some(Box::new(Rx::new(rq, params.fragment, params.features)));

        let key = self.key();
        let last_received = self.core.sockets.borrow().next_expected.saturating_sub(1);
        let Ok(data) = self
            .cm
            .engine
            .prepare(self.core, key, last_received, || self.core.refill())
        else {
            self.core.note_failure(FailureKind::Other);
            return None;
        };
        self.cm.qp = Some(qp);
        Some(data.encode().as_bytes().to_vec())
    }

    fn connected(&mut self, peer_data: &[u8]) {
        let key = self.key();
        let now = self.now();
        let engine = &mut self.cm.engine;
        engine.connected(self.core, key, peer_data, now).unwrap();
        let qp = self.cm.qp.as_ref().unwrap();
        let negotiated = engine.negotiated().unwrap();
        qp.is_credited.set(negotiated.send_credits.is_some());
        qp.device.borrow_mut().arm(Next::Wait);
    }

    fn established(&mut self, is_active: bool) {
        let qp = self.cm.qp.as_ref().unwrap();
        qp.is_open.set(is_active || !self.setup.is_iwarp);
        self.cm.deadline = None;
        self.enter(Phase::Up);
        self.core.state.set(State::Up);
        self.fabric.soon(self.index, Event::Refill);
        self.fabric.soon(self.index, Event::Xmit);
        datapath::start(self.core, self.setup.is_iwarp, 0);
    }

    fn follow(&mut self, id: LinkId, event: LinkEvent) {
        let phase = self.cm.engine.phase();
        match event {
            LinkEvent::Reply(reply) => {
                self.connected(&reply);
                self.signal(Event::On(id, LinkEvent::Ready));
                self.fabric.seen.connections += 1;
                self.established(true);
            }
            LinkEvent::Ready if phase == Phase::Accepting => self.established(false),
            LinkEvent::Rejected if phase != Phase::Up => {
                self.core.note_failure(FailureKind::Rejected)
            }
            LinkEvent::Rejected | LinkEvent::Broken => {
                self.core.note_failure(FailureKind::PeerClosed)
            }
            _ => {}
        }
    }
}

impl Control for Worker<'_> {
    type Connection = Core;
    type Request = Request;

    fn connection(&self) -> &Core {
        self.core
    }

    fn key(&self) -> ConnKey {
        let address = |index: usize| [192, 0, 2, index as u8 + 1].into();
        ConnKey {
            local: address(self.index),
            remote: address(1 - self.index),
            tos: 0,
        }
    }

    fn engine(&mut self) -> &mut Connect {
        &mut self.cm.engine
    }

    fn now(&self) -> Instant {
        self.fabric.clock()
    }

    fn enter(&mut self, phase: Phase) {
        self.cm.engine.enter(phase, self.fabric.clock());
    }

    fn core_state(&self) -> CoreState {
        match self.core.state.get() {
            State::Down => CoreState::Down,
            State::Connecting | State::Up => CoreState::Active,
            State::Closing => CoreState::Closing,
        }
    }

    fn is_passive_half(&self) -> bool {
        false
    }

    fn begin_accepting(&self) {
        self.core.state.set(State::Connecting);
    }

    fn stop_if_unused(&self) -> bool {
        let is_unused = self.core.sockets.borrow().queue.is_empty();
        if is_unused {
            self.core.state.set(State::Down);
        }
        is_unused
    }

    fn drop_connection(&self) {
        self.core.state.set(State::Closing);
        self.core.requests.borrow_mut().shutdown = true;
    }

    fn failure(&self) -> Option<FailureKind> {
        self.core.failure.get()
    }

    fn clear_failure(&self) {
        self.core.failure.take();
    }

    fn report_drop(&mut self, _: bool) {
        self.clear_failure();
    }

    fn has_request(&self) -> bool {
        self.cm.request.borrow().is_some()
    }

    fn take_request(&self) -> Option<(Request, Instant)> {
        let request = self.cm.request.take()?;
        let arrived = request.arrived;
        Some((request, arrived))
    }

    fn put_back(&self, request: Request) {
        self.cm.request.borrow_mut().get_or_insert(request);
    }

    fn reject(&mut self, request: Request, _: Refusal) {
        self.signal(Event::On(request.link, LinkEvent::Rejected));
    }

    fn connect(&mut self) {
        self.enter(Phase::Resolving);
        let is_iwarp = self.setup.is_iwarp;
        if self.cm.engine.should_probe(self.core, is_iwarp, || true) {
            let sent = self.fabric.now;
            self.cm.probe = Some(sent);
            self.signal(Event::Probe { sent });
            return self.wait_for_peer(Phase::Probing);
        }
        let link = self.fabric.new_attempt();
        if let Some(data) = self.prepare(link) {
            self.signal(Event::Request { link, data });
            self.wait_for_peer(Phase::Connecting);
        }
    }

    fn accept(&mut self, request: Request) {
        self.wait_for_peer(Phase::Accepting);
        let Some(reply) = self.prepare(request.link) else {
            return self.reject(request, Refusal::Resources);
        };
        self.signal(Event::On(request.link, LinkEvent::Reply(reply)));
        self.connected(request.data.encode().as_bytes());
    }

    fn step(&mut self) -> Option<u32> {
        if self.core.has_failed() {
            return None;
        }
        if std::mem::take(&mut self.cm.probe_is_answered) {
            self.cm.probe = None;
            self.cm.engine.probe_answered();
            self.connect();
        }
        if let Some(qp) = self.cm.qp.clone() {
            let id = qp.device.borrow().id;
            while !self.core.has_failed() {
                let Some(event) = self.cm.events.pop_front() else {
                    break;
                };
                self.follow(id, event);
            }
            if self.cm.engine.phase() == Phase::Accepting && qp.has_received.get() {
                self.established(false);
            }
        }
        let is_connected = matches!(self.cm.engine.phase(), Phase::Accepting | Phase::Up);
        if is_connected && !self.core.refill() && self.cm.deadline.is_none() {
            return Some(REFILL_RETRY_MS);
        }
        let left = self.cm.deadline?.saturating_sub(self.fabric.now);
        if left == 0 {
            self.core.note_failure(FailureKind::Other);
        }
        Some(left.div_ceil(MS) as u32)
    }

    fn close(&mut self) {
        self.cm.events.clear();
        self.cm.probe = None;
        self.cm.probe_is_answered = false;
        self.cm.deadline = None;
        if let Some(qp) = self.cm.qp.take() {
            datapath::quiesce(self.core);
            self.core.machine.poll_budget.set(usize::MAX);
            while datapath::poll_recv(self.core) == Next::Again {}
            assert!(datapath::deliver_kept_frames(self.core, |_| ()));
            let id = qp.device.borrow().id;
            self.signal(Event::On(id, LinkEvent::Broken));
        }
        *self.core.lock_tx() = None;
        let rx = self.core.lock_rx().take();
        if let Some(rx) = rx {
            rx.into_queue(self.core);
        }
    }
}
