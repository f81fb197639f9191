// SPDX-License-Identifier: GPL-2.0

//! `setsockopt` and `getsockopt`.

use crate::connection::Connection;
use crate::tuning::{self, OptionId, TCP_INFO};
use kernel::prelude::*;
use sdp_proto::frame::BSDH_LEN;
use socket::{events, OptionValue, Socket};

const TCP_MAXSEG: OptionId = (6, 2);

/// The MSS that TCP reports before it is connected.
const DEFAULT_MSS: usize = 536;
/// The size of `struct tcp_info`, and the places of two of its fields, in 32-bit words.
const INFO_WORDS: usize = 70;
const TCPI_SND_MSS: usize = 4;
const TCPI_RCV_MSS: usize = 5;

/// Takes over the options at `SOL_SOCKET`, which the kernel keeps.
pub(crate) fn reload(connection: &Connection, socket: &Socket) {
    let mut state = connection.lock();
    let new = socket.options();
    let old = core::mem::replace(&mut state.sock.options, new);
    if old.keepalive != new.keepalive {
        state.sock.waiters.wake_worker();
    }
    if old.low_water > new.low_water {
        state.sock.waiters.wake(events::READABLE);
    }
    state.pump();
}

pub(crate) fn set(connection: &Connection, option: OptionId, value: &OptionValue) -> Result {
    let value = value.int();
    let mut state = connection.lock();
    let is_bound = state.sock.label.local.port() != 0;
    state.sock.tuning.set(option, value, is_bound)?;
    state.pump();
    if tuning::affects_keepalive(option) {
        state.sock.waiters.wake_worker();
    }
    Ok(())
}

pub(crate) fn get(
    connection: &Connection,
    option: OptionId,
    answer: impl FnOnce(&[u8]) -> Result,
) -> Result {
    let state = connection.lock();
    let tuning = state.sock.tuning;
    let tcp_state = state.life().tcp_state();
    let link = state.engine.link();
    let send_mss = link.map_or(DEFAULT_MSS, |link| link.segment_len(false)) as u32;
    let recv_mss = link.map_or(DEFAULT_MSS, |link| link.sdp().own_size() - BSDH_LEN) as u32;
    drop(state);
    match option {
        TCP_MAXSEG => answer(&send_mss.to_ne_bytes()),
        TCP_INFO => {
            let mut info = [[0; 4]; INFO_WORDS];
            info[0][0] = tcp_state as u8;
            info[TCPI_SND_MSS] = send_mss.to_ne_bytes();
            info[TCPI_RCV_MSS] = recv_mss.to_ne_bytes();
            answer(info.as_flattened())
        }
        _ => answer(&tuning.get(option)?.to_ne_bytes()),
    }
}
