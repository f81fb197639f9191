// SPDX-License-Identifier: GPL-2.0

//! A host that runs the crate's engines. It gives them events and schedules what they ask for, and
//! makes none of the protocol's decisions.

use crate::cm::{Cm, Request, Worker};
use crate::device::answer_stray;
use crate::fabric::{Event, Fabric, LinkEvent, LinkId, Time, MS};
use crate::host::{Host, Reconnect};
use crate::queues::{OldRelease, Qp};
use crate::rds_core::{Core, State};
use crate::scenario::Setup;
use crate::sockets::Sockets;
use rds_proto::control::{self, FailureKind};
use rds_proto::datapath::{self, Connection};
use rds_proto::host::Host as _;
use rds_proto::private_data::PrivateData;
use rds_proto::rx;
use rds_proto::watchdog::HEARTBEAT_MS;
use std::cell::RefMut;
use std::mem::replace;

pub struct EngineHost {
    index: usize,
    setup: Setup,
    core: Core,
    cm: Cm,
    reconnect: Reconnect,
    starved_until: Time,
    /// When the worker's timer expires. Setting it again cancels the earlier one.
    timer: Option<Time>,
    work_is_queued: bool,
    /// The last QP for which heartbeats were started.
    beating: Option<LinkId>,
}

impl EngineHost {
    pub fn boot(index: usize, setup: Setup, boot: u16, fabric: &mut Fabric) -> Self {
        Self {
            index,
            setup,
            core: Core::new(boot, setup.memory_limit, fabric.rng.fork()),
            cm: Cm::default(),
            reconnect: Reconnect::default(),
            starved_until: 0,
            timer: None,
            work_is_queued: false,
            beating: None,
        }
    }

    fn worker<'a>(&'a mut self, fabric: &'a mut Fabric) -> Worker<'a> {
        Worker {
            index: self.index,
            setup: &self.setup,
            core: &self.core,
            cm: &mut self.cm,
            fabric,
        }
    }

    fn dispatch(&mut self, fabric: &mut Fabric, event: Event) {
        let state = self.core.state.get();
        match event {
            Event::Xmit if state == State::Down => self.reconnect.queue(fabric, self.index),
            Event::Xmit => self.core.send_xmit(),
            Event::Connect => {
                self.reconnect.has_run();
                if state == State::Down {
                    self.core.state.set(State::Connecting);
                    control::connect(&mut self.worker(fabric));
                }
            }
            Event::Work => {
                self.work_is_queued = false;
                control::work(&mut self.worker(fabric));
            }
            Event::Timer if self.timer == Some(fabric.now) => {
                self.timer = None;
                control::work(&mut self.worker(fabric));
            }
            Event::Shutdown if state == State::Closing => {
                control::shutdown(&mut self.worker(fabric));
                self.sockets().connection_lost();
                self.core.state.set(State::Down);
                self.reconnect.queue(fabric, self.index);
                self.core.wake();
            }
            Event::Heartbeat { link, has_probed } if self.connection() == Some(link) => {
                self.beat(fabric, link, has_probed)
            }
            Event::Refill => rx::request_refill(&self.core),
            Event::Drop => self.core.note_failure(FailureKind::Other),
            Event::RefuseOperation => self.core.note_failure(FailureKind::RefusedOperation),
            Event::Starve { lasts } => {
                self.starved_until = self.starved_until.max(fabric.now + lasts)
            }
            Event::Reader { is_paused } => {
                self.core.reader_is_paused.set(is_paused);
                self.core.read();
            }
            Event::FreeMr => {
                let queued = &self.core.machine.queued_invs;
                queued.set(queued.get() + 1);
                datapath::post_mr_wrs(&self.core);
            }
            Event::Request { link, data } => self.file_request(fabric, link, &data),
            Event::ProbeAnswered { sent } if self.cm.probe == Some(sent) => {
                self.cm.probe_is_answered = true;
                self.core.wake();
            }
            Event::On(id, event) => match self.cm.qp.clone() {
                Some(qp) if qp.device.borrow().id == id => self.on_link(fabric, &qp, event),
                _ => answer_stray(fabric, self.index, id, &event),
            },
            _ => {}
        }
    }

    fn beat(&self, fabric: &mut Fabric, link: LinkId, has_probed: bool) {
        if has_probed && !datapath::heartbeat_is_answered(&self.core) {
            datapath::suspect_peer(&self.core);
        }
        let has_probed = !has_probed && datapath::send_heartbeat(&self.core);
        let next = Event::Heartbeat { link, has_probed };
        fabric.after(Time::from(HEARTBEAT_MS) * MS, self.index, next);
    }

    fn file_request(&mut self, fabric: &mut Fabric, link: LinkId, data: &[u8]) {
        let request = Request {
            link,
            data: PrivateData::parse(data, false).unwrap(),
            offer: self.setup.offer(),
            arrived: fabric.clock(),
        };
        if let Some(earlier) = self.cm.request.replace(Some(request)) {
            fabric.signal(1 - self.index, Event::On(earlier.link, LinkEvent::Rejected));
        }
        self.core.wake();
    }

    fn on_link(&mut self, fabric: &mut Fabric, qp: &Qp, event: LinkEvent) {
        match event {
            LinkEvent::Packet(packet) => qp.device.borrow_mut().packet_arrived(packet),
            LinkEvent::PacketArrived => qp.device.borrow_mut().send_arrived(),
            LinkEvent::PollSends => {
                qp.device.borrow_mut().send_poll_has_run();
                datapath::poll_send(&self.core);
            }
            LinkEvent::PollReceives => self.poll_recv(fabric, qp),
            cm_event => {
                self.cm.events.push_back(cm_event);
                self.core.wake();
            }
        }
    }

    fn poll_recv(&self, fabric: &mut Fabric, qp: &Qp) {
        let machine = &self.core.machine;
        let window = || self.core.lock_rx().as_ref().unwrap().window();
        machine.poll_budget.set(1 << fabric.rng.u8(..7));
        if self.setup.refills_late {
            machine.old_release.set(Some(OldRelease {
                window_before: window(),
                must_ack: false,
            }));
        }
        let had_received = qp.has_received.get();
        let next = datapath::poll_recv(&self.core);
        machine.old_release.set(None);
        qp.device.borrow_mut().arm(next);
        if !had_received {
            self.core.wake();
        }
        if window() < self.setup.receive_ring {
            fabric.seen.largest_window = fabric.seen.largest_window.max(window());
        }
    }

    fn schedule(&mut self, fabric: &mut Fabric) {
        let requests = self.core.requests.take();
        if requests.work && !replace(&mut self.work_is_queued, true) {
            fabric.soon(self.index, Event::Work);
        }
        if requests.shutdown {
            fabric.soon(self.index, Event::Shutdown);
        }
        let spare = requests.spare_timer_ms.filter(|_| self.timer.is_none());
        if let Some(delay_ms) = requests.timer_ms.or(spare) {
            let delay = Time::from(delay_ms) * MS;
            self.timer = Some(fabric.now + delay);
            fabric.after(delay, self.index, Event::Timer);
        }
    }
}

impl Host for EngineHost {
    fn handle(&mut self, fabric: &mut Fabric, event: Event) {
        let is_starved = fabric.now < self.starved_until;
        self.core.machine.is_starved.set(is_starved);
        self.dispatch(fabric, event);
        if self.core.state.get() == State::Up {
            self.reconnect.succeeded();
        }
        if let Some(link) = self.connection().filter(|&link| self.beating != Some(link)) {
            self.beating = Some(link);
            self.beat(fabric, link, false);
        }
        self.schedule(fabric);
        if let Some(qp) = &self.cm.qp {
            qp.device.borrow_mut().run(fabric, self.index);
        }
        let mut seen = self.core.seen.take();
        seen.invalidations = self.core.machine.finished_invs.take() as u64;
        fabric.seen.merge(seen);
    }

    fn sockets(&self) -> RefMut<'_, Sockets> {
        self.core.sockets.borrow_mut()
    }

    fn connection(&self) -> Option<LinkId> {
        match &self.cm.qp {
            Some(qp) if self.core.state.get() == State::Up => Some(qp.device.borrow().id),
            _ => None,
        }
    }

    fn has_timer(&self) -> bool {
        self.timer.is_some()
    }

    fn posted(&self) -> usize {
        self.cm.qp.as_ref().unwrap().device.borrow().posted()
    }
}
