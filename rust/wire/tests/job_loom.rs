// SPDX-License-Identifier: GPL-2.0

//! The interleavings of those who request, run and stop a job of `kernel_ext`.

#[path = "../../kernel_ext/job/marks.rs"]
mod marks;

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU32, Ordering::*};
use loom::thread::{self, JoinHandle};
use marks::{Marks, BUSY};
use std::rc::Rc;

#[derive(Default)]
struct Job {
    marks: AtomicU32,
    /// One bit for each piece of work.
    posted: AtomicU32,
    /// loom fails if two accesses are not ordered.
    body: UnsafeCell<()>,
    seen: AtomicU32,
}

impl Marks for AtomicU32 {
    fn update(&self, change: impl Fn(u32) -> u32) -> u32 {
        self.fetch_update(SeqCst, Relaxed, |marks| Some(change(marks)))
            .unwrap()
    }
}

/// As in the kernel, the softirq runs on the CPU that raised it.
fn post(job: &Rc<Job>, work: u32) -> JoinHandle<()> {
    let job = job.clone();
    thread::spawn(move || {
        job.posted.fetch_or(work, Relaxed);
        let mut must_run = job.marks.request();
        while must_run {
            if job.marks.begin_run() {
                job.body.with_mut(|_| ());
                job.seen.store(job.posted.load(Relaxed), Relaxed);
            }
            must_run = job.marks.end_run();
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
        assert_eq!((job.seen.load(Relaxed), job.marks.load(Relaxed)), (3, 0));
    });
}

#[test]
fn nothing_runs_once_it_has_stopped() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let job = Rc::<Job>::default();
        let requesters = [post(&job, 1), post(&job, 2)];
        job.marks.refuse_requests();
        while job.marks.load(Acquire) & BUSY != 0 {
            thread::yield_now();
        }
        job.body.with_mut(|_| ());
        let seen = job.seen.load(Relaxed);
        for requester in requesters {
            requester.join().unwrap();
        }
        assert_eq!(job.seen.load(Relaxed), seen);
    });
}
