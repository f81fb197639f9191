// SPDX-License-Identifier: GPL-2.0

//! Steps a connection on the system's workqueue.

use super::machine::Connection;
use super::protocol::Protocol;
use super::stopped::Stopped;
use kernel::prelude::*;
use kernel::sync::atomic::{Acquire, AtomicFlag, Release};
use kernel::sync::{Arc, LockClassKey, Mutex};
use kernel_ext::job::{Context, Job, Trigger};
use kernel_ext::new_job;

/// Reaches a [`Worker`] from any context.
#[derive(Clone)]
pub struct WorkerHandle {
    trigger: Arc<Trigger>,
    is_stopping: Arc<AtomicFlag>,
}

impl WorkerHandle {
    /// Has the connection stepped soon. This is what [`Protocol::wake`] calls.
    pub fn wake(&self) {
        self.trigger.schedule_now();
    }

    /// Has the connection stopped soon.
    pub fn stop(&self) {
        self.is_stopping.store(true, Release);
        self.wake();
    }
}

/// Runs one [`Connection`] until it fails or is told to stop. Dropping it stops the connection and
/// waits for that, so drop it where you may sleep, and not from a method of its protocol.
pub struct Worker {
    job: Job,
    handle: WorkerHandle,
}

impl Worker {
    /// Makes one that has no connection yet, so that the protocol can be given its handle.
    pub fn new() -> Result<Self> {
        let job = new_job!(Context::Background, c"rdma_ulp::Worker")?;
        let handle = WorkerHandle {
            trigger: job.trigger().clone(),
            is_stopping: Arc::new(AtomicFlag::new(false), GFP_KERNEL)?,
        };
        Ok(Self { job, handle })
    }

    /// Its handle.
    pub fn handle(&self) -> &WorkerHandle {
        &self.handle
    }

    /// Starts to step `connection`. When that has stopped, `stopped` is called, once: it must take
    /// the queues from the protocol and [`close`](Stopped::close) or drop them.
    pub fn start<P: Protocol<State = ()> + Unpin>(
        &mut self,
        connection: Connection<P>,
        stopped: impl Fn(&P, Stopped) + Send + Sync + 'static,
    ) -> Result {
        let (name, class) = lock_class();
        let slot = KBox::pin_init(Mutex::new(Some(connection), name, class), GFP_KERNEL)?;
        let is_stopping = self.handle.is_stopping.clone();
        self.job.start(move |again| {
            let mut slot = slot.lock();
            let Some(mut connection) = slot.take() else {
                return;
            };
            if !is_stopping.load(Acquire) {
                if let Ok(delay) = connection.step(&mut ()) {
                    if let Some(delay) = delay {
                        again.schedule_after(delay);
                    }
                    *slot = Some(connection);
                    return;
                }
            }
            let protocol = connection.protocol().clone();
            stopped(&protocol, connection.stop(&mut ()));
        })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.handle.is_stopping.store(true, Release);
        self.handle.trigger.run_now();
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
