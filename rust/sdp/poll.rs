// SPDX-License-Identifier: GPL-2.0

//! `poll`.

use crate::connection::State;
use sdp_proto::lifecycle::Phase;
use socket::events;

/// Whether the receive buffer holds as much as the program has asked to be woken for.
fn has_enough_to_read(state: &State) -> bool {
    let options = &state.sock.options;
    let recv_buf = &state.sock.recv_buf;
    let enough = match state.engine.link() {
        // No more will come until some is read.
        Some(link) if link.is_out_of_budget() => 1,
        _ => options.low_water.min(options.receive_buffer),
    };
    let urgent_byte = usize::from(recv_buf.is_at_mark() && !options.urgent_inline);
    recv_buf.unread() >= enough + urgent_byte
}

pub(crate) fn events(state: &mut State) -> u32 {
    let mut ready = 0;
    if state.life().is_read_shut() {
        ready |= events::READABLE | events::READ_HANG_UP;
    }
    match state.life().phase() {
        Phase::Listening if state.backlog.has_ready() => return events::READABLE,
        Phase::Listening => return 0,
        Phase::Connecting => return ready,
        _ => {}
    }
    if has_enough_to_read(state) {
        ready |= events::READABLE;
    } else if state.has_src_avail() {
        // A program that polls will not read until the data is here, so ask for it with SendSm.
        state.decline_src_avail();
    }
    if state.life().is_write_shut() || state.poll_writable() {
        ready |= events::WRITABLE;
    }
    let life = state.life();
    if !life.is_open() || (life.is_read_shut() && life.is_write_shut()) {
        ready |= events::HANG_UP;
    }
    if state.sock.recv_buf.has_urgent() {
        ready |= events::URGENT;
    }
    ready
}
