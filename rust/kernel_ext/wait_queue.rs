// SPDX-License-Identifier: GPL-2.0

//! Wraps `struct wait_queue_head`, for a wait that has a time limit and that no signal ends. The
//! `kernel` crate's `CondVar` has each of those, but not both.
//!
//! C header: `include/linux/wait.h`

use kernel::prelude::*;
use kernel::sync::lock::{Backend, Guard};
use kernel::sync::LockClassKey;
use kernel::task::{MAX_SCHEDULE_TIMEOUT, TASK_NORMAL, TASK_UNINTERRUPTIBLE};
use kernel::time::Jiffies;
use kernel::types::Opaque;

/// Tasks that wait for a change of something under a lock.
///
/// # Invariants
///
/// `head` is initialised.
#[pin_data]
pub struct WaitQueue {
    #[pin]
    head: Opaque<sys::wait_queue_head>,
}

// SAFETY: `head` belongs to no thread.
unsafe impl Send for WaitQueue {}
// SAFETY: `head` has a lock of its own.
unsafe impl Sync for WaitQueue {}

/// Makes the initialiser of a [`WaitQueue`], with a lock class of its own.
///
/// `$name` is a C string, such as `c"my_module::state"`, that lockdep shows.
#[macro_export]
macro_rules! new_wait_queue {
    ($name:literal $(,)?) => {
        $crate::wait_queue::WaitQueue::new($name, ::kernel::static_lock_class!())
    };
}

impl WaitQueue {
    /// A time limit that never ends.
    pub const FOREVER: Jiffies = MAX_SCHEDULE_TIMEOUT as Jiffies;

    /// See [`new_wait_queue`].
    pub fn new(name: &'static CStr, key: Pin<&'static LockClassKey>) -> impl PinInit<Self> {
        // INVARIANT: This initialises `head`.
        pin_init!(Self {
            // SAFETY: `head` is pinned memory for a wait queue, and `name` and `key` are static.
            head <- Opaque::ffi_init(|head| unsafe {
                sys::__init_waitqueue_head(head, name.as_char_ptr(), key.as_ptr())
            }),
        })
    }

    /// Drops `guard`, and sleeps until [`WaitQueue::wake_all`] or for `limit`. Returns what is left
    /// of that, which is 0 if it has ended. A wake-up under the same lock cannot be missed.
    ///
    /// It may return early, so the caller must take the lock and look again.
    pub fn wait<T: ?Sized, B: Backend>(&self, guard: Guard<'_, T, B>, limit: Jiffies) -> Jiffies {
        let entry = Opaque::<sys::wait_queue_entry>::uninit();
        // SAFETY: `entry` is valid for writing.
        unsafe { sys::init_wait(entry.get()) };
        // SAFETY: `self.head` is initialised (type invariant). So is `entry`, which does not move
        // until `finish_wait`.
        unsafe {
            sys::prepare_to_wait_exclusive(self.head.get(), entry.get(), TASK_UNINTERRUPTIBLE)
        };
        drop(guard);
        // SAFETY: `schedule_timeout` takes any limit from 0 to `FOREVER`.
        let left = unsafe { sys::schedule_timeout(limit.min(Self::FOREVER) as c_long) };
        // SAFETY: `entry` was added to `self.head` above.
        unsafe { sys::finish_wait(self.head.get(), entry.get()) };
        left as Jiffies
    }

    /// Wakes every task that waits. It may be called in any context.
    #[inline]
    pub fn wake_all(&self) {
        // SAFETY: `self.head` is initialised (type invariant).
        unsafe { sys::__wake_up(self.head.get(), TASK_NORMAL, 0, core::ptr::null_mut()) };
    }
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kunit_tests(ext_wait_queue)]
mod tests {
    use super::*;
    use crate::job::Context;
    use crate::{new_bh_lock, new_job};
    use kernel::sync::Arc;
    use kernel::time::msecs_to_jiffies;

    #[test]
    fn a_wait_that_nobody_ends_uses_up_its_limit() -> Result {
        let queue = KBox::pin_init(new_wait_queue!(c"test"), GFP_KERNEL)?;
        let lock = KBox::pin_init(new_bh_lock!((), c"test"), GFP_KERNEL)?;
        assert_eq!(queue.wait(lock.lock(), 2), 0);
        Ok(())
    }

    #[test]
    fn a_waker_that_needs_the_lock_ends_the_wait() -> Result {
        let queue = Arc::pin_init(new_wait_queue!(c"test"), GFP_KERNEL)?;
        let is_waiting = Arc::pin_init(new_bh_lock!(false, c"test"), GFP_KERNEL)?;
        let mut waker = new_job!(Context::Background, c"test")?;
        let shared = (queue.clone(), is_waiting.clone());
        waker.start(move |_| {
            if *shared.1.lock() {
                shared.0.wake_all();
            }
        })?;
        let mut guard = is_waiting.lock();
        *guard = true;
        waker.trigger().schedule();
        assert!(queue.wait(guard, msecs_to_jiffies(10_000)) != 0);
        Ok(())
    }
}
