// SPDX-License-Identifier: GPL-2.0

//! Makes a value whose drop sleeps safe to drop in any context.
//!
//! Wraps `struct workqueue_struct`. C header: `include/linux/workqueue.h`.

use crate::owner::{Owner, Ref};
use core::mem::ManuallyDrop;
use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;
use kernel::prelude::*;
use kernel::types::Opaque;

/// A workqueue that drops values. It is held by an [`Owner`], whose drop waits for every
/// [`Deferred`] made from it; a module's code is thus not unloaded under one.
///
/// # Invariants
///
/// The pointer is a workqueue that only this value destroys.
pub struct DropQueue(NonNull<sys::workqueue_struct>);

// SAFETY: Any thread may destroy a workqueue.
unsafe impl Send for DropQueue {}
// SAFETY: Any number of threads may queue work on a workqueue at once.
unsafe impl Sync for DropQueue {}

impl DropQueue {
    /// Allocates an unbound workqueue of that name.
    pub fn new(name: &CStr) -> Result<Owner<Self>> {
        // SAFETY: `name` is a C string, which is copied.
        let queue = unsafe { sys::ulp_alloc_workqueue(name.as_char_ptr()) };
        // INVARIANT: The workqueue is new.
        let this = Self(NonNull::new(queue).ok_or(ENOMEM)?);
        Owner::new::<Error>(Ok(this), GFP_KERNEL)
    }
}

impl Drop for DropQueue {
    fn drop(&mut self) {
        // SAFETY: Only this value destroys `self.0` (type invariant). The call waits for work items
        // that are still returning.
        unsafe { sys::destroy_workqueue(self.0.as_ptr()) };
    }
}

#[repr(C)]
struct DropWork<T> {
    work: Opaque<sys::work_struct>,
    value: T,
    drop_queue: Ref<DropQueue>,
}

/// A box whose drop hands its value to a [`DropQueue`]. The value does not move until it is dropped
/// or taken out.
pub struct Deferred<T: Send + 'static>(ManuallyDrop<KBox<DropWork<T>>>);

// SAFETY: The work item is not touched until the drop, and the other fields are `Send`.
unsafe impl<T: Send> Send for Deferred<T> {}
// SAFETY: `&Deferred<T>` gives only `&T`.
unsafe impl<T: Send + Sync> Sync for Deferred<T> {}

impl<T: Send + 'static> Deferred<T> {
    /// Boxes `value`. It may sleep, and drops the value if it fails.
    pub fn new(value: T, drop_queue: &Ref<DropQueue>) -> Result<Self> {
        let work = DropWork {
            work: Opaque::uninit(),
            value,
            drop_queue: drop_queue.clone(),
        };
        Ok(Self(ManuallyDrop::new(KBox::new(work, GFP_KERNEL)?)))
    }

    /// Takes the value out, for a caller that may sleep.
    pub fn into_inner(self) -> T {
        let mut this = ManuallyDrop::new(self);
        // SAFETY: `this` is not used again, nor dropped.
        KBox::into_inner(unsafe { ManuallyDrop::take(&mut this.0) }).value
    }

    /// # Safety
    ///
    /// `work` starts a leaked `KBox<DropWork<T>>`, which this call takes over.
    unsafe extern "C" fn run(work: *mut sys::work_struct) {
        // SAFETY: The caller guarantees that `work` starts a leaked box. A work item may free
        // itself.
        drop(unsafe { KBox::from_raw(work.cast::<DropWork<T>>()) });
    }
}

impl<T: Send + 'static> Drop for Deferred<T> {
    fn drop(&mut self) {
        // The worker may drop the box, and its hold on the queue, before `queue_work_on` returns.
        let drop_queue = self.0.drop_queue.clone();
        // SAFETY: `self.0` is not used again.
        let work = KBox::into_raw(unsafe { ManuallyDrop::take(&mut self.0) });
        // SAFETY: `work` is a leaked box that starts with its work item, and `run` takes it over.
        // `drop_queue` keeps the workqueue alive.
        unsafe {
            sys::ulp_init_work(work.cast(), Some(Self::run));
            sys::queue_work_on(crate::job::ANY_CPU, drop_queue.0.as_ptr(), work.cast());
        }
    }
}

impl<T: Send + 'static> Deref for Deferred<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0.value
    }
}

impl<T: Send + 'static> DerefMut for Deferred<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0.value
    }
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kunit_tests(ext_drop_queue)]
mod tests {
    use super::*;
    use crate::test_support::{pause, Count, CountsDrop};

    /// Its drop sleeps, and then counts itself if it runs in another task than the one that made it.
    struct Sleeper {
        maker: kernel::task::Pid,
        dropped_elsewhere: Count,
    }

    impl Sleeper {
        fn new(count: &Count) -> Self {
            Self {
                maker: current!().pid(),
                dropped_elsewhere: count.clone(),
            }
        }
    }

    impl Drop for Sleeper {
        fn drop(&mut self) {
            pause();
            if current!().pid() != self.maker {
                self.dropped_elsewhere.inc();
            }
        }
    }

    #[test]
    fn a_worker_drops_the_value_and_the_queue_waits_for_it() -> Result {
        let count = Count::new()?;
        let queue = DropQueue::new(c"kunit")?;
        let deferred = Deferred::new(Sleeper::new(&count), &queue.share())?;
        let lock = KBox::pin_init(crate::new_bh_lock!((), c"kunit"), GFP_KERNEL)?;
        let guard = lock.lock();
        drop(deferred);
        drop(guard);
        drop(queue);
        assert_eq!(count.get(), 1);
        Ok(())
    }

    #[test]
    fn a_value_that_is_taken_out_never_reaches_the_queue() -> Result {
        let count = Count::new()?;
        let queue = DropQueue::new(c"kunit")?;
        let value = Deferred::new(CountsDrop(count.clone()), &queue.share())?.into_inner();
        drop(queue);
        assert_eq!(count.get(), 0);
        drop(value);
        assert_eq!(count.get(), 1);
        Ok(())
    }
}
