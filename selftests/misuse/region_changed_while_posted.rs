// SPDX-License-Identifier: GPL-2.0

//! The REG_MR is about to make the MR's rkey lead to its pages.

use kernel::prelude::*;
use kernel_ext::bytes::Bytes;
use rdma_ulp::{FastRegMr, SendPermit};

pub fn register(room: SendPermit<'_, Bytes, ()>, mut region: FastRegMr) -> Result {
    region.inc_rkey()?;
    room.reg_mr(region, ());
    #[cfg(misuse)]
    region.unmap()?; // E0382
    Ok(())
}
