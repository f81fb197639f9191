// SPDX-License-Identifier: GPL-2.0

//! A byte string kept in small pieces, so that no length needs a large allocation.

use crate::chunk::Chunk;
use crate::fifo::Node;
use crate::memory::{Cursor, Memory, Span};
use core::mem::MaybeUninit;
use kernel::alloc::Flags;
use kernel::iov::{IovIterDest, IovIterSource};
use kernel::page::PAGE_SIZE;
use kernel::prelude::*;

/// The size of the pieces that [`Bytes`] allocates.
pub const CHUNK: usize = 4096;
/// The largest piece worth asking for (`PAGE_ALLOC_COSTLY_ORDER`). Fragmented memory may have none,
/// so be ready to fall back to [`CHUNK`].
pub const LARGE_CHUNK: usize = 8 * CHUNK;

/// A byte string in pieces. As [`Memory`] it is writable, so an RDMA READ or an MR can use it.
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
    /// Makes `len` zeros. Each piece is a page of its own, so an MR can map them all.
    pub fn zeroed(len: usize, flags: Flags) -> Result<Self> {
        let mut bytes = Self::default();
        let fill = |room: &mut [MaybeUninit<u8>]| {
            room.fill(MaybeUninit::new(0));
            true
        };
        // SAFETY: `fill` writes all of `room`.
        unsafe { bytes.append_with(len, PAGE_SIZE, flags, fill) }?;
        Ok(bytes)
    }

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
    fn chunk(&self, index: usize) -> Option<&Chunk> {
        match index.checked_sub(1) {
            None => self.first.as_ref(),
            Some(index) => self.rest.as_ref()?.get(index),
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
        (0..usize::MAX).map_while(|index| self.chunk(index).map(Chunk::as_slice))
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

    /// Appends `head` and then the first `len` bytes of `memory`, or else nothing.
    #[inline(always)]
    pub fn append_record<const N: usize>(
        &mut self,
        head: [u8; N],
        memory: &impl Memory,
        len: usize,
        flags: Flags,
    ) -> Result {
        let total = len.saturating_add(N);
        if let Some(last) = self.last_mut() {
            let room = last.spare_capacity_mut().get_mut(..total);
            if let Some((first, rest)) = room.and_then(<[_]>::split_first_chunk_mut) {
                *first = head.map(MaybeUninit::new);
                if !Cursor::default().read_uninit(memory, rest) {
                    return Err(EINVAL);
                }
                // SAFETY: `first` and `rest` are the first `total` spare bytes, and both are written.
                unsafe { last.inc_len(total) };
                self.len += total;
                return Ok(());
            }
        }
        self.append_split_record(&head, memory, len, flags)
    }

    #[inline(never)]
    fn append_split_record(
        &mut self,
        head: &[u8],
        memory: &impl Memory,
        len: usize,
        flags: Flags,
    ) -> Result {
        let old_len = self.len;
        (self.append(head, flags))
            .and_then(|()| self.append_memory(memory, len, flags))
            .inspect_err(|_| self.truncate(old_len))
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

    /// Empties it, and gives `each` its pieces, emptied too.
    #[inline]
    pub fn drain_chunks(&mut self, mut each: impl FnMut(Chunk)) {
        self.len = 0;
        while let Some(mut chunk) = self
            .rest
            .as_mut()
            .and_then(KVec::pop)
            .or_else(|| self.first.take())
        {
            chunk.clear();
            each(chunk);
        }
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
// only a borrow of `self` shows. Any byte value is valid in them. A chunk whose capacity is whole
// pages has those to itself.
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

    fn owns_pages(&self, index: usize) -> bool {
        self.chunk(index)
            .is_some_and(|chunk| (chunk.as_ptr() as usize | chunk.capacity()) % PAGE_SIZE == 0)
    }
}

// SAFETY: As for `Bytes`, which it owns.
unsafe impl Memory for Node<Bytes> {
    #[inline]
    fn span(&self, index: usize) -> Option<Span> {
        (**self).span(index)
    }

    #[inline]
    fn is_writable(&self) -> bool {
        true
    }
}

// SAFETY: As for `Bytes`. Nobody can change what an `Arc` shares, and neither may a device.
unsafe impl Memory for kernel::sync::Arc<Bytes> {
    #[inline]
    fn span(&self, index: usize) -> Option<Span> {
        (**self).span(index)
    }

    #[inline]
    fn is_writable(&self) -> bool {
        false
    }
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kunit_tests(ext_bytes)]
mod tests {
    use super::*;

    fn pattern(len: usize) -> Result<KVec<u8>> {
        let mut bytes = KVec::with_capacity(len, GFP_KERNEL)?;
        for at in 0..len {
            bytes.push((at % 251) as u8, GFP_KERNEL)?;
        }
        Ok(bytes)
    }

    fn bytes_of(len: usize) -> Result<Bytes> {
        let mut bytes = Bytes::default();
        bytes.append(&pattern(len)?, GFP_KERNEL)?;
        Ok(bytes)
    }

    fn holds(bytes: &Bytes, expected: &[u8]) -> bool {
        bytes.len() == expected.len() && bytes.chunks().flatten().eq(expected)
    }

    /// Lends `action` an iterator over `buffer`, in the direction `ITER_SOURCE` or `ITER_DEST`.
    fn with_iter<R>(
        buffer: &mut [u8],
        is_source: bool,
        action: impl FnOnce(*mut sys::iov_iter) -> R,
    ) -> R {
        let vector = sys::kvec {
            iov_base: buffer.as_mut_ptr().cast(),
            iov_len: buffer.len(),
        };
        let mut iter = sys::iov_iter::default();
        // SAFETY: `vector` describes `buffer`, and both outlive `iter`.
        unsafe { sys::iov_iter_kvec(&mut iter, is_source.into(), &vector, 1, buffer.len()) };
        action(&mut iter)
    }

    fn with_source<R>(buffer: &mut [u8], action: impl FnOnce(&mut IovIterSource<'_>) -> R) -> R {
        with_iter(buffer, true, |iter| {
            // SAFETY: `iter` is a source that only `action` uses, and it outlives the call.
            action(unsafe { IovIterSource::from_raw(iter) })
        })
    }

    fn copy_out(bytes: &Bytes, buffer: &mut [u8]) -> Result<usize> {
        with_iter(buffer, false, |iter| {
            // SAFETY: `iter` is a destination that only this copy uses, and it outlives the call.
            bytes.copy_to_iter(unsafe { IovIterDest::from_raw(iter) })
        })
    }

    #[test]
    fn appending_fills_each_chunk_before_the_next() -> Result {
        let expected = pattern(2 * CHUNK + 1)?;
        let mut bytes = Bytes::default();
        for part in expected.chunks(CHUNK - 1) {
            bytes.append(part, GFP_KERNEL)?;
        }
        assert!(holds(&bytes, &expected));
        assert_eq!(bytes.chunk_count(), 3);
        assert_eq!(bytes.capacity(), 3 * CHUNK);
        assert_eq!(bytes.spare_capacity(), CHUNK - 1);
        Ok(())
    }

    #[test]
    fn truncating_frees_the_chunks_past_the_end() -> Result {
        for (len, chunks) in [(2 * CHUNK, 2), (CHUNK + 1, 2), (CHUNK, 1), (0, 1)] {
            let mut bytes = bytes_of(3 * CHUNK)?;
            bytes.truncate(len);
            bytes.truncate(len + 1);
            assert!(holds(&bytes, &pattern(len)?));
            assert_eq!(bytes.chunk_count(), chunks);
        }
        Ok(())
    }

    #[test]
    fn a_short_memory_adds_no_uninitialised_bytes() -> Result {
        let source = bytes_of(CHUNK + 10)?;
        let mut whole = Bytes::default();
        whole.append_memory(&source, CHUNK + 10, GFP_KERNEL)?;
        assert!(holds(&whole, &pattern(CHUNK + 10)?));
        let mut cut = Bytes::default();
        assert_eq!(
            cut.append_memory(&source, CHUNK + 11, GFP_KERNEL),
            Err(EINVAL)
        );
        assert!(holds(&cut, &pattern(CHUNK)?));
        Ok(())
    }

    #[test]
    fn a_record_is_appended_whole_or_not_at_all() -> Result {
        let source = bytes_of(100)?;
        for start in [0, 1, CHUNK - 102, CHUNK - 101, CHUNK - 1] {
            let (mut bytes, mut expected) = (bytes_of(start)?, pattern(start)?);
            let too_long = bytes.append_record([7, 8], &source, 101, GFP_KERNEL);
            assert_eq!(too_long, Err(EINVAL));
            bytes.append_record([7, 8], &source, 100, GFP_KERNEL)?;
            expected.extend_from_slice(&[7, 8], GFP_KERNEL)?;
            expected.extend_from_slice(&pattern(100)?, GFP_KERNEL)?;
            assert!(holds(&bytes, &expected));
        }
        Ok(())
    }

    #[test]
    fn a_short_iterator_is_a_fault() -> Result {
        let mut bytes = Bytes::default();
        let appended = with_source(&mut pattern(150)?, |from| {
            bytes.append_from_iter(from, 151, 100)
        });
        assert_eq!(appended, Err(EFAULT));
        assert!(holds(&bytes, &pattern(100)?));
        Ok(())
    }

    #[test]
    fn the_atomic_append_refuses_a_kernel_iterator() -> Result {
        let mut bytes = bytes_of(5)?;
        let outcome = with_source(&mut [9; 4], |from| {
            (bytes.try_append_from_iter(from, 4), from.len())
        });
        assert_eq!(outcome, (false, 4));
        assert!(holds(&bytes, &pattern(5)?));
        Ok(())
    }

    #[test]
    fn a_copy_stops_at_the_shorter_end() -> Result {
        let bytes = bytes_of(CHUNK + 10)?;
        for room in [0, CHUNK, CHUNK + 9, CHUNK + 11] {
            let mut buffer = KVec::from_elem(0, room, GFP_KERNEL)?;
            let len = room.min(bytes.len());
            assert_eq!(copy_out(&bytes, &mut buffer), Ok(len));
            assert!(buffer.starts_with(&pattern(len)?));
        }
        Ok(())
    }
}
