// SPDX-License-Identifier: GPL-2.0

//! One CPU's free chunks of one size, and the mappings of all the chunks that it has made.

use crate::testing::Object;
use core::ptr::NonNull;
use kernel::alloc::Flags;
use kernel::prelude::*;
use kernel::rbtree::{RBTree, RBTreeNode};
use kernel::sync::{new_spinlock_irq, Arc, SpinLockIrq};
use kernel::time::Msecs;
use kernel_ext::fifo::{Fifo, Node};
use kernel_ext::job::Trigger;

/// A chunk that has not been wanted for a whole period is freed.
const DECAY_MS: Msecs = 2000;

/// A chunk's memory. Dropping it frees that, and takes its shard's lock.
///
/// # Invariants
///
/// It owns `shard.chunk_len` bytes at `address`, from `ulp_alloc_pool_chunk`.
pub(super) struct Entry {
    pub(super) address: NonNull<u8>,
    /// How many bytes may be read, while it is in a `PoolChunk` or a `ChunkList`.
    pub(super) len: usize,
    /// The address of its lasting mapping, which holds until its shard is closed.
    pub(super) dma: Option<u64>,
    pub(super) shard: Arc<Shard>,
}

// SAFETY: It owns the memory at `address` (type invariant), which any thread may use and free.
unsafe impl Send for Entry {}
// SAFETY: `&Entry` lets nobody write that memory.
unsafe impl Sync for Entry {}

impl Drop for Entry {
    fn drop(&mut self) {
        let shard = &self.shard;
        if self.dma.is_some() {
            let mut state = shard.state.lock();
            if let Some(dma) = state.mappings.remove(&(self.address.as_ptr() as usize)) {
                shard.unmap(&mut state, dma);
            }
        }
        // SAFETY: It owns that allocation (type invariant), which is not mapped now.
        unsafe { sys::ulp_free_pool_chunk(self.address.as_ptr().cast(), shard.chunk_len) };
        Object::PoolChunk.count(-1);
    }
}

/// # Invariants
///
/// Each of `mappings` is live on `device`, which is registered while there is any.
struct State {
    /// The last to come back is first, as it is the likeliest to be in a cache.
    free: Fifo<Entry>,
    /// The most that `free` may hold. It is 0 once the shard is closed.
    limit: usize,
    /// The fewest that it has held since the last [`Shard::decay`].
    unwanted: usize,
    /// That call is on its way.
    is_decaying: bool,
    /// The lasting mappings, by the CPU's address.
    mappings: RBTree<usize, u64>,
    device: *mut sys::ib_device,
}

// SAFETY: `device` may be used from any thread.
unsafe impl Send for State {}

#[pin_data]
pub(crate) struct Shard {
    pub(super) chunk_len: usize,
    node: c_int,
    decay: Arc<Trigger>,
    /// A message can be freed with interrupts off.
    #[pin]
    state: SpinLockIrq<State>,
}

impl Shard {
    /// `decay` must have [`Shard::decay`] called.
    ///
    /// # Safety
    ///
    /// `device` is registered. If the shard gets a mapping, that holds until [`Shard::close`] returns.
    pub(super) unsafe fn new(
        device: *mut sys::ib_device,
        chunk_len: usize,
        limit: usize,
        decay: &Arc<Trigger>,
    ) -> Result<Arc<Self>> {
        // SAFETY: `device` is registered (caller's guarantee).
        let node = unsafe { sys::ulp_device_node(device) };
        // INVARIANT: It has no mapping.
        let state = State {
            free: Fifo::new(),
            limit,
            unwanted: 0,
            is_decaying: false,
            mappings: RBTree::new(),
            device,
        };
        let shard = pin_init!(Self {
            chunk_len,
            node,
            decay: decay.clone(),
            state <- new_spinlock_irq!(state),
        });
        Arc::pin_init(shard, GFP_KERNEL)
    }

    /// Makes a chunk on the device's NUMA node. It is not mapped.
    pub(super) fn allocate(this: &Arc<Self>, flags: Flags) -> Result<Node<Entry>> {
        let may_sleep = flags.contains(GFP_KERNEL);
        // SAFETY: `ulp_alloc_pool_chunk` has no requirements.
        let memory = unsafe { sys::ulp_alloc_pool_chunk(this.chunk_len, may_sleep, this.node) };
        // INVARIANT: The memory is new, and of the shard's size.
        let entry = Entry {
            address: NonNull::new(memory.cast()).ok_or(ENOMEM)?,
            len: 0,
            dma: None,
            shard: this.clone(),
        };
        Object::PoolChunk.count(1);
        Node::new(entry, flags)
    }

    /// Takes over the mapping of `entry`, to end it when that is freed or the shard is closed.
    ///
    /// # Safety
    ///
    /// `dma` maps all of `entry` `FROM_DEVICE` on its shard's device, and needs no sync. That shard
    /// is not closed.
    pub(super) unsafe fn keep_mapping(entry: &mut Entry, dma: u64, flags: Flags) -> Result {
        let node = RBTreeNode::new(entry.address.as_ptr() as usize, dma, flags)?;
        // INVARIANT: The mapping is live, and `close` is still to come (caller's guarantee).
        entry.shard.state.lock().mappings.insert(node);
        entry.dma = Some(dma);
        Ok(())
    }

    /// Ends a mapping that has just left `state.mappings`, under the lock that `close` waits for.
    fn unmap(&self, state: &mut State, dma: u64) {
        // SAFETY: `dma` is live on `state.device` (invariant of `State`). A posted chunk is not
        // dropped, and nothing is posted when the shard is closed.
        unsafe { sys::ulp_dma_unmap_unsynced(state.device, dma, self.chunk_len) };
        Object::DmaMap.count(-1);
    }

    /// Lends `use_free` a source of free chunks. It runs under the lock, so it must not drop any.
    #[inline(always)]
    pub(super) fn with_free<R>(&self, use_free: impl FnOnce(&mut Fifo<Entry>) -> R) -> R {
        let mut state = self.state.lock();
        let result = use_free(&mut state.free);
        state.unwanted = state.unwanted.min(state.free.len());
        result
    }

    /// Gives each of `entries` back to its shard.
    #[inline(always)]
    pub(super) fn take_back(entries: &mut Fifo<Entry>) {
        while !entries.is_empty() {
            Self::take_back_run(entries);
        }
    }

    /// Takes back the first of `entries`, and those behind it that are of the same shard.
    fn take_back_run(entries: &mut Fifo<Entry>) {
        let Some(shard) = entries.first().map(|first| first.shard.clone()) else {
            return;
        };
        let mut state = shard.state.lock();
        if state.free.len() >= state.limit {
            drop(state);
            return drop(entries.pop());
        }
        let ours = entries.iter().take(state.limit - state.free.len());
        let count = ours
            .take_while(|entry| Arc::ptr_eq(&entry.shard, &shard))
            .count();
        state.free.prepend(entries.split_front(count));
        if !core::mem::replace(&mut state.is_decaying, true) {
            shard.decay.schedule_after(DECAY_MS);
        }
    }

    pub(super) fn free_bytes(&self) -> usize {
        self.state.lock().free.len() * self.chunk_len
    }

    /// Frees about `bytes` of free chunks, and returns how many bytes.
    pub(super) fn shrink(&self, bytes: usize) -> usize {
        let free_one = |_: &usize| self.with_free(Fifo::pop).is_some();
        let wanted = bytes.div_ceil(self.chunk_len);
        (0..wanted).take_while(free_one).count() * self.chunk_len
    }

    /// Frees the chunks that nobody has wanted since the last call.
    pub(super) fn decay(&self) {
        let unwanted = self.state.lock().unwanted;
        self.shrink(unwanted * self.chunk_len);
        let mut state = self.state.lock();
        state.unwanted = state.free.len();
        state.is_decaying = !state.free.is_empty();
        if state.is_decaying {
            self.decay.schedule_after(DECAY_MS);
        }
    }

    /// Frees its free chunks, and unmaps all the others.
    pub(super) fn close(&self) {
        self.state.lock().limit = 0;
        self.shrink(usize::MAX);
        loop {
            let mut state = self.state.lock();
            let Some(first) = state.mappings.cursor_front_mut() else {
                return;
            };
            let (_, dma) = first.remove_current().1.to_key_value();
            self.unmap(&mut state, dma);
        }
    }
}
