// SPDX-License-Identifier: GPL-2.0

//! Flow control. A credit is a receive buffer that the peer has posted and we have not yet used.
//!
//! An end whose reader has fallen behind keeps only [`FOR_CONTROL`] buffers posted. That stops the
//! peer's data and lets its other messages through.
//!
//! A credit update itself uses a credit, so the peer may need to answer it with another. The rules
//! in [`Credits::update_is_due`] make sure that such an exchange ends.

use crate::frame::{Frame, Message};
use crate::reason::Fault;

/// The credits that a frame with payload needs.
pub const FOR_DATA: u32 = 3;
/// The credits that a frame without payload needs. One is enough if it grants new credits.
pub const FOR_CONTROL: u32 = 2;
/// The most receive buffers that are kept posted.
pub const MAX_BUFS: usize = 16;
/// The fewest buffers posted by an end that takes data. With one fewer, each credit update would
/// leave its sender short of [`FOR_DATA`], and two idle ends would exchange updates for ever.
pub const MIN_OPEN_BUFS: usize = FOR_DATA as usize + 1;
/// More of a peer's buffers than this are not used.
const MAX_CREDITS: u16 = 31;
/// How many frames `data_after` covers: the last acknowledged one, and all that can follow it.
const REMEMBERED: usize = MAX_CREDITS as usize + 1;

/// How full a receiver is.
#[derive(Clone, Copy, Debug)]
pub struct Fill {
    /// The bytes that wait for the reader.
    pub unread: usize,
    /// `SO_RCVBUF`.
    pub limit: usize,
    /// How many posted buffers it has the memory for.
    pub affordable: usize,
}

impl Fill {
    /// How many buffers, each for `size` bytes, should be posted, unless the receiver is full.
    #[inline]
    pub fn open_buffers(self, size: usize) -> Option<usize> {
        let space = self.limit.saturating_sub(self.unread);
        if space == 0 || self.affordable < MIN_OPEN_BUFS {
            return None;
        }
        let count = space.checked_div(size)?.clamp(MIN_OPEN_BUFS, MAX_BUFS);
        Some(count.min(self.affordable))
    }
}

/// The sequence numbers and credits of one end.
#[derive(Debug)]
pub struct Credits {
    sent: u32,
    received: u32,
    peer_ack: u32,
    peer_buffers: u16,
    /// The peer's credits, as they will be once it has received all our frames.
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
            peer_buffers: peer_buffers.min(MAX_CREDITS),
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
        if frame.mseq != self.received.wrapping_add(1) {
            return Err(Fault::BadSequence);
        }
        if frame.mseq_ack.wrapping_sub(self.peer_ack) > self.sent.wrapping_sub(self.peer_ack) {
            return Err(Fault::BadAck);
        }
        let needed = if frame.payload == 0 { 1 } else { FOR_DATA };
        if u32::from(self.promised) < needed {
            return Err(Fault::CreditOverrun);
        }
        self.promised = self.promised.saturating_sub(1);
        self.received = frame.mseq;
        // AbortConn's `mseq_ack` also covers data that the peer has thrown away, so ignore it.
        if !matches!(frame.message, Message::AbortConn) {
            self.peer_ack = frame.mseq_ack;
            self.peer_buffers = frame.bufs.min(MAX_CREDITS);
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

    /// Counts a frame with `data` bytes that is sent while `posted` buffers are. Returns its `mseq`
    /// and its `mseq_ack`.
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
            // Our reader is behind. If the peer's is too, both cannot have two credits at once,
            // so answer only a peer that has none, or when we can spare one.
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
        // A control message may use our last credit only if it grants a new one, so post one more
        // buffer. That also lets in one more frame of data, so limit how often a peer gains by it.
        let overdraft = fill.unread.saturating_sub(fill.limit);
        let may_overdraw = overdraft < size.saturating_mul(2 * MAX_BUFS);
        if has_control && self.left() == 1 && may_overdraw {
            let one_more = usize::from(self.promised).saturating_add(1);
            return one_more.clamp(FOR_CONTROL as usize, MAX_BUFS);
        }
        FOR_CONTROL as usize
    }
}
