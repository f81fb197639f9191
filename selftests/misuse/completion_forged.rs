// SPDX-License-Identifier: GPL-2.0

//! Only a queue can say that a buffer has been written.

use rdma_ulp::{Received, RecvBuffer};

pub fn recycle(frame: Received) -> RecvBuffer {
    frame.into_buffer()
}

#[cfg(misuse)]
pub fn forge(buffer: RecvBuffer) -> Received {
    Received::new(buffer, 4096) // E0624
}
