// SPDX-License-Identifier: GPL-2.0

//! The device's memory regions, beneath [`FastRegMr`](crate::FastRegMr) and the sinks of reads.

use crate::dma::Way;
use crate::testing::{Object, Step};
use crate::{Device, RemoteAddr};
use core::mem::MaybeUninit;
use core::ptr;
use kernel::error::from_err_ptr;
use kernel::page::PAGE_SIZE;
use kernel::prelude::*;
use kernel_ext::memory::{Cursor, Memory};

/// # Invariants
///
/// `raw` is a region on `device` that only this value changes or deregisters.
pub(crate) struct Mr {
    raw: *mut sys::ib_mr,
    pub(crate) device: Device,
}

// SAFETY: Any thread may use a region.
unsafe impl Send for Mr {}
// SAFETY: A shared one only reads fields that `&mut self` changes.
unsafe impl Sync for Mr {}

impl Mr {
    /// # Safety
    ///
    /// `raw` is an error, or a new region on `device`.
    pub(crate) unsafe fn adopt(raw: *mut sys::ib_mr, device: &Device) -> Result<Self> {
        let raw = from_err_ptr(raw)?;
        Object::FastRegMr.count(1);
        Ok(Self {
            raw,
            device: device.clone(),
        })
    }

    pub(crate) fn raw(&self) -> *mut sys::ib_mr {
        self.raw
    }

    pub(crate) fn rkey(&self) -> u32 {
        // SAFETY: By the invariant it is alive.
        unsafe { (*self.raw).rkey }
    }

    pub(crate) fn lkey(&self) -> u32 {
        // SAFETY: By the invariant it is alive.
        unsafe { (*self.raw).lkey }
    }
}

impl Drop for Mr {
    fn drop(&mut self) {
        // SAFETY: It is ours by the invariant.
        unsafe { sys::ib_dereg_mr_user(self.raw, ptr::null_mut()) };
        Object::FastRegMr.count(-1);
    }
}

/// # Invariants
///
/// Each segment is a live mapping on `device` with `way`.
struct Mapping {
    segments: KVVec<sys::ib_sge>,
    way: Way,
    device: Device,
}

impl Mapping {
    fn clear(&mut self) {
        for segment in &self.segments {
            // SAFETY: By the invariant it is mapped, and it is forgotten next. `FastMr` does this
            // only when no key leads to it.
            unsafe { self.device.unmap(segment, self.way) };
        }
        self.segments.clear();
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        self.clear();
    }
}

/// Room for the list of pages that a driver is shown.
pub(crate) struct PageTable(KVVec<MaybeUninit<sys::scatterlist>>);

// SAFETY: It is only scratch memory.
unsafe impl Send for PageTable {}
// SAFETY: A shared one gives access to nothing.
unsafe impl Sync for PageTable {}

impl PageTable {
    pub(crate) fn new(pages: usize) -> Result<Self> {
        let mut table = KVVec::with_capacity(pages, GFP_KERNEL)?;
        // SAFETY: The room is there, and its elements need no initialising.
        unsafe { table.inc_len(pages) };
        Ok(Self(table))
    }

    pub(crate) fn grow(&mut self, pages: usize) -> Result {
        if self.0.len() < pages {
            *self = Self::new(pages)?;
        }
        Ok(())
    }
}

/// A region for fast registration, and the pages that it is set to.
pub(crate) struct FastMr {
    /// First, so that it is deregistered before the pages are unmapped.
    pub(crate) mr: Mr,
    mapping: Mapping,
    pub(crate) pages: usize,
    address: u64,
}

impl FastMr {
    pub(crate) fn new(device: &Device, pages: usize) -> Result<Self> {
        if pages == 0 || pages > device.attr().max_fast_reg_page_list_len {
            return Err(EMSGSIZE);
        }
        Step::Register.check()?;
        let mapping = Mapping {
            segments: KVVec::with_capacity(pages, GFP_KERNEL)?,
            way: crate::dma::BOTH_WAYS,
            device: device.clone(),
        };
        let (domain, kind) = (device.domain(), sys::IB_MR_TYPE_MEM_REG);
        // SAFETY: The domain is alive, and the result is new and on its device.
        let mr = unsafe { Mr::adopt(sys::ib_alloc_mr(domain, kind, pages as u32), device) }?;
        Ok(Self {
            mr,
            mapping,
            pages,
            address: 0,
        })
    }

    /// The key, and the address of the first byte: its offset in its page.
    pub(crate) fn remote(&self) -> RemoteAddr {
        RemoteAddr {
            rkey: self.mr.rkey(),
            addr: self.address,
        }
    }

    /// Steps the part of the keys that is ours to choose.
    ///
    /// # Safety
    ///
    /// The key is invalid, and no request points to the region. An invalidation only copies a key.
    pub(crate) unsafe fn inc_rkey(&mut self) {
        let variant = self.mr.rkey().wrapping_add(1) & 0xff;
        // SAFETY: The region is alive, and the driver is not looking at it.
        unsafe {
            (*self.mr.raw).lkey = self.mr.lkey() & !0xff | variant;
            (*self.mr.raw).rkey = self.mr.rkey() & !0xff | variant;
        }
    }

    /// Sets the region to the next bytes of `memory`: at most `len`, and up to the first gap.
    /// Returns how many.
    ///
    /// # Safety
    ///
    /// As for [`FastMr::unmap`]. `memory` then lives until that is called, or this is dropped.
    pub(crate) unsafe fn map(
        &mut self,
        memory: &(impl Memory + ?Sized),
        cursor: &mut Cursor,
        len: usize,
        way: Way,
        table: &mut PageTable,
    ) -> Result<usize> {
        self.mapping.clear();
        self.mapping.way = way;
        Step::Register.check()?;
        let (most, mut mapped) = (self.pages.min(table.0.len()), 0);
        while mapped < len && self.mapping.segments.len() < most {
            let Some(rest) = cursor.peek(memory) else {
                break;
            };
            let mut span = rest;
            let offset = span.address % PAGE_SIZE;
            if mapped != 0 && offset != 0 {
                break;
            }
            span.len = span.len.min(PAGE_SIZE - offset).min(len - mapped);
            // SAFETY: The span is part of `memory`, which the caller keeps.
            let segment = unsafe { self.mapping.device.map(span, way) }?;
            // There is room for `pages`.
            self.mapping
                .segments
                .push_within_capacity(segment)
                .map_err(|_| EINVAL)?;
            cursor.advance(rest, span.len);
            mapped += span.len;
            if offset + span.len != PAGE_SIZE {
                break;
            }
        }
        self.show_to_driver(table)?;
        Ok(mapped)
    }

    fn show_to_driver(&mut self, table: &mut PageTable) -> Result {
        let segments = &self.mapping.segments;
        self.address = segments.first().ok_or(EINVAL)?.addr % PAGE_SIZE as u64;
        let (list, count) = (table.0.as_mut_ptr().cast(), segments.len() as c_int);
        // SAFETY: `map` made at least one segment, and no more than the table has room for.
        unsafe { sys::ulp_sg_describe(list, segments.as_ptr(), segments.len()) };
        // SAFETY: The list has `count` entries, no more than the region has room for, and is used
        // only during the call. The address replaces a DMA address, which no peer should learn.
        let taken = unsafe {
            let taken = sys::ib_map_mr_sg(
                self.mr.raw,
                list,
                count,
                ptr::null_mut(),
                PAGE_SIZE as c_uint,
            );
            (*self.mr.raw).iova = self.address;
            taken
        };
        (taken == count).then_some(()).ok_or(EINVAL)
    }

    /// Lets go of the pages.
    ///
    /// # Safety
    ///
    /// The key is invalid, and no request points to the region. An invalidation only copies a key.
    pub(crate) unsafe fn unmap(&mut self) {
        self.mapping.clear();
    }

    /// Makes what the device wrote visible to the CPU, or the reverse.
    pub(crate) fn sync(&self, for_cpu: bool) {
        let Mapping {
            segments,
            way,
            device,
        } = &self.mapping;
        for segment in segments.iter().filter(|_| !device.maps_virtually()) {
            // SAFETY: By the invariant of `Mapping` it is mapped.
            unsafe {
                match for_cpu {
                    true => device.sync_for_cpu(segment, *way),
                    false => device.sync_for_device(segment, *way),
                }
            }
        }
    }
}
