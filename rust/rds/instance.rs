// SPDX-License-Identifier: GPL-2.0

//! The one registered transport: its `struct rds_transport`, and what its callbacks share.
//!
//! C header: `net/rds/rds.h`
//!
//! Several callbacks, such as `laddr_check` and `flush_mrs`, get no argument that leads to their
//! transport. So its address is kept in a static.

use crate::path::{Path, PathOps};
use crate::path_table::PathTable;
use crate::rkey::RkeySet;
use kernel::prelude::*;
use kernel::sync::atomic::{Acquire, Atomic, Full, Release};
use kernel::types::Opaque;
use kernel_ext::drop_queue::DropQueue;
use kernel_ext::once::{Flag, Once};
use kernel_ext::owner::{Owner, Ref};

/// The address of the installed [`Instance`], or 0.
static INSTALLED: Atomic<usize> = Atomic::new(0);
/// What `t_unloading` returns. It is no field, since `free_mr` reads it while those are dropped.
static UNLOADING: Atomic<u32> = Atomic::new(0);

/// # Invariants
///
/// Rust does not write `raw` after `new`, and the core does not write its `t_owner`.
#[pin_data]
pub(crate) struct Instance<T: PathOps> {
    #[pin]
    raw: Opaque<sys::rds_transport>,
    #[pin]
    paths: PathTable<T>,
    has_foreign_readers: Flag,
    rkeys: RkeySet,
    transport: T,
    /// Last, since it waits for the MRs that the core holds, which `transport` may keep alive.
    drop_queue: Owner<DropQueue>,
}

// SAFETY: `raw` is only read (type invariant) and belongs to no thread. The other fields are `Send`.
unsafe impl<T: PathOps> Send for Instance<T> {}
// SAFETY: `raw` is only read (type invariant). The other fields are `Sync`.
unsafe impl<T: PathOps> Sync for Instance<T> {}

impl<T: PathOps> Instance<T> {
    /// Makes one and installs it. It fails with `EEXIST` if another is installed.
    ///
    /// # Safety
    ///
    /// The caller drops the result only when no connection or socket is left that could call for it,
    /// and then calls [`Instance::uninstall`].
    pub(crate) unsafe fn install(raw: sys::rds_transport, transport: T) -> Result<Owner<Self>> {
        let drop_queue = DropQueue::new(c"rds_unpin")?;
        let rkeys = RkeySet::new()?;
        let instance = pin_init!(Self {
            raw <- Opaque::new(raw),
            paths <- PathTable::new(),
            has_foreign_readers: Flag::new(false),
            rkeys,
            transport,
            drop_queue,
        });
        let instance = Owner::new(instance, GFP_KERNEL)?;
        let address = core::ptr::from_ref::<Self>(&instance) as usize;
        INSTALLED.cmpxchg(0, address, Full).map_err(|_| EEXIST)?;
        UNLOADING.store(0, Release);
        Ok(instance)
    }

    /// # Safety
    ///
    /// The installed instance has been dropped, and none of its callbacks is running.
    pub(crate) unsafe fn uninstall() {
        INSTALLED.store_release(0);
    }

    /// # Safety
    ///
    /// The caller is a callback that the core has from the registration of `T`, other than `sync_mr`
    /// and `free_mr`. It keeps the result no longer than the call.
    #[inline]
    pub(crate) unsafe fn get<'a>() -> &'a Self {
        // SAFETY: `INSTALLED` is set to a `Self` before the core knows of those callbacks, and that
        // is dropped only when the core can call them no more.
        unsafe { &*(INSTALLED.read_once() as *const Self) }
    }

    /// The one that `_path` belongs to.
    #[inline]
    pub(crate) fn of(_path: &Path<T>) -> &Self {
        // SAFETY: A `Path<T>` is made only while a `Self` is installed, and that is dropped only
        // after every path.
        unsafe { &*(INSTALLED.read_once() as *const Self) }
    }

    pub(crate) fn raw(&self) -> *mut sys::rds_transport {
        self.raw.get()
    }

    /// The module of the transport, or null if it is built in.
    #[inline]
    pub(crate) fn module(&self) -> *mut sys::module {
        // SAFETY: `self.raw` is initialised, and nothing writes `t_owner` (type invariant).
        unsafe { (*self.raw()).t_owner }
    }

    pub(crate) fn transport(&self) -> &T {
        &self.transport
    }

    pub(crate) fn paths(&self) -> &PathTable<T> {
        &self.paths
    }

    pub(crate) fn rkeys(&self) -> &RkeySet {
        &self.rkeys
    }

    /// A hold on the queue that unpins pages. The drop of the instance waits for it.
    pub(crate) fn drop_queue(&self) -> Ref<DropQueue> {
        self.drop_queue.share()
    }

    /// Whether a socket of another transport has ever been given one of our messages.
    #[inline]
    pub(crate) fn has_foreign_readers(&self) -> bool {
        self.has_foreign_readers.read_once()
    }

    pub(crate) fn note_foreign_reader(&self) {
        self.has_foreign_readers.write_once(true);
    }
}

pub(crate) fn begin_unloading() {
    UNLOADING.store(1, Release);
}

pub(crate) fn is_unloading() -> bool {
    UNLOADING.load(Acquire) != 0
}

/// The word behind [`is_unloading`], for C to read by `READ_ONCE()`.
#[inline]
pub(crate) fn unloading_flag() -> *const u32 {
    UNLOADING.as_ptr()
}
