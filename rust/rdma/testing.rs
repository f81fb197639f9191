// SPDX-License-Identifier: GPL-2.0

//! Fault injection, switches and object counts. Without `CONFIG_RDMA_ULP_TEST` it all compiles to nothing.

use kernel::prelude::*;

#[cfg(CONFIG_RDMA_ULP_TEST)]
mod controls;
#[cfg(CONFIG_RDMA_ULP_TEST)]
pub(crate) use controls::Controls;

portable::named_enum! {
    /// A family of fallible steps.
    pub(crate) enum Step {
        /// Setting up a connection, from either side.
        Connect = "connect",
        /// Allocating and posting receive buffers.
        Refill = "refill",
        /// Mapping and posting send requests.
        Post = "post",
        /// Registering memory.
        Register = "register",
    }
}

impl Step {
    /// Fails with `ENOMEM` if a test has asked for this step to.
    #[inline]
    pub(crate) fn check(self) -> Result {
        #[cfg(CONFIG_RDMA_ULP_TEST)]
        if controls::should_fail(self) {
            return Err(ENOMEM);
        }
        Ok(())
    }
}

portable::named_enum! {
    /// Something of which none should be left once every protocol is unloaded.
    pub(crate) enum Object {
        Device = "devices",
        CmId = "cm_ids",
        QueuePair = "queue_pairs",
        CompletionQueue = "completion_queues",
        FastRegMr = "regions",
        RecvBuffer = "recv_buffers",
        DmaMap = "dma_maps",
        DmaLent = "dma_lent_to_cpu",
    }
}

impl Object {
    /// Notes that `_change` more of these exist.
    #[inline]
    pub(crate) fn count(self, _change: i64) {
        #[cfg(CONFIG_RDMA_ULP_TEST)]
        controls::count(self, _change);
    }
}

/// How a test has a request for a service on RoCE judged, as if it had come over InfiniBand.
#[derive(Clone, Copy)]
#[cfg_attr(not(CONFIG_RDMA_ULP_TEST), allow(dead_code))]
pub(crate) struct ForcedInfiniBand {
    /// It stands for the IPoIB interface, in place of the one that the request came by.
    pub(crate) interface: Option<u32>,
    /// In place of the P_Key in the request's BTH.
    pub(crate) pkey: Option<u16>,
}

#[cfg(CONFIG_RDMA_ULP_TEST)]
pub(crate) use controls::forced_infiniband;

#[cfg(not(CONFIG_RDMA_ULP_TEST))]
pub(crate) fn forced_infiniband() -> Option<ForcedInfiniBand> {
    None
}

#[cfg(not(CONFIG_RDMA_ULP_TEST))]
pub(crate) struct Controls;

#[cfg(not(CONFIG_RDMA_ULP_TEST))]
impl Controls {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self)
    }
}
