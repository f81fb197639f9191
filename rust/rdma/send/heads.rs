// SPDX-License-Identifier: GPL-2.0

//! A small mapped buffer for each slot of a send queue.

use crate::dma::TO_DEVICE;
use crate::Device;
use kernel::prelude::*;
use kernel_ext::bytes::CHUNK;
use kernel_ext::memory::Span;

/// The most bytes that are copied into a frame.
pub const HEAD_CAPACITY: usize = 128;
const PER_CHUNK: usize = CHUNK / HEAD_CAPACITY;

/// # Invariants
///
/// Each chunk is mapped to `device` by the segment beside it.
pub(super) struct Heads {
    chunks: KVec<(KVec<u8>, sys::ib_sge)>,
    device: Device,
}

impl Heads {
    pub(super) fn new(device: &Device, slots: usize) -> Result<Self> {
        let count = slots.div_ceil(PER_CHUNK);
        let mut heads = Self {
            chunks: KVec::with_capacity(count, GFP_KERNEL)?,
            device: device.clone(),
        };
        for _ in 0..count {
            let chunk = KVec::from_elem(0, CHUNK, GFP_KERNEL)?;
            let span = Span {
                address: chunk.as_ptr() as usize,
                len: CHUNK,
            };
            // SAFETY: It is from `kmalloc`, and `drop` unmaps it before it is freed.
            let segment = unsafe { device.map(span, TO_DEVICE) }?;
            heads
                .chunks
                .push_within_capacity((chunk, segment))
                .map_err(|_| EINVAL)?;
        }
        Ok(heads)
    }

    /// Has `write` make `len` bytes in the head of a slot that is not in use, and describes them.
    #[inline(always)]
    pub(super) fn write(
        &mut self,
        slot: usize,
        len: usize,
        inline: bool,
        write: impl FnOnce(&mut [u8]),
    ) -> Option<sys::ib_sge> {
        let (chunk, mapping) = self
            .chunks
            .get_mut(slot / PER_CHUNK)
            .filter(|_| len <= HEAD_CAPACITY)?;
        let offset = slot % PER_CHUNK * HEAD_CAPACITY;
        let head = chunk.get_mut(offset..offset + len)?;
        write(head);
        let mut segment = sys::ib_sge {
            addr: mapping.addr + offset as u64,
            length: len as u32,
            lkey: mapping.lkey,
        };
        if inline {
            // The driver copies it with the CPU.
            segment.addr = head.as_ptr() as u64;
        } else {
            // SAFETY: It lies within the chunk's mapping.
            unsafe { self.device.sync_for_device(&segment, TO_DEVICE) };
        }
        Some(segment)
    }
}

impl Drop for Heads {
    fn drop(&mut self) {
        for (_, segment) in &self.chunks {
            // SAFETY: By the invariant it is mapped. A queue's ring outlives its queue pair.
            unsafe { self.device.unmap(segment, TO_DEVICE) };
        }
    }
}
