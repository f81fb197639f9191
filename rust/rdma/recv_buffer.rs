// SPDX-License-Identifier: GPL-2.0

//! A buffer for one received frame: a head, then data in chunks that can be taken without a copy.

use crate::dma::{FROM_DEVICE, NO_SEGMENT};
use crate::testing::{Object, Step};
use crate::Device;
use kernel::alloc::Flags;
use kernel::prelude::*;
use kernel_ext::bytes::{CHUNK, LARGE_CHUNK};
use kernel_ext::chunk::{self, Chunk};
use kernel_ext::memory::Span;

/// The head, and 8 chunks.
const PARTS: usize = 9;

/// # Invariants
///
/// Each of `parts` is empty. One that has capacity is mapped from the device by the segment of the
/// same index; the segment of any other has length 0.
struct Parts {
    request: sys::ib_recv_wr,
    segments: [sys::ib_sge; PARTS],
    parts: [Chunk; PARTS],
    /// The rest of the first part is the lead of the data.
    head_len: usize,
    /// The base 2 logarithm of the size of each other part.
    chunk_shift: u8,
    /// How many parts a receive may use.
    used: usize,
    /// Whether all of those are there.
    whole: bool,
    device: Device,
}

/// An empty receive buffer. Its bytes cannot be seen until it comes back as a [`Received`].
pub struct RecvBuffer(KBox<Parts>);

// SAFETY: The request's pointers are set and used only while a queue posts it.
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

    /// The parts that a frame with so much data beyond its lead needs.
    #[inline]
    fn count_for(&self, data_len: usize) -> usize {
        let (full, rest) = self.divide(data_len);
        1 + full.min(PARTS) + usize::from(rest != 0)
    }

    #[inline]
    fn allocate(&mut self, index: usize, len: usize, flags: Flags) -> Result {
        let (part, segment) = self
            .parts
            .get_mut(index)
            .zip(self.segments.get_mut(index))
            .ok_or(EMSGSIZE)?;
        // Buffers of one chunk are too few bytes to be worth the page allocator.
        let memory = match self.used > 2 {
            true => chunk::unpooled(len, flags)?,
            false => Chunk::with_capacity(len, flags)?,
        };
        let span = Span {
            address: memory.as_ptr() as usize,
            len,
        };
        // SAFETY: It is in the linear map, and `release` unmaps it before it can be freed.
        *segment = unsafe { self.device.map(span, FROM_DEVICE) }?;
        *part = memory;
        Ok(())
    }

    #[inline]
    fn release(&mut self, index: usize) -> Option<Chunk> {
        let segment = self
            .segments
            .get_mut(index)
            .filter(|segment| segment.length != 0)?;
        // SAFETY: By the invariant it is mapped, and a posted buffer is out of reach.
        unsafe { self.device.unmap(segment, FROM_DEVICE) };
        *segment = NO_SEGMENT;
        self.parts.get_mut(index).map(core::mem::take)
    }

    /// Each part that the first `len` bytes of a frame touch.
    #[inline]
    fn touched(&self, mut len: usize) -> impl Iterator<Item = &sys::ib_sge> {
        self.segments.iter().take_while(move |segment| {
            let touched = len != 0;
            len = len.saturating_sub(segment.length as usize);
            touched
        })
    }
}

impl Drop for Parts {
    fn drop(&mut self) {
        (0..PARTS).for_each(|index| drop(self.release(index)));
        Object::RecvBuffer.count(-1);
    }
}

impl RecvBuffer {
    /// The most data that a buffer of ordinary chunks can have after its head.
    pub const MAX_DATA: usize = (PARTS - 1) * CHUNK;

    /// Makes one with a head of 1 to [`CHUNK`] bytes, and room for `data_len` more, rounded up to
    /// whole chunks.
    pub fn new(device: &Device, head_len: usize, data_len: usize, flags: Flags) -> Result<Self> {
        Self::with_lead(device, head_len, 0, data_len, flags)
    }

    /// Makes one in which `lead` more bytes of data lie right behind the head, ahead of the chunks.
    /// A short frame is then one piece to the device, but the lead cannot be taken without a copy.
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
        let parts = Parts {
            // SAFETY: All zeroes is a request with no segments.
            request: unsafe { core::mem::zeroed() },
            segments: [NO_SEGMENT; PARTS],
            parts: [const { Chunk::new() }; PARTS],
            head_len,
            chunk_shift: CHUNK.ilog2() as u8,
            used: 1,
            whole: false,
            device: device.clone(),
        };
        let mut buffer = Self(KBox::new(parts, flags)?);
        buffer.0.allocate(0, head_len + lead, flags)?;
        buffer.fill(data_len, flags)?;
        Ok(buffer)
    }

    #[inline]
    pub(crate) fn spans_for(data_len: usize) -> usize {
        1 + data_len.div_ceil(CHUNK).min(PARTS)
    }

    /// Has [`RecvBuffer::fill`] give it chunks of [`LARGE_CHUNK`] bytes from now on. A device takes
    /// those in fewer steps, but while memory is fragmented they cannot be had.
    pub fn use_large_chunks(&mut self) {
        let parts = &mut *self.0;
        if parts.chunk_len() != LARGE_CHUNK {
            (1..PARTS).for_each(|index| drop(parts.release(index)));
            (parts.chunk_shift, parts.whole) = (LARGE_CHUNK.ilog2() as u8, false);
        }
    }

    /// The size of its chunks.
    #[inline]
    pub fn chunk_len(&self) -> usize {
        self.0.chunk_len()
    }

    /// Replaces chunks that were taken, and sets its room for data. Returns how many it allocated.
    #[inline]
    pub fn fill(&mut self, data_len: usize, flags: Flags) -> Result<usize> {
        let (wanted, parts, mut allocated) = (self.0.count_for(data_len), &mut *self.0, 0);
        if parts.whole && parts.used == wanted {
            return Ok(0);
        }
        Step::Refill.check()?;
        parts.whole = false;
        (wanted..parts.used).for_each(|index| drop(parts.release(index)));
        parts.used = wanted;
        for index in 1..wanted {
            if parts
                .segments
                .get(index)
                .is_none_or(|segment| segment.length == 0)
            {
                parts.allocate(index, parts.chunk_len(), flags)?;
                allocated += 1;
            }
        }
        parts.whole = true;
        Ok(allocated)
    }

    /// Its request, named `slot` and not yet chained, if it can be posted on `device`.
    #[inline]
    pub(crate) fn request(&mut self, slot: usize, device: &Device) -> Option<*mut sys::ib_recv_wr> {
        let parts = &mut *self.0;
        if !parts.whole || parts.device != *device {
            return None;
        }
        parts.request.next = core::ptr::null_mut();
        parts.request.sg_list = parts.segments.as_mut_ptr();
        parts.request.num_sge = parts.used as c_int;
        // SAFETY: The union is 64 bits, and this is its `wr_id`.
        unsafe {
            (&raw mut parts.request.__bindgen_anon_1)
                .cast::<u64>()
                .write(slot as u64)
        };
        Some(&raw mut parts.request)
    }
}

/// A received frame, cut to the length that the device reported.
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
    _lent: Lent,
}

struct Lent;

impl Drop for Lent {
    #[inline]
    fn drop(&mut self) {
        Object::DmaLent.count(-1);
    }
}

impl Received {
    /// # Safety
    ///
    /// The buffer's receive has completed with `len` bytes.
    #[inline]
    pub(crate) unsafe fn new(buffer: RecvBuffer, len: usize) -> Self {
        let parts = &*buffer.0;
        if !parts.device.maps_virtually() {
            for segment in parts.touched(len) {
                // SAFETY: A buffer is posted only when whole, so by its invariant this is mapped.
                unsafe { parts.device.sync_for_cpu(segment, FROM_DEVICE) };
            }
        }
        Object::DmaLent.count(1);
        let (head_len, first) = (len.min(parts.head_len), parts.segments[0].length as usize);
        let lead_len = len.min(first) - head_len;
        let data_len = match len.checked_sub(first) {
            None => lead_len,
            Some(rest) => lead_len + rest.min((parts.used - 1) * parts.chunk_len()),
        };
        Self {
            buffer,
            head_len,
            lead_len,
            data_len,
            _lent: Lent,
        }
    }

    /// The start of the frame: all of the head, unless the frame is shorter.
    #[inline]
    pub fn head(&self) -> &[u8] {
        // SAFETY: By the invariant these bytes are written, and nothing writes them now.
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
            // SAFETY: By the invariant these bytes are written, and nothing writes them now.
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

    /// Takes the chunk that starts at `offset` in the data. It then owes nothing to the device.
    #[inline]
    pub fn take_chunk(&mut self, offset: usize) -> Option<Chunk> {
        let (chunks, start) = self.buffer.0.divide(offset.checked_sub(self.lead_len)?);
        let len = self.data_len.saturating_sub(offset).min(self.chunk_len());
        if len == 0 || start != 0 {
            return None;
        }
        self.buffer.0.whole = false;
        let mut chunk = self.buffer.0.release(1 + chunks)?;
        // SAFETY: By the invariant these bytes are written.
        unsafe { chunk.inc_len(len) };
        Some(chunk)
    }

    /// The buffer, to be filled and posted again.
    #[inline]
    pub fn into_buffer(self) -> RecvBuffer {
        let parts = &*self.buffer.0;
        if !parts.device.maps_virtually() {
            let touched = parts.count_for(self.data_len - self.lead_len);
            let segments = parts.segments.iter().take(touched);
            for segment in segments.filter(|segment| segment.length != 0) {
                // SAFETY: By the buffer's invariant it is mapped.
                unsafe { parts.device.sync_for_device(segment, FROM_DEVICE) };
            }
        }
        self.buffer
    }
}
