// SPDX-License-Identifier: GPL-2.0

//! Large writes that the peer reads by RDMA, straight from the writer's pages into the reader's.
//!
//! Neither call can return while a device may still touch its pages. If the peer is silent, only
//! the end of the connection stops that. So a transfer is begun only by a call that has time to
//! spare, and with a peer that has just answered. Any other call copies.
//!
//! These files pin pages and sleep. The engine posts the WRs and sends the messages.

pub(crate) mod sink;
pub(crate) mod source;
pub(crate) mod wait;
