// SPDX-License-Identifier: GPL-2.0

//! The pieces that received and packed data is kept in.

use core::alloc::Layout;
use core::ptr::NonNull;
use kernel::alloc::{AllocError, Allocator, Flags, NumaNode};
use kernel::page::PAGE_SIZE;
use kernel::prelude::*;

/// A piece of data. It cannot grow beyond the capacity that it was made with.
///
/// One that is larger than a page is made only if such memory is at hand, whatever the flags.
pub type Chunk = kernel::alloc::Vec<u8, PageOrSlab>;

/// Makes an empty chunk that, if `len` is the size of a page, is one.
///
/// That costs more than `kmalloc`, whose slabs of such objects are eight pages. But after a burst,
/// the chunks that stay would keep many of those nearly empty.
#[inline]
pub fn unpooled(len: usize, flags: Flags) -> Result<Chunk> {
    if len != PAGE_SIZE {
        return Ok(Chunk::with_capacity(len, flags)?);
    }
    // SAFETY: It has no requirements.
    let page = NonNull::new(unsafe { sys::ulp_alloc_page_chunk(flags.contains(GFP_KERNEL)) })
        .ok_or(ENOMEM)?;
    // SAFETY: The page has that capacity, and the allocator frees pages as if they were its own.
    Ok(unsafe { Chunk::from_raw_parts(page.as_ptr().cast(), 0, len) })
}

/// Appends `bytes` with one copy. It fails with `ENOSPC` unless the chunk has room for them.
#[inline]
pub fn append(chunk: &mut Chunk, bytes: &[u8]) -> Result {
    let room = chunk
        .spare_capacity_mut()
        .get_mut(..bytes.len())
        .ok_or(ENOSPC)?;
    // SAFETY: Both are of that length and cannot overlap, and the copy initialises the room.
    unsafe {
        bytes
            .as_ptr()
            .copy_to_nonoverlapping(room.as_mut_ptr().cast(), bytes.len());
        chunk.inc_len(bytes.len());
    }
    Ok(())
}

/// Allocates with `kmalloc`, and also frees the pages of [`unpooled`].
pub struct PageOrSlab;

// SAFETY: Both kinds of memory are in the linear map, aligned as `MIN_ALIGN` says, and valid until
// they are freed. The kernel knows which kind an address is.
unsafe impl Allocator for PageOrSlab {
    const MIN_ALIGN: usize = align_of::<u64>();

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
            (None, 0) => Some(NonNull::<u64>::dangling().cast()),
            (Some(old), 0) => {
                // SAFETY: The caller vouches that it is ours, and was made with that size.
                unsafe { sys::ulp_free_chunk(old.as_ptr().cast(), old_layout.size() == PAGE_SIZE) };
                Some(NonNull::<u64>::dangling().cast())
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
