// SPDX-License-Identifier: GPL-2.0

//! The callbacks of `struct rds_transport` that lead to [`MrOps`] and [`Mr`].
//!
//! C headers: `net/rds/rds.h` and `include/linux/task_work.h`
//!
//! The core calls `get_mr` and `flush_mrs` only from system calls, where they may sleep. It calls
//! `free_mr` for the last put of an MR, which can come from `setsockopt()`, from a completion, or from
//! another transport's receive path under a spinlock. So `Mr::free_mr` never sleeps.
//!
//! Yet `RDS_FREE_MR` with `RDS_RDMA_INVALIDATE` must not return while the rkey is valid. As `fput()`
//! does, `free_mr` therefore leaves the rest to task work, which runs in the same task when that has
//! dropped its locks and is about to return to user space.
//!
//! io_uring can run that `setsockopt()` too, and posts its CQE before any task work. For such a task
//! alone, `free_mr` asks the kernel whether sleeping is allowed, and if so finishes at once.

use crate::address::Address;
use crate::instance::{self, Instance};
use crate::mr::{FreedBy, Mr, MrMemory, MrOps, OdpRange};
use crate::mr_pages::{MrPages, SgPages};
use crate::path::Path;
use crate::rkey::Rkey;
use core::mem::offset_of;
use kernel::prelude::*;
use kernel::types::Opaque;
use kernel_ext::drop_queue::DropQueue;
use kernel_ext::owner::Ref;

/// The `r_trans_private` of a `struct rds_mr`. A pointer to it is also one to `mr`.
#[repr(C)]
struct TransPrivate<M> {
    mr: M,
    /// `None` once the core has forgotten it.
    rkey: Option<Rkey>,
    /// The argument of `free_mr`, for the task work.
    invalidate: bool,
    task_work: Opaque<sys::callback_head>,
    /// Unloading waits for this, and so for the callbacks that free the rest. It is dropped last.
    _instance: Ref<DropQueue>,
}

/// The arguments of one `get_mr`, but for its memory.
struct Request<'a, T: MrOps> {
    instance: &'a Instance<T>,
    local: Address,
    path: Option<&'a Path<T>>,
}

/// What `get_mr` gives the core, and the value of the rkey.
type Registered<T> = (KBox<TransPrivate<<T as MrOps>::Mr>>, u32);

impl<T: MrOps> Request<'_, T> {
    fn register(&self, memory: MrMemory) -> Result<Registered<T>> {
        let rkeys = self.instance.rkeys();
        // First, so that a registration need not be undone for lack of memory.
        let place = KBox::<TransPrivate<T::Mr>>::new_uninit(GFP_KERNEL)?;
        let transport = self.instance.transport();
        let (mr, rkey) = transport.get_mr(self.local, self.path, memory, rkeys)?;
        let value = rkeys.value_of(&rkey).ok_or(EINVAL)?;
        let private = TransPrivate {
            mr,
            rkey: Some(rkey),
            invalidate: false,
            task_work: Opaque::uninit(),
            _instance: self.instance.drop_queue(),
        };
        Ok((KBox::write(place, private), value))
    }

    /// # Safety
    ///
    /// `sg` is an allocated array of `count` entries, each a whole page that is pinned for writing.
    /// The caller gives up the array and the pins if this succeeds, and keeps them until it returns.
    unsafe fn register_pinned(
        &self,
        sg: *mut sys::scatterlist,
        count: usize,
        start: u64,
        len: u64,
    ) -> Result<Registered<T>> {
        let borrow = || {
            // SAFETY: `sg` is as our own requirement says. The list is settled below. If `MrPages::new`
            // fails instead, the list is only dropped, which does not touch borrowed pages.
            let list = unsafe { SgPages::borrow(sg, count, start, len) }?;
            MrPages::new(list, &self.instance.drop_queue())
        };
        let pages = borrow().or_else(|_| {
            // Freed MRs count against the user's `RLIMIT_MEMLOCK` until they are unpinned.
            self.instance.transport().flush_mrs();
            borrow()
        })?;
        let registered = self.register(MrMemory::Pinned(pages.clone()));
        // SAFETY: This is the one call for `pages`. The caller still has its pins, and gives them up
        // on success.
        unsafe { pages.list().settle(registered.is_ok()) };
        // After a failure, this ends the charge before the user can try again.
        pages.unpin();
        if registered.is_ok() {
            // SAFETY: `sg` is from `kmalloc()`, and on success it is ours.
            unsafe { sys::kfree(sg.cast()) };
        }
        registered
    }
}

/// # Safety
///
/// The core calls it as the `get_mr` of `T`.
pub(crate) unsafe extern "C" fn get_mr<T: MrOps>(
    sg: *mut sys::scatterlist,
    count: c_ulong,
    socket: *mut sys::rds_sock,
    key_ret: *mut u32,
    conn: *mut sys::rds_connection,
    start: u64,
    len: u64,
    need_odp: c_int,
) -> *mut c_void {
    // SAFETY: This is a callback of `T`, and `instance` does not outlive it.
    let instance = unsafe { Instance::<T>::get() };
    // SAFETY: `socket` is alive and bound, so its address no longer changes.
    let bound = unsafe { (*socket).rs_bound_sin6 };
    // A socket of ours may also send on a connection of the loopback transport.
    // SAFETY: `conn` is null or alive, and `c_trans` never changes.
    let is_ours = !conn.is_null() && unsafe { (*conn).c_trans } == instance.raw();
    // SAFETY: `conn` is a connection of `T`, and none is closed while `socket` holds the module.
    let path = is_ours.then(|| unsafe { Path::<T>::from_conn(conn) });
    let request = Request {
        instance,
        local: Address::from_raw(bound.sin6_addr, bound.sin6_scope_id),
        path: path.as_deref(),
    };
    let registered = match need_odp as u32 {
        // SAFETY: `__rds_rdma_map()` passes `sg` with `count` pinned pages. It gives up both if we
        // succeed, and otherwise frees them after we return.
        sys::ODP_NOT_NEEDED => unsafe { request.register_pinned(sg, count, start, len) },
        kind => request.register(MrMemory::Odp(OdpRange {
            start,
            len,
            for_peer: kind == sys::ODP_ZEROBASED,
        })),
    };
    match registered {
        Ok((private, rkey)) => {
            // SAFETY: `key_ret` is the `r_key` of the MR that the core is making.
            unsafe { key_ret.write(rkey) };
            KBox::into_raw(private).cast()
        }
        Err(error) => error.to_ptr(),
    }
}

/// # Safety
///
/// `private` is null, or a result of [`get_mr`] that the caller holds.
pub(crate) unsafe extern "C" fn sync_mr<T: MrOps>(private: *mut c_void, direction: c_int) {
    // SAFETY: `private` is null, or a live `TransPrivate`, which starts with its `T::Mr`.
    if let Some(mr) = unsafe { private.cast::<T::Mr>().as_ref() } {
        mr.sync_mr(direction == sys::dma_data_direction::DMA_FROM_DEVICE.0 as c_int);
    }
}

/// # Safety
///
/// `private` is a result of [`get_mr`], which the caller gives up.
pub(crate) unsafe extern "C" fn free_mr<T: MrOps>(private: *mut c_void, invalidate: c_int) {
    let private = private.cast::<TransPrivate<T::Mr>>();
    // SAFETY: `private` is a leaked box that is now ours, so its fields are in bounds.
    let task_work = Opaque::cast_into(unsafe { &raw const (*private).task_work });
    // Unloading waits for the second half, so the task that unloads must not be given any.
    let may_finish = !instance::is_unloading();
    let finishes_now = may_finish
        && invalidate != 0
        // SAFETY: `ulp_rds_is_sleepable_io_uring` only reads the state of the current task.
        && unsafe { sys::ulp_rds_is_sleepable_io_uring() }
        // SAFETY: `private` is a leaked box that is ours.
        && unsafe { &(*private).mr }.may_finish_now();
    let has_task_work = may_finish
        && !finishes_now
        // SAFETY: `task_work` stays allocated until `finish_free_mr` takes it over. That runs in this
        // task, and so not before we return.
        && unsafe { sys::ulp_rds_add_task_work(task_work, Some(finish_free_mr::<T>)) };
    // SAFETY: `private` is ours until we return. Another task may only follow or change the link in
    // `task_work`, which is `Opaque`.
    let this = unsafe { &mut *private };
    this.invalidate = invalidate != 0;
    this.rkey = None;
    if has_task_work {
        this.mr.free_mr(FreedBy::User);
        return;
    }
    if finishes_now {
        this.mr.free_mr(FreedBy::User);
        this.mr.finish_free_mr(true);
    } else {
        this.mr.free_mr(FreedBy::Kernel);
    }
    // SAFETY: `private` is a leaked box that is ours, and no task work points into it.
    drop(unsafe { KBox::from_raw(private) });
}

/// # Safety
///
/// `task_work` is that of a `TransPrivate<T::Mr>`, for which [`free_mr`] has queued this call.
unsafe extern "C" fn finish_free_mr<T: MrOps>(task_work: *mut sys::callback_head) {
    let offset = offset_of!(TransPrivate<T::Mr>, task_work);
    // SAFETY: `task_work` is at `offset` in a leaked box, which `free_mr` has left to us.
    let private: KBox<TransPrivate<T::Mr>> =
        unsafe { KBox::from_raw(task_work.byte_sub(offset).cast()) };
    private.mr.finish_free_mr(private.invalidate);
    // SAFETY: `ulp_rds_add_task_work` took a reference to the module for this call. Unloading then
    // waits for `private` to be dropped, and for this task to leave our code.
    unsafe { sys::ulp_rds_end_task_work() };
}

/// # Safety
///
/// The core calls it as the `flush_mrs` of `T`.
pub(crate) unsafe extern "C" fn flush_mrs<T: MrOps>() {
    // SAFETY: This is a callback of `T`, and the instance is used only during it.
    unsafe { Instance::<T>::get() }.transport().flush_mrs();
}
