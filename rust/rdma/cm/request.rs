// SPDX-License-Identifier: GPL-2.0

//! A connect request that has reached a listener, and the two answers to it.

use super::conn_param::{ConnParam, Parameters};
use super::endpoint::Endpoint;
use super::interface::Interface;
use super::private_data::PrivateData;
use super::req_info;
use crate::device::Device;
use crate::queue_pair::QueuePair;
use crate::testing::Step;
use core::net::{IpAddr, SocketAddr};
use kernel::prelude::*;
use kernel_ext::system::Time;

/// A peer's request to connect: a REQ, or on iWARP an MPA request. Dropping it rejects it.
#[doc(alias = "RDMA_CM_EVENT_CONNECT_REQUEST", alias = "REQ")]
pub struct Request {
    endpoint: Endpoint,
    arrived: Time,
}

impl Request {
    pub(super) fn new(endpoint: Endpoint) -> Self {
        Self {
            endpoint,
            arrived: Time::now(),
        }
    }

    pub(super) fn endpoint_mut(&mut self) -> &mut Endpoint {
        &mut self.endpoint
    }

    /// The endpoint that the connection would have. It gives the device, and makes the QP.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// The private data that the peer sent with the request.
    #[doc(alias = "private_data")]
    pub fn peer_data(&self) -> PrivateData {
        self.endpoint.peer_data()
    }

    /// The device that it came by. It fails with `ENODEV` if that is leaving.
    pub fn device(&self) -> Result<Device> {
        self.endpoint.device()
    }

    /// When the request arrived.
    pub fn arrived(&self) -> Time {
        self.arrived
    }

    /// Whether the peer has given up, or the device is leaving.
    pub fn is_withdrawn(&self) -> bool {
        !self.endpoint.events().is_empty()
    }

    /// The id of the [`Service`](super::Service) that the request is for, unless it is for a port.
    #[doc(alias = "service_id")]
    pub fn service(&self) -> Option<u64> {
        self.endpoint.id().req_info()?.service_id()
    }

    /// The local and the remote address. Only on iWARP does the network vouch for them: see
    /// [`Request::verified_addresses`].
    ///
    /// There are none if the request is for a service id, or if the local one is not its device's.
    pub fn addresses(&self) -> Option<[SocketAddr; 2]> {
        let id = self.endpoint.id();
        match id.req_info() {
            Some(req) => req.tcp_addresses(),
            None => id.rdma_cm().ok()?.request_addresses(),
        }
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

    /// On RoCEv2, the local and the remote address that the connection's packets will really carry.
    pub fn routed_addresses(&self) -> Option<[IpAddr; 2]> {
        let id = self.endpoint.id();
        let gids = match id.req_info() {
            Some(req) => req.roce_v2_gids(),
            None => id.rdma_cm().ok()?.request_roce_v2_gids(),
        };
        gids.map(req_info::gids_as_ips)
    }

    /// The network interface that it came by, with its namespace.
    ///
    /// There is none if that namespace may not use the device. For a service id on InfiniBand it is
    /// known only from the local address: see [`Request::ingress_between`].
    pub fn ingress(&self) -> Option<Interface> {
        let id = self.endpoint.id();
        match id.req_info() {
            Some(req) => req.interface().cloned(),
            None => Interface::in_init_net(id.rdma_cm().ok()?.request_interface()),
        }
    }

    /// The network interface that the request came by, if it can be from `remote` to `local`. That
    /// checks the addresses that a protocol's private data names. It sleeps.
    ///
    /// `local` must be on that interface. On RoCE and iWARP both must be those of the connection.
    /// On InfiniBand the interface is IPoIB's for the port and the P_Key, and `remote` must be
    /// routed through it. It may be one of this host's only for a request from that same port.
    pub fn ingress_between(&self, local: IpAddr, remote: IpAddr) -> Option<Interface> {
        let ends = [local, remote];
        if let Some(req) = self.endpoint.id().req_info() {
            return req.ingress_between(&self.endpoint.device().ok()?, ends);
        }
        // `rdma_cm` has made these checks on the addresses in its own header.
        let is_same = self.addresses()?.map(|end| end.ip().to_canonical()) == ends
            && self.routed_addresses().is_none_or(|routed| routed == ends);
        is_same.then(|| self.ingress())?
    }

    /// The index of [`Request::ingress`] if that is in the first network namespace, or else 0.
    pub fn interface(&self) -> u32 {
        self.ingress()
            .and_then(Interface::index_in_init_net)
            .unwrap_or(0)
    }

    /// The index of [`Request::ingress_between`], if that is in the first network namespace. It
    /// sleeps.
    pub fn interface_between(&self, local: IpAddr, remote: IpAddr) -> Option<u32> {
        self.ingress_between(local, remote)?.index_in_init_net()
    }

    /// Accepts, with a REP or an MPA reply. Post receive buffers first. It sleeps.
    ///
    /// [`Event::Established`](super::Event::Established) follows. On an error the request is rejected.
    #[doc(
        alias = "rdma_accept",
        alias = "ib_send_cm_rep",
        alias = "iw_cm_accept"
    )]
    pub fn accept(self, queue_pair: &QueuePair, parameters: &Parameters<'_>) -> Result<Endpoint> {
        let endpoint = self.endpoint;
        let attr = queue_pair.device().attr();
        let request = endpoint.events().peer();
        let mut reply = ConnParam::new(attr, queue_pair.number(), parameters)?;
        reply.limit_to(&request);
        // A peer that has described no probe MR would take ours for the protocol's data.
        if request.probe_mr().is_some() {
            reply.add_probe_mr(queue_pair.probe_mr())?;
        }
        endpoint.modify_qp(queue_pair, sys::IB_QPS_RTR, Some(&reply))?;
        // On iWARP the driver moves the QP to RTS as it accepts.
        if !attr.iwarp {
            endpoint.modify_qp(queue_pair, sys::IB_QPS_RTS, Some(&reply))?;
        }
        Step::Connect.check()?;
        endpoint.id().accept(&reply)?;
        queue_pair.connect_probe_mr(request.probe_mr(), false)?;
        Ok(endpoint)
    }

    /// Rejects, with up to 148 bytes of private data for the peer. It sleeps.
    #[doc(
        alias = "rdma_reject",
        alias = "ib_send_cm_rej",
        alias = "iw_cm_reject"
    )]
    pub fn reject(self, data: &[u8]) {
        self.endpoint.id().reject(data);
    }
}
