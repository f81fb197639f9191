// SPDX-License-Identifier: GPL-2.0

//! RDS over RDMA, without I/O. `docs/wire.md` gives the formats.
//!
//! Three engines make the protocol's decisions for one connection:
//!
//! | Engine | Decides |
//! |---|---|
//! | [`tx::Tx`] | What to post on the send queue: fragments, packs, acks, credits and RDMA operations |
//! | [`rx::Rx`] | What a received frame means, and when to post receive buffers |
//! | [`connect::Connect`] | When to connect, who wins a race, and when to drop |
//!
//! [`datapath`] has the entry points that run the first two under their locks, and [`control`] has
//! those of the third. The engines reach queues, locks, memory and the RDS core only through
//! traits, and are told the time. `rds_rdma` implements the traits in the kernel, and
//! `tests/simulation` does on the host.

// Kbuild adds `no_std` by itself.
#![cfg_attr(not(any(CONFIG_RUST, test)), no_std)]
#![forbid(unsafe_code)]
#![cfg_attr(
    not(test),
    deny(
        clippy::unwrap_used,
        clippy::expect_used,
        clippy::panic,
        clippy::indexing_slicing,
        clippy::arithmetic_side_effects
    )
)]

pub mod atomic;
pub mod budget;
pub mod connect;
pub mod control;
pub mod credits;
pub mod datapath;
pub mod frame;
pub mod handshake;
pub mod header;
pub mod host;
pub mod inv_holders;
pub mod outbound;
pub mod pack;
pub mod private_data;
pub mod race;
pub mod rx;
pub mod shared;
#[cfg(test)]
mod testing;
pub mod tx;
pub mod watchdog;
pub mod window;

/// The longest message.
pub const MAX_MESSAGE: usize = 1 << 20;
/// The length of a congestion map: a bit for each port.
pub const CONGESTION_MAP_LEN: usize = 8192;
/// The payload of a fragment unless a larger one was negotiated.
pub const BASE_FRAGMENT: usize = 4096;
/// The largest fragment that this implementation offers.
pub const MAX_FRAGMENT: usize = 32768;
/// The smallest ring that works.
pub const MIN_RING: usize = 4;
/// The largest ring used. The C module warns if it is offered more credits.
pub const MAX_RING: usize = 16383;
/// Received data of at most this many bytes is copied, so that an unread message holds no whole page.
pub const COPY_LIMIT: usize = BASE_FRAGMENT / 4;
/// The port for IPv4, and for IPv6 on iWARP, where the other one is RDS over TCP's.
pub const PORT: u16 = 18634;
/// The port for IPv6 on InfiniBand and RoCE.
pub const PORT_IPV6: u16 = 16385;

portable::named_enum! {
    /// A way in which a peer's frame breaks the protocol.
    pub enum Fault {
        /// It has no whole header, or less data than its header promises.
        ShortFrame = "short_frame",
        /// It has more data than its header promises.
        LongFrame = "long_frame",
        /// The header's checksum is wrong.
        BadChecksum = "bad_checksum",
        /// It claims a message over [`MAX_MESSAGE`].
        OversizedMessage = "oversized_message",
        /// It does not continue the message that is being reassembled.
        BadContinuation = "bad_continuation",
        /// It is a congestion map of the wrong length.
        BadCongestionMap = "bad_congestion_map",
        /// It was sent without a credit, or grants more than can be counted.
        CreditOverrun = "credit_overrun",
        /// It acknowledges a message that was never sent.
        BadAck = "bad_ack",
        /// Its records do not add up to its length.
        BadPack = "bad_pack",
        /// It is a control frame that is unknown, out of place or missing.
        BadControl = "bad_control",
    }
}
