// SPDX-License-Identifier: GPL-2.0

//! Has offers arrive, for as long as a TCP listener or a connection that it has accepted is open.

use crate::host::Host;
use crate::listeners::Listening;
use kernel::prelude::*;
use kernel::sync::{Arc, SetOnce};
use kernel_ext::job::{Context, Job};
use kernel_ext::netns::NetNs;
use kernel_ext::owner::Ref;
use sdp_proto::offer::OFFER_PORT;

pub(super) struct Service(SetOnce<Listening>);

impl Service {
    pub(super) fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self(SetOnce::new()), GFP_KERNEL_ACCOUNT)?)
    }

    /// If it fails, peers are refused and stay on TCP.
    pub(super) fn start(&self, host: &Host, netns: &NetNs) {
        if self.0.as_ref().is_none() {
            if let Ok(listening) = host.listeners().serve(netns, OFFER_PORT) {
                self.0.populate(listening);
            }
        }
    }

    /// The same, for a caller that holds a socket's lock. On iWARP, listening takes that of another.
    pub(super) fn start_soon(this: &Arc<Self>, host: &Ref<Host>, netns: NetNs) -> Result<Job> {
        let mut job = kernel_ext::new_job!(Context::Background, c"sdp::tcp::service")?;
        let (this, host) = (this.clone(), host.clone());
        job.start(move |_| this.start(&host, &netns))?;
        Ok(job)
    }
}
