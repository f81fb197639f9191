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
//! | `engine` | Turns each event into calls of the rest |
//! | `timers` | Dead peers, keepalive, closing and shrinking |
//! | `link` | Owns the queues, and fixes the order in which things are posted |
//! | `rx`, `tx`, `src_avail`, `rdma_read`, `probe`, `close` | One job of a connection each |
//! | `io` | What the engine needs of its owner |
//! | `sdp_state`, `lifecycle` | What is legal on the wire, and what the program sees |
//! | `credits`, `resize`, `zero_copy` | The parts of `sdp_state` |
//! | `frame`, `hello`, `reason`, `counter` | Formats and names |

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
pub mod io;
pub mod lifecycle;
mod link;
mod probe;
mod rdma_read;
pub mod reason;
mod resize;
mod rx;
pub mod sdp_state;
pub mod src_avail;
pub mod timers;
mod tx;
pub mod zero_copy;

pub use counter::Counter;
pub use engine::Engine;
pub use link::Link;
pub use reason::Fault;

/// Plus the port, the service id of a listener on InfiniBand and RoCE.
pub const SERVICE_BASE: u64 = 0x1_0000;
