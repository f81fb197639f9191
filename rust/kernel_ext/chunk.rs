// SPDX-License-Identifier: GPL-2.0

//! The pieces that received and packed data is kept in.

use core::alloc::Layout;
use core::ptr::NonNull;
use kernel::alloc::{AllocError, Allocator, Flags, NumaNode};
use kernel::prelude::*;

/// A piece of data. It cannot grow beyond the capacity that it was made with.
///
/// One that is larger than a page is allocated without reclaim, whatever the flags, so it fails
/// easily.
pub type Chunk = kernel::alloc::Vec<u8, Slab>;

/// Appends `bytes` with one copy. It fails with `ENOSPC` unless the chunk has room for them.
#[inline]
pub fn append(chunk: &mut Chunk, bytes: &[u8]) -> Result {
    let room = chunk
        .spare_capacity_mut()
        .get_mut(..bytes.len())
        .ok_or(ENOSPC)?;
    let to = room.as_mut_ptr().cast();
    // SAFETY: `room` is as long as `bytes`, and a shared slice cannot overlap a mutable one.
    unsafe { bytes.as_ptr().copy_to_nonoverlapping(to, bytes.len()) };
    // SAFETY: The copy has initialised that many spare bytes of `chunk`.
    unsafe { chunk.inc_len(bytes.len()) };
    Ok(())
}

/// Allocates with `kmalloc`, where the kernel's `Kmalloc` takes the slower `krealloc`.
pub struct Slab;

// SAFETY: What `kmalloc` returns is aligned to `MIN_ALIGN`, and valid until it is freed.
unsafe impl Allocator for Slab {
    const MIN_ALIGN: usize = align_of::<u64>();

    #[inline]
    unsafe fn realloc(
        old: Option<NonNull<u8>>,
        layout: Layout,
        old_layout: Layout,
        flags: Flags,
        _: NumaNode,
    ) -> Result<NonNull<[u8]>, AllocError> {
        // An allocation of size 0 is only a dangling pointer.
        let old = if old_layout.size() == 0 { None } else { old };
        let start = match (old, layout.size()) {
            _ if layout.align() > Self::MIN_ALIGN => None,
            (None, 0) => Some(NonNull::<u64>::dangling().cast()),
            (Some(old), 0) => {
                // SAFETY: The caller guarantees that `old` is from this allocator, with
                // `old_layout`.
                unsafe { sys::kfree(old.as_ptr().cast()) };
                Some(NonNull::<u64>::dangling().cast())
            }
            (None, size) => {
                let may_sleep = flags.contains(GFP_KERNEL);
                let zeroed = flags.contains(__GFP_ZERO);
                // SAFETY: `ulp_alloc_chunk` has no requirements.
                NonNull::new(unsafe { sys::ulp_alloc_chunk(size, may_sleep, zeroed) }.cast())
            }
            // A chunk is never resized.
            (Some(_), _) => None,
        };
        Ok(NonNull::slice_from_raw_parts(
            start.ok_or(AllocError)?,
            layout.size(),
        ))
    }
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kunit_tests(ext_chunk)]
mod tests {
    use super::*;

    #[test]
    fn a_chunk_holds_its_length_and_no_more() -> Result {
        for len in [1, 4095, 4096] {
            let bytes = KVec::from_elem(0xa5, len, GFP_KERNEL)?;
            let mut chunk = Chunk::with_capacity(len, GFP_KERNEL)?;
            append(&mut chunk, &bytes)?;
            assert_eq!(append(&mut chunk, &[0]), Err(ENOSPC));
            assert_eq!(chunk.as_slice(), bytes.as_slice());
        }
        Ok(())
    }

    #[test]
    fn a_chunk_does_not_grow() -> Result {
        let mut chunk = Chunk::with_capacity(1, GFP_KERNEL)?;
        chunk.push(7, GFP_KERNEL)?;
        assert!(chunk.push(8, GFP_KERNEL).is_err());
        assert_eq!(chunk.as_slice(), [7]);
        Ok(())
    }

    #[test]
    fn too_strict_an_alignment_is_refused() {
        assert!(kernel::alloc::Box::<u64, Slab>::new(0, GFP_KERNEL).is_ok());
        assert!(kernel::alloc::Box::<u128, Slab>::new(0, GFP_KERNEL).is_err());
    }
}
