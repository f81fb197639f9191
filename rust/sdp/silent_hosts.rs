// SPDX-License-Identifier: GPL-2.0

//! The hosts that have left an offer unanswered, so that not every connection waits for one.

use core::net::IpAddr;
use kernel::prelude::*;
use kernel_ext::system::Time;
use sdp_proto::io::Millis;

/// Beyond that the oldest is forgotten.
const MAX_HOSTS: usize = 256;

/// Oldest first.
#[derive(Default)]
pub(crate) struct SilentHosts(KVec<(IpAddr, Time)>);

impl SilentHosts {
    pub(crate) fn add(&mut self, host: IpAddr) {
        self.0.retain(|(known, _)| *known != host);
        if self.0.len() == MAX_HOSTS {
            let _ = self.0.remove(0);
        }
        // Forgetting one costs only another offer.
        let _ = self.0.push((host, Time::now()), GFP_KERNEL);
    }

    /// Whether `host` has been added in the last `period`.
    pub(crate) fn has(&self, host: IpAddr, period: Millis) -> bool {
        let mut hosts = self.0.iter();
        hosts.any(|(known, since)| *known == host && since.elapsed().as_millis() < period)
    }
}
