// SPDX-License-Identifier: GPL-2.0

//! An MR for fast registration work requests (FRWR), and the DMA mapping of its pages.
//!
//! Wraps `ib_alloc_mr()` and `ib_map_mr_sg()`.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)
//!
//! It neither owns the pages nor knows whether its key is valid. Its users keep track of both:
//! [`FastRegMr`](crate::FastRegMr), the sinks of READs and the probe MR.
//!
//! # Bounce buffers
//!
//! The bounce buffer for part of a page does not keep that part's offset, which would leave gaps in
//! the MR. So whole pages are mapped, and the MR is cut to the bytes. Only those are ever synced,
//! and unmapping syncs nothing, so that their neighbours are never written.

use super::{Mr, RemoteAddr};
use crate::device::Device;
use crate::dma::DataDirection;
use crate::quirks::Quirk;
use crate::sg_list::SgList;
use crate::testing::Step;
use crate::verbs;
use core::ops::Range;
use core::ptr;
use kernel::page::PAGE_SIZE;
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel_ext::memory::{Cursor, Memory, Span};

/// For [`Quirk::ReusesRkeys`].
static NEXT_KEY_BYTE: Atomic<u32> = Atomic::new(0);

/// Where an MR's bytes lie in its mapped list.
#[derive(Clone, Copy, Default)]
struct Extent {
    /// The bytes of the list before them, and after them.
    head: usize,
    tail: usize,
    len: usize,
}

/// # Invariants
///
/// `mr` has room for `max_pages` pages. `list` is empty, or is mapped and holds `extent`.
pub(crate) struct Frwr {
    /// First, so that it is deregistered before the pages are unmapped.
    mr: Mr,
    list: SgList,
    extent: Extent,
    max_pages: usize,
    iova: u64,
}

impl Frwr {
    /// It can map no pages before [`Frwr::reserve`].
    pub(crate) fn new(device: &Device, max_pages: usize) -> Result<Self> {
        let attr = device.attr();
        if max_pages == 0 || max_pages > attr.max_fast_reg_page_list_len {
            return Err(EMSGSIZE);
        }
        Step::Register.check()?;
        // The bounce buffer of a piece that shares its page can lie in two.
        let pages = max_pages.max(2).min(attr.max_fast_reg_page_list_len);
        let entries = (pages * (PAGE_SIZE / attr.mr_page_size)).try_into()?;
        // SAFETY: The PD is live while `device` is.
        let raw = unsafe { sys::ib_alloc_mr(device.pd(), sys::IB_MR_TYPE_MEM_REG, entries) };
        // SAFETY: `raw` is an error pointer, or a new MR on `device`.
        let mr = unsafe { Mr::from_raw(raw, device) }?;
        if device.has_quirk(Quirk::ReusesRkeys) {
            let key = NEXT_KEY_BYTE.fetch_add(1, Relaxed) as u8;
            // SAFETY: `raw` is new, so no WR points to it.
            unsafe { verbs::ib_update_fast_reg_key(raw, key) };
        }
        // INVARIANT: `mr` was made for `max_pages`, and the list is empty.
        Ok(Self {
            mr,
            list: SgList::new(device),
            extent: Extent::default(),
            max_pages,
            iova: 0,
        })
    }

    /// Gives an MR that is not mapped room to list `pages` pages, or as many as it can have. It sleeps.
    pub(crate) fn reserve(&mut self, pages: usize) -> Result {
        self.list.reserve(pages.min(self.max_pages), GFP_KERNEL)
    }

    pub(crate) fn raw(&self) -> *mut sys::ib_mr {
        self.mr.raw()
    }

    pub(crate) fn device(&self) -> &Device {
        self.mr.device()
    }

    /// The rkey, and the address of the first byte.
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
    /// how many. Their address is `base`, which is a multiple of the page size, plus their offset in
    /// their page.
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
        base: u64,
    ) -> Result<usize> {
        // SAFETY: The caller guarantees what `unmap` needs.
        unsafe { self.unmap() };
        Step::Register.check()?;
        let extent = self.list_pages(memory, cursor, len)?;
        // SAFETY: Each entry is part of `memory` or a page that it owns, and `memory` lives until
        // the list is cleared (caller's guarantee).
        unsafe { self.list.map(dir) }?;
        // INVARIANT: The list has just been mapped.
        self.extent = extent;
        // The device adds the low bits of the address to the DMA address of a page.
        let start = self.list.segments(0).next().ok_or(EINVAL)?.addr % self.page_size() as u64;
        if start != 0 && extent.head != 0 {
            return Err(EINVAL);
        }
        self.iova = base + start + extent.head as u64;
        // SAFETY: No WR points to the MR (caller's guarantee).
        unsafe { self.map_mr_sg() }?;
        Ok(extent.len)
    }

    fn page_size(&self) -> usize {
        self.device().attr().mr_page_size
    }

    /// Fills the empty list.
    fn list_pages(
        &mut self,
        memory: &(impl Memory + ?Sized),
        cursor: &mut Cursor,
        len: usize,
    ) -> Result<Extent> {
        let mut extent = Extent::default();
        let mut pages = 0;
        loop {
            let most = (self.max_pages - pages).min((len - extent.len) / PAGE_SIZE);
            let whole = self.list.append_pages(memory, cursor, most)?;
            extent.len += whole * PAGE_SIZE;
            pages += whole + 1;
            if pages > self.max_pages {
                break;
            }
            let Some(rest) = cursor.peek(memory) else {
                break;
            };
            // Only the first page may start late, and only the last may end early.
            let offset = rest.address % PAGE_SIZE;
            if extent.len == len || (extent.len != 0 && offset != 0) || self.list.is_full() {
                break;
            }
            let taken = rest.len.min(PAGE_SIZE - offset).min(len - extent.len);
            let is_page_ours = taken == PAGE_SIZE || memory.owns_pages(cursor.index);
            if is_page_ours {
                self.list.append(Span {
                    address: rest.address - offset,
                    len: PAGE_SIZE,
                })?;
                extent.head += offset;
                extent.tail = PAGE_SIZE - offset - taken;
            } else {
                // Other objects lie in this page, and must not be copied to a bounce buffer.
                self.list.append(Span { len: taken, ..rest })?;
            }
            cursor.advance(rest, taken);
            extent.len += taken;
            // A slab's object can lie across the edge of a page, and is then still one entry.
            let goes_on = taken < rest.len && rest.len < PAGE_SIZE;
            if extent.tail != 0 || !(is_page_ours || goes_on) {
                break;
            }
        }
        Ok(extent)
    }

    /// Gives the driver the list of mapped pages. It sleeps on no driver that has MRs here.
    ///
    /// # Safety
    ///
    /// No WR points to the MR.
    pub(super) unsafe fn map_mr_sg(&mut self) -> Result {
        let (mr, page_size) = (self.mr.raw(), self.page_size() as c_uint);
        let Extent { head, tail, .. } = self.extent;
        let took_all = self
            .list
            .with_trimmed(head as u32, tail as u32, |list, count| {
                // SAFETY: `list` has `count` mapped entries, and `mr` is live and unused (caller's
                // guarantee). The driver reads `list` only during the call.
                unsafe { sys::ib_map_mr_sg(mr, list, count, ptr::null_mut(), page_size) == count }
            });
        // The call has set `iova` to a DMA address, which no peer should learn.
        // SAFETY: `mr` is live, and the driver is not using it (caller's guarantee).
        unsafe { (*mr).iova = self.iova };
        took_all
            .filter(|&took_all| took_all)
            .map(drop)
            .ok_or(EINVAL)
    }

    /// Lets go of the pages, and does not write them.
    ///
    /// # Safety
    ///
    /// The key is invalid, and no posted WR points to the MR. A LOCAL_INV does not: it has a copy
    /// of the key.
    pub(crate) unsafe fn unmap(&mut self) {
        // SAFETY: No key leads to the pages (caller's guarantee).
        unsafe { self.list.clear(false) };
        self.extent = Extent::default();
    }

    /// How many bytes are mapped.
    pub(super) fn mapped_len(&self) -> usize {
        self.extent.len
    }

    /// Where the mapped part of `range` lies in the list.
    fn in_list(&self, range: Range<usize>) -> Range<usize> {
        let Extent { head, len, .. } = self.extent;
        head + range.start.min(len)..head + range.end.min(len)
    }

    pub(crate) fn sync_for_cpu(&self, range: Range<usize>) {
        self.list.sync_for_cpu(self.in_list(range));
    }

    pub(super) fn sync_for_device(&self, range: Range<usize>) {
        self.list.sync_for_device(self.in_list(range));
    }
}
