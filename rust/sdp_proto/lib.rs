// SPDX-License-Identifier: GPL-2.0

//! The Sockets Direct Protocol, without I/O. `docs/wire-sdp.md` gives the formats.
//!
//! An [`Engine`] runs one socket. Its owner tells it what has happened: a call by the program, a
//! completion, or the passing of time. It acts through the traits of [`io`], which `sdp.ko`
//! implements on RDMA queues and the simulation in `tests` on memory.
//!
//! Each module uses only those in the rows below it:
//!
//! | Modules | Job |
//! |---|---|
//! | `inbound` | Takes what a TCP socket receives over to RDMA, and back |
//! | `engine` | Turns each event into calls of the rest |
//! | `timers` | Dead peers, keepalive, closing and shrinking |
//! | `link` | Owns the queues, and fixes the order in which things are posted |
//! | `rx`, `tx`, `src_avail`, `rdma_read`, `probe`, `close` | One job of a connection each |
//! | `io` | What the engine needs of its owner |
//! | `sdp_state`, `lifecycle`, `ways` | What is legal on the wire, and what the program sees |
//! | `credits`, `resize`, `zero_copy`, `switch_state` | The parts of `sdp_state` |
//! | `frame`, `hello`, `offer`, `reason`, `stay`, `counter` | Formats and names |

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

mod close;
mod counter;
pub mod credits;
mod engine;
pub mod frame;
pub mod hello;
pub mod inbound;
pub mod io;
pub mod lifecycle;
mod link;
pub mod offer;
mod probe;
mod rdma_read;
pub mod reason;
mod resize;
mod rx;
pub mod sdp_state;
pub mod src_avail;
pub mod stay;
mod switch_state;
pub mod timers;
mod tx;
pub mod ways;
pub mod zero_copy;

pub use counter::Counter;
pub use engine::Engine;
pub use link::Link;
pub use reason::Fault;
pub use switch_state::Confirm;

/// Plus the port, the service id of a listener on InfiniBand and RoCE.
pub const SERVICE_BASE: u64 = 0x1_0000;
