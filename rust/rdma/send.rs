// SPDX-License-Identifier: GPL-2.0

//! The send queue of a QP. Each module uses only those below it in this table:
//!
//! | Module | Job |
//! |---|---|
//! | [`queue`] | The public handle: room, posting and polling |
//! | [`permit`] | One method for each kind of WR that a protocol can stage |
//! | [`rw`] | Cuts an RDMA READ or WRITE into WRs |
//! | [`sq`] | Builds and posts WRs, and owns what they name |
//! | [`ring`] | Which WRs are signaled, and which a WC finishes |
//! | [`heads`], [`sinks`] | The queue's own memory and MRs |
//! | [`mapped`] | Memory that is mapped for DMA as one list |

mod heads;
mod mapped;
mod permit;
mod queue;
mod ring;
mod rw;
mod sinks;
mod sq;

pub use heads::HEAD_CAPACITY;
pub use permit::{Body, MrPermit, SendFlags, SendPermit};
pub use queue::SendQueue;
pub use rw::{Local, RdmaRw};
pub use sq::SendCompletion;
