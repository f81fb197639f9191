// SPDX-License-Identifier: GPL-2.0

//! One lkey, the local DMA key, opens all of memory.

use rdma_ulp::{Lkey, OdpMr};

pub fn issued(region: &OdpMr) -> Lkey {
    region.lkey()
}

#[cfg(misuse)]
pub fn guessed() -> Lkey {
    Lkey(0x100) // E0423
}
