// SPDX-License-Identifier: GPL-2.0

//! The pages that `__rds_rdma_map()` has pinned and passes to `get_mr` as a `struct scatterlist`.
//!
//! C header: `include/linux/scatterlist.h`
//!
//! The pins become the transport's if `get_mr` succeeds. If it fails, the core unpins the pages,
//! but the transport may have kept a clone of the list. So the list only borrows the pages during
//! the call, and afterwards owns either the pins or plain references.

use kernel::page::PAGE_SIZE;
use kernel::prelude::*;
use kernel::sync::atomic::{Acquire, Atomic, Release};
use kernel_ext::pinned::{PageList, Pinned};

/// The memory of one `get_mr`.
pub type MrPages = Pinned<SgPages>;

const BORROWED: u32 = 0;
const PINNED: u32 = 1;
const REFERENCED: u32 = 2;

/// Enough for 8 KiB that is not aligned, which is the block size of a database.
const FEW_PAGES: usize = 3;

/// Two words for each page. Those of a few pages need no allocation.
enum Words {
    Few([usize; 2 * FEW_PAGES], usize),
    Many(KVVec<usize>),
}

impl Words {
    /// It sleeps.
    fn new(pages: usize) -> Result<Self> {
        Ok(match pages {
            ..=FEW_PAGES => Self::Few([0; 2 * FEW_PAGES], pages),
            _ => Self::Many(KVVec::from_elem(0, 2 * pages, GFP_KERNEL)?),
        })
    }

    #[inline]
    fn halves(&self) -> (&[usize], &[usize]) {
        let all = match self {
            Self::Few(words, pages) => words.get(..2 * pages).unwrap_or(words),
            Self::Many(words) => words,
        };
        all.split_at(all.len() / 2)
    }

    fn as_mut_ptr(&mut self) -> *mut usize {
        match self {
            Self::Few(words, _) => words.as_mut_ptr(),
            Self::Many(words) => words.as_mut_ptr(),
        }
    }
}

/// The pages of an [`MrPages`].
///
/// # Invariants
///
/// The first half of `words` is pointers to writable pages of a user, and the second half is their
/// addresses. `hold` says what keeps each page: a pin of the core's, a pin that this value owns, or
/// a reference that it owns.
pub struct SgPages {
    words: Words,
    hold: Atomic<u32>,
    offset: usize,
    len: usize,
}

impl SgPages {
    /// Stands for the `len` bytes at the user's address `start`. It sleeps.
    ///
    /// # Safety
    ///
    /// `sg` is an array of `count` entries, each a whole page that is pinned for writing. Unless
    /// [`SgPages::settle`] is called while those pins last, the result is afterwards only dropped.
    pub(crate) unsafe fn borrow(
        sg: *mut sys::scatterlist,
        count: usize,
        start: u64,
        len: u64,
    ) -> Result<Self> {
        let mut words = Words::new(count)?;
        let pages = words.as_mut_ptr();
        // SAFETY: `sg` has `count` entries by our own requirement, and `pages` has room for twice as
        // many words.
        unsafe { sys::ulp_rds_list_pages(sg, count, pages.cast(), pages.add(count)) };
        // INVARIANT: The core's pins keep the pages, by our own requirement.
        Ok(Self {
            words,
            hold: Atomic::new(BORROWED),
            offset: start as usize % PAGE_SIZE,
            len: len as usize,
        })
    }

    /// Ends the borrow: takes over the pins if `takes_pins`, and otherwise takes references.
    ///
    /// # Safety
    ///
    /// It is called once, while the core still has its pins. If `takes_pins`, the core then gives
    /// them up.
    pub(crate) unsafe fn settle(&self, takes_pins: bool) {
        if takes_pins {
            // INVARIANT: The pins are ours by our own requirement.
            self.hold.store(PINNED, Release);
            return;
        }
        for &page in self.pages() {
            // SAFETY: `page` is a page (type invariant) that the core still has pinned.
            unsafe { sys::ulp_rds_get_page(page as *mut sys::page) };
        }
        // INVARIANT: We have just taken a reference to each page.
        self.hold.store(REFERENCED, Release);
    }

    fn pages(&self) -> &[usize] {
        self.words.halves().0
    }
}

impl Drop for SgPages {
    fn drop(&mut self) {
        match self.hold.load(Acquire) {
            PINNED => {
                let count = self.pages().len();
                let pages = self.words.as_mut_ptr().cast();
                // SAFETY: `pages` is `count` pages on which we own a pin (type invariant).
                unsafe { sys::unpin_user_pages_dirty_lock(pages, count, true) };
            }
            REFERENCED => {
                for &page in self.pages() {
                    // SAFETY: We own a reference to `page` (type invariant).
                    unsafe { sys::ulp_rds_put_page(page as *mut sys::page) };
                }
            }
            _ => {}
        }
    }
}

// SAFETY: Only `hold` changes after `borrow`, and each of its values keeps the pages (type
// invariant). They are a user's and writable, and nothing makes a reference to them.
unsafe impl PageList for SgPages {
    #[inline]
    fn addresses(&self) -> &[usize] {
        self.words.halves().1
    }

    fn offset(&self) -> usize {
        self.offset
    }

    fn bytes(&self) -> usize {
        self.len
    }

    fn is_writable(&self) -> bool {
        true
    }
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kunit_tests(rds_mr_pages)]
mod tests {
    use super::*;
    use kernel::page::Page;
    use kernel::sync::atomic::Relaxed;

    fn references(page: &Page) -> i32 {
        // SAFETY: `page` is alive, and its count is an aligned `atomic_t`.
        unsafe { Atomic::<i32>::from_ptr(&raw mut (*page.as_ptr())._refcount.counter) }
            .load(Relaxed)
    }

    /// # Safety
    ///
    /// The result is dropped before `page`, and is not given its pins.
    unsafe fn borrow(page: &Page, start: u64, len: u64) -> Result<SgPages> {
        let mut sg = sys::scatterlist {
            page_link: page.as_ptr() as usize,
            ..Default::default()
        };
        // SAFETY: `sg` is one whole page. Our reference stands for the pin, by our own requirement.
        unsafe { SgPages::borrow(&mut sg, 1, start, len) }
    }

    #[test]
    fn a_borrowed_list_owns_nothing() -> Result {
        let page = Page::alloc_page(GFP_KERNEL)?;
        // SAFETY: `list` is dropped before `page`, and is not settled.
        let list = unsafe { borrow(&page, 7 * PAGE_SIZE as u64 + 100, 50) }?;
        assert_eq!(
            (list.addresses().len(), list.offset(), list.bytes()),
            (1, 100, 50)
        );
        drop(list);
        assert_eq!(references(&page), 1);
        Ok(())
    }

    #[test]
    fn after_a_failed_get_mr_the_list_holds_its_own_references() -> Result {
        let page = Page::alloc_page(GFP_KERNEL)?;
        // SAFETY: `list` is dropped before `page`, and takes no pins.
        let list = unsafe { borrow(&page, 0, 1) }?;
        // SAFETY: This is the one call for `list`, and `page` is still held.
        unsafe { list.settle(false) };
        assert_eq!(references(&page), 2);
        drop(list);
        assert_eq!(references(&page), 1);
        Ok(())
    }
}
