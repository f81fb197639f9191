// SPDX-License-Identifier: GPL-2.0

//! Growing and shrinking the receive buffers. Every size includes the BSDH.
//!
//! The sender of data asks for either with ChRcvBuf. It may use a larger size only after the
//! ChRcvBufAck, and must use a smaller one at once. A posted buffer cannot be taken back, so after
//! shrinking the sender uses up the large ones with empty Data messages.

use crate::credits::MAX_BUFS;
use crate::frame::Message;
use crate::reason::Fault;

/// The peer's buffers.
#[derive(Debug)]
pub(crate) struct PeerSize {
    size: u32,
    /// What the peer began with, and is asked to go back to.
    first: u32,
    request: Request,
    /// While the request is for a smaller size, the size before it.
    shrinks_from: Option<u32>,
    /// The peer has declined to shrink, as release 0.1.0 always does.
    stays_large: bool,
    /// Empty frames that are still to be sent.
    padding: usize,
}

/// Our ChRcvBuf.
#[derive(Debug, PartialEq, Eq)]
enum Request {
    Unmade,
    Due(u32),
    Sent,
    Answered,
}

impl PeerSize {
    pub(crate) fn new(size: u32) -> Self {
        Self {
            size,
            first: size,
            request: Request::Unmade,
            shrinks_from: None,
            stays_large: false,
            padding: 0,
        }
    }

    #[inline]
    pub(crate) fn size(&self) -> u32 {
        self.size
    }

    #[inline]
    pub(crate) fn needs_padding(&self) -> bool {
        self.padding != 0
    }

    #[inline]
    pub(crate) fn empty_frame_sent(&mut self) {
        self.padding = self.padding.saturating_sub(1);
    }

    #[inline]
    pub(crate) fn ask_for(&mut self, size: u32) {
        if self.request == Request::Unmade && size > self.size {
            self.request = Request::Due(size);
            self.padding = 0;
        }
    }

    /// Lets a request that brought nothing be made again.
    pub(crate) fn forget_refusal(&mut self) {
        if self.request == Request::Answered && self.size == self.first {
            self.request = Request::Unmade;
        }
    }

    pub(crate) fn may_shrink(&self) -> bool {
        match self.request {
            Request::Due(_) | Request::Sent => self.shrinks_from.is_none(),
            Request::Unmade | Request::Answered => self.size > self.first && !self.stays_large,
        }
    }

    pub(crate) fn shrink(&mut self) {
        if !self.may_shrink() {
            return;
        }
        match self.request {
            Request::Due(_) => self.request = Request::Unmade,
            // The answer comes only when the smaller buffers are used up.
            Request::Sent => self.padding = MAX_BUFS,
            Request::Unmade | Request::Answered => {
                self.shrinks_from = Some(core::mem::replace(&mut self.size, self.first));
                self.request = Request::Due(self.first);
            }
        }
    }

    #[inline]
    pub(crate) fn due(&self) -> Option<Message> {
        match self.request {
            Request::Due(size) => Some(Message::ChRcvBuf(size)),
            _ => None,
        }
    }

    pub(crate) fn sent(&mut self) {
        self.request = Request::Sent;
    }

    pub(crate) fn answered(&mut self, size: u32) -> Result<(), Fault> {
        if self.request != Request::Sent || size < self.size {
            return Err(Fault::BadResize);
        }
        self.size = size;
        self.request = Request::Answered;
        self.padding = 0;
        if let Some(before) = self.shrinks_from.take() {
            self.stays_large = size != self.first;
            if size < before {
                self.request = Request::Unmade;
                self.padding = MAX_BUFS;
            }
        }
        Ok(())
    }
}

/// Our own buffers.
#[derive(Debug)]
pub(crate) struct OwnSize {
    /// The size of the buffers that are posted from now on.
    size: u32,
    /// How many of an earlier size may still be posted.
    older: u16,
    answer: Answer,
}

/// Our ChRcvBufAck.
#[derive(Debug, PartialEq, Eq)]
enum Answer {
    Unneeded,
    Due,
    /// Due once the smaller buffers are used up.
    AfterOlder,
}

impl OwnSize {
    pub(crate) fn new(size: u32) -> Self {
        Self {
            size,
            older: 0,
            answer: Answer::Unneeded,
        }
    }

    #[inline]
    pub(crate) fn size(&self) -> u32 {
        self.size
    }

    #[inline]
    pub(crate) fn has_older_buffers(&self) -> bool {
        self.older != 0
    }

    /// Takes a ChRcvBuf. `choose` picks the new size.
    pub(crate) fn asked(&mut self, choose: impl FnOnce() -> u32, posted: u16) -> Result<(), Fault> {
        if self.answer != Answer::Unneeded {
            return Err(Fault::BadResize);
        }
        let size = choose();
        self.answer = if size > self.size && posted != 0 {
            Answer::AfterOlder
        } else {
            Answer::Due
        };
        if size != self.size {
            self.size = size;
            self.older = posted;
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn buffer_used(&mut self) {
        if let Some(older) = self.older.checked_sub(1) {
            self.older = older;
            if older == 0 && self.answer == Answer::AfterOlder {
                self.answer = Answer::Due;
            }
        }
    }

    #[inline]
    pub(crate) fn due(&self) -> Option<Message> {
        (self.answer == Answer::Due).then_some(Message::ChRcvBufAck(self.size))
    }

    pub(crate) fn sent(&mut self) {
        self.answer = Answer::Unneeded;
    }
}
