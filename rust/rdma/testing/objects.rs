// SPDX-License-Identifier: GPL-2.0

//! Counts of live objects, by which the selftests find leaks.

#[cfg(CONFIG_RDMA_ULP_TEST)]
use kernel::{
    fmt,
    sync::atomic::{Atomic, Relaxed},
};

portable::named_enum! {
    /// Something of which none should be left once every protocol is unloaded.
    pub(crate) enum Object {
        Device = "devices",
        CmId = "cm_ids",
        Qp = "queue_pairs",
        Cq = "completion_queues",
        Mr = "regions",
        RecvBuffer = "recv_buffers",
        PoolChunk = "pool_chunks",
        DmaMap = "dma_maps",
        DmaOwnedByCpu = "dma_lent_to_cpu",
    }
}

#[cfg(CONFIG_RDMA_ULP_TEST)]
static LIVE: [Atomic<i64>; Object::ALL.len()] = [const { Atomic::new(0) }; Object::ALL.len()];

impl Object {
    /// Notes that `_change` more of these exist.
    #[inline]
    pub(crate) fn count(self, _change: i64) {
        #[cfg(CONFIG_RDMA_ULP_TEST)]
        if let Some(live) = LIVE.get(self as usize) {
            live.add(_change, Relaxed);
        }
    }
}

#[cfg(CONFIG_RDMA_ULP_TEST)]
pub(crate) fn show((): &(), f: &mut fmt::Formatter<'_>) -> fmt::Result {
    for (object, live) in Object::ALL.iter().zip(&LIVE) {
        writeln!(f, "{} {}", object.name(), live.load(Relaxed))?;
    }
    Ok(())
}
