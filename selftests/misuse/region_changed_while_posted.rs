// SPDX-License-Identifier: GPL-2.0

//! The device is about to make its key lead to its pages.

use kernel::prelude::*;
use kernel_ext::bytes::Bytes;
use rdma_ulp::{Region, Room};

pub fn register(room: Room<'_, Bytes, ()>, mut region: Region) -> Result {
    region.rotate_key()?;
    room.register(region, ());
    #[cfg(misuse)]
    region.unbind()?; // E0382
    Ok(())
}
