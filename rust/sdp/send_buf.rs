// SPDX-License-Identifier: GPL-2.0

//! The socket's send buffer: what has been written and not yet sent, cut into *segments*. Each
//! segment is the payload of one Data message.
//!
//! That of a TCP socket also keeps the segments that have been sent, until the peer acknowledges
//! them, to send them again by TCP.

use crate::spare_chunks::{SpareChunks, Taken};
use crate::tx_queue::{memory_of, WrMemory, SEGMENT_OVERHEAD};
use core::mem::MaybeUninit;
use kernel::iov::IovIterSource;
use kernel::prelude::*;
use kernel::sync::{Arc, UniqueArc};
use kernel_ext::bytes::{Bytes, CHUNK};
use kernel_ext::fifo::{Fifo, Node};
use kernel_ext::memory::Memory;
use sdp_proto::io;
use sdp_proto::ways::RECORD_LEN;

/// What a write may take beside the chunks that it makes: it may start with the spare segment.
pub(crate) const WRITE_OVERHEAD: usize = CHUNK + SEGMENT_OVERHEAD;
/// With less memory than this nothing can be written.
pub(crate) const MIN_WRITE_MEMORY: usize = CHUNK + WRITE_OVERHEAD;

/// How a segment that is kept shares its bytes with the send queue.
#[derive(Default)]
enum Share {
    #[default]
    None,
    /// Allocated by the writer, since sending cannot fail.
    Vacant(UniqueArc<MaybeUninit<Bytes>>),
    Sent(Arc<Bytes>),
}

#[derive(Default)]
pub(crate) struct Segment {
    /// Empty once they are shared.
    bytes: Bytes,
    share: Share,
    /// Its last byte is urgent.
    is_urgent: bool,
    /// What the send buffer counts for it.
    memory: usize,
}

impl Segment {
    pub(crate) fn copy_of(memory: &impl Memory, len: usize) -> Result<Node<Self>> {
        let mut segment = Node::new(Self::default(), GFP_KERNEL)?;
        segment.bytes.append_memory(memory, len, GFP_KERNEL)?;
        Ok(segment)
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.bytes.len()
    }

    #[inline]
    fn contents(&self) -> &Bytes {
        match &self.share {
            Share::Sent(bytes) => bytes,
            _ => &self.bytes,
        }
    }

    #[inline]
    pub(crate) fn spare_capacity(&mut self) -> usize {
        self.bytes.spare_capacity()
    }

    pub(crate) fn first_byte(&self) -> Option<u8> {
        self.bytes.chunks().flatten().next().copied()
    }

    /// Readies it for a send buffer that keeps what it has sent.
    #[inline]
    pub(crate) fn make_shareable(&mut self) -> Result {
        if matches!(self.share, Share::None) {
            self.share = Share::Vacant(UniqueArc::new_uninit(GFP_KERNEL)?);
        }
        Ok(())
    }

    /// Appends up to `len` bytes in the `spares`, and then in new chunks of size `piece`, or in pages
    /// if none can be had. It stops short only if it has `max_chunks`, all full.
    #[inline]
    pub(crate) fn append(
        &mut self,
        from: &mut IovIterSource<'_>,
        len: usize,
        mut piece: usize,
        max_chunks: usize,
        spares: Option<Taken>,
    ) -> Result {
        let end = self.bytes.len() + len;
        for spare in spares.into_iter().flatten().flatten() {
            let fitting = self.bytes.spare_capacity().min(end - self.bytes.len());
            self.bytes.append_from_iter(from, fitting, piece)?;
            if self.bytes.len() == end || self.bytes.chunk_count() >= max_chunks {
                break;
            }
            self.bytes.push_chunk(spare, GFP_KERNEL)?;
        }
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
    keeps_sent: bool,
    /// Segments that have not been acknowledged, and what they take.
    sent: Fifo<Segment>,
    sent_memory: usize,
    /// Segments that take no more bytes.
    sealed: Fifo<Segment>,
    /// The last segment while it has room, unless a writer is adding to it.
    tail: Option<Node<Segment>>,
    /// An empty one, so that small writes allocate nothing.
    spare: Option<Node<Segment>>,
    spare_chunks: SpareChunks,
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
    pub(crate) fn keeping_sent() -> Self {
        Self {
            keeps_sent: true,
            ..Self::default()
        }
    }

    #[inline]
    pub(crate) fn keeps_sent(&self) -> bool {
        self.keeps_sent
    }

    /// Its memory together with the send queue's. That and the kept segments are both the last that
    /// have been sent, so the larger includes the other.
    #[inline]
    pub(crate) fn memory_with(&self, in_flight: usize) -> usize {
        self.memory + in_flight.max(self.sent_memory)
    }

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

    /// Takes back what the send queue has sent.
    #[inline]
    pub(crate) fn recycle_payload(&mut self, payload: WrMemory) {
        match payload {
            WrMemory::Segment(mut bytes) => self.spare_chunks.keep(&mut bytes),
            WrMemory::SharedSegment(bytes) => self.spare_chunks.keep_shared(bytes),
            WrMemory::ReaderPages(_) => {}
        }
    }

    #[inline]
    pub(crate) fn spare_chunks(&mut self) -> &mut SpareChunks {
        &mut self.spare_chunks
    }

    /// Frees the spare segment and chunks.
    pub(crate) fn trim(&mut self) {
        self.spare_chunks = SpareChunks::default();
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

    /// Adds a whole segment, behind all the others.
    pub(crate) fn push(&mut self, segment: Node<Segment>) {
        if let Some(tail) = self.tail.take() {
            self.sealed.push(tail);
        }
        let len = segment.len();
        self.put(segment, len, true, false);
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
        self.retire(segment);
    }

    /// Takes the chunks out of a segment.
    #[inline]
    pub(crate) fn detach(&mut self, mut segment: Node<Segment>) -> WrMemory {
        let bytes = core::mem::take(&mut segment.bytes);
        let memory = match core::mem::take(&mut segment.share) {
            Share::Vacant(place) => {
                let shared = Arc::from(place.write(bytes));
                segment.share = Share::Sent(shared.clone());
                WrMemory::SharedSegment(shared)
            }
            _ => WrMemory::Segment(bytes),
        };
        self.retire(segment);
        memory
    }

    #[inline]
    fn retire(&mut self, segment: Node<Segment>) {
        if self.keeps_sent {
            self.sent_memory += segment.memory;
            self.sent.push(segment);
        } else {
            self.recycle(segment);
        }
    }

    /// The peer has acknowledged the oldest segments, which have `len` bytes.
    #[inline]
    pub(crate) fn forget_sent(&mut self, mut len: usize) {
        while len != 0 {
            let Some(mut segment) = self.sent.pop() else {
                break;
            };
            len = len.saturating_sub(segment.contents().len());
            self.sent_memory -= segment.memory;
            match core::mem::take(&mut segment.share) {
                Share::Sent(bytes) => self.spare_chunks.keep_shared(bytes),
                unused => segment.share = unused,
            }
            self.recycle(segment);
        }
    }

    #[inline]
    fn recycle(&mut self, mut segment: Node<Segment>) {
        segment.bytes.truncate(0);
        segment.is_urgent = false;
        segment.memory = 0;
        self.spare = Some(segment);
    }
}

/// What TCP is to be given once the RDMA connection has ended.
pub(crate) struct Resend {
    record: Option<[u8; RECORD_LEN]>,
    segments: Fifo<Segment>,
    /// What has been given of the record, or else of the first segment.
    offset: usize,
}

/// Gives `send` the bytes from `offset` on, and counts them there.
fn write_from<'a>(
    pieces: impl Iterator<Item = &'a [u8]>,
    offset: &mut usize,
    send: &impl Fn(&[u8]) -> Result<usize>,
) -> Result {
    let mut start = 0;
    for piece in pieces {
        while let Some(rest @ [_, ..]) = piece.get(*offset - start..) {
            *offset += send(rest)?;
        }
        start += piece.len();
    }
    *offset = 0;
    Ok(())
}

impl Resend {
    /// Empties a send buffer that no writer is adding to.
    pub(crate) fn new(record: Option<[u8; RECORD_LEN]>, from: &mut SendBuf) -> Self {
        let mut old = core::mem::replace(from, SendBuf::keeping_sent());
        from.has_blocked_writer = old.has_blocked_writer;
        while let Some(segment) = old.sealed.pop().or_else(|| old.tail.take()) {
            old.sent.push(segment);
        }
        Self {
            record,
            segments: old.sent,
            offset: 0,
        }
    }

    /// The program's bytes that are left, at most.
    pub(crate) fn len(&self) -> usize {
        self.segments.iter().map(|it| it.contents().len()).sum()
    }

    /// Gives `send` all that is left. That returns how much it has taken, at least one byte.
    pub(crate) fn write(&mut self, send: impl Fn(&[u8]) -> Result<usize>) -> Result {
        if let Some(record) = &self.record {
            write_from([record.as_slice()].into_iter(), &mut self.offset, &send)?;
            self.record = None;
        }
        loop {
            let Some(segment) = self.segments.iter().next() else {
                return Ok(());
            };
            write_from(segment.contents().chunks(), &mut self.offset, &send)?;
            self.segments.pop();
        }
    }
}
