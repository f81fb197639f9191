// SPDX-License-Identifier: GPL-2.0

//! Keeps a receive queue filled from a poller, which cannot wait for memory.
//!
//! A poller [`put`](RecvPool::put)s each used buffer in the pool and calls [`RecvPool::top_up`].
//! If that comes up short, the protocol wakes its connection, which allocates the rest where it
//! may sleep: see [`Protocol::missing_buffers`](crate::Protocol::missing_buffers).

use crate::chunk_pool::FreeChunks;
use crate::device::Device;
use crate::recv::RecvQueue;
use crate::recv_buffer::RecvBuffer;
use kernel::alloc::Flags;
use kernel::prelude::*;
use kernel_ext::bytes::{CHUNK, LARGE_CHUNK};

/// How a [`RecvBuffer`] is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecvLayout {
    head_len: usize,
    data_len: usize,
    chunk_len: usize,
}

impl RecvLayout {
    /// A head of 1 to [`CHUNK`] bytes, and `data_len` more, rounded up to whole chunks. Short
    /// messages can lie wholly in the head, with a `data_len` of 0.
    #[inline]
    pub const fn new(head_len: usize, data_len: usize) -> Self {
        Self {
            head_len,
            data_len,
            chunk_len: CHUNK,
        }
    }

    /// With chunks of [`LARGE_CHUNK`] bytes, as [`RecvBuffer::use_large_chunks`] describes.
    #[inline]
    pub const fn with_large_chunks(self) -> Self {
        Self {
            chunk_len: LARGE_CHUNK,
            ..self
        }
    }

    /// The room for data that was asked for.
    #[inline]
    pub const fn data_len(self) -> usize {
        self.data_len
    }

    /// The size of each chunk.
    #[inline]
    pub const fn chunk_len(self) -> usize {
        self.chunk_len
    }

    /// Allocates a buffer that is ready to be posted.
    pub fn build(self, device: &Device, flags: Flags) -> Result<RecvBuffer> {
        let flags = flags | __GFP_NOWARN;
        let mut buffer = self.build_head(device, flags)?;
        buffer.fill(self.data_len, flags)?;
        Ok(buffer)
    }

    fn build_head(self, device: &Device, flags: Flags) -> Result<RecvBuffer> {
        let mut buffer = RecvBuffer::new(device, self.head_len, 0, flags)?;
        if self.chunk_len == LARGE_CHUNK {
            buffer.use_large_chunks();
        }
        Ok(buffer)
    }
}

/// Used receive buffers on their way back to a [`RecvQueue`]. No method but `new` sleeps.
pub struct RecvPool {
    layout: RecvLayout,
    spare: KVec<RecvBuffer>,
    chunks_allocated: usize,
}

impl RecvPool {
    /// Makes an empty one that keeps up to `capacity` buffers.
    pub fn new(layout: RecvLayout, capacity: usize) -> Result<Self> {
        Ok(Self {
            layout,
            spare: KVec::with_capacity(capacity, GFP_KERNEL)?,
            chunks_allocated: 0,
        })
    }

    /// That of the buffers which it gives.
    #[inline]
    pub fn layout(&self) -> RecvLayout {
        self.layout
    }

    /// Changes the data of the buffers that it gives. A used buffer keeps its head.
    pub fn set_layout(&mut self, layout: RecvLayout) {
        self.layout = layout;
    }

    /// The buffers that it holds.
    #[inline]
    pub fn spare(&self) -> usize {
        self.spare.len()
    }

    /// Takes a buffer, which may lack chunks. A full pool frees it.
    #[inline]
    pub fn put(&mut self, buffer: RecvBuffer) {
        let _ = self.spare.push_within_capacity(buffer);
    }

    /// Frees all but `most` of its buffers.
    #[inline]
    pub fn truncate(&mut self, most: usize) {
        if self.spare.len() > most {
            self.spare.truncate(most);
        }
    }

    /// A buffer that is ready to be posted: a used one with its chunks replaced, or a new one.
    #[inline]
    pub fn get(&mut self, device: &Device) -> Result<RecvBuffer> {
        let mut free = self.free_chunks(device, 1)?;
        // SAFETY: `free` was taken for `device` and this layout.
        unsafe { self.get_with(device, &mut free) }
    }

    /// Takes the recycled chunks that the next `count` buffers lack.
    #[inline(always)]
    fn free_chunks(&self, device: &Device, count: usize) -> Result<FreeChunks> {
        let is_large = self.layout.chunk_len == LARGE_CHUNK;
        let each = self
            .layout
            .data_len
            .div_ceil(if is_large { LARGE_CHUNK } else { CHUNK });
        let held = self.spare.iter().rev().take(count).map(RecvBuffer::held);
        let lacking = held.fold(count.saturating_mul(each), usize::saturating_sub);
        Ok(FreeChunks::take(
            device.chunk_pool().shard(is_large)?,
            lacking,
        ))
    }

    /// # Safety
    ///
    /// `free` is from [`RecvPool::free_chunks`] for `device`, and the layout has not changed since.
    #[inline(always)]
    unsafe fn get_with(&mut self, device: &Device, free: &mut FreeChunks) -> Result<RecvBuffer> {
        let layout = self.layout;
        let flags = GFP_ATOMIC | __GFP_NOWARN;
        let mut buffer = match self.spare.pop() {
            Some(it) if it.chunk_len() == layout.chunk_len && it.device() == device => it,
            _ => layout.build_head(device, flags)?,
        };
        // SAFETY: `buffer` has `device` and the layout's chunks, as `free` has (caller's guarantee).
        self.chunks_allocated += unsafe { buffer.fill_from(free, layout.data_len, flags) }?;
        Ok(buffer)
    }

    /// Pushes `count` more buffers, for the caller to [`post`](RecvQueue::post). After an error, those
    /// that it had pushed are still to be posted.
    #[inline]
    pub fn push_onto(&mut self, queue: &mut RecvQueue, count: usize) -> Result {
        let mut free = self.free_chunks(queue.device(), count)?;
        for _ in 0..count {
            // SAFETY: `free` was taken for the queue's device and this layout.
            let buffer = unsafe { self.get_with(queue.device(), &mut free) }?;
            queue.push(buffer)?;
        }
        Ok(())
    }

    /// Fills `queue` to its capacity, and posts. Returns whether memory sufficed. A failure of the
    /// post itself is reported by the connection.
    #[must_use]
    pub fn top_up(&mut self, queue: &mut RecvQueue) -> bool {
        let is_full = self
            .push_onto(queue, queue.capacity() - queue.held())
            .is_ok();
        let _ = queue.post();
        is_full
    }

    /// What `queue` lacks of its capacity, for
    /// [`Protocol::missing_buffers`](crate::Protocol::missing_buffers).
    pub fn missing(&self, queue: &RecvQueue) -> (usize, RecvLayout) {
        (queue.capacity() - queue.held(), self.layout)
    }

    /// The chunks that it has allocated since the last call, for lack of recycled ones.
    #[inline]
    pub fn take_chunks_allocated(&mut self) -> usize {
        core::mem::take(&mut self.chunks_allocated)
    }
}
