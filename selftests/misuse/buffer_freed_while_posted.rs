// SPDX-License-Identifier: GPL-2.0

//! Only its WC gives a buffer back to be freed.

use kernel_ext::bytes::Bytes;
use rdma_ulp::{Direction, Local, RdmaRw, RemoteAddr, SendQueue};

pub fn read(queue: &mut SendQueue<Bytes, ()>, data: Bytes, remote: RemoteAddr) {
    let Some(room) = queue.room() else { return };
    let transfer = RdmaRw {
        direction: Direction::Read,
        len: data.len(),
        local: Local::Memory(data),
        remote,
    };
    room.rdma_rw(transfer, None);
    let _ = queue.post();
    #[cfg(misuse)]
    drop(data); // E0382
    let _ = queue.poll(|done| drop(done.memory));
}
