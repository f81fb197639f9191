// SPDX-License-Identifier: GPL-2.0

//! The values of the socket options at every level but `SOL_SOCKET`.

use core::ops::RangeInclusive;
use kernel::prelude::*;
use kernel_ext::netns::NetNs;
use sdp_proto::io::{Keepalive, Millis};
use socket::inet;
use socket::tcp::TcpOptions;

/// An option's level and name.
pub(crate) type OptionId = (u32, u32);

const IP_TOS: OptionId = (0, 1);
pub(crate) const TCP_NODELAY: OptionId = (6, 1);
pub(crate) const TCP_CORK: OptionId = (6, 3);
const TCP_KEEPIDLE: OptionId = (6, 4);
const TCP_KEEPINTVL: OptionId = (6, 5);
const TCP_KEEPCNT: OptionId = (6, 6);
pub(crate) const TCP_INFO: OptionId = (6, 11);
const TCP_USER_TIMEOUT: OptionId = (6, 18);
const IPV6_V6ONLY: OptionId = (41, 26);
const IPV6_TCLASS: OptionId = (41, 67);

const SECONDS: RangeInclusive<i32> = 1..=32767;
const PROBES: RangeInclusive<i32> = 1..=127;
/// The bits of a type of service that are not ECN's.
const DSCP: u8 = 0xfc;

/// Whether setting `option` can move a deadline of keepalive.
pub(crate) fn affects_keepalive(option: OptionId) -> bool {
    matches!(
        option,
        TCP_KEEPIDLE | TCP_KEEPINTVL | TCP_KEEPCNT | TCP_USER_TIMEOUT
    )
}

#[derive(Clone, Copy)]
pub(crate) struct Tuning {
    no_delay: bool,
    cork: bool,
    keep_idle_s: u32,
    keep_interval_s: u32,
    keep_count: u32,
    /// 0 for none.
    user_timeout_ms: u32,
    tos: u8,
    /// Its program deals in IPv6 addresses.
    is_ipv6: bool,
    is_ipv6_only: bool,
}

impl Tuning {
    pub(crate) fn new(netns: &NetNs) -> Self {
        Self {
            no_delay: false,
            cork: false,
            keep_idle_s: 7200,
            keep_interval_s: 75,
            keep_count: 9,
            user_timeout_ms: 0,
            tos: 0,
            is_ipv6: false,
            is_ipv6_only: inet::binds_ipv6_only(netns),
        }
    }

    /// Takes over the options of the TCP socket whose bytes it carries.
    pub(crate) fn follow(&mut self, tcp: &TcpOptions) {
        self.no_delay = tcp.no_delay;
        self.cork = tcp.cork;
        self.tos = tcp.tos;
        // Then the stream returns to TCP, which waits for all of the time again.
        self.user_timeout_ms = tcp.user_timeout_ms.div_ceil(4);
    }

    /// Whether small writes may wait to be sent together.
    #[inline]
    pub(crate) fn nagle(&self) -> bool {
        !self.no_delay || self.cork
    }

    pub(crate) fn keepalive(&self) -> Keepalive {
        Keepalive {
            idle: Millis::from(self.keep_idle_s) * 1000,
            interval: Millis::from(self.keep_interval_s) * 1000,
            count: self.keep_count,
        }
    }

    pub(crate) fn user_timeout(&self) -> Option<Millis> {
        (self.user_timeout_ms != 0).then_some(self.user_timeout_ms.into())
    }

    pub(crate) fn tos(&self) -> u8 {
        self.tos
    }

    pub(crate) fn is_ipv6(&self) -> bool {
        self.is_ipv6
    }

    pub(crate) fn set_ipv6(&mut self, is_ipv6: bool) {
        self.is_ipv6 = is_ipv6;
    }

    pub(crate) fn is_ipv6_only(&self) -> bool {
        self.is_ipv6_only
    }

    /// An error in `value` is reported only for an option that exists.
    pub(crate) fn set(&mut self, option: OptionId, value: Result<i32>, is_bound: bool) -> Result {
        let within = |range: RangeInclusive<i32>| match value? {
            value if range.contains(&value) => Ok(value.max(0) as u32),
            _ => Err(EINVAL),
        };
        match option {
            TCP_NODELAY => self.no_delay = value? != 0,
            TCP_CORK => self.cork = value? != 0,
            TCP_KEEPIDLE => self.keep_idle_s = within(SECONDS)?,
            TCP_KEEPINTVL => self.keep_interval_s = within(SECONDS)?,
            TCP_KEEPCNT => self.keep_count = within(PROBES)?,
            TCP_USER_TIMEOUT => self.user_timeout_ms = within(0..=i32::MAX)?,
            IP_TOS => self.tos = value? as u8 & DSCP,
            IPV6_TCLASS => self.tos = within(-1..=255)? as u8 & DSCP,
            IPV6_V6ONLY if is_bound => return Err(EINVAL),
            IPV6_V6ONLY => {
                self.is_ipv6_only = value? != 0;
                self.is_ipv6 = true;
            }
            _ => return Err(ENOPROTOOPT),
        }
        Ok(())
    }

    pub(crate) fn get(&self, option: OptionId) -> Result<u32> {
        Ok(match option {
            TCP_NODELAY => self.no_delay.into(),
            TCP_CORK => self.cork.into(),
            TCP_KEEPIDLE => self.keep_idle_s,
            TCP_KEEPINTVL => self.keep_interval_s,
            TCP_KEEPCNT => self.keep_count,
            TCP_USER_TIMEOUT => self.user_timeout_ms,
            IP_TOS | IPV6_TCLASS => self.tos.into(),
            IPV6_V6ONLY => self.is_ipv6_only.into(),
            _ => return Err(ENOPROTOOPT),
        })
    }
}
