// SPDX-License-Identifier: GPL-2.0

//! The sending side's policy: acknowledgements, frames without data, and when to pack.

use crate::atomic::Word;
use crate::credits::{Credits, Purpose};
use crate::frame::Control;
use crate::handshake::Negotiated;
use crate::header::{flags, Header};
use crate::private_data::Features;

/// The most small messages in a row that skip the completion which would start a pack.
const MAX_BACKOFF: u8 = 15;

/// What the receiving side learnt from a batch of frames that the sending side must act on.
#[derive(Clone, Copy, Debug, Default)]
pub struct AckState {
    /// A frame has arrived.
    pub heard: bool,
    /// The number of the last whole message.
    pub received: Option<u64>,
    /// The peer wants an acknowledgement.
    pub ack_required: bool,
    /// The highest of the peer's acknowledgements.
    pub peer_ack: u64,
    /// The peer wants this many empty frames.
    pub fillers: u16,
}

impl AckState {
    /// Notes a valid frame.
    #[inline]
    pub fn frame(&mut self, header: &Header) {
        self.heard = true;
        self.peer_ack = self.peer_ack.max(header.ack.get());
    }

    /// Notes a whole message.
    #[inline]
    pub fn message(&mut self, header: &Header) {
        self.received = Some(header.sequence.get());
        self.ack_required |= header.has(flags::ACK_REQUIRED);
    }
}

/// A frame without data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bare {
    /// The one ack in flight. It is signaled, and [`Outbound::ack_completed`] follows.
    Ack,
    /// A [`Control`] frame or a filler.
    Other,
}

/// What to do with a message that is small enough to pack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    /// Nothing is in flight, or nothing is likely to follow soon: send it unsignaled.
    Send,
    /// Send it and ask for a completion, which later messages can wait for.
    SendSignaled,
    /// Pack it until the next completion.
    Hold,
}

/// The sending side of one connection.
#[derive(Debug, Default)]
pub struct Outbound {
    received: u64,
    acknowledged: u64,
    ack_wanted: bool,
    ack_in_flight: bool,
    completion_wanted: bool,
    control: Option<Control>,
    fillers: u16,
    last_sent: u64,
    /// The last message known to have arrived, from a completion or an ack.
    last_arrived: u64,
    peer_ack: u64,
    /// Small messages still to be sent unsignaled, because recent completions found no pack.
    skips_left: u8,
    /// What `skips_left` becomes after the next signaled message. It doubles each time.
    backoff: u8,
    /// A message has been held for a pack since the last one was sent.
    is_holding: bool,
}

impl Outbound {
    /// The state before the first frame.
    ///
    /// It acknowledges nothing from an earlier connection, whose peer may since have restarted.
    pub fn new(terms: &Negotiated, incarnation: u64) -> Self {
        let sends_hello = terms.features.has(Features::INCARNATION);
        Self {
            control: sends_hello.then_some(Control::Hello { incarnation }),
            ..Self::default()
        }
    }

    /// Takes in what a batch of received frames said.
    #[inline]
    pub fn apply(&mut self, acks: &AckState) {
        self.received = acks.received.unwrap_or(self.received);
        self.ack_wanted |= acks.ack_required;
        self.peer_ack = self.peer_ack.max(acks.peer_ack);
        self.last_arrived = self.last_arrived.max(acks.peer_ack);
        self.fillers = self.fillers.max(acks.fillers);
    }

    /// The highest of the peer's acknowledgements.
    #[inline]
    pub fn peer_ack(&self) -> u64 {
        self.peer_ack
    }

    /// Whether an ack is wanted and has not gone.
    #[inline]
    pub fn ack_is_wanted(&self) -> bool {
        self.ack_wanted
    }

    /// Whether something received has not been acknowledged.
    pub fn owes_ack(&self) -> bool {
        self.received != self.acknowledged
    }

    /// Has the next frame sent soon, bare if need be.
    pub fn want_ack(&mut self) {
        self.ack_wanted = true;
    }

    /// Has a [`Bare::Ack`] sent for the sake of its completion, so no other frame will do instead.
    pub fn want_completion(&mut self) {
        self.completion_wanted = true;
    }

    /// Whether that ack has yet to go.
    #[inline]
    pub fn completion_is_wanted(&self) -> bool {
        self.completion_wanted
    }

    /// Notes that another signaled work request has gone in place of that ack.
    pub fn completion_requested(&mut self) {
        self.completion_wanted = false;
    }

    /// Notes the completion of a [`Bare::Ack`].
    #[inline]
    pub fn ack_completed(&mut self) {
        self.ack_in_flight = false;
    }

    /// Asks the peer to use up `frames` of our buffers.
    pub fn request_fillers(&mut self, frames: u16) {
        self.control.get_or_insert(Control::Fill { frames });
    }

    /// Whether the Hello frame, which must precede all data, has yet to go.
    #[inline]
    pub fn hello_is_pending(&self) -> bool {
        matches!(self.control, Some(Control::Hello { .. }))
    }

    /// Finishes the header of any frame.
    #[inline]
    pub fn stamp(&mut self, header: &mut Header, grant: u8) {
        header.ack = self.received.into();
        header.credit = grant;
        header.seal();
        self.acknowledged = self.received;
        self.ack_wanted = false;
    }

    /// Whether a frame without data is waiting to go.
    #[inline]
    pub fn has_bare(&self, credits: &Credits<impl Word>) -> bool {
        self.ack_is_due(credits) || self.control.is_some() || self.fillers != 0
    }

    #[inline]
    fn ack_is_due(&self, credits: &Credits<impl Word>) -> bool {
        self.ack_wanted || self.completion_wanted || credits.balance().grant_is_due()
    }

    /// The frame without data that should go now, if any. The caller has room to post it.
    #[inline]
    pub fn next_bare(&mut self, credits: &Credits<impl Word>) -> Option<(Header, Bare)> {
        let (mut header, kind, grant) = if let Some(control) = self.control {
            let grant = credits.spend(Purpose::Bare)?;
            self.control = None;
            (control.header(), Bare::Other, grant)
        } else if let Some(grant) = self.next_filler(credits) {
            (Header::default(), Bare::Other, grant)
        } else if !self.ack_in_flight && self.ack_is_due(credits) {
            let grant = credits.spend(Purpose::Bare)?;
            self.ack_in_flight = true;
            self.completion_wanted = false;
            (Header::default(), Bare::Ack, grant)
        } else {
            return None;
        };
        self.stamp(&mut header, grant);
        Some((header, kind))
    }

    #[inline]
    fn next_filler(&mut self, credits: &Credits<impl Word>) -> Option<u8> {
        let left = core::mem::take(&mut self.fillers).checked_sub(1)?;
        let grant = credits.spend(Purpose::Data)?;
        self.fillers = left;
        Some(grant)
    }

    /// Notes that the whole of a message has been handed to the device.
    #[inline]
    pub fn sent(&mut self, sequence: u64) {
        self.last_sent = self.last_sent.max(sequence);
        self.is_holding = false;
    }

    /// Notes that the device has finished with a message.
    #[inline]
    pub fn completed(&mut self, sequence: u64) {
        self.last_arrived = self.last_arrived.max(sequence);
    }

    /// Whether every message sent has been acknowledged, so that asking for an ack gains nothing.
    #[inline]
    pub fn is_all_acknowledged(&self) -> bool {
        self.last_sent != 0 && self.peer_ack >= self.last_sent
    }

    /// Whether no message is on its way.
    #[inline]
    pub fn has_all_arrived(&self) -> bool {
        self.last_sent <= self.last_arrived
    }

    /// Decides for a small message, given whether a completion is on its way.
    #[inline]
    pub fn pace(&mut self, completion_awaited: bool) -> Pace {
        if self.has_all_arrived() {
            Pace::Send
        } else if completion_awaited {
            // Packing has paid off only once a second message is held.
            if core::mem::replace(&mut self.is_holding, true) {
                self.skips_left = 0;
                self.backoff = 0;
            }
            Pace::Hold
        } else if let Some(skips_left) = self.skips_left.checked_sub(1) {
            self.skips_left = skips_left;
            Pace::Send
        } else {
            self.skips_left = self.backoff;
            self.backoff = ((self.backoff << 1) | 1).min(MAX_BACKOFF);
            Pace::SendSignaled
        }
    }
}

#[cfg(test)]
mod tests;
