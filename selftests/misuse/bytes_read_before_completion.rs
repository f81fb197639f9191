// SPDX-License-Identifier: GPL-2.0

//! An empty receive buffer shows nothing.

use kernel::prelude::*;
use rdma_ulp::{RecvBuffer, RecvQueue};

pub fn receive(queue: &mut RecvQueue, buffer: RecvBuffer, read: fn(&[u8])) -> Result {
    #[cfg(misuse)]
    read(buffer.head()); // E0599
    queue.push(buffer)?;
    let _ = queue.post();
    let _ = queue.poll(|frame| read(frame.head()));
    Ok(())
}
