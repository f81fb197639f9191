// SPDX-License-Identifier: GPL-2.0

//! Growing and shrinking the receive buffers. Every size includes the base header.
//!
//! A sender asks for both. It may use a larger size only once that is answered, and must use a
//! smaller one at once. A posted buffer cannot be taken back, so the sender then uses up the large
//! ones with empty frames.

use super::credits::MOST_BUFFERS;
use super::frame::Message;
use super::Fault;

/// The peer's buffers.
#[derive(Debug)]
pub(super) struct PeerSize {
    pub(super) size: u32,
    /// What the peer began with, and is asked to go back to.
    first: u32,
    request: Request,
    /// While the request is for a smaller size, the size before it.
    shrinks_from: Option<u32>,
    /// The peer has declined to shrink, as the first release always does.
    stays_large: bool,
    /// Empty frames that are still to be sent.
    pub(super) padding: usize,
}

#[derive(Debug, PartialEq, Eq)]
enum Request {
    Unmade,
    Due(u32),
    Sent,
    Answered,
}

impl PeerSize {
    pub(super) fn new(size: u32) -> Self {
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
    pub(super) fn ask_for(&mut self, size: u32) {
        if self.request == Request::Unmade && size > self.size {
            (self.request, self.padding) = (Request::Due(size), 0);
        }
    }

    /// Lets a request that brought nothing be made again.
    pub(super) fn forget_refusal(&mut self) {
        if self.request == Request::Answered && self.size == self.first {
            self.request = Request::Unmade;
        }
    }

    pub(super) fn may_shrink(&self) -> bool {
        match self.request {
            Request::Due(_) | Request::Sent => self.shrinks_from.is_none(),
            Request::Unmade | Request::Answered => self.size > self.first && !self.stays_large,
        }
    }

    pub(super) fn shrink(&mut self) {
        if !self.may_shrink() {
            return;
        }
        match self.request {
            Request::Due(_) => self.request = Request::Unmade,
            // The answer comes only when the smaller buffers are used up.
            Request::Sent => self.padding = MOST_BUFFERS,
            Request::Unmade | Request::Answered => {
                self.shrinks_from = Some(core::mem::replace(&mut self.size, self.first));
                self.request = Request::Due(self.first);
            }
        }
    }

    #[inline]
    pub(super) fn due(&self) -> Option<Message> {
        match self.request {
            Request::Due(size) => Some(Message::Resize(size)),
            _ => None,
        }
    }

    pub(super) fn sent(&mut self) {
        self.request = Request::Sent;
    }

    pub(super) fn answered(&mut self, size: u32) -> Result<(), Fault> {
        if self.request != Request::Sent || size < self.size {
            return Err(Fault::BadResize);
        }
        (self.size, self.request, self.padding) = (size, Request::Answered, 0);
        if let Some(before) = self.shrinks_from.take() {
            self.stays_large = size != self.first;
            if size < before {
                (self.request, self.padding) = (Request::Unmade, MOST_BUFFERS);
            }
        }
        Ok(())
    }
}

/// Our own buffers.
#[derive(Debug)]
pub(super) struct OwnSize {
    /// Of those that are posted from now on.
    pub(super) size: u32,
    /// How many of an earlier size may still be posted.
    pub(super) older: u16,
    answer: Answer,
}

#[derive(Debug, PartialEq, Eq)]
enum Answer {
    Unneeded,
    Due,
    AfterOlder,
}

impl OwnSize {
    pub(super) fn new(size: u32) -> Self {
        Self {
            size,
            older: 0,
            answer: Answer::Unneeded,
        }
    }

    pub(super) fn asked(&mut self, choose: impl FnOnce() -> u32, posted: u16) -> Result<(), Fault> {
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
            (self.size, self.older) = (size, posted);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn buffer_used(&mut self) {
        if let Some(older) = self.older.checked_sub(1) {
            self.older = older;
            if older == 0 && self.answer == Answer::AfterOlder {
                self.answer = Answer::Due;
            }
        }
    }

    #[inline]
    pub(super) fn due(&self) -> Option<Message> {
        (self.answer == Answer::Due).then_some(Message::Resized(self.size))
    }

    pub(super) fn sent(&mut self) {
        self.answer = Answer::Unneeded;
    }
}
