// SPDX-License-Identifier: GPL-2.0

//! A host that runs the C module: how that connects, and its pollers.

use crate::c_module::{CModule, Context};
use crate::device::{answer_stray, QueuePair};
use crate::fabric::{Event, Fabric, LinkEvent, LinkId, Time, SECOND};
use crate::host::{Host, Reconnect};
use crate::scenario::Setup;
use crate::sockets::Sockets;
use portable::poll::Next;
use std::cell::{RefCell, RefMut};

/// When its CM gives up an attempt.
const CM_TIMEOUT: Time = 5 * SECOND;

struct Link {
    is_up: bool,
    queue_pair: QueuePair,
    module: CModule,
}

pub struct CHost {
    index: usize,
    setup: Setup,
    sockets: RefCell<Sockets>,
    link: Option<Link>,
    reconnect: Reconnect,
    starved_until: Time,
}

impl CHost {
    pub fn boot(index: usize, setup: Setup, boot: u16) -> Self {
        Self {
            index,
            setup,
            sockets: RefCell::new(Sockets::new(boot)),
            link: None,
            reconnect: Reconnect::default(),
            starved_until: 0,
        }
    }

    fn call<T>(
        &mut self,
        fabric: &Fabric,
        work: impl FnOnce(&mut CModule, &mut Context) -> T,
    ) -> T {
        let link = self.link.as_mut().unwrap();
        let mut cx = Context {
            sockets: self.sockets.get_mut(),
            queue_pair: &mut link.queue_pair,
            starved: fabric.now < self.starved_until,
        };
        work(&mut link.module, &mut cx)
    }

    fn on_link(&mut self, fabric: &mut Fabric, id: LinkId, event: LinkEvent) {
        let link = self.link.as_mut().unwrap();
        match event {
            LinkEvent::Reply(reply) => {
                fabric.signal(1 - self.index, Event::On(id, LinkEvent::Ready));
                fabric.seen.connections += 1;
                self.establish(fabric, Some(&reply));
            }
            LinkEvent::Ready => self.establish(fabric, None),
            LinkEvent::TimedOut if link.is_up => {}
            LinkEvent::Rejected | LinkEvent::TimedOut | LinkEvent::Broken => self.fail(fabric),
            LinkEvent::Packet(packet) => link.queue_pair.packet_arrived(packet),
            LinkEvent::PacketArrived => link.queue_pair.send_arrived(),
            LinkEvent::PollSends => {
                link.queue_pair.send_poll_has_run();
                self.call(fabric, CModule::poll_sends);
            }
            LinkEvent::PollReceives => {
                let budget = 1 << fabric.rng.u8(..7);
                self.call(fabric, |module, cx| {
                    module.poll_receives(cx, budget);
                    cx.queue_pair.arm(Next::Wait);
                });
            }
        }
    }

    fn transmit(&mut self, fabric: &mut Fabric) {
        match &self.link {
            Some(link) if link.is_up => self.call(fabric, CModule::transmit),
            Some(_) => {}
            None => self.reconnect.queue(fabric, self.index),
        }
    }

    fn open(&mut self, fabric: &mut Fabric, id: LinkId) {
        self.link = Some(Link {
            is_up: false,
            queue_pair: QueuePair::new(id),
            module: CModule::new(self.index as u8 + 1, &self.setup),
        });
        fabric.after(CM_TIMEOUT, self.index, Event::On(id, LinkEvent::TimedOut));
    }

    fn connect(&mut self, fabric: &mut Fabric) {
        self.reconnect.has_run();
        if self.link.is_some() {
            return;
        }
        if fabric.now < self.starved_until {
            return self.reconnect.queue(fabric, self.index);
        }
        let link = fabric.new_attempt();
        self.open(fabric, link);
        let data = self.call(fabric, CModule::request);
        fabric.signal(1 - self.index, Event::Request { link, data });
    }

    /// It rejects any request unless it is idle, and a request ends a connection that is up.
    fn answer(&mut self, fabric: &mut Fabric, id: LinkId, request: &[u8]) {
        let is_starved = fabric.now < self.starved_until;
        if self.link.is_some() || is_starved {
            if self.connection().is_some() && !is_starved {
                self.fail(fabric);
            }
            return fabric.signal(1 - self.index, Event::On(id, LinkEvent::Rejected));
        }
        self.open(fabric, id);
        let reply = self.call(fabric, |module, cx| module.accept(cx, request));
        fabric.signal(1 - self.index, Event::On(id, LinkEvent::Reply(reply)));
    }

    fn establish(&mut self, fabric: &mut Fabric, reply: Option<&[u8]>) {
        let link = self.link.as_mut().unwrap();
        link.is_up = true;
        link.queue_pair.arm(Next::Wait);
        self.reconnect.succeeded();
        self.call(fabric, |module, cx| module.establish(cx, reply));
    }

    fn fail(&mut self, fabric: &mut Fabric) {
        if let Some(link) = self.link.take() {
            self.sockets.get_mut().connection_lost();
            let broken = Event::On(link.queue_pair.id, LinkEvent::Broken);
            fabric.signal(1 - self.index, broken);
        }
        self.reconnect.queue(fabric, self.index);
    }
}

impl Host for CHost {
    fn handle(&mut self, fabric: &mut Fabric, event: Event) {
        let own = self.link.as_ref().map(|link| link.queue_pair.id);
        match event {
            Event::Xmit => self.transmit(fabric),
            Event::Connect => self.connect(fabric),
            Event::Drop => self.fail(fabric),
            Event::Starve { lasts } => {
                self.starved_until = self.starved_until.max(fabric.now + lasts);
                fabric.after(lasts, self.index, Event::Refill);
            }
            Event::Refill if self.connection().is_some() => self.call(fabric, CModule::recover),
            Event::Request { link, data } => self.answer(fabric, link, &data),
            Event::On(id, event) if own == Some(id) => self.on_link(fabric, id, event),
            Event::On(id, event) => answer_stray(fabric, self.index, id, &event),
            _ => {}
        }
        if let Some(link) = &mut self.link {
            link.queue_pair.run(fabric, self.index);
        }
    }

    fn sockets(&self) -> RefMut<'_, Sockets> {
        self.sockets.borrow_mut()
    }

    fn connection(&self) -> Option<LinkId> {
        match &self.link {
            Some(link) if link.is_up => Some(link.queue_pair.id),
            _ => None,
        }
    }

    fn posted(&self) -> usize {
        self.link.as_ref().unwrap().queue_pair.posted()
    }
}
