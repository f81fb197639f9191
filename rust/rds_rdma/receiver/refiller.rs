// SPDX-License-Identifier: GPL-2.0

//! Refills the connections that the cap on receive memory has held back, when memory is freed.

use super::{request_refill, BUFFER_OVERHEAD};
use crate::devices::DeviceList;
use crate::{settings, Path};
use kernel::prelude::*;
use kernel::sync::atomic::{Acquire, AtomicFlag, Full, Relaxed, Release};
use kernel::sync::{barrier::smp_mb, Arc};
use kernel_ext::job::{Context, Job};
use kernel_ext::new_job;
use rdma_ulp::RecvBuffer;

/// With this much room under the cap, any connection can post a buffer.
const LARGEST_BUFFER: usize = RecvBuffer::MAX_DATA + BUFFER_OVERHEAD;

pub(crate) struct Refiller {
    /// Some connection may have `starved` set.
    has_starved: AtomicFlag,
    is_scheduled: Arc<AtomicFlag>,
    /// Memory is freed in any context, and the list of devices is under a mutex.
    job: Job,
}

impl Refiller {
    pub(crate) fn new(devices: Arc<DeviceList<Path>>) -> Result<Self> {
        let is_scheduled = Arc::new(AtomicFlag::new(false), GFP_KERNEL)?;
        let mut job = new_job!(Context::Background, c"rds_rdma::refiller")?;
        let flag = is_scheduled.clone();
        job.start(move |_| {
            devices.for_each(|device| device.for_each_ready(refill_if_starved));
            flag.store(false, Release);
        })?;
        Ok(Self {
            has_starved: AtomicFlag::new(false),
            is_scheduled,
            job,
        })
    }

    /// Has `path` refilled when memory is freed from now on. The caller must then look at the
    /// budget again, for what was freed just before.
    pub(super) fn wait(&self, path: &Path) {
        path.starved.store(true, Relaxed);
        self.has_starved.store(true, Release);
        // Pairs with the barrier in `freed`.
        smp_mb(Full);
    }

    /// Acts on a fall in the receive memory of `path`. It may be called in any context.
    #[inline]
    pub(crate) fn freed(&self, path: &Path) {
        smp_mb(Full);
        if self.has_starved.load(Acquire) {
            self.wake(path);
        }
    }

    #[cold]
    fn wake(&self, path: &Path) {
        // A connection whose own readers keep up gets a few buffers even at the cap.
        refill_if_starved(path);
        let used = path.transport().receive_memory.get();
        let has_room = settings::receive_memory().saturating_sub(used) >= LARGEST_BUFFER;
        if has_room && self.has_starved.xchg(false, Full) {
            self.is_scheduled.store(true, Relaxed);
            self.job.trigger().schedule();
        }
    }

    pub(super) fn is_scheduled(&self) -> bool {
        self.is_scheduled.load(Acquire)
    }
}

fn refill_if_starved(path: &Path) {
    if path.starved.load(Relaxed) && path.starved.xchg(false, Relaxed) {
        request_refill(path);
    }
}
