// SPDX-License-Identifier: GPL-2.0

//! What a connection has carried, and what waits on it. The core counts neither by connection.

use kernel::sync::atomic::Atomic;
use kernel_ext::once::Once;

/// Messages in one direction, without congestion maps. One that is sent again counts again.
#[derive(Clone, Copy, Debug)]
pub struct Traffic {
    /// How many.
    pub messages: u64,
    /// Their payload, without that of RDMA operations.
    pub bytes: u64,
}

/// The core's two lists of a connection's messages.
///
/// Only the first 256 of a list are walked. The rest are counted by their sequence numbers, which
/// includes any that were cancelled, and are taken for a user's.
#[derive(Clone, Copy, Debug)]
pub struct Backlog {
    /// The length of `cp_send_queue`.
    pub queued: u64,
    /// The length of `cp_retrans`.
    pub unacked: u64,
    /// One of them is a user's, and not a pong.
    pub has_user_message: bool,
}

/// It has one writer at a time, so it needs no locked instruction.
pub(crate) struct TrafficCounter {
    messages: Atomic<u64>,
    bytes: Atomic<u64>,
}

impl TrafficCounter {
    pub(crate) const fn new() -> Self {
        Self {
            messages: Atomic::new(0),
            bytes: Atomic::new(0),
        }
    }

    #[inline(always)]
    pub(crate) fn add_message(&self, len: usize) {
        let Traffic { messages, bytes } = self.get();
        self.messages.write_once(messages.wrapping_add(1));
        self.bytes.write_once(bytes.wrapping_add(len as u64));
    }

    #[inline(always)]
    pub(crate) fn get(&self) -> Traffic {
        Traffic {
            messages: self.messages.read_once(),
            bytes: self.bytes.read_once(),
        }
    }
}
