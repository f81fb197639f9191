// SPDX-License-Identifier: GPL-2.0

//! Two [`Engine`](sdp_proto::Engine)s, as `sdp.ko` ships them, on simulated queues and sockets.
//!
//! `socket` and `qp` implement the engine's traits, and decide nothing of the protocol. `end` and
//! `world` call an engine only when the kernel would: a poller for a completion, a program or a
//! worker after a wake-up, a timer at its time. So a lost wake-up shows as a stall. Every random
//! choice is seeded.

mod end;
mod qp;
mod random;
mod scenarios;
mod socket;
mod switching;
mod tcp;
mod world;
