// SPDX-License-Identifier: GPL-2.0

//! Recycles the chunks of receive buffers, so that a stream allocates, zeroes and maps none.
//!
//! A chunk goes round: from the pool into a [`RecvBuffer`](crate::RecvBuffer), out of that as a
//! [`PoolChunk`] with the bytes that the device wrote, and back when that is dropped. Only those bytes
//! can be read, so what an earlier message left is never seen.
//!
//! It stays mapped all the way, unless its mapping needs syncs: a bounce buffer is too scarce to be
//! held by an unread message. When the device leaves, the pool unmaps every chunk, even those that
//! others still hold. They stay readable, and are freed when they are dropped.
//!
//! `page_pool` works alike, but has no shrinker, and logs a warning each minute for as long as a
//! page outlives its device.

mod chunk;
mod shard;

pub use chunk::{ChunkList, PoolChunk};
pub(crate) use chunk::{EmptyChunk, FreeChunks};
use shard::Shard;

use kernel::cpu::{nr_cpu_ids, CpuId};
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel_ext::bytes::{CHUNK, LARGE_CHUNK};
use kernel_ext::job::{Context, Job};
use kernel_ext::shrinker::{Shrink, Shrinker};
use kernel_ext::{new_job, system};

/// The free chunks of each size take at most this part of main memory.
const SHARE_OF_MEMORY: usize = 64;
/// More CPUs than this share shards.
const MAX_SHARDS: usize = 64;

/// For each CPU, a shard of ordinary chunks and one of large ones.
struct Shards(KVec<[Arc<Shard>; 2]>);

impl Shards {
    fn iter(&self) -> impl Iterator<Item = &Arc<Shard>> {
        self.0.iter().flatten()
    }
}

/// An object is [`CHUNK`] bytes.
impl Shrink for Shards {
    fn count(&self) -> usize {
        self.iter().map(|shard| shard.free_bytes()).sum::<usize>() / CHUNK
    }

    fn scan(&self, count: usize) -> usize {
        let wanted = count.saturating_mul(CHUNK);
        let shrink = |freed, shard: &Arc<Shard>| freed + shard.shrink(wanted.saturating_sub(freed));
        self.iter().fold(0, shrink) / CHUNK
    }
}

/// The chunks of one client on one device. Dropping it sleeps.
pub(crate) struct ChunkPool {
    shards: Arc<Shards>,
    _decay: Job,
    _shrinker: Shrinker<Shards>,
}

impl ChunkPool {
    /// It sleeps.
    ///
    /// # Safety
    ///
    /// `device` stays registered until the result is dropped.
    pub(crate) unsafe fn new(device: *mut sys::ib_device, name: &CStr) -> Result<Self> {
        let count = (nr_cpu_ids() as usize).clamp(1, MAX_SHARDS);
        let limit = system::total_memory() / SHARE_OF_MEMORY / count;
        let mut decay = new_job!(Context::Background, c"rdma_ulp::ChunkPool::decay")?;
        // SAFETY: `drop` closes each shard while `device` is still registered (caller's guarantee).
        // After an error here, none has a mapping.
        let shard = |len| unsafe { Shard::new(device, len, limit / len, decay.trigger()) };
        let mut shards = KVec::with_capacity(count, GFP_KERNEL)?;
        for _ in 0..count {
            shards.push_within_capacity([shard(CHUNK)?, shard(LARGE_CHUNK)?])?;
        }
        let shards = Arc::new(Shards(shards), GFP_KERNEL)?;
        let decaying = shards.clone();
        decay.start(move |_| decaying.iter().for_each(|shard| shard.decay()))?;
        Ok(Self {
            _shrinker: Shrinker::new(name, shards.clone())?,
            _decay: decay,
            shards,
        })
    }

    /// The calling CPU's shard. A poller keeps to one CPU, so pollers seldom share one.
    #[inline]
    pub(crate) fn shard(&self, is_large: bool) -> Result<&Arc<Shard>> {
        let cpu = CpuId::current().as_u32() as usize % MAX_SHARDS;
        let [ordinary, large] = self.shards.0.get(cpu).ok_or(EINVAL)?;
        Ok(if is_large { large } else { ordinary })
    }
}

impl Drop for ChunkPool {
    fn drop(&mut self) {
        self.shards.iter().for_each(|shard| shard.close());
    }
}
