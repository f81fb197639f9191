// SPDX-License-Identifier: GPL-2.0

//! Where a connection goes, and how long it may take to get there.

use core::net::SocketAddr;
use kernel::time::Msecs;
use kernel_ext::netns::NetNs;

/// The two ends of a connection that this host makes, and its route.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Target {
    /// The network namespace of both addresses, and of the route. A connection holds it.
    pub netns: NetNs,
    /// An address of an RDMA device of this host. Its port is ignored.
    pub local: SocketAddr,
    /// Where the peer listens.
    pub remote: SocketAddr,
    /// On iWARP, the port to use in place of `remote`'s.
    pub iwarp_port: Option<u16>,
    /// On InfiniBand and RoCE, the [`Service`](crate::cm::Service) to ask for in place of a port.
    pub service_id: Option<u64>,
    /// The type of service. With 0, RoCE uses the `default_roce_tos` of the port.
    pub tos: u8,
    /// The service level, or on RoCE the VLAN priority, to use in place of the path record's.
    pub service_level: Option<u8>,
    /// How often either end sends an unanswered packet again, at most 7.
    pub retry_count: u8,
}

impl Target {
    /// By port, in the first network namespace, with the default type of service and the most
    /// retries.
    pub fn new(local: SocketAddr, remote: SocketAddr) -> Self {
        Self {
            netns: NetNs::init(),
            local,
            remote,
            iwarp_port: None,
            service_id: None,
            tos: 0,
            service_level: None,
            retry_count: 7,
        }
    }
}

/// How long a connection may take to be established. By default that is 20 s in all.
#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    /// For each [`Phase`](crate::Phase). Waiting for the peer counts from when we have spoken.
    pub phase: Option<Msecs>,
    /// For all of them, retries included.
    pub total: Option<Msecs>,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            phase: None,
            total: Some(20_000),
        }
    }
}
