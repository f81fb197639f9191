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
/// It holds each page as `hold` says.
struct PageList {
    /// Each page, and then each one's address in the linear map.
    words: KVec<usize>,
    hold: Atomic<u32>,
    offset: usize,
    len: usize,
}

impl PageList {
    fn count(&self) -> usize {
        self.words.len() / 2
    }

    fn pages(&self) -> impl Iterator<Item = *mut sys::page> + '_ {
        self.words
            .iter()
            .take(self.count())
            .map(|&page| page as *mut sys::page)
    }
}

impl Drop for PageList {
    fn drop(&mut self) {
        // SAFETY: By the invariant we hold them in that way. `Holder` has seen to the context.
        unsafe {
            match self.hold.load(Acquire) {
                PINNED => sys::unpin_user_pages_dirty_lock(
                    self.words.as_mut_ptr().cast(),
                    self.count(),
                    true,
                ),
                REFERENCED => self.pages().for_each(|page| sys::ulp_rds_put_page(page)),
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
        let mut words = KVec::<usize>::with_capacity(2 * count, GFP_KERNEL)?;
        // SAFETY: The call writes `count` words to each half.
        unsafe {
            let start = words.as_mut_ptr();
            sys::ulp_rds_list_pages(list, count, start.cast(), start.add(count));
            words.inc_len(2 * count);
        }
        let list = PageList {
            words,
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
            for page in list.pages().filter(|_| !adopted) {
                // SAFETY: The page is still pinned.
                unsafe { sys::ulp_rds_get_page(page) };
            }
            list.hold
                .store(if adopted { PINNED } else { REFERENCED }, Release);
        }
    }

    /// How many pages the range touches.
    pub fn pages(&self) -> usize {
        self.list().map_or(0, PageList::count)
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
        let page = list.words.get(list.count().checked_add(index)?)?;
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
