// SPDX-License-Identifier: GPL-2.0

//! Turns messages and segments into SENDs, and decides when a segment waits: Nagle's algorithm.
//!
//! Where TCP holds a partial segment back until an ACK, we hold it back until a send completion.
//! Most SENDs are unsignaled, so a partial segment asks for a completion to make later writes
//! gather behind it. The first one after data has arrived does not, since it is probably a reply:
//! a request and its answer then cost no completion at all.

use crate::counter::Counter;
use crate::frame::{Message, BSDH_LEN};
use crate::io::{Segment, SendPermit, Socket, Tag, MAX_COPIED_FRAME};
use crate::reason::BrokenInvariant;
use crate::sdp_state::SdpState;

/// A connection that has sent less is not worth larger buffers.
const BULK: u64 = 64 << 10;
/// The largest MTU of InfiniBand and RoCE. Every other MTU divides it.
const PACKET: usize = 4096;

/// Stages a message whose payload, if it has one, is short enough to be copied.
#[inline]
pub(crate) fn send_msg(
    permit: impl SendPermit,
    sdp: &mut SdpState,
    socket: &impl Socket,
    message: Message,
    payload: &[u8],
    posted: u16,
) {
    let mut tag = None;
    match message {
        Message::Data { .. } => socket.count(Counter::TxCreditUpdates, 1),
        Message::SrcAvail(_) => socket.count(Counter::TxSrcAvail, 1),
        Message::SrcAvailCancel => socket.count(Counter::TxSrcAvailCancel, 1),
        Message::SendSm => socket.count(Counter::TxSendSm, 1),
        Message::DisConn => tag = Some(Tag::DisConn),
        Message::AbortConn => tag = Some(Tag::AbortConn),
        _ => {}
    }
    socket.count(Counter::TxMessages, 1);
    let head = sdp.send(message, payload.len(), posted).head();
    permit.send_copy(head.as_bytes(), payload, false, tag);
}

/// The sending of Data messages.
pub(crate) struct Tx {
    max_payload: usize,
    /// The bytes of the stream that have been staged, or read by the peer.
    sent: u64,
    /// The first byte of the first Data message.
    first: Option<u8>,
    /// The memory of the segments that the send queue holds.
    in_flight: usize,
    /// We have sent data since we last received any.
    is_streaming: bool,
    /// Large buffers or the MR have been of use since the last tick.
    was_bulky: bool,
}

impl Tx {
    pub(crate) fn new(max_payload: usize) -> Self {
        Self {
            max_payload,
            sent: 0,
            first: None,
            in_flight: 0,
            is_streaming: false,
            was_bulky: false,
        }
    }

    pub(crate) fn sent(&self) -> u64 {
        self.sent
    }

    pub(crate) fn first(&self) -> Option<u8> {
        self.first
    }

    #[inline]
    pub(crate) fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// The most payload in a Data message. With Nagle's algorithm the boundaries between writes do
    /// not matter, so a long frame is cut to whole packets, BSDH included.
    #[inline]
    pub(crate) fn segment_len(&self, sdp: &SdpState, nagle: bool) -> usize {
        let len = sdp
            .peer_size()
            .saturating_sub(BSDH_LEN)
            .min(self.max_payload);
        if !nagle || len <= PACKET {
            return len;
        }
        (len.wrapping_add(BSDH_LEN) & !(PACKET - 1)).wrapping_sub(BSDH_LEN)
    }

    /// Takes the next segment, if it may go now. `is_busy` says that a completion is awaited.
    #[inline]
    pub(crate) fn next_segment<S: Socket>(
        &self,
        sdp: &SdpState,
        socket: &mut S,
        is_busy: bool,
        nagle: bool,
    ) -> Option<Segment<S::Buffer>> {
        if socket.unsent() == 0 || !sdp.allows_data() {
            return None;
        }
        if is_busy && self.in_flight >= socket.send_limit() {
            return None;
        }
        socket.take_segment(nagle && is_busy)
    }

    /// Stages a Data message.
    #[inline]
    pub(crate) fn send_data<S: Socket>(
        &mut self,
        permit: impl SendPermit<Payload = S::Payload>,
        sdp: &mut SdpState,
        socket: &mut S,
        segment: Segment<S::Buffer>,
        nagle: bool,
        posted: u16,
    ) {
        let Segment {
            buffer,
            len,
            memory,
            is_urgent,
            is_partial,
        } = segment;
        if is_urgent {
            sdp.set_urgent(socket.has_unsent_urgent());
        } else if !is_partial && self.sent >= BULK {
            sdp.ask_for_size(self.max_payload.wrapping_add(BSDH_LEN) as u32);
        }
        if self.first.is_none() {
            self.first = S::first_byte(&buffer);
        }
        let gathers_writes = nagle && is_partial && self.is_streaming;
        self.was_bulky |= !is_partial || len > PACKET;
        self.sent = self.sent.wrapping_add(len as u64);
        self.is_streaming = true;

        socket.count(Counter::TxMessages, 1);
        let head = sdp
            .send(Message::Data { urgent: is_urgent }, len, posted)
            .head();
        if len <= MAX_COPIED_FRAME - BSDH_LEN {
            socket.copy_segment(buffer, |payload| {
                permit.send_copy(head.as_bytes(), payload, gathers_writes, None);
            });
            return;
        }
        self.in_flight = self.in_flight.wrapping_add(memory);
        let needs_memory_back = self.in_flight >= socket.send_limit() || socket.lacks_send_memory();
        let payload = socket.detach_segment(buffer);
        permit.send(
            head.as_bytes(),
            payload,
            gathers_writes || needs_memory_back,
        );
    }

    /// Notes that the send queue has freed a segment.
    #[inline]
    pub(crate) fn completed(&mut self, memory: usize) -> Result<(), BrokenInvariant> {
        self.in_flight = self.in_flight.checked_sub(memory).ok_or(BrokenInvariant)?;
        Ok(())
    }

    #[inline]
    pub(crate) fn data_received(&mut self) {
        self.is_streaming = false;
    }

    /// Counts bytes that the peer has taken from a SrcAvail.
    pub(crate) fn add_sent(&mut self, len: usize) {
        self.sent = self.sent.wrapping_add(len as u64);
    }

    pub(crate) fn mark_bulky(&mut self) {
        self.was_bulky = true;
    }

    pub(crate) fn take_bulky(&mut self) -> bool {
        core::mem::take(&mut self.was_bulky)
    }
}
