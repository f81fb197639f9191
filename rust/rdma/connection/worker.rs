// SPDX-License-Identifier: GPL-2.0

//! Steps a connection on the system's workqueue.

use super::machine::Connection;
use super::protocol::Protocol;
use super::stopped::Stopped;
use crate::reason::DropReason;
use kernel::prelude::*;
use kernel::sync::atomic::{Acquire, AtomicFlag, Release};
use kernel::sync::{Arc, LockClassKey, Mutex, SetOnce};
use kernel::time::Msecs;
use kernel_ext::job::{Context, Job, Trigger};
use kernel_ext::new_job;

struct Flags {
    is_stopping: AtomicFlag,
    has_stopped: AtomicFlag,
    /// The protocol's own reason to stop.
    failure: SetOnce<DropReason>,
}

/// Reaches a [`Worker`] from any context.
#[derive(Clone)]
pub struct WorkerHandle {
    trigger: Arc<Trigger>,
    flags: Arc<Flags>,
}

impl WorkerHandle {
    /// Has the connection stepped soon. This is what [`Protocol::wake`] calls.
    pub fn wake(&self) {
        self.trigger.schedule_now();
    }

    /// Has the connection stopped soon.
    pub fn stop(&self) {
        self.flags.is_stopping.store(true, Release);
        self.wake();
    }

    /// Has it stopped soon for a reason, such as [`DropReason::PeerRequest`] for a bad message.
    pub fn fail(&self, reason: DropReason) {
        self.flags.failure.populate(reason);
        self.stop();
    }
}

/// A connection of any protocol.
trait Task: Send + Sync {
    /// Steps it, or stops it. Returns how soon it must be stepped again.
    fn run(&self, is_stopping: bool) -> Option<Msecs>;
}

struct Running<P: Protocol, F> {
    connection: Pin<KBox<Mutex<Option<Connection<P>>>>>,
    stopped: F,
    flags: Arc<Flags>,
}

impl<P, F> Task for Running<P, F>
where
    P: Protocol<State = ()> + Unpin,
    F: Fn(&P, Stopped) + Send + Sync,
{
    fn run(&self, is_stopping: bool) -> Option<Msecs> {
        let mut slot = self.connection.lock();
        if !is_stopping {
            if let Ok(delay) = (*slot).as_mut()?.step(&mut ()) {
                return delay;
            }
        }
        let connection = slot.take()?;
        drop(slot);
        let protocol = connection.protocol().clone();
        let mut stopped = connection.stop(&mut ());
        if let Some(&reason) = self.flags.failure.as_ref() {
            stopped.reason = Some(reason);
        }
        (self.stopped)(&protocol, stopped);
        self.flags.has_stopped.store(true, Release);
        None
    }
}

/// Runs one [`Connection`] until it fails or is told to stop. Dropping it stops the connection and
/// waits for that, so drop it where you may sleep, and not from a method of its protocol.
pub struct Worker {
    job: Job,
    handle: WorkerHandle,
    task: Option<Arc<dyn Task>>,
}

impl Worker {
    /// Makes one that has no connection yet, so that the protocol can be given its handle.
    pub fn new() -> Result<Self> {
        let job = new_job!(Context::Background, c"rdma_ulp::Worker")?;
        let flags = Flags {
            is_stopping: AtomicFlag::new(false),
            has_stopped: AtomicFlag::new(false),
            failure: SetOnce::new(),
        };
        let handle = WorkerHandle {
            trigger: job.trigger().clone(),
            flags: Arc::new(flags, GFP_KERNEL)?,
        };
        Ok(Self {
            job,
            handle,
            task: None,
        })
    }

    /// Its handle.
    pub fn handle(&self) -> &WorkerHandle {
        &self.handle
    }

    /// Whether its connection has stopped, and `stopped` has returned.
    pub fn has_stopped(&self) -> bool {
        self.handle.flags.has_stopped.load(Acquire)
    }

    /// Starts to step `connection`. When that has stopped, `stopped` is called, once: it must take
    /// the queues from the protocol and [`close`](Stopped::close) or drop them.
    ///
    /// It fails with `EBUSY` if the worker has been started before. After any error the connection
    /// has been dropped, and `stopped` is not called.
    pub fn start<P: Protocol<State = ()> + Unpin>(
        &mut self,
        connection: Connection<P>,
        stopped: impl Fn(&P, Stopped) + Send + Sync + 'static,
    ) -> Result {
        if self.task.is_some() {
            return Err(EBUSY);
        }
        let (name, class) = lock_class();
        let connection = KBox::pin_init(Mutex::new(Some(connection), name, class), GFP_KERNEL)?;
        let task: Arc<dyn Task> = Arc::new(
            Running {
                connection,
                stopped,
                flags: self.handle.flags.clone(),
            },
            GFP_KERNEL,
        )?;
        let running = task.clone();
        let flags = self.handle.flags.clone();
        self.job.start(move |again| {
            if let Some(delay) = running.run(flags.is_stopping.load(Acquire)) {
                again.schedule_after(delay);
            }
        })?;
        self.task = Some(task);
        Ok(())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // Not by a last run of the job: a concurrent wake could move that behind the flush.
        self.job.stop();
        if let Some(task) = &self.task {
            task.run(true);
        }
    }
}

/// Generic code must not make a lock class: each module would give it a name of its own.
#[inline(never)]
fn lock_class() -> (&'static CStr, Pin<&'static LockClassKey>) {
    (
        c"rdma_ulp::Worker::connection",
        kernel::static_lock_class!(),
    )
}
