// SPDX-License-Identifier: GPL-2.0

//! Forgetting the queue would end a borrow while the device still used the buffer.

use kernel_ext::bytes::Bytes;
use rdma_ulp::SendQueue;

pub fn owning(_: SendQueue<Bytes, ()>) {}

#[cfg(misuse)]
pub fn borrowing(_: SendQueue<&Bytes, ()>) {} // E0277
