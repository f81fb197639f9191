// SPDX-License-Identifier: GPL-2.0

//! Who may send: the numbering of frames, and the receive buffers that each end has promised.
//!
//! An end whose reader has fallen behind keeps [`FOR_CONTROL`] buffers posted. That stops the
//! peer's data and nothing else. An update costs its sender a credit, which the peer may answer
//! with an update, so the rules for updates are made to leave no such exchange endless.

use super::frame::{Frame, Message};
use super::Fault;

/// The credits that a frame with payload needs.
pub const FOR_DATA: u32 = 3;
/// The credits that any other needs, unless it grants new ones.
pub const FOR_CONTROL: u32 = 2;
/// The most receive buffers that are kept posted.
pub const MOST_BUFFERS: usize = 16;
/// With one fewer, two idle ends would each restore the other's credit for data for ever.
pub const LEAST_OPEN: usize = FOR_DATA as usize + 1;
/// More of a peer's buffers than this are not used.
const MOST_CREDITS: u16 = 31;
/// The newest frame that is acknowledged, and each one since.
const REMEMBERED: usize = MOST_CREDITS as usize + 1;

/// How full a receiver is.
#[derive(Clone, Copy, Debug)]
pub struct Fill {
    /// The bytes that wait for the reader.
    pub unread: usize,
    /// How many should at most.
    pub limit: usize,
    /// How many posted buffers it has the memory for.
    pub affordable: usize,
}

impl Fill {
    /// How many buffers, each for `size` bytes, should be posted, unless the receiver is full.
    #[inline]
    pub fn open_buffers(self, size: usize) -> Option<usize> {
        let space = self
            .limit
            .checked_sub(self.unread)
            .filter(|&space| space != 0 && self.affordable >= LEAST_OPEN)?;
        let count = space.checked_div(size)?.clamp(LEAST_OPEN, MOST_BUFFERS);
        Some(count.min(self.affordable))
    }
}

/// One end's account.
#[derive(Debug)]
pub struct Credits {
    sent: u32,
    received: u32,
    peer_ack: u32,
    peer_buffers: u16,
    /// What the peer will have left once it has all that we have sent.
    promised: u16,
    /// The bytes of data that have been sent.
    data: u64,
    /// The low bits of `data` after each recent frame, by its number.
    data_after: [u32; REMEMBERED],
}

impl Credits {
    /// Starts from the buffers that each end named in the handshake.
    pub fn new(own_buffers: u16, peer_buffers: u16) -> Self {
        Self {
            sent: 0,
            received: 0,
            peer_ack: 0,
            peer_buffers: peer_buffers.min(MOST_CREDITS),
            promised: own_buffers,
            data: 0,
            data_after: [0; REMEMBERED],
        }
    }

    /// How many frames the peer has room for.
    #[inline]
    pub fn left(&self) -> u32 {
        u32::from(self.peer_buffers).saturating_sub(self.sent.wrapping_sub(self.peer_ack))
    }

    /// Checks and counts a frame from the peer.
    #[inline]
    pub fn receive(&mut self, frame: &Frame) -> Result<(), Fault> {
        if frame.sequence != self.received.wrapping_add(1) {
            return Err(Fault::BadSequence);
        }
        if frame.ack.wrapping_sub(self.peer_ack) > self.sent.wrapping_sub(self.peer_ack) {
            return Err(Fault::BadAck);
        }
        if u32::from(self.promised) < if frame.payload == 0 { 1 } else { FOR_DATA } {
            return Err(Fault::CreditOverrun);
        }
        self.promised = self.promised.saturating_sub(1);
        self.received = frame.sequence;
        // An abort also acknowledges the data that it has thrown away.
        if !matches!(frame.message, Message::Abort) {
            self.peer_ack = frame.ack;
            self.peer_buffers = frame.buffers.min(MOST_CREDITS);
        }
        Ok(())
    }

    /// The bytes of data that have been sent.
    #[inline]
    pub fn data_sent(&self) -> u64 {
        self.data
    }

    /// How many of those the peer has not acknowledged.
    pub fn data_unacknowledged(&self) -> u32 {
        let acknowledged = self.data_after.get(self.peer_ack as usize % REMEMBERED);
        (self.data as u32).wrapping_sub(acknowledged.copied().unwrap_or(0))
    }

    /// Counts a frame with `data` bytes that is sent while `posted` buffers are. Returns its number
    /// and its ack.
    #[inline]
    pub fn send(&mut self, data: usize, posted: u16) -> (u32, u32) {
        self.sent = self.sent.wrapping_add(1);
        self.data = self.data.wrapping_add(data as u64);
        if let Some(place) = self.data_after.get_mut(self.sent as usize % REMEMBERED) {
            *place = self.data as u32;
        }
        self.promised = posted;
        (self.sent, self.received)
    }

    /// Whether a frame without payload may go. The last credit must leave the peer able to answer.
    #[inline]
    pub fn allows_control(&self, posted: u16) -> bool {
        self.left() >= FOR_CONTROL || (self.left() != 0 && posted > self.promised)
    }

    /// Whether the peer should be told of new buffers now, though there is nothing else to say.
    #[inline]
    pub fn update_is_due(&self, posted: u16) -> bool {
        let is_needed = match u32::from(posted) {
            FOR_DATA.. => u32::from(self.promised) <= FOR_CONTROL.max(u32::from(posted) / 2),
            // With both readers behind, one end is left with a single credit.
            _ => self.promised == 0 || self.left() > FOR_CONTROL,
        };
        is_needed && posted > self.promised && self.left() != 0
    }

    /// How many buffers, each of `size` bytes, should be posted.
    #[inline]
    pub fn wanted_buffers(&self, fill: Fill, size: usize, has_control: bool) -> usize {
        if let Some(count) = fill.open_buffers(size) {
            return count;
        }
        // One more buffer lets the last credit be used, and lets in one more frame of data. A peer
        // that provokes this again and again must run into a limit.
        let overdraft = fill.unread.saturating_sub(fill.limit);
        let may_overdraw = overdraft < size.saturating_mul(2 * MOST_BUFFERS);
        match has_control && self.left() == 1 && may_overdraw {
            true => usize::from(self.promised)
                .saturating_add(1)
                .clamp(FOR_CONTROL as usize, MOST_BUFFERS),
            false => FOR_CONTROL as usize,
        }
    }
}
