// SPDX-License-Identifier: GPL-2.0

//! One end of a reliable connection.

use rds_proto::header::HEADER_LEN;
use std::collections::VecDeque;

pub struct Packet {
    pub header: [u8; HEADER_LEN],
    pub data_len: usize,
    /// Only the data of a pack is carried.
    pub data: Vec<u8>,
    /// Its sender obeys credits, so it must find a buffer.
    pub credited: bool,
}

#[derive(Default)]
pub struct QueuePair {
    /// Posted sends that the fabric has yet to take.
    pub outgoing: Vec<Packet>,
    /// Whether each send that has not arrived is signaled.
    unconfirmed: VecDeque<bool>,
    arrived_unsignaled: usize,
    /// Sends that the next poll retires.
    pub retired: usize,
    /// Receive buffers that are posted and empty.
    pub empty_buffers: usize,
    /// Frames that the peer's device retries for want of a buffer.
    retried: VecDeque<Packet>,
    pub received: VecDeque<Packet>,
}

impl QueuePair {
    pub fn post_send(&mut self, packet: Packet, signaled: bool) {
        self.outgoing.push(packet);
        self.unconfirmed.push_back(signaled);
    }

    pub fn send_arrived(&mut self) {
        self.arrived_unsignaled += 1;
        if self.unconfirmed.pop_front().unwrap() {
            self.retired += std::mem::take(&mut self.arrived_unsignaled);
        }
    }

    pub fn frame_arrived(&mut self, packet: Packet) {
        assert!(
            !packet.credited || self.empty_buffers > 0,
            "a credit had no buffer behind it"
        );
        self.retried.push_back(packet);
    }

    /// Moves a frame into a buffer, if there is one of each.
    pub fn land(&mut self) -> bool {
        let lands = self.empty_buffers > 0 && !self.retried.is_empty();
        if lands {
            self.empty_buffers -= 1;
            self.received.extend(self.retried.pop_front());
        }
        lands
    }

    /// The buffers posted, as far as the driver can tell.
    pub fn posted(&self) -> usize {
        self.empty_buffers + self.received.len()
    }
}
