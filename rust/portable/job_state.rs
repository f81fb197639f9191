// SPDX-License-Identifier: GPL-2.0

//! The lock-free state of a job in a softirq. It needs no kernel, so that loom can check it.

/// A run has been asked for since the last one began.
const WANTED: u32 = 1;
/// A run is scheduled or under way.
pub const BUSY: u32 = 2;
/// Requests are ignored.
pub const STOPPED: u32 = 4;

/// What is left to do when a run has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AfterRun {
    /// Nothing.
    Idle,
    /// The job is still [`BUSY`], and must be scheduled again.
    RunAgain,
    /// The job was stopped meanwhile, by a task that waits for [`BUSY`] to clear.
    WakeStopper,
}

/// The steps of a job, on the word that holds its state.
pub trait StateWord {
    /// Changes the word atomically, fully ordered even if it stays the same. Returns the old value.
    fn update(&self, change: impl Fn(u32) -> u32) -> u32;

    /// Asks for a run. Returns whether the caller has set [`BUSY`], and so must schedule it.
    #[inline]
    fn request(&self) -> bool {
        let ask = |state| match state & STOPPED {
            0 => WANTED | BUSY,
            _ => state,
        };
        self.update(ask) & (BUSY | STOPPED) == 0
    }

    /// Returns whether this run may call the body.
    #[inline]
    fn begin_run(&self) -> bool {
        self.update(|state| state & !WANTED) & STOPPED == 0
    }

    /// Clears [`BUSY`], unless a request came during the run.
    #[inline]
    fn end_run(&self) -> AfterRun {
        const REQUESTED_AGAIN: u32 = WANTED | BUSY;
        let old = self.update(|state| match state {
            REQUESTED_AGAIN => state,
            _ => state & STOPPED,
        });
        match old {
            BUSY => AfterRun::Idle,
            REQUESTED_AGAIN => AfterRun::RunAgain,
            _ => AfterRun::WakeStopper,
        }
    }

    /// Sets [`STOPPED`]. The caller then waits for [`BUSY`] to clear, after which nothing runs.
    fn refuse_requests(&self) {
        self.update(|state| state | STOPPED);
    }
}

#[cfg(test)]
mod tests {
    //! The interleavings of those who request, run and stop a job.

    use super::{AfterRun, StateWord, BUSY};
    use loom::cell::UnsafeCell;
    use loom::sync::atomic::{AtomicBool, AtomicU32, Ordering::*};
    use loom::thread::{self, JoinHandle};
    use std::rc::Rc;

    #[derive(Default)]
    struct Job {
        state: AtomicU32,
        /// One bit for each piece of work.
        posted: AtomicU32,
        /// loom fails if two accesses are not ordered.
        body: UnsafeCell<()>,
        seen: AtomicU32,
        stopper_woken: AtomicBool,
    }

    impl StateWord for AtomicU32 {
        fn update(&self, change: impl Fn(u32) -> u32) -> u32 {
            self.fetch_update(SeqCst, Relaxed, |state| Some(change(state)))
                .unwrap()
        }
    }

    /// As in the kernel, the softirq runs on the CPU that raised it.
    fn post(job: &Rc<Job>, work: u32) -> JoinHandle<()> {
        let job = job.clone();
        thread::spawn(move || {
            job.posted.fetch_or(work, Relaxed);
            let mut must_run = job.state.request();
            while must_run {
                if job.state.begin_run() {
                    job.body.with_mut(|_| ());
                    job.seen.store(job.posted.load(Relaxed), Relaxed);
                }
                let after = job.state.end_run();
                if after == AfterRun::WakeStopper {
                    job.stopper_woken.store(true, Release);
                }
                must_run = after == AfterRun::RunAgain;
            }
        })
    }

    #[test]
    fn no_request_is_lost_and_no_two_runs_overlap() {
        loom::model(|| {
            let job = Rc::default();
            for requester in [post(&job, 1), post(&job, 2)] {
                requester.join().unwrap();
            }
            assert_eq!((job.seen.load(Relaxed), job.state.load(Relaxed)), (3, 0));
        });
    }

    #[test]
    fn nothing_runs_once_it_has_stopped() {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(3);
        model.check(|| {
            let job = Rc::<Job>::default();
            let requesters = [post(&job, 1), post(&job, 2)];
            job.state.refuse_requests();
            if job.state.load(Acquire) & BUSY != 0 {
                // Without the wake-up this never ends, which loom reports.
                while !job.stopper_woken.load(Acquire) {
                    thread::yield_now();
                }
                assert_eq!(job.state.load(Acquire) & BUSY, 0);
            }
            job.body.with_mut(|_| ());
            let seen = job.seen.load(Relaxed);
            for requester in requesters {
                requester.join().unwrap();
            }
            assert_eq!(job.seen.load(Relaxed), seen);
        });
    }
}
