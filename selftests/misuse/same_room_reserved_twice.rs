// SPDX-License-Identifier: GPL-2.0

//! Two permits would be promised the last slot.

use kernel_ext::bytes::Bytes;
use rdma_ulp::SendQueue;

pub fn probe_twice(queue: &mut SendQueue<Bytes, ()>) -> Option<()> {
    let first = queue.room()?;
    #[cfg(misuse)]
    queue.room()?.probe(()); // E0499
    first.probe(());
    queue.room()?.probe(());
    Some(())
}
