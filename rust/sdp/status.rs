// SPDX-License-Identifier: GPL-2.0

//! What operators are told of an SDP connection. `docs/sdp.md` describes each field.

use crate::budget::Direction;
use crate::connection::State;
use sdp_proto::io::RecvQueue;
use sdp_proto::reason::Reason;

/// What only a link has is 0 without one.
#[derive(Default)]
pub(crate) struct Status<'a> {
    pub(crate) state: &'static str,
    pub(crate) device: Option<&'a str>,
    pub(crate) qp_num: u32,
    pub(crate) send_queue: usize,
    pub(crate) recv_queue: usize,
    pub(crate) credits: u32,
    pub(crate) posted: usize,
    pub(crate) send_size: usize,
    pub(crate) recv_size: usize,
    pub(crate) sent: u64,
    pub(crate) received: u64,
    pub(crate) memory: usize,
    pub(crate) is_orphan: bool,
    pub(crate) last_drop: Option<&'static str>,
}

impl<'a> Status<'a> {
    pub(crate) fn of(State { engine, sock, .. }: &'a State) -> Self {
        let life = engine.life();
        let status = Self {
            state: life.tcp_state().name(),
            send_queue: sock.send_buf.len(),
            recv_queue: sock.recv_buf.unread(),
            received: sock.recv_buf.arrived(),
            memory: sock.memory.reserved(Direction::Send)
                + sock.memory.reserved(Direction::Receive),
            is_orphan: life.is_orphan(),
            last_drop: life.failure().map(Reason::name),
            ..Self::default()
        };
        let Some(link) = engine.link() else {
            return status;
        };
        Self {
            device: Some(link.send_queue().device().name()),
            qp_num: link.send_queue().qp_num(),
            credits: link.sdp().credits(),
            posted: link.recv_queue().posted(),
            send_size: link.sdp().peer_size(),
            recv_size: link.sdp().own_size(),
            sent: link.sent(),
            ..status
        }
    }
}
