// SPDX-License-Identifier: GPL-2.0

//! The messages that follow a SrcAvail, at its source and at its sink.
//!
//! At most one SrcAvail is outstanding in each direction, and no data overtakes it. Only the sink
//! knows how much it has read, so only the sink ends it: by RdmaRdCompl for the last byte, or by
//! SendSm. SrcAvailCancel merely asks the sink to do that.

use crate::frame::{Message, SrcAvail};
use crate::reason::Fault;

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

    /// How much of the last SrcAvail the peer has taken, its payload included.
    pub fn taken(&self) -> u32 {
        self.taken
    }

    /// Asks the peer to end the SrcAvail.
    pub fn cancel(&mut self) {
        if self.is_open() && self.cancel == Cancel::No {
            self.cancel = Cancel::Due;
        }
    }

    pub(crate) fn open(&mut self, src_avail: SrcAvail, payload: u32) {
        *self = Self {
            left: src_avail.len.saturating_sub(payload),
            taken: payload,
            cancel: Cancel::No,
        };
    }

    #[inline]
    pub(crate) fn due(&self) -> Option<Message> {
        (self.is_open() && self.cancel == Cancel::Due).then_some(Message::SrcAvailCancel)
    }

    pub(crate) fn cancel_sent(&mut self) {
        self.cancel = Cancel::Sent;
    }

    pub(crate) fn was_read(&mut self, len: u32) -> Result<(), Fault> {
        if len == 0 {
            return Err(Fault::BadSrcAvail);
        }
        self.left = self.left.checked_sub(len).ok_or(Fault::BadSrcAvail)?;
        self.taken = self.taken.saturating_add(len);
        Ok(())
    }

    pub(crate) fn was_declined(&mut self) -> Result<(), Fault> {
        match core::mem::take(&mut self.left) {
            0 => Err(Fault::BadSrcAvail),
            _ => Ok(()),
        }
    }
}

/// The end that reads.
#[derive(Debug, Default)]
pub struct Sink {
    /// What has not been read. It stays until the peer has been told of the SrcAvail's end.
    rest: Option<SrcAvail>,
    /// The length of the RDMA read in progress.
    reading: u32,
    /// Bytes that have been read, and that no RdmaRdCompl has reported yet.
    unreported: u32,
    declined: bool,
}

impl Sink {
    /// What could be read now.
    #[inline]
    pub fn offered(&self) -> Option<SrcAvail> {
        let rest = self.rest?;
        if rest.len == 0 || self.reading != 0 || self.declined {
            return None;
        }
        Some(rest)
    }

    /// Takes up to `most` bytes of what is offered, to be read.
    pub fn begin_read(&mut self, most: u32) -> Option<SrcAvail> {
        if most == 0 {
            return None;
        }
        let rest = self.offered()?;
        self.reading = rest.len.min(most);
        Some(SrcAvail {
            len: self.reading,
            ..rest
        })
    }

    /// Notes that the read has succeeded.
    pub fn end_read(&mut self) {
        let len = core::mem::take(&mut self.reading);
        if let Some(rest) = &mut self.rest {
            rest.len = rest.len.saturating_sub(len);
            rest.va = rest.va.wrapping_add(len.into());
            self.unreported = self.unreported.saturating_add(len);
        }
    }

    /// Has the rest of a SrcAvail, if there is one, sent as data.
    pub fn decline(&mut self) {
        self.declined = self.rest.is_some();
    }

    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        self.rest.is_some()
    }

    pub(crate) fn open(&mut self, src_avail: SrcAvail, payload: u32) -> Result<(), Fault> {
        let len = src_avail.len.saturating_sub(payload);
        if len == 0 || payload == 0 {
            return Err(Fault::BadSrcAvail);
        }
        self.rest = Some(SrcAvail {
            len,
            rkey: src_avail.rkey,
            va: src_avail.va.wrapping_add(payload.into()),
        });
        Ok(())
    }

    #[inline]
    pub(crate) fn due(&self) -> Option<Message> {
        match self.unreported {
            0 => (self.declined && self.reading == 0).then_some(Message::SendSm),
            len => Some(Message::RdmaRdCompl(len)),
        }
    }

    /// Notes that what was due has been sent.
    pub(crate) fn sent(&mut self) {
        let was_report = core::mem::take(&mut self.unreported) != 0;
        if !was_report || self.rest.is_some_and(|rest| rest.len == 0) {
            *self = Self::default();
        }
    }
}
