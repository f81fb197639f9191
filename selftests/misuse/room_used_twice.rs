// SPDX-License-Identifier: GPL-2.0

//! A full queue would overwrite a WR that is in flight.

use kernel_ext::bytes::Bytes;
use rdma_ulp::SendQueue;

pub fn probe_twice(queue: &mut SendQueue<Bytes, ()>) -> Option<()> {
    let room = queue.room()?;
    room.probe(());
    #[cfg(not(misuse))]
    let room = queue.room()?;
    room.probe(()); // E0382
    Some(())
}
