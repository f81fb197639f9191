// SPDX-License-Identifier: GPL-2.0

//! A protocol's claim on a socket family.
//!
//! Wraps `struct net_proto_family` and `struct proto`. C headers: `include/linux/net.h` and
//! `include/net/sock.h`.

use crate::{callbacks, Socket, Stream};
use core::ptr::{self, NonNull};
use kernel::error::{from_err_ptr, from_result, to_result};
use kernel::prelude::*;
use kernel::sync::atomic::{Acquire, Atomic, Full, Release};

/// The [`Tables`] of each family, or 0. The kernel gives `create` no context.
static TABLES: [Atomic<usize>; sys::AF_MAX as usize] =
    [const { Atomic::new(0) }; sys::AF_MAX as usize];

struct Tables<S: Stream> {
    family: sys::net_proto_family,
    operations: sys::proto_ops,
    proto: *mut sys::proto,
    context: S::Context,
}

impl<S: Stream> Drop for Tables<S> {
    fn drop(&mut self) {
        // SAFETY: `self.proto` is registered, and `Tables` are dropped only when no socket uses
        // them.
        unsafe { sys::ulp_proto_unregister(self.proto) };
    }
}

/// Lets programs make sockets of a family.
///
/// Each socket holds the module, so this is dropped when the module is unloaded, or when its
/// `init` fails. Dropped at any other time, it leaks what sockets may still use.
///
/// # Invariants
///
/// The pointer is a leaked box, which is registered and is in [`TABLES`].
#[doc(alias("sock_register", "net_proto_family"))]
pub struct Registration<S: Stream>(NonNull<Tables<S>>);

// SAFETY: Any thread may unregister a family, and `S::Context` is `Send`.
unsafe impl<S: Stream> Send for Registration<S> {}
// SAFETY: `&Registration` gives access to nothing.
unsafe impl<S: Stream> Sync for Registration<S> {}

impl<S: Stream> Registration<S> {
    /// Registers the family. It fails with `EEXIST` if that is taken.
    pub fn new(module: &'static ThisModule, context: S::Context) -> Result<Self> {
        let slot = Self::slot()?;
        let owner = module.as_ptr();
        // SAFETY: `S::NAME` is a C string, which is copied.
        let proto = from_err_ptr(unsafe { sys::ulp_proto_register(S::NAME.as_char_ptr(), owner) })?;
        let family = sys::net_proto_family {
            family: S::FAMILY.into(),
            create: Some(Self::create),
            owner,
        };
        let tables = Tables::<S> {
            family,
            operations: callbacks::operations::<S>(owner),
            proto,
            context,
        };
        let tables = NonNull::from(KBox::leak(KBox::new(tables, GFP_KERNEL)?));
        let claimed = slot.cmpxchg(0, tables.as_ptr() as usize, Full);
        let registered = claimed.map_err(|_| EEXIST).and_then(|_| {
            // SAFETY: `tables` is leaked, so `family` stays where it is until it is unregistered.
            to_result(unsafe { sys::sock_register(&raw const (*tables.as_ptr()).family) })
                .inspect_err(|_| slot.store(0, Release))
        });
        // SAFETY: `tables` is the leaked box, and the kernel has not taken it.
        registered.inspect_err(|_| drop(unsafe { KBox::from_raw(tables.as_ptr()) }))?;
        // INVARIANT: `tables` is leaked, registered and in its slot.
        Ok(Self(tables))
    }

    fn slot() -> Result<&'static Atomic<usize>> {
        TABLES.get(usize::from(S::FAMILY)).ok_or(EAFNOSUPPORT)
    }

    /// # Safety
    ///
    /// The kernel is making `socket` in our family, and holds the module.
    unsafe extern "C" fn create(
        net: *mut sys::net,
        socket: *mut sys::socket,
        protocol: c_int,
        kern: c_int,
    ) -> c_int {
        from_result(|| {
            let tables = Self::slot()?.load(Acquire) as *const Tables<S>;
            // SAFETY: The family's slot holds `Tables<S>`, which are freed only when nothing holds
            // the module. The kernel holds it now.
            let tables = unsafe { tables.as_ref() }.ok_or(EAFNOSUPPORT)?;
            // SAFETY: The kernel holds `owner` during this call. If the module's `init` fails, it
            // is freed whatever holds it, so no socket may be made before it is live.
            if !unsafe { sys::ulp_module_await_live(tables.family.owner) } {
                return Err(EAFNOSUPPORT);
            }
            // SAFETY: `socket` is valid, and nobody else has it yet.
            if unsafe { (*socket).type_ } != sys::sock_type_SOCK_STREAM as i16 {
                return Err(ESOCKTNOSUPPORT);
            }
            let family = tables.family.family;
            // SAFETY: `socket` is valid and has no sock. The new sock holds the module, and so
            // `tables.proto`.
            to_result(unsafe { sys::ulp_sock_create(net, socket, family, tables.proto, kern) })?;
            // SAFETY: `socket` has just been given its sock, and outlives the borrow.
            let made = S::create(&tables.context, &unsafe { Socket::new(socket) }, protocol);
            // SAFETY: `socket` has a sock without data, and nobody else has it. The kernel holds
            // the module, and so `tables`, for a socket that has `ops`.
            unsafe {
                callbacks::install(socket, made)?;
                (*socket).ops = ptr::from_ref(&tables.operations);
            }
            Ok(0)
        })
    }
}

impl<S: Stream> Drop for Registration<S> {
    fn drop(&mut self) {
        let tables = self.0.as_ptr();
        // SAFETY: `tables` is alive and its family is registered (type invariant).
        let is_unused = unsafe {
            sys::sock_unregister(S::FAMILY.into());
            sys::ulp_module_await_unheld((*tables).family.owner)
        };
        if is_unused {
            // `new` has checked that the family has a slot.
            if let Ok(slot) = Self::slot() {
                slot.store(0, Release);
            }
            // SAFETY: Nothing holds the module, so no socket uses `tables` and none is being made.
            drop(unsafe { KBox::from_raw(tables) });
        } else {
            // SAFETY: `proto` is registered, and `tables` is leaked, so this is its only
            // unregistration. Sockets need only its memory, while the kernel's list would name the
            // module after it has gone.
            unsafe { sys::proto_unregister((*tables).proto) };
        }
    }
}
