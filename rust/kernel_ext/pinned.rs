// SPDX-License-Identifier: GPL-2.0

//! A user's pages, pinned for a device.

mod memlock;

use crate::drop_queue::{Deferred, DropQueue};
use crate::memory::{Memory, Span};
use crate::owner::Ref;
use crate::system::may_sleep;
use kernel::iov::{IovIterDest, IovIterSource};
use kernel::page::PAGE_SIZE;
use kernel::prelude::*;
use kernel::sync::atomic::{Acquire, Atomic, Release};
use kernel::sync::Arc;
use memlock::Charge;

const BORROWED: u32 = 0;
const PINNED: u32 = 1;
const REFERENCED: u32 = 2;

/// # Invariants
///
/// It holds each page as `hold` says.
struct PageList {
    /// Each page, and then each one's address in the linear map.
    words: KVVec<usize>,
    hold: Atomic<u32>,
    offset: usize,
    len: usize,
    is_writable: bool,
    /// `None` only while the list is being made.
    charge: Option<Charge>,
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
                    self.is_writable,
                ),
                REFERENCED => self.pages().for_each(|page| sys::ulp_put_page(page)),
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
///
/// Until then they count against the `RLIMIT_MEMLOCK` of the user who pinned them, unless that task
/// had `CAP_IPC_LOCK`. Past the limit, each way of making one fails with `ENOMEM`.
#[derive(Clone)]
pub struct PinnedPages(Arc<Holder>);

impl PinnedPages {
    /// Pins the next bytes of `from`, at most `most` and no further than they are contiguous, and
    /// leaves it where it is. It fails with `EINVAL` unless they are a user's. It sleeps.
    pub fn of_source(
        from: &mut IovIterSource<'_>,
        most: usize,
        drop_queue: &Ref<DropQueue>,
    ) -> Result<Self> {
        // SAFETY: It is a valid iterator, and is borrowed.
        unsafe { Self::of_iterator(from.as_raw(), most, false, drop_queue) }
    }

    /// The same for memory that is to be written.
    pub fn of_dest(
        to: &mut IovIterDest<'_>,
        most: usize,
        drop_queue: &Ref<DropQueue>,
    ) -> Result<Self> {
        // SAFETY: It is a valid iterator that is a destination, and is borrowed.
        unsafe { Self::of_iterator(to.as_raw(), most, true, drop_queue) }
    }

    /// # Safety
    ///
    /// `iterator` is valid and the caller's to use. If `is_writable`, it is a destination.
    unsafe fn of_iterator(
        iterator: *mut sys::iov_iter,
        most: usize,
        is_writable: bool,
        drop_queue: &Ref<DropQueue>,
    ) -> Result<Self> {
        let (room, mut offset) = (most / PAGE_SIZE + 2, 0);
        let mut words = KVVec::<usize>::with_capacity(2 * room, GFP_KERNEL)?;
        let start = words.as_mut_ptr();
        // SAFETY: The caller vouches for the iterator, and there are two words for each page.
        let len = unsafe { sys::ulp_pin_iterator(iterator, most, start, room, &mut offset) };
        let len = usize::try_from(len).map_err(|_| Error::from_errno(len as c_int))?;
        // SAFETY: The call has written two words for each page that the bytes touch.
        unsafe { words.inc_len(2 * (offset + len).div_ceil(PAGE_SIZE)) };
        let list = PageList {
            words,
            hold: Atomic::new(PINNED),
            offset,
            len,
            is_writable,
            charge: None,
        };
        Self::new(list, drop_queue)
    }

    fn new(mut list: PageList, drop_queue: &Ref<DropQueue>) -> Result<Self> {
        list.charge = Some(Charge::new(list.count())?);
        let holder = Holder(Some(Deferred::new(list, drop_queue)?));
        Ok(Self(Arc::new(holder, GFP_KERNEL)?))
    }

    /// Stands for pages that someone else has pinned.
    ///
    /// # Safety
    ///
    /// `list` is `count` whole pages, pinned for writing, of which `len` bytes from `start` use
    /// all. [`PinnedPages::settle`] is called before they can be unpinned.
    pub unsafe fn borrow(
        list: *mut sys::scatterlist,
        count: usize,
        start: u64,
        len: u64,
        drop_queue: &Ref<DropQueue>,
    ) -> Result<Self> {
        let mut words = KVVec::<usize>::with_capacity(2 * count, GFP_KERNEL)?;
        // SAFETY: The call writes `count` words to each half.
        unsafe {
            let start = words.as_mut_ptr();
            sys::ulp_list_pages(list, count, start.cast(), start.add(count));
            words.inc_len(2 * count);
        }
        let list = PageList {
            words,
            hold: Atomic::new(BORROWED),
            offset: start as usize % PAGE_SIZE,
            len: len as usize,
            is_writable: true,
            charge: None,
        };
        Self::new(list, drop_queue)
    }

    fn list(&self) -> Option<&PageList> {
        self.0 .0.as_deref()
    }

    /// Takes over borrowed pins if they are `adopted`. If not, clones hold plain references.
    ///
    /// # Safety
    ///
    /// It is called once, on borrowed pages. Their lender still has its pins, and gives them up if
    /// `adopted`.
    pub unsafe fn settle(self, adopted: bool) {
        if let Some(list) = self.list() {
            for page in list.pages().filter(|_| !adopted) {
                // SAFETY: The page is still pinned.
                unsafe { sys::ulp_get_page(page) };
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

// SAFETY: Each page is held, by its lender or by the list, while a clone lives. They are a user's,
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
        self.list().is_some_and(|list| list.is_writable)
    }
}
