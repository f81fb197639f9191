// SPDX-License-Identifier: GPL-2.0

//! The device may still be reading the buffer.

use kernel::prelude::*;
use kernel_ext::bytes::Bytes;
use rdma_ulp::{Body, SendFlags, SendPermit};

pub fn send(room: SendPermit<'_, Bytes, ()>, mut data: Bytes) -> Result {
    data.append(b"before", GFP_KERNEL)?;
    let body = Body {
        len: data.len(),
        start: Default::default(),
        memory: data,
    };
    room.send(b"head", Some(body), SendFlags::default(), None);
    #[cfg(misuse)]
    data.append(b"after", GFP_KERNEL)?; // E0382
    Ok(())
}
