// SPDX-License-Identifier: GPL-2.0

//! The queue's QP is destroyed.

use kernel_ext::bytes::Bytes;
use rdma_ulp::{QueuePair, RecvQueue, SendQueue};

pub fn close(pair: QueuePair, mut send: SendQueue<Bytes, ()>, recv: RecvQueue) {
    let _ = send.post();
    pair.close(send, recv, drop);
    #[cfg(misuse)]
    let _ = send.post(); // E0382
}
