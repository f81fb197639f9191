// SPDX-License-Identifier: GPL-2.0

//! A request that has reached a listener, and the two answers to it.

use super::arrival::Fabric;
use super::endpoint::{Endpoint, Parameters, Proposal};
use crate::testing::Step;
use crate::QueuePair;
use core::net::{IpAddr, Ipv6Addr, SocketAddr};
use kernel::error::to_result;
use kernel::prelude::*;
use kernel_ext::address::RawAddress;
use kernel_ext::system::Time;

/// A peer's request to connect. Dropping it rejects it.
pub struct Request {
    pub(super) endpoint: Endpoint,
    pub(super) arrived: Time,
}

impl Request {
    /// The connection that it would be: for its device, its private data and its queue pair.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// When it arrived.
    pub fn arrived(&self) -> Time {
        self.arrived
    }

    /// Whether the peer has given up, or the device is leaving.
    pub fn is_withdrawn(&self) -> bool {
        !self.endpoint.id.mailbox.is_empty()
    }

    /// The [`Service`](super::Service) that it is for, unless it is for the listener's port.
    pub fn service(&self) -> Option<u64> {
        self.endpoint.id.arrival?.service()
    }

    /// The local and the remote address, unless it is for a service or the local one is not its
    /// device's. Only on iWARP does the network vouch for them.
    pub fn addresses(&self) -> Option<[SocketAddr; 2]> {
        if let Some(Fabric::Iwarp(ends)) = self.endpoint.id.arrival.map(|at| at.fabric) {
            return ends;
        }
        let id = self.endpoint.raw().ok()?;
        // SAFETY: The id is alive, and these were set before it was announced. Each has room for
        // an address of either family.
        let [local, remote] = unsafe {
            let addresses = &raw const (*id).route.addr;
            [
                &raw const (*addresses).src_addr,
                &raw const (*addresses).dst_addr,
            ]
            .map(|at| at.cast::<RawAddress>().read())
        };
        Some([local.decode()?, remote.decode()?])
    }

    /// As [`Request::addresses`], if each is the address of one host and, on RoCEv2, the one that
    /// the packets will carry. A peer can write what it likes in the CM's header.
    pub fn verified_addresses(&self) -> Option<[SocketAddr; 2]> {
        let addresses = self.addresses()?;
        let ips = addresses.map(|address| address.ip());
        // A mapped IPv6 address would pass for an IPv4 one.
        let is_host =
            |ip: &IpAddr| *ip == ip.to_canonical() && !ip.is_unspecified() && !ip.is_multicast();
        let is_routed_so = self.routed_addresses().is_none_or(|routed| routed == ips);
        (ips.iter().all(is_host) && is_routed_so).then_some(addresses)
    }

    /// On RoCEv2, the local and the remote address that its packets will really carry.
    pub fn routed_addresses(&self) -> Option<[IpAddr; 2]> {
        let (gids, is_routed) = match self.endpoint.id.arrival {
            Some(at) => (
                at.gids,
                matches!(at.fabric, Fabric::Roce { is_v2: true, .. }),
            ),
            // SAFETY: The id is alive, and its record, if any, was set before it was announced.
            None => unsafe { ends_of((*self.endpoint.raw().ok()?).route.path_rec.as_ref()?) },
        };
        is_routed.then(|| gids.map(|gid| Ipv6Addr::from(gid).to_canonical()))
    }

    /// The index of the network interface that has the local address. For a service on InfiniBand
    /// it is not known, and 0.
    pub fn interface(&self) -> u32 {
        match self.endpoint.raw() {
            // SAFETY: The id is alive, and this was set before it was announced.
            Ok(id) => unsafe { (*id).route.addr.dev_addr.bound_dev_if as u32 },
            Err(_) => self.endpoint.id.arrival.map_or(0, |at| at.interface),
        }
    }

    /// The index of the network interface that it came by, if it can be from `remote` to `local`.
    /// That checks the addresses that a protocol's private data names. It sleeps.
    ///
    /// `local` must be on that interface. On RoCE and iWARP both must be those of the connection.
    /// On InfiniBand the interface is IPoIB's for the port and the P_Key, and `remote` must be
    /// routed through it. It is one of this host's only for a request from that same port.
    pub fn interface_between(&self, local: IpAddr, remote: IpAddr) -> Option<u32> {
        let ends = [local, remote];
        if let Some(arrival) = &self.endpoint.id.arrival {
            return arrival.interface_between(&self.endpoint.device().ok()?, ends);
        }
        // `rdma_cm` has checked its own header in that way.
        let is_same = self.addresses()?.map(|end| end.ip().to_canonical()) == ends
            && self.routed_addresses().is_none_or(|routed| routed == ends);
        is_same.then(|| self.interface())
    }

    /// Accepts, which leads to [`Event::Established`](super::Event::Established). Post receive
    /// buffers first. It sleeps.
    pub fn accept(self, queue_pair: &QueuePair, parameters: &Parameters<'_>) -> Result<Endpoint> {
        let (endpoint, mut proposal) = (self.endpoint, Proposal::new(queue_pair, parameters)?);
        let asked = endpoint.id.mailbox.greeting();
        if asked.beacon.is_some() {
            proposal.name_beacon(queue_pair)?;
        }
        proposal.initiator_depth = proposal.initiator_depth.min(asked.initiator_depth);
        proposal.responder_depth = proposal.responder_depth.min(asked.responder_depth);
        endpoint.advance(queue_pair, sys::IB_QPS_RTR, Some(&proposal))?;
        if !queue_pair.device().attr().iwarp {
            endpoint.advance(queue_pair, sys::IB_QPS_RTS, Some(&proposal))?;
        }
        Step::Connect.check()?;
        match (&endpoint.id.direct, &endpoint.id.iwarp) {
            (Some(direct), _) => direct.reply(&proposal),
            (_, Some(iwarp)) => iwarp.accept(&proposal),
            _ => endpoint.with_handler_locked(|id| {
                // SAFETY: The id is alive and locked, and the proposal is copied during the call.
                to_result(unsafe { sys::rdma_accept(id, &mut proposal.raw()) })
            }),
        }?;
        queue_pair.light_beacon(asked.beacon, false)?;
        Ok(endpoint)
    }

    /// Rejects, with up to 148 bytes for the peer. It sleeps.
    pub fn reject(self, data: &[u8]) {
        if let Some(direct) = &self.endpoint.id.direct {
            return direct.reject(data);
        }
        if let Some(iwarp) = &self.endpoint.id.iwarp {
            return iwarp.reject(data);
        }
        let _ = self.endpoint.with_handler_locked(|id| {
            // SAFETY: The id is alive, and its request is unanswered.
            unsafe { reject(id, data) };
            Ok(())
        });
    }
}

/// # Safety
///
/// `id` is of a request that has not been answered.
pub(super) unsafe fn reject(id: *mut sys::rdma_cm_id, data: &[u8]) {
    let (len, reason) = (
        data.len().min(u8::MAX.into()) as u8,
        sys::IB_CM_REJ_CONSUMER_DEFINED as u8,
    );
    // SAFETY: The data is copied during the call. If it fails, destroying the id rejects.
    unsafe { sys::rdma_reject(id, data.as_ptr().cast(), len, reason) };
}

/// The local and the remote GID of a path, and whether they are the addresses of RoCEv2.
///
/// # Safety
///
/// `path` is readable.
pub(super) unsafe fn ends_of(path: *const sys::sa_path_rec) -> ([[u8; 16]; 2], bool) {
    // SAFETY: The caller vouches for the path, and a GID is 16 bytes.
    unsafe {
        let gids = [&raw const (*path).sgid, &raw const (*path).dgid];
        let is_routed = (*path).rec_type == sys::SA_PATH_REC_TYPE_ROCE_V2;
        (gids.map(|at| at.cast::<[u8; 16]>().read()), is_routed)
    }
}
