// SPDX-License-Identifier: GPL-2.0

//! Resizing a posted buffer would free chunks that the device may write.

use kernel::prelude::*;
use rdma_ulp::{RecvBuffer, RecvQueue};

pub fn refill(queue: &mut RecvQueue, mut buffer: RecvBuffer) -> Result {
    buffer.fill(4096, GFP_KERNEL)?;
    queue.push(buffer)?;
    #[cfg(misuse)]
    buffer.fill(0, GFP_KERNEL)?; // E0382
    Ok(())
}
