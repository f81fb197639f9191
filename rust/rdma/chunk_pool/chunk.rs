// SPDX-License-Identifier: GPL-2.0

//! The owners of the pool's chunks: empty in a receive buffer, and with data alone or in a list.

use super::shard::{Entry, Shard};
use core::mem::ManuallyDrop;
use core::ops::Deref;
use kernel::alloc::Flags;
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel_ext::fifo::{Fifo, Node};
use kernel_ext::memory::Span;

/// # Safety
///
/// The first `entry.len` bytes of `entry` are written, and nothing changes them while it is borrowed.
#[inline]
unsafe fn bytes_of(entry: &Entry) -> &[u8] {
    // SAFETY: `entry` owns the memory, and the caller guarantees the rest.
    unsafe { core::slice::from_raw_parts(entry.address.as_ptr(), entry.len) }
}

/// A chunk whose bytes cannot be read. Dropping it frees it; [`EmptyChunk::recycle`] is cheaper.
pub(crate) struct EmptyChunk(Node<Entry>);

impl EmptyChunk {
    pub(crate) fn allocate(shard: &Arc<Shard>, flags: Flags) -> Result<Self> {
        Shard::allocate(shard, flags).map(Self)
    }

    /// Gives it back to the pool.
    pub(crate) fn recycle(self) {
        // SAFETY: It has no bytes to be read.
        drop(unsafe { self.filled(0) });
    }

    #[inline]
    pub(crate) fn address(&self) -> *const u8 {
        self.0.address.as_ptr()
    }

    pub(crate) fn span(&self) -> Span {
        Span {
            address: self.0.address.as_ptr() as usize,
            len: self.0.shard.chunk_len,
        }
    }

    /// The address of its lasting mapping, which holds while any `Device` of its pool lives.
    #[inline]
    pub(crate) fn dma(&self) -> Option<u64> {
        self.0.dma
    }

    /// Leaves it to the pool to end a mapping.
    ///
    /// # Safety
    ///
    /// `dma` maps all of it `FROM_DEVICE`, and needs no sync. The caller holds a `Device` of its pool.
    pub(crate) unsafe fn keep_mapping(&mut self, dma: u64, flags: Flags) -> Result {
        // SAFETY: The pool is closed only after its last `Device`, and the rest is guaranteed.
        unsafe { Shard::keep_mapping(&mut self.0, dma, flags) }
    }

    /// # Safety
    ///
    /// Its first `len` bytes are written, and the device has finished with it.
    #[inline]
    pub(crate) unsafe fn filled(mut self, len: usize) -> PoolChunk {
        self.0.len = len;
        // INVARIANT: The caller guarantees it.
        PoolChunk(ManuallyDrop::new(self.0))
    }
}

/// Free chunks for one refill, taken in one turn of their shard's lock. The rest go back on drop.
pub(crate) struct FreeChunks(Fifo<Entry>);

impl FreeChunks {
    /// Takes up to `count`.
    #[inline]
    pub(crate) fn take(shard: &Shard, count: usize) -> Self {
        match count {
            0 => Self(Fifo::new()),
            _ => Self(shard.with_free(|free| free.split_front(count))),
        }
    }

    #[inline]
    pub(crate) fn pop(&mut self) -> Option<EmptyChunk> {
        self.0.pop().map(EmptyChunk)
    }
}

impl Drop for FreeChunks {
    #[inline]
    fn drop(&mut self) {
        Shard::take_back(&mut self.0);
    }
}

/// Received bytes, in a chunk that goes back to its pool when it is dropped, in any context.
///
/// It does not hold its device, and stays readable after that has gone.
///
/// # Invariants
///
/// The first `len` bytes of its entry are written, and nothing changes them.
pub struct PoolChunk(ManuallyDrop<Node<Entry>>);

impl PoolChunk {
    /// A copy of as much of `bytes` as fits in a chunk of `shard`.
    pub(crate) fn copy_of(shard: &Arc<Shard>, bytes: &[u8], flags: Flags) -> Result<Self> {
        let chunk = match shard.with_free(Fifo::pop) {
            Some(entry) => EmptyChunk(entry),
            None => EmptyChunk::allocate(shard, flags)?,
        };
        let len = bytes.len().min(shard.chunk_len);
        // SAFETY: `chunk` owns `chunk_len` bytes, which no reference shows and no WR names.
        unsafe { (bytes.as_ptr()).copy_to_nonoverlapping(chunk.0.address.as_ptr(), len) };
        // SAFETY: The copy has written `len` bytes.
        Ok(unsafe { chunk.filled(len) })
    }

    /// The memory that it takes.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.0.shard.chunk_len
    }
}

impl Deref for PoolChunk {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: Its bytes are written and do not change (type invariant).
        unsafe { bytes_of(&self.0) }
    }
}

impl Drop for PoolChunk {
    #[inline]
    fn drop(&mut self) {
        let mut entries = Fifo::new();
        // SAFETY: `self.0` is not used again.
        entries.push(unsafe { ManuallyDrop::take(&mut self.0) });
        Shard::take_back(&mut entries);
    }
}

/// Received bytes in any number of chunks. Adding one allocates nothing, and they go back together.
///
/// # Invariants
///
/// Each entry is as that of a [`PoolChunk`].
#[derive(Default)]
pub struct ChunkList {
    entries: Fifo<Entry>,
    len: usize,
    capacity: usize,
}

impl ChunkList {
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

    /// The memory that its chunks take.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// The bytes of each chunk, in order.
    #[inline]
    pub fn chunks(&self) -> impl Iterator<Item = &[u8]> {
        // SAFETY: The bytes of each entry are written and do not change (type invariant).
        self.entries.iter().map(|entry| unsafe { bytes_of(entry) })
    }

    /// Adds a chunk at the end.
    #[inline]
    pub fn push(&mut self, chunk: PoolChunk) {
        // Bytes that are in memory cannot overflow these.
        self.len = self.len.wrapping_add(chunk.len());
        self.capacity = self.capacity.wrapping_add(chunk.capacity());
        let mut chunk = ManuallyDrop::new(chunk);
        // SAFETY: `chunk` is neither used again nor dropped.
        let entry = unsafe { ManuallyDrop::take(&mut chunk.0) };
        // INVARIANT: The entry is that of a `PoolChunk`.
        self.entries.push(entry);
    }

    /// Moves all of `other` to the end.
    pub(crate) fn append(&mut self, mut other: Self) {
        while let Some(entry) = other.entries.pop() {
            // INVARIANT: The entry is as that of a `PoolChunk` (invariant of `other`).
            self.push(PoolChunk(ManuallyDrop::new(entry)));
        }
    }
}

impl Drop for ChunkList {
    #[inline]
    fn drop(&mut self) {
        Shard::take_back(&mut self.entries);
    }
}
