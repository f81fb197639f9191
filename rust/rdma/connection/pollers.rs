// SPDX-License-Identifier: GPL-2.0

//! Leads the callbacks of a CM id and of a QP to a protocol.

use super::protocol::Protocol;
use crate::cm::Wake;
use crate::qp_status::{QpError, QpEvent, QpStatus};
use crate::queue_pair::Poll;
use kernel::sync::Arc;
use portable::poll::Next;

pub(super) struct CmWake<P>(pub(super) P);

impl<P: Protocol> Wake for CmWake<P> {
    fn wake(&self) {
        self.0.wake();
    }
}

#[derive(Clone)]
pub(super) struct Pollers<P> {
    protocol: P,
    status: Arc<QpStatus>,
}

impl<P> Pollers<P> {
    pub(super) fn new(protocol: P, status: Arc<QpStatus>) -> Self {
        Self { protocol, status }
    }
}

impl<P: Protocol> Poll for Pollers<P> {
    #[inline]
    fn poll_send(&self) -> Next {
        self.protocol.poll_send()
    }

    #[inline]
    fn poll_recv(&self) -> Next {
        self.protocol.poll_recv()
    }

    #[inline]
    fn woken(&self) {
        self.protocol.poller_woken();
    }

    #[cold]
    fn event(&self, event: QpEvent) {
        if event == QpEvent::Established {
            self.status.set_received();
        } else {
            self.status.fail(QpError::Event(event));
        }
        self.protocol.wake();
    }
}
