// SPDX-License-Identifier: GPL-2.0

//! Wraps `rds_trans_register()` and `rds_trans_unregister()`, with all that unloading must wait for.
//!
//! C header: `net/rds/rds.h`

use crate::address::Address;
use crate::instance::{self, Instance};
use crate::path::{Path, PathId};
use crate::path_table::ConnKey;
use crate::transport::Transport;
use crate::{callbacks, info};
use core::mem::ManuallyDrop;
use core::ops::Deref;
use kernel::error::from_err_ptr;
use kernel::prelude::*;
use kernel_ext::owner::{Owner, Ref};

/// Stands for a [`Registration`], and holds up its drop. It derefs to the transport.
pub struct Handle<T: Transport>(Ref<Instance<T>>);

impl<T: Transport> Deref for Handle<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.transport()
    }
}

impl<T: Transport> Handle<T> {
    /// Every connection that has ever tried to connect or been asked to, oldest first. It sleeps.
    pub fn paths(&self) -> Result<KVVec<Path<T>>> {
        self.0.paths().published()
    }

    /// The first of [`Handle::paths`] whose id is at least `first`.
    pub fn path_from(&self, first: PathId) -> Option<Path<T>> {
        self.0.paths().published_from(first)
    }

    /// Whether one of [`Handle::paths`] has these ends and this type of service.
    pub fn has_path(&self, local: Address, remote: Address, tos: u8) -> bool {
        self.0.paths().contains(ConnKey::new(local, remote, tos))
    }

    /// Finds or makes the connection for a peer's request. It lasts until unloading, so the caller
    /// must limit them. It sleeps.
    #[doc(alias = "rds_conn_create")]
    pub fn path_for_request(&self, local: Address, remote: Address, tos: u8) -> Result<Path<T>> {
        // SAFETY: `self.0.raw()` is registered for as long as this handle lives, and the core copies
        // both addresses.
        let conn = from_err_ptr(unsafe {
            sys::rds_conn_create(
                &raw mut sys::init_net,
                &local.to_raw(),
                &remote.to_raw(),
                self.0.raw(),
                tos,
                sys::GFP_KERNEL,
                local.scope as c_int,
            )
        })?;
        // SAFETY: `conn` is of the transport that we passed, since that lacks `t_prefer_loopback`. It
        // is not closed, since this handle keeps unloading from starting.
        let path = unsafe { Path::<T>::from_conn(conn) };
        path.publish();
        Ok(Path::clone(&path))
    }
}

/// A registered transport. There can be one at a time.
///
/// Dropping it waits for each [`Handle`] and socket, shuts every connection down, waits for each
/// [`Path`], and has the core destroy them. Then it waits for each [`Mr`](crate::Mr), which a
/// [`Message`](crate::Message) may hold. Sockets and unread messages hold the module, so a built-in
/// transport is only unregistered, and never freed.
///
/// # Invariants
///
/// The instance is installed, and its table and info functions are registered with the core.
pub struct Registration<T: Transport>(ManuallyDrop<Owner<Instance<T>>>);

impl<T: Transport> Registration<T> {
    /// Registers `transport` for `module`.
    pub fn new(module: &'static ThisModule, transport: T) -> Result<Self> {
        // SAFETY: Our `drop` drops `instance` after every socket and connection, and uninstalls it.
        let instance = unsafe { Instance::install(callbacks::table::<T>(module), transport) }?;
        // SAFETY: It only sets a flag, which our `drop` clears.
        unsafe { sys::ulp_rds_begin_deferred_puts() };
        // SAFETY: `instance.raw()` is pinned, and our `drop` unregisters it before it is freed.
        unsafe { sys::rds_trans_register(instance.raw()) };
        // SAFETY: `instance` stays installed until our `drop` has called `deregister`.
        unsafe { info::register::<T>() };
        // INVARIANT: The calls above have installed and registered it.
        Ok(Self(ManuallyDrop::new(instance)))
    }

    /// Makes a handle.
    pub fn handle(&self) -> Handle<T> {
        Handle(self.0.share())
    }
}

impl<T: Transport> Drop for Registration<T> {
    fn drop(&mut self) {
        self.0.wait_until_unshared();
        // SAFETY: The info functions are registered (type invariant).
        unsafe { info::deregister::<T>() };
        // This waits for running callbacks, and no socket takes the transport afterwards.
        // SAFETY: `self.0.raw()` is registered (type invariant).
        unsafe { sys::rds_trans_unregister(self.0.raw()) };
        // SAFETY: `self.0.module()` is null, or is the module that this code is in.
        if !unsafe { sys::ulp_rds_wait_for_sockets(self.0.module()) } {
            return;
        }
        instance::begin_unloading();
        // After this the core makes no connection of ours, and queues no work for one.
        // SAFETY: `synchronize_rcu` has no requirements.
        unsafe { sys::synchronize_rcu() };
        // SAFETY: The flag was set before that grace period, and we have waited for the sockets.
        unsafe { self.0.paths().destroy_all() };
        // SAFETY: `self.0` is not used again, and no socket or connection is left to call for it.
        unsafe { ManuallyDrop::drop(&mut self.0) };
        // SAFETY: It only clears a flag and flushes the core's workqueue.
        unsafe { sys::ulp_rds_end_deferred_puts() };
        // A task that does not hold this module may still be returning from our code: it has freed
        // the last message, from another transport's socket, or the last MR.
        // SAFETY: `ulp_synchronize_rcu_tasks` has no requirements.
        unsafe { sys::ulp_synchronize_rcu_tasks() };
        // SAFETY: The instance has been dropped, and we have just waited for its last callbacks.
        unsafe { Instance::<T>::uninstall() };
    }
}
