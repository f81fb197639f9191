// SPDX-License-Identifier: GPL-2.0

//! Which sockets have which ports. Between users, TCP's table decides too.

use crate::connection::Connection;
use crate::host::Host;
use core::net::SocketAddr;
use kernel::prelude::*;
use kernel::rbtree::RBTree;
use kernel::sync::Arc;
use kernel_ext::system::random;
use kernel_ext::tcp_port::UserPort;
use rdma_ulp::cm::{Demand, Service};
use sdp_proto::SERVICE_BASE;
use socket::inet;

/// A socket's hold on a port.
pub(crate) struct Claim {
    pub(crate) owner: u64,
    /// Its port does not count.
    pub(crate) address: SocketAddr,
    /// The IPv6 wildcard stands for IPv4 addresses too.
    pub(crate) is_dual: bool,
    pub(crate) reuse: bool,
    pub(crate) listener: Option<Arc<Connection>>,
    /// Keeps other users off the TCP port. A port that `connect` has picked takes nobody's clients,
    /// and has none.
    pub(crate) tcp: Option<UserPort>,
}

/// A link-local address is another one on each interface.
fn scope(address: SocketAddr) -> u32 {
    match address {
        SocketAddr::V6(address) if address.ip().is_unicast_link_local() => address.scope_id(),
        _ => 0,
    }
}

impl Claim {
    fn covers(&self, other: SocketAddr) -> bool {
        let own = self.address;
        if own.ip().is_unspecified() {
            return own.is_ipv4() == other.is_ipv4() || self.is_dual && other.is_ipv4();
        }
        own.ip() == other.ip() && scope(own) == scope(other)
    }

    fn bars(&self, new: &Self) -> bool {
        let may_share = self.reuse && new.reuse && self.listener.is_none();
        self.owner != new.owner
            && !may_share
            && (self.covers(new.address) || new.covers(self.address))
    }
}

#[derive(Default)]
struct Port {
    claims: KVec<Claim>,
    /// While any of them listens: for InfiniBand and RoCE, and for iWARP.
    service: Option<(Service, Demand)>,
}

#[derive(Default)]
pub(crate) struct Ports(RBTree<u16, Port>);

impl Ports {
    /// A port for `connect`. As in TCP it prefers those that a bind to port 0 tries last.
    pub(crate) fn ephemeral_port(&self) -> Option<u16> {
        let (low, high) = inet::ephemeral_ports().into_inner();
        let start = low + (random() % (u64::from(high.checked_sub(low)?) + 1)) as u16;
        [0, 1].into_iter().find_map(|parity| {
            let mut all = Iterator::chain(start..=high, low..start);
            all.find(|&port| {
                (port - low) % 2 == parity && !self.is_taken(port) && !inet::is_reserved(port)
            })
        })
    }

    pub(crate) fn is_taken(&self, number: u16) -> bool {
        self.0.get(&number).is_some()
    }

    pub(crate) fn bind(&mut self, number: u16, claim: Claim) -> Result {
        match self.0.get_mut(&number) {
            Some(port) if port.claims.iter().any(|old| old.bars(&claim)) => return Err(EADDRINUSE),
            Some(port) => port.claims.push(claim, GFP_KERNEL)?,
            None => {
                let mut port = Port::default();
                port.claims.push(claim, GFP_KERNEL)?;
                self.0.try_create_and_insert(number, port, GFP_KERNEL)?;
            }
        }
        Ok(())
    }

    /// Puts a claim that listens in the place of its owner's earlier one, whose TCP port it keeps.
    pub(crate) fn listen(&mut self, number: u16, claim: Claim, host: &Host) -> Result {
        let port = self.0.get_mut(&number).ok_or(EINVAL)?;
        if port.claims.iter().any(|old| old.bars(&claim)) {
            return Err(EADDRINUSE);
        }
        let own = port.claims.iter_mut().find(|old| old.owner == claim.owner);
        let own = own.ok_or(EINVAL)?;
        let tcp = own.tcp.as_ref().ok_or(EINVAL)?;
        tcp.start_listening(claim.reuse)?;
        if port.service.is_none() {
            let service = host.listener.serve(SERVICE_BASE + u64::from(number));
            let service = service.inspect_err(|_| tcp.stop_listening(own.reuse))?;
            port.service = Some((service, host.iwarp.demand()));
        }
        own.reuse = claim.reuse;
        own.listener = claim.listener;
        Ok(())
    }

    /// Ends an owner's listening, and unless it `stays_bound` its claim.
    pub(crate) fn release(&mut self, number: u16, owner: u64, stays_bound: bool) {
        let Some(port) = self.0.get_mut(&number) else {
            return;
        };
        port.claims.retain(|claim| {
            let has_listened = claim.listener.take_if(|_| claim.owner == owner).is_some();
            if let (true, Some(tcp)) = (has_listened, &claim.tcp) {
                tcp.stop_listening(claim.reuse);
            }
            claim.owner != owner || stays_bound
        });
        if port.claims.iter().all(|claim| claim.listener.is_none()) {
            port.service = None;
        }
        if port.claims.is_empty() {
            self.0.remove(&number);
        }
    }

    /// Listeners never overlap, so there is at most one.
    pub(crate) fn listener_at(&self, address: SocketAddr) -> Option<Arc<Connection>> {
        let claims = self.0.get(&address.port())?.claims.iter();
        claims
            .filter(|claim| claim.covers(address))
            .find_map(|claim| claim.listener.clone())
    }

    pub(crate) fn listeners(&self) -> impl Iterator<Item = &Connection> {
        let claims = self.0.values().flat_map(|port| port.claims.iter());
        claims.filter_map(|claim| claim.listener.as_deref())
    }
}
