// SPDX-License-Identifier: GPL-2.0

//! One device's connections and its pool of MRs, like `struct rds_ib_device` in the C module.

use super::connection_set::{ConnectionSet, Member};
use crate::counters::Stats;
use crate::mr_pool::MrPool;
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel_ext::job::Job;
use rdma_ulp::Device;
use rds::{Address, PathId};

/// A clone does not hold up the removal of the device.
#[derive(Clone)]
pub(crate) struct RdsDevice<C: Member> {
    connections: Arc<ConnectionSet<C>>,
    mr_pool: Arc<MrPool>,
}

impl<C: Member> RdsDevice<C> {
    /// Returns it with the pool's flush work, which [`RdsDevice::remove`] takes back.
    pub(super) fn new(device: &Device, stats: Arc<Stats>) -> Result<(Self, Job)> {
        let connections = Arc::pin_init(ConnectionSet::new(), GFP_KERNEL)?;
        let senders: Arc<ConnectionSet<C>> = connections.clone();
        let (mr_pool, flush_work) = MrPool::new(device, senders, stats)?;
        let this = Self {
            connections,
            mr_pool,
        };
        Ok((this, flush_work))
    }

    /// Fails its connections, and deregisters its MRs. It sleeps.
    pub(super) fn remove(&self, flush_work: Job) {
        self.mr_pool.begin_removal();
        self.connections.close();
        self.mr_pool.finish_removal(flush_work);
    }

    pub(crate) fn mr_pool(&self) -> &Arc<MrPool> {
        &self.mr_pool
    }

    /// Adds a connection that has made a QP, until [`RdsDevice::detach`]. It sleeps, and fails with
    /// `ENODEV` if the device is being removed.
    pub(crate) fn attach(&self, connection: &C) -> Result {
        self.connections.insert(connection)
    }

    /// Notes, once, that an attached connection can post. It must then look for the pool's WRs.
    pub(crate) fn set_ready(&self, connection: &C) {
        self.connections.set_ready(connection);
    }

    /// Undoes a successful [`RdsDevice::attach`], once.
    pub(crate) fn detach(&self, connection: &C) {
        self.connections.remove(connection);
        self.mr_pool.sender_left();
    }

    /// Of its connections from `local` that are up, the one that came up last.
    pub(crate) fn newest_from(&self, local: Address) -> Option<C> {
        self.connections.newest_ready_from(local)
    }

    /// An attached connection.
    pub(crate) fn connection(&self, id: PathId) -> Option<C> {
        self.connections.get(id)
    }
}
