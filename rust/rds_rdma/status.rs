// SPDX-License-Identifier: GPL-2.0

//! What operators are shown of a connection: its present QP, and its drops.

use crate::reason::Reason;
use kernel::prelude::*;
use kernel_ext::lock::BhLock;
use kernel_ext::new_bh_lock;
use kernel_ext::system::Time;
use rds::ConnectionInfo;
use rds_proto::handshake::Negotiated;

/// A QP that is up.
#[derive(Clone, Copy)]
pub(crate) struct QpSummary {
    pub(crate) info: ConnectionInfo,
    pub(crate) qp_num: u32,
    pub(crate) negotiated: Negotiated,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Snapshot {
    pub(crate) qp: Option<QpSummary>,
    pub(crate) drops: u64,
    pub(crate) last_drop: Option<(Reason, Time)>,
}

#[pin_data]
pub(crate) struct Status {
    #[pin]
    latest: BhLock<Snapshot>,
}

impl Status {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self { latest <- new_bh_lock!(Snapshot::default(), c"rds_rdma::status") })
    }

    pub(crate) fn get(&self) -> Snapshot {
        *self.latest.lock()
    }

    pub(crate) fn set_qp(&self, qp: Option<QpSummary>) {
        self.latest.lock().qp = qp;
    }

    /// Counts a drop. Returns the reason for the one before.
    pub(crate) fn dropped(&self, reason: Reason) -> Option<Reason> {
        let mut latest = self.latest.lock();
        latest.drops += 1;
        let previous = latest.last_drop.replace((reason, Time::now()));
        previous.map(|(reason, _)| reason)
    }
}
