// SPDX-License-Identifier: GPL-2.0

//! Where a request came in, if `rdma_cm` has not seen it, and which addresses it can be between.
//!
//! Wraps `struct ib_cm_req_event_param`, `struct sa_path_rec` and `struct iw_cm_event`.
//!
//! C headers: [`include/rdma/ib_cm.h`](srctree/include/rdma/ib_cm.h),
//! [`include/rdma/iw_cm.h`](srctree/include/rdma/iw_cm.h)

use super::interface::{self, Interface};
use super::source::RoceGid;
use crate::device::Device;
use crate::testing::arrival;
use core::net::{IpAddr, Ipv6Addr, SocketAddr};
use core::ptr;
use sys::RawAddress;

/// A P_Key without its bit for full membership.
const PARTITION_MASK: u16 = 0x7fff;

/// The local and the remote GID.
pub(super) type Gids = [[u8; 16]; 2];

pub(super) struct ReqInfo {
    port_num: u32,
    gids: Gids,
    roce_gid: Option<RoceGid>,
    /// On InfiniBand it can depend on the address, and is found later.
    interface: Option<Interface>,
    fabric: Fabric,
}

#[derive(Clone, Copy)]
enum Fabric {
    InfiniBand {
        service_id: u64,
        /// The P_Key that the request names for its QP, and the one in its own BTH.
        pkey: u16,
        bth_pkey: u16,
        /// Replies go to this same port.
        is_loopback: bool,
    },
    Roce {
        service_id: u64,
        is_v2: bool,
    },
    /// The local and the remote end of the TCP connection, if the local one is the device's.
    Iwarp(Option<[SocketAddr; 2]>),
}

impl ReqInfo {
    /// It sleeps.
    ///
    /// # Safety
    ///
    /// `ib_cm` is reporting a request with `param`, on `device`.
    pub(super) unsafe fn from_ib_cm(
        device: &Device,
        service_id: u64,
        param: &sys::ib_cm_req_event_param,
    ) -> Self {
        let port_num = param.port.into();
        // SAFETY: A REQ has a primary path, which is valid while it is handled (caller's guarantee).
        let path = unsafe { &*param.primary_path };
        // SAFETY: `ppath_sgid_attr` is null, or is held by the REQ's id. The result is the shim's.
        let interface =
            unsafe { Interface::from_raw(sys::ulp_roce_interface(param.ppath_sgid_attr)) };
        let is_v2 = path.rec_type == sys::SA_PATH_REC_TYPE_ROCE_V2;
        let forced = arrival::forced_infiniband();
        let is_roce = is_v2 || path.rec_type == sys::SA_PATH_REC_TYPE_ROCE_V1;
        let fabric = if is_roce && forced.is_none() {
            Fabric::Roce { service_id, is_v2 }
        } else {
            Fabric::InfiniBand {
                service_id,
                pkey: u16::from_be(path.pkey),
                bth_pkey: forced.and_then(|it| it.pkey).unwrap_or(param.bth_pkey),
                // SAFETY: A `Device` is registered, and the call only reads the valid path.
                is_loopback: unsafe {
                    sys::ulp_path_is_loopback(device.raw(), port_num, param.primary_path)
                },
            }
        };
        Self {
            port_num,
            gids: path_gids(path),
            // SAFETY: `ppath_sgid_attr` is null, or is held by the REQ's id.
            roce_gid: unsafe { RoceGid::hold(device, param.ppath_sgid_attr) },
            interface: forced
                .and_then(|it| Interface::in_init_net(it.interface?))
                .or(interface),
            fabric,
        }
    }

    /// For a request that `iw_cm` has reported on `device`.
    pub(super) fn from_iw_cm(device: &Device, event: &sys::iw_cm_event) -> Self {
        let mut local = raw_address_in(&event.local_addr);
        let mut port_num = 1;
        // SAFETY: A `Device` is registered. `local` and `port_num` are only used during the call.
        let interface =
            unsafe { sys::ulp_iwarp_interface(device.raw(), local.as_ptr(), &mut port_num) };
        let mut gid = 0u128;
        // SAFETY: A `Device` is registered. `gid` has a GID's size and alignment, and stays 0 if the
        // call fails.
        unsafe { sys::rdma_query_gid(device.raw(), port_num, 0, (&raw mut gid).cast()) };
        // SAFETY: A `Device` is registered, and the call only compares the namespace.
        let may_use = unsafe { sys::rdma_dev_access_netns(device.raw(), &raw const sys::init_net) };
        let interface = Interface::in_init_net(if may_use { interface } else { 0 });
        let tcp_addresses = match (local.decode(), decode(&event.remote_addr)) {
            (Some(local), Some(remote)) if interface.is_some() => Some([local, remote]),
            _ => None,
        };
        Self {
            port_num,
            gids: [gid.to_ne_bytes(), [0; 16]],
            roce_gid: None,
            interface,
            fabric: Fabric::Iwarp(tcp_addresses),
        }
    }

    pub(super) fn port_num(&self) -> u32 {
        self.port_num
    }

    pub(super) fn gids(&self) -> Gids {
        self.gids
    }

    pub(super) fn roce_gid(&self) -> Option<RoceGid> {
        self.roce_gid.clone()
    }

    pub(super) fn interface(&self) -> Option<&Interface> {
        self.interface.as_ref()
    }

    /// With the interface that has it. On InfiniBand only the protocol's private data names it.
    pub(super) fn local_address(&self) -> Option<(Interface, IpAddr)> {
        let [local, _] = match self.fabric {
            Fabric::Iwarp(addresses) => addresses?.map(|end| end.ip().to_canonical()),
            Fabric::Roce { .. } => gids_as_ips(self.gids),
            Fabric::InfiniBand { .. } => return None,
        };
        Some((self.interface.clone()?, local))
    }

    pub(super) fn service_id(&self) -> Option<u64> {
        match self.fabric {
            Fabric::InfiniBand { service_id, .. } | Fabric::Roce { service_id, .. } => {
                Some(service_id)
            }
            Fabric::Iwarp(_) => None,
        }
    }

    pub(super) fn tcp_addresses(&self) -> Option<[SocketAddr; 2]> {
        match self.fabric {
            Fabric::Iwarp(addresses) => addresses,
            Fabric::InfiniBand { .. } | Fabric::Roce { .. } => None,
        }
    }

    pub(super) fn roce_v2_gids(&self) -> Option<Gids> {
        matches!(self.fabric, Fabric::Roce { is_v2: true, .. }).then_some(self.gids)
    }

    /// See [`Request::ingress_between`](super::Request::ingress_between).
    pub(super) fn ingress_between(&self, device: &Device, ends: [IpAddr; 2]) -> Option<Interface> {
        let [local, remote] = ends;
        let interface = match (&self.interface, self.fabric) {
            (Some(interface), _) => interface.clone(),
            (None, Fabric::InfiniBand { pkey, .. }) => self.ipoib_interface(device, pkey, local)?,
            (None, _) => return None,
        };
        let is_source_possible = match self.fabric {
            Fabric::Iwarp(tcp) => tcp?.map(|end| end.ip().to_canonical()) == ends,
            // GIDs are addresses in both versions, and replies go to the owner of the remote one.
            Fabric::Roce { .. } => gids_as_ips(self.gids) == ends,
            Fabric::InfiniBand { pkey, bth_pkey, .. }
                if (pkey ^ bth_pkey) & PARTITION_MASK != 0 =>
            {
                false
            }
            Fabric::InfiniBand { is_loopback, .. } => {
                interface.reaches(local, remote) || is_loopback && interface.owns(remote)
            }
        };
        (is_source_possible && interface.owns(local)).then_some(interface)
    }

    fn ipoib_interface(&self, device: &Device, pkey: u16, local: IpAddr) -> Option<Interface> {
        let [gid, _] = self.gids;
        let mut local = interface::raw(local);
        // SAFETY: A `Device` is registered. `gid` and `local` are only read during the call, and
        // the result is the shim's.
        unsafe {
            Interface::from_raw(sys::ulp_ipoib_interface(
                device.raw(),
                self.port_num,
                pkey,
                gid.as_ptr(),
                local.as_ptr(),
            ))
        }
    }
}

pub(super) fn path_gids(path: &sys::sa_path_rec) -> Gids {
    // SAFETY: A `union ib_gid` is 16 bytes, and each of its members covers them all.
    [&path.sgid, &path.dgid].map(|gid| unsafe { ptr::from_ref(gid).cast::<[u8; 16]>().read() })
}

/// On RoCE a GID is an IPv6 address, or a mapped IPv4 one.
pub(super) fn gids_as_ips(gids: Gids) -> [IpAddr; 2] {
    gids.map(|gid| Ipv6Addr::from(gid).to_canonical())
}

fn raw_address_in(storage: &sys::__kernel_sockaddr_storage) -> RawAddress {
    // SAFETY: `storage` is larger than a `RawAddress`, which is all integers.
    unsafe { ptr::from_ref(storage).cast::<RawAddress>().read_unaligned() }
}

pub(super) fn decode(storage: &sys::__kernel_sockaddr_storage) -> Option<SocketAddr> {
    raw_address_in(storage).decode()
}
