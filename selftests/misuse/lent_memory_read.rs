// SPDX-License-Identifier: GPL-2.0

//! A peer may be writing the memory of an MR.

use kernel::prelude::*;
use kernel_ext::bytes::Bytes;
use rdma_ulp::{Access, FastRegMr};

pub fn lend(region: &mut FastRegMr, data: Bytes, read: fn(&[u8])) -> Result {
    data.chunks().for_each(read);
    region.map(data, 4096, Access::ReadWrite)?;
    #[cfg(misuse)]
    data.chunks().for_each(read); // E0382
    Ok(())
}
