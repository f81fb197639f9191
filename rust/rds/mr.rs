// SPDX-License-Identifier: GPL-2.0

//! What a transport provides for `struct rds_mr`: memory that a user lends to peers.
//!
//! C header: `net/rds/rds.h`

use crate::address::Address;
use crate::mr_pages::MrPages;
use crate::path::{Path, PathOps};
use crate::rkey::{Rkey, RkeySet};
use kernel::prelude::*;

/// Addresses of the calling process that cannot be pinned, and so need on-demand paging.
pub struct OdpRange {
    /// The first.
    pub start: u64,
    /// How many.
    pub len: u64,
    /// They are for a peer, who counts from 0 (`ODP_ZEROBASED`), and not for this host's own RDMA
    /// (`ODP_VIRTUAL`).
    pub for_peer: bool,
}

/// A user's memory that is to be given an rkey.
pub enum MrMemory {
    /// Pinned pages, for a peer.
    Pinned(MrPages),
    /// Memory that is not pinned.
    Odp(OdpRange),
}

/// Who has dropped the last reference to an MR.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FreedBy {
    /// A user's task. [`Mr::finish_free_mr`] follows.
    User,
    /// A softirq or a kernel thread, or a task that is unloading the module or has all but exited.
    /// Nobody waits for the rkey to end.
    Kernel,
}

/// The transport's part of a `struct rds_mr`. It is dropped after it is freed, in any context.
///
/// The core frees an MR when the last reference goes. That may be in `setsockopt()`, in a softirq,
/// or in a task under a spinlock, and the core does not say which. So freeing has two halves.
pub trait Mr: Send + Sync + 'static {
    /// Lets the CPU see what a peer wrote, or the reverse. It must not sleep.
    fn sync_mr(&self, for_cpu: bool);

    /// Starts to end the rkey. It must not sleep, nor take a lock under which a
    /// [`Message`](crate::Message) is dropped or an [`Incoming`](crate::Incoming) is delivered.
    fn free_mr(&self, by: FreedBy);

    /// Whether [`Mr::finish_free_mr`] would end if the calling task, which may sleep, ran it now. It
    /// might not while that task [is sending](Path::is_caller_sending).
    fn may_finish_now(&self) -> bool {
        true
    }

    /// Runs in the same task after a `free_mr` by [`FreedBy::User`], before that task returns to
    /// user space. It may sleep. With `invalidate`, the rkey must be invalid when it returns, and the
    /// memory no longer mapped for DMA.
    fn finish_free_mr(&self, invalidate: bool);
}

/// The part of `struct rds_transport` that registers memory. Both methods may sleep.
pub trait MrOps: PathOps {
    /// The transport's part of each registration.
    type Mr: Mr;

    /// Registers memory of a socket that is bound to `local`, and claims its rkey. `path` is the
    /// connection that the rkey is meant for, if the core knows that.
    fn get_mr(
        &self,
        local: Address,
        path: Option<&Path<Self>>,
        memory: MrMemory,
        rkeys: &RkeySet,
    ) -> Result<(Self::Mr, Rkey)>;

    /// Ends the rkeys of all MRs that have been freed, and unpins their pages.
    fn flush_mrs(&self);
}
