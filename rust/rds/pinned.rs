// SPDX-License-Identifier: GPL-2.0

//! A user's pages that the core has pinned for a registration.
//!
//! The pins become the transport's if it succeeds. If it fails the core unpins, and any clone that
//! the transport kept holds plain references instead.

use kernel::page::PAGE_SIZE;
use kernel::prelude::*;
use kernel::sync::atomic::{Acquire, Atomic, Release};
use kernel::sync::Arc;
use kernel_ext::memory::{Memory, Span};
use kernel_ext::owner::Ref;
use kernel_ext::reaper::{Deferred, Reaper};
use kernel_ext::system::may_sleep;

const BORROWED: u32 = 0;
const PINNED: u32 = 1;
const REFERENCED: u32 = 2;

/// # Invariants
///
/// It holds each page as `hold` says. `addresses` are theirs in the linear map.
struct PageList {
    pages: KVec<*mut sys::page>,
    addresses: KVec<usize>,
    hold: Atomic<u32>,
    offset: usize,
    len: usize,
}

// SAFETY: Any thread may release a page.
unsafe impl Send for PageList {}
// SAFETY: A shared one only reads its lists.
unsafe impl Sync for PageList {}

impl Drop for PageList {
    fn drop(&mut self) {
        // SAFETY: By the invariant we hold them in that way. `Holder` has seen to the context.
        unsafe {
            match self.hold.load(Acquire) {
                PINNED => sys::unpin_user_pages_dirty_lock(
                    self.pages.as_mut_ptr(),
                    self.pages.len(),
                    true,
                ),
                REFERENCED => self
                    .pages
                    .iter()
                    .for_each(|&page| sys::ulp_rds_put_page(page)),
                _ => {}
            }
        }
    }
}

/// Unpins at once where it can, since a user who flushes expects that. Dirtying a page sleeps.
struct Holder(Option<Deferred<PageList>>);

impl Drop for Holder {
    fn drop(&mut self) {
        if may_sleep() {
            drop(self.0.take().map(Deferred::into_inner));
        }
    }
}

/// A range of a user's memory. The pages are unpinned when the last clone is dropped.
#[derive(Clone)]
pub struct PinnedPages(Arc<Holder>);

impl PinnedPages {
    /// # Safety
    ///
    /// `list` is `count` whole pages, pinned for writing, of which `len` bytes from `start` use
    /// all. [`PinnedPages::settle`] is called before the core can unpin them.
    pub(crate) unsafe fn new(
        list: *mut sys::scatterlist,
        count: usize,
        start: u64,
        len: u64,
        reaper: &Ref<Reaper>,
    ) -> Result<Self> {
        let (mut pages, mut addresses) = (
            KVec::with_capacity(count, GFP_KERNEL)?,
            KVec::with_capacity(count, GFP_KERNEL)?,
        );
        // SAFETY: Both have room for `count`, and the call writes that many to each.
        unsafe {
            sys::ulp_rds_list_pages(list, count, pages.as_mut_ptr(), addresses.as_mut_ptr());
            pages.inc_len(count);
            addresses.inc_len(count);
        }
        let list = PageList {
            pages,
            addresses,
            hold: Atomic::new(BORROWED),
            offset: start as usize % PAGE_SIZE,
            len: len as usize,
        };
        Ok(Self(Arc::new(
            Holder(Some(Deferred::new(list, reaper)?)),
            GFP_KERNEL,
        )?))
    }

    fn list(&self) -> Option<&PageList> {
        self.0 .0.as_deref()
    }

    /// # Safety
    ///
    /// It is called once. The core gives up its pins if `adopted`, and still has them.
    pub(crate) unsafe fn settle(self, adopted: bool) {
        if let Some(list) = self.list() {
            for &page in list.pages.iter().filter(|_| !adopted) {
                // SAFETY: The page is still pinned.
                unsafe { sys::ulp_rds_get_page(page) };
            }
            list.hold
                .store(if adopted { PINNED } else { REFERENCED }, Release);
        }
    }

    /// How many pages the range touches.
    pub fn pages(&self) -> usize {
        self.list().map_or(0, |list| list.pages.len())
    }

    /// How many bytes it has.
    pub fn bytes(&self) -> usize {
        self.list().map_or(0, |list| list.len)
    }
}

// SAFETY: Each page is held, by the core or by the list, while a clone lives. They are a user's,
// who may change them at any time.
unsafe impl Memory for PinnedPages {
    #[inline]
    fn span(&self, index: usize) -> Option<Span> {
        let list = self.list()?;
        let page = list.addresses.get(index)?;
        let start = if index == 0 { list.offset } else { 0 };
        let end = (list.offset + list.len)
            .saturating_sub(index * PAGE_SIZE)
            .min(PAGE_SIZE);
        Some(Span {
            address: page + start,
            len: end.saturating_sub(start),
        })
    }

    fn is_writable(&self) -> bool {
        true
    }
}
