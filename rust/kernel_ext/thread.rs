// SPDX-License-Identifier: GPL-2.0

//! A kernel thread for one call that may block for long, and that can be interrupted.
//!
//! Wraps a kthread. C header: `include/linux/kthread.h`.

use core::ptr::NonNull;
use kernel::error::from_err_ptr;
use kernel::prelude::*;
use kernel::sync::{Arc, Completion};
use kernel::time::{msecs_to_jiffies, Msecs};

// `Completion` is nothing but its C structure, so a pointer to it can be cast.
static_assert!(size_of::<Completion>() == size_of::<sys::completion>());

/// Dropping it interrupts the thread as a signal would, and sleeps until that has ended. If it had
/// not begun, its body is dropped and never runs.
///
/// # Invariants
///
/// `task` is a counted kernel thread that only this value stops. `body` is a leaked box, which only
/// that thread uses until it has ended.
#[doc(alias("kthread", "kthread_run"))]
pub struct Thread {
    task: NonNull<sys::task_struct>,
    body: NonNull<dyn Send>,
    returned: Arc<Completion>,
}

// SAFETY: Any thread may stop a kthread, and `body` is `Send`.
unsafe impl Send for Thread {}
// SAFETY: `&Thread` gives access only to `returned`, which is `Sync`.
unsafe impl Sync for Thread {}

impl Thread {
    /// Starts a thread that calls `body`. It sleeps.
    pub fn spawn(name: &CStr, body: impl FnOnce() + Send + 'static) -> Result<Self> {
        let returned = Arc::pin_init(Completion::new(), GFP_KERNEL)?;
        let completion = returned.clone();
        let body = move || {
            body();
            completion.complete_all();
        };
        Self::start(name, body, returned)
    }

    fn start<F>(name: &CStr, body: F, returned: Arc<Completion>) -> Result<Self>
    where
        F: FnOnce() + Send + 'static,
    {
        let body = NonNull::from(KBox::leak(KBox::new(Some(body), GFP_KERNEL)?));
        // SAFETY: `name` is copied, and `body` is the argument that `run::<F>` expects.
        let task = unsafe {
            sys::kthread_create_on_node(
                Some(Self::run::<F>),
                body.as_ptr().cast(),
                sys::NUMA_NO_NODE,
                c"%s".as_char_ptr(),
                name.as_char_ptr(),
            )
        };
        let task = from_err_ptr(task).and_then(|task| NonNull::new(task).ok_or(ENOMEM));
        // SAFETY: No thread was made, so nothing else has the leaked box `body`.
        let task = task.inspect_err(|_| drop(unsafe { KBox::from_raw(body.as_ptr()) }))?;
        // SAFETY: `task` cannot exit before it is woken, and by then it is counted.
        unsafe {
            sys::get_task_struct(task.as_ptr());
            sys::wake_up_process(task.as_ptr());
        }
        // INVARIANT: `task` has just been counted, and has the only other pointer to `body`.
        Ok(Self {
            task,
            body,
            returned,
        })
    }

    /// Sleeps until the body has returned, or for `limit`.
    pub fn wait(&self, limit: Msecs) {
        let returned = Arc::as_ptr(&self.returned).cast_mut().cast();
        // SAFETY: `returned` is an initialised completion, which `self` keeps alive.
        unsafe { sys::wait_for_completion_timeout(returned, msecs_to_jiffies(limit)) };
    }

    /// # Safety
    ///
    /// `body` is that of a `Thread`, and this is its thread.
    unsafe extern "C" fn run<F: FnOnce()>(body: *mut c_void) -> c_int {
        // SAFETY: `body` is alive, and only this thread uses it (type invariant).
        if let Some(body) = unsafe { &mut *body.cast::<Option<F>>() }.take() {
            body();
        }
        0
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        // SAFETY: `self.task` is counted, and only this value stops it (type invariant).
        unsafe { sys::kthread_stop_put(self.task.as_ptr()) };
        // SAFETY: The thread has ended, so nothing else uses the leaked box `self.body`.
        drop(unsafe { KBox::from_raw(self.body.as_ptr()) });
    }
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kunit_tests(ext_thread)]
mod tests {
    use super::*;
    use crate::test_support::{pause, Count};
    use kernel::time::{Instant, Monotonic};

    #[test]
    fn the_wait_ends_when_the_body_returns() -> Result {
        let done = Count::new()?;
        let counted = done.clone();
        let thread = Thread::spawn(c"kunit", move || {
            pause();
            counted.inc();
        })?;
        let start = Instant::<Monotonic>::now();
        thread.wait(10_000);
        assert_eq!(done.get(), 1);
        assert!(start.elapsed().as_millis() < 9000);
        Ok(())
    }

    #[test]
    fn the_wait_has_a_limit_and_the_drop_interrupts() -> Result {
        let steps = Count::new()?;
        let counted = steps.clone();
        let thread = Thread::spawn(c"kunit", move || {
            counted.inc();
            // SAFETY: This is a task, and it holds no lock.
            if unsafe { sys::msleep_interruptible(20_000) } != 0 {
                counted.inc();
            }
        })?;
        assert!(steps.reaches(1));
        thread.wait(20);
        assert_eq!(steps.get(), 1);
        drop(thread);
        assert_eq!(steps.get(), 2);
        Ok(())
    }
}
