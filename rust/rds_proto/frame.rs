// SPDX-License-Identifier: GPL-2.0

//! Sorts received frames into kinds, and follows the fragments of a message.

use crate::handshake::Negotiated;
use crate::header::{flags, Header};
use crate::private_data::Features;
use crate::{Fault, CONGESTION_MAP_LEN, MAX_MESSAGE};

/// A frame for the transport itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Control {
    /// The first frame of a connection. The number changes when the sender restarts.
    Hello {
        /// The sender's incarnation.
        incarnation: u64,
    },
    /// Asks for empty frames, to use up receive buffers that are no longer wanted.
    Fill {
        /// How many.
        frames: u16,
    },
}

impl Control {
    const HELLO: u8 = 1;
    const FILL: u8 = 2;

    /// The frame, before its ack, credit and checksum.
    pub fn header(self) -> Header {
        let (kind, value) = match self {
            Self::Hello { incarnation } => (Self::HELLO, incarnation),
            Self::Fill { frames } => (Self::FILL, frames.into()),
        };
        let [a, b, c, d, e, f, g, h] = value.to_be_bytes();
        let mut header = Header::default();
        header.flags = flags::CONTROL;
        header.set_extensions([kind, a, b, c, d, e, f, g, h]);
        header
    }

    fn parse(header: &Header) -> Result<Self, Fault> {
        let [kind, a, b, c, d, e, f, g, h, ..] = header.extensions;
        let value = u64::from_be_bytes([a, b, c, d, e, f, g, h]);
        match (kind, u16::try_from(value)) {
            (Self::HELLO, _) => Ok(Self::Hello { incarnation: value }),
            (Self::FILL, Ok(frames)) => Ok(Self::Fill { frames }),
            _ => Err(Fault::BadControl),
        }
    }
}

/// What a received frame is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame {
    /// Nothing but an ack and credits.
    Bare,
    /// See [`Control`].
    Control(Control),
    /// Several whole messages; see [`pack`](crate::pack).
    Pack,
    /// A piece of a message or of a congestion map.
    Fragment {
        /// It starts its message.
        first: bool,
        /// It ends its message.
        last: bool,
    },
}

/// The receiving side's view of the stream of frames on one connection.
#[derive(Debug)]
pub struct Reassembly {
    fragment: usize,
    features: Features,
    awaits_hello: bool,
    message: Header,
    missing: usize,
}

impl Reassembly {
    /// The state before the first frame.
    pub fn new(terms: &Negotiated) -> Self {
        Self {
            fragment: terms.fragment,
            features: terms.features,
            awaits_hello: terms.features.has(Features::INCARNATION),
            message: Header::default(),
            missing: 0,
        }
    }

    /// The header that began the latest message.
    #[inline]
    pub fn message(&self) -> &Header {
        &self.message
    }

    /// Judges the next frame. `data_len` is what the device received after the header.
    #[inline(always)]
    pub fn accept(&mut self, header: &Header, data_len: usize) -> Result<Frame, Fault> {
        let has_controls = self
            .features
            .has(Features::INCARNATION.with(Features::WINDOW));
        if has_controls && header.has(flags::CONTROL) {
            return self.accept_control(header, data_len).map(Frame::Control);
        }
        if self.awaits_hello {
            return Err(Fault::BadControl);
        }
        if self.features.has(Features::PACK) && header.has(flags::PACK) {
            if self.missing != 0 {
                return Err(Fault::BadContinuation);
            }
            if data_len == 0 || data_len > self.fragment {
                return Err(Fault::BadPack);
            }
            return check_len(data_len, header.message_len()).map(|()| Frame::Pack);
        }
        let portless = header.source_port == 0 && header.destination_port == 0;
        if portless && data_len == 0 && header.message_len() == 0 && !header.is_congestion_map() {
            return Ok(Frame::Bare);
        }
        self.accept_fragment(header, data_len)
    }

    #[cold]
    fn accept_control(&mut self, header: &Header, data_len: usize) -> Result<Control, Fault> {
        let control = Control::parse(header)?;
        let in_place = match control {
            Control::Hello { .. } => core::mem::take(&mut self.awaits_hello),
            Control::Fill { .. } => !self.awaits_hello && self.features.has(Features::WINDOW),
        };
        if !in_place || data_len != 0 {
            return Err(Fault::BadControl);
        }
        Ok(control)
    }

    #[inline(always)]
    fn accept_fragment(&mut self, header: &Header, data_len: usize) -> Result<Frame, Fault> {
        let first = self.missing == 0;
        let identity = |h: &Header| (h.sequence, h.len, h.source_port, h.destination_port);
        let missing = if first {
            if header.message_len() > MAX_MESSAGE {
                return Err(Fault::OversizedMessage);
            }
            if header.is_congestion_map() && header.message_len() != CONGESTION_MAP_LEN {
                return Err(Fault::BadCongestionMap);
            }
            self.message = *header;
            header.message_len()
        } else if identity(header) == identity(&self.message) {
            self.missing
        } else {
            return Err(Fault::BadContinuation);
        };
        check_len(data_len, missing.min(self.fragment))?;
        self.missing = missing.saturating_sub(data_len);
        Ok(Frame::Fragment {
            first,
            last: self.missing == 0,
        })
    }
}

#[inline]
fn check_len(received: usize, promised: usize) -> Result<(), Fault> {
    match received.cmp(&promised) {
        core::cmp::Ordering::Less => Err(Fault::ShortFrame),
        core::cmp::Ordering::Equal => Ok(()),
        core::cmp::Ordering::Greater => Err(Fault::LongFrame),
    }
}

#[cfg(test)]
mod tests;
