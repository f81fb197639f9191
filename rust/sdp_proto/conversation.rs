// SPDX-License-Identifier: GPL-2.0

//! One end of a connection: what it makes of each frame, and what it may send.
//!
//! It holds no data. `posted` is always the number of receive buffers that are posted just then.

use super::credits::{Credits, Fill, FOR_CONTROL, FOR_DATA};
use super::frame::{Frame, Message, HEADER_LEN};
use super::hello::Buffers;
use super::resize::{OwnSize, PeerSize};
use super::zero_copy::{Sink, Source};
use super::Fault;

const UPDATE: Message = Message::Data { urgent: false };

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Urgency {
    None,
    Unannounced,
    Announced,
}

/// The state of one end.
#[derive(Debug)]
pub struct Conversation {
    credits: Credits,
    own_size: OwnSize,
    peer_size: PeerSize,
    /// Our advert.
    pub source: Source,
    /// The peer's advert.
    pub sink: Sink,
    urgency: Urgency,
    owes_greeting: bool,
    has_closed: bool,
    peer_has_closed: bool,
    closed_first: bool,
}

impl Conversation {
    /// Starts one. An end that `greets` sends a frame as soon as it may, if only an empty one.
    pub fn new(own: Buffers, peer: Buffers, greets: bool) -> Self {
        Self {
            credits: Credits::new(own.count, peer.count),
            own_size: OwnSize::new(own.size),
            peer_size: PeerSize::new(peer.size),
            source: Source::default(),
            sink: Sink::default(),
            urgency: Urgency::None,
            owes_greeting: greets,
            has_closed: false,
            peer_has_closed: false,
            closed_first: false,
        }
    }

    /// How many frames the peer has room for.
    pub fn credits(&self) -> u32 {
        self.credits.left()
    }

    /// The size of the longest frame that the peer takes.
    #[inline]
    pub fn peer_size(&self) -> usize {
        self.peer_size.size as usize
    }

    /// The size that a receive buffer must have if it is posted now.
    #[inline]
    pub fn own_size(&self) -> usize {
        self.own_size.size as usize
    }

    /// Whether buffers of an earlier size may still be posted.
    #[inline]
    pub fn has_older_buffers(&self) -> bool {
        self.own_size.older != 0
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

    /// Whether we have sent our last data.
    #[inline]
    pub fn has_closed(&self) -> bool {
        self.has_closed
    }

    /// Whether the peer has.
    #[inline]
    pub fn peer_has_closed(&self) -> bool {
        self.peer_has_closed
    }

    /// Whether it is for us to disconnect, once both have closed.
    pub fn closed_first(&self) -> bool {
        self.closed_first
    }

    /// Has the peer asked for receive buffers of `size`, unless it has them or has been asked.
    #[inline]
    pub fn ask_for_size(&mut self, size: u32) {
        self.peer_size.ask_for(size);
    }

    /// Lets [`Conversation::ask_for_size`] ask again, if the peer has not grown at all.
    pub fn forget_refused_size(&mut self) {
        self.peer_size.forget_refusal();
    }

    /// Whether [`Conversation::shrink`] has anything to do.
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
        self.urgency = match waits {
            true => Urgency::Unannounced,
            false => Urgency::None,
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
        if frame.payload != 0 && self.peer_has_closed {
            return Err(Fault::DataAfterClose);
        }
        if self.sink.is_open() && (frame.payload != 0 || frame.message == Message::Close) {
            return Err(Fault::BadAdvert);
        }
        match frame.message {
            Message::Data { .. } | Message::Abort => {}
            Message::Advert(advert) => self.sink.open(advert, frame.payload as u32)?,
            Message::ReadDone(len) => self.source.was_read(len)?,
            Message::SendInstead => self.source.was_declined()?,
            // It may have crossed the advert's end.
            Message::Cancel => self.sink.decline(),
            Message::Resize(size) => {
                let present = self.own_size.size;
                self.own_size.asked(|| choose(size, present), posted)?;
            }
            Message::Resized(size) => self.peer_size.answered(size)?,
            Message::Close if self.peer_has_closed => return Err(Fault::BadMessage),
            Message::Close => self.peer_has_closed = true,
        }
        Ok(())
    }

    #[inline]
    fn control_due(&self) -> Option<Message> {
        (self.sink.due().or_else(|| self.source.due()))
            .or_else(|| self.own_size.due().or_else(|| self.peer_size.due()))
    }

    /// How many receive buffers should be posted.
    #[inline]
    pub fn wanted_buffers(&self, fill: Fill) -> usize {
        let is_stuck = self.credits.left() == 1 && self.control_due().is_some();
        let room = self.own_size().saturating_sub(HEADER_LEN);
        self.credits.wanted_buffers(fill, room, is_stuck)
    }

    /// A message without payload that should go before any data.
    #[inline]
    pub fn next_control(&self, posted: u16) -> Option<Message> {
        self.control_due()
            .filter(|_| self.credits.allows_control(posted) && !self.is_over())
    }

    /// Whether data or an advert may go.
    #[inline]
    pub fn allows_data(&self) -> bool {
        self.credits.left() >= FOR_DATA && !self.source.is_open() && !self.has_closed
    }

    /// Whether [`Message::Close`] may go.
    pub fn allows_close(&self) -> bool {
        self.credits.left() >= FOR_CONTROL && !self.source.is_open() && !self.has_closed
    }

    /// An empty message that should go, when nothing else can.
    #[inline]
    pub fn next_update(&self, posted: u16) -> Option<Message> {
        let has_news = self.owes_greeting || self.urgency == Urgency::Unannounced;
        // Like data, padding leaves the credits that other messages need.
        let pads = self.peer_size.padding != 0 && self.credits.left() >= FOR_DATA;
        let is_due = self.credits.update_is_due(posted)
            || (has_news && self.credits.allows_control(posted))
            || pads;
        (is_due && !self.is_over()).then_some(UPDATE)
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
                self.peer_size.padding = self.peer_size.padding.saturating_sub(1);
            }
            Message::Data { .. } => data = payload,
            Message::Abort => {}
            Message::Advert(advert) => self.source.open(advert, payload as u32),
            Message::ReadDone(_) | Message::SendInstead => self.sink.sent(),
            Message::Cancel => self.source.cancel_sent(),
            Message::Resize(_) => self.peer_size.sent(),
            Message::Resized(_) => self.own_size.sent(),
            Message::Close => (self.has_closed, self.closed_first) = (true, !self.peer_has_closed),
        }
        let urgent_pending = self.urgency != Urgency::None;
        if urgent_pending {
            self.urgency = Urgency::Announced;
        }
        self.owes_greeting = false;
        let (sequence, ack) = self.credits.send(data, posted);
        Frame {
            message,
            payload,
            urgent_pending,
            buffers: posted,
            sequence,
            ack,
        }
    }
}
