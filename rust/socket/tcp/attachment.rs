// SPDX-License-Identifier: GPL-2.0

//! The protocol's state for a socket, and the ways to find it from outside a call.

use super::{TcpSock, Ulp};
use core::any::TypeId;
use core::net::SocketAddr;
use core::ops::Deref;
use core::ptr::NonNull;
use kernel::error::from_err_ptr;
use kernel::prelude::*;
use kernel::sync::{Arc, ArcBorrow};
use kernel::types::Opaque;
use kernel_ext::netns::NetNs;
use sys::RawAddress;

/// What `icsk_ulp_data` points to. It is always in an `Arc`.
#[repr(C)]
pub(super) struct Attached<U> {
    raw: Opaque<sys::ulp_tcp>,
    /// Of `U`, for those who come by a sock and not by a callback.
    type_id: TypeId,
    pub(super) ulp: U,
}

// SAFETY: Only the shims use `raw`, from any thread and under their own locks.
unsafe impl<U: Send> Send for Attached<U> {}
// SAFETY: As above.
unsafe impl<U: Sync> Sync for Attached<U> {}

impl<U: Ulp> Attached<U> {
    /// Makes one, and returns a reference to it in the form that the shims keep.
    pub(super) fn leak(ulp: U) -> Result<*mut sys::ulp_tcp> {
        let this = Self {
            raw: Opaque::zeroed(),
            type_id: TypeId::of::<U>(),
            ulp,
        };
        let this = Arc::new(this, GFP_KERNEL_ACCOUNT)?;
        Ok(Arc::into_raw(this).cast_mut().cast())
    }

    /// # Safety
    ///
    /// `raw` is from [`Attached::leak`] for this `U`, and somebody holds it for `'a`.
    #[inline]
    pub(super) unsafe fn borrow<'a>(raw: *mut sys::ulp_tcp) -> ArcBorrow<'a, Self> {
        // SAFETY: `raw` is from `Arc::into_raw`, and stays counted (caller's guarantee).
        unsafe { ArcBorrow::from_raw(raw.cast_const().cast()) }
    }
}

/// A reference to the protocol's state for a socket. It does not hold the socket. Dropping it may
/// sleep.
pub struct Attachment<U>(pub(super) Arc<Attached<U>>);

/// What [`Attachment::lookup`] has found.
pub enum Lookup<U> {
    /// A connection that has the protocol.
    Found(Attachment<U>, TcpSock),
    /// One that may get it, when its program calls `accept`.
    Unaccepted,
    /// None, or one that is plain TCP.
    Absent,
}

/// A place in TCP's table of connections. The default is its start.
#[derive(Clone, Copy, Default)]
pub struct Cursor {
    bucket: c_uint,
    index: c_uint,
}

impl<U: Ulp> Attachment<U> {
    fn of(sock: &TcpSock) -> Option<Self> {
        // SAFETY: `sock` holds a TCP sock (type invariant).
        let raw = NonNull::new(unsafe { sys::ulp_tcp_get(sock.raw()) })?;
        // SAFETY: `raw` is a counted `Attached` of some type, whose first fields are those of any.
        let type_id = unsafe { (*raw.as_ptr().cast::<Attached<()>>()).type_id };
        if type_id != TypeId::of::<U>() {
            // SAFETY: The reference is ours to give back.
            unsafe { sys::ulp_tcp_put(raw.as_ptr()) };
            return None;
        }
        // SAFETY: `raw` is from `Attached::<U>::leak`, and its reference is ours.
        Some(Self(unsafe { Arc::from_raw(raw.as_ptr().cast()) }))
    }

    /// Finds the connection to which TCP would give a segment that arrives by `interface`. It takes
    /// no socket's lock.
    #[doc(alias = "inet_lookup_established")]
    pub fn lookup(netns: &NetNs, ends: [SocketAddr; 2], interface: u32) -> Lookup<U> {
        if ends[0].is_ipv4() != ends[1].is_ipv4() {
            return Lookup::Absent;
        }
        let [mut local, mut remote] = ends.map(RawAddress::new);
        // SAFETY: `netns` is alive, and the two addresses are of one family.
        let found = from_err_ptr(unsafe {
            sys::ulp_tcp_lookup(
                netns.as_ptr(),
                local.as_ptr(),
                remote.as_ptr(),
                interface as c_int,
            )
        });
        // SAFETY: The shim returns null, or a reference to a sock that has had the protocol.
        match found.map(|raw| unsafe { TcpSock::from_counted(raw) }) {
            Ok(None) => Lookup::Absent,
            Ok(Some(sock)) => {
                Self::of(&sock).map_or(Lookup::Unaccepted, |this| Lookup::Found(this, sock))
            }
            Err(_) => Lookup::Unaccepted,
        }
    }

    /// The connections of a namespace that have the protocol. One that comes or goes meanwhile can
    /// make it miss another, or give it twice. It sleeps.
    pub fn all(netns: &NetNs) -> impl Iterator<Item = (Self, TcpSock)> + '_ {
        let mut cursor = Cursor::default();
        core::iter::from_fn(move || Self::next(netns, &mut cursor))
    }

    /// One step of [`Attachment::all`], for a walk that is put aside between steps.
    pub fn next(netns: &NetNs, cursor: &mut Cursor) -> Option<(Self, TcpSock)> {
        let Cursor { bucket, index } = cursor;
        loop {
            // SAFETY: `netns` is alive, and the shim checks `bucket`.
            let raw = unsafe { sys::ulp_tcp_next(netns.as_ptr(), bucket, index) };
            // SAFETY: The shim returns null, or a reference to a sock that has had the protocol.
            let sock = unsafe { TcpSock::from_counted(raw) }?;
            if let Some(this) = Self::of(&sock) {
                return Some((this, sock));
            }
        }
    }
}

impl<U> Clone for Attachment<U> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<U> Deref for Attachment<U> {
    type Target = U;

    #[inline]
    fn deref(&self) -> &U {
        &self.0.ulp
    }
}
