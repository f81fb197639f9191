// SPDX-License-Identifier: GPL-2.0

//! A run of an operation's memory that is mapped as one list, and handed out to its WRs as SGEs.

use crate::device::Device;
use crate::dma::DataDirection;
use crate::sg_list::{SgList, MAX_ATOMIC_ENTRIES};
use kernel::page::PAGE_SIZE;
use kernel::prelude::*;
use kernel_ext::memory::{Cursor, Memory};

/// Up to here a list saves less than its allocation costs.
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

    /// Maps the next `len` bytes of `memory`, or as many as lie in `max_pieces` pieces. After an
    /// error the cursor has not moved. It does not sleep.
    ///
    /// # Safety
    ///
    /// `memory` outlives the result, which is kept until the device has finished with each SGE.
    pub(super) unsafe fn new(
        device: &Device,
        memory: &impl Memory,
        cursor: &mut Cursor,
        mut len: usize,
        max_pieces: usize,
        dir: DataDirection,
    ) -> Result<KBox<Self>> {
        let flags = GFP_ATOMIC | __GFP_NOWARN;
        let list = SgList::new(device);
        let mut this = KBox::new(Self { list, next: 0 }, flags)?;
        let pieces = max_pieces.min(MAX_ATOMIC_ENTRIES);
        this.list.reserve(pieces, flags)?;
        let mut after = *cursor;
        for _ in 0..pieces {
            let Some(span) = after.take(memory, len) else {
                break;
            };
            this.list.push(span)?;
            len -= span.len;
        }
        // SAFETY: Each entry is part of `memory`, which outlives the list (caller's guarantee).
        unsafe { this.list.map(dir) }?;
        *cursor = after;
        Ok(this)
    }

    #[inline]
    pub(super) fn take_sge(&mut self) -> Option<sys::ib_sge> {
        let sge = self.list.segment(self.next)?;
        self.next += 1;
        Some(sge)
    }

    pub(super) fn is_used_up(&self) -> bool {
        self.list.segment(self.next).is_none()
    }

    /// Unmaps it, and lets the CPU see what the device wrote.
    ///
    /// # Safety
    ///
    /// The device has finished with each SGE.
    pub(super) unsafe fn unmap(&mut self) {
        // SAFETY: The caller guarantees what `clear` needs.
        unsafe { self.list.clear(true) };
    }
}
