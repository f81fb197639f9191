// SPDX-License-Identifier: GPL-2.0

//! One host: its connection manager, and the pollers and timers that call its transport.

use super::c_module::CModule;
use super::device::QueuePair;
use super::fabric::{Event, Fabric, LinkEvent, LinkId, Time, MS, SECOND};
use super::ours::Ours;
use super::scenario::{Module, Setup};
use super::sockets::Sockets;
use super::transport::{Context, Seen, Tick, Transport};
use crate::support::{high, low};
use rds_proto::handshake::Lane;
use rds_proto::private_data::PrivateData;
use rds_proto::race::{settle, Own, Serial, Verdict, ATTEMPT_TIMEOUT_MS};
use rds_proto::watchdog::TICK_MS;
use std::mem::replace;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    Connecting { since: Time },
    Accepting,
    Up,
}

pub struct Link {
    pub id: LinkId,
    pub stage: Stage,
    pub queue_pair: QueuePair,
    transport: Box<dyn Transport>,
    polling_sends: bool,
    polling_receives: bool,
}

/// What lies outside a host.
pub struct Outside {
    pub fabric: Fabric,
    pub seen: Seen,
    pub attempts: u64,
    pub ticks: bool,
}

pub struct Host {
    index: usize,
    setup: Setup,
    pub sockets: Sockets,
    pub link: Option<Link>,
    starved_until: Time,
    back_off: Time,
    connect_is_queued: bool,
    was_rejected: bool,
    serial: Serial,
    peer_serial: Serial,
}

fn serial_of(data: &[u8]) -> Serial {
    PrivateData::parse(data, false).unwrap().serial()
}

impl Host {
    pub fn boot(index: usize, setup: Setup, boot: u16) -> Self {
        let mut sockets = Sockets::default();
        sockets.boot = boot;
        Self {
            index,
            setup,
            sockets,
            link: None,
            starved_until: 0,
            back_off: 0,
            connect_is_queued: false,
            was_rejected: false,
            serial: Serial::NONE,
            peer_serial: Serial::NONE,
        }
    }

    fn peer(&self) -> usize {
        1 - self.index
    }

    fn lane(&self) -> Lane {
        [low, high][self.index]()
    }

    fn stage(&self) -> Option<Stage> {
        self.link.as_ref().map(|link| link.stage)
    }

    pub fn connection(&self) -> Option<LinkId> {
        self.link
            .as_ref()
            .filter(|link| link.stage == Stage::Up)
            .map(|link| link.id)
    }

    pub fn handle(&mut self, out: &mut Outside, event: Event) {
        match event {
            Event::Send { len } => {
                self.sockets.send(len);
                self.transmit(out);
            }
            Event::Congestion => {
                self.sockets.map_queued = true;
                self.transmit(out);
            }
            Event::Connect => self.connect(out),
            Event::Drop => self.fail(out),
            Event::Starve { lasts } => {
                self.starved_until = self.starved_until.max(out.fabric.now + lasts);
                out.fabric.after(lasts, self.index, Event::Recover);
            }
            Event::Recover if self.connection().is_some() => self.call(out, |t, cx| t.recover(cx)),
            // The C module answers in the connection manager's own callback.
            Event::Request { link, data } if matches!(self.setup.module, Module::C { .. }) => {
                self.judge(out, link, &data, None);
            }
            Event::Request { link, data } => {
                let connecting = |own: &&Link| matches!(own.stage, Stage::Connecting { .. });
                let crossed = self.link.as_ref().filter(connecting).map(|own| own.id);
                out.fabric.soon(
                    self.index,
                    Event::Judge {
                        link,
                        data,
                        crossed,
                    },
                );
            }
            Event::Judge {
                link,
                data,
                crossed,
            } => self.judge(out, link, &data, crossed),
            Event::On(id, event) if self.link.as_ref().is_some_and(|link| link.id == id) => {
                self.on_link(out, id, event);
            }
            Event::On(id, LinkEvent::Reply(_)) => {
                out.fabric
                    .signal(self.peer(), Event::On(id, LinkEvent::Rejected));
            }
            Event::On(id, LinkEvent::Frame(_) | LinkEvent::Probe) => {
                let retries = out.fabric.rng.u64(SECOND..8 * SECOND);
                out.fabric
                    .after(retries, self.peer(), Event::On(id, LinkEvent::Broken));
            }
            Event::On(..) | Event::Recover | Event::Restart | Event::Outage { .. } => {}
        }
    }

    fn on_link(&mut self, out: &mut Outside, id: LinkId, event: LinkEvent) {
        let peer = self.peer();
        let link = self.link.as_mut().unwrap();
        match event {
            LinkEvent::Reply(reply) => {
                out.fabric.signal(peer, Event::On(id, LinkEvent::Ready));
                out.seen.connections += 1;
                self.peer_serial = serial_of(&reply);
                self.establish(out, Some(&reply));
            }
            LinkEvent::Ready => self.establish(out, None),
            LinkEvent::Rejected => {
                self.was_rejected = true;
                self.fail(out);
            }
            LinkEvent::TimedOut if link.stage == Stage::Up => {}
            LinkEvent::TimedOut | LinkEvent::Broken => self.fail(out),
            LinkEvent::Frame(packet) => {
                link.queue_pair.frame_arrived(packet);
                self.run_device(out);
            }
            LinkEvent::FrameArrived => {
                link.queue_pair.send_arrived();
                self.run_device(out);
            }
            LinkEvent::Probe => out
                .fabric
                .carry(peer, Event::On(id, LinkEvent::ProbeAnswered)),
            LinkEvent::ProbeAnswered => link.transport.probe_answered(),
            LinkEvent::PollSends => {
                link.polling_sends = false;
                self.call(out, |t, cx| t.poll_sends(cx));
            }
            LinkEvent::PollReceives => {
                link.polling_receives = false;
                let budget = 1 << out.fabric.rng.u8(..7);
                self.call(out, |t, cx| t.poll_receives(cx, budget));
            }
            LinkEvent::Tick => {
                self.next_tick(out, id);
                match self.call(out, |t, cx| t.tick(cx)) {
                    Tick::Fine => {}
                    Tick::Probe => out.fabric.carry(peer, Event::On(id, LinkEvent::Probe)),
                    Tick::Stalled => {
                        out.seen.stalls += 1;
                        self.fail(out);
                    }
                }
            }
        }
    }

    fn call<T>(
        &mut self,
        out: &mut Outside,
        work: impl FnOnce(&mut dyn Transport, &mut Context) -> T,
    ) -> T {
        let link = self.link.as_mut().unwrap();
        let mut cx = Context {
            sockets: &mut self.sockets,
            queue_pair: &mut link.queue_pair,
            starved: out.fabric.now < self.starved_until,
            seen: &mut out.seen,
        };
        let result = work(link.transport.as_mut(), &mut cx);
        self.run_device(out);
        result
    }

    fn run_device(&mut self, out: &mut Outside) {
        let peer = self.peer();
        let link = self.link.as_mut().unwrap();
        let on = |event| Event::On(link.id, event);
        for packet in link.queue_pair.outgoing.drain(..) {
            out.seen.frames += 1;
            out.fabric.carry(peer, on(LinkEvent::Frame(packet)));
        }
        while link.queue_pair.land() {
            out.fabric.carry(peer, on(LinkEvent::FrameArrived));
        }
        if link.queue_pair.retired != 0 && !replace(&mut link.polling_sends, true) {
            out.fabric.soon(self.index, on(LinkEvent::PollSends));
        }
        let has_frames = link.stage == Stage::Up && !link.queue_pair.received.is_empty();
        if has_frames && !replace(&mut link.polling_receives, true) {
            out.fabric.soon(self.index, on(LinkEvent::PollReceives));
        }
    }

    fn transmit(&mut self, out: &mut Outside) {
        match self.stage() {
            Some(Stage::Up) => self.call(out, |t, cx| t.transmit(cx)),
            Some(_) => {}
            None => self.queue_connect(out),
        }
    }

    /// As rds.ko does: at once, and then after random waits that double.
    fn queue_connect(&mut self, out: &mut Outside) {
        if !replace(&mut self.connect_is_queued, true) {
            let delay = out.fabric.rng.u64(..=self.back_off);
            self.back_off = (self.back_off * 2).clamp(MS, SECOND);
            out.fabric.after(delay, self.index, Event::Connect);
        }
    }

    fn open(&mut self, out: &mut Outside, id: LinkId, stage: Stage) {
        let transport: Box<dyn Transport> = match self.setup.module {
            Module::Ours(offer) => Box::new(Ours::new(self.lane(), offer, self.setup)),
            Module::C {
                flow_control,
                posts_early,
            } => Box::new(CModule::new(
                self.index as u8 + 1,
                &self.setup,
                flow_control,
                posts_early,
            )),
        };
        self.link = Some(Link {
            id,
            stage,
            queue_pair: QueuePair::default(),
            transport,
            polling_sends: false,
            polling_receives: false,
        });
        out.fabric.after(
            ATTEMPT_TIMEOUT_MS * MS,
            self.index,
            Event::On(id, LinkEvent::TimedOut),
        );
    }

    fn connect(&mut self, out: &mut Outside) {
        self.connect_is_queued = false;
        if self.link.is_some() {
            return;
        }
        if out.fabric.now < self.starved_until {
            return self.queue_connect(out);
        }
        out.attempts += 1;
        let (link, after_rejection) = (out.attempts, self.was_rejected);
        self.open(
            out,
            link,
            Stage::Connecting {
                since: out.fabric.now,
            },
        );
        // Each boot starts alike, which is the worst case.
        self.serial = self.serial.next(0);
        let data = self.call(out, |t, cx| t.request(cx, after_rejection));
        let data = self.numbered(&data);
        out.fabric
            .signal(self.peer(), Event::Request { link, data });
    }

    fn numbered(&self, data: &[u8]) -> Vec<u8> {
        let data = PrivateData::parse(data, false).unwrap();
        data.with_serial(self.serial).encode().as_bytes().to_vec()
    }

    fn judge(&mut self, out: &mut Outside, id: LinkId, request: &[u8], crossed: Option<LinkId>) {
        let heeds = matches!(self.setup.module, Module::Ours(offer) if offer.extensions.is_some());
        let is_given_up = heeds && serial_of(request).is_given_up_by(self.peer_serial);
        let own = match self.stage() {
            Some(Stage::Accepting | Stage::Up) if is_given_up => Own::Successor,
            None => Own::Nothing,
            Some(Stage::Connecting { since }) => Own::Connecting {
                age_ms: (out.fabric.now - since) / MS,
            },
            Some(Stage::Accepting) => Own::Accepting,
            Some(Stage::Up) => Own::Established {
                crossed: crossed == self.connection(),
            },
        };
        out.seen.races += u64::from(matches!(own, Own::Connecting { .. }));
        let verdict = match (self.setup.module, own) {
            _ if out.fabric.now < self.starved_until => Verdict::Reject,
            (Module::Ours(offer), _) => {
                let terms = offer
                    .answer(&PrivateData::parse(request, false).unwrap())
                    .unwrap();
                settle(&self.lane(), own, terms.extended)
            }
            (Module::C { .. }, Own::Nothing) => Verdict::Accept,
            (Module::C { .. }, Own::Established { .. }) => {
                self.fail(out);
                Verdict::Reject
            }
            (Module::C { .. }, _) => Verdict::Reject,
        };
        if verdict == Verdict::Reject {
            return out
                .fabric
                .signal(self.peer(), Event::On(id, LinkEvent::Rejected));
        }
        out.seen.replaced += u64::from(verdict == Verdict::Replace);
        self.close(out);
        self.open(out, id, Stage::Accepting);
        let reply = self.call(out, |t, cx| t.accept(cx, request));
        let reply = self.numbered(&reply);
        self.peer_serial = serial_of(request);
        out.fabric
            .signal(self.peer(), Event::On(id, LinkEvent::Reply(reply)));
    }

    fn establish(&mut self, out: &mut Outside, reply: Option<&[u8]>) {
        let link = self.link.as_mut().unwrap();
        link.stage = Stage::Up;
        let id = link.id;
        (self.back_off, self.was_rejected) = (0, false);
        self.next_tick(out, id);
        self.call(out, |t, cx| t.establish(cx, reply));
    }

    fn next_tick(&self, out: &mut Outside, id: LinkId) {
        if out.ticks {
            out.fabric.after(
                Time::from(TICK_MS) * MS,
                self.index,
                Event::On(id, LinkEvent::Tick),
            );
        }
    }

    fn close(&mut self, out: &mut Outside) {
        if let Some(link) = self.link.take() {
            self.sockets.connection_lost();
            out.fabric
                .signal(self.peer(), Event::On(link.id, LinkEvent::Broken));
        }
    }

    fn fail(&mut self, out: &mut Outside) {
        self.close(out);
        self.queue_connect(out);
    }
}
