// SPDX-License-Identifier: GPL-2.0

//! Two ends of an SDP connection, with frames, reads and programs scheduled at random.
//!
//! A stream's bytes are their own offsets, so a frame carries a range and an advert an address.

use crate::formats::parse;
use fastrand::Rng;
use sdp_proto::conversation::Conversation;
use sdp_proto::credits::{Fill, LEAST_OPEN, MOST_BUFFERS};
use sdp_proto::frame::{Advert, Message, HEADER_LEN, LONGEST_HEAD};
use sdp_proto::hello::Buffers;
use std::collections::{HashSet, VecDeque};
use std::mem::{discriminant, Discriminant};

const LARGE: u32 = 400;
const RUNS: u64 = 1500;

struct Packet {
    bytes: Vec<u8>,
    /// Where its payload belongs in the stream.
    offset: usize,
}

struct End {
    talk: Conversation,
    /// The size of each posted buffer.
    posted: VecDeque<usize>,
    first_size: u32,
    /// Like the first release, it answers a request for smaller buffers with the present size.
    never_shrinks: bool,
    limit: usize,
    /// The bytes that its buffers and its unread data may take, beyond the fewest buffers.
    memory: usize,
    arriving: VecDeque<Packet>,
    /// The stream that it sends: all of it, what the program has written, and what has gone.
    total: usize,
    written: usize,
    sent: usize,
    wants_advert: bool,
    advertised: bool,
    /// The stream that it receives.
    received: usize,
    read: usize,
    reading: Option<Advert>,
    kinds: HashSet<Discriminant<Message>>,
}

impl End {
    fn new(own: Buffers, peer: Buffers, rng: &mut Rng) -> Self {
        Self {
            talk: Conversation::new(own, peer, rng.bool()),
            posted: vec![own.size as usize; own.count.into()].into(),
            first_size: own.size,
            never_shrinks: rng.u8(..4) == 0,
            memory: [0, 500, 100_000][rng.usize(..3)],
            limit: [1, 100, 1000, 100_000][rng.usize(..4)],
            arriving: VecDeque::new(),
            total: [0, 10, 3000, 20_000][rng.usize(..4)],
            written: 0,
            sent: 0,
            wants_advert: false,
            advertised: false,
            received: 0,
            read: 0,
            reading: None,
            kinds: HashSet::new(),
        }
    }

    fn next_message(&mut self, posted: u16) -> Option<(Message, usize)> {
        let queued = self.written - self.sent;
        if let Some(message) = self.talk.next_control(posted) {
            Some((message, 0))
        } else if queued > 1 && self.wants_advert && self.talk.allows_data() {
            (self.wants_advert, self.advertised) = (false, true);
            let advert = Advert {
                len: queued as u32,
                key: 1,
                address: self.sent as u64,
            };
            let payload = (queued - 1).min(self.talk.peer_size() - LONGEST_HEAD);
            Some((Message::Advert(advert), payload))
        } else if queued != 0 && self.talk.allows_data() {
            let payload = queued.min(self.talk.peer_size() - HEADER_LEN);
            Some((Message::Data { urgent: false }, payload))
        } else if self.sent == self.total && self.talk.allows_close() {
            Some((Message::Close, 0))
        } else {
            self.talk.next_update(posted).map(|message| (message, 0))
        }
    }

    /// What the module does after every change.
    fn pump(&mut self, peer: &mut Self) {
        if self.advertised && !self.talk.source.is_open() {
            self.advertised = false;
            self.sent += self.talk.source.taken() as usize;
        }
        loop {
            let (unread, size) = (self.received - self.read, self.talk.own_size());
            let fill = Fill {
                unread,
                limit: self.limit,
                affordable: (self.memory + LEAST_OPEN * size).saturating_sub(unread) / size,
            };
            assert!(fill.unread <= self.limit + 3 * MOST_BUFFERS * LARGE as usize);
            while self.posted.len() < self.talk.wanted_buffers(fill) {
                self.posted.push_back(self.talk.own_size());
            }
            let posted = self.posted.len() as u16;
            let Some((message, payload)) = self.next_message(posted) else {
                return;
            };
            let head = self.talk.send(message, payload, posted).head();
            peer.arriving.push_back(Packet {
                bytes: [head.as_bytes(), &vec![0; payload]].concat(),
                offset: self.sent,
            });
            assert!(peer.arriving.len() <= peer.posted.len(), "no buffer");
            self.kinds.insert(discriminant(&message));
            if !self.advertised {
                self.sent += payload;
            }
        }
    }

    fn take_frame(&mut self) {
        let Some(packet) = self.arriving.pop_front() else {
            return;
        };
        assert!(packet.bytes.len() <= self.posted.pop_front().unwrap());
        let frame = parse(&packet.bytes).unwrap();
        let posted = self.posted.len() as u16;
        let choose = |asked: u32, present| {
            let least = [self.first_size, present][usize::from(self.never_shrinks)];
            asked.clamp(least, LARGE)
        };
        self.talk.receive(&frame, posted, choose).unwrap();
        if frame.payload != 0 || frame.message == Message::Close {
            assert_eq!(packet.offset, self.received, "out of order");
            self.received += frame.payload;
        }
    }

    fn finish_read(&mut self, peer: &Self) {
        if let Some(part) = self.reading.take() {
            assert!(peer.talk.source.is_open(), "read after the advert ended");
            assert_eq!(part.address as usize, self.received, "out of order");
            self.received += part.len as usize;
            self.read = self.received;
            self.talk.sink.end_read();
        }
    }

    fn read(&mut self, rng: &mut Rng) {
        if self.read < self.received {
            self.read += rng.usize(1..2000).min(self.received - self.read);
        } else if rng.u8(..4) == 0 {
            self.talk.sink.decline();
        } else if self.reading.is_none() {
            self.reading = self.talk.sink.begin_read(rng.u32(1..3000));
        }
    }

    fn write(&mut self, rng: &mut Rng) {
        match rng.u8(..16) {
            0 => self.talk.ask_for_size(LARGE),
            1 => self.talk.source.cancel(),
            2 => self.wants_advert = true,
            3 => self.talk.set_urgent(rng.bool()),
            4 if rng.u8(..8) == 0 => self.talk.shrink(),
            5 => self.talk.forget_refused_size(),
            _ => self.written = self.total.min(self.written + rng.usize(..1000)),
        }
    }
}

/// With the programs stopped, the ends must fall silent, even if they move in step.
fn settle(a: &mut End, b: &mut End) {
    for _ in 0..2000 {
        if a.arriving.is_empty() && b.arriving.is_empty() {
            return;
        }
        a.take_frame();
        b.take_frame();
        a.pump(b);
        b.pump(a);
    }
    panic!("an endless exchange");
}

/// A writer that gives up must get its memory back, though nobody reads.
fn cancel_and_settle(a: &mut End, b: &mut End) {
    a.finish_read(b);
    b.finish_read(a);
    (a.wants_advert, b.wants_advert) = (false, false);
    a.talk.source.cancel();
    b.talk.source.cancel();
    a.pump(b);
    b.pump(a);
    settle(a, b);
    assert!(!a.talk.source.is_open() && !b.talk.source.is_open());
}

/// With everything read, a sender that stays idle gets its peer back to the buffers it began with.
fn idle_and_settle(a: &mut End, b: &mut End) {
    cancel_and_settle(a, b);
    while (a.read, b.read) != (a.received, b.received) {
        (a.read, b.read) = (a.received, b.received);
        a.pump(b);
        b.pump(a);
        settle(a, b);
    }
    for _ in 0..3 {
        a.talk.shrink();
        a.pump(b);
        settle(a, b);
    }
    if !a.talk.is_over() {
        assert!(!a.talk.may_shrink());
        let is_small = b.posted.iter().all(|&size| size == b.first_size as usize);
        assert!(is_small || b.never_shrinks, "{:?}", b.posted);
    }
}

fn run(seed: u64) -> HashSet<Discriminant<Message>> {
    let rng = &mut Rng::with_seed(seed);
    let [left, right] = [(); 2].map(|()| Buffers {
        count: rng.u16(3..=MOST_BUFFERS as u16),
        size: rng.u32(36..LARGE),
    });
    let (mut a, mut b) = (End::new(left, right, rng), End::new(right, left, rng));
    let mut readers_sleep = [false; 2];
    for _ in 0..200_000 {
        if a.talk.is_over() && b.talk.is_over() {
            assert_eq!((a.received, b.received), (b.total, a.total));
            assert!(a.talk.closed_first() || b.talk.closed_first());
            return a.kinds;
        }
        let side = rng.usize(..2);
        let (end, peer) = match side {
            0 => (&mut a, &mut b),
            _ => (&mut b, &mut a),
        };
        match rng.u8(..100) {
            0 => settle(end, peer),
            1 => cancel_and_settle(end, peer),
            2 | 3 => readers_sleep[side] ^= true,
            4 if rng.u8(..4) == 0 => idle_and_settle(end, peer),
            4..45 => end.take_frame(),
            45..55 => end.finish_read(peer),
            55..80 if !readers_sleep[side] => end.read(rng),
            _ => end.write(rng),
        }
        end.pump(peer);
        let unarrived = peer
            .arriving
            .iter()
            .map(|packet| parse(&packet.bytes).unwrap());
        let data = unarrived.filter(|frame| matches!(frame.message, Message::Data { .. }));
        let least: usize = data.map(|frame| frame.payload).sum();
        let unacknowledged = end.talk.data_unacknowledged() as usize;
        assert!((least..=end.sent.min(MOST_BUFFERS * LARGE as usize)).contains(&unacknowledged));
    }
    panic!("a deadlock");
}

#[test]
fn streams_arrive_whole_and_idle_ends_fall_silent() {
    let mut kinds = HashSet::new();
    for seed in 0..RUNS {
        let sent = std::panic::catch_unwind(|| run(seed));
        kinds.extend(sent.unwrap_or_else(|_| panic!("seed {seed}")));
    }
    assert_eq!(kinds.len(), 8, "every kind of message but an abort");
}
