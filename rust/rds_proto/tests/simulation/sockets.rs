// SPDX-License-Identifier: GPL-2.0

//! What rds.ko does for one connection, and the judge of what it delivers.

use rds_proto::header::{flags, Header};
use rds_proto::CONGESTION_MAP_LEN;
use std::collections::{BTreeMap, VecDeque};

const ACK_EVERY: u64 = 9;

/// What goes before a message. It is carried as the message's destination port.
#[derive(Clone, Copy)]
pub enum Operation {
    Write = 2,
    Atomic,
    WriteAndAtomic,
}

impl Operation {
    pub const ALL: [Self; 3] = [Self::Write, Self::Atomic, Self::WriteAndAtomic];

    pub fn of(message: &Header) -> Option<Self> {
        let port = message.destination_port.get();
        Self::ALL.into_iter().find(|&it| it as u16 == port)
    }
}

fn flagged(mut header: Header, flags: u8) -> Header {
    header.flags = flags;
    header
}

/// The state that lasts from a boot to the next.
#[derive(Default)]
pub struct Sockets {
    /// Counts from 1. Messages carry it as their source port.
    pub boot: u16,
    pub last_queued: u64,
    pub queue: VecDeque<Header>,
    pub unacknowledged: VecDeque<Header>,
    pub map_queued: bool,
    pub next_expected: u64,
    /// The message being sent, and how much of it has gone.
    sending: Option<(Header, usize)>,
    /// The transport has yet to take that message's operations.
    pub owes_operations: bool,
    /// The messages whose operations have been reported.
    pub reported: Vec<u64>,
    pub delivered: Vec<Header>,
    pub highest_ack: u64,
    /// Send buffers never fill, so a transport may leave out the core's requests for acks.
    pub has_ample_buffers: bool,
}

impl Sockets {
    pub fn new(boot: u16) -> Self {
        Self {
            boot,
            ..Self::default()
        }
    }

    pub fn send(&mut self, len: usize, operation: Option<Operation>) {
        self.last_queued += 1;
        let mut header = Header::default();
        header.sequence = self.last_queued.into();
        header.len = (len as u32).into();
        header.destination_port = operation.map_or(1, |it| it as u16).into();
        header.source_port = self.boot.into();
        if self.last_queued % ACK_EVERY == 0 {
            header.flags = flags::ACK_REQUIRED;
        }
        self.queue.push_back(header);
    }

    /// The message to send, and the offset to go on from.
    pub fn next(&mut self) -> Option<(Header, usize)> {
        if self.sending.is_none() {
            let header = if std::mem::take(&mut self.map_queued) {
                let mut map = flagged(Header::default(), flags::CONGESTION_MAP);
                map.len = (CONGESTION_MAP_LEN as u32).into();
                map
            } else {
                let header = self.queue.pop_front()?;
                self.unacknowledged.push_back(header);
                header
            };
            self.sending = Some((header, 0));
            self.owes_operations = Operation::of(&header).is_some();
        }
        self.sending
    }

    /// Notes that the transport took `len` bytes.
    pub fn taken(&mut self, len: usize) {
        let (header, offset) = self.sending.unwrap();
        let end = offset + len;
        self.sending = (end < header.message_len()).then_some((header, end));
    }

    pub fn acknowledged(&mut self, ack: u64) {
        self.highest_ack = self.highest_ack.max(ack);
        while self
            .unacknowledged
            .front()
            .is_some_and(|m| m.sequence.get() <= ack)
        {
            self.unacknowledged.pop_front();
        }
    }

    pub fn connection_lost(&mut self) {
        self.sending = None;
        self.map_queued = false;
        while let Some(header) = self.unacknowledged.pop_back() {
            self.queue
                .push_front(flagged(header, flags::ACK_REQUIRED | flags::RETRANSMITTED));
        }
    }

    pub fn incoming(&mut self, header: &Header) {
        let sequence = header.sequence.get();
        if sequence >= self.next_expected || !header.has(flags::RETRANSMITTED) {
            self.next_expected = sequence + 1;
            self.delivered.push(*header);
        }
    }
}

/// The truth about one direction, which outlives both hosts.
#[derive(Default)]
pub struct SentLog {
    /// The length of each message, for each boot of the sender.
    sent: BTreeMap<u16, Vec<usize>>,
    /// The last message to reach any boot of the receiver, for each boot of the sender.
    reached: BTreeMap<u16, u64>,
    /// The sender's boot and the number last delivered since the receiver's boot.
    pub latest: Option<(u16, u64)>,
    /// The sender restarted, and the receiver has no way to know.
    pub may_lose: bool,
}

impl SentLog {
    pub fn sent(&mut self, boot: u16, len: usize) {
        self.sent.entry(boot).or_default().push(len);
    }

    pub fn reached(&self, boot: u16) -> u64 {
        self.reached.get(&boot).copied().unwrap_or(0)
    }

    pub fn delivered(&mut self, header: &Header) {
        let (boot, sequence) = (header.source_port.get(), header.sequence.get());
        assert_eq!(
            header.message_len(),
            self.sent[&boot][sequence as usize - 1]
        );
        let before = self.latest.replace((boot, sequence));
        assert!(
            before < self.latest,
            "{:?} was delivered after {before:?}",
            self.latest
        );
        let expected = match before {
            Some((same, last)) if same == boot => last + 1,
            // A receiver that restarted may be sent again what it had not acknowledged.
            _ => self.reached(boot) + 1,
        };
        assert!(
            sequence <= expected || self.may_lose,
            "message {expected} was lost"
        );
        self.reached.insert(boot, self.reached(boot).max(sequence));
    }
}
