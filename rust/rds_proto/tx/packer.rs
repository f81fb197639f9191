// SPDX-License-Identifier: GPL-2.0

//! Collects small messages into the pack that the next completion will send.

use super::io::PackBuffer;
use crate::pack::Record;

/// Each message takes the peer 256 bytes or more, so this bounds what a pack can grow to there.
const MAX_PACKED: u64 = 512;

#[derive(Default)]
pub(super) struct Packer<B> {
    buffer: B,
    /// The bytes in `buffer`.
    len: usize,
    /// The numbers of the first and the last message in `buffer`.
    first: u64,
    last: u64,
    /// The buffer of a pack that has been sent, kept for the next one.
    spare: Option<B>,
}

impl<B: Default> Packer<B> {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether `record` can join the pack, in frames of `fragment` bytes.
    #[inline]
    pub(super) fn has_room_for(&self, record: &Record, fragment: usize) -> bool {
        self.len.saturating_add(record.packed_len()) <= fragment
            && record.sequence().wrapping_sub(self.first) < MAX_PACKED
    }

    /// Adds a message of `len` bytes. Returns `false` if there is no memory for it.
    #[inline]
    pub(super) fn add<M>(&mut self, record: Record, message: &M, len: usize) -> bool
    where
        B: PackBuffer<M>,
    {
        if !self.buffer.append(record, message, len) {
            return false;
        }
        if self.is_empty() {
            self.first = record.sequence();
        }
        self.last = record.sequence();
        self.len = self.len.saturating_add(record.packed_len());
        true
    }

    /// Takes the pack, with the number of its last message, and starts an empty one.
    #[inline]
    pub(super) fn take(&mut self) -> (B, u64) {
        self.len = 0;
        let empty = self.spare.take().unwrap_or_default();
        (core::mem::replace(&mut self.buffer, empty), self.last)
    }

    /// Keeps the buffer of a pack that has been sent.
    #[inline]
    pub(super) fn recycle<M>(&mut self, mut buffer: B)
    where
        B: PackBuffer<M>,
    {
        buffer.clear();
        self.spare = Some(buffer);
    }

    /// Frees its buffers, unless it holds messages.
    pub(super) fn trim(&mut self) {
        if self.is_empty() {
            *self = Self::default();
        }
    }
}
