// SPDX-License-Identifier: GPL-2.0

//! The numbers of the generic netlink family `rds_rdma`. `docs/operate.md` gives their types.

use crate::status::{Event, HistoryEntry};
use kernel::prelude::*;
use kernel_ext::netlink::Message;
use rds::{Path, PathOps};

pub(crate) mod command {
    pub(crate) const GET_CONNECTION: u8 = 1;
    pub(crate) const GET_USAGE: u8 = 2;
    pub(crate) const RESET: u8 = 3;
    pub(crate) const EVENT: u8 = 4;
}

pub(crate) mod attribute {
    pub(crate) const LOCAL: u16 = 1;
    pub(crate) const REMOTE: u16 = 2;
    pub(crate) const TOS: u16 = 3;
    pub(crate) const SCOPE: u16 = 4;
    pub(crate) const PASSIVE: u16 = 5;
    pub(crate) const STATE: u16 = 6;
    pub(crate) const AGE_MS: u16 = 7;
    pub(crate) const DEVICE: u16 = 8;
    pub(crate) const QP: u16 = 9;
    pub(crate) const VERSION: u16 = 10;
    pub(crate) const FEATURES: u16 = 11;
    pub(crate) const FRAGMENT: u16 = 12;
    pub(crate) const CREDITS: u16 = 13;
    pub(crate) const SEND_RING_USED: u16 = 14;
    pub(crate) const SEND_RING_SIZE: u16 = 15;
    pub(crate) const RECV_RING_USED: u16 = 16;
    pub(crate) const RECV_RING_SIZE: u16 = 17;
    pub(crate) const MEMORY: u16 = 18;
    pub(crate) const SENT_MESSAGES: u16 = 19;
    pub(crate) const SENT_BYTES: u16 = 20;
    pub(crate) const RECEIVED_MESSAGES: u16 = 21;
    pub(crate) const RECEIVED_BYTES: u16 = 22;
    pub(crate) const QUEUED: u16 = 23;
    pub(crate) const UNACKED: u16 = 24;
    pub(crate) const WAITING: u16 = 25;
    pub(crate) const DROPS: u16 = 26;
    pub(crate) const FAILED_ATTEMPTS: u16 = 27;
    pub(crate) const LAST_DROP: u16 = 28;
    pub(crate) const LAST_FAILED_ATTEMPT: u16 = 29;
    pub(crate) const HISTORY: u16 = 30;
    pub(crate) const EVENT: u16 = 31;
    pub(crate) const REASON: u16 = 32;
    pub(crate) const COUNT: u16 = 33;
    pub(crate) const NAME: u16 = 34;
    pub(crate) const USED: u16 = 35;
    pub(crate) const LIMIT: u16 = 36;
}

/// Writes what tells a connection from the others.
pub(crate) fn put_key<T: PathOps>(message: &mut Message<'_>, path: &Path<T>) -> Result {
    message.put_ip(attribute::LOCAL, path.local().ip)?;
    message.put_ip(attribute::REMOTE, path.remote().ip)?;
    message.put_u8(attribute::TOS, path.tos())?;
    message.put_u32(attribute::SCOPE, path.local().scope)?;
    message.put_flag(attribute::PASSIVE, path.is_passive_half())
}

pub(crate) fn put_event(message: &mut Message<'_>, entry: &HistoryEntry) -> Result {
    let kind = match entry.event {
        Event::Up => 1,
        Event::Dropped(_) => 2,
        Event::AttemptFailed(_) => 3,
    };
    message.put_u8(attribute::EVENT, kind)?;
    if let Some(reason) = entry.event.reason() {
        message.put_str(attribute::REASON, reason.name())?;
    }
    message.put_u32(attribute::COUNT, entry.count)
}
