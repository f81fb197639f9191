// SPDX-License-Identifier: GPL-2.0

//! Where a request came in, if `rdma_cm` has not seen it, and which addresses it can be between.

use super::request;
use crate::{testing, Device};
use core::net::{IpAddr, Ipv6Addr, SocketAddr};
use kernel_ext::address::RawAddress;

/// A P_Key without its bit for full membership.
const PARTITION: u16 = 0x7fff;

#[derive(Clone, Copy)]
pub(super) struct Arrival {
    pub(super) port: u32,
    /// The local and the remote one.
    pub(super) gids: [[u8; 16]; 2],
    /// 0 if there is none. On InfiniBand it can depend on the address, and is found later.
    pub(super) interface: u32,
    pub(super) fabric: Fabric,
}

#[derive(Clone, Copy)]
pub(super) enum Fabric {
    InfiniBand {
        service: u64,
        /// The P_Key that the request names for its QP, and the one in its own BTH.
        pkey: u16,
        bth_pkey: u16,
        /// Replies go to this same port.
        is_loopback: bool,
    },
    Roce {
        service: u64,
        is_v2: bool,
    },
    /// The local and the remote end of the TCP connection, if the local one is the device's.
    Iwarp(Option<[SocketAddr; 2]>),
}

impl Arrival {
    /// It sleeps.
    ///
    /// # Safety
    ///
    /// `ib_cm` is reporting a request with these details, on `device`.
    pub(super) unsafe fn by_ib_cm(
        device: &Device,
        service: u64,
        details: &sys::ib_cm_req_event_param,
    ) -> Self {
        let (port, path) = (details.port.into(), details.primary_path);
        // SAFETY: A request has a primary path, which is valid while it is handled.
        let ((gids, is_v2), kind, pkey) =
            unsafe { (request::ends_of(path), (*path).rec_type, (*path).pkey) };
        // SAFETY: The attributes are null, or held by the request's id.
        let interface = unsafe { sys::ulp_roce_interface(details.ppath_sgid_attr) };
        let forced = testing::forced_infiniband();
        let is_roce = is_v2 || kind == sys::SA_PATH_REC_TYPE_ROCE_V1;
        let fabric = if is_roce && forced.is_none() {
            Fabric::Roce { service, is_v2 }
        } else {
            Fabric::InfiniBand {
                service,
                pkey: u16::from_be(pkey),
                bth_pkey: forced.and_then(|it| it.pkey).unwrap_or(details.bth_pkey),
                // SAFETY: A `Device` is registered, and the path is valid as above.
                is_loopback: unsafe { sys::ulp_path_is_loopback(device.raw(), port, path) },
            }
        };
        Self {
            port,
            gids,
            interface: forced.and_then(|it| it.interface).unwrap_or(interface),
            fabric,
        }
    }

    /// For a request that `iw_cm` has reported on `device`.
    pub(super) fn by_iw_cm(device: &Device, event: &sys::iw_cm_event) -> Self {
        let [mut local, remote] = [&raw const event.local_addr, &raw const event.remote_addr]
            // SAFETY: A `sockaddr_storage` is larger than a `RawAddress`, which is all integers.
            .map(|at| unsafe { at.cast::<RawAddress>().read_unaligned() });
        let (mut port, mut gid) = (1, 0u128);
        // SAFETY: A `Device` is registered, and the rest is only used during the call.
        let interface =
            unsafe { sys::ulp_iwarp_interface(device.raw(), local.as_ptr(), &mut port) };
        // SAFETY: As above. `gid` has a GID's size and alignment, and stays 0 if this fails.
        unsafe { sys::rdma_query_gid(device.raw(), port, 0, (&raw mut gid).cast()) };
        let ends = Option::zip(local.decode(), remote.decode()).map(Into::into);
        Self {
            port,
            gids: [gid.to_ne_bytes(), [0; 16]],
            interface,
            fabric: Fabric::Iwarp(ends.filter(|_| interface != 0)),
        }
    }

    pub(super) fn service(&self) -> Option<u64> {
        match self.fabric {
            Fabric::InfiniBand { service, .. } | Fabric::Roce { service, .. } => Some(service),
            Fabric::Iwarp(_) => None,
        }
    }

    /// See [`Request::interface_between`](super::Request::interface_between).
    pub(super) fn interface_between(&self, device: &Device, ends: [IpAddr; 2]) -> Option<u32> {
        let [local, remote] = ends;
        let mut interface = self.interface;
        let is_source_possible = match self.fabric {
            Fabric::Iwarp(tcp) => tcp?.map(|end| end.ip().to_canonical()) == ends,
            // GIDs are addresses in both versions, and replies go to the owner of the remote one.
            Fabric::Roce { .. } => self.gids.map(|gid| Ipv6Addr::from(gid).to_canonical()) == ends,
            Fabric::InfiniBand { pkey, bth_pkey, .. } if (pkey ^ bth_pkey) & PARTITION != 0 => {
                false
            }
            Fabric::InfiniBand {
                pkey, is_loopback, ..
            } => {
                if interface == 0 {
                    interface = self.ipoib_interface(device, pkey, local);
                }
                reaches(interface, local, remote) || is_loopback && owns(interface, remote)
            }
        };
        (is_source_possible && owns(interface, local)).then_some(interface)
    }

    fn ipoib_interface(&self, device: &Device, pkey: u16, local: IpAddr) -> u32 {
        let ([gid, _], mut local) = (self.gids, raw(local));
        // SAFETY: A `Device` is registered. The GID and the address are only read during the call.
        unsafe {
            sys::ulp_ipoib_interface(device.raw(), self.port, pkey, gid.as_ptr(), local.as_ptr())
        }
    }
}

fn raw(address: IpAddr) -> RawAddress {
    RawAddress::new((address, 0).into())
}

fn owns(interface: u32, address: IpAddr) -> bool {
    // SAFETY: The address is only read during the call.
    unsafe { sys::ulp_interface_owns(interface, raw(address).as_ptr()) }
}

fn reaches(interface: u32, local: IpAddr, remote: IpAddr) -> bool {
    if local.is_ipv4() != remote.is_ipv4() {
        return false;
    }
    let [mut local, mut remote] = [local, remote].map(raw);
    // SAFETY: The addresses are of one family, and are only read during the call.
    unsafe { sys::ulp_interface_reaches(interface, local.as_ptr(), remote.as_ptr()) }
}
