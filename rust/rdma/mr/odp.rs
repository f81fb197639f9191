// SPDX-License-Identifier: GPL-2.0

//! An MR with on-demand paging (ODP).
//!
//! Wraps a `struct ib_mr` from `ib_reg_user_mr()` with `IB_ACCESS_ON_DEMAND`.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use super::{Access, Mr};
use crate::device::Device;
use crate::testing::Step;
use kernel::prelude::*;
use kernel_ext::drop_queue::Deferred;

/// The lkey of an [`OdpMr`], for [`Local::OnDemand`](crate::Local::OnDemand). It does not hold the
/// MR: if that is gone when the WR runs, the WR fails.
#[derive(Clone, Copy, Debug)]
pub struct Lkey(u32);

impl Lkey {
    /// The value to put in an SGE for `device`, if it is safe there. A stale lkey, or another
    /// device's, could equal the one that opens all of memory.
    pub(crate) fn for_device(self, device: &Device) -> Option<u32> {
        if self.0 == device.local_dma_lkey() || !device.attr().on_demand_paging {
            return None;
        }
        Some(self.0)
    }
}

/// An MR for a range of the calling process's addresses. The device faults the pages in as it needs
/// them, so none is pinned.
#[doc(alias = "ib_mr", alias = "ODP")]
pub struct OdpMr(Deferred<Mr>);

impl OdpMr {
    /// Registers `len` bytes from the user address `start`. WRs name the first of them as `address`.
    /// It sleeps.
    ///
    /// It fails with `EOPNOTSUPP` on a device without ODP, and with `EFAULT` in a kernel thread.
    #[doc(alias = "ib_reg_user_mr")]
    pub fn new(
        device: &Device,
        start: u64,
        len: u64,
        address: u64,
        access: Access,
    ) -> Result<Self> {
        if !device.attr().on_demand_paging {
            return Err(EOPNOTSUPP);
        }
        if current!().mm().is_none() {
            return Err(EFAULT);
        }
        Step::Register.check()?;
        let flags = access.flags(device.attr()) | sys::IB_ACCESS_ON_DEMAND as c_int;
        // SAFETY: The PD is live while `device` is, and the current task has an address space. The
        // device follows its page tables, so it reaches only what the process could.
        let raw = unsafe { sys::ib_reg_user_mr(device.pd(), start, len, address, flags) };
        // SAFETY: `raw` is an error pointer, or a new MR on `device`.
        let mr = unsafe { Mr::from_raw(raw, device) }?;
        Ok(Self(Deferred::new(mr, device.drop_queue())?))
    }

    /// The key for a peer's WRs. It is valid at once.
    pub fn rkey(&self) -> u32 {
        self.0.rkey()
    }

    /// The key for this host's own READs and WRITEs.
    pub fn lkey(&self) -> Lkey {
        Lkey(self.0.lkey())
    }

    /// Kills the keys. It sleeps, where dropping the MR would leave that to a worker.
    #[doc(alias = "ib_dereg_mr")]
    pub fn close(self) {
        drop(self.0.into_inner());
    }
}
