// SPDX-License-Identifier: GPL-2.0

//! A byte string kept in small pieces, so that no length needs a large allocation.

use crate::chunk::Chunk;
use crate::memory::{Cursor, Memory, Span};
use core::mem::MaybeUninit;
use kernel::alloc::Flags;
use kernel::iov::{IovIterDest, IovIterSource};
use kernel::prelude::*;

/// The size of the pieces that [`Bytes`] allocates.
pub const CHUNK: usize = 4096;
/// The largest piece worth asking for (`PAGE_ALLOC_COSTLY_ORDER`). Fragmented memory may have none,
/// so be ready to fall back to [`CHUNK`].
pub const LARGE_CHUNK: usize = 8 * CHUNK;

/// A byte string in pieces.
#[derive(Default)]
pub struct Bytes {
    /// Kept out of `rest`, so that a short string takes one allocation.
    first: Option<Chunk>,
    /// Empty unless there is a `first`. It is an `Option` because dropping even an empty vector
    /// calls the allocator.
    rest: Option<KVec<Chunk>>,
    len: usize,
}

impl From<Chunk> for Bytes {
    #[inline]
    fn from(chunk: Chunk) -> Self {
        Self {
            len: chunk.len(),
            first: Some(chunk),
            rest: None,
        }
    }
}

impl Bytes {
    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the length is 0.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    fn chunk(&self, index: usize) -> Option<&[u8]> {
        match index.checked_sub(1) {
            None => self.first.as_deref(),
            Some(index) => self.rest.as_ref()?.get(index).map(Chunk::as_slice),
        }
    }

    #[inline]
    fn last_mut(&mut self) -> Option<&mut Chunk> {
        self.rest
            .as_mut()
            .and_then(|rest| rest.last_mut())
            .or(self.first.as_mut())
    }

    /// The pieces, in order.
    #[inline]
    pub fn chunks(&self) -> impl Iterator<Item = &[u8]> {
        (0..usize::MAX).map_while(|index| self.chunk(index))
    }

    /// Makes room to add `chunks` pieces to an empty string.
    #[inline]
    pub fn reserve_chunks(&mut self, chunks: usize, flags: Flags) -> Result {
        if chunks > 1 {
            self.rest
                .get_or_insert_default()
                .reserve(chunks - 1, flags)?;
        }
        Ok(())
    }

    /// Adds a piece without copying it.
    #[inline]
    pub fn push_chunk(&mut self, chunk: Chunk, flags: Flags) -> Result {
        let len = chunk.len();
        match self.first {
            None => self.first = Some(chunk),
            Some(_) => self.rest.get_or_insert_default().push(chunk, flags)?,
        }
        self.len += len;
        Ok(())
    }

    /// Appends a copy of `bytes`. After an error some may have been appended.
    #[inline]
    pub fn append(&mut self, mut bytes: &[u8], flags: Flags) -> Result {
        let len = bytes.len();
        let fill = |room: &mut [MaybeUninit<u8>]| {
            let Some((now, later)) = bytes.split_at_checked(room.len()) else {
                return false;
            };
            // SAFETY: `now` and `room` have the same length, and a shared slice cannot overlap a
            // mutable one.
            unsafe {
                now.as_ptr()
                    .copy_to_nonoverlapping(room.as_mut_ptr().cast(), now.len())
            };
            bytes = later;
            true
        };
        // SAFETY: `fill` returns `true` only after it has written all of `room`.
        unsafe { self.append_with(len, CHUNK, flags, fill) }
    }

    /// Appends a copy of the first `len` bytes of `memory`. After an error some may have been
    /// appended.
    #[inline]
    pub fn append_memory(&mut self, memory: &impl Memory, len: usize, flags: Flags) -> Result {
        let mut cursor = Cursor::default();
        // SAFETY: `read_uninit` returns `true` only when it has initialised all that it is given.
        unsafe { self.append_with(len, CHUNK, flags, |room| cursor.read_uninit(memory, room)) }
    }

    /// Appends the next `len` bytes of `from`, with new pieces of size `piece`. It sleeps. After an
    /// error some may have been appended, and `from` may have moved past more.
    #[inline]
    pub fn append_from_iter(
        &mut self,
        from: &mut IovIterSource<'_>,
        len: usize,
        piece: usize,
    ) -> Result {
        let mut error = ENOMEM;
        let fill = |room: &mut [MaybeUninit<u8>]| {
            let is_whole = room.len() == from.copy_from_iter_raw(room).len();
            if !is_whole {
                error = EFAULT;
            }
            is_whole
        };
        // SAFETY: `fill` returns `true` only if `copy_from_iter_raw` has written all of `room`.
        unsafe { self.append_with(len, piece.max(1), GFP_KERNEL, fill) }.map_err(|_| error)
    }

    /// Appends the next `len` bytes of `from` if that takes no allocation and no page fault, and
    /// otherwise changes nothing. Returns whether it has. It does not sleep.
    #[inline]
    pub fn try_append_from_iter(&mut self, from: &mut IovIterSource<'_>, len: usize) -> bool {
        let Some(last) = self.last_mut() else {
            return false;
        };
        let Some(room) = last.spare_capacity_mut().get_mut(..len) else {
            return false;
        };
        // SAFETY: `from` is a valid source iterator, and `room` has `len` writable bytes.
        if !unsafe { sys::ulp_copy_from_iter_atomic(room.as_mut_ptr().cast(), len, from.as_raw()) }
        {
            return false;
        }
        // SAFETY: The copy succeeded, so the first `len` spare bytes of `last` are initialised.
        unsafe { last.inc_len(len) };
        self.len += len;
        true
    }

    /// How many pieces it has.
    #[inline]
    pub fn chunk_count(&self) -> usize {
        usize::from(self.first.is_some()) + self.rest.as_ref().map_or(0, KVec::len)
    }

    /// How many bytes can be appended without a new piece.
    #[inline]
    pub fn spare_capacity(&mut self) -> usize {
        self.last_mut()
            .map_or(0, |last| last.capacity() - last.len())
    }

    /// The memory that its pieces take.
    pub fn capacity(&self) -> usize {
        let rest = self.rest.iter().flatten().map(Chunk::capacity);
        self.first.as_ref().map_or(0, Chunk::capacity) + rest.sum::<usize>()
    }

    /// # Safety
    ///
    /// When `fill` returns `true` it has initialised the whole slice.
    #[inline]
    unsafe fn append_with(
        &mut self,
        mut len: usize,
        piece: usize,
        flags: Flags,
        mut fill: impl FnMut(&mut [MaybeUninit<u8>]) -> bool,
    ) -> Result {
        while len > 0 {
            let Some(last) = self.last_mut().filter(|last| last.len() < last.capacity()) else {
                self.push_chunk(Chunk::with_capacity(piece, flags)?, flags)?;
                continue;
            };
            let now = len.min(last.capacity() - last.len());
            let room = last.spare_capacity_mut().get_mut(..now);
            if !room.is_some_and(&mut fill) {
                return Err(EINVAL);
            }
            // SAFETY: `fill` has initialised the first `now` spare bytes of `last` (the caller's
            // guarantee).
            unsafe { last.inc_len(now) };
            self.len += now;
            len -= now;
        }
        Ok(())
    }

    /// Shortens it to `len` bytes, if it is longer.
    pub fn truncate(&mut self, len: usize) {
        while self.len > len {
            let excess = self.len - len;
            let Some(last) = self.last_mut() else { break };
            let cut = last.len().min(excess);
            last.truncate(last.len() - cut);
            if last.is_empty() {
                self.rest.as_mut().and_then(KVec::pop);
            }
            self.len -= cut;
        }
    }

    /// Copies as much as `to` has room for, and returns how much that was.
    #[inline]
    pub fn copy_to_iter(&self, to: &mut IovIterDest<'_>) -> Result<usize> {
        let wanted = self.len.min(to.len());
        let mut copied = 0;
        for chunk in self.chunks() {
            let now = to.copy_to_iter(chunk);
            copied += now;
            if now < chunk.len() {
                break;
            }
        }
        if copied != wanted {
            return Err(EFAULT);
        }
        Ok(copied)
    }
}

// SAFETY: The spans are the initialised parts of heap chunks, which only `&mut self` changes and
// only a borrow of `self` shows. Any byte value is valid in them.
unsafe impl Memory for Bytes {
    #[inline]
    fn span(&self, index: usize) -> Option<Span> {
        let chunk = self.chunk(index)?;
        Some(Span {
            address: chunk.as_ptr() as usize,
            len: chunk.len(),
        })
    }

    #[inline]
    fn is_writable(&self) -> bool {
        true
    }
}
