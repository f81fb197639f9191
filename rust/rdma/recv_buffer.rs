// SPDX-License-Identifier: GPL-2.0

//! The buffer of one receive WR: a head, and then data in chunks that can be taken without a copy.
//!
//! Wraps `struct ib_recv_wr`, with one SGE for the head and one for each chunk. On a device with one
//! receive SGE, all the data lies behind the head instead, and has to be copied.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use crate::chunk_pool::{ChunkList, EmptyChunk, FreeChunks, PoolChunk};
use crate::device::Device;
use crate::dma::{self, EMPTY_SGE, FROM_DEVICE};
use crate::testing::{Object, Step};
use kernel::alloc::Flags;
use kernel::prelude::*;
use kernel_ext::bytes::{CHUNK, LARGE_CHUNK};
use kernel_ext::chunk::Chunk;
use kernel_ext::memory::Span;

const MAX_CHUNKS: usize = 8;

/// # Invariants
///
/// - `head` has length 0, so none of its bytes can be read through it.
/// - The first SGE is for `head`, and the others are for `chunks`, which are from the pool of
///   `device`. An SGE that has a length maps all of its part `FROM_DEVICE`.
/// - `held` counts the `chunks`, and there is none from `used` on.
/// - If `is_whole`, each SGE that the WR names has a length.
struct Parts {
    wr: sys::ib_recv_wr,
    sges: [sys::ib_sge; 1 + MAX_CHUNKS],
    /// On a device with one receive SGE, the data follows the head in here.
    head: Chunk,
    head_len: usize,
    chunks: [Option<EmptyChunk>; MAX_CHUNKS],
    /// The base 2 logarithm of the size of each chunk.
    chunk_shift: u8,
    /// How many of `chunks` are there.
    held: u8,
    /// The chunks that the WR names.
    used: usize,
    is_whole: bool,
    /// A fill has failed, and may have left chunks that are not mapped.
    has_unmapped: bool,
    /// Some mapping that it has had needs syncs.
    needs_sync: bool,
    device: Device,
}

/// An empty receive buffer, mapped for one device.
///
/// It has a *head* for the protocol's header, and then *chunks* for the data. Its bytes cannot be seen
/// until it has been through a [`RecvQueue`](crate::RecvQueue), and comes back as a [`Received`].
#[doc(alias = "ib_recv_wr")]
pub struct RecvBuffer(KBox<Parts>);

// SAFETY: The pointers in `wr` are set and used only by the queue that owns the buffer.
unsafe impl Send for RecvBuffer {}

impl Parts {
    #[inline]
    fn chunk_len(&self) -> usize {
        1 << (self.chunk_shift % 32)
    }

    /// The chunks that `len` bytes fill, and the bytes left over.
    #[inline]
    fn divide(&self, len: usize) -> (usize, usize) {
        (len >> (self.chunk_shift % 32), len & (self.chunk_len() - 1))
    }

    /// The chunks that are needed for `data_len` bytes.
    #[inline]
    fn count_for(&self, data_len: usize) -> usize {
        let (full, rest) = self.divide(data_len);
        full.min(MAX_CHUNKS + 1) + usize::from(rest != 0)
    }

    /// Replaces the first part by one of `len` bytes.
    fn allocate_head(&mut self, len: usize, flags: Flags) -> Result {
        self.is_whole = false;
        self.release_head();
        self.head = Chunk::with_capacity(len, flags)?;
        let span = Span {
            address: self.head.as_ptr() as usize,
            len,
        };
        // SAFETY: A `Chunk` is in the linear map, and `release_head` unmaps it before it is freed.
        self.sges[0] = unsafe { dma::map(&self.device, span, FROM_DEVICE) }?;
        self.needs_sync |= dma::needs_sync(&self.device, &self.sges[0]);
        Ok(())
    }

    fn release_head(&mut self) {
        let sge = core::mem::replace(&mut self.sges[0], EMPTY_SGE);
        if sge.length != 0 {
            // SAFETY: `sge` has a length, so it is mapped (type invariant). A posted buffer is owned
            // by its queue, so the device is not using this one.
            unsafe { dma::unmap(&self.device, &sge, FROM_DEVICE) };
        }
        self.head = Chunk::new();
    }

    /// Takes a chunk out, and ends its mapping unless that is the pool's.
    #[inline(always)]
    fn release(&mut self, index: usize) -> Option<EmptyChunk> {
        let chunk = self.chunks.get_mut(index)?.take()?;
        let sge = self.sges.get_mut(1 + index)?;
        if chunk.dma().is_none() && sge.length != 0 {
            // SAFETY: `sge` has a length, so it is mapped (type invariant). A posted buffer is owned
            // by its queue, so the device is not using this one.
            unsafe { dma::unmap(&self.device, sge, FROM_DEVICE) };
        }
        sge.length = 0;
        self.held = self.held.wrapping_sub(1);
        self.is_whole = false;
        Some(chunk)
    }

    /// Gives the chunks from `first` on back to the pool.
    fn recycle_from(&mut self, first: usize) {
        for index in first..MAX_CHUNKS {
            if let Some(chunk) = self.release(index) {
                chunk.recycle();
            }
        }
    }

    /// Replaces missing chunks by `free` ones. Returns whether there were enough, all mapped.
    #[inline(always)]
    fn reuse_chunks(&mut self, free: &mut FreeChunks) -> bool {
        let (length, lkey) = (self.chunk_len() as u32, self.device.local_dma_lkey());
        let [_, sges @ ..] = &mut self.sges;
        let mut are_mapped = true;
        for (place, sge) in self.chunks.iter_mut().zip(sges) {
            if usize::from(self.held) >= self.used {
                break;
            }
            if place.is_some() {
                continue;
            }
            let Some(chunk) = free.pop() else {
                return false;
            };
            match chunk.dma() {
                // INVARIANT: The pool's mapping lasts while `self.device` does.
                Some(addr) => *sge = sys::ib_sge { addr, length, lkey },
                None => are_mapped = false,
            }
            core::mem::forget(place.replace(chunk));
            self.held = self.held.wrapping_add(1);
        }
        are_mapped
    }

    /// Allocates and maps what [`Parts::reuse_chunks`] has left. Returns how many chunks are new.
    #[inline(never)]
    fn complete_chunks(&mut self, flags: Flags) -> Result<usize> {
        let is_large = self.chunk_len() == LARGE_CHUNK;
        let shard = self.device.chunk_pool().shard(is_large)?;
        let [_, sges @ ..] = &mut self.sges;
        let mut allocated = 0;
        let places = self.chunks.iter_mut().zip(sges).take(self.used);
        for (place, sge) in places.filter(|(_, sge)| sge.length == 0) {
            let chunk = match place {
                Some(chunk) => chunk,
                None => {
                    let chunk = EmptyChunk::allocate(shard, flags)?;
                    allocated += 1;
                    self.held += 1;
                    place.insert(chunk)
                }
            };
            // SAFETY: A chunk is in the linear map, and `release` or the pool unmaps it before it
            // is freed.
            *sge = unsafe { dma::map(&self.device, chunk.span(), FROM_DEVICE) }?;
            if dma::needs_sync(&self.device, sge) {
                self.needs_sync = true;
            } else {
                // If this fails, `release` ends the mapping.
                // SAFETY: `sge` has just mapped all of `chunk`, on `self.device`.
                let _ = unsafe { chunk.keep_mapping(sge.addr, flags) };
            }
        }
        Ok(allocated)
    }

    /// [`RecvBuffer::fill`] on a device with one receive SGE.
    fn fill_one_piece(&mut self, chunks: usize, flags: Flags) -> Result<usize> {
        let len = self.head_len + chunks * self.chunk_len();
        let is_new = self.sges[0].length as usize != len;
        if is_new {
            Step::Refill.check()?;
            self.allocate_head(len, flags)?;
        }
        // INVARIANT: The WR names only the first SGE.
        self.is_whole = true;
        Ok(chunks * usize::from(is_new))
    }

    /// The live mappings that a SEND with `data_len` bytes of data has written to.
    fn touched(&self, data_len: usize) -> impl Iterator<Item = &sys::ib_sge> {
        let sges = self.sges.iter().take(1 + self.count_for(data_len));
        sges.filter(|sge| sge.length != 0)
    }
}

impl Drop for Parts {
    fn drop(&mut self) {
        self.release_head();
        self.recycle_from(0);
        Object::RecvBuffer.count(-1);
    }
}

impl RecvBuffer {
    /// The most data that a buffer of ordinary chunks can have after its head.
    pub const MAX_DATA: usize = MAX_CHUNKS * CHUNK;

    /// Allocates a buffer with a head of 1 to [`CHUNK`] bytes, and room for `data_len` more, rounded up to
    /// whole chunks.
    pub fn new(device: &Device, head_len: usize, data_len: usize, flags: Flags) -> Result<Self> {
        if head_len == 0 || head_len > CHUNK {
            return Err(EINVAL);
        }
        Step::Refill.check()?;
        Object::RecvBuffer.count(1);
        // INVARIANT: `head` is empty, and each SGE has length 0.
        let parts = Parts {
            // SAFETY: An `ib_recv_wr` of zeroes is a WR with no SGEs.
            wr: unsafe { core::mem::zeroed() },
            sges: [EMPTY_SGE; 1 + MAX_CHUNKS],
            head: Chunk::new(),
            head_len,
            chunks: [const { None }; MAX_CHUNKS],
            chunk_shift: CHUNK.ilog2() as u8,
            held: 0,
            used: 0,
            is_whole: false,
            has_unmapped: false,
            needs_sync: false,
            device: device.clone(),
        };
        let mut buffer = Self(KBox::new(parts, flags)?);
        buffer.0.allocate_head(head_len, flags)?;
        buffer.fill(data_len, flags)?;
        Ok(buffer)
    }

    /// The SGEs of a buffer for `data_len` bytes of data.
    #[inline]
    pub(crate) fn num_sge_for(data_len: usize) -> usize {
        1 + data_len.div_ceil(CHUNK).min(1 + MAX_CHUNKS)
    }

    /// Has [`RecvBuffer::fill`] give it chunks of [`LARGE_CHUNK`] bytes from now on. A device takes
    /// those in fewer steps, but while memory is fragmented they cannot be had.
    pub fn use_large_chunks(&mut self) {
        let parts = &mut *self.0;
        if parts.chunk_len() != LARGE_CHUNK {
            parts.recycle_from(0);
            parts.chunk_shift = LARGE_CHUNK.ilog2() as u8;
            parts.is_whole = false;
        }
    }

    /// The size of its chunks.
    #[inline]
    pub fn chunk_len(&self) -> usize {
        self.0.chunk_len()
    }

    /// Makes the buffer ready to be posted, with room for `data_len` bytes in chunks. It replaces the
    /// chunks that were taken, and returns how many it had to allocate for lack of recycled ones.
    #[inline]
    pub fn fill(&mut self, data_len: usize, flags: Flags) -> Result<usize> {
        let parts = &*self.0;
        let shard = parts
            .device
            .chunk_pool()
            .shard(parts.chunk_len() == LARGE_CHUNK)?;
        let lacking = parts.count_for(data_len).saturating_sub(self.held());
        let mut free = FreeChunks::take(shard, lacking);
        // SAFETY: `free` is from its device's pool, and has its size of chunk.
        unsafe { self.fill_from(&mut free, data_len, flags) }
    }

    /// How many chunks it has.
    #[inline]
    pub(crate) fn held(&self) -> usize {
        self.0.held.into()
    }

    #[inline]
    pub(crate) fn device(&self) -> &Device {
        &self.0.device
    }

    /// As [`RecvBuffer::fill`], with the chunks of `free` first.
    ///
    /// # Safety
    ///
    /// Those are from the pool of its device, and have its size of chunk.
    #[inline(always)]
    pub(crate) unsafe fn fill_from(
        &mut self,
        free: &mut FreeChunks,
        data_len: usize,
        flags: Flags,
    ) -> Result<usize> {
        let parts = &mut *self.0;
        let wanted = parts.count_for(data_len);
        if parts.is_whole && parts.used == wanted {
            return Ok(0);
        }
        if wanted > MAX_CHUNKS {
            return Err(EMSGSIZE);
        }
        if parts.device.attr().max_recv_sge == 1 {
            return parts.fill_one_piece(wanted, flags);
        }
        Step::Refill.check()?;
        parts.is_whole = false;
        if wanted < parts.used {
            parts.recycle_from(wanted);
        }
        parts.used = wanted;
        let is_mapped = parts.reuse_chunks(free);
        let mut allocated = 0;
        if !is_mapped || parts.has_unmapped {
            parts.has_unmapped = true;
            allocated = parts.complete_chunks(flags)?;
            parts.has_unmapped = false;
        }
        // INVARIANT: One of the two calls has found or made each mapping.
        parts.is_whole = true;
        Ok(allocated)
    }

    /// Its WR, not yet chained, if it has all its chunks and is mapped for `device`.
    #[inline]
    pub(crate) fn wr(&mut self, wr_id: usize, device: &Device) -> Option<*mut sys::ib_recv_wr> {
        let parts = &mut *self.0;
        if !parts.is_whole || parts.device != *device {
            return None;
        }
        parts.wr.next = core::ptr::null_mut();
        parts.wr.sg_list = parts.sges.as_mut_ptr();
        parts.wr.num_sge = parts.used as c_int + 1;
        // SAFETY: The union is 64 bits wide, and `wr_id` is one of its members.
        unsafe {
            (&raw mut parts.wr.__bindgen_anon_1)
                .cast::<u64>()
                .write(wr_id as u64)
        };
        Some(&raw mut parts.wr)
    }
}

/// A SEND that has been received, cut to the length that its WC reported.
///
/// Read its [head](Received::head) and its data, or [take](Received::take_chunk) whole chunks. Then
/// [`Received::into_buffer`] gives the buffer back, to be posted again.
///
/// # Invariants
///
/// The device has finished with the buffer. It has written the first `head_len` bytes of the head,
/// and `data_len` more: in the chunks, or behind the head if the WR named no chunk.
pub struct Received {
    buffer: RecvBuffer,
    head_len: usize,
    data_len: usize,
    _counted: OwnedByCpu,
}

/// Lets a test build count the buffers that were synced for the CPU and not given back.
struct OwnedByCpu;

impl Drop for OwnedByCpu {
    #[inline]
    fn drop(&mut self) {
        Object::DmaOwnedByCpu.count(-1);
    }
}

impl Received {
    /// # Safety
    ///
    /// The WR of `buffer` has completed with success, and a `byte_len` of `len`.
    #[inline]
    pub(crate) unsafe fn new(buffer: RecvBuffer, len: usize) -> Self {
        let parts = &*buffer.0;
        let head_len = len.min(parts.head_len);
        let room = match parts.used {
            0 => parts.sges[0].length as usize - parts.head_len,
            chunks => chunks << (parts.chunk_shift % 32),
        };
        let data_len = (len - head_len).min(room);
        if parts.needs_sync {
            for sge in parts.touched(data_len) {
                // SAFETY: `sge` has a length, so it is mapped (invariant of `Parts`).
                unsafe { dma::sync_for_cpu(&parts.device, sge, FROM_DEVICE) };
            }
        }
        Object::DmaOwnedByCpu.count(1);
        // INVARIANT: The device has written the first `len` bytes (caller's guarantee).
        Self {
            buffer,
            head_len,
            data_len,
            _counted: OwnedByCpu,
        }
    }

    /// The start of the SEND: the whole head, unless the SEND is shorter than that.
    #[inline]
    pub fn head(&self) -> &[u8] {
        // SAFETY: The first `head_len` bytes of the head are written, and the device has finished
        // with them (type invariant).
        unsafe { core::slice::from_raw_parts(self.buffer.0.head.as_ptr(), self.head_len) }
    }

    /// The length of what follows the head.
    #[inline]
    pub fn data_len(&self) -> usize {
        self.data_len
    }

    /// The size of its chunks.
    #[inline]
    pub fn chunk_len(&self) -> usize {
        self.buffer.0.chunk_len()
    }

    /// The bytes of all the chunks that its buffer was posted with.
    #[inline]
    pub fn room(&self) -> usize {
        self.buffer.0.used * self.chunk_len()
    }

    /// The data from `offset` to the end of its chunk. It is empty past the end, or if that chunk has
    /// been taken.
    #[inline]
    pub fn data_from(&self, offset: usize) -> &[u8] {
        let parts = &*self.buffer.0;
        let Some(rest @ 1..) = self.data_len.checked_sub(offset) else {
            return &[];
        };
        let (index, start) = parts.divide(offset);
        let (address, len) = match parts.chunks.get(index) {
            Some(Some(chunk)) => (
                chunk.address().wrapping_add(start),
                rest.min(parts.chunk_len() - start),
            ),
            _ if self.has_chunks() => return &[],
            _ => (
                parts.head.as_ptr().wrapping_add(self.head_len + offset),
                rest,
            ),
        };
        // SAFETY: These `len` bytes lie within the data, which the device has written and finished
        // with (type invariant).
        unsafe { core::slice::from_raw_parts(address, len) }
    }

    /// The `N` bytes of data at `offset`, if there are that many.
    #[inline]
    pub fn read<const N: usize>(&self, offset: usize) -> Option<[u8; N]> {
        let first = self.data_from(offset);
        if let Some(bytes) = first.first_chunk() {
            return Some(*bytes);
        }
        let mut bytes = [0; N];
        for (at, byte) in bytes.iter_mut().enumerate() {
            *byte = *self.data_from(offset.checked_add(at)?).first()?;
        }
        Some(bytes)
    }

    /// Whether [`Received::take_chunk`] can succeed. On a device with one receive SGE it cannot.
    #[inline]
    pub fn has_chunks(&self) -> bool {
        self.buffer.0.used != 0
    }

    /// Takes the chunk that starts at `offset` in the data.
    #[inline(always)]
    pub fn take_chunk(&mut self, offset: usize) -> Option<PoolChunk> {
        let (index, start) = self.buffer.0.divide(offset);
        let len = self.data_len.saturating_sub(offset).min(self.chunk_len());
        if len == 0 || start != 0 {
            return None;
        }
        let chunk = self.buffer.0.release(index)?;
        // SAFETY: The first `len` bytes of `chunk` lie within the data, so they are written, and the
        // device has finished with them (type invariant).
        Some(unsafe { chunk.filled(len) })
    }

    /// Moves the chunks that it still has to the end of `list`. On a device with one receive SGE it
    /// copies the data instead. Only that can fail, and it then changes nothing.
    #[inline(always)]
    pub fn take_data(&mut self, list: &mut ChunkList, flags: Flags) -> Result {
        if !self.has_chunks() {
            return self.copy_data(list, flags);
        }
        let parts = &mut *self.buffer.0;
        let mut rest = self.data_len;
        for index in 0..MAX_CHUNKS {
            let len = rest.min(parts.chunk_len());
            if len == 0 {
                break;
            }
            if let Some(chunk) = parts.release(index) {
                // SAFETY: The first `len` bytes of `chunk` lie within the data, so they are written,
                // and the device has finished with them (type invariant).
                list.push(unsafe { chunk.filled(len) });
            }
            rest -= len;
        }
        Ok(())
    }

    #[inline(never)]
    fn copy_data(&self, list: &mut ChunkList, flags: Flags) -> Result {
        let shard = self.buffer.0.device.chunk_pool().shard(false)?;
        let mut copies = ChunkList::default();
        for piece in self.data_from(0).chunks(CHUNK) {
            copies.push(PoolChunk::copy_of(shard, piece, flags)?);
        }
        list.append(copies);
        Ok(())
    }

    /// The buffer, to be posted again. If a chunk was taken it needs [`RecvBuffer::fill`] first.
    #[inline]
    pub fn into_buffer(self) -> RecvBuffer {
        let parts = &*self.buffer.0;
        if parts.needs_sync {
            for sge in parts.touched(self.data_len) {
                // SAFETY: `sge` has a length, so it is mapped (invariant of `Parts`).
                unsafe { dma::sync_for_device(&parts.device, sge, FROM_DEVICE) };
            }
        }
        self.buffer
    }
}
