// SPDX-License-Identifier: GPL-2.0

//! A counted reference to a network namespace.
//!
//! Wraps `struct net`. C header: `include/net/net_namespace.h`.

use core::fmt::{self, Debug, Formatter};
use core::ptr::NonNull;

/// Keeps a network namespace alive, with its interfaces. It may be cloned and dropped in any context.
///
/// What the namespace itself owns must not hold one, or neither is ever freed.
///
/// # Invariants
///
/// It owns one count of `get_net()` on a namespace whose setup has completed.
#[doc(alias("net", "get_net", "put_net"))]
#[derive(PartialEq, Eq)]
pub struct NetNs(NonNull<sys::net>);

// SAFETY: Any thread may drop a reference to a namespace.
unsafe impl Send for NetNs {}
// SAFETY: Its methods use only atomic counts, and a number that does not change.
unsafe impl Sync for NetNs {}

impl NetNs {
    /// The first namespace.
    #[doc(alias = "init_net")]
    pub fn init() -> Self {
        // SAFETY: `init_net` is set up before any module starts, and its count never reaches 0.
        unsafe { Self::from_counted(sys::ulp_get_net(&raw mut sys::init_net)) }
    }

    /// That of the calling task. There is none in an interrupt, or late in a task's exit.
    pub fn current() -> Option<Self> {
        // SAFETY: `ulp_get_current_net` has no requirements.
        let counted = unsafe { sys::ulp_get_current_net() };
        // INVARIANT: The shim has counted it, and no task is in a namespace before its setup ends.
        NonNull::new(counted).map(Self)
    }

    /// Takes a new reference, unless the namespace is already being dismantled. A kernel socket can
    /// point to such a one.
    ///
    /// # Safety
    ///
    /// `net` is not freed during the call, and its setup has completed.
    #[doc(alias = "maybe_get_net")]
    pub unsafe fn from_raw(net: *mut sys::net) -> Option<Self> {
        // SAFETY: `net` is not freed during the call (caller's guarantee).
        let counted = unsafe { sys::ulp_maybe_get_net(net) };
        // INVARIANT: It has just been counted, and its setup has completed (caller's guarantee).
        NonNull::new(counted).map(Self)
    }

    /// Takes over a reference.
    ///
    /// # Safety
    ///
    /// The caller gives up one count of `get_net()` on `net`, whose setup has completed.
    pub unsafe fn from_counted(net: *mut sys::net) -> Self {
        // INVARIANT: The caller guarantees it.
        // SAFETY: A counted namespace is not null.
        Self(unsafe { NonNull::new_unchecked(net) })
    }

    /// The namespace, which stays alive while `self` lives.
    #[inline]
    pub fn as_ptr(&self) -> *mut sys::net {
        self.0.as_ptr()
    }

    /// Whether it is the first namespace.
    #[inline]
    pub fn is_init(&self) -> bool {
        self.as_ptr() == &raw mut sys::init_net
    }

    /// The inode number of `/proc/PID/ns/net`. It is used again once the namespace is freed.
    pub fn inode(&self) -> u32 {
        // SAFETY: The namespace is alive (type invariant).
        unsafe { sys::ulp_net_inode(self.as_ptr()) }
    }

    /// Whether a task is in it, or a descriptor or a mount names it. If not, it has been deleted as
    /// far as an administrator can tell.
    #[doc(alias = "ns_ref_active_read")]
    pub fn is_active(&self) -> bool {
        // SAFETY: The namespace is alive (type invariant).
        unsafe { sys::ulp_net_is_active(self.as_ptr()) }
    }
}

impl Clone for NetNs {
    fn clone(&self) -> Self {
        // SAFETY: `self` keeps the count above 0, and the result owns the new one.
        unsafe { Self::from_counted(sys::ulp_get_net(self.as_ptr())) }
    }
}

impl Drop for NetNs {
    fn drop(&mut self) {
        // SAFETY: `self` owns one count (type invariant).
        unsafe { sys::ulp_put_net(self.as_ptr()) };
    }
}

impl Debug for NetNs {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "net:[{}]", self.inode())
    }
}
