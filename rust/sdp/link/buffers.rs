// SPDX-License-Identifier: GPL-2.0

//! The receive buffers that are not posted, and what all of them cost.
//!
//! Once the peer has been promised a large size, buffers of that size must be posted however
//! fragmented memory becomes. So a reserve of them is made beforehand. While some of that is
//! missing, frames are copied out of their buffers, which then replace it.

use crate::budget::{Charge, Direction, Purpose};
use kernel::alloc::Flags;
use kernel::prelude::*;
use kernel_ext::bytes::{CHUNK, LARGE_CHUNK};
use rdma_ulp::{Device, Received, RecvBuffer};
use sdp_proto::credits::{LEAST_OPEN, MOST_BUFFERS};
use sdp_proto::frame::HEADER_LEN;

/// The size that a connection starts with.
pub(crate) const FIRST_SIZE: u32 = (HEADER_LEN + CHUNK) as u32;
/// What a buffer takes beside its chunks.
const OVERHEAD: usize = 640;
/// An inbox with nothing to read may still hold two chunks, and must not stop the peer.
const FEWEST_AFFORDABLE: usize = LEAST_OPEN + 2;

/// How a buffer of some size is made.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    /// In whole chunks.
    room: usize,
    chunk_len: usize,
}

impl Layout {
    fn new(device: &Device, size: u32) -> Self {
        let room = size as usize - HEADER_LEN;
        let is_large = room >= LARGE_CHUNK || room.div_ceil(CHUNK) >= device.attr().max_recv_sge;
        let chunk_len = if is_large && room > CHUNK {
            LARGE_CHUNK
        } else {
            CHUNK
        };
        Self {
            room: room.next_multiple_of(chunk_len),
            chunk_len,
        }
    }

    fn reserve_len(self) -> usize {
        if self.chunk_len == LARGE_CHUNK {
            LEAST_OPEN
        } else {
            0
        }
    }

    /// Makes a buffer ready to be posted, from an old one if that has the right chunks.
    #[inline]
    pub(crate) fn build(
        self,
        old: Option<RecvBuffer>,
        device: &Device,
        flags: Flags,
    ) -> Result<RecvBuffer> {
        let mut buffer = match old.filter(|old| old.chunk_len() == self.chunk_len) {
            Some(old) => old,
            None => self.empty(device, flags)?,
        };
        buffer.fill(self.room, flags)?;
        Ok(buffer)
    }

    fn empty(self, device: &Device, flags: Flags) -> Result<RecvBuffer> {
        let mut buffer = RecvBuffer::new(device, HEADER_LEN, 0, flags)?;
        if self.chunk_len == LARGE_CHUNK {
            buffer.use_large_chunks();
        }
        Ok(buffer)
    }
}

pub(crate) struct Pool {
    device: Device,
    layout: Layout,
    /// They may lack chunks, and may be freed at any time.
    spare: KVec<RecvBuffer>,
    /// They are whole, and of the present layout.
    reserve: KVec<RecvBuffer>,
    /// How many more the reserve should have.
    owed: usize,
    /// The most that one of our buffers takes, of this layout or an earlier one.
    cost: usize,
}

impl Pool {
    pub(super) fn new(device: &Device) -> Result<Self> {
        let layout = Layout::new(device, FIRST_SIZE);
        Ok(Self {
            device: device.clone(),
            layout,
            spare: KVec::with_capacity(MOST_BUFFERS, GFP_KERNEL)?,
            reserve: KVec::new(),
            owed: 0,
            cost: layout.room + OVERHEAD,
        })
    }

    pub(crate) fn layout(&self) -> Layout {
        self.layout
    }

    /// The memory that `buffers` take, with the reserve.
    #[inline]
    pub(super) fn memory_for(&self, buffers: usize) -> usize {
        (buffers + self.layout.reserve_len()) * self.cost
    }

    /// How many buffers fit in `memory`, beside the reserve.
    pub(super) fn count_in(&self, memory: usize) -> usize {
        (memory / self.cost).saturating_sub(self.layout.reserve_len())
    }

    /// What must stay reserved, for the peer to be able to go on once all has been read.
    pub(super) fn least_memory(&self) -> usize {
        self.memory_for(FEWEST_AFFORDABLE)
    }

    /// The largest size that suits a socket's `limit` on unread data.
    pub(super) fn most_size(&self, limit: usize) -> u32 {
        let most_chunks = self.device.attr().max_recv_sge.saturating_sub(1);
        let room = match (limit / 4).min(super::MOST_PAYLOAD) {
            room @ LARGE_CHUNK.. => (room / LARGE_CHUNK).min(most_chunks) * LARGE_CHUNK,
            room => (room / CHUNK).min(most_chunks) * CHUNK,
        };
        (HEADER_LEN + room.max(CHUNK)) as u32
    }

    /// Makes buffers of a larger `size` from now on, if there is the memory.
    pub(super) fn grow(&mut self, size: u32, charge: &mut Charge) -> Result {
        let layout = Layout::new(&self.device, size);
        let cost = self.cost.max(layout.room + OVERHEAD);
        let more = (FEWEST_AFFORDABLE + layout.reserve_len()) * cost;
        let wanted = charge.reserved(Direction::Receive) + more;
        if !charge.reserve(Direction::Receive, wanted, Purpose::Speed) {
            return Err(ENOBUFS);
        }
        let mut reserve = KVec::with_capacity(layout.reserve_len(), GFP_ATOMIC)?;
        for _ in 0..layout.reserve_len() {
            reserve.push(layout.build(None, &self.device, GFP_ATOMIC)?, GFP_ATOMIC)?;
        }
        self.layout = layout;
        self.reserve = reserve;
        self.owed = 0;
        self.cost = cost;
        Ok(())
    }

    /// Makes buffers of the first size from now on.
    pub(super) fn shrink(&mut self) {
        self.layout = Layout::new(&self.device, FIRST_SIZE);
        self.reserve = KVec::new();
        self.owed = 0;
    }

    /// Frees the spare buffers. `has_older` says whether any of an earlier layout are in use.
    pub(super) fn trim(&mut self, has_older: bool) {
        self.spare.clear();
        if !has_older {
            self.cost = self.layout.room + OVERHEAD;
        }
    }

    #[inline]
    pub(super) fn keep_spares(&mut self, most: usize) {
        if self.spare.len() > most {
            self.spare.truncate(most);
        }
    }

    #[inline]
    pub(super) fn spare_count(&self) -> usize {
        self.spare.len()
    }

    /// Whether a frame's buffer must keep its chunks, to go to the reserve.
    #[inline]
    pub(super) fn claims(&self, frame: &Received) -> bool {
        self.owed != 0
            && frame.chunk_len() == self.layout.chunk_len
            && frame.room() == self.layout.room
    }

    /// Takes a buffer back. It `is_claimed` if it has kept its chunks for that reason.
    #[inline]
    pub(crate) fn put(&mut self, buffer: RecvBuffer, is_claimed: bool) {
        if is_claimed {
            self.owed -= 1;
            let _ = self.reserve.push_within_capacity(buffer);
        } else {
            let _ = self.spare.push_within_capacity(buffer);
        }
    }

    /// A buffer to post. It does not sleep.
    #[inline]
    pub(super) fn get(&mut self) -> Result<RecvBuffer> {
        let built = self
            .layout
            .build(self.spare.pop(), &self.device, GFP_ATOMIC);
        built.or_else(|error| {
            let buffer = self.reserve.pop().ok_or(error)?;
            self.owed += 1;
            Ok(buffer)
        })
    }

    /// Whether the buffers that are in use will do, when no more can be made.
    pub(super) fn lives_on_reserve(&self) -> bool {
        self.owed != 0
    }
}
