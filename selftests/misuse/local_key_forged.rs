// SPDX-License-Identifier: GPL-2.0

//! One of the keys opens all of memory.

use rdma_ulp::{LocalKey, OnDemandRegion};

pub fn issued(region: &OnDemandRegion) -> LocalKey {
    region.local_key()
}

#[cfg(misuse)]
pub fn guessed() -> LocalKey {
    LocalKey(0x100) // E0423
}
