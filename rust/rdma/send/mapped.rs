// SPDX-License-Identifier: GPL-2.0

//! A run of an operation's memory that is mapped as one list, and handed out to its WRs as SGEs.

use crate::device::Device;
use crate::dma::DataDirection;
use crate::sg_list::{SgList, MAX_ATOMIC_ENTRIES};
use kernel::page::PAGE_SIZE;
use kernel::prelude::*;
use kernel_ext::fifo::{Fifo, Node};
use kernel_ext::memory::{Cursor, Memory};

/// Up to here a list costs more than mapping each piece.
const MIN_LEN: usize = 2 * PAGE_SIZE + 1;

pub(super) struct Mapped {
    list: SgList,
    /// The first segment that no WR has.
    next: usize,
}

impl Mapped {
    #[inline(always)]
    pub(super) fn is_worthwhile(device: &Device, len: usize) -> bool {
        !device.uses_virt_dma() && len >= MIN_LEN
    }

    /// Has an empty one map the next `len` bytes of `memory`, or as many as lie in `max_pieces`
    /// pieces. After an error the cursor has not moved. It does not sleep.
    ///
    /// # Safety
    ///
    /// `memory` outlives the mapping, which is kept until the device has finished with each SGE.
    #[inline(always)]
    unsafe fn map(
        &mut self,
        memory: &impl Memory,
        cursor: &mut Cursor,
        mut len: usize,
        max_pieces: usize,
        dir: DataDirection,
    ) -> Result {
        let mut pieces = max_pieces.min(MAX_ATOMIC_ENTRIES);
        self.list.reserve(pieces, GFP_ATOMIC | __GFP_NOWARN)?;
        self.next = 0;
        let mut after = *cursor;
        loop {
            let whole =
                (self.list).append_pages(memory, &mut after, pieces.min(len / PAGE_SIZE))?;
            len -= whole * PAGE_SIZE;
            pieces -= whole;
            let Some(span) = (pieces != 0).then(|| after.take(memory, len)).flatten() else {
                break;
            };
            self.list.append(span)?;
            len -= span.len;
            pieces -= 1;
        }
        // SAFETY: Each entry is part of `memory`, which outlives the list (caller's guarantee).
        unsafe { self.list.map(dir) }?;
        *cursor = after;
        Ok(())
    }

    /// Fills `sges` with the next segments. Returns how many there were, and their bytes.
    #[inline(always)]
    pub(super) fn take_sges(&mut self, sges: &mut [sys::ib_sge]) -> (usize, usize) {
        let (mut count, mut len) = (0usize, 0usize);
        for (place, sge) in sges.iter_mut().zip(self.list.segments(self.next)) {
            count = count.wrapping_add(1);
            len = len.wrapping_add(sge.length as usize);
            *place = sge;
        }
        self.next += count;
        (count, len)
    }

    pub(super) fn is_used_up(&self) -> bool {
        self.list.segments(self.next).next().is_none()
    }
}

/// Unmapped lists, for later WRs. There are never more than have been in use at once.
#[derive(Default)]
pub(super) struct SpareLists(Fifo<Mapped>);

impl SpareLists {
    /// As [`Mapped::map`], with a spare list or a new one.
    ///
    /// # Safety
    ///
    /// As for that. `device` is the same in each call.
    #[inline(never)]
    pub(super) unsafe fn map(
        &mut self,
        device: &Device,
        memory: &impl Memory,
        cursor: &mut Cursor,
        len: usize,
        max_pieces: usize,
        dir: DataDirection,
    ) -> Result<Node<Mapped>> {
        let mut mapped = match self.0.pop() {
            Some(mapped) => mapped,
            None => {
                let list = SgList::new(device);
                Node::new(Mapped { list, next: 0 }, GFP_ATOMIC | __GFP_NOWARN)?
            }
        };
        // SAFETY: The caller guarantees what `map` needs.
        unsafe { mapped.map(memory, cursor, len, max_pieces, dir) }?;
        Ok(mapped)
    }

    /// Unmaps a list, which lets the CPU see what the device wrote, and keeps it.
    ///
    /// # Safety
    ///
    /// The device has finished with each SGE.
    pub(super) unsafe fn unmap(&mut self, mut mapped: Node<Mapped>) {
        // SAFETY: The caller guarantees what `clear` needs.
        unsafe { mapped.list.clear(true) };
        self.0.push_front(mapped);
    }
}
