// SPDX-License-Identifier: GPL-2.0

//! The protocol state of one end: which frames it accepts, and which messages it may send.
//!
//! It holds no data. `posted` is always the number of receive buffers that are posted just then.

use crate::credits::{Credits, Fill, FOR_CONTROL, FOR_DATA};
use crate::frame::{Frame, Message, BSDH_LEN};
use crate::hello::Buffers;
use crate::reason::Fault;
use crate::resize::{OwnSize, PeerSize};
use crate::switch_state::{Confirm, SwitchState};
use crate::zero_copy::{Sink, Source};

/// A Data message, when it is sent without payload.
pub const CREDIT_UPDATE: Message = Message::Data { urgent: false };

/// Whether urgent data waits to be sent, and whether a BSDH has told the peer so.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Urgency {
    None,
    Unannounced,
    Announced,
}

/// The state of one end.
#[derive(Debug)]
pub struct SdpState {
    credits: Credits,
    own_size: OwnSize,
    peer_size: PeerSize,
    source: Source,
    sink: Sink,
    switch: SwitchState,
    urgency: Urgency,
    /// The peer waits for a frame from us, if only an empty one.
    owes_frame: bool,
    /// Payload has arrived since our last frame, which would have acknowledged it.
    has_unacknowledged: bool,
    has_closed: bool,
    peer_has_closed: bool,
    closed_first: bool,
}

impl SdpState {
    /// Starts from the buffers that the Hello and the HelloAck have announced.
    /// `must_send_first` says that the peer waits for a frame from us, if only an empty one.
    pub fn new(own: Buffers, peer: Buffers, must_send_first: bool) -> Self {
        Self {
            credits: Credits::new(own.count, peer.count),
            own_size: OwnSize::new(own.size),
            peer_size: PeerSize::new(peer.size),
            source: Source::default(),
            sink: Sink::default(),
            switch: SwitchState::new(None),
            urgency: Urgency::None,
            owes_frame: must_send_first,
            has_unacknowledged: false,
            has_closed: false,
            peer_has_closed: false,
            closed_first: false,
        }
    }

    /// Makes a new connection one that carries a TCP stream.
    pub fn carry_tcp(&mut self, confirm: Confirm) {
        self.switch = SwitchState::new(Some(confirm));
    }

    #[inline]
    pub(crate) fn switch(&self) -> &SwitchState {
        &self.switch
    }

    pub(crate) fn switch_mut(&mut self) -> &mut SwitchState {
        &mut self.switch
    }

    /// Has the payload that has arrived acknowledged, by a credit update if nothing else goes.
    pub(crate) fn acknowledge(&mut self) {
        self.owes_frame |= self.has_unacknowledged;
    }

    /// Our SrcAvail.
    #[inline]
    pub fn source(&self) -> &Source {
        &self.source
    }

    /// Our SrcAvail, to cancel it.
    pub fn source_mut(&mut self) -> &mut Source {
        &mut self.source
    }

    /// The peer's SrcAvail.
    #[inline]
    pub fn sink(&self) -> &Sink {
        &self.sink
    }

    /// The peer's SrcAvail, to read or decline it.
    pub fn sink_mut(&mut self) -> &mut Sink {
        &mut self.sink
    }

    /// How many frames the peer has room for.
    #[inline]
    pub fn credits(&self) -> u32 {
        self.credits.left()
    }

    /// The size of the longest frame that the peer takes.
    #[inline]
    pub fn peer_size(&self) -> usize {
        self.peer_size.size() as usize
    }

    /// The size that a receive buffer must have if it is posted now.
    #[inline]
    pub fn own_size(&self) -> usize {
        self.own_size.size() as usize
    }

    /// Whether buffers of an earlier size may still be posted.
    #[inline]
    pub fn has_older_buffers(&self) -> bool {
        self.own_size.has_older_buffers()
    }

    /// The bytes that have been sent in Data messages.
    #[inline]
    pub fn data_sent(&self) -> u64 {
        self.credits.data_sent()
    }

    /// How many of those the peer has not acknowledged.
    pub fn data_unacknowledged(&self) -> u32 {
        self.credits.data_unacknowledged()
    }

    /// Whether we have sent DisConn.
    #[inline]
    pub fn has_closed(&self) -> bool {
        self.has_closed
    }

    /// Whether the peer's DisConn has arrived.
    #[inline]
    pub fn peer_has_closed(&self) -> bool {
        self.peer_has_closed
    }

    /// Whether our DisConn went before the peer's arrived. If so, we disconnect the QP.
    pub fn closed_first(&self) -> bool {
        self.closed_first
    }

    /// Has the peer asked for receive buffers of `size`, unless it has them or has been asked.
    #[inline]
    pub fn ask_for_size(&mut self, size: u32) {
        self.peer_size.ask_for(size);
    }

    /// Lets [`SdpState::ask_for_size`] ask again, if the peer has not grown at all.
    pub fn forget_refused_size(&mut self) {
        self.peer_size.forget_refusal();
    }

    /// Whether [`SdpState::shrink`] has anything to do.
    pub fn may_shrink(&self) -> bool {
        self.peer_size.may_shrink()
    }

    /// Takes a step towards the peer having buffers of its first size again. No payload that was
    /// cut to the present size may be waiting.
    pub fn shrink(&mut self) {
        self.peer_size.shrink();
    }

    /// Says whether urgent data waits to be sent.
    #[inline]
    pub fn set_urgent(&mut self, waits: bool) {
        self.urgency = if waits {
            Urgency::Unannounced
        } else {
            Urgency::None
        };
    }

    /// Takes a frame. If it asks for another size of buffer, `choose` is given that and the present
    /// one, and picks one from the first to the second.
    #[inline]
    pub fn receive(
        &mut self,
        frame: &Frame,
        posted: u16,
        choose: impl FnOnce(u32, u32) -> u32,
    ) -> Result<(), Fault> {
        self.credits.receive(frame)?;
        self.own_size.buffer_used();
        if self.switch.is_for_tcp() {
            self.switch.receive(frame)?;
            self.has_unacknowledged |= frame.payload != 0;
        }
        if frame.payload != 0 && self.peer_has_closed {
            return Err(Fault::DataAfterClose);
        }
        if self.sink.is_open() && (frame.payload != 0 || frame.message == Message::DisConn) {
            return Err(Fault::BadSrcAvail);
        }
        match frame.message {
            Message::Data { .. } | Message::AbortConn => {}
            Message::SrcAvail(src_avail) => self.sink.open(src_avail, frame.payload as u32)?,
            Message::RdmaRdCompl(len) => self.source.was_read(len)?,
            Message::SendSm => self.source.was_declined()?,
            // Not a fault if no SrcAvail is open: it may have crossed our last answer.
            Message::SrcAvailCancel => self.sink.decline(),
            Message::ChRcvBuf(size) => {
                let present = self.own_size.size();
                self.own_size.asked(|| choose(size, present), posted)?;
            }
            Message::ChRcvBufAck(size) => self.peer_size.answered(size)?,
            Message::DisConn if self.peer_has_closed => return Err(Fault::BadMessage),
            Message::DisConn => self.peer_has_closed = true,
            Message::Confirm(_) | Message::Ready | Message::Switch(_) | Message::Switched => {
                if !self.switch.is_for_tcp() {
                    return Err(Fault::BadMessage);
                }
            }
        }
        Ok(())
    }

    #[inline]
    fn control_due(&self) -> Option<Message> {
        self.switch
            .due()
            .or_else(|| self.sink.due())
            .or_else(|| self.source.due())
            .or_else(|| self.own_size.due())
            .or_else(|| self.peer_size.due())
    }

    /// How many receive buffers should be posted.
    #[inline]
    pub fn wanted_buffers(&self, fill: Fill) -> usize {
        let is_stuck = self.credits.left() == 1 && self.control_due().is_some();
        let room = self.own_size().saturating_sub(BSDH_LEN);
        self.credits.wanted_buffers(fill, room, is_stuck)
    }

    /// A message without payload that should go before any data.
    #[inline]
    pub fn next_control(&self, posted: u16) -> Option<Message> {
        let message = self.control_due()?;
        if !self.credits.allows_control(posted) || self.is_over() {
            return None;
        }
        Some(message)
    }

    /// Whether Data with payload, or a SrcAvail, may go.
    #[inline]
    pub fn allows_data(&self) -> bool {
        self.credits.left() >= FOR_DATA
            && !self.source.is_open()
            && !self.has_closed
            && self.switch.allows_data()
    }

    /// Whether [`Message::DisConn`] may go.
    pub fn allows_close(&self) -> bool {
        self.credits.left() >= FOR_CONTROL && !self.source.is_open() && !self.has_closed
    }

    /// Whether a [`CREDIT_UPDATE`] should go, given that no other message can.
    #[inline]
    pub fn needs_update(&self, posted: u16) -> bool {
        let has_news = self.owes_frame || self.urgency == Urgency::Unannounced;
        // Like data, padding leaves the credits that other messages need.
        let pads = self.peer_size.needs_padding() && self.credits.left() >= FOR_DATA;
        let is_due = self.credits.update_is_due(posted)
            || (has_news && self.credits.allows_control(posted))
            || pads;
        is_due && !self.is_over()
    }

    /// Whether both ends have closed.
    #[inline]
    pub fn is_over(&self) -> bool {
        self.has_closed && self.peer_has_closed
    }

    /// Makes the frame for a message that may go, and takes it as sent.
    #[inline]
    pub fn send(&mut self, message: Message, payload: usize, posted: u16) -> Frame {
        let mut data = 0;
        match message {
            Message::Data { .. } if payload == 0 => {
                self.peer_size.empty_frame_sent();
            }
            Message::Data { .. } => data = payload,
            Message::AbortConn => {}
            Message::SrcAvail(src_avail) => self.source.open(src_avail, payload as u32),
            Message::RdmaRdCompl(_) | Message::SendSm => self.sink.sent(),
            Message::SrcAvailCancel => self.source.cancel_sent(),
            Message::ChRcvBuf(_) => self.peer_size.sent(),
            Message::ChRcvBufAck(_) => self.own_size.sent(),
            Message::Confirm(_) | Message::Ready | Message::Switch(_) | Message::Switched => {
                self.switch.sent(message);
            }
            Message::DisConn => {
                self.has_closed = true;
                self.closed_first = !self.peer_has_closed;
            }
        }
        let urgent_pending = self.urgency != Urgency::None;
        if urgent_pending {
            self.urgency = Urgency::Announced;
        }
        self.owes_frame = false;
        self.has_unacknowledged = false;
        let (mseq, mseq_ack) = self.credits.send(data, posted);
        Frame {
            message,
            payload,
            urgent_pending,
            bufs: posted,
            mseq,
            mseq_ack,
        }
    }
}
