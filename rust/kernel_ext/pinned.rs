// SPDX-License-Identifier: GPL-2.0

//! A user's pages, pinned for a device.
//!
//! Wraps `iov_iter_extract_pages()` and `unpin_user_pages_dirty_lock()`.
//!
//! C headers: `include/linux/uio.h` and `include/linux/mm.h`
//!
//! Unpinning marks the pages dirty, which sleeps, but a completion may drop them in a softirq. So a
//! drop always leaves the unpinning to a worker. A caller that may sleep, and that must not return
//! to its user with the pages still pinned, keeps a clone and ends with [`Pinned::unpin`].

mod memlock;

use crate::drop_queue::{Deferred, DropQueue};
use crate::memory::{Memory, Span};
use crate::owner::Ref;
use core::mem::ManuallyDrop;
use kernel::iov::{IovIterDest, IovIterSource};
use kernel::page::PAGE_SIZE;
use kernel::prelude::*;
use kernel::sync::Arc;
use memlock::Charge;

/// Holds the pages of a range of a user's memory. Its drop lets go of them, and may sleep.
///
/// # Safety
///
/// For as long as the value lives, even if it moves:
///
/// - Each method gives the same answer.
/// - Each address is that of a whole page in the kernel's linear map, which is not freed.
/// - No Rust reference to those pages is ever made. If [`PageList::is_writable`], they may be
///   written.
pub unsafe trait PageList: Send + Sync + 'static {
    /// The kernel's address of each page that the range touches.
    fn addresses(&self) -> &[usize];

    /// Where the range starts in its first page.
    fn offset(&self) -> usize;

    /// The length of the range.
    fn bytes(&self) -> usize;

    /// Whether a device may write it.
    fn is_writable(&self) -> bool;
}

struct Charged<L> {
    list: L,
    /// After `list`, so that the pages count until they are unpinned.
    _charge: Charge,
}

struct Holder<L: PageList> {
    pages: ManuallyDrop<Deferred<Charged<L>>>,
    /// Set by [`Pinned::unpin`], whose caller may sleep.
    unpins_on_drop: bool,
}

impl<L: PageList> Drop for Holder<L> {
    fn drop(&mut self) {
        // SAFETY: `self.pages` is taken only here, and is not used again.
        let pages = unsafe { ManuallyDrop::take(&mut self.pages) };
        if self.unpins_on_drop {
            drop(pages.into_inner());
        }
    }
}

/// A shared [`PageList`] that may be dropped in any context. The last clone lets go of the pages.
///
/// Until then they count against the `RLIMIT_MEMLOCK` of the user who pinned them, unless that task
/// had `CAP_IPC_LOCK`. Past the limit, each way of making one fails with `ENOMEM`.
pub struct Pinned<L: PageList>(Arc<Holder<L>>);

impl<L: PageList> Clone for Pinned<L> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<L: PageList> Pinned<L> {
    /// Charges `list` to the calling task's user. It sleeps.
    pub fn new(list: L, drop_queue: &Ref<DropQueue>) -> Result<Self> {
        let charged = Charged {
            _charge: Charge::new(list.addresses().len())?,
            list,
        };
        let holder = Holder {
            pages: ManuallyDrop::new(Deferred::new(charged, drop_queue)?),
            unpins_on_drop: false,
        };
        Ok(Self(Arc::new(holder, GFP_KERNEL)?))
    }

    /// Drops this clone. If it is the last, the pages are unpinned when this returns. It sleeps.
    pub fn unpin(self) {
        if let Some(mut holder) = Arc::into_unique_or_drop(self.0) {
            holder.unpins_on_drop = true;
        }
    }

    /// What holds the pages.
    #[inline]
    pub fn list(&self) -> &L {
        &self.0.pages.list
    }

    /// How many pages the range touches.
    pub fn pages(&self) -> usize {
        self.list().addresses().len()
    }

    /// How many bytes it has.
    pub fn bytes(&self) -> usize {
        self.list().bytes()
    }
}

// SAFETY: `self` keeps its list alive. Each span lies within one page of that list, which by the
// contract of `PageList` stays allocated, and to which no reference exists that a write could break.
unsafe impl<L: PageList> Memory for Pinned<L> {
    #[inline]
    fn span(&self, index: usize) -> Option<Span> {
        let list = self.list();
        let (&page, later) = list.addresses().get(index..)?.split_first()?;
        if index != 0 && !later.is_empty() {
            return Some(Span {
                address: page,
                len: PAGE_SIZE,
            });
        }
        let start = if index == 0 { list.offset() } else { 0 };
        let end = (list.offset() + list.bytes())
            .saturating_sub(index * PAGE_SIZE)
            .min(PAGE_SIZE);
        Some(Span {
            address: page + start,
            len: end.saturating_sub(start),
        })
    }

    fn is_writable(&self) -> bool {
        self.list().is_writable()
    }

    fn owns_pages(&self, _: usize) -> bool {
        true
    }
}

/// Pages that were pinned from an `iov_iter`.
///
/// # Invariants
///
/// The first half of `words` is pointers to pages, on each of which this value owns a pin. The pins
/// allow writing if `is_writable`. The second half is the addresses of those pages.
pub struct IterPages {
    words: KVVec<usize>,
    offset: usize,
    len: usize,
    is_writable: bool,
}

impl IterPages {
    /// # Safety
    ///
    /// `iter` is a valid iterator that the caller has borrowed mutably. If `is_writable`, it is a
    /// destination.
    unsafe fn pin(iter: *mut sys::iov_iter, most: usize, is_writable: bool) -> Result<Self> {
        let max_pages = most / PAGE_SIZE + 2;
        let mut words = KVVec::<usize>::with_capacity(2 * max_pages, GFP_KERNEL)?;
        let start = words.as_mut_ptr();
        let mut offset = 0;
        // SAFETY: `iter` is valid by our own requirement, and `start` has room for two words for
        // each of `max_pages`.
        let len = unsafe { sys::ulp_pin_iterator(iter, most, start, max_pages, &mut offset) };
        let len = usize::try_from(len).map_err(|_| Error::from_errno(len as c_int))?;
        // SAFETY: The call has written two words to `words` for each page that the bytes touch.
        unsafe { words.inc_len(2 * (offset + len).div_ceil(PAGE_SIZE)) };
        // INVARIANT: `ulp_pin_iterator` has pinned the pages, for writing if `iter` is a destination,
        // and has written both halves.
        Ok(Self {
            words,
            offset,
            len,
            is_writable,
        })
    }
}

impl Drop for IterPages {
    fn drop(&mut self) {
        let count = self.words.len() / 2;
        let pages = self.words.as_mut_ptr().cast();
        // SAFETY: `pages` is `count` pointers to pages on which we own a pin (type invariant).
        unsafe { sys::unpin_user_pages_dirty_lock(pages, count, self.is_writable) };
    }
}

// SAFETY: No field changes after `pin`, and the pins keep the pages (type invariant). They are a
// user's, so nothing makes a reference to them.
unsafe impl PageList for IterPages {
    #[inline]
    fn addresses(&self) -> &[usize] {
        self.words.split_at(self.words.len() / 2).1
    }

    fn offset(&self) -> usize {
        self.offset
    }

    fn bytes(&self) -> usize {
        self.len
    }

    fn is_writable(&self) -> bool {
        self.is_writable
    }
}

/// A part of the buffer of a user's read or write.
pub type PinnedPages = Pinned<IterPages>;

impl PinnedPages {
    /// Pins the next bytes of `from`, at most `most` and no further than they are contiguous, and
    /// leaves it where it is. It fails with `EINVAL` unless they are a user's. It sleeps.
    pub fn of_source(
        from: &mut IovIterSource<'_>,
        most: usize,
        drop_queue: &Ref<DropQueue>,
    ) -> Result<Self> {
        // SAFETY: `from` is a valid iterator, and is borrowed mutably.
        let list = unsafe { IterPages::pin(from.as_raw(), most, false) }?;
        Self::new(list, drop_queue)
    }

    /// The same for memory that is to be written.
    pub fn of_dest(
        to: &mut IovIterDest<'_>,
        most: usize,
        drop_queue: &Ref<DropQueue>,
    ) -> Result<Self> {
        // SAFETY: `to` is a valid iterator that is a destination, and is borrowed mutably.
        let list = unsafe { IterPages::pin(to.as_raw(), most, true) }?;
        Self::new(list, drop_queue)
    }
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kunit_tests(ext_pinned)]
mod tests {
    use super::*;
    use crate::memory::Cursor;
    use kernel::error::to_result;
    use kernel::sync::atomic::{Atomic, Relaxed};
    use kernel::types::Opaque;
    use kernel::uaccess::{UserPtr, UserSlice};

    /// `GUP_PIN_COUNTING_BIAS`: what a pin adds to the count of a small page.
    const PIN_BIAS: i32 = 1 << 10;

    /// Has no pages, and notes the task that drops it.
    struct Witness(Arc<Atomic<i32>>);

    impl Drop for Witness {
        fn drop(&mut self) {
            self.0.store(current!().pid(), Relaxed);
        }
    }

    // SAFETY: The answers are constant, and there is no address.
    unsafe impl PageList for Witness {
        fn addresses(&self) -> &[usize] {
            &[]
        }

        fn offset(&self) -> usize {
            0
        }

        fn bytes(&self) -> usize {
            0
        }

        fn is_writable(&self) -> bool {
            false
        }
    }

    /// Maps anonymous memory for the test's task, until the test ends.
    fn map(len: usize) -> usize {
        const READ_WRITE: usize = 0x3;
        const PRIVATE_ANONYMOUS: usize = 0x22;
        // SAFETY: This is a test's own thread, and no file is passed.
        unsafe {
            let test = sys::kunit_get_current_test();
            sys::kunit_vm_mmap(
                test,
                core::ptr::null_mut(),
                0,
                len,
                READ_WRITE,
                PRIVATE_ANONYMOUS,
                0,
            )
        }
    }

    /// Pins at most `most` of the `len` bytes at `address`, as a write does.
    fn pin(address: usize, len: usize, most: usize, queue: &Ref<DropQueue>) -> Result<PinnedPages> {
        let iter = Opaque::<sys::iov_iter>::uninit();
        // SAFETY: `iter` is valid for writing, and the call checks the address. 1 is `ITER_SOURCE`.
        to_result(unsafe { sys::import_ubuf(1, address as *mut c_void, len, iter.get()) })?;
        // SAFETY: `iter` is now a valid source, and nothing else uses it.
        PinnedPages::of_source(unsafe { IovIterSource::from_raw(iter.get()) }, most, queue)
    }

    #[test]
    fn unpin_of_the_last_clone_acts_in_the_calling_task() -> Result {
        let queue = DropQueue::new(c"test")?;
        let dropped_by = Arc::new(Atomic::new(0), GFP_KERNEL)?;
        let pages = Pinned::new(Witness(dropped_by.clone()), &queue.share())?;
        pages.clone().unpin();
        assert_eq!(dropped_by.load(Relaxed), 0);
        pages.unpin();
        assert_eq!(dropped_by.load(Relaxed), current!().pid());
        Ok(())
    }

    #[test]
    fn a_drop_is_left_to_a_worker() -> Result {
        let queue = DropQueue::new(c"test")?;
        let dropped_by = Arc::new(Atomic::new(0), GFP_KERNEL)?;
        drop(Pinned::new(Witness(dropped_by.clone()), &queue.share())?);
        drop(queue);
        assert!(dropped_by.load(Relaxed) != 0);
        assert!(dropped_by.load(Relaxed) != current!().pid());
        Ok(())
    }

    #[test]
    fn spans_are_the_users_bytes_and_no_more() -> Result {
        let queue = DropQueue::new(c"test")?;
        let start = map(3 * PAGE_SIZE) + PAGE_SIZE - 3;
        let user = UserSlice::new(UserPtr::from_addr(start), 6);
        user.writer().write_slice(b"abcdef")?;
        let pages = pin(start, 2 * PAGE_SIZE, PAGE_SIZE + 8, &queue.share())?;
        assert_eq!((pages.pages(), pages.bytes()), (3, PAGE_SIZE + 8));
        let lens = [0, 1, 2, 3].map(|index| pages.span(index).map(|span| span.len));
        assert_eq!(lens, [Some(3), Some(PAGE_SIZE), Some(5), None]);
        let mut seen = [0; 6];
        assert!(Cursor::default().read(&pages, &mut seen));
        assert_eq!(&seen, b"abcdef");
        assert!(!pages.is_writable());
        Ok(())
    }

    #[test]
    fn unpin_gives_back_the_pin() -> Result {
        let queue = DropQueue::new(c"test")?;
        let start = map(PAGE_SIZE);
        let user = UserSlice::new(UserPtr::from_addr(start), 1);
        user.writer().write_slice(b"a")?;
        let pages = pin(start, 1, 1, &queue.share())?;
        let page = *pages.list().words.first().ok_or(EINVAL)? as *mut sys::page;
        // SAFETY: `page` is mapped until the test ends, and its count is an aligned `atomic_t`.
        let count = unsafe { Atomic::<i32>::from_ptr(&raw mut (*page)._refcount.counter) };
        assert_eq!(count.load(Relaxed) / PIN_BIAS, 1);
        pages.unpin();
        assert_eq!(count.load(Relaxed) / PIN_BIAS, 0);
        Ok(())
    }

    #[test]
    fn memory_that_is_empty_or_not_mapped_is_refused() -> Result {
        let queue = DropQueue::new(c"test")?;
        let start = map(PAGE_SIZE);
        assert_eq!(pin(start, 0, 1, &queue.share()).err(), Some(EINVAL));
        assert_eq!(pin(PAGE_SIZE, 1, 1, &queue.share()).err(), Some(EFAULT));
        Ok(())
    }
}
