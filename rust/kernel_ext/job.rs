// SPDX-License-Identifier: GPL-2.0

//! Work that runs on request, never twice at once, and can be stopped for good.
//!
//! Wraps `struct delayed_work` and, for [`Context::Softirq`], `struct irq_poll`. C headers:
//! `include/linux/workqueue.h` and `include/linux/irq_poll.h`. Unlike `kernel::workqueue`, a job
//! can be cancelled and waited for.

mod softirq;

use core::cell::UnsafeCell;
use kernel::prelude::*;
use kernel::sync::{Arc, LockClassKey};
use kernel::time::{msecs_to_jiffies, Msecs};
use kernel::types::Opaque;
use softirq::Softirq;

pub(crate) const ANY_CPU: c_int = sys::wq_misc_consts_WORK_CPU_UNBOUND as c_int;

/// Where a job runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Context {
    /// In a softirq on the requesting CPU. It must not sleep.
    Softirq,
    /// In a high-priority thread on the requesting CPU.
    HighPri,
    /// In a thread on any CPU.
    Background,
}

type Body = KBox<dyn Fn(&Trigger) + Send + Sync>;

/// Asks for a job to run, from any context. Requests do nothing unless its [`Job`] is started.
///
/// # Invariants
///
/// `body` is written only while `work` and `softirq` are stopped and not running. Until then a
/// [`Job`] keeps this value alive. Only one of the two ever runs the body.
#[pin_data]
#[repr(C)]
pub struct Trigger {
    #[pin]
    work: Opaque<sys::delayed_work>,
    queue: *mut sys::workqueue_struct,
    #[pin]
    softirq: Softirq,
    /// If set, `softirq` runs the body, and `work` is only the timer of `schedule_after`.
    in_softirq: bool,
    body: UnsafeCell<Option<Body>>,
}

// SAFETY: Work items and the system's queues may be used by any thread, and the body is `Send`.
unsafe impl Send for Trigger {}
// SAFETY: `body` is `Sync`, and is never written during a run (type invariant).
unsafe impl Sync for Trigger {}

impl Trigger {
    /// Has the job run soon, unless a run is already pending.
    #[doc(alias("queue_work", "irq_poll_sched"))]
    #[inline]
    pub fn schedule(&self) {
        if self.in_softirq {
            self.softirq.request();
        } else {
            self.queue_in(0);
        }
    }

    /// Has the job run after a delay, unless a run is already pending.
    #[doc(alias = "queue_delayed_work")]
    pub fn schedule_after(&self, delay: Msecs) {
        self.queue_in(msecs_to_jiffies(delay));
    }

    /// Has a job that runs in a thread run soon, even if a run is pending after a delay.
    #[doc(alias = "mod_delayed_work")]
    pub fn schedule_now(&self) {
        // SAFETY: `self.work` is initialised, and runs only while a `Job` keeps `self` alive (type
        // invariant).
        unsafe { sys::mod_delayed_work_on(ANY_CPU, self.queue, self.work.get(), 0) };
    }

    /// As [`Trigger::schedule_now`], and sleeps until that run has ended. The job must not call it.
    #[doc(alias = "flush_delayed_work")]
    pub fn run_now(&self) {
        self.schedule_now();
        // SAFETY: `self.work` is initialised, and `self` outlives the call.
        unsafe { sys::flush_delayed_work(self.work.get()) };
    }

    #[inline]
    fn queue_in(&self, jiffies: c_ulong) {
        // SAFETY: `self.work` is initialised, and runs only while a `Job` keeps `self` alive (type
        // invariant).
        unsafe { sys::queue_delayed_work_on(ANY_CPU, self.queue, self.work.get(), jiffies) };
    }

    /// # Safety
    ///
    /// `work` is that of a `Trigger`, and its workqueue is running it.
    unsafe extern "C" fn run(work: *mut sys::work_struct) {
        // SAFETY: `work` starts a `Trigger`, which is alive while its work runs (type invariant).
        let this = unsafe { &*work.cast::<Self>() };
        if this.in_softirq {
            this.softirq.request();
        } else {
            // SAFETY: This function is a run of `this.work`.
            unsafe { this.call_body() };
        }
    }

    /// # Safety
    ///
    /// The caller is a run of `work` or of `softirq`.
    #[inline]
    unsafe fn call_body(&self) {
        // SAFETY: Nothing writes `self.body` during a run (type invariant).
        if let Some(body) = unsafe { &*self.body.get() } {
            body(self);
        }
    }
}

/// Owns a job. Dropping it stops the job, which sleeps.
///
/// # Invariants
///
/// It is the only `Job` of its trigger, whose work is enabled exactly when `started`.
#[doc(alias("work_struct", "delayed_work", "irq_poll"))]
pub struct Job {
    trigger: Arc<Trigger>,
    started: bool,
}

/// Makes a [`Job`] with a lock class of its own.
///
/// `$name` is a C string, such as `c"my_module::state"`, that lockdep shows.
#[macro_export]
macro_rules! new_job {
    ($context:expr, $name:literal $(,)?) => {
        $crate::job::Job::new($context, $name, ::kernel::static_lock_class!())
    };
}

impl Job {
    /// Makes one that is not yet started. See [`new_job`].
    pub fn new(
        context: Context,
        name: &'static CStr,
        key: Pin<&'static LockClassKey>,
    ) -> Result<Self> {
        // SAFETY: The system's workqueues are set during boot and never change.
        let queue = unsafe {
            match context {
                Context::Softirq | Context::HighPri => sys::system_highpri_wq,
                Context::Background => sys::system_dfl_wq,
            }
        };
        // SAFETY: `work` is pinned memory for a work item, and `name` and `key` are static.
        let work = Opaque::ffi_init(|work| unsafe {
            sys::ulp_init_delayed_work(work, Some(Trigger::run), name.as_char_ptr(), key.as_ptr());
            sys::disable_delayed_work(work);
        });
        let trigger = pin_init!(Trigger {
            work <- work,
            queue,
            softirq <- Softirq::new(),
            in_softirq: context == Context::Softirq,
            body: UnsafeCell::new(None),
        });
        // INVARIANT: The trigger is new, and its work is disabled.
        Ok(Self {
            trigger: Arc::pin_init(trigger, GFP_KERNEL)?,
            started: false,
        })
    }

    /// The handle through which any context can ask for a run.
    pub fn trigger(&self) -> &Arc<Trigger> {
        &self.trigger
    }

    /// Sets the body and runs it once, since requests before this were ignored.
    pub fn start(&mut self, body: impl Fn(&Trigger) + Send + Sync + 'static) -> Result {
        let body: Body = KBox::new(body, GFP_KERNEL)?;
        self.stop();
        // SAFETY: `stop` has left the work and the softirq disabled and idle, and only this `Job`
        // writes `body` (type invariant).
        unsafe {
            *self.trigger.body.get() = Some(body);
            sys::enable_delayed_work(self.trigger.work.get());
        }
        self.trigger.softirq.start();
        // INVARIANT: The work has just been enabled.
        self.started = true;
        self.trigger.schedule();
        Ok(())
    }

    /// Cancels a pending run, waits for a current one, and drops the body.
    #[doc(alias = "disable_delayed_work_sync")]
    pub fn stop(&mut self) {
        if core::mem::take(&mut self.started) {
            self.trigger.softirq.stop();
            // SAFETY: The softirq has stopped, and so has `work` once the first call returns. Only
            // this `Job` writes `body` (type invariant).
            unsafe {
                sys::disable_delayed_work_sync(self.trigger.work.get());
                *self.trigger.body.get() = None;
            }
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.stop();
    }
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kunit_tests(ext_job)]
mod tests {
    use super::*;
    use crate::test_support::{pause, Count, CountsDrop};
    use kernel::time::{delay::udelay, Delta};

    const CONTEXTS: [Context; 3] = [Context::Softirq, Context::HighPri, Context::Background];

    fn counting(context: Context, runs: &Count) -> Result<Job> {
        let mut job = new_job!(context, c"kunit")?;
        let runs = runs.clone();
        job.start(move |_| runs.inc())?;
        Ok(job)
    }

    #[test]
    fn starting_runs_it_once_in_its_context() -> Result {
        for context in CONTEXTS {
            let runs = Count::new()?;
            let counted = runs.clone();
            let mut job = new_job!(context, c"kunit")?;
            job.trigger().schedule();
            job.start(move |_| {
                // SAFETY: `current_work` has no requirements.
                let in_worker = !unsafe { sys::current_work() }.is_null();
                if in_worker != (context == Context::Softirq) {
                    counted.inc();
                }
            })?;
            assert!(runs.reaches(1));
            pause();
            assert_eq!(runs.get(), 1);
        }
        Ok(())
    }

    #[test]
    fn a_request_during_a_run_gives_another() -> Result {
        for context in CONTEXTS {
            let runs = Count::new()?;
            let counted = runs.clone();
            let mut job = new_job!(context, c"kunit")?;
            job.start(move |trigger| {
                counted.inc();
                if counted.get() < 100 {
                    trigger.schedule();
                }
            })?;
            job.trigger().schedule();
            assert!(runs.reaches(100));
        }
        Ok(())
    }

    #[test]
    fn stopping_drops_the_body_and_ignores_requests() -> Result {
        for context in CONTEXTS {
            let drops = Count::new()?;
            let held = CountsDrop(drops.clone());
            let mut job = new_job!(context, c"kunit")?;
            job.start(move |_| {
                let _ = &held;
            })?;
            job.stop();
            assert_eq!(drops.get(), 1);

            let runs = Count::new()?;
            let job = counting(context, &runs)?;
            let trigger = job.trigger().clone();
            trigger.schedule_after(20);
            drop(job);
            let before = runs.get();
            trigger.schedule();
            pause();
            assert_eq!(runs.get(), before);
        }
        Ok(())
    }

    /// With one CPU a softirq cannot be caught in its run, and only the threads are checked.
    #[test]
    fn stopping_waits_for_the_run() -> Result {
        for context in CONTEXTS {
            for _ in 0..10 {
                let edges = Count::new()?;
                let counted = edges.clone();
                let mut job = new_job!(context, c"kunit")?;
                job.start(move |trigger| {
                    counted.inc();
                    for _ in 0..20 {
                        udelay(Delta::from_micros(500));
                    }
                    trigger.schedule();
                    counted.inc();
                })?;
                assert!(edges.reaches(1));
                job.stop();
                assert_eq!(edges.get() % 2, 0);
            }
        }
        Ok(())
    }

    #[test]
    fn only_the_now_requests_cut_a_delay_short() -> Result {
        let runs = Count::new()?;
        let job = counting(Context::Background, &runs)?;
        job.trigger().run_now();
        let before = runs.get();
        job.trigger().schedule_after(600_000);
        job.trigger().schedule();
        pause();
        assert_eq!(runs.get(), before);
        job.trigger().schedule_now();
        assert!(runs.reaches(before + 1));
        job.trigger().run_now();
        assert_eq!(runs.get(), before + 2);
        Ok(())
    }
}
