// SPDX-License-Identifier: GPL-2.0

//! The fast-registration MRs (FRWR) through which users lend memory to peers.
//!
//! MRs belong to a device and not to a connection, so any QP of the device may post the [`MrWr`],
//! a REG_MR or a LOCAL_INV, that starts or ends an rkey. The pool queues these and asks its
//! [`Senders`] to fetch them. The RDS core holds only an [`MrHandle`], which names an entry of the
//! pool's table and can outlive the device.
//!
//! | An MR is | while |
//! |---|---|
//! | on a clean list | it has no memory |
//! | in a WR, queued or posted | its rkey is being registered or invalidated |
//! | in the table | its rkey is valid |
//! | on a dirty list | its rkey is invalid and its pages are still pinned |
//! | on the drop list | the state of its rkey is unknown, or no QP is up to invalidate it |
//!
//! The flush work empties the last two lists: it unpins the dirty MRs and deregisters the others.
//!
//! A user may ask for an rkey before any connection is up. Its REG_MR is then *deferred*: the user
//! has the rkey at once, and no sender of the device sends a message until that WR has completed.

mod bucket;
mod handle;
mod mr;
mod pool;
mod quota;
mod size_class;
mod table;
mod wr;

pub(crate) use handle::MrHandle;
pub(crate) use pool::{MrPool, Senders};
pub(crate) use wr::PostedMrWr;
