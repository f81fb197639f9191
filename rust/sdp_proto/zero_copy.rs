// SPDX-License-Identifier: GPL-2.0

//! The two ends of an advert. There is at most one in each direction, and no data passes it.
//!
//! The sink ends it, by reporting all of it read or by asking for the rest as data. A cancel only
//! asks the sink to do so, since only the sink knows how much it has taken.

use super::frame::{Advert, Message};
use super::Fault;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Cancel {
    #[default]
    No,
    Due,
    Sent,
}

/// The end whose memory is read.
#[derive(Debug, Default)]
pub struct Source {
    left: u32,
    taken: u32,
    cancel: Cancel,
}

impl Source {
    /// Whether the peer may still read.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.left != 0
    }

    /// How much of the last advert the peer has taken, its payload included.
    pub fn taken(&self) -> u32 {
        self.taken
    }

    /// Asks the peer to end the advert.
    pub fn cancel(&mut self) {
        if self.is_open() && self.cancel == Cancel::No {
            self.cancel = Cancel::Due;
        }
    }

    pub(super) fn open(&mut self, advert: Advert, payload: u32) {
        *self = Self {
            left: advert.len.saturating_sub(payload),
            taken: payload,
            cancel: Cancel::No,
        };
    }

    #[inline]
    pub(super) fn due(&self) -> Option<Message> {
        (self.is_open() && self.cancel == Cancel::Due).then_some(Message::Cancel)
    }

    pub(super) fn cancel_sent(&mut self) {
        self.cancel = Cancel::Sent;
    }

    pub(super) fn was_read(&mut self, len: u32) -> Result<(), Fault> {
        let left = self.left.checked_sub(len).filter(|_| len != 0);
        self.left = left.ok_or(Fault::BadAdvert)?;
        self.taken = self.taken.saturating_add(len);
        Ok(())
    }

    pub(super) fn was_declined(&mut self) -> Result<(), Fault> {
        match core::mem::take(&mut self.left) {
            0 => Err(Fault::BadAdvert),
            _ => Ok(()),
        }
    }
}

/// The end that reads.
#[derive(Debug, Default)]
pub struct Sink {
    /// What has not been read. It stays until the peer has been told of the advert's end.
    rest: Option<Advert>,
    reading: u32,
    unreported: u32,
    declined: bool,
}

impl Sink {
    /// What could be read now.
    #[inline]
    pub fn offered(&self) -> Option<Advert> {
        self.rest
            .filter(|rest| rest.len != 0 && self.reading == 0 && !self.declined)
    }

    /// Takes up to `most` bytes of what is offered, to be read.
    pub fn begin_read(&mut self, most: u32) -> Option<Advert> {
        let rest = self.offered().filter(|_| most != 0)?;
        self.reading = rest.len.min(most);
        Some(Advert {
            len: self.reading,
            ..rest
        })
    }

    /// Notes that the read has succeeded.
    pub fn end_read(&mut self) {
        let len = core::mem::take(&mut self.reading);
        if let Some(rest) = &mut self.rest {
            rest.len = rest.len.saturating_sub(len);
            rest.address = rest.address.wrapping_add(len.into());
            self.unreported = self.unreported.saturating_add(len);
        }
    }

    /// Has the rest of an advert, if there is one, sent as data.
    pub fn decline(&mut self) {
        self.declined = self.rest.is_some();
    }

    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.rest.is_some()
    }

    pub(super) fn open(&mut self, advert: Advert, payload: u32) -> Result<(), Fault> {
        let len = advert.len.checked_sub(payload);
        let len = len.filter(|&len| len != 0 && payload != 0);
        self.rest = Some(Advert {
            len: len.ok_or(Fault::BadAdvert)?,
            key: advert.key,
            address: advert.address.wrapping_add(payload.into()),
        });
        Ok(())
    }

    #[inline]
    pub(super) fn due(&self) -> Option<Message> {
        match self.unreported {
            0 => (self.declined && self.reading == 0).then_some(Message::SendInstead),
            len => Some(Message::ReadDone(len)),
        }
    }

    /// Notes that what was due has been sent.
    pub(super) fn sent(&mut self) {
        let was_report = core::mem::take(&mut self.unreported) != 0;
        if !was_report || self.rest.is_some_and(|rest| rest.len == 0) {
            *self = Self::default();
        }
    }
}
