// SPDX-License-Identifier: GPL-2.0

//! The receive buffers that are not posted, and what all of a connection's buffers cost.
//!
//! Once ChRcvBufAck has promised the peer a large size, we must post buffers of that size however
//! fragmented memory becomes. So a *reserve* of them is allocated before the promise. While part of
//! the reserve is in use, payload is copied out of arriving buffers, and these refill the reserve.

use crate::budget::Direction;
use crate::sock_memory::SockMemory;
use kernel::prelude::*;
use kernel_ext::bytes::{CHUNK, LARGE_CHUNK};
use rdma_ulp::{Device, Received, RecvBuffer, RecvLayout, RecvPool};
use sdp_proto::credits::{MAX_BUFS, MIN_OPEN_BUFS};
use sdp_proto::frame::BSDH_LEN;
use sdp_proto::io::Purpose;

/// The size of buffer that a connection starts with, BSDH included.
pub(crate) const FIRST_SIZE: u32 = (BSDH_LEN + CHUNK) as u32;
/// The most payload in a frame, in either direction.
pub(crate) const MAX_PAYLOAD: usize = 2 * LARGE_CHUNK;
/// What a buffer takes beside its chunks.
const OVERHEAD: usize = 640;
/// A socket with nothing to read may still hold two chunks, and those must not stop the peer.
const MIN_AFFORDABLE: usize = MIN_OPEN_BUFS + 2;

/// How to make a buffer for frames of `size` bytes.
fn layout_for(device: &Device, size: u32) -> RecvLayout {
    let payload = size as usize - BSDH_LEN;
    let lacks_sges = payload.div_ceil(CHUNK) >= device.attr().max_recv_sge;
    if payload >= LARGE_CHUNK || (payload > CHUNK && lacks_sges) {
        RecvLayout::new(BSDH_LEN, payload.next_multiple_of(LARGE_CHUNK)).with_large_chunks()
    } else {
        RecvLayout::new(BSDH_LEN, payload.next_multiple_of(CHUNK))
    }
}

/// Only large chunks need contiguous pages, so only they need a reserve.
#[inline]
fn reserve_len(layout: RecvLayout) -> usize {
    if layout.chunk_len() == LARGE_CHUNK {
        MIN_OPEN_BUFS
    } else {
        0
    }
}

pub(crate) struct RxPool {
    device: Device,
    /// Used buffers. They may lack chunks, and may be freed at any time.
    spares: RecvPool,
    /// Whole buffers of the present layout.
    reserve: KVec<RecvBuffer>,
    /// How many buffers the reserve lacks.
    owed: usize,
    /// The most memory that one of our buffers takes, of this layout or an earlier one.
    cost: usize,
}

impl RxPool {
    pub(crate) fn new(device: &Device) -> Result<Self> {
        let layout = layout_for(device, FIRST_SIZE);
        Ok(Self {
            device: device.clone(),
            spares: RecvPool::new(layout, MAX_BUFS)?,
            reserve: KVec::new(),
            owed: 0,
            cost: layout.data_len() + OVERHEAD,
        })
    }

    #[inline]
    pub(crate) fn layout(&self) -> RecvLayout {
        self.spares.layout()
    }

    /// The memory that `count` buffers take, together with the reserve.
    #[inline]
    pub(crate) fn memory_for(&self, count: usize) -> usize {
        (count + reserve_len(self.layout())) * self.cost
    }

    #[inline]
    fn fit(&self, memory: usize) -> usize {
        memory.checked_div(self.cost).unwrap_or(0)
    }

    /// How many buffers fit in `memory`, beside the reserve.
    pub(crate) fn count_in(&self, memory: usize) -> usize {
        self.fit(memory).saturating_sub(reserve_len(self.layout()))
    }

    /// What must stay reserved, so that the peer can go on once all has been read.
    pub(crate) fn min_memory(&self) -> usize {
        self.memory_for(MIN_AFFORDABLE)
    }

    /// Answers a ChRcvBuf, for a socket whose `SO_RCVBUF` is `limit`. Returns the size of future
    /// buffers. They shrink only all the way, to the first size.
    #[cold]
    pub(crate) fn resize(
        &mut self,
        asked: u32,
        present: u32,
        limit: usize,
        memory: &mut SockMemory,
    ) -> u32 {
        if asked <= FIRST_SIZE {
            self.set_layout(layout_for(&self.device, FIRST_SIZE), KVec::new());
            return FIRST_SIZE;
        }
        let size = asked.min(self.max_size(limit));
        if size > present && self.grow(size, memory).is_ok() {
            size
        } else {
            present
        }
    }

    /// The largest size of which four buffers fit in `limit`, and that the device can scatter.
    fn max_size(&self, limit: usize) -> u32 {
        let max_chunks = self.device.attr().max_recv_sge.saturating_sub(1);
        let payload = match (limit / 4).min(MAX_PAYLOAD) {
            payload @ LARGE_CHUNK.. => (payload / LARGE_CHUNK).min(max_chunks) * LARGE_CHUNK,
            payload => (payload / CHUNK).min(max_chunks) * CHUNK,
        };
        (BSDH_LEN + payload.max(CHUNK)) as u32
    }

    fn grow(&mut self, size: u32, memory: &mut SockMemory) -> Result {
        let layout = layout_for(&self.device, size);
        let cost = self.cost.max(layout.data_len() + OVERHEAD);
        let more = (MIN_AFFORDABLE + reserve_len(layout)) * cost;
        let wanted = memory.reserved(Direction::Receive) + more;
        if !memory.reserve(Direction::Receive, wanted, Purpose::Speed) {
            return Err(ENOBUFS);
        }
        let mut reserve = KVec::with_capacity(reserve_len(layout), GFP_ATOMIC)?;
        for _ in 0..reserve_len(layout) {
            reserve.push(layout.build(&self.device, GFP_ATOMIC)?, GFP_ATOMIC)?;
        }
        self.set_layout(layout, reserve);
        self.cost = cost;
        Ok(())
    }

    fn set_layout(&mut self, layout: RecvLayout, reserve: KVec<RecvBuffer>) {
        self.spares.set_layout(layout);
        self.reserve = reserve;
        self.owed = 0;
    }

    /// Frees the spare buffers. `has_older` says whether any of an earlier layout are in use.
    pub(crate) fn trim(&mut self, has_older: bool) {
        self.spares.truncate(0);
        if !has_older {
            self.cost = self.layout().data_len() + OVERHEAD;
        }
    }

    /// Frees the spare buffers that `memory` does not pay for.
    #[inline]
    pub(crate) fn limit_spares(&mut self, memory: impl FnOnce(&Self) -> usize) {
        if self.spares.spare() != 0 {
            let count = self.fit(memory(self));
            self.spares.truncate(count);
        }
    }

    /// Whether a frame's buffer must keep its chunks, to refill the reserve.
    #[inline]
    pub(crate) fn claims(&self, frame: &Received) -> bool {
        self.owed != 0
            && frame.chunk_len() == self.layout().chunk_len()
            && frame.room() == self.layout().data_len()
    }

    /// Takes a buffer back. It `is_claimed` if it has kept its chunks for the reserve.
    #[inline]
    pub(crate) fn put(&mut self, buffer: RecvBuffer, is_claimed: bool) {
        if !is_claimed {
            self.spares.put(buffer);
        } else if self.reserve.push_within_capacity(buffer).is_ok() {
            self.owed -= 1;
        }
    }

    /// A buffer to post. It does not sleep.
    #[inline]
    pub(crate) fn get(&mut self) -> Result<RecvBuffer> {
        self.spares.get(&self.device).or_else(|error| {
            let buffer = self.reserve.pop().ok_or(error)?;
            self.owed += 1;
            Ok(buffer)
        })
    }

    /// Whether part of the reserve is in use.
    pub(crate) fn lives_on_reserve(&self) -> bool {
        self.owed != 0
    }
}
