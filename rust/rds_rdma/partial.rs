// SPDX-License-Identifier: GPL-2.0

//! The payload of a message whose fragments are arriving.

use kernel::alloc::Flags;
use kernel::prelude::*;
use kernel_ext::bytes::{Bytes, CHUNK};
use kernel_ext::chunk::Chunk;
use rdma_ulp::Received;
use rds_proto::COPY_LIMIT;

/// A longer list of chunks would need contiguous pages.
const CHUNKS_IN_A_PART: usize = CHUNK / size_of::<Chunk>();

/// How the receive poller allocates.
#[inline]
pub(crate) fn gfp_atomic() -> Flags {
    GFP_ATOMIC | __GFP_NOWARN
}

/// A whole payload.
pub(crate) enum Parts {
    One(Bytes),
    Several(KVec<Bytes>),
}

#[derive(Default)]
pub(crate) struct Partial {
    /// The parts of a long message that are full.
    earlier: KVec<Bytes>,
    last: Bytes,
    /// The bytes allocated for all parts.
    memory: usize,
}

impl Partial {
    #[inline]
    pub(crate) fn memory(&self) -> usize {
        self.memory
    }

    /// Takes the full chunks out of `frame`, and copies the short ones. So an unread message holds
    /// nothing of the device's, and little more memory than its length.
    #[inline]
    pub(crate) fn gather(&mut self, frame: &mut Received, message_len: usize) -> Result {
        if self.memory == 0 {
            self.reserve(frame, message_len)?;
        }
        let mut offset = 0;
        while offset < frame.data_len() {
            let chunk = match frame.data_from(offset).len() {
                len @ 1..=COPY_LIMIT => frame.copy(offset, len, gfp_atomic())?,
                _ => frame.take_chunk(offset).ok_or(EINVAL)?,
            };
            offset += chunk.len();
            self.memory += chunk.capacity();
            if self.last.chunk_count() == CHUNKS_IN_A_PART {
                self.begin_part()?;
            }
            self.last.push_chunk(chunk, gfp_atomic())?;
        }
        Ok(())
    }

    /// Sizes the list of chunks for a message whose first frame is `first`.
    #[inline]
    fn reserve(&mut self, first: &Received, message_len: usize) -> Result {
        let mut chunks = message_len.div_ceil(CHUNK);
        if first.data_from(0).len() <= COPY_LIMIT {
            // The buffers have a lead, which makes one more chunk of each frame.
            chunks += message_len.div_ceil(first.data_len().max(1));
        }
        self.last
            .reserve_chunks(chunks.min(CHUNKS_IN_A_PART), gfp_atomic())
    }

    #[cold]
    fn begin_part(&mut self) -> Result {
        let full = core::mem::take(&mut self.last);
        self.earlier.push(full, gfp_atomic())?;
        self.last.reserve_chunks(CHUNKS_IN_A_PART, gfp_atomic())
    }

    #[inline]
    pub(crate) fn finish(mut self) -> Result<Parts> {
        if self.earlier.is_empty() {
            return Ok(Parts::One(self.last));
        }
        self.earlier.push(self.last, gfp_atomic())?;
        Ok(Parts::Several(self.earlier))
    }
}
