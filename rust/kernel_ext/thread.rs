// SPDX-License-Identifier: GPL-2.0

//! A kernel thread for one call that may block for long, and that can be interrupted.

use crate::system::Time;
use core::ptr::NonNull;
use kernel::error::from_err_ptr;
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel::time::{delay::fsleep, Delta, Msecs};

/// Dropping it interrupts the thread as a signal would, and sleeps until that has ended. If it had
/// not begun, its body is dropped and never runs.
///
/// # Invariants
///
/// `task` is a counted kernel thread that only this value stops. `body` is a leaked box, which only
/// that thread uses until it has ended.
pub struct Thread {
    task: NonNull<sys::task_struct>,
    body: NonNull<dyn Send>,
}

// SAFETY: Any thread may stop another, and the body is `Send`.
unsafe impl Send for Thread {}
// SAFETY: A shared one only reads a word of a counted task.
unsafe impl Sync for Thread {}

impl Thread {
    /// Starts one. It sleeps.
    pub fn spawn<F: FnOnce() + Send + 'static>(name: &CStr, body: F) -> Result<Self> {
        let body = NonNull::from(KBox::leak(KBox::new(Some(body), GFP_KERNEL)?));
        let (place, name) = (body.as_ptr(), name.as_char_ptr());
        // SAFETY: The name is copied, and the thread does not run until it is woken.
        let task = unsafe {
            sys::kthread_create_on_node(
                Some(Self::run::<F>),
                place.cast(),
                sys::NUMA_NO_NODE,
                c"%s".as_char_ptr(),
                name,
            )
        };
        let task = from_err_ptr(task).and_then(|task| NonNull::new(task).ok_or(ENOMEM));
        // SAFETY: There is no thread, so the leaked box is still ours.
        let task = task.inspect_err(|_| drop(unsafe { KBox::from_raw(place) }))?;
        // SAFETY: The thread exists until it has run.
        unsafe {
            sys::get_task_struct(task.as_ptr());
            sys::wake_up_process(task.as_ptr());
        }
        Ok(Self { task, body })
    }

    /// Sleeps until it has ended by itself, or for about `limit`.
    pub fn wait(&self, limit: Msecs) {
        let start = Time::now();
        // SAFETY: By the invariant the task is counted. The field is a word that it sets once.
        let state = unsafe { Atomic::<i32>::from_ptr(&raw mut (*self.task.as_ptr()).exit_state) };
        while state.load(Relaxed) == 0 && start.elapsed().as_millis() < limit.into() {
            fsleep(Delta::from_millis(2));
        }
    }

    /// # Safety
    ///
    /// `body` is that of a `Thread`, and this is its thread.
    unsafe extern "C" fn run<F: FnOnce()>(body: *mut c_void) -> c_int {
        // SAFETY: By the invariant it is alive, and ours alone.
        if let Some(body) = unsafe { &mut *body.cast::<Option<F>>() }.take() {
            body();
        }
        0
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        // SAFETY: By the invariant it is ours to stop, after which the box is ours again.
        unsafe {
            sys::kthread_stop_put(self.task.as_ptr());
            drop(KBox::from_raw(self.body.as_ptr()));
        }
    }
}
