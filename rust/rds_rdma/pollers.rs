// SPDX-License-Identifier: GPL-2.0

//! Leads the completions and events of a link to its connection.

use crate::connection::fail;
use crate::counters::Counter;
use crate::reason::Cause;
use crate::{receiver, sender, Path};
use kernel::sync::atomic::Relaxed;
use rdma_ulp::cm::Wake;
use rdma_ulp::{Next, Poll, QpEvent};

#[derive(Clone)]
pub(crate) struct Pollers(pub(crate) Path);

impl Wake for Pollers {
    fn wake(&self) {
        self.0.wake();
    }
}

impl Poll for Pollers {
    #[inline]
    fn poll_send(&self) -> Next {
        sender::poll(&self.0)
    }

    #[inline]
    fn poll_recv(&self) -> Next {
        receiver::poll(&self.0)
    }

    #[inline]
    fn woken(&self) {
        self.0.transport().stats.count(Counter::PollerRuns);
    }

    fn event(&self, event: QpEvent) {
        match event {
            QpEvent::Established => {
                self.0.heard.store(true, Relaxed);
                self.0.wake();
            }
            QpEvent::AccessError | QpEvent::RequestError => fail(&self.0, Cause::PeerRequest),
            _ => fail(&self.0, Cause::QueueError),
        }
    }
}
