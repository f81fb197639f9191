// SPDX-License-Identifier: GPL-2.0

//! The C module's behaviour on the wire. It reads nothing with the crate's parsers.

use crate::device::QueuePair;
use crate::fabric::Packet;
use crate::mainline;
use crate::scenario::{Module, Setup};
use crate::sockets::Sockets;
use rds_proto::header::Header;
use std::collections::VecDeque;

const FRAGMENT: usize = 4096;
const GRANT_WORTH_AN_ACK: usize = 16;

/// What the module may touch.
pub struct Context<'a> {
    pub sockets: &'a mut Sockets,
    pub queue_pair: &'a mut QueuePair,
    /// Receive buffers cannot be allocated.
    pub starved: bool,
}

#[derive(Default)]
pub struct CModule {
    address: u8,
    send_ring: usize,
    receive_ring: usize,
    posts_early: bool,
    flow_control: bool,
    credits: usize,
    ungranted: usize,
    /// Whether each send in flight is the bare ack, which is outside the ring.
    in_flight: VecDeque<bool>,
    ack_in_flight: bool,
    ack_requested: bool,
    ack: u64,
    /// The message being received, and how much of it is missing.
    partial: Option<(Header, usize)>,
}

impl CModule {
    pub fn new(address: u8, setup: &Setup) -> Self {
        let Module::C {
            flow_control,
            posts_early,
        } = setup.module
        else {
            panic!("not the C module")
        };
        Self {
            address,
            send_ring: setup.send_ring,
            receive_ring: setup.receive_ring,
            posts_early,
            flow_control,
            ..Self::default()
        }
    }

    fn private_data(&mut self, cx: &mut Context, version: [u8; 2]) -> Vec<u8> {
        let mut bytes = mainline::private_data(self.address, 3 - self.address, version);
        if self.posts_early {
            self.refill(cx);
            let credits = std::mem::take(&mut self.ungranted) as u32;
            bytes[24..28].copy_from_slice(&credits.to_be_bytes());
        }
        bytes
    }

    fn read_credits(&mut self, private_data: &[u8]) {
        let credits = mainline::obeyed_credits(private_data, self.flow_control);
        self.flow_control = credits.is_some();
        self.credits = credits.unwrap_or(0) as usize;
    }

    fn refill(&mut self, cx: &mut Context) {
        if cx.starved {
            return;
        }
        let more = self.receive_ring - cx.queue_pair.posted();
        cx.queue_pair.empty_buffers += more;
        if self.flow_control && more != 0 {
            self.ungranted += more;
            self.ack_requested |= self.ungranted >= GRANT_WORTH_AN_ACK;
        }
    }

    /// Unlike ours, it spends its last credit on data too, if that grants any.
    fn post(
        &mut self,
        cx: &mut Context,
        mut header: Header,
        data_len: usize,
        is_last: bool,
        is_ack: bool,
    ) -> bool {
        if self.flow_control {
            if self.credits <= usize::from(self.ungranted == 0) {
                return false;
            }
            self.credits -= 1;
            header.credit = self.ungranted.min(255) as u8;
            self.ungranted -= usize::from(header.credit);
        }
        header.ack = self.ack.into();
        self.ack_requested = false;
        let mut header = header.to_bytes();
        mainline::seal(&mut header);
        let is_throttled = self.flow_control && self.credits <= 1;
        let mut packet = Packet::send(header, data_len, is_last || is_throttled);
        packet.credited = self.flow_control;
        cx.queue_pair.post_send(packet, true);
        self.in_flight.push_back(is_ack);
        true
    }

    fn attempt_ack(&mut self, cx: &mut Context) {
        if self.ack_requested && !self.ack_in_flight {
            self.ack_in_flight = self.post(cx, Header::default(), 0, true, true);
        }
    }

    fn receive(&mut self, cx: &mut Context, packet: Packet) {
        assert!(mainline::verifies(&packet.header));
        let header = Header::from_bytes(packet.header);
        assert_eq!(
            header.flags & !0x07,
            0,
            "an extension was sent to the C module"
        );
        cx.sockets.acknowledged(header.ack.get());
        self.credits += usize::from(header.credit);
        if packet.header[20..24] == [0; 4] && packet.data_len == 0 {
            return;
        }
        let (first, missing) = self
            .partial
            .take()
            .unwrap_or((header, header.len.get() as usize));
        assert_eq!(first.sequence, header.sequence);
        assert_eq!(first.to_bytes()[16..24], packet.header[16..24]);
        assert_eq!(packet.data_len, missing.min(FRAGMENT));
        if missing > FRAGMENT {
            self.partial = Some((first, missing - FRAGMENT));
        } else if first.flags != 0x01 {
            cx.sockets.incoming(&first);
            self.ack = first.sequence.get();
            self.ack_requested |= first.flags & 0x02 != 0;
        }
    }

    pub fn request(&mut self, cx: &mut Context) -> Vec<u8> {
        self.private_data(cx, mainline::V3_1)
    }

    pub fn accept(&mut self, cx: &mut Context, request: &[u8]) -> Vec<u8> {
        self.read_credits(request);
        self.private_data(cx, mainline::accepted_version(request).unwrap())
    }

    pub fn establish(&mut self, cx: &mut Context, reply: Option<&[u8]>) {
        if let Some(reply) = reply {
            self.read_credits(reply);
        }
        self.recover(cx);
    }

    pub fn transmit(&mut self, cx: &mut Context) {
        while self.in_flight.len() - usize::from(self.ack_in_flight) < self.send_ring {
            let Some((header, offset)) = cx.sockets.next() else {
                return;
            };
            let len = FRAGMENT.min(header.len.get() as usize - offset);
            let is_last = offset + len == header.message_len();
            if !self.post(cx, header, len, is_last, false) {
                return;
            }
            cx.sockets.taken(len);
        }
    }

    pub fn poll_sends(&mut self, cx: &mut Context) {
        for is_ack in self
            .in_flight
            .drain(..std::mem::take(&mut cx.queue_pair.retired))
        {
            self.ack_in_flight &= !is_ack;
        }
        self.attempt_ack(cx);
        self.transmit(cx);
    }

    pub fn poll_receives(&mut self, cx: &mut Context, budget: usize) {
        for _ in 0..budget {
            let Some(packet) = cx.queue_pair.received.pop_front() else {
                break;
            };
            self.receive(cx, packet);
            if cx.queue_pair.posted() <= self.receive_ring / 2 {
                self.refill(cx);
            }
        }
        self.attempt_ack(cx);
        self.transmit(cx);
    }

    pub fn recover(&mut self, cx: &mut Context) {
        self.refill(cx);
        self.attempt_ack(cx);
        self.transmit(cx);
    }
}
