// SPDX-License-Identifier: GPL-2.0

//! Which sockets have which ports.

use crate::connection::Connection;
use core::net::{IpAddr, SocketAddr};
use kernel::prelude::*;
use kernel::rbtree::RBTree;
use kernel::sync::Arc;
use kernel_ext::system::random;
use rdma_ulp::cm::{Listener, Service};
use socket::inet;
use wire::sdp::SERVICE_BASE;

/// A socket's hold on a port.
#[derive(Clone)]
pub(crate) struct Claim {
    pub(crate) owner: u64,
    pub(crate) address: IpAddr,
    /// The IPv6 wildcard stands for IPv4 addresses too.
    pub(crate) is_dual: bool,
    pub(crate) reuse: bool,
    pub(crate) listener: Option<Arc<Connection>>,
}

impl Claim {
    fn covers(&self, address: IpAddr) -> bool {
        let has_family = self.address.is_ipv4() == address.is_ipv4();
        self.address == address
            || self.address.is_unspecified() && (has_family || self.is_dual && address.is_ipv4())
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
    /// While any of them listens.
    service: Option<Service>,
}

#[derive(Default)]
pub(crate) struct Ports(RBTree<u16, Port>);

impl Ports {
    fn unused_port(&self) -> Option<u16> {
        let (low, high) = inet::ephemeral_ports().into_inner();
        let start = low + (random() % (u64::from(high.checked_sub(low)?) + 1)) as u16;
        let mut all = Iterator::chain(start..=high, low..start);
        all.find(|port| self.0.get(port).is_none())
    }

    /// Takes `port`, or with 0 an unused one. Returns which.
    pub(crate) fn bind(&mut self, port: u16, claim: Claim) -> Result<u16> {
        let number = match port {
            0 => self.unused_port().ok_or(EADDRINUSE)?,
            port => port,
        };
        match self.0.get_mut(&number) {
            Some(port) if port.claims.iter().any(|old| old.bars(&claim)) => return Err(EADDRINUSE),
            Some(port) => port.claims.push(claim, GFP_KERNEL)?,
            None => {
                let mut port = Port::default();
                port.claims.push(claim, GFP_KERNEL)?;
                self.0.try_create_and_insert(number, port, GFP_KERNEL)?;
            }
        }
        Ok(number)
    }

    /// Puts a claim that listens in the place of its owner's earlier one.
    pub(crate) fn listen(&mut self, number: u16, claim: Claim, through: &Listener) -> Result {
        let port = self.0.get_mut(&number).ok_or(EINVAL)?;
        if port.claims.iter().any(|old| old.bars(&claim)) {
            return Err(EADDRINUSE);
        }
        let own = port.claims.iter_mut().find(|old| old.owner == claim.owner);
        let own = own.ok_or(EINVAL)?;
        if port.service.is_none() {
            port.service = Some(through.serve(SERVICE_BASE + u64::from(number))?);
        }
        *own = claim;
        Ok(())
    }

    /// Ends an owner's listening, and unless it `stays_bound` its claim.
    pub(crate) fn release(&mut self, number: u16, owner: u64, stays_bound: bool) {
        let Some(port) = self.0.get_mut(&number) else {
            return;
        };
        port.claims.retain(|claim| {
            claim.listener.take_if(|_| claim.owner == owner);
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
            .filter(|claim| claim.covers(address.ip()))
            .find_map(|claim| claim.listener.clone())
    }

    pub(crate) fn listeners(&self) -> impl Iterator<Item = &Connection> {
        let claims = self.0.values().flat_map(|port| port.claims.iter());
        claims.filter_map(|claim| claim.listener.as_deref())
    }
}
