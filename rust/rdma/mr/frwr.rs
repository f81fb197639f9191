// SPDX-License-Identifier: GPL-2.0

//! An MR for fast registration work requests (FRWR), and the DMA mappings of its pages.
//!
//! Wraps `ib_alloc_mr()` and `ib_map_mr_sg()`.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)
//!
//! It neither owns the pages nor knows whether its key is valid. Its users keep track of both:
//! [`FastRegMr`](crate::FastRegMr), the sinks of READs and the probe MR.

use super::{Mr, RemoteAddr};
use crate::device::Device;
use crate::dma::{self, DataDirection};
use crate::testing::Step;
use crate::verbs;
use core::mem::MaybeUninit;
use core::ops::Range;
use core::ptr;
use kernel::page::PAGE_SIZE;
use kernel::prelude::*;
use kernel_ext::memory::{Cursor, Memory};

/// # Invariants
///
/// Each of `sges` is a live mapping on `device` with `dir`, which only this value ends.
struct Mappings {
    sges: KVVec<sys::ib_sge>,
    dir: DataDirection,
    device: Device,
}

impl Mappings {
    fn clear(&mut self) {
        for sge in &self.sges {
            // SAFETY: `sge` is mapped (type invariant), and is forgotten next. `Frwr` calls this
            // only when no valid key leads to the pages.
            unsafe { dma::unmap(&self.device, sge, self.dir) };
        }
        self.sges.clear();
    }
}

impl Drop for Mappings {
    fn drop(&mut self) {
        self.clear();
    }
}

/// Scratch space for the scatterlist that `ib_map_mr_sg()` reads.
pub(crate) struct SgTable(KVVec<MaybeUninit<sys::scatterlist>>);

// SAFETY: The entries mean nothing outside `Frwr::map`, which borrows the table mutably.
unsafe impl Send for SgTable {}
// SAFETY: `&SgTable` has no methods.
unsafe impl Sync for SgTable {}

impl SgTable {
    pub(crate) fn new(pages: usize) -> Result<Self> {
        let mut table = KVVec::with_capacity(pages, GFP_KERNEL)?;
        // SAFETY: `table` has room for `pages` entries, and `MaybeUninit` needs no initialising.
        unsafe { table.inc_len(pages) };
        Ok(Self(table))
    }

    pub(super) fn grow(&mut self, pages: usize) -> Result {
        if self.0.len() < pages {
            *self = Self::new(pages)?;
        }
        Ok(())
    }
}

/// # Invariants
///
/// `mr` has room for `max_pages` pages, and `mappings` has the capacity for as many.
pub(crate) struct Frwr {
    /// First, so that it is deregistered before the pages are unmapped.
    mr: Mr,
    mappings: Mappings,
    max_pages: usize,
    iova: u64,
}

impl Frwr {
    pub(crate) fn new(device: &Device, max_pages: usize) -> Result<Self> {
        if max_pages == 0 || max_pages > device.attr().max_fast_reg_page_list_len {
            return Err(EMSGSIZE);
        }
        Step::Register.check()?;
        let mappings = Mappings {
            sges: KVVec::with_capacity(max_pages, GFP_KERNEL)?,
            dir: dma::BIDIRECTIONAL,
            device: device.clone(),
        };
        // SAFETY: The PD is live while `device` is.
        let raw =
            unsafe { sys::ib_alloc_mr(device.pd(), sys::IB_MR_TYPE_MEM_REG, max_pages as u32) };
        // SAFETY: `raw` is an error pointer, or a new MR on `device`.
        let mr = unsafe { Mr::from_raw(raw, device) }?;
        // INVARIANT: Both were made for `max_pages`.
        Ok(Self {
            mr,
            mappings,
            max_pages,
            iova: 0,
        })
    }

    pub(crate) fn raw(&self) -> *mut sys::ib_mr {
        self.mr.raw()
    }

    pub(crate) fn device(&self) -> &Device {
        self.mr.device()
    }

    pub(super) fn max_pages(&self) -> usize {
        self.max_pages
    }

    /// The rkey, and the address of the first byte, which is that byte's offset in its page.
    pub(crate) fn remote(&self) -> RemoteAddr {
        RemoteAddr {
            rkey: self.mr.rkey(),
            addr: self.iova,
        }
    }

    /// The first `length` bytes, as a local WR names them.
    pub(crate) fn sge(&self, length: u32) -> sys::ib_sge {
        sys::ib_sge {
            addr: self.iova,
            length,
            lkey: self.mr.lkey(),
        }
    }

    /// Moves both keys to the next of their 256 values.
    ///
    /// # Safety
    ///
    /// As for [`Frwr::unmap`].
    pub(crate) unsafe fn inc_rkey(&mut self) {
        let next = verbs::ib_inc_rkey(self.mr.rkey());
        // SAFETY: The MR is live, and no WR points to it (caller's guarantee).
        unsafe { verbs::ib_update_fast_reg_key(self.mr.raw(), next as u8) };
    }

    /// Sets the MR to the next bytes of `memory`: at most `len`, and up to the first gap. Returns
    /// how many.
    ///
    /// # Safety
    ///
    /// As for [`Frwr::unmap`]. `memory` then lives until that is called, or `self` is dropped.
    pub(crate) unsafe fn map(
        &mut self,
        memory: &(impl Memory + ?Sized),
        cursor: &mut Cursor,
        len: usize,
        dir: DataDirection,
        table: &mut SgTable,
    ) -> Result<usize> {
        self.mappings.clear();
        self.mappings.dir = dir;
        Step::Register.check()?;
        let max_pages = self.max_pages.min(table.0.len());
        let mut mapped = 0;
        while mapped < len && self.mappings.sges.len() < max_pages {
            let Some(rest) = cursor.peek(memory) else {
                break;
            };
            // Only the first page may start late, and only the last may end early.
            let offset = rest.address % PAGE_SIZE;
            if mapped != 0 && offset != 0 {
                break;
            }
            let mut span = rest;
            span.len = span.len.min(PAGE_SIZE - offset).min(len - mapped);
            // SAFETY: `span` is part of `memory`, which lives until it is unmapped (caller's
            // guarantee).
            let sge = unsafe { dma::map(&self.mappings.device, span, dir) }?;
            // INVARIANT: `sge` is new, and has `dir`. There is capacity for `max_pages`.
            self.mappings.sges.push_within_capacity(sge)?;
            cursor.advance(rest, span.len);
            mapped += span.len;
            if offset + span.len != PAGE_SIZE {
                break;
            }
        }
        // SAFETY: The loop made at most as many mappings as `table` has entries, and no WR points to
        // the MR (caller's guarantee).
        unsafe { self.map_mr_sg(table) }?;
        Ok(mapped)
    }

    /// Gives the driver the list of mapped pages.
    ///
    /// # Safety
    ///
    /// `table` has an entry for each mapping, and no WR points to the MR.
    unsafe fn map_mr_sg(&mut self, table: &mut SgTable) -> Result {
        let sges = &self.mappings.sges;
        self.iova = sges.first().ok_or(EINVAL)?.addr % PAGE_SIZE as u64;
        let list = table.0.as_mut_ptr().cast();
        let count = sges.len() as c_int;
        let mr = self.mr.raw();
        // SAFETY: `sges` is not empty, and `list` has room for all of it (caller's guarantee).
        unsafe { sys::ulp_sg_describe(list, sges.as_ptr(), sges.len()) };
        // SAFETY: `list` has `count` entries, for which `mr` has room (type invariant). The driver
        // reads `list` only during the call.
        let taken =
            unsafe { sys::ib_map_mr_sg(mr, list, count, ptr::null_mut(), PAGE_SIZE as c_uint) };
        // The call has set `iova` to a DMA address, which no peer should learn.
        // SAFETY: `mr` is live, and the driver is not using it (caller's guarantee).
        unsafe { (*mr).iova = self.iova };
        if taken != count {
            return Err(EINVAL);
        }
        Ok(())
    }

    /// Lets go of the pages.
    ///
    /// # Safety
    ///
    /// The key is invalid, and no posted WR points to the MR. A LOCAL_INV does not: it has a copy
    /// of the key.
    pub(crate) unsafe fn unmap(&mut self) {
        self.mappings.clear();
    }

    /// How many bytes are mapped.
    pub(super) fn mapped_len(&self) -> usize {
        let sges = self.mappings.sges.iter();
        sges.map(|sge| sge.length as usize).sum()
    }

    /// The parts of the mappings that hold `range` and need a sync. On a software device none do.
    fn to_sync(&self, range: Range<usize>) -> impl Iterator<Item = sys::ib_sge> + '_ {
        let sges: &[_] = if self.device().uses_virt_dma() {
            &[]
        } else {
            &self.mappings.sges
        };
        clip(sges, range)
    }

    pub(super) fn sync_for_cpu(&self, range: Range<usize>) {
        for sge in self.to_sync(range) {
            // SAFETY: `sge` lies in a live mapping with this direction (invariant of `Mappings`).
            unsafe { dma::sync_for_cpu(self.device(), &sge, self.mappings.dir) };
        }
    }

    pub(super) fn sync_for_device(&self, range: Range<usize>) {
        for sge in self.to_sync(range) {
            // SAFETY: `sge` lies in a live mapping with this direction (invariant of `Mappings`).
            unsafe { dma::sync_for_device(self.device(), &sge, self.mappings.dir) };
        }
    }
}

/// The parts of `sges` that hold the bytes `range` of their concatenation.
fn clip(sges: &[sys::ib_sge], range: Range<usize>) -> impl Iterator<Item = sys::ib_sge> + '_ {
    let mut end = 0;
    sges.iter().filter_map(move |sge| {
        let start = end;
        end += sge.length as usize;
        let part = range.start.max(start)..range.end.min(end);
        (!part.is_empty()).then(|| sys::ib_sge {
            addr: sge.addr + (part.start - start) as u64,
            length: part.len() as u32,
            lkey: sge.lkey,
        })
    })
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kunit_tests(rdma_frwr)]
mod tests {
    use super::*;

    fn clips_to(range: Range<usize>, expected: &[(u64, u32)]) -> bool {
        let sges = [(1000, 10), (5000, 20), (3000, 5)].map(|(addr, length)| sys::ib_sge {
            addr,
            length,
            lkey: 0,
        });
        let parts = clip(&sges, range).map(|sge| (sge.addr, sge.length));
        parts.eq(expected.iter().copied())
    }

    #[test]
    fn a_sync_covers_its_range_and_no_more() {
        assert!(clips_to(
            0..usize::MAX,
            &[(1000, 10), (5000, 20), (3000, 5)]
        ));
        assert!(clips_to(9..31, &[(1009, 1), (5000, 20), (3000, 1)]));
        assert!(clips_to(10..30, &[(5000, 20)]));
        assert!(clips_to(12..12, &[]));
    }
}
