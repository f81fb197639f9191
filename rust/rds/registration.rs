// SPDX-License-Identifier: GPL-2.0

//! A transport's registration with the core, and its list of connections.

use crate::path::Shared;
use crate::{callbacks, info, Address, Keys, Path, Transport};
use core::mem::ManuallyDrop;
use core::ops::Deref;
use core::ptr;
use kernel::error::from_err_ptr;
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, AtomicFlag, Full, Relaxed, Release};
use kernel::types::Opaque;
use kernel_ext::drop_queue::DropQueue;
use kernel_ext::fifo::{Fifo, Node};
use kernel_ext::lock::BhLock;
use kernel_ext::new_bh_lock;
use kernel_ext::owner::{Owner, Ref};

/// The address of the one [`Inner`]. Several of the core's callbacks come with no context.
static INSTANCE: Atomic<usize> = Atomic::new(0);

#[pin_data]
pub(crate) struct Inner<T: Transport> {
    #[pin]
    pub(crate) raw: Opaque<sys::rds_transport>,
    #[pin]
    paths: BhLock<Fifo<Owner<Shared<T>>>>,
    /// Some of `paths` lost a race to be created, and are to be freed.
    pub(crate) has_losers: AtomicFlag,
    pub(crate) unloading: Atomic<u32>,
    /// A socket of another transport has been given one of our messages.
    pub(crate) has_foreign_readers: AtomicFlag,
    pub(crate) keys: Keys,
    pub(crate) transport: T,
    /// Last, since it waits for the regions that the core holds, which `transport` may keep alive.
    pub(crate) drop_queue: Owner<DropQueue>,
}

// SAFETY: The core's structure is not changed after it is made, and the rest is `Send`.
unsafe impl<T: Transport> Send for Inner<T> {}
// SAFETY: As for `Send`.
unsafe impl<T: Transport> Sync for Inner<T> {}

impl<T: Transport> Inner<T> {
    /// # Safety
    ///
    /// The caller is a callback that the registration for `T` gave the core, and keeps the result
    /// no longer than the call or a connection.
    #[inline]
    pub(crate) unsafe fn get<'a>() -> &'a Self {
        // SAFETY: It is set before the core knows of the callbacks, and cleared when it has
        // forgotten them and every connection.
        unsafe { &*(INSTANCE.load(Relaxed) as *const Self) }
    }

    pub(crate) fn add(&self, path: Owner<Shared<T>>) -> Result {
        let node = Node::new(path, GFP_ATOMIC)?;
        self.paths.lock().push(node);
        Ok(())
    }

    /// The module of the transport, or null if it is built in.
    #[inline]
    pub(crate) fn module(&self) -> *mut sys::module {
        // SAFETY: `self.raw` is not changed after it is made.
        unsafe { (*self.raw.get()).t_owner }
    }

    /// Whether a published path satisfies `wanted`, which must not sleep.
    pub(crate) fn any_path(&self, wanted: impl Fn(&Path<T>) -> bool) -> bool {
        let paths = self.paths.lock();
        let found = paths
            .iter()
            .filter_map(Path::if_published)
            .any(|path| wanted(&path));
        found
    }

    /// The core frees a loser with interrupts off, so that is finished here. It may sleep.
    pub(crate) fn free_losers(&self) {
        if self.has_losers.xchg(false, Full) {
            while let Some(loser) = {
                let mut paths = self.paths.lock();
                paths.remove(|path| path.is_freed())
            } {
                drop(loser);
            }
        }
    }
}

/// Stands for a [`Registration`], and holds up its drop. It leads to the transport.
pub struct Handle<T: Transport>(Ref<Inner<T>>);

impl<T: Transport> Deref for Handle<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0.transport
    }
}

impl<T: Transport> Handle<T> {
    /// Every connection that has ever tried to connect or been asked to. It sleeps.
    pub fn paths(&self) -> Result<KVVec<Path<T>>> {
        let mut found = KVVec::new();
        loop {
            let paths = self.0.paths.lock();
            let count = paths.len();
            if count <= found.capacity() {
                for path in paths.iter().filter_map(Path::if_published) {
                    found.push_within_capacity(path).map_err(|_| ENOMEM)?;
                }
                return Ok(found);
            }
            drop(paths);
            found.reserve(count, GFP_KERNEL)?;
        }
    }

    /// Whether one of [`Handle::paths`] satisfies `wanted`, which must not sleep.
    pub fn any_path(&self, wanted: impl Fn(&Path<T>) -> bool) -> bool {
        self.0.any_path(wanted)
    }

    /// Finds or makes the connection for a peer's request. It lasts until unloading, so the caller
    /// must limit them. It sleeps.
    pub fn path_for_request(&self, local: Address, remote: Address, tos: u8) -> Result<Path<T>> {
        let (net, transport) = (&raw mut sys::init_net, self.0.raw.get());
        let (from, to, scope) = (local.raw(), remote.raw(), local.scope as c_int);
        // SAFETY: The transport is registered, and the addresses are copied.
        let connection = from_err_ptr(unsafe {
            sys::rds_conn_create(net, &from, &to, transport, tos, sys::GFP_KERNEL, scope)
        })?;
        // SAFETY: The core gives a connection of the transport that it was given, unless that
        // prefers loopback, which ours does not. This handle keeps unloading from starting.
        let path = unsafe { Path::<T>::of(connection) };
        path.publish();
        Ok(Path::clone(&path))
    }
}

/// A registered transport. There can be one at a time.
///
/// Dropping it waits for each [`Handle`] and socket, shuts every connection down, waits for each
/// [`Path`], and has the core destroy them. Then it waits for each [`Region`](crate::Region), which
/// a [`Message`](crate::Message) may hold. Sockets and unread messages hold the module, so a
/// built-in transport is only unregistered, and never freed.
pub struct Registration<T: Transport>(ManuallyDrop<Owner<Inner<T>>>);

impl<T: Transport> Registration<T> {
    /// Registers `transport` for `module`.
    pub fn new(module: &'static ThisModule, transport: T) -> Result<Self> {
        let drop_queue = DropQueue::new(c"rds_unpin")?;
        let keys = Keys::new()?;
        let inner = pin_init!(Inner::<T> {
            raw <- Opaque::new(callbacks::table::<T>(module)),
            paths <- new_bh_lock!(Fifo::new(), c"rds::paths"),
            has_losers: AtomicFlag::new(false),
            unloading: Atomic::new(0),
            has_foreign_readers: AtomicFlag::new(false),
            keys,
            transport,
            drop_queue,
        });
        let inner = Owner::new(inner, GFP_KERNEL)?;
        INSTANCE
            .cmpxchg(0, ptr::from_ref::<Inner<T>>(&inner) as usize, Full)
            .map_err(|_| EEXIST)?;
        // SAFETY: The structure is pinned, and `drop` undoes all three before it is freed.
        unsafe {
            sys::ulp_rds_begin_deferred_puts();
            sys::rds_trans_register(inner.raw.get());
            info::register::<T>();
        }
        Ok(Self(ManuallyDrop::new(inner)))
    }

    /// Makes a handle.
    pub fn handle(&self) -> Handle<T> {
        Handle(self.0.share())
    }
}

impl<T: Transport> Drop for Registration<T> {
    fn drop(&mut self) {
        self.0.wait_until_unshared();
        // SAFETY: `new` registered both. Each waits for running callbacks, and no socket takes the
        // transport afterwards. Its owner is null, or the module that this code is in.
        let unused = unsafe {
            info::deregister::<T>();
            sys::rds_trans_unregister(self.0.raw.get());
            sys::ulp_rds_wait_for_sockets(self.0.module())
        };
        if !unused {
            return;
        }
        self.0.unloading.store(1, Release);
        // SAFETY: It has no requirements. After it the core makes no connection of ours, and queues
        // no work for one.
        unsafe { sys::synchronize_rcu() };
        let mut paths = core::mem::take(&mut *self.0.paths.lock());
        for path in paths.iter().filter(|path| !path.is_freed()) {
            // SAFETY: It is unloading, and the connection is alive.
            unsafe { path.close() };
        }
        // One connection may hold the path of another, so all are closed before any is waited for.
        let mut closed = Fifo::new();
        while let Some(mut path) = paths.pop() {
            path.wait_until_unshared();
            closed.push(path);
        }
        for path in closed.iter().filter(|path| !path.is_freed()) {
            // SAFETY: It is closed, and nothing of ours can reach it.
            unsafe { sys::rds_conn_destroy(path.connection) };
        }
        drop(closed);
        // SAFETY: The field is not used again, and no socket or connection is left to call for it.
        unsafe { ManuallyDrop::drop(&mut self.0) };
        // SAFETY: It has no requirements. Last puts of messages may be running.
        unsafe { sys::ulp_rds_end_deferred_puts() };
        // SAFETY: It has no requirements. A reader on another transport's socket does not hold this
        // module, and may still be returning from freeing our last message.
        unsafe { sys::ulp_synchronize_rcu_tasks() };
        INSTANCE.store(0, Release);
    }
}
