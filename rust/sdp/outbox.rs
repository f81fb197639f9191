// SPDX-License-Identifier: GPL-2.0

//! What a program has written and the peer has no room for yet, cut into the payloads of frames.

use kernel::iov::IovIterSource;
use kernel::prelude::*;
use kernel_ext::bytes::{Bytes, CHUNK};
use kernel_ext::fifo::{Fifo, Node};

/// What a segment takes beside its chunks.
const OVERHEAD: usize = 256;
/// What a write may take beside the chunks that it makes: it may start with the spare segment.
pub(crate) const WRITE_OVERHEAD: usize = CHUNK + OVERHEAD;
/// With less memory than this nothing can be written.
pub(crate) const LEAST_WRITE_MEMORY: usize = CHUNK + WRITE_OVERHEAD;

#[inline]
pub(crate) fn memory_of(payload: &Bytes) -> usize {
    payload.capacity() + OVERHEAD
}

#[derive(Default)]
pub(crate) struct Segment {
    pub(crate) bytes: Bytes,
    /// Its last byte is.
    pub(crate) is_urgent: bool,
    /// What the outbox counts for it.
    pub(crate) memory: usize,
}

impl Segment {
    /// Appends up to `len` bytes in new chunks of size `piece`, or in pages if none can be had. It
    /// stops short only if it has `most_chunks`, all full.
    #[inline]
    pub(crate) fn append(
        &mut self,
        from: &mut IovIterSource<'_>,
        len: usize,
        mut piece: usize,
        most_chunks: usize,
    ) -> Result {
        let end = self.bytes.len() + len;
        loop {
            let room = (most_chunks - self.bytes.chunk_count()) * piece;
            let len = (end - self.bytes.len()).min(self.bytes.spare_capacity() + room);
            match self.bytes.append_from_iter(from, len, piece) {
                Err(error) if error == ENOMEM && piece > CHUNK => piece = CHUNK,
                outcome => return outcome,
            }
        }
    }
}

#[derive(Default)]
pub(crate) struct Outbox {
    sealed: Fifo<Segment>,
    /// The last segment while it has room, unless a writer is adding to it.
    tail: Option<Node<Segment>>,
    /// An empty one, so that small writes allocate nothing.
    spare: Option<Node<Segment>>,
    /// The bytes of all segments, a writer's included.
    len: usize,
    urgent: usize,
    /// What its segments take, but for the spare one, and what a writer has been allowed.
    memory: usize,
    /// Somebody waits to write.
    pub(crate) is_watched: bool,
    /// More memory has been refused, so what is sent should come back soon.
    pub(crate) is_out_of_budget: bool,
}

impl Outbox {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(crate) fn has_urgent(&self) -> bool {
        self.urgent != 0
    }

    /// How many more bytes it takes. Even a segment of one byte costs a chunk.
    #[inline]
    pub(crate) fn room(&self, limit: usize) -> usize {
        limit.saturating_sub(self.len.max(self.sealed.len() * CHUNK))
    }

    #[inline]
    pub(crate) fn has_ample_room(&self, limit: usize) -> bool {
        self.room(limit) > limit / 3
    }

    #[inline]
    pub(crate) fn memory(&self) -> usize {
        self.memory
    }

    /// Frees the spare segment.
    pub(crate) fn trim(&mut self) {
        self.spare = None;
        self.is_out_of_budget &= self.is_watched || self.memory != 0;
    }

    /// Adds a small write to the last segment, if that is quick and leaves it shorter than
    /// `capacity`. Returns whether it has.
    #[inline]
    pub(crate) fn try_append(
        &mut self,
        from: &mut IovIterSource<'_>,
        len: usize,
        capacity: usize,
    ) -> bool {
        let tail = self
            .tail
            .as_mut()
            .filter(|tail| tail.bytes.len() + len < capacity);
        let has_appended = tail.is_some_and(|tail| tail.bytes.try_append_from_iter(from, len));
        self.len += if has_appended { len } else { 0 };
        has_appended
    }

    /// The bytes in the segment that a writer would add to.
    #[inline]
    pub(crate) fn tail_len(&self) -> usize {
        self.tail.as_ref().map_or(0, |tail| tail.bytes.len())
    }

    /// Lends a writer a segment to add to, if it has one, and allows it more `memory`.
    #[inline]
    pub(crate) fn lend(&mut self, memory: usize) -> Option<Node<Segment>> {
        self.memory += memory;
        self.tail.take().or_else(|| self.spare.take())
    }

    /// Takes back the `memory` that a writer was allowed.
    #[inline]
    pub(crate) fn end_loan(&mut self, memory: usize) {
        self.memory -= memory;
    }

    /// Takes the writer's segment, which has grown by `added`.
    #[inline]
    pub(crate) fn put(&mut self, mut segment: Node<Segment>, added: usize, is_full: bool) {
        if segment.bytes.is_empty() {
            return;
        }
        let memory = memory_of(&segment.bytes);
        self.memory += memory - core::mem::replace(&mut segment.memory, memory);
        self.len += added;
        self.urgent += usize::from(segment.is_urgent);
        if is_full || segment.is_urgent {
            self.sealed.push(segment);
        } else {
            self.tail = Some(segment);
        }
    }

    /// The next segment to send, and whether it has room left.
    #[inline]
    pub(crate) fn take(&mut self, sealed_only: bool) -> Option<(Node<Segment>, bool)> {
        let (segment, is_short) = match self.sealed.pop() {
            Some(segment) => (segment, false),
            None => (self.tail.take_if(|_| !sealed_only)?, true),
        };
        self.len -= segment.bytes.len();
        self.memory -= segment.memory;
        self.urgent -= usize::from(segment.is_urgent);
        Some((segment, is_short))
    }

    /// Keeps a segment that has been sent, which has one chunk at most.
    #[inline]
    pub(crate) fn recycle(&mut self, mut segment: Node<Segment>) {
        segment.bytes.truncate(0);
        segment.is_urgent = false;
        segment.memory = 0;
        self.spare = Some(segment);
    }
}
