// SPDX-License-Identifier: GPL-2.0

//! A small buffer for each slot of a send queue, into which the head of a SEND is copied. The
//! buffers stay mapped, so a short SEND needs no DMA mapping of its own.

use crate::device::Device;
use crate::dma::{self, TO_DEVICE};
use kernel::prelude::*;
use kernel_ext::bytes::CHUNK;
use kernel_ext::memory::Span;

/// The most bytes in the head of a SEND, which is the part that is copied.
pub const HEAD_CAPACITY: usize = 192;
const HEADS_PER_CHUNK: usize = CHUNK / HEAD_CAPACITY;

/// # Invariants
///
/// Each chunk is mapped `TO_DEVICE` on `device` by the SGE beside it.
pub(super) struct Heads {
    chunks: KVec<(KVec<u8>, sys::ib_sge)>,
    needs_sync: bool,
    device: Device,
}

impl Heads {
    pub(super) fn new(device: &Device, slots: usize) -> Result<Self> {
        let count = slots.div_ceil(HEADS_PER_CHUNK);
        let mut heads = Self {
            chunks: KVec::with_capacity(count, GFP_KERNEL)?,
            needs_sync: false,
            device: device.clone(),
        };
        for _ in 0..count {
            let chunk = KVec::from_elem(0, CHUNK, GFP_KERNEL)?;
            let span = Span {
                address: chunk.as_ptr() as usize,
                len: CHUNK,
            };
            // SAFETY: `chunk` is from `kmalloc`, so it is in the linear map. `drop` unmaps it before
            // it is freed.
            let sge = unsafe { dma::map(device, span, TO_DEVICE) }?;
            heads.needs_sync |= dma::needs_sync(device, &sge);
            // INVARIANT: `sge` has just mapped `chunk`.
            heads.chunks.push_within_capacity((chunk, sge))?;
        }
        Ok(heads)
    }

    /// Has `write` fill the first `len` bytes of a free slot's head, and returns their SGE.
    #[inline(always)]
    pub(super) fn write(
        &mut self,
        slot: usize,
        len: usize,
        inline: bool,
        write: impl FnOnce(&mut [u8]),
    ) -> Option<sys::ib_sge> {
        if len == 0 || len > HEAD_CAPACITY {
            return None;
        }
        let (chunk, mapping) = self.chunks.get_mut(slot / HEADS_PER_CHUNK)?;
        let offset = slot % HEADS_PER_CHUNK * HEAD_CAPACITY;
        let head = chunk.get_mut(offset..offset + len)?;
        write(head);
        let mut sge = sys::ib_sge {
            addr: mapping.addr + offset as u64,
            length: len as u32,
            lkey: mapping.lkey,
        };
        if inline {
            // The driver copies inline data with the CPU, so it takes a CPU address.
            sge.addr = head.as_ptr() as u64;
        } else if self.needs_sync {
            // SAFETY: `sge` lies within the mapping of `chunk` (type invariant).
            unsafe { dma::sync_for_device(&self.device, &sge, TO_DEVICE) };
        }
        Some(sge)
    }
}

impl Drop for Heads {
    fn drop(&mut self) {
        for (_, sge) in &self.chunks {
            // SAFETY: `sge` is mapped (type invariant). The device has finished with it, since a
            // queue's ring outlives its QP.
            unsafe { dma::unmap(&self.device, sge, TO_DEVICE) };
        }
    }
}
