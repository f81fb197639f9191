// SPDX-License-Identifier: GPL-2.0

//! One end of a TCP connection. TCP loses nothing, so all that it does here is to be slow.

use sdp_proto::inbound::TcpQueue;
use std::collections::VecDeque;

#[derive(Clone, Copy)]
pub struct Byte {
    pub value: u8,
    pub is_urgent: bool,
}

#[derive(Default)]
pub struct Tcp {
    pub unsent: VecDeque<Byte>,
    /// The sequence number of the next byte to be written, and of the next to arrive.
    pub write_seq: u32,
    pub rcv_nxt: u32,
    pub unread: VecDeque<Byte>,
    pub window: usize,
    pub is_write_shut: bool,
    pub has_fin: bool,
    /// The socket has been given back to TCP, which resets the connection if data arrives.
    pub is_released: bool,
    pub is_reset: bool,
}

impl Tcp {
    pub fn write(&mut self, bytes: &[u8], is_urgent: bool) {
        assert!(!self.is_write_shut || bytes.is_empty(), "a write after FIN");
        self.unsent.extend(bytes.iter().map(|&value| Byte {
            value,
            is_urgent: false,
        }));
        if is_urgent {
            self.unsent.back_mut().unwrap().is_urgent = true;
        }
        self.write_seq = self.write_seq.wrapping_add(bytes.len() as u32);
    }

    pub fn read(&mut self, len: usize) -> Vec<u8> {
        self.unread.drain(..len).map(|byte| byte.value).collect()
    }

    pub fn can_deliver(&self, peer: &Self) -> bool {
        if self.is_reset {
            false
        } else if self.unsent.is_empty() {
            self.is_write_shut && !peer.has_fin
        } else {
            peer.unread.len() < peer.window
        }
    }

    /// Sends up to `len` bytes, or else FIN.
    pub fn deliver(&mut self, peer: &mut Self, len: usize) {
        let room = peer.window.saturating_sub(peer.unread.len());
        let len = len.min(room).min(self.unsent.len());
        if len == 0 {
            peer.has_fin = true;
        } else if peer.is_released {
            self.reset(peer);
        } else {
            peer.unread.extend(self.unsent.drain(..len));
            peer.rcv_nxt = peer.rcv_nxt.wrapping_add(len as u32);
        }
    }

    pub fn reset(&mut self, peer: &mut Self) {
        self.is_reset = true;
        peer.is_reset = true;
    }

    pub fn queue(&self) -> TcpQueue {
        TcpQueue {
            end: self.rcv_nxt,
            unread: self.unread.len(),
            has_urgent: self.unread.iter().any(|byte| byte.is_urgent),
            has_fin: self.has_fin,
            is_closed: self.is_reset,
        }
    }
}
