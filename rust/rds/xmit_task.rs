// SPDX-License-Identifier: GPL-2.0

//! Which task is in a connection's `rds_send_xmit()`.
//!
//! Only a user of io_uring is noted, since only such a task may wait in `free_mr`, and it must not
//! do so from inside a send loop.

use kernel::sync::atomic::{Atomic, Relaxed};
use kernel::task::Task;
use kernel_ext::once::Once;

/// A prime, since the addresses of tasks differ by multiples of their size.
const BUCKETS: usize = 251;

/// How many of the tasks that hash to each are noted. Only a task's own count must be up to date.
static NOTED: [Atomic<u32>; BUCKETS] = [const { Atomic::new(0) }; BUCKETS];

fn bucket(task: usize) -> Option<&'static Atomic<u32>> {
    NOTED.get(task % BUCKETS)
}

/// `false` if the calling task is in no send loop, so that no connection need be asked.
pub fn caller_may_be_sending() -> bool {
    bucket(Task::current_raw() as usize).is_none_or(|noted| noted.load(Relaxed) != 0)
}

/// The address of the task, or 0. Only the holder of `RDS_IN_XMIT` writes it.
pub(crate) struct XmitTask(Atomic<usize>);

impl XmitTask {
    pub(crate) fn new() -> Self {
        Self(Atomic::new(0))
    }

    pub(crate) fn is_caller(&self) -> bool {
        self.0.read_once() == Task::current_raw() as usize
    }

    #[inline]
    pub(crate) fn enter(&self) {
        // SAFETY: `ulp_rds_is_io_uring_task` only reads the state of the current task.
        if unsafe { sys::ulp_rds_is_io_uring_task() } {
            let task = Task::current_raw() as usize;
            self.0.write_once(task);
            if let Some(noted) = bucket(task) {
                noted.add(1, Relaxed);
            }
        }
    }

    #[inline]
    pub(crate) fn leave(&self) {
        let task = self.0.read_once();
        if task != 0 {
            self.0.write_once(0);
            if let Some(noted) = bucket(task) {
                noted.fetch_sub(1, Relaxed);
            }
        }
    }
}
