// SPDX-License-Identifier: GPL-2.0

//! The numbers of the generic netlink family `sdp`. `docs/sdp-netlink.md` describes them.

pub const NAME: &str = "sdp";

pub mod command {
    pub const GET_LISTENER: u8 = 1;
    pub const GET_CONNECTION: u8 = 2;
    pub const GET_TCP: u8 = 3;
    pub const GET_COUNTER: u8 = 4;
    pub const GET_USAGE: u8 = 5;
    pub const RESET: u8 = 6;
}

pub mod attribute {
    pub const ID: u16 = 1;
    pub const ALL: u16 = 2;
    pub const LOCAL: u16 = 3;
    pub const REMOTE: u16 = 4;
    pub const ADDRESS: u16 = 5;
    pub const PORT: u16 = 6;
    pub const SCOPE: u16 = 7;
    pub const NETNS: u16 = 8;
    pub const UID: u16 = 9;
    pub const INODE: u16 = 10;
    pub const BACKLOG: u16 = 11;
    pub const BACKLOG_LIMIT: u16 = 12;
    pub const STATE: u16 = 13;
    pub const DEVICE: u16 = 14;
    pub const QP: u16 = 15;
    pub const SEND_QUEUE: u16 = 16;
    pub const RECV_QUEUE: u16 = 17;
    pub const CREDITS: u16 = 18;
    pub const POSTED: u16 = 19;
    pub const SEND_SIZE: u16 = 20;
    pub const RECV_SIZE: u16 = 21;
    pub const SENT: u16 = 22;
    pub const RECEIVED: u16 = 23;
    pub const MEMORY: u16 = 24;
    pub const ORPHAN: u16 = 25;
    pub const LAST_DROP: u16 = 26;
    pub const WHY: u16 = 27;
    pub const SENDING: u16 = 28;
    pub const RECEIVING: u16 = 29;
    pub const MOVES: u16 = 30;
    pub const RETURNS: u16 = 31;
    pub const NAME: u16 = 32;
    pub const VALUE: u16 = 33;
    pub const LIMIT: u16 = 34;
}
