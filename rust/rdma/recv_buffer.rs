// SPDX-License-Identifier: GPL-2.0

//! The buffer of one receive WR: a head, and then data in chunks that can be taken without a copy.
//!
//! Wraps `struct ib_recv_wr`, with one SGE for the head and one for each chunk. On a device with one
//! receive SGE, all the data lies behind the head instead, and has to be copied.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use crate::device::Device;
use crate::dma::{self, EMPTY_SGE, FROM_DEVICE};
use crate::testing::{Object, Step};
use kernel::alloc::Flags;
use kernel::prelude::*;
use kernel_ext::bytes::{CHUNK, LARGE_CHUNK};
use kernel_ext::chunk::{self, Chunk};
use kernel_ext::memory::Span;

/// The head, and 8 chunks.
const PARTS: usize = 9;

/// # Invariants
///
/// Each of `parts` has length 0, so none of its bytes can be read through it. A part that has capacity
/// is mapped `FROM_DEVICE` by the SGE of the same index. The SGE of any other part has length 0.
struct Parts {
    wr: sys::ib_recv_wr,
    sges: [sys::ib_sge; PARTS],
    parts: [Chunk; PARTS],
    /// The first part is the head, and then the lead: the first bytes of the data.
    head_len: usize,
    /// The lead that was asked for.
    lead: usize,
    /// The base 2 logarithm of the size of each other part.
    chunk_shift: u8,
    /// The parts that the WR names.
    used: usize,
    /// Whether all of those are allocated.
    is_whole: bool,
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

    /// The parts that are needed for `data_len` bytes beyond the lead.
    #[inline]
    fn count_for(&self, data_len: usize) -> usize {
        let (full, rest) = self.divide(data_len);
        1 + full.min(PARTS) + usize::from(rest != 0)
    }

    #[inline]
    fn allocate(&mut self, index: usize, len: usize, flags: Flags) -> Result {
        let (part, sge) = self
            .parts
            .get_mut(index)
            .zip(self.sges.get_mut(index))
            .ok_or(EMSGSIZE)?;
        // Buffers of one chunk are too few bytes to be worth the page allocator.
        let memory = if self.used > 2 {
            chunk::unpooled(len, flags)?
        } else {
            Chunk::with_capacity(len, flags)?
        };
        let span = Span {
            address: memory.as_ptr() as usize,
            len,
        };
        // SAFETY: A `Chunk` is in the linear map, and `release` unmaps it before it can be freed.
        *sge = unsafe { dma::map(&self.device, span, FROM_DEVICE) }?;
        *part = memory;
        Ok(())
    }

    /// Unmaps a part and takes it out, if it is allocated.
    #[inline]
    fn release(&mut self, index: usize) -> Option<Chunk> {
        let sge = self.sges.get_mut(index).filter(|sge| sge.length != 0)?;
        // SAFETY: `sge` has a length, so it is mapped (type invariant). A posted buffer is owned
        // by its queue, so the device is not using this one.
        unsafe { dma::unmap(&self.device, sge, FROM_DEVICE) };
        *sge = EMPTY_SGE;
        self.parts.get_mut(index).map(core::mem::take)
    }

    /// [`RecvBuffer::fill`] on a device with one receive SGE.
    fn fill_one_piece(&mut self, chunks: usize, flags: Flags) -> Result<usize> {
        let len = self.head_len + self.lead + chunks * self.chunk_len();
        let is_new = self.sges[0].length as usize != len;
        if is_new {
            Step::Refill.check()?;
            self.is_whole = false;
            self.release(0);
            self.allocate(0, len, flags)?;
        }
        self.is_whole = true;
        Ok(chunks * usize::from(is_new))
    }

    /// The SGEs that a SEND of `len` bytes has written to.
    #[inline]
    fn touched(&self, mut len: usize) -> impl Iterator<Item = &sys::ib_sge> {
        self.sges.iter().take_while(move |sge| {
            let touched = len != 0;
            len = len.saturating_sub(sge.length as usize);
            touched
        })
    }
}

impl Drop for Parts {
    fn drop(&mut self) {
        for index in 0..PARTS {
            self.release(index);
        }
        Object::RecvBuffer.count(-1);
    }
}

impl RecvBuffer {
    /// The most data that a buffer of ordinary chunks can have after its head.
    pub const MAX_DATA: usize = (PARTS - 1) * CHUNK;

    /// Allocates a buffer with a head of 1 to [`CHUNK`] bytes, and room for `data_len` more, rounded up to
    /// whole chunks.
    pub fn new(device: &Device, head_len: usize, data_len: usize, flags: Flags) -> Result<Self> {
        Self::with_lead(device, head_len, 0, data_len, flags)
    }

    /// Allocates a buffer whose first `lead` bytes of data lie right behind the head, ahead of the
    /// chunks. A short SEND then uses one SGE, but the lead cannot be taken without a copy.
    pub fn with_lead(
        device: &Device,
        head_len: usize,
        lead: usize,
        data_len: usize,
        flags: Flags,
    ) -> Result<Self> {
        if head_len == 0 || head_len.saturating_add(lead) > CHUNK {
            return Err(EINVAL);
        }
        Step::Refill.check()?;
        Object::RecvBuffer.count(1);
        // INVARIANT: No part has capacity yet, and each SGE has length 0.
        let parts = Parts {
            // SAFETY: An `ib_recv_wr` of zeroes is a WR with no SGEs.
            wr: unsafe { core::mem::zeroed() },
            sges: [EMPTY_SGE; PARTS],
            parts: [const { Chunk::new() }; PARTS],
            head_len,
            lead,
            chunk_shift: CHUNK.ilog2() as u8,
            used: 1,
            is_whole: false,
            device: device.clone(),
        };
        let mut buffer = Self(KBox::new(parts, flags)?);
        buffer.0.allocate(0, head_len + lead, flags)?;
        buffer.fill(data_len, flags)?;
        Ok(buffer)
    }

    /// The SGEs of a buffer for `data_len` bytes of data.
    #[inline]
    pub(crate) fn num_sge_for(data_len: usize) -> usize {
        1 + data_len.div_ceil(CHUNK).min(PARTS)
    }

    /// Has [`RecvBuffer::fill`] give it chunks of [`LARGE_CHUNK`] bytes from now on. A device takes
    /// those in fewer steps, but while memory is fragmented they cannot be had.
    pub fn use_large_chunks(&mut self) {
        let parts = &mut *self.0;
        if parts.chunk_len() != LARGE_CHUNK {
            for index in 1..PARTS {
                parts.release(index);
            }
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
    /// chunks that were taken, and returns how many it allocated.
    #[inline]
    pub fn fill(&mut self, data_len: usize, flags: Flags) -> Result<usize> {
        let parts = &mut *self.0;
        let wanted = parts.count_for(data_len);
        if parts.is_whole && parts.used == wanted {
            return Ok(0);
        }
        if parts.device.attr().max_recv_sge == 1 && wanted <= PARTS {
            return parts.fill_one_piece(wanted - 1, flags);
        }
        Step::Refill.check()?;
        parts.is_whole = false;
        for index in wanted..parts.used {
            parts.release(index);
        }
        parts.used = wanted;
        let mut allocated = 0;
        for index in 1..wanted {
            if parts.sges.get(index).is_none_or(|sge| sge.length == 0) {
                parts.allocate(index, parts.chunk_len(), flags)?;
                allocated += 1;
            }
        }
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
        parts.wr.num_sge = parts.used as c_int;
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
/// The device has finished with the buffer. It has written the first `head_len + lead_len` bytes of
/// the first part, and the first `data_len - lead_len` of the chunks.
pub struct Received {
    buffer: RecvBuffer,
    head_len: usize,
    lead_len: usize,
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
        if !parts.device.uses_virt_dma() {
            for sge in parts.touched(len) {
                // SAFETY: A buffer is posted only when whole, so `sge` is mapped (invariant of `Parts`).
                unsafe { dma::sync_for_cpu(&parts.device, sge, FROM_DEVICE) };
            }
        }
        Object::DmaOwnedByCpu.count(1);
        let head_len = len.min(parts.head_len);
        let first = parts.sges[0].length as usize;
        let lead_len = len.min(first) - head_len;
        let data_len = match len.checked_sub(first) {
            None => lead_len,
            Some(rest) => lead_len + rest.min((parts.used - 1) * parts.chunk_len()),
        };
        // INVARIANT: The device has written the first `len` bytes (caller's guarantee).
        Self {
            buffer,
            head_len,
            lead_len,
            data_len,
            _counted: OwnedByCpu,
        }
    }

    /// The start of the SEND: the whole head, unless the SEND is shorter than that.
    #[inline]
    pub fn head(&self) -> &[u8] {
        // SAFETY: The first `head_len` bytes of the first part are written, and the device has finished
        // with them (type invariant).
        unsafe { core::slice::from_raw_parts(self.buffer.0.parts[0].as_ptr(), self.head_len) }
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
        (self.buffer.0.used - 1) * self.chunk_len()
    }

    /// The data from `offset` to the end of the lead or of its chunk. It is empty past the end, or
    /// if that chunk has been taken.
    #[inline]
    pub fn data_from(&self, offset: usize) -> &[u8] {
        let (index, start, len) = match offset.checked_sub(self.lead_len) {
            None => (0, self.head_len + offset, self.lead_len - offset),
            Some(beyond) => {
                let (chunks, start) = self.buffer.0.divide(beyond);
                let rest = self.data_len.saturating_sub(offset);
                (1 + chunks, start, rest.min(self.chunk_len() - start))
            }
        };
        match self.buffer.0.parts.get(index) {
            // SAFETY: `start` and `len` lie within the data, which the device has written and finished
            // with (type invariant).
            Some(chunk) if chunk.capacity() != 0 => unsafe {
                core::slice::from_raw_parts(chunk.as_ptr().add(start), len)
            },
            _ => &[],
        }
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

    /// A copy of `len` bytes of data from `offset`, in an allocation of that size.
    #[inline]
    pub fn copy(&self, offset: usize, len: usize, flags: Flags) -> Result<Chunk> {
        let mut copy = Chunk::with_capacity(len, flags)?;
        while copy.len() < len {
            let piece = self.data_from(offset.saturating_add(copy.len()));
            let wanted = piece.get(..len - copy.len()).unwrap_or(piece);
            if wanted.is_empty() {
                return Err(EINVAL);
            }
            chunk::append(&mut copy, wanted)?;
        }
        Ok(copy)
    }

    /// Whether [`Received::take_chunk`] can succeed. On a device with one receive SGE it cannot.
    #[inline]
    pub fn has_chunks(&self) -> bool {
        self.buffer.0.used > 1
    }

    /// Takes the chunk that starts at `offset` in the data. It is unmapped, and holds no
    /// reference to the device.
    #[inline]
    pub fn take_chunk(&mut self, offset: usize) -> Option<Chunk> {
        let (chunks, start) = self.buffer.0.divide(offset.checked_sub(self.lead_len)?);
        let len = self.data_len.saturating_sub(offset).min(self.chunk_len());
        if len == 0 || start != 0 {
            return None;
        }
        self.buffer.0.is_whole = false;
        let mut chunk = self.buffer.0.release(1 + chunks)?;
        // SAFETY: The first `len` bytes of `chunk` lie within the data, so they are written (type
        // invariant).
        unsafe { chunk.inc_len(len) };
        Some(chunk)
    }

    /// The buffer, to be posted again. If a chunk was taken it needs [`RecvBuffer::fill`] first.
    #[inline]
    pub fn into_buffer(self) -> RecvBuffer {
        let parts = &*self.buffer.0;
        if !parts.device.uses_virt_dma() {
            let touched = parts.count_for(self.data_len - self.lead_len);
            let sges = parts.sges.iter().take(touched);
            for sge in sges.filter(|sge| sge.length != 0) {
                // SAFETY: `sge` has a length, so it is mapped (invariant of `Parts`).
                unsafe { dma::sync_for_device(&parts.device, sge, FROM_DEVICE) };
            }
        }
        self.buffer
    }
}
