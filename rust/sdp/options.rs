// SPDX-License-Identifier: GPL-2.0

//! The socket options at every level but `SOL_SOCKET`.

use crate::connection::{Connection, Phase, State};
use core::ops::RangeInclusive;
use kernel::prelude::*;
use sdp_proto::frame::HEADER_LEN;
use socket::{inet, OptionValue, Socket};

const IP_TOS: (u32, u32) = (0, 1);
const TCP_NODELAY: (u32, u32) = (6, 1);
const TCP_MAXSEG: (u32, u32) = (6, 2);
const TCP_CORK: (u32, u32) = (6, 3);
const TCP_KEEPIDLE: (u32, u32) = (6, 4);
const TCP_KEEPINTVL: (u32, u32) = (6, 5);
const TCP_KEEPCNT: (u32, u32) = (6, 6);
const TCP_INFO: (u32, u32) = (6, 11);
const TCP_USER_TIMEOUT: (u32, u32) = (6, 18);
const IPV6_V6ONLY: (u32, u32) = (41, 26);
const IPV6_TCLASS: (u32, u32) = (41, 67);
const SDP_ALSO_ACCEPT: (u32, u32) = (1027, 1);

const SECONDS: RangeInclusive<i32> = 1..=32767;
const PROBES: RangeInclusive<i32> = 1..=127;
/// The bits of a type of service that are not for congestion.
const DSCP: u8 = 0xfc;
/// What TCP says before it is connected.
const DEFAULT_SEGMENT: usize = 536;
/// The 32-bit words of `struct tcp_info`, and where it has the two sizes.
const INFO_WORDS: usize = 70;
const INFO_SIZES: usize = 4;

#[derive(Clone, Copy)]
pub(crate) struct Tuning {
    no_delay: bool,
    cork: bool,
    pub(crate) keep_idle_s: u32,
    pub(crate) keep_interval_s: u32,
    pub(crate) keep_count: u32,
    /// 0 for none.
    pub(crate) user_timeout_ms: u32,
    pub(crate) tos: u8,
    /// Its program deals in IPv6 addresses.
    pub(crate) is_ipv6: bool,
    pub(crate) is_ipv6_only: bool,
}

impl Tuning {
    pub(crate) fn new() -> Self {
        Self {
            no_delay: false,
            cork: false,
            keep_idle_s: 7200,
            keep_interval_s: 75,
            keep_count: 9,
            user_timeout_ms: 0,
            tos: 0,
            is_ipv6: false,
            is_ipv6_only: inet::binds_ipv6_only(),
        }
    }

    /// Whether small writes may wait to be sent together.
    #[inline]
    pub(crate) fn may_delay(&self) -> bool {
        !self.no_delay || self.cork
    }
}

pub(crate) fn set(
    connection: &Connection,
    socket: &Socket,
    option: (u32, u32),
    value: &OptionValue,
) -> Result {
    if option == SDP_ALSO_ACCEPT {
        return socket.also_accept(value.int()?);
    }
    let value = value.int();
    let within = |range: RangeInclusive<i32>| match value? {
        value if range.contains(&value) => Ok(value.max(0) as u32),
        _ => Err(EINVAL),
    };
    let mut state = connection.state.lock();
    let is_bound = state.local.port() != 0;
    let tuning = &mut state.tuning;
    match option {
        TCP_NODELAY => tuning.no_delay = value? != 0,
        TCP_CORK => tuning.cork = value? != 0,
        TCP_KEEPIDLE => tuning.keep_idle_s = within(SECONDS)?,
        TCP_KEEPINTVL => tuning.keep_interval_s = within(SECONDS)?,
        TCP_KEEPCNT => tuning.keep_count = within(PROBES)?,
        TCP_USER_TIMEOUT => tuning.user_timeout_ms = within(0..=i32::MAX)?,
        IP_TOS => tuning.tos = value? as u8 & DSCP,
        IPV6_TCLASS => tuning.tos = within(-1..=255)? as u8 & DSCP,
        IPV6_V6ONLY if is_bound => return Err(EINVAL),
        IPV6_V6ONLY => (tuning.is_ipv6_only, tuning.is_ipv6) = (value? != 0, true),
        _ => return Err(ENOPROTOOPT),
    }
    state.pump(connection);
    if matches!(
        option,
        TCP_KEEPIDLE | TCP_KEEPINTVL | TCP_KEEPCNT | TCP_USER_TIMEOUT
    ) {
        state.wake_driver();
    }
    Ok(())
}

impl State {
    /// Its number among TCP's states.
    fn tcp_state(&self) -> u8 {
        match (self.phase, self.shut.write, self.has_all_data) {
            (Phase::Open, false, false) => 1,
            (Phase::Connecting, ..) => 2,
            (Phase::Accepting, ..) => 3,
            (Phase::Open, true, false) => 5,
            (Phase::Idle | Phase::Failed | Phase::Ended, ..) => 7,
            (Phase::Open, false, true) => 8,
            (Phase::Open, true, true) => 9,
            (Phase::Listening, ..) => 10,
        }
    }

    /// The most payload in a frame that it sends, and in one that it receives.
    fn segment_lens(&self) -> [usize; 2] {
        self.link.as_ref().map_or([DEFAULT_SEGMENT; 2], |link| {
            [link.segment_len(false), link.talk.own_size() - HEADER_LEN]
        })
    }
}

pub(crate) fn get(
    connection: &Connection,
    option: (u32, u32),
    answer: impl FnOnce(&[u8]) -> Result,
) -> Result {
    let state = connection.state.lock();
    let (tuning, lens, tcp_state) = (state.tuning, state.segment_lens(), state.tcp_state());
    drop(state);
    let value: u32 = match option {
        TCP_NODELAY => tuning.no_delay.into(),
        TCP_CORK => tuning.cork.into(),
        TCP_MAXSEG => lens[0] as u32,
        TCP_KEEPIDLE => tuning.keep_idle_s,
        TCP_KEEPINTVL => tuning.keep_interval_s,
        TCP_KEEPCNT => tuning.keep_count,
        TCP_USER_TIMEOUT => tuning.user_timeout_ms,
        IP_TOS | IPV6_TCLASS => tuning.tos.into(),
        IPV6_V6ONLY => tuning.is_ipv6_only.into(),
        TCP_INFO => {
            let mut info = [[0; 4]; INFO_WORDS];
            info[0][0] = tcp_state;
            [info[INFO_SIZES], info[INFO_SIZES + 1]] = lens.map(|len| (len as u32).to_ne_bytes());
            return answer(info.as_flattened());
        }
        _ => return Err(ENOPROTOOPT),
    };
    answer(&value.to_ne_bytes())
}
