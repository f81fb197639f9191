// SPDX-License-Identifier: GPL-2.0

//! A TCP port, held by a socket that never listens. Every function here may sleep.
//!
//! Wraps a kernel `struct socket`. C header: `include/linux/net.h`.

use crate::netns::NetNs;
use crate::system;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use kernel::error::from_err_ptr;
use kernel::prelude::*;
use kernel::task::Kuid;
use sys::RawAddress;

/// # Invariants
///
/// It is a kernel socket from `ulp_port_bind` or `ulp_port_reserve` that only this value releases.
/// Its namespace outlives this value.
struct BoundSocket(*mut sys::socket);

// SAFETY: Any thread may release a socket.
unsafe impl Send for BoundSocket {}
// SAFETY: Each shim takes the socket's lock or its bind bucket's.
unsafe impl Sync for BoundSocket {}

impl BoundSocket {
    fn set_reuse(&self, reuse: bool) {
        // SAFETY: `self.0` is a live socket from a `ulp_port_` shim (type invariant).
        unsafe { sys::ulp_port_set_reuse(self.0, reuse) };
    }
}

impl Drop for BoundSocket {
    fn drop(&mut self) {
        // SAFETY: Only this value releases `self.0` (type invariant).
        unsafe { sys::ulp_port_release(self.0) };
    }
}

/// One user's hold on a port. To other users it is a TCP socket that is bound there.
pub struct UserPort {
    socket: BoundSocket,
    address: SocketAddr,
    /// After `socket`, since a kernel socket does not keep its namespace alive.
    _netns: NetNs,
}

impl UserPort {
    /// Binds as TCP would for the calling task, except that `owner`'s own sockets are no conflict.
    /// `reuse` is `SO_REUSEADDR`.
    pub fn bind(
        netns: &NetNs,
        address: SocketAddr,
        owner: Kuid,
        ipv6_only: bool,
        reuse: bool,
    ) -> Result<Self> {
        let mut raw = RawAddress::new(address);
        let net = netns.as_ptr();
        // SAFETY: `net` is alive. `raw` has room for an address of either family, and is only used
        // during the call.
        let socket =
            unsafe { sys::ulp_port_bind(net, raw.as_ptr(), owner.into_raw(), ipv6_only, reuse) };
        // INVARIANT: `socket` is new, and from `ulp_port_bind`. The result holds its namespace.
        Ok(Self {
            socket: BoundSocket(from_err_ptr(socket)?),
            address: raw.decode().ok_or(EAFNOSUPPORT)?,
            _netns: netns.clone(),
        })
    }

    /// Where it is bound, with the port that TCP has picked for port 0.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Holds the port as a listener does. It fails with `EADDRINUSE` where `listen` would.
    pub fn start_listening(&self, reuse: bool) -> Result {
        // Clear reuse before looking, so that of two sockets that race to listen, at least one sees
        // the other as a conflict.
        self.socket.set_reuse(false);
        // SAFETY: The socket is live and from a `ulp_port_` shim (invariant of `BoundSocket`).
        if unsafe { sys::ulp_port_has_conflict(self.socket.0, reuse) } {
            self.stop_listening(reuse);
            return Err(EADDRINUSE);
        }
        Ok(())
    }

    /// Holds it as a socket that is only bound.
    pub fn stop_listening(&self, reuse: bool) {
        self.socket.set_reuse(reuse);
    }
}

/// The kernel's hold on a port of every address of the first network namespace, which no new socket
/// can bind.
pub struct ReservedPort(BoundSocket);

impl ReservedPort {
    /// It succeeds even if sockets are bound there already.
    pub fn new(port: u16) -> Result<Self> {
        let wildcard: IpAddr = if system::has_ipv6() {
            Ipv6Addr::UNSPECIFIED.into()
        } else {
            Ipv4Addr::UNSPECIFIED.into()
        };
        let mut raw = RawAddress::new((wildcard, port).into());
        // SAFETY: `raw` has room for an address of either family, and is only used during the call.
        let socket = unsafe { sys::ulp_port_reserve(raw.as_ptr()) };
        // INVARIANT: `socket` is new, and from `ulp_port_reserve`.
        Ok(Self(BoundSocket(from_err_ptr(socket)?)))
    }

    /// Lets sockets with `SO_REUSEADDR` bind and listen during `action`. Any user's socket can
    /// do so, and [`ReservedPort::evict_one`] should follow.
    pub fn shared_during<T>(&self, action: impl FnOnce() -> T) -> T {
        self.0.set_reuse(true);
        let outcome = action();
        self.0.set_reuse(false);
        outcome
    }

    /// Aborts and unbinds a socket that an ordinary user has bound to the port, if there is one.
    /// It spares root's, and those of siw.
    pub fn evict_one(&self) -> bool {
        // SAFETY: The socket is live and from a `ulp_port_` shim (invariant of `BoundSocket`).
        unsafe { sys::ulp_port_evict_one(self.0 .0) }
    }
}
