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
pub(crate) enum Parts<'a> {
    One(&'a mut Bytes),
    Several(&'a mut KVec<Bytes>),
}

#[derive(Default)]
pub(crate) struct Partial {
    /// The parts of a long message that are full.
    earlier: KVec<Bytes>,
    last: Bytes,
    /// The bytes allocated for all parts.
    memory: usize,
    /// How much of the present frame has been taken.
    offset: usize,
}

impl Partial {
    #[inline]
    pub(crate) fn memory(&self) -> usize {
        self.memory
    }

    /// Takes the full chunks out of `frame`, and copies the short ones. So an unread message holds
    /// nothing of the device's, and little more memory than its length.
    ///
    /// After `ENOMEM` nothing is lost, and it must be called again for the same frame.
    #[inline]
    pub(crate) fn gather(&mut self, frame: &mut Received, message_len: usize) -> Result {
        if self.memory == 0 {
            self.reserve(frame, message_len)?;
        }
        while self.offset < frame.data_len() {
            // Make room first, as a chunk cannot go back into its frame.
            match self.last.chunk_count() {
                0 => {}
                CHUNKS_IN_A_PART => self.begin_part()?,
                _ => self.last.reserve_chunks(2, gfp_atomic())?,
            }
            let chunk = match frame.data_from(self.offset).len() {
                len @ 1..=COPY_LIMIT => frame.copy(self.offset, len, gfp_atomic())?,
                len if !frame.has_chunks() => {
                    frame.copy(self.offset, len.min(CHUNK), gfp_atomic())?
                }
                _ => frame.take_chunk(self.offset).ok_or(EINVAL)?,
            };
            self.offset += chunk.len();
            self.memory += chunk.capacity();
            self.last
                .push_chunk(chunk, gfp_atomic())
                .map_err(|_| EINVAL)?;
        }
        self.offset = 0;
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
        // One for the full part, and one for `parts` to add the last.
        self.earlier.reserve(2, gfp_atomic())?;
        let mut next = Bytes::default();
        next.reserve_chunks(CHUNKS_IN_A_PART, gfp_atomic())?;
        let full = core::mem::replace(&mut self.last, next);
        self.earlier.push_within_capacity(full).map_err(|_| EINVAL)
    }

    /// The payload, once the last fragment has been gathered. It allocates nothing.
    #[inline]
    pub(crate) fn parts(&mut self) -> Result<Parts<'_>> {
        if self.earlier.is_empty() {
            return Ok(Parts::One(&mut self.last));
        }
        if !self.last.is_empty() {
            let last = core::mem::take(&mut self.last);
            self.earlier
                .push_within_capacity(last)
                .map_err(|_| EINVAL)?;
        }
        Ok(Parts::Several(&mut self.earlier))
    }
}
