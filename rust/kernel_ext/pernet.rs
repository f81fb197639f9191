// SPDX-License-Identifier: GPL-2.0

//! A value for each network namespace, with its sysctls.
//!
//! Wraps `struct pernet_operations` and `net_generic()`. C headers: `include/net/net_namespace.h`
//! and `include/net/netns/generic.h`.
//!
//! A value is never told its namespace. One whose setup fails is freed whatever refers to it, so no
//! [`NetNs`] may exist that early. For the same reason the sysctls are registered here.

use crate::netns::NetNs;
use crate::sysctl::{self, Ranged};
use core::marker::PhantomData;
use kernel::error::{from_err_ptr, from_result};
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Full, Relaxed, Release};

/// What each namespace has. It is dropped, where it may sleep, after the namespace's last
/// [`NetNs`] or with the [`PerNet`].
pub trait Subsystem: HasId + Send + Sync + Sized + 'static {
    /// Where its sysctls are, such as `net/sdp`.
    const SYSCTL_DIRECTORY: &'static CStr;

    /// Makes that of the first namespace, or else that of another, given the first one's. An error
    /// fails the creation of the namespace.
    fn new(init_net: Option<&Self>) -> Result<Pin<KBox<Self>>>;

    /// Its sysctls, which the namespace's administrator may write. They must not be statics.
    fn sysctls(&self) -> impl Iterator<Item = &Ranged>;
}

/// A subsystem's index for `net_generic()`, or 0 while it is not registered.
pub struct Id(Atomic<u32>);

impl Id {
    #[doc(hidden)]
    pub const fn unregistered() -> Self {
        Self(Atomic::new(0))
    }
}

/// Gives a type a static [`Id`], since the kernel passes its callbacks no context. Implement it with
/// [`pernet_id`](crate::pernet_id).
///
/// # Safety
///
/// `id` always returns the same `Id`, and returns it for no other type.
pub unsafe trait HasId {
    /// That `Id`.
    fn id() -> &'static Id;
}

/// Implements [`HasId`](crate::pernet::HasId) for a type.
#[macro_export]
macro_rules! pernet_id {
    ($subsystem:ty) => {
        // SAFETY: The `impl` is not generic, so the static is this type's alone.
        unsafe impl $crate::pernet::HasId for $subsystem {
            fn id() -> &'static $crate::pernet::Id {
                static ID: $crate::pernet::Id = $crate::pernet::Id::unregistered();
                &ID
            }
        }
    };
}

/// What `net_generic()` points to. It has only pointers, so `kzalloc()` aligns it.
struct Entry<T> {
    /// First, since it points into `value`.
    _sysctls: sysctl::Registration,
    value: Pin<KBox<T>>,
}

/// Has a `T` in every network namespace, present and to come. Dropping it drops them all, and sleeps
/// until no namespace is being made or dismantled.
///
/// # Invariants
///
/// `raw` is registered with the id of `T`, and only this value unregisters it. Each namespace has an
/// `Entry<T>` there, from the end of its setup until its count is 0.
#[doc(alias("register_pernet_subsys", "pernet_operations"))]
pub struct PerNet<T: Subsystem> {
    raw: *mut sys::ulp_pernet,
    _values: PhantomData<T>,
}

// SAFETY: Any thread may unregister a subsystem, and `T` is `Send`.
unsafe impl<T: Subsystem> Send for PerNet<T> {}
// SAFETY: `&PerNet<T>` gives only `&T`, and `T` is `Sync`.
unsafe impl<T: Subsystem> Sync for PerNet<T> {}

impl<T: Subsystem> PerNet<T> {
    /// Registers the subsystem. It fails with `EEXIST` if `T` has a `PerNet` already. It sleeps.
    pub fn new() -> Result<Self> {
        let id = &T::id().0;
        id.cmpxchg(0, u32::MAX, Full).map_err(|_| EEXIST)?;
        let size = size_of::<Entry<T>>();
        // SAFETY: `id` is static, and has just been claimed. The callbacks expect `size` bytes there.
        let raw = unsafe {
            sys::ulp_pernet_register(id.as_ptr(), size, Some(Self::init), Some(Self::exit))
        };
        // INVARIANT: The kernel has called `init` for each namespace, and will for each new one.
        Ok(Self {
            raw: from_err_ptr(raw).inspect_err(|_| id.store(0, Release))?,
            _values: PhantomData,
        })
    }

    /// The value of a namespace. It takes no lock.
    #[doc(alias = "net_generic")]
    pub fn get<'a>(&'a self, netns: &'a NetNs) -> &'a T {
        // SAFETY: `netns` is set up and counted, so it has an entry while both it and `self` are
        // borrowed (type invariant).
        unsafe { &(*Self::entry(netns.as_ptr())).value }
    }

    /// # Safety
    ///
    /// The kernel has allocated this subsystem's memory in `net`, and has not freed it.
    unsafe fn entry(net: *mut sys::net) -> *mut Entry<T> {
        // SAFETY: The id of `T` is the registered one, and `net` has it (caller's guarantee).
        unsafe { sys::ulp_net_generic(net, T::id().0.load(Relaxed)) }.cast()
    }

    /// # Safety
    ///
    /// The kernel is setting this subsystem up in `net`.
    unsafe extern "C" fn init(net: *mut sys::net) -> c_int {
        let init_net = &raw mut sys::init_net;
        // SAFETY: `init_net` is set up first. It loses its entry only as the subsystem is
        // unregistered, which `pernet_ops_rwsem` holds off during this call.
        let first = (net != init_net).then(|| unsafe { &*(*Self::entry(init_net)).value });
        from_result(|| {
            let value = T::new(first)?;
            let directory = T::SYSCTL_DIRECTORY;
            let ranged = value.sysctls();
            // SAFETY: `exit` drops the registration while `net` has sysctls, and before `value`,
            // which is pinned and only ever shared.
            let _sysctls = unsafe { sysctl::Registration::in_net(net, directory, ranged, &[]) }?;
            // SAFETY: The kernel has just allocated the memory for an `Entry<T>` in `net`.
            unsafe { Self::entry(net).write(Entry { _sysctls, value }) };
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// The kernel is taking this subsystem out of `net`, where `init` has succeeded.
    unsafe extern "C" fn exit(net: *mut sys::net) {
        // SAFETY: `init` has written the entry. Nothing borrows it: either `net` has no `NetNs`, or
        // the `PerNet` is being dropped or was never made.
        unsafe { Self::entry(net).drop_in_place() };
    }
}

impl<T: Subsystem> Drop for PerNet<T> {
    fn drop(&mut self) {
        // SAFETY: Only this value unregisters `self.raw` (type invariant).
        unsafe { sys::ulp_pernet_unregister(self.raw) };
        T::id().0.store(0, Release);
    }
}
