// SPDX-License-Identifier: GPL-2.0

//! Turns messages into fragments and packs, and sends the frames that have no data.

use super::{Payload, Sender, Tag};
use crate::counters::Counter;
use crate::Path;
use kernel::prelude::*;
use kernel::sync::atomic::{Relaxed, Release};
use kernel_ext::bytes::Bytes;
use kernel_ext::memory::{Cursor, Either};
use rdma_ulp::{Body, SendFlags, HEAD_CAPACITY};
use rds::{Message, MessageFlags, Position};
use rds_proto::credits::Purpose;
use rds_proto::header::{flags, Header, HEADER_LEN};
use rds_proto::outbound::{Bare, Pace};
use rds_proto::pack::{self, Record};
use rds_proto::private_data::Features;

/// Each message takes the peer 256 bytes or more, so this bounds what a pack can grow to there.
const MOST_PACKED: u64 = 512;

/// Small messages that wait for the next completion.
#[derive(Default)]
pub(super) struct Pack {
    bytes: Bytes,
    first: u64,
    last: u64,
    spare: Option<Bytes>,
}

impl Pack {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Frees the memory that it is not using.
    pub(super) fn trim(&mut self) {
        if self.is_empty() {
            *self = Self::default();
        }
    }

    #[inline]
    pub(super) fn recycle(&mut self, mut bytes: Bytes) {
        bytes.truncate(0);
        self.spare = Some(bytes);
    }

    #[inline]
    fn add(&mut self, record: Record, header: &Header, message: &Message) -> Result {
        let (len, flags) = (self.bytes.len(), GFP_ATOMIC | __GFP_NOWARN);
        if len == 0 {
            self.first = header.sequence.get();
        }
        let added = self.bytes.append(&record.to_bytes(), flags);
        let added = added.and_then(|()| {
            self.bytes
                .append_memory(message, header.message_len(), flags)
        });
        match added {
            Ok(()) => self.last = header.sequence.get(),
            Err(_) => self.bytes.truncate(len),
        }
        added
    }
}

pub(super) fn sequence(message: &Message) -> u64 {
    Header::from_bytes(message.header()).sequence.get()
}

impl Sender {
    /// Takes a message's header, if it is at its start, and as much payload as can go now.
    #[inline(always)]
    pub(super) fn take_message(
        &mut self,
        path: &Path,
        message: &Message,
        position: Position,
    ) -> Result<usize> {
        let (traits, mut header) = (message.flags(), Header::from_bytes(message.header()));
        let rest = header.message_len() - position.sent;
        if position.sent == 0 && self.has_no_need_of(path, &header, traits) {
            return Ok(rest);
        }
        if self.is_preoccupied() {
            return Err(self.turn_away(path));
        }
        self.complete_header(path, &mut header, message, traits);
        let mut signaled = traits.holds_lasting_mr();
        let packs = self.features.has(Features::PACK) && !traits.has_operations();
        if let Some(record) = Record::of(&header, self.fragment).filter(|_| packs) {
            let pace = self.outbound.pace(self.queue.awaits_completion());
            if pace == Pace::Hold || !self.pack.is_empty() {
                let is_full = self.pack.bytes.len() + record.packed_len() > self.fragment
                    || header.sequence.get().wrapping_sub(self.pack.first) >= MOST_PACKED;
                if is_full && !self.stage_pack(path) {
                    return Err(self.turn_away(path));
                }
                // Without memory for the pack, it goes by itself.
                if self.pack.add(record, &header, message).is_ok() {
                    return Ok(rest);
                }
            }
            signaled |= pace == Pace::SendSignalled;
        }
        if !self.stage_pack(path) {
            return Err(self.turn_away(path));
        }
        let mut at = position;
        while self.stage_fragment(path, header, message, &mut at, signaled) {
            if at.sent == header.message_len() {
                return Ok(rest);
            }
        }
        match at.sent - position.sent {
            0 => Err(self.turn_away(path)),
            taken => Ok(taken),
        }
    }

    /// Whether a message is done with although it is not sent.
    #[inline]
    fn has_no_need_of(&mut self, path: &Path, header: &Header, traits: MessageFlags) -> bool {
        if header.is_congestion_map() && path.is_loopback() {
            rds::congestion::announce_local(path);
            return true;
        }
        let needless = match traits.has_operations() {
            // Its operations have been given up, so it must not seem to follow them.
            true => self.underway.is_none(),
            false => {
                traits.is_retransmitted() && header.sequence.get() <= path.peer_ack.load(Relaxed)
            }
        };
        self.has_finished_some |= needless;
        needless
    }

    #[inline]
    fn complete_header(
        &self,
        path: &Path,
        header: &mut Header,
        message: &Message,
        traits: MessageFlags,
    ) {
        if header.is_congestion_map() {
            return;
        }
        // Where replies or grants already carry the acks, a bare one would be a waste. Grants are
        // too rare for an operation, whose pages stay pinned until its ack.
        let needs_ack = traits.wants_ack() && {
            let by_grants = self.features.has(Features::WINDOW) && !traits.has_operations();
            !(by_grants || self.outbound.is_all_acknowledged()) || message.socket_is_filling()
        };
        // Release 0.2.0 can put off a refill, and so its grant, as its window doubles. It never
        // does when it has to send an ack.
        let balance = path.credits.balance();
        let needs_grant = balance.is_low_for(header.message_len(), self.fragment)
            && self.features.has(Features::WINDOW);
        if needs_ack || needs_grant || traits.holds_lasting_mr() {
            header.flags |= flags::ACK_REQUIRED;
        }
        if traits.is_retransmitted() {
            header.flags |= flags::RETRANSMITTED;
        }
        if let Some(transfer) = traits.has_rdma().then(|| message.rdma_op(path)).flatten() {
            header.announce_transfer(transfer.rkey, transfer.len, transfer.is_write);
        } else if message.cookie() != 0 {
            header.offer_cookie(message.cookie());
        }
    }

    /// Spends a credit on a frame with data and finishes its header, if it can go now.
    #[inline(always)]
    fn admit(&mut self, path: &Path, header: &mut Header) -> bool {
        let Some(grant) = self
            .queue
            .has_room()
            .then(|| path.credits.spend(Purpose::Data))
            .flatten()
        else {
            return false;
        };
        let stats = &path.transport().stats;
        if grant != 0 {
            stats.count(Counter::GrantsSent);
        }
        if self.outbound.owes_ack() {
            stats.count(Counter::AcksPiggybacked);
        }
        self.outbound.stamp(header, grant);
        true
    }

    /// Notes the number of a message whose last byte is about to go.
    #[inline]
    fn finish_message(&mut self, path: &Path, sequence: u64) {
        self.outbound.sent(sequence);
        if sequence > path.highest_sent.load(Relaxed) {
            path.highest_sent.store(sequence, Release);
        }
    }

    #[inline]
    fn stage_fragment(
        &mut self,
        path: &Path,
        mut header: Header,
        message: &Message,
        at: &mut Position,
        signaled: bool,
    ) -> bool {
        if !self.admit(path, &mut header) {
            return false;
        }
        let len = self.fragment.min(header.message_len() - at.sent);
        let fenced = at.sent == 0
            && self
                .underway
                .as_ref()
                .is_some_and(|underway| underway.is_fenced());
        let (mut how, mut tag) = (
            SendFlags {
                fenced,
                // The peer's grant must not wait for the end of the message.
                solicited: path.credits.balance().is_limited(),
                ..SendFlags::default()
            },
            None,
        );
        at.sent += len;
        if at.sent == header.message_len() {
            self.finish_message(path, header.sequence.get());
            let operations = self
                .underway
                .take()
                .map(|underway| Tag::Operations(underway.into_message()));
            (how.solicited, how.signaled, how.confirmed) = (true, signaled, operations.is_some());
            // Only a completion that is asked for is worth hearing of.
            tag = operations.or(signaled.then_some(Tag::Sent(header.sequence.get())));
        }
        let Some(room) = self.queue.room() else {
            return true;
        };
        if HEADER_LEN + len <= HEAD_CAPACITY {
            room.send_with(HEADER_LEN + len, how, tag, |frame| {
                if let Some((start, rest)) = frame.split_first_chunk_mut() {
                    *start = header.to_bytes();
                    at.cursor.read(message, rest);
                }
            });
        } else {
            let body = Body {
                memory: Either::Left(message.clone()),
                start: at.cursor,
                len,
            };
            if at.sent != header.message_len() {
                skip(&mut at.cursor, message, len);
            }
            room.send(&header.to_bytes(), Some(body), how, tag);
        }
        true
    }

    /// Stages the pack, if there is one. Returns whether none is left.
    #[inline(always)]
    pub(super) fn stage_pack(&mut self, path: &Path) -> bool {
        self.pack.is_empty() || self.stage_filled_pack(path)
    }

    fn stage_filled_pack(&mut self, path: &Path) -> bool {
        let len = self.pack.bytes.len();
        let mut header = pack::header(len);
        if !self.admit(path, &mut header) {
            return false;
        }
        self.finish_message(path, self.pack.last);
        let bytes = core::mem::replace(
            &mut self.pack.bytes,
            self.pack.spare.take().unwrap_or_default(),
        );
        let body = Body {
            memory: Either::Right(Either::Right(bytes)),
            start: Cursor::default(),
            len,
        };
        let how = SendFlags {
            signaled: true,
            ..SendFlags::default()
        };
        self.stage(
            &header.to_bytes(),
            Some(body),
            how,
            Some(Tag::Sent(self.pack.last)),
        );
        true
    }

    #[inline]
    pub(super) fn stage_bare_frames(&mut self, path: &Path) {
        let stats = &path.transport().stats;
        while let Some((header, kind)) = self
            .queue
            .has_room()
            .then(|| self.outbound.next_bare(&path.credits))
            .flatten()
        {
            let is_ack = kind == Bare::Ack;
            stats.add(Counter::AcksSent, is_ack.into());
            stats.add(Counter::GrantsSent, (header.credit != 0).into());
            let how = SendFlags {
                signaled: is_ack,
                solicited: true,
                ..SendFlags::default()
            };
            self.stage(&header.to_bytes(), None, how, is_ack.then_some(Tag::Ack));
        }
        if self.outbound.ack_is_wanted() {
            stats.count(Counter::AcksDelayed);
        }
    }

    /// The caller has seen that there is room.
    #[inline]
    fn stage(
        &mut self,
        head: &[u8],
        body: Option<Body<Payload>>,
        how: SendFlags,
        tag: Option<Tag>,
    ) {
        if let Some(room) = self.queue.room() {
            room.send(head, body, how, tag);
        }
    }
}

#[inline]
fn skip(cursor: &mut Cursor, message: &Message, mut len: usize) {
    while let Some(span) = cursor.take(message, len) {
        len -= span.len;
    }
}
