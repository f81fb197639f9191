// SPDX-License-Identifier: GPL-2.0

//! A model of our transport, made of the crate's types. `rust/rds_rdma` must call them in this order.

use super::device::Packet;
use super::scenario::Setup;
use super::transport::{Context, Tick, Transport};
use crate::support::{terms, PlainWord};
use rds_proto::credits::{Credits, Purpose};
use rds_proto::frame::{Control, Frame, Reassembly};
use rds_proto::handshake::{Lane, Offer, Terms};
use rds_proto::header::{flags, Header};
use rds_proto::outbound::{Bare, News, Outbound, Pace};
use rds_proto::pack::{self, Record, Unpacker, RECORD_LEN};
use rds_proto::private_data::{Features, PrivateData};
use rds_proto::watchdog::{Activity, Health, Watchdog};
use rds_proto::window::Window;
use std::collections::VecDeque;
use std::mem::take;

const SIGNAL_EVERY: usize = 16;

#[derive(Default)]
struct Send {
    signaled: bool,
    is_ack: bool,
    /// The last message that it finishes, or 0.
    sequence: u64,
}

pub struct Ours {
    lane: Lane,
    offer: Offer,
    setup: Setup,
    terms: Terms,
    credits: Credits<PlainWord>,
    outbound: Outbound,
    reassembly: Reassembly,
    window: Window,
    watchdog: Watchdog,
    in_flight: VecDeque<Send>,
    awaited: usize,
    unsignaled: usize,
    pack: Vec<u8>,
    last_packed: u64,
    probing: bool,
    progressed: bool,
    heard: bool,
}

impl Ours {
    pub fn new(lane: Lane, offer: Offer, setup: Setup) -> Self {
        let terms = terms(Features::NONE);
        Self {
            lane,
            offer,
            setup,
            terms,
            credits: Credits::new(PlainWord::default()),
            outbound: Outbound::default(),
            reassembly: Reassembly::new(&terms),
            window: Window::new(setup.receive_ring, offer.features().has(Features::WINDOW)),
            watchdog: Watchdog::default(),
            in_flight: VecDeque::new(),
            awaited: 0,
            unsignaled: 0,
            pack: Vec::new(),
            last_packed: 0,
            probing: false,
            progressed: false,
            heard: false,
        }
    }

    fn adopt(&mut self, cx: &Context, terms: Terms) {
        self.terms = terms;
        self.outbound = Outbound::new(&terms, cx.sockets.boot.into());
        self.reassembly = Reassembly::new(&terms);
        self.window = Window::new(
            self.setup.receive_ring,
            terms.features.has(Features::WINDOW),
        );
    }

    fn refill(&mut self, cx: &mut Context) {
        if !cx.starved {
            let more = self.window.missing(cx.queue_pair.posted());
            cx.queue_pair.empty_buffers += more;
            self.credits.posted(more as u16);
        }
    }

    fn has_room(&self) -> bool {
        self.in_flight.len() < self.setup.send_ring
    }

    fn post(
        &mut self,
        cx: &mut Context,
        header: Header,
        data_len: usize,
        data: Vec<u8>,
        mut send: Send,
    ) {
        self.unsignaled += 1;
        send.signaled |= self.unsignaled >= SIGNAL_EVERY.min(self.setup.send_ring / 2);
        if send.signaled {
            self.unsignaled = 0;
            self.awaited += 1;
        }
        let credited = self.terms.send_credits.is_some();
        let packet = Packet {
            header: header.to_bytes(),
            data_len,
            data,
            credited,
        };
        cx.queue_pair.post_send(packet, send.signaled);
        self.outbound.sent(send.sequence);
        self.in_flight.push_back(send);
    }

    /// Finishes the header of a frame with data, if one may go.
    fn admit(&mut self, cx: &mut Context, mut header: Header) -> Option<Header> {
        if !self.has_room() {
            return None;
        }
        let grant = self.credits.spend(Purpose::Data);
        cx.seen.throttled += u64::from(grant.is_none());
        self.outbound.stamp(&mut header, grant?);
        Some(header)
    }

    fn send_pack(&mut self, cx: &mut Context) -> Option<()> {
        if !self.pack.is_empty() {
            let header = self.admit(cx, pack::header(self.pack.len()))?;
            let send = Send {
                signaled: true,
                is_ack: false,
                sequence: self.last_packed,
            };
            let data = take(&mut self.pack);
            self.post(cx, header, data.len(), data, send);
        }
        Some(())
    }

    fn add_to_pack(&mut self, cx: &mut Context, record: Record, header: &Header) -> Option<()> {
        if self.pack.len() + record.packed_len() > self.terms.fragment {
            self.send_pack(cx)?;
        }
        self.last_packed = header.sequence.get();
        self.pack.extend(record.to_bytes());
        self.pack.resize(
            self.pack.len() + header.message_len(),
            self.last_packed as u8,
        );
        cx.sockets.taken(header.message_len());
        Some(())
    }

    fn send_next(&mut self, cx: &mut Context) -> Option<()> {
        let (mut header, offset) = cx.sockets.next().filter(|_| !self.outbound.must_greet())?;
        let balance = self.credits.balance();
        if self.terms.features.has(Features::WINDOW)
            && balance.is_low_for(header.message_len(), self.terms.fragment)
            && !header.is_congestion_map()
        {
            header.flags |= flags::ACK_REQUIRED;
        }
        let packs = self.terms.features.has(Features::PACK);
        let mut send = Send::default();
        if let Some(record) = Record::of(&header, self.terms.fragment).filter(|_| packs) {
            let pace = self.outbound.pace(self.awaited != 0);
            if pace == Pace::Hold || !self.pack.is_empty() {
                return self.add_to_pack(cx, record, &header);
            }
            send.signaled = pace == Pace::SendSignalled;
        }
        self.send_pack(cx)?;
        let header = self.admit(cx, header)?;
        let len = self.terms.fragment.min(header.message_len() - offset);
        if cx.sockets.taken(len) {
            send.sequence = header.sequence.get();
        }
        self.post(cx, header, len, Vec::new(), send);
        Some(())
    }

    fn send_bare(&mut self, cx: &mut Context) {
        while self.has_room() {
            let Some((header, kind)) = self.outbound.next_bare(&self.credits) else {
                return;
            };
            let is_ack = kind == Bare::Ack;
            self.post(
                cx,
                header,
                0,
                Vec::new(),
                Send {
                    signaled: is_ack,
                    is_ack,
                    sequence: 0,
                },
            );
        }
    }

    /// What follows a completion or the arrival of credits.
    fn resume(&mut self, cx: &mut Context) {
        if self.awaited == 0 || self.outbound.ack_is_wanted() {
            self.send_pack(cx);
        }
        self.send_bare(cx);
        self.transmit(cx);
    }

    /// Returns whether the frame had data.
    fn receive(&mut self, cx: &mut Context, packet: &Packet, news: &mut News) -> bool {
        let header = Header::parse(&packet.header).unwrap();
        self.credits.received(header.credit).unwrap();
        let frame = self.reassembly.accept(&header, packet.data_len).unwrap();
        news.frame(&header);
        let mut deliver = |message: &Header| {
            cx.sockets.incoming(message);
            news.message(message);
        };
        match frame {
            Frame::Control(Control::Hello { incarnation }) => {
                if cx.sockets.peer_incarnation.replace(incarnation) != Some(incarnation) {
                    cx.sockets.next_expected = 0;
                }
            }
            Frame::Control(Control::Fill { frames }) => {
                news.fillers = frames;
                cx.seen.fills += 1;
            }
            Frame::Pack => {
                let read = |at: usize| packet.data[at..at + RECORD_LEN].try_into().ok();
                for (message, at) in Unpacker::new(packet.data_len, read).map(Result::unwrap) {
                    let payload = &packet.data[at..at + message.message_len()];
                    assert_eq!(payload, vec![message.sequence.get() as u8; payload.len()]);
                    deliver(&message);
                }
                cx.seen.packs += 1;
            }
            Frame::Fragment { last: true, .. }
                if !self.reassembly.message().is_congestion_map() =>
            {
                deliver(self.reassembly.message());
            }
            Frame::Fragment { .. } | Frame::Bare => {}
        }
        matches!(frame, Frame::Pack | Frame::Fragment { .. })
    }
}

impl Transport for Ours {
    fn request(&mut self, cx: &mut Context, after_rejection: bool) -> Vec<u8> {
        self.refill(cx);
        let request =
            self.offer
                .request(self.lane, 0, cx.queue_pair.posted() as u16, after_rejection);
        request.encode().as_bytes().to_vec()
    }

    fn accept(&mut self, cx: &mut Context, request: &[u8]) -> Vec<u8> {
        let request = PrivateData::parse(request, false).unwrap();
        self.adopt(cx, self.offer.answer(&request).unwrap());
        self.refill(cx);
        let posted = cx.queue_pair.posted() as u16;
        self.credits.reset(&self.terms, posted);
        self.terms
            .private_data(self.lane, 0, posted)
            .encode()
            .as_bytes()
            .to_vec()
    }

    fn establish(&mut self, cx: &mut Context, reply: Option<&[u8]>) {
        if let Some(reply) = reply {
            let reply = PrivateData::parse(reply, false).unwrap();
            self.adopt(cx, self.offer.conclude(&reply).unwrap());
            self.credits
                .reset(&self.terms, cx.queue_pair.posted() as u16);
        }
        self.recover(cx);
    }

    fn transmit(&mut self, cx: &mut Context) {
        while self.send_next(cx).is_some() {}
        self.send_bare(cx);
        let can_send = self.has_room() && self.credits.balance().allows(Purpose::Data);
        assert!(
            self.pack.is_empty() || self.awaited != 0 || !can_send,
            "nothing will send the pack"
        );
    }

    fn poll_sends(&mut self, cx: &mut Context) {
        for send in self.in_flight.drain(..take(&mut cx.queue_pair.retired)) {
            self.progressed = true;
            self.awaited -= usize::from(send.signaled);
            self.outbound.completed(send.sequence);
            if send.is_ack {
                self.outbound.ack_completed();
            }
        }
        self.resume(cx);
    }

    fn poll_receives(&mut self, cx: &mut Context, budget: usize) {
        let mut news = News::default();
        let mut data_frames = 0;
        for _ in 0..budget {
            let Some(packet) = cx.queue_pair.received.pop_front() else {
                break;
            };
            data_frames += usize::from(self.receive(cx, &packet, &mut news));
        }
        let (posted, balance) = (cx.queue_pair.posted(), self.credits.balance());
        let missing_before = self.window.missing(posted);
        let mut is_due = self
            .window
            .after_batch(data_frames, posted, balance, news.ack_required);
        if self.setup.refills_late {
            is_due = self.window.refill_is_due(missing_before, news.ack_required);
        }
        if self.terms.features.has(Features::WINDOW) {
            cx.seen.largest_window = cx.seen.largest_window.max(self.window.target());
        }
        if is_due {
            self.refill(cx);
        }
        self.heard |= news.heard;
        self.outbound.learn(&news);
        cx.sockets.acknowledged(self.outbound.peer_ack());
        self.resume(cx);
    }

    fn recover(&mut self, cx: &mut Context) {
        self.refill(cx);
        self.resume(cx);
    }

    fn tick(&mut self, cx: &mut Context) -> Tick {
        let frames = self.window.tick(cx.queue_pair.posted());
        self.refill(cx);
        if frames != 0 {
            self.outbound.request_fillers(frames);
        }
        if self.outbound.owes_ack() {
            self.outbound.want_ack();
        }
        self.resume(cx);
        let health = self.watchdog.tick(Activity {
            waiting: self.awaited != 0 || self.probing,
            progressed: take(&mut self.progressed),
            heard: take(&mut self.heard),
        });
        match health {
            Health::Stalled => Tick::Stalled,
            Health::Silent if self.terms.features.has(Features::HEARTBEAT) => {
                self.probing = true;
                Tick::Probe
            }
            _ => Tick::Fine,
        }
    }

    fn probe_answered(&mut self) {
        self.probing = false;
        self.progressed = true;
    }
}
