// SPDX-License-Identifier: GPL-2.0

//! The Sockets Direct Protocol, without I/O. `docs/wire-sdp.md` gives the formats.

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

pub mod conversation;
pub mod credits;
pub mod frame;
pub mod hello;
mod resize;
pub mod zero_copy;

/// Plus the port, the service id of a listener on InfiniBand and RoCE.
pub const SERVICE_BASE: u64 = 0x1_0000;

portable::named_enum! {
    /// A way in which a peer's message breaks the protocol.
    pub enum Fault {
        /// Its length is not what its header or its kind says.
        BadLength = "bad_length",
        /// Its kind is unknown or out of place.
        BadMessage = "bad_message",
        /// It is not the next in order.
        BadSequence = "bad_sequence",
        /// It acknowledges a message that was never sent, or takes an acknowledgement back.
        BadAck = "bad_ack",
        /// It was sent without the credits that its kind needs.
        CreditOverrun = "credit_overrun",
        /// It carries data, and the peer has closed.
        DataAfterClose = "data_after_close",
        /// It does not fit the advert that is outstanding, or the lack of one.
        BadAdvert = "bad_advert",
        /// It does not fit the resizing that is under way, or the lack of one.
        BadResize = "bad_resize",
    }
}
