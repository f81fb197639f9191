// SPDX-License-Identifier: GPL-2.0

//! A poller and a sender would race for the send queue's ring.

use kernel_ext::{bytes::Bytes, lock::BhLock};
use rdma_ulp::SendQueue;

fn share(_: &impl Sync) {}

pub fn locked(queue: &BhLock<SendQueue<Bytes, ()>>) {
    share(queue);
}

#[cfg(misuse)]
pub fn bare(queue: &SendQueue<Bytes, ()>) {
    share(queue); // E0277
}
