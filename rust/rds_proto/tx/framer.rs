// SPDX-License-Identifier: GPL-2.0

//! Turns messages into fragments and packs, and stages the frames that have no data.

use super::io::{MessageFlags, Position, SendFlags, SendPermit, SendQueue, Tag, TxHost};
use super::operations::Operations;
use super::packer::Packer;
use crate::credits::Purpose;
use crate::handshake::Negotiated;
use crate::header::{flags, Header};
use crate::host::{Host, Stat};
use crate::outbound::{Bare, Outbound, Pace};
use crate::pack::{self, Record};
use crate::private_data::Features;
use crate::{BASE_FRAGMENT, MIN_RING};

pub(super) struct Framer<Q: SendQueue> {
    outbound: Outbound,
    packer: Packer<Q::PackBuffer>,
    fragment: usize,
    features: Features,
    may_discard: bool,
    /// The peer may be of release 0.1.0, which can put off a refill, and so its grant, as its window
    /// doubles. It never does when it has to send an ack.
    peer_refills_late: bool,
}

/// A message that the core is handing over.
pub(super) struct Outgoing<'a, Q: SendQueue> {
    pub(super) message: &'a Q::Message,
    pub(super) header: Header,
    pub(super) flags: MessageFlags,
    pub(super) position: Position<Q::Cursor>,
}

impl<Q: SendQueue> Framer<Q> {
    pub(super) fn new() -> Self {
        Self {
            outbound: Outbound::default(),
            packer: Packer::default(),
            fragment: BASE_FRAGMENT,
            features: Features::NONE,
            may_discard: false,
            peer_refills_late: false,
        }
    }

    pub(super) fn configure(&mut self, negotiated: &Negotiated, incarnation: u64) {
        self.outbound = Outbound::new(negotiated, incarnation);
        self.fragment = negotiated.fragment;
        self.features = negotiated.features;
        self.may_discard = negotiated.may_discard;
        // That release never starts with fewer buffers than this, and later ones always do.
        self.peer_refills_late = negotiated.features.has(Features::WINDOW)
            && negotiated
                .send_credits
                .is_some_and(|credits| usize::from(credits) >= MIN_RING);
    }

    #[inline]
    pub(super) fn may_discard(&self) -> bool {
        self.may_discard
    }

    pub(super) fn features(&self) -> Features {
        self.features
    }

    #[inline]
    pub(super) fn outbound(&self) -> &Outbound {
        &self.outbound
    }

    #[inline]
    pub(super) fn outbound_mut(&mut self) -> &mut Outbound {
        &mut self.outbound
    }

    #[inline]
    pub(super) fn has_pack(&self) -> bool {
        !self.packer.is_empty()
    }

    #[inline]
    pub(super) fn recycle_pack(&mut self, buffer: Q::PackBuffer) {
        self.packer.recycle(buffer);
    }

    /// Frees the memory that it is not using.
    pub(super) fn trim(&mut self) {
        self.packer.trim();
    }

    /// Adds a plain message to the open pack, if it fits. Returns its length.
    #[inline(always)]
    pub(super) fn join_pack(
        &mut self,
        host: &impl TxHost<Q>,
        queue: &Q,
        message: &Q::Message,
        flags: MessageFlags,
    ) -> Option<usize> {
        let mut header = host.header(message);
        let len = header.message_len();
        if self.requires_ack(host, message, len, flags) {
            header.flags |= flags::ACK_REQUIRED;
        }
        let record = Record::of(&header, self.fragment)?;
        if !self.packer.has_room_for(&record, self.fragment)
            || !self.packer.add(record, message, len)
        {
            return None;
        }
        self.outbound.pace(queue.awaits_completion());
        Some(len)
    }

    /// Packs or stages as much of a message as can go now. Returns how many bytes of payload that
    /// was, or `None` if nothing could go for lack of room or credits.
    #[inline(always)]
    pub(super) fn stage_message<const PLAIN: bool>(
        &mut self,
        host: &impl TxHost<Q>,
        queue: &mut Q,
        operations: &mut Operations<Q>,
        mut outgoing: Outgoing<'_, Q>,
    ) -> Option<usize> {
        self.complete_header::<PLAIN>(host, &mut outgoing);
        let len = outgoing.header.message_len();
        let mut signaled = outgoing.flags.holds_mr;

        if let Some(record) = self.record_of(&outgoing) {
            let pace = self.outbound.pace(queue.awaits_completion());
            if pace == Pace::Hold || self.has_pack() {
                let fits = self.packer.has_room_for(&record, self.fragment);
                if !fits && !self.stage_pack(host, queue) {
                    return None;
                }
                if self.packer.add(record, outgoing.message, len) {
                    return Some(len);
                }
                // There is no memory for the pack, so the message goes by itself.
            }
            signaled |= pace == Pace::SendSignaled;
        }

        // Messages stay in order, so the pack goes first.
        if !self.stage_pack(host, queue) {
            return None;
        }
        let start = outgoing.position.sent;
        while self.stage_fragment::<PLAIN>(host, queue, operations, &mut outgoing, signaled) {
            if outgoing.position.sent >= len {
                return Some(len.saturating_sub(start));
            }
        }
        match outgoing.position.sent.saturating_sub(start) {
            0 => None,
            taken => Some(taken),
        }
    }

    /// The message's record, if it may be packed.
    #[inline(always)]
    fn record_of(&self, outgoing: &Outgoing<'_, Q>) -> Option<Record> {
        if !self.features.has(Features::PACK) || outgoing.flags.has_operations() {
            return None;
        }
        Record::of(&outgoing.header, self.fragment)
    }

    /// Adds the flags and the extension header, which the core leaves to the transport.
    #[inline(always)]
    fn complete_header<const PLAIN: bool>(
        &self,
        host: &impl TxHost<Q>,
        outgoing: &mut Outgoing<'_, Q>,
    ) {
        if outgoing.header.is_congestion_map() {
            return;
        }
        let len = outgoing.header.message_len();
        if self.requires_ack(host, outgoing.message, len, outgoing.flags) {
            outgoing.header.flags |= flags::ACK_REQUIRED;
        }
        let header = &mut outgoing.header;
        if outgoing.flags.is_retransmitted {
            header.flags |= flags::RETRANSMITTED;
        }
        if outgoing.flags.has_rdma {
            if let Some(rdma) = host.rdma_info(outgoing.message) {
                header.announce_rdma(rdma.rkey, rdma.len, rdma.is_write);
                return;
            }
        }
        let cookie = if PLAIN {
            0
        } else {
            host.cookie(outgoing.message)
        };
        if cookie != 0 {
            header.offer_cookie(cookie);
        }
    }

    #[inline(always)]
    fn requires_ack(
        &self,
        host: &impl TxHost<Q>,
        message: &Q::Message,
        len: usize,
        flags: MessageFlags,
    ) -> bool {
        if flags.holds_mr || (flags.has_rdma && self.may_discard) {
            return true;
        }
        let has_window = self.features.has(Features::WINDOW);
        if self.peer_refills_late
            && host
                .shared()
                .credits()
                .balance()
                .is_low_for(len, self.fragment)
        {
            return true;
        }
        if !flags.wants_ack {
            return false;
        }
        // A bare ack is a waste where grants or replies carry the acks already. But grants are too
        // rare for an operation, whose pages stay pinned until its ack.
        let grants_carry_acks = has_window && !flags.has_operations();
        let acks_come_anyway = grants_carry_acks || self.outbound.is_all_acknowledged();
        !acks_come_anyway || host.socket_is_filling(message)
    }

    /// Spends a credit on a frame with data, and fills in the ack, the grant and the checksum.
    /// Returns `false` if there is no credit. The caller holds a permit.
    #[inline(always)]
    fn spend_credit(&mut self, host: &impl Host, header: &mut Header) -> bool {
        let Some(grant) = host.shared().credits().spend(Purpose::Data) else {
            return false;
        };
        if grant != 0 {
            host.count(Stat::GrantsSent, 1);
        }
        if self.outbound.owes_ack() {
            host.count(Stat::AcksPiggybacked, 1);
        }
        self.outbound.stamp(header, grant);
        true
    }

    /// Notes a message whose last byte is about to be staged.
    #[inline]
    fn note_sent(&mut self, host: &impl Host, sequence: u64) {
        self.outbound.sent(sequence);
        host.shared().sequences().sent(sequence);
    }

    /// Stages the next fragment, unless there is no room or no credit.
    #[inline(always)]
    fn stage_fragment<const PLAIN: bool>(
        &mut self,
        host: &impl Host,
        queue: &mut Q,
        operations: &mut Operations<Q>,
        outgoing: &mut Outgoing<'_, Q>,
        signaled: bool,
    ) -> bool {
        let Some(permit) = queue.permit() else {
            return false;
        };
        let mut header = outgoing.header;
        if !self.spend_credit(host, &mut header) {
            return false;
        }
        let position = &mut outgoing.position;
        let rest = header.message_len().saturating_sub(position.sent);
        let len = rest.min(self.fragment);
        let mut send_flags = SendFlags {
            fenced: !PLAIN && position.sent == 0 && operations.is_fenced(),
            ..SendFlags::default()
        };
        position.sent = position.sent.saturating_add(len);

        let mut tag = None;
        if len < rest {
            // Credits may run out within the message, so the peer must wake up and grant more.
            send_flags.solicited = host.shared().credits().balance().is_limited();
        } else {
            self.note_sent(host, header.sequence.get());
            send_flags.solicited = true;
            send_flags.signaled = signaled;
            if let Some(message) = (!PLAIN).then(|| operations.take_current()).flatten() {
                send_flags.confirmed = true;
                tag = Some(Tag::Operations(message));
            } else if signaled {
                tag = Some(Tag::Sent(header.sequence.get()));
            }
        }
        permit.send_fragment(
            &header,
            outgoing.message,
            &mut position.cursor,
            len,
            send_flags,
            tag,
        );
        true
    }

    /// Stages the pack, if there is one. Returns `false` if it must wait for room or a credit.
    #[inline(always)]
    pub(super) fn stage_pack(&mut self, host: &impl Host, queue: &mut Q) -> bool {
        self.packer.is_empty() || self.stage_filled_pack(host, queue)
    }

    fn stage_filled_pack(&mut self, host: &impl Host, queue: &mut Q) -> bool {
        let Some(permit) = queue.permit() else {
            return false;
        };
        let mut header = pack::header(self.packer.len());
        if !self.spend_credit(host, &mut header) {
            return false;
        }
        let (buffer, last) = self.packer.take();
        self.note_sent(host, last);
        permit.send_pack(&header, buffer, Tag::Sent(last));
        true
    }

    /// Stages the control frames, fillers and ack that are due and can go.
    #[inline]
    pub(super) fn stage_bare_frames(&mut self, host: &impl Host, queue: &mut Q) {
        while let Some(permit) = queue.permit() {
            let Some((header, kind)) = self.outbound.next_bare(host.shared().credits()) else {
                break;
            };
            let is_ack = kind == Bare::Ack;
            host.count(Stat::AcksSent, is_ack.into());
            host.count(Stat::GrantsSent, (header.credit != 0).into());
            let send_flags = SendFlags {
                signaled: is_ack,
                solicited: true,
                ..SendFlags::default()
            };
            permit.send_header(&header, send_flags, is_ack.then_some(Tag::Ack));
        }
        if self.outbound.ack_is_wanted() {
            host.count(Stat::AcksDelayed, 1);
        }
    }
}
