// SPDX-License-Identifier: GPL-2.0

//! Socket addresses as C lays them out.

use core::net::{SocketAddr, SocketAddrV6};

const INET: u16 = sys::AF_INET as u16;
const INET6: u16 = sys::AF_INET6 as u16;

/// Either of `struct sockaddr_in` and `struct sockaddr_in6`.
#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
pub(super) struct RawAddress {
    family: u16,
    port: [u8; 2],
    /// For IPv6 this is the flow label.
    ipv4: [u8; 4],
    ipv6: [u8; 16],
    scope: u32,
}

impl RawAddress {
    pub(super) fn new(address: SocketAddr) -> Self {
        let base = Self {
            port: address.port().to_be_bytes(),
            ..Self::default()
        };
        match address {
            SocketAddr::V4(address) => Self {
                family: INET,
                ipv4: address.ip().octets(),
                ..base
            },
            SocketAddr::V6(address) => Self {
                family: INET6,
                ipv6: address.ip().octets(),
                scope: address.scope_id(),
                ..base
            },
        }
    }

    pub(super) fn decode(self) -> Option<SocketAddr> {
        let port = u16::from_be_bytes(self.port);
        match self.family {
            INET => Some((self.ipv4, port).into()),
            INET6 => Some(SocketAddrV6::new(self.ipv6.into(), port, 0, self.scope).into()),
            _ => None,
        }
    }

    pub(super) fn as_ptr(&mut self) -> *mut sys::sockaddr {
        core::ptr::from_mut(self).cast()
    }
}
