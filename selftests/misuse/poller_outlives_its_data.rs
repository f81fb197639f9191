// SPDX-License-Identifier: GPL-2.0

//! A poller runs after the function that started it has returned.

use kernel::prelude::*;
use rdma_ulp::{Next, Poll, QueuePair};

#[derive(Clone)]
struct Poller(&'static Next);

impl Poll for Poller {
    fn poll_send(&self) -> Next {
        *self.0
    }

    fn poll_recv(&self) -> Next {
        *self.0
    }
}

pub fn start(pair: &mut QueuePair) -> Result {
    #[cfg(not(misuse))]
    let next = &Next::Stop;
    #[cfg(misuse)]
    let local = Next::Stop;
    #[cfg(misuse)]
    let next = &local; // E0597
    pair.start(Poller(next))
}
