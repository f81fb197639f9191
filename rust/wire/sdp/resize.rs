// SPDX-License-Identifier: GPL-2.0

//! Growing the receive buffers. Every size includes the base header.

use super::frame::Message;
use super::Fault;

/// The peer's buffers. We ask for larger ones at most once.
#[derive(Debug)]
pub(super) struct PeerSize {
    pub(super) size: u32,
    request: Request,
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
            request: Request::Unmade,
        }
    }

    #[inline]
    pub(super) fn ask_for(&mut self, size: u32) {
        if self.request == Request::Unmade && size > self.size {
            self.request = Request::Due(size);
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
        (self.size, self.request) = (size, Request::Answered);
        Ok(())
    }
}

/// Our own buffers.
#[derive(Debug)]
pub(super) struct OwnSize {
    /// Of those that are posted from now on.
    pub(super) size: u32,
    /// While an answer is owed, how many smaller ones are still posted.
    older: Option<u16>,
}

impl OwnSize {
    pub(super) fn new(size: u32) -> Self {
        Self { size, older: None }
    }

    pub(super) fn asked(&mut self, size: u32, most: u32, posted: u16) -> Result<(), Fault> {
        if self.older.is_some() {
            return Err(Fault::BadResize);
        }
        let size = size.min(most).max(self.size);
        self.older = Some(if size == self.size { 0 } else { posted });
        self.size = size;
        Ok(())
    }

    #[inline]
    pub(super) fn buffer_used(&mut self) {
        self.older = self.older.map(|older| older.saturating_sub(1));
    }

    #[inline]
    pub(super) fn due(&self) -> Option<Message> {
        (self.older == Some(0)).then_some(Message::Resized(self.size))
    }

    pub(super) fn sent(&mut self) {
        self.older = None;
    }
}
