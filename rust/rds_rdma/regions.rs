// SPDX-License-Identifier: GPL-2.0

//! Memory that users lend to peers.
//!
//! Regions belong to a device and not to a connection, so any link of the device may run the
//! [`Errand`] that starts or ends a key. The core holds only a [`Loan`], which names an entry of the
//! device's [`Ledger`] and outlives the device harmlessly.
//!
//! | A region is | while |
//! |---|---|
//! | idle, in its pool | it has no memory |
//! | in an errand, queued or posted | its key is being started or ended |
//! | in its entry | its key works |
//! | spent, in its pool | its key is dead and its pages are still pinned |
//! | condemned | only destroying it can kill its key |

mod errand;
mod janitor;
mod ledger;
mod loan;
mod pool;
mod quota;

pub(crate) use errand::Errand;
pub(crate) use ledger::Ledger;
pub(crate) use loan::Loan;
