// SPDX-License-Identifier: GPL-2.0

//! The socket's send buffer: what has been written and not yet sent, cut into *segments*. Each
//! segment is the payload of one Data message.

use kernel::iov::IovIterSource;
use kernel::prelude::*;
use kernel_ext::bytes::{Bytes, CHUNK};
use kernel_ext::fifo::{Fifo, Node};
use sdp_proto::io;

/// What a segment takes beside its chunks.
const OVERHEAD: usize = 256;
/// What a write may take beside the chunks that it makes: it may start with the spare segment.
pub(crate) const WRITE_OVERHEAD: usize = CHUNK + OVERHEAD;
/// With less memory than this nothing can be written.
pub(crate) const MIN_WRITE_MEMORY: usize = CHUNK + WRITE_OVERHEAD;

#[inline]
pub(crate) fn memory_of(payload: &Bytes) -> usize {
    payload.capacity() + OVERHEAD
}

#[derive(Default)]
pub(crate) struct Segment {
    bytes: Bytes,
    /// Its last byte is urgent.
    is_urgent: bool,
    /// What the send buffer counts for it.
    memory: usize,
}

impl Segment {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.bytes.len()
    }

    /// Appends up to `len` bytes in new chunks of size `piece`, or in pages if none can be had. It
    /// stops short only if it has `max_chunks`, all full.
    #[inline]
    pub(crate) fn append(
        &mut self,
        from: &mut IovIterSource<'_>,
        len: usize,
        mut piece: usize,
        max_chunks: usize,
    ) -> Result {
        let end = self.bytes.len() + len;
        loop {
            let room = (max_chunks - self.bytes.chunk_count()) * piece;
            let len = (end - self.bytes.len()).min(self.bytes.spare_capacity() + room);
            match self.bytes.append_from_iter(from, len, piece) {
                Err(error) if error == ENOMEM && piece > CHUNK => piece = CHUNK,
                outcome => return outcome,
            }
        }
    }
}

#[derive(Default)]
pub(crate) struct SendBuf {
    /// Segments that take no more bytes.
    sealed: Fifo<Segment>,
    /// The last segment while it has room, unless a writer is adding to it.
    tail: Option<Node<Segment>>,
    /// An empty one, so that small writes allocate nothing.
    spare: Option<Node<Segment>>,
    /// The bytes of all segments, a writer's included.
    len: usize,
    /// How many segments end in an urgent byte.
    urgent: usize,
    /// What its segments take, but for the spare one, and what a writer has been allowed.
    memory: usize,
    has_blocked_writer: bool,
    /// More memory has been refused, so what is sent should come back soon.
    is_out_of_budget: bool,
}

impl SendBuf {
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

    #[inline]
    pub(crate) fn has_blocked_writer(&self) -> bool {
        self.has_blocked_writer
    }

    #[inline]
    pub(crate) fn set_blocked_writer(&mut self, is_blocked: bool) {
        self.has_blocked_writer = is_blocked;
    }

    #[inline]
    pub(crate) fn is_out_of_budget(&self) -> bool {
        self.is_out_of_budget
    }

    pub(crate) fn memory_refused(&mut self) {
        self.is_out_of_budget = true;
    }

    /// Frees the spare segment.
    pub(crate) fn trim(&mut self) {
        self.spare = None;
        self.is_out_of_budget &= self.has_blocked_writer || self.memory != 0;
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
        let Some(tail) = &mut self.tail else {
            return false;
        };
        if tail.len() + len >= capacity || !tail.bytes.try_append_from_iter(from, len) {
            return false;
        }
        self.len += len;
        true
    }

    /// The bytes in the segment that a writer would add to.
    #[inline]
    pub(crate) fn tail_len(&self) -> usize {
        self.tail.as_ref().map_or(0, |tail| tail.bytes.len())
    }

    /// Counts `memory` that a writer may allocate without the lock, and gives it a segment to add to.
    #[inline]
    pub(crate) fn begin_write(&mut self, memory: usize) -> Option<Node<Segment>> {
        self.memory += memory;
        self.tail.take().or_else(|| self.spare.take())
    }

    /// Stops counting the `memory` of [`SendBuf::begin_write`].
    #[inline]
    pub(crate) fn end_write(&mut self, memory: usize) {
        self.memory -= memory;
    }

    /// Takes the writer's segment, which has grown by `added`.
    #[inline]
    pub(crate) fn put(
        &mut self,
        mut segment: Node<Segment>,
        added: usize,
        is_full: bool,
        is_urgent: bool,
    ) {
        if segment.bytes.is_empty() {
            return;
        }
        let memory = memory_of(&segment.bytes);
        self.memory += memory - segment.memory;
        segment.memory = memory;
        self.len += added;
        segment.is_urgent = is_urgent;
        self.urgent += usize::from(is_urgent);
        if is_full || is_urgent {
            self.sealed.push(segment);
        } else {
            self.tail = Some(segment);
        }
    }

    /// Takes the next segment to send. With `full_only` it leaves one that a write could add to.
    #[inline]
    pub(crate) fn take(&mut self, full_only: bool) -> Option<io::Segment<Node<Segment>>> {
        let (segment, is_partial) = match self.sealed.pop() {
            Some(segment) => (segment, false),
            None if full_only => return None,
            None => (self.tail.take()?, true),
        };
        self.len -= segment.len();
        self.memory -= segment.memory;
        self.urgent -= usize::from(segment.is_urgent);
        Some(io::Segment {
            len: segment.len(),
            memory: segment.memory,
            is_urgent: segment.is_urgent,
            is_partial,
            buffer: segment,
        })
    }

    /// Lends `send` the bytes of a segment that has one chunk, and keeps that for the next write.
    #[inline]
    pub(crate) fn copy_out(&mut self, segment: Node<Segment>, send: impl FnOnce(&[u8])) {
        send(segment.bytes.chunks().next().unwrap_or_default());
        self.recycle(segment);
    }

    /// Takes the chunks out of a segment.
    #[inline]
    pub(crate) fn detach(&mut self, mut segment: Node<Segment>) -> Bytes {
        let bytes = core::mem::take(&mut segment.bytes);
        self.recycle(segment);
        bytes
    }

    #[inline]
    fn recycle(&mut self, mut segment: Node<Segment>) {
        segment.bytes.truncate(0);
        segment.is_urgent = false;
        segment.memory = 0;
        self.spare = Some(segment);
    }
}
