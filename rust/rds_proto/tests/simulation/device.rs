// SPDX-License-Identifier: GPL-2.0

//! One end of a reliable connection: a QP, its two CQs and their interrupts.

use crate::fabric::{Event, Fabric, LinkEvent, LinkId, Packet, SECOND};
use portable::poll::Next;
use rds_proto::header::{flags, Header};
use std::collections::VecDeque;
use std::mem::{replace, take};

/// The kind of control frame that asks for fillers.
const FILL: u8 = 2;

pub struct QueuePair {
    pub id: LinkId,
    /// Posted WRs that the fabric has yet to take.
    outgoing: Vec<Packet>,
    /// Whether each WR that has not arrived is signaled.
    unconfirmed: VecDeque<bool>,
    arrived_unsignaled: usize,
    /// WRs that the next poll of the send CQ retires.
    pub retired: usize,
    /// Receive buffers that are posted and empty.
    pub empty_buffers: usize,
    /// Packets that the peer's device retries for want of a buffer.
    retried: VecDeque<Packet>,
    pub received: VecDeque<Packet>,
    send_poll_is_due: bool,
    /// What the receive poller last asked for. `Next::Again` while a run of it is due.
    recv_poller: Next,
    /// The receive poller is to run without an interrupt.
    recv_poll_is_wanted: bool,
}

impl QueuePair {
    /// Its receive poller is stopped.
    pub fn new(id: LinkId) -> Self {
        Self {
            id,
            outgoing: Vec::new(),
            unconfirmed: VecDeque::new(),
            arrived_unsignaled: 0,
            retired: 0,
            empty_buffers: 0,
            retried: VecDeque::new(),
            received: VecDeque::new(),
            send_poll_is_due: false,
            recv_poller: Next::Stop,
            recv_poll_is_wanted: false,
        }
    }

    pub fn post_send(&mut self, packet: Packet, signaled: bool) {
        self.outgoing.push(packet);
        self.unconfirmed.push_back(signaled);
    }

    /// The buffers posted, as far as the driver can tell.
    pub fn posted(&self) -> usize {
        self.empty_buffers + self.received.len()
    }

    /// Starts the receive poller, or ends a run of it.
    pub fn arm(&mut self, next: Next) {
        // Arming reports completions that came before it, so the poller runs again for those.
        let has_missed = next != Next::Stop && !self.received.is_empty();
        if next == Next::Again || has_missed {
            self.schedule_recv_poller();
            self.recv_poller = Next::Stop;
        } else {
            self.recv_poller = next;
        }
    }

    pub fn schedule_recv_poller(&mut self) {
        self.recv_poll_is_wanted = true;
    }

    pub fn send_poll_has_run(&mut self) {
        self.send_poll_is_due = false;
    }

    pub fn packet_arrived(&mut self, packet: Packet) {
        assert!(
            !packet.credited || self.empty_buffers > 0,
            "a credit had no buffer behind it"
        );
        self.retried.push_back(packet);
    }

    pub fn send_arrived(&mut self) {
        self.arrived_unsignaled += 1;
        if self.unconfirmed.pop_front().unwrap() {
            self.retired += take(&mut self.arrived_unsignaled);
        }
    }

    /// Sends what is posted, fills buffers, and raises interrupts.
    pub fn run(&mut self, fabric: &mut Fabric, host: usize) {
        let id = self.id;
        for packet in self.outgoing.drain(..) {
            let header = Header::from_bytes(packet.header);
            let is_fill = header.has(flags::CONTROL) && header.extensions[0] == FILL;
            fabric.seen.frames += u64::from(packet.is_send);
            fabric.seen.packs += u64::from(header.has(flags::PACK));
            fabric.seen.fills += u64::from(is_fill);
            fabric.carry(1 - host, Event::On(id, LinkEvent::Packet(packet)));
        }
        while let Some(packet) = self.retried.pop_front() {
            if packet.is_send && self.empty_buffers == 0 {
                self.retried.push_front(packet);
                break;
            }
            fabric.carry(1 - host, Event::On(id, LinkEvent::PacketArrived));
            if packet.is_send {
                let is_ignored = self.recv_poller == Next::WaitForSolicited && !packet.solicited;
                fabric.seen.slept_through += u64::from(is_ignored);
                self.empty_buffers -= 1;
                self.received.push_back(packet);
            }
        }
        if self.retired != 0 && !replace(&mut self.send_poll_is_due, true) {
            fabric.soon(host, Event::On(id, LinkEvent::PollSends));
        }
        let interrupts = match self.recv_poller {
            Next::Wait => !self.received.is_empty(),
            Next::WaitForSolicited => self.received.iter().any(|packet| packet.solicited),
            Next::Again | Next::Stop => false,
        };
        let is_wanted = take(&mut self.recv_poll_is_wanted) && self.recv_poller != Next::Again;
        if interrupts || is_wanted {
            self.recv_poller = Next::Again;
            fabric.soon(host, Event::On(id, LinkEvent::PollReceives));
        }
    }
}

/// What a host's device and CM do with an event for a QP that is gone.
pub fn answer_stray(fabric: &mut Fabric, host: usize, id: LinkId, event: &LinkEvent) {
    match event {
        LinkEvent::Reply(_) => fabric.signal(1 - host, Event::On(id, LinkEvent::Rejected)),
        LinkEvent::Packet(_) => {
            let retries = fabric.rng.u64(SECOND..8 * SECOND);
            fabric.after(retries, 1 - host, Event::On(id, LinkEvent::Broken));
        }
        _ => {}
    }
}
