// SPDX-License-Identifier: GPL-2.0

//! Socket addresses as C lays them out, for the crates that pass them to C.
//!
//! C headers: `include/uapi/linux/in.h` and `include/uapi/linux/in6.h`.

use core::net::{SocketAddr, SocketAddrV6};
use kernel::prelude::*;

const INET: u16 = crate::AF_INET as u16;
const INET6: u16 = crate::AF_INET6 as u16;

const INET_LEN: usize = 16;
const INET6_LEN: usize = 28;
/// `SIN6_LEN_RFC2133`: an older `struct sockaddr_in6` has no scope.
const MIN_INET6_LEN: usize = 24;

/// Either of `struct sockaddr_in` and `struct sockaddr_in6`.
#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
pub struct RawAddress {
    family: u16,
    port: [u8; 2],
    /// For IPv6 this is the flow label.
    ipv4: [u8; 4],
    ipv6: [u8; 16],
    scope: u32,
}

impl RawAddress {
    /// Converts `address` to the C layout.
    pub fn new(address: SocketAddr) -> Self {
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

    /// The length of the structure for `address`.
    pub fn len_for(address: SocketAddr) -> usize {
        match address {
            SocketAddr::V4(_) => INET_LEN,
            SocketAddr::V6(_) => INET6_LEN,
        }
    }

    /// Reads an address that user space has passed. The family `alias` counts as `AF_INET`.
    pub fn parse(bytes: &[u8], alias: u16) -> Result<SocketAddr> {
        fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
            bytes.get(at..)?.first_chunk().copied()
        }
        let family = u16::from_ne_bytes(field(bytes, 0).ok_or(EINVAL)?);
        let min_len = if family == INET6 {
            MIN_INET6_LEN
        } else {
            INET_LEN
        };
        if bytes.len() < min_len {
            return Err(EINVAL);
        }
        let raw = Self {
            family: if family == alias { INET } else { family },
            port: field(bytes, 2).unwrap_or_default(),
            ipv4: field(bytes, 4).unwrap_or_default(),
            ipv6: field(bytes, 8).unwrap_or_default(),
            scope: field(bytes, 24).map_or(0, u32::from_ne_bytes),
        };
        raw.decode().ok_or(EAFNOSUPPORT)
    }

    /// `None` unless the family is `AF_INET` or `AF_INET6`.
    pub fn decode(self) -> Option<SocketAddr> {
        let port = u16::from_be_bytes(self.port);
        match self.family {
            INET => Some((self.ipv4, port).into()),
            INET6 => Some(SocketAddrV6::new(self.ipv6.into(), port, 0, self.scope).into()),
            _ => None,
        }
    }

    /// A pointer through which C may read or write an address of either family.
    pub fn as_ptr(&mut self) -> *mut crate::sockaddr {
        core::ptr::from_mut(self).cast()
    }
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kunit_tests(sys_address)]
mod tests {
    use super::*;
    use core::mem::offset_of;

    const ALIAS: u16 = 27;

    fn raw_bytes(family: u16) -> [u8; INET6_LEN] {
        let [low, high] = family.to_ne_bytes();
        let mut bytes = core::array::from_fn(|at| at as u8);
        bytes[0] = low;
        bytes[1] = high;
        bytes
    }

    #[test]
    fn the_layout_is_that_of_c() {
        assert_eq!(
            offset_of!(RawAddress, port),
            offset_of!(crate::sockaddr_in6, sin6_port)
        );
        assert_eq!(
            offset_of!(RawAddress, ipv6),
            offset_of!(crate::sockaddr_in6, sin6_addr)
        );
        assert_eq!(
            offset_of!(RawAddress, scope),
            offset_of!(crate::sockaddr_in6, sin6_scope_id)
        );
        assert_eq!(INET6_LEN, size_of::<crate::sockaddr_in6>());
    }

    #[test]
    fn an_address_comes_back_as_it_went() {
        let scoped = SocketAddrV6::new([0xfe; 16].into(), 0x1234, 0, 5);
        for address in [([10, 1, 2, 3], 0x1234).into(), scoped.into()] {
            assert_eq!(RawAddress::new(address).port, [0x12, 0x34]);
            assert_eq!(RawAddress::new(address).decode(), Some(address));
        }
    }

    #[test]
    fn parsing_checks_the_length_for_the_family() {
        let parse = |family, len| RawAddress::parse(raw_bytes(family).split_at(len).0, ALIAS);
        let ipv4 = SocketAddr::from(([4, 5, 6, 7], 0x0203));
        assert_eq!(parse(INET, 16), Ok(ipv4));
        assert_eq!(parse(ALIAS, 16), Ok(ipv4));
        for (family, len) in [(INET, 0), (INET, 1), (INET, 15), (INET6, 23)] {
            assert_eq!(parse(family, len), Err(EINVAL));
        }
        assert_eq!(parse(99, 28), Err(EAFNOSUPPORT));
        let ip = core::array::from_fn::<u8, 16, _>(|at| at as u8 + 8).into();
        for (len, scope) in [(24, 0), (27, 0), (28, u32::from_ne_bytes([24, 25, 26, 27]))] {
            assert_eq!(
                parse(INET6, len),
                Ok(SocketAddrV6::new(ip, 0x0203, 0, scope).into())
            );
        }
    }
}
