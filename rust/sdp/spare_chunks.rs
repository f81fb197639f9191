// SPDX-License-Identifier: GPL-2.0

//! The large chunks of segments that have been sent, for the next writes. A new one would have to be
//! found and, on a distribution's kernel, zeroed.
//!
//! They stay within the memory that the socket has reserved for sending, and are freed when a tick
//! gives that back. They never pass to another socket.

use crate::rx_pool::MAX_PAYLOAD;
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel_ext::bytes::{Bytes, LARGE_CHUNK};
use kernel_ext::chunk::Chunk;

/// Their list then still fits in a page.
const MAX_SPARES: usize = 128;

/// Those for one segment.
pub(crate) type Taken = [Option<Chunk>; MAX_PAYLOAD / LARGE_CHUNK];

#[derive(Default)]
pub(crate) struct SpareChunks(KVec<Chunk>);

impl SpareChunks {
    #[inline]
    pub(crate) fn keep(&mut self, bytes: &mut Bytes) {
        bytes.drain_chunks(|chunk| {
            if chunk.capacity() == LARGE_CHUNK && self.0.len() < MAX_SPARES {
                // If there is no memory to list it, it is freed.
                let _ = self.0.push(chunk, GFP_ATOMIC | __GFP_NOWARN);
            }
        });
    }

    /// The same for bytes that the send queue and the kept segments share, once both are done.
    #[inline]
    pub(crate) fn keep_shared(&mut self, bytes: Arc<Bytes>) {
        if let Some(mut bytes) = Arc::into_unique_or_drop(bytes) {
            self.keep(&mut bytes);
        }
    }

    /// Takes those for `len` more bytes, and frees all others that do not fit in `room`.
    #[inline]
    pub(crate) fn take(&mut self, len: usize, room: usize) -> Taken {
        let wanted = len.div_ceil(LARGE_CHUNK);
        let taken = core::array::from_fn(|index| (index < wanted).then(|| self.0.pop()).flatten());
        if self.0.len() > room / LARGE_CHUNK {
            self.0.truncate(room / LARGE_CHUNK);
        }
        taken
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
