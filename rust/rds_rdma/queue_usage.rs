// SPDX-License-Identifier: GPL-2.0

//! How full a connection's rings are, for debugfs and netlink.

use crate::data_path::DataPath;
use rdma_ulp::Device;
use rds_proto::rx::io::RecvQueue;

#[derive(Default)]
pub(crate) struct Ring {
    pub(crate) used: usize,
    pub(crate) size: usize,
}

/// Without a QP there is no device, and the rings have no size.
#[derive(Default)]
pub(crate) struct QueueUsage {
    pub(crate) device: Option<Device>,
    pub(crate) send_ring: Ring,
    pub(crate) recv_ring: Ring,
    /// Bytes of receive memory.
    pub(crate) memory: usize,
    /// The frames that may be sent, if the peer limits them.
    pub(crate) credits: Option<u32>,
}

impl QueueUsage {
    pub(crate) fn of(data_path: &DataPath) -> Self {
        let balance = data_path.shared().credits().balance();
        let mut usage = Self {
            memory: data_path.unread() + data_path.pongs().memory(),
            credits: balance.is_limited().then(|| balance.send().into()),
            ..Self::default()
        };
        if let Some(tx) = data_path.lock_tx().as_ref() {
            let queue = tx.queue().raw();
            usage.device = Some(queue.device().clone());
            usage.send_ring.used = queue.held();
            usage.send_ring.size = queue.capacity();
        }
        if let Some(rx) = data_path.lock_rx().as_ref() {
            usage.memory += rx.memory();
            usage.recv_ring.used = rx.queue().posted();
            usage.recv_ring.size = rx.queue().capacity();
        }
        usage
    }
}
