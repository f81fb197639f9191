// SPDX-License-Identifier: GPL-2.0

//! Has the connections that are down try again as soon as an address or a link may have come.
//!
//! The core's back-off grows to a second while an address is on no port, or a link is down.

use crate::transport::{Handle, Rdma};
use kernel::prelude::*;
use kernel::sync::{Arc, SetOnce};
use kernel_ext::job::{Context, Job, Trigger};
use kernel_ext::new_job;
use rds::State;

pub(crate) struct Failover {
    job: Job,
    transport: Arc<SetOnce<Handle>>,
}

impl Failover {
    /// It does nothing until [`Failover::serve`].
    pub(crate) fn new() -> Result<Self> {
        let mut job = new_job!(Context::Background, c"rds_rdma::failover")?;
        let transport = Arc::new(SetOnce::new(), GFP_KERNEL)?;
        let for_job = transport.clone();
        job.start(move |_| retry_connections(&for_job))?;
        Ok(Self { job, transport })
    }

    /// To be scheduled after each change.
    pub(crate) fn trigger(&self) -> Arc<Trigger> {
        self.job.trigger().clone()
    }

    pub(crate) fn serve(&self, transport: Handle) {
        self.transport.populate(transport);
    }
}

fn retry_connections(transport: &SetOnce<Handle>) {
    // With no memory for the list, they wait out the core's back-off.
    let Some(Ok(paths)) = transport.as_ref().map(Handle::paths) else {
        return;
    };
    for path in paths.iter().filter(|path| path.state() != State::Up) {
        Rdma::note_network_change(path);
    }
}
