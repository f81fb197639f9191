// SPDX-License-Identifier: GPL-2.0

//! The next SEND would change the bytes under their reader.

use kernel::prelude::*;
use rdma_ulp::{Received, RecvQueue};

pub fn repost(queue: &mut RecvQueue, frame: Received, read: fn(&[u8])) -> Result {
    let data = frame.data_from(0);
    read(data);
    queue.push(frame.into_buffer())?; // E0505
    #[cfg(misuse)]
    read(data);
    Ok(())
}
