// SPDX-License-Identifier: GPL-2.0

//! The pieces that received and packed data is kept in.

use core::alloc::Layout;
use core::ptr::NonNull;
use kernel::alloc::{AllocError, Allocator, Flags, NumaNode};
use kernel::page::PAGE_SIZE;
use kernel::prelude::*;

/// A piece of data. It cannot grow beyond the capacity that it was made with.
pub type Chunk = kernel::alloc::Vec<u8, PageOrSlab>;

/// Takes whole pages from the page allocator, and anything else from `kmalloc`.
///
/// A slab of page-sized objects is eight pages. After a burst, the few chunks that stay would keep
/// many such slabs nearly empty.
pub struct PageOrSlab;

// SAFETY: Both kinds of memory are in the linear map, aligned as `MIN_ALIGN` says, and valid until
// they are freed. The size, which `free` is given again, tells them apart.
unsafe impl Allocator for PageOrSlab {
    const MIN_ALIGN: usize = 1;

    #[inline]
    unsafe fn realloc(
        old: Option<NonNull<u8>>,
        layout: Layout,
        old_layout: Layout,
        flags: Flags,
        _: NumaNode,
    ) -> Result<NonNull<[u8]>, AllocError> {
        let old = old.filter(|_| old_layout.size() != 0);
        let start = match (old, layout.size()) {
            _ if layout.align() > Self::MIN_ALIGN => None,
            (None, 0) => Some(NonNull::dangling()),
            (Some(old), 0) => {
                // SAFETY: The caller vouches that it is ours, and was made with that size.
                unsafe { sys::ulp_free_chunk(old.as_ptr().cast(), old_layout.size() == PAGE_SIZE) };
                Some(NonNull::dangling())
            }
            (None, size) => {
                let (may_sleep, zeroed) = (flags.contains(GFP_KERNEL), flags.contains(__GFP_ZERO));
                // SAFETY: It has no requirements.
                NonNull::new(unsafe { sys::ulp_alloc_chunk(size, may_sleep, zeroed) }.cast())
            }
            (Some(_), _) => None,
        };
        Ok(NonNull::slice_from_raw_parts(
            start.ok_or(AllocError)?,
            layout.size(),
        ))
    }
}
