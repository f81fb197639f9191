// SPDX-License-Identifier: GPL-2.0

//! The socket's receive buffer: what has arrived and has not been read. It holds nothing of a
//! device, so it stays readable after the device has gone.
//!
//! The [`RecvBuf`] is under the connection's lock. A [`Reader`] takes its chunks over, to copy them
//! to a program without that lock.

use core::ops::Deref;
use kernel::iov::IovIterDest;
use kernel::prelude::*;
use kernel_ext::bytes::CHUNK;
use kernel_ext::chunk::{self, Chunk};
use kernel_ext::fifo::{Fifo, Node};
use rdma_ulp::{PoolChunk, Received};

/// Some unread bytes.
pub(crate) enum Piece {
    /// More may be added to it.
    Copied(Chunk),
    /// As it has arrived.
    Taken(PoolChunk),
}

impl Deref for Piece {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Copied(chunk) => chunk,
            Self::Taken(chunk) => chunk,
        }
    }
}

impl Piece {
    /// With the node that links it.
    #[inline]
    fn memory(&self) -> usize {
        32 + match self {
            Self::Copied(chunk) => chunk.capacity(),
            Self::Taken(chunk) => chunk.capacity(),
        }
    }

    #[inline]
    fn room(&self) -> usize {
        match self {
            Self::Copied(chunk) => chunk.capacity() - chunk.len(),
            Self::Taken(_) => 0,
        }
    }

    /// Appends as much as fits, and returns how much that is.
    #[inline]
    fn top_up(&mut self, bytes: &[u8]) -> usize {
        let fitting = bytes.get(..self.room()).unwrap_or(bytes);
        match self {
            Self::Copied(chunk) => chunk::append(chunk, fitting).map_or(0, |()| fitting.len()),
            Self::Taken(_) => 0,
        }
    }
}

/// The newest urgent byte, until the reader has passed it. It is in the stream like any other.
#[derive(Clone, Copy)]
struct Mark {
    at: u64,
    /// `None` once it has been read out of band.
    byte: Option<u8>,
}

#[derive(Default)]
pub(crate) struct RecvBuf {
    chunks: Fifo<Piece>,
    /// An empty one, so that small frames allocate nothing.
    spare: Option<Node<Piece>>,
    /// The offset in the stream at which `chunks` begin. The reader has what comes before.
    handed_over: u64,
    /// The offset after the last byte that has arrived.
    arrived: u64,
    /// The offset of the next byte that the program will read.
    consumed: u64,
    /// Urgent bytes that count as consumed, and that the reader still has to drop.
    skipped: usize,
    mark: Option<Mark>,
    expects_urgent: bool,
    /// What its chunks and the reader's take, but for the two spare ones.
    memory: usize,
}

impl RecvBuf {
    #[inline]
    pub(crate) fn unread(&self) -> usize {
        (self.arrived - self.consumed) as usize
    }

    pub(crate) fn arrived(&self) -> u64 {
        self.arrived
    }

    #[inline]
    pub(crate) fn memory(&self) -> usize {
        self.memory
    }

    /// Notes the chunks that `reader` is done with. Returns whether there were any.
    #[inline]
    pub(crate) fn collect(&mut self, reader: &mut Reader) -> bool {
        if reader.freed == 0 {
            return false;
        }
        self.memory -= core::mem::take(&mut reader.freed);
        if self.spare.is_none() {
            self.spare = reader.spare.take();
        }
        true
    }

    /// Takes in the data of `frame` from `offset` on. After an error, `offset` is where to go on.
    #[inline]
    pub(crate) fn store(
        &mut self,
        frame: &mut Received,
        offset: &mut usize,
        must_copy: bool,
    ) -> Result {
        while *offset < frame.data_len() {
            let piece = frame.data_from(*offset);
            // Take over a chunk that is at least half full. Copying a smaller piece wastes less memory.
            let is_worth_taking =
                2 * piece.len() >= frame.chunk_len() && *offset % frame.chunk_len() == 0;
            let stored = if is_worth_taking && !must_copy && frame.has_chunks() {
                let mut node = Node::new(Piece::Copied(Chunk::new()), GFP_ATOMIC)?;
                *node = Piece::Taken(frame.take_chunk(*offset).ok_or(EINVAL)?);
                let len = node.len();
                self.memory += node.memory();
                self.chunks.push(node);
                len
            } else {
                self.append(piece)?
            };
            *offset += stored;
            self.arrived += stored as u64;
        }
        Ok(())
    }

    /// Takes in bytes that have come another way.
    pub(crate) fn push(&mut self, chunk: Node<Piece>) {
        self.arrived += chunk.len() as u64;
        self.memory += chunk.memory();
        self.chunks.push(chunk);
    }

    /// Copies some of `piece`, and returns how much.
    #[inline]
    fn append(&mut self, piece: &[u8]) -> Result<usize> {
        if self.chunks.last_mut().is_none_or(|last| last.room() == 0) {
            let chunk = match self.spare.take() {
                Some(spare) => spare,
                None => {
                    let chunk = Chunk::with_capacity(CHUNK, GFP_ATOMIC)?;
                    Node::new(Piece::Copied(chunk), GFP_ATOMIC)?
                }
            };
            self.memory += chunk.memory();
            self.chunks.push(chunk);
        }
        match self.chunks.last_mut().map(|last| last.top_up(piece)) {
            Some(copied @ 1..) => Ok(copied),
            _ => Err(EINVAL),
        }
    }

    /// Notes that urgent data is on its way. Returns whether `SIGURG` is due.
    pub(crate) fn expect_urgent(&mut self) -> bool {
        !core::mem::replace(&mut self.expects_urgent, true)
    }

    /// Marks the last byte that has arrived as urgent. Returns whether `SIGURG` is due.
    pub(crate) fn mark(&mut self, byte: u8, is_inline: bool) -> bool {
        // As with TCP, a reader at the old mark does not see that byte turn into data.
        if self.is_at_mark() && !is_inline {
            self.skip_mark();
        }
        self.mark = Some(Mark {
            at: self.arrived - 1,
            byte: Some(byte),
        });
        !core::mem::take(&mut self.expects_urgent)
    }

    #[inline]
    pub(crate) fn is_at_mark(&self) -> bool {
        self.mark.is_some_and(|mark| mark.at == self.consumed)
    }

    pub(crate) fn has_urgent(&self) -> bool {
        self.mark.is_some_and(|mark| mark.byte.is_some())
    }

    /// The urgent byte, or `None` if it is still on its way. It fails if there is neither.
    pub(crate) fn read_urgent(&mut self, peek: bool) -> Result<Option<u8>> {
        match self.mark.as_mut().map(|mark| &mut mark.byte) {
            Some(byte @ Some(_)) => Ok(if peek { *byte } else { byte.take() }),
            _ if self.expects_urgent => Ok(None),
            _ => Err(EINVAL),
        }
    }

    /// What `FIONREAD` says.
    pub(crate) fn readable(&self, is_inline: bool) -> usize {
        match self.mark {
            Some(mark) if !is_inline => (mark.at - self.consumed) as usize,
            _ => self.unread(),
        }
    }

    fn skip_mark(&mut self) {
        self.consume(1);
        self.skipped += 1;
        // Free a chunk that holds only skipped bytes. Otherwise a peer could fill memory by sending
        // nothing but urgent bytes to a program that never reads.
        let first = self.chunks.iter().next().map_or(0, |chunk| chunk.len());
        if self.handed_over + first as u64 > self.consumed {
            return;
        }
        if let Some(chunk) = self.chunks.pop() {
            self.memory -= chunk.memory();
            self.handed_over += first as u64;
            self.skipped -= first;
        }
    }

    /// How many bytes a read can go on with, or `None` if it has come to the mark and must end.
    /// For `MSG_PEEK`, `ahead` is how many bytes the read has passed so far.
    #[inline]
    pub(crate) fn next_run(
        &mut self,
        ahead: Option<&mut usize>,
        has_begun: bool,
        is_inline: bool,
    ) -> Option<usize> {
        let at = self.consumed + ahead.as_deref().map_or(0, |&ahead| ahead as u64);
        let run = self.arrived.saturating_sub(at) as usize;
        match self.mark.and_then(|mark| mark.at.checked_sub(at)) {
            None => Some(run),
            Some(before @ 1..) => Some(before as usize),
            Some(0) if has_begun => None,
            Some(0) if is_inline => Some(run),
            Some(0) => {
                match ahead {
                    Some(ahead) => *ahead += 1,
                    None => self.skip_mark(),
                }
                Some(run - 1)
            }
        }
    }

    #[inline]
    pub(crate) fn consume(&mut self, len: usize) {
        self.consumed += len as u64;
        self.mark.take_if(|mark| mark.at < self.consumed);
    }

    /// What the reader has not been given yet.
    #[inline]
    pub(crate) fn hand_over(&mut self) -> Delivery {
        self.handed_over = self.arrived;
        Delivery {
            chunks: core::mem::take(&mut self.chunks),
            skipped: core::mem::take(&mut self.skipped),
        }
    }
}

#[must_use]
pub(crate) struct Delivery {
    chunks: Fifo<Piece>,
    skipped: usize,
}

/// The oldest unread chunks, under the reader's mutex.
#[derive(Default)]
pub(crate) struct Reader {
    chunks: Fifo<Piece>,
    /// What has been consumed of the first chunk.
    offset: usize,
    plain: usize,
    spare: Option<Node<Piece>>,
    /// The memory that the receive buffer still counts, and that it no longer has.
    freed: usize,
}

impl Reader {
    /// How many of its bytes can be read without a look at the urgent mark, and so without the lock.
    #[inline]
    pub(crate) fn plain(&self) -> usize {
        self.plain
    }

    #[inline]
    pub(crate) fn set_plain(&mut self, len: usize) {
        self.plain = len;
    }

    #[inline]
    pub(crate) fn accept(&mut self, mut delivery: Delivery) {
        while let Some(chunk) = delivery.chunks.pop() {
            // A program that peeks at a trickle would otherwise keep a chunk for each byte.
            match self.chunks.last_mut() {
                Some(last) if last.room() >= chunk.len() => {
                    last.top_up(&chunk);
                    self.freed += chunk.memory();
                }
                _ => self.chunks.push(chunk),
            }
        }
        self.discard(delivery.skipped);
    }

    /// All its unread bytes.
    pub(crate) fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        let mut start = self.offset;
        let unread = move |chunk| <[u8]>::get(chunk, core::mem::take(&mut start)..);
        self.chunks.iter().map(|chunk| &**chunk).filter_map(unread)
    }

    /// Copies `len` bytes, from `ahead` on. Returns how many, which are fewer after a fault.
    #[inline]
    pub(crate) fn copy(&self, ahead: usize, len: usize, to: &mut IovIterDest<'_>) -> usize {
        let mut start = self.offset + ahead;
        let mut left = len;
        for chunk in self.chunks.iter() {
            let piece = chunk.get(start..).unwrap_or_default();
            let piece = piece.get(..left).unwrap_or(piece);
            start = start.saturating_sub(chunk.len());
            let copied = to.copy_to_iter(piece);
            left -= copied;
            if left == 0 || copied < piece.len() {
                break;
            }
        }
        len - left
    }

    #[inline(always)]
    pub(crate) fn discard(&mut self, len: usize) {
        self.offset += len;
        if self.beyond_first().is_some() {
            self.drop_consumed();
        }
    }

    /// How far past the first chunk it has come, if it is done with that.
    #[inline(always)]
    fn beyond_first(&self) -> Option<usize> {
        self.offset.checked_sub(self.chunks.iter().next()?.len())
    }

    #[inline(never)]
    fn drop_consumed(&mut self) {
        while let Some(rest) = self.beyond_first() {
            self.offset = rest;
            let Some(mut chunk) = self.chunks.pop() else {
                break;
            };
            self.freed += chunk.memory();
            if let Piece::Copied(copied) = &mut *chunk {
                copied.clear();
                self.spare = Some(chunk);
            }
        }
    }
}
