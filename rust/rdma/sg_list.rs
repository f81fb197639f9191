// SPDX-License-Identifier: GPL-2.0

//! Pieces of memory that are mapped for DMA by one call. Wraps an array of `struct scatterlist`.
//!
//! C header: [`include/linux/scatterlist.h`](srctree/include/linux/scatterlist.h)
//!
//! An IOMMU gives such a list one range of addresses, and flushes its TLB once as it is unmapped.
//! So the *segments* that the device sees may be fewer than the entries.

use crate::device::Device;
use crate::dma::{self, DataDirection};
use crate::testing::Object;
use core::ops::Range;
use kernel::alloc::Flags;
use kernel::page::PAGE_SIZE;
use kernel::prelude::*;
use kernel_ext::memory::{Cursor, Memory, Span};

/// The most entries of a list that is allocated where sleeping is not allowed.
pub(crate) const MAX_ATOMIC_ENTRIES: usize = PAGE_SIZE / size_of::<sys::scatterlist>();

/// What `dma_get_max_seg_size()` gives for a device that sets no limit. A bounce buffer takes it too.
const MAX_JOINED: usize = 64 << 10;

/// `sg_dma_len()`.
#[inline]
fn dma_len(entry: &mut sys::scatterlist) -> &mut u32 {
    #[cfg(CONFIG_NEED_SG_DMA_LENGTH)]
    return &mut entry.dma_length;
    #[cfg(not(CONFIG_NEED_SG_DMA_LENGTH))]
    return &mut entry.length;
}

/// Dropping it unmaps it, and does not write the memory.
///
/// # Invariants
///
/// If `segments` is 0, each entry has a kernel address in `page_link`, and a length. Otherwise
/// `entries` is mapped on `device` with `dir`, and its first `segments` entries have DMA addresses.
pub(crate) struct SgList {
    entries: KVVec<sys::scatterlist>,
    segments: usize,
    dir: DataDirection,
    device: Device,
}

impl SgList {
    pub(crate) fn new(device: &Device) -> Self {
        Self {
            entries: KVVec::new(),
            segments: 0,
            dir: dma::TO_DEVICE,
            device: device.clone(),
        }
    }

    /// Gives an empty list room for `entries`.
    #[inline]
    pub(crate) fn reserve(&mut self, entries: usize, flags: Flags) -> Result {
        if !self.entries.is_empty() {
            return Err(EBUSY);
        }
        if self.entries.capacity() < entries {
            self.entries = KVVec::with_capacity(entries, flags)?;
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn is_full(&self) -> bool {
        self.entries.len() == self.entries.capacity()
    }

    #[inline]
    fn push(&mut self, span: Span) -> Result {
        if self.segments != 0 {
            return Err(EBUSY);
        }
        // INVARIANT: The entry has the form of one that is not mapped.
        Ok(self.entries.push_within_capacity(sys::scatterlist {
            page_link: span.address,
            length: span.len.try_into()?,
            ..Default::default()
        })?)
    }

    /// Adds an entry to a list that is not mapped, or lengthens the last entry if `span` follows that in memory.
    #[inline]
    pub(crate) fn append(&mut self, span: Span) -> Result {
        match self.entries.last_mut() {
            Some(last)
                if last.page_link.wrapping_add(last.length as usize) == span.address
                    && self.segments == 0
                    && last.length as usize + span.len <= MAX_JOINED =>
            {
                last.length += u32::try_from(span.len)?;
                Ok(())
            }
            _ => self.push(span),
        }
    }

    /// Adds up to `most` spans of `memory`, while each is one whole page. Returns how many.
    ///
    /// Large memory is nearly all such spans, which need few of the checks of [`SgList::append`].
    #[inline(always)]
    pub(crate) fn append_pages(
        &mut self,
        memory: &(impl Memory + ?Sized),
        cursor: &mut Cursor,
        most: usize,
    ) -> Result<usize> {
        let room = self.entries.capacity().wrapping_sub(self.entries.len());
        let first = cursor.index;
        let end = first.saturating_add(most.min(room));
        let page_at = |index| {
            let span = (index < end).then(|| memory.span(index))??;
            (span.len == PAGE_SIZE && span.address % PAGE_SIZE == 0).then_some(span)
        };
        let Some(mut run) = (cursor.offset == 0).then(|| page_at(first)).flatten() else {
            return Ok(0);
        };
        let mut index = first.wrapping_add(1);
        while let Some(page) = page_at(index) {
            if run.address.wrapping_add(run.len) == page.address && run.len < MAX_JOINED {
                run.len = run.len.wrapping_add(PAGE_SIZE);
            } else {
                self.push(core::mem::replace(&mut run, page))?;
            }
            index = index.wrapping_add(1);
        }
        self.push(run)?;
        cursor.index = index;
        Ok(index.wrapping_sub(first))
    }

    /// Maps the entries, and hands them to the device. After an error the list is empty.
    ///
    /// # Safety
    ///
    /// Each entry is in the linear map, and stays allocated until the list is cleared or dropped.
    pub(crate) unsafe fn map(&mut self, dir: DataDirection) -> Result {
        if self.segments != 0 || self.entries.is_empty() {
            return Err(EINVAL);
        }
        let (list, count) = (self.entries.as_mut_ptr(), self.entries.len());
        // SAFETY: A `Device` is registered. `list` has `count` entries in the form that the shim
        // takes (type invariant), whose memory the caller guarantees.
        let segments = unsafe { sys::ulp_dma_map_list(self.device.raw(), list, count, dir) };
        if segments == 0 {
            self.entries.clear();
            return Err(ENOMEM);
        }
        Object::DmaMap.count(1);
        // INVARIANT: The call has mapped the entries to that many segments.
        self.segments = segments;
        self.dir = dir;
        Ok(())
    }

    /// Unmaps and empties it. Only with `syncs` does what the device wrote reach the memory.
    ///
    /// # Safety
    ///
    /// The device has finished with it.
    pub(crate) unsafe fn clear(&mut self, syncs: bool) {
        if core::mem::take(&mut self.segments) != 0 {
            let (list, count) = (self.entries.as_mut_ptr(), self.entries.len());
            // SAFETY: `list` was mapped with this device, count and direction (type invariant).
            unsafe { sys::ulp_dma_unmap_list(self.device.raw(), list, count, self.dir, syncs) };
            Object::DmaMap.count(-1);
        }
        self.entries.clear();
    }

    /// The segments from `first` on, with the lkey for DMA addresses.
    #[inline]
    pub(crate) fn segments(&self, first: usize) -> impl Iterator<Item = sys::ib_sge> + '_ {
        let lkey = self.device.local_dma_lkey();
        let entries = self.entries.get(first..self.segments).unwrap_or_default();
        entries.iter().copied().map(move |mut entry| sys::ib_sge {
            addr: entry.dma_address,
            length: *dma_len(&mut entry),
            lkey,
        })
    }

    /// Lends `read` the segments and their number, less `head` bytes of the first and `tail` of the
    /// last. `ib_map_mr_sg()` takes no length, and siw ignores its offset.
    pub(crate) fn with_trimmed<R>(
        &mut self,
        head: u32,
        tail: u32,
        read: impl FnOnce(*mut sys::scatterlist, c_int) -> R,
    ) -> Option<R> {
        let segments = self.entries.get_mut(..self.segments)?;
        let whole = (*segments.first()?, *segments.last()?);
        let first = segments.first_mut()?;
        first.dma_address += u64::from(head);
        *dma_len(first) -= head;
        *dma_len(segments.last_mut()?) -= tail;
        let result = read(segments.as_mut_ptr(), segments.len() as c_int);
        // INVARIANT: The segments are again as they were mapped.
        (*segments.first_mut()?, *segments.last_mut()?) = whole;
        Some(result)
    }

    fn needs_sync(&self) -> bool {
        // SAFETY: A `Device` is registered.
        unsafe { sys::ulp_dma_dev_need_sync(self.device.raw()) }
    }

    /// Lets the CPU see what the device wrote to these bytes of the list.
    pub(crate) fn sync_for_cpu(&self, range: Range<usize>) {
        if self.dir != dma::TO_DEVICE && self.needs_sync() {
            // SAFETY: `part` lies in a live mapping with this direction (type invariant).
            let sync = |part| unsafe { dma::sync_for_cpu(&self.device, &part, self.dir) };
            for_each_page(self.segments(0), range, sync);
        }
    }

    /// Lets the device see what the CPU wrote to these bytes of the list.
    pub(crate) fn sync_for_device(&self, range: Range<usize>) {
        if self.needs_sync() {
            // SAFETY: `part` lies in a live mapping with this direction (type invariant).
            let sync = |part| unsafe { dma::sync_for_device(&self.device, &part, self.dir) };
            for_each_page(self.segments(0), range, sync);
        }
    }
}

impl Drop for SgList {
    fn drop(&mut self) {
        // SAFETY: Whoever mapped it keeps it, like the memory, until the device has finished.
        unsafe { self.clear(false) };
    }
}

/// Calls `each` for the parts of `segments` that hold the bytes `range` of their concatenation.
/// No part crosses a page, since a segment that an IOMMU has joined is not contiguous in memory.
fn for_each_page(
    segments: impl Iterator<Item = sys::ib_sge>,
    range: Range<usize>,
    mut each: impl FnMut(sys::ib_sge),
) {
    let mut start = 0;
    for segment in segments {
        let end = start + segment.length as usize;
        let (mut at, stop) = (range.start.max(start), range.end.min(end));
        while at < stop {
            let addr = segment.addr + (at - start) as u64;
            let len = (stop - at).min(PAGE_SIZE - addr as usize % PAGE_SIZE);
            each(sys::ib_sge {
                addr,
                length: len as u32,
                ..segment
            });
            at += len;
        }
        start = end;
    }
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kunit_tests(rdma_sg_list)]
mod tests {
    use super::*;
    use crate::client::Client;
    use kernel_ext::bytes::Bytes;

    const EDGE: u64 = 4 * PAGE_SIZE as u64;

    fn syncs(range: Range<usize>, expected: &[(u64, u32)]) -> bool {
        let segments = [(1000, 10), (EDGE - 5, 20), (3000, 5)].map(|(addr, length)| sys::ib_sge {
            addr,
            length,
            lkey: 0,
        });
        let (mut expected, mut is_same) = (expected.iter(), true);
        for_each_page(segments.into_iter(), range, |part| {
            is_same &= expected.next() == Some(&(part.addr, part.length));
        });
        is_same && expected.next().is_none()
    }

    #[test]
    fn only_whole_pages_are_appended_and_no_more_than_fit() -> Result {
        let client = Client::new(c"kunit")?;
        let mut list = SgList::new(&client.any_device()?);
        let memory = Bytes::zeroed(5 * PAGE_SIZE + 1, GFP_KERNEL)?;
        // The room, the offset in the first page and the limit, and then the pages that it takes.
        for (room, offset, most, pages) in [(2, 0, 9, 2), (9, 0, 3, 3), (9, 0, 9, 5), (9, 1, 9, 0)]
        {
            list.entries.clear();
            list.reserve(room, GFP_KERNEL)?;
            let mut cursor = Cursor { index: 0, offset };
            assert_eq!(list.append_pages(&memory, &mut cursor, most)?, pages);
            assert_eq!((cursor.index, cursor.offset), (pages, offset));
            let listed = list.entries.iter().flat_map(|entry| {
                (entry.page_link..entry.page_link + entry.length as usize).step_by(PAGE_SIZE)
            });
            assert!(listed.eq((0..pages).filter_map(|index| Some(memory.span(index)?.address))));
        }
        Ok(())
    }

    #[test]
    fn a_sync_covers_its_range_and_no_more_page_by_page() {
        assert!(syncs(
            0..usize::MAX,
            &[(1000, 10), (EDGE - 5, 5), (EDGE, 15), (3000, 5)]
        ));
        assert!(syncs(
            9..31,
            &[(1009, 1), (EDGE - 5, 5), (EDGE, 15), (3000, 1)]
        ));
        assert!(syncs(16..30, &[(EDGE + 1, 14)]));
        assert!(syncs(12..12, &[]));
    }
}
