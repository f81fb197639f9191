// SPDX-License-Identifier: GPL-2.0

//! What the IP stack of a network namespace knows of addresses and ports.
//! Every function here may sleep.

use core::net::SocketAddr;
use core::ops::RangeInclusive;
use kernel::error::to_result;
use kernel::prelude::*;
use kernel_ext::netns::NetNs;
use sys::RawAddress;

fn probe(netns: &NetNs, address: SocketAddr, is_remote: bool) -> Result<SocketAddr> {
    let mut raw = RawAddress::new(address);
    // SAFETY: `netns` is alive, and `raw` has room for an address of either family.
    to_result(unsafe { sys::ulp_probe_address(netns.as_ptr(), raw.as_ptr(), is_remote) })?;
    raw.decode().ok_or(EAFNOSUPPORT)
}

/// Fails as a bind would, unless the address is one of the namespace's. The port does not matter.
pub fn check_local(netns: &NetNs, mut address: SocketAddr) -> Result {
    address.set_port(0);
    probe(netns, address, false).map(drop)
}

/// The address, with port 0, from which `remote` would be reached.
pub fn source_for(netns: &NetNs, remote: SocketAddr) -> Result<SocketAddr> {
    let mut source = probe(netns, remote, true)?;
    source.set_port(0);
    Ok(source)
}

/// Whether the calling task may bind `port`.
pub fn may_bind(netns: &NetNs, port: u16) -> bool {
    // SAFETY: `netns` is alive.
    unsafe { sys::ulp_may_bind_port(netns.as_ptr(), port) }
}

/// The ports from which a bind to port 0 picks: `net.ipv4.ip_local_port_range`.
pub fn ephemeral_ports(netns: &NetNs) -> RangeInclusive<u16> {
    let (mut low, mut high) = (0, 0);
    // SAFETY: `netns` is alive. `low` and `high` are only written, and only during the call.
    unsafe { sys::ulp_ephemeral_ports(netns.as_ptr(), &mut low, &mut high) };
    low as u16..=high as u16
}

/// Whether `net.ipv4.ip_local_reserved_ports` keeps a bind to port 0 from picking `port`.
pub fn is_reserved(netns: &NetNs, port: u16) -> bool {
    // SAFETY: `netns` is alive.
    unsafe { sys::ulp_port_is_reserved(netns.as_ptr(), port) }
}

/// What a new socket has as `IPV6_V6ONLY`.
pub fn binds_ipv6_only(netns: &NetNs) -> bool {
    // SAFETY: `netns` is alive.
    unsafe { sys::ulp_binds_ipv6_only(netns.as_ptr()) }
}
