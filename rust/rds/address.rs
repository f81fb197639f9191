// SPDX-License-Identifier: GPL-2.0

//! A host's address. The core keeps each as a `struct in6_addr`, with IPv4 ones mapped.
//!
//! C header: `include/uapi/linux/in6.h`

use core::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6};

/// A host's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    /// The address.
    pub ip: IpAddr,
    /// The interface, if either end of the connection is link-local, and otherwise 0.
    pub scope: u32,
}

impl Address {
    pub(crate) fn from_raw(raw: sys::in6_addr, scope: u32) -> Self {
        // SAFETY: `in6_addr` is 16 bytes with no padding.
        let octets = unsafe { core::mem::transmute::<sys::in6_addr, [u8; 16]>(raw) };
        let ip = Ipv6Addr::from(octets).to_canonical();
        Self { ip, scope }
    }

    pub(crate) fn octets(self) -> [u8; 16] {
        match self.ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        }
    }

    pub(crate) fn to_raw(self) -> sys::in6_addr {
        // SAFETY: Any 16 bytes are a valid `in6_addr`.
        unsafe { core::mem::transmute(self.octets()) }
    }

    /// Whether it means something only on one interface.
    pub fn is_link_local(self) -> bool {
        matches!(self.ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
    }

    /// With a port.
    pub fn with_port(self, port: u16) -> SocketAddr {
        match self.ip {
            IpAddr::V4(ip) => (ip, port).into(),
            IpAddr::V6(ip) => SocketAddrV6::new(ip, port, 0, self.scope).into(),
        }
    }
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kernel::macros::kunit_tests(rds_address)]
mod tests {
    use super::*;
    use core::net::Ipv4Addr;

    fn through_the_core(ip: IpAddr) -> IpAddr {
        Address::from_raw(Address { ip, scope: 0 }.to_raw(), 0).ip
    }

    #[test]
    fn only_a_mapped_address_is_read_as_ipv4() {
        let ipv4 = Ipv4Addr::new(10, 0, 0, 1);
        assert_eq!(through_the_core(ipv4.into()), ipv4);
        assert_eq!(through_the_core(ipv4.to_ipv6_mapped().into()), ipv4);
        let compatible = ipv4.to_ipv6_compatible();
        assert_eq!(through_the_core(compatible.into()), compatible);
    }
}
