// SPDX-License-Identifier: GPL-2.0

//! Which sockets of one network namespace have which ports. Between users, TCP's table decides too.

use crate::connection::Connection;
use crate::listeners::{Listeners, Listening};
use core::net::SocketAddr;
use kernel::prelude::*;
use kernel::rbtree::RBTree;
use kernel::sync::Arc;
use kernel_ext::netns::NetNs;
use kernel_ext::system::random;
use kernel_ext::tcp_port::UserPort;
use socket::{inet, Socket};

/// A socket's hold on a port.
pub(crate) struct Claim {
    owner: u64,
    /// Only its IP address and its scope are compared.
    address: SocketAddr,
    /// The IPv6 wildcard stands for IPv4 addresses too.
    is_dual: bool,
    reuse: bool,
    listener: Option<Arc<Connection>>,
    /// Keeps other users off the TCP port. A port that `connect` has picked needs none, since it
    /// takes no connections.
    tcp: Option<UserPort>,
}

/// The interface of a link-local address, which means a different host on each. Otherwise 0.
fn scope(address: SocketAddr) -> u32 {
    match address {
        SocketAddr::V6(address) if address.ip().is_unicast_link_local() => address.scope_id(),
        _ => 0,
    }
}

impl Claim {
    pub(crate) fn new(owner: u64, address: SocketAddr, is_dual: bool, reuse: bool) -> Self {
        Self {
            owner,
            address,
            is_dual,
            reuse,
            listener: None,
            tcp: None,
        }
    }

    /// Binds the same address on TCP, which picks the port if that is 0. Returns the full address.
    pub(crate) fn bind_tcp(&mut self, socket: &Socket) -> Result<SocketAddr> {
        let netns = socket.netns();
        let owner = socket.owner();
        let tcp = UserPort::bind(&netns, self.address, owner, !self.is_dual, self.reuse)?;
        self.address = tcp.address();
        self.tcp = Some(tcp);
        Ok(self.address)
    }

    fn covers(&self, other: SocketAddr) -> bool {
        let own = self.address;
        if own.ip().is_unspecified() {
            return own.is_ipv4() == other.is_ipv4() || self.is_dual && other.is_ipv4();
        }
        own.ip() == other.ip() && scope(own) == scope(other)
    }

    fn conflicts_with(&self, new: &Self) -> bool {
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
    service: Option<Listening>,
}

#[derive(Default)]
pub(crate) struct Ports(RBTree<u16, Port>);

impl Ports {
    /// A port for `connect`. As in TCP it prefers those that a bind to port 0 tries last.
    pub(crate) fn ephemeral_port(&self, netns: &NetNs) -> Option<u16> {
        let (low, high) = inet::ephemeral_ports(netns).into_inner();
        let start = low + (random() % (u64::from(high.checked_sub(low)?) + 1)) as u16;
        [0, 1].into_iter().find_map(|parity| {
            let mut all = Iterator::chain(start..=high, low..start);
            all.find(|&port| {
                (port - low) % 2 == parity
                    && !self.is_taken(port)
                    && !inet::is_reserved(netns, port)
            })
        })
    }

    pub(crate) fn is_taken(&self, number: u16) -> bool {
        self.0.get(&number).is_some()
    }

    pub(crate) fn bind(&mut self, number: u16, claim: Claim) -> Result {
        match self.0.get_mut(&number) {
            Some(port) if port.claims.iter().any(|old| old.conflicts_with(&claim)) => {
                return Err(EADDRINUSE)
            }
            Some(port) => port.claims.push(claim, GFP_KERNEL)?,
            None => {
                let mut port = Port::default();
                port.claims.push(claim, GFP_KERNEL)?;
                self.0.try_create_and_insert(number, port, GFP_KERNEL)?;
            }
        }
        Ok(())
    }

    /// Has `listener` take the connections to a port that it has bound. `claim` has its present options.
    pub(crate) fn listen(
        &mut self,
        number: u16,
        claim: Claim,
        listener: Arc<Connection>,
        listeners: &Listeners,
    ) -> Result {
        let port = self.0.get_mut(&number).ok_or(EINVAL)?;
        if port.claims.iter().any(|old| old.conflicts_with(&claim)) {
            return Err(EADDRINUSE);
        }
        let own = port.claims.iter_mut().find(|old| old.owner == claim.owner);
        let own = own.ok_or(EINVAL)?;
        let tcp = own.tcp.as_ref().ok_or(EINVAL)?;
        tcp.start_listening(claim.reuse)?;
        if port.service.is_none() {
            let service = listeners.serve(listener.netns(), number);
            port.service = Some(service.inspect_err(|_| tcp.stop_listening(own.reuse))?);
        }
        own.reuse = claim.reuse;
        own.listener = Some(listener);
        Ok(())
    }

    /// Ends an owner's listening, and unless it `stays_bound` its claim.
    pub(crate) fn release(&mut self, number: u16, owner: u64, stays_bound: bool) {
        let Some(port) = self.0.get_mut(&number) else {
            return;
        };
        port.claims.retain(|claim| {
            if claim.owner != owner {
                return true;
            }
            if let (Some(_), Some(tcp)) = (claim.listener.take(), &claim.tcp) {
                tcp.stop_listening(claim.reuse);
            }
            stays_bound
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

    /// The first listener after `last` in the order of port and id, and its own port and id.
    pub(crate) fn listener_after(&self, last: (u16, u64)) -> Option<((u16, u64), Arc<Connection>)> {
        let mut start = last.0;
        loop {
            let cursor = self.0.cursor_lower_bound(&start)?;
            let (&number, port) = cursor.current();
            let claims = port.claims.iter();
            let first = claims
                .filter_map(|claim| Some(((number, claim.owner), claim.listener.as_ref()?)))
                .filter(|(key, _)| *key > last)
                .min_by_key(|(key, _)| *key);
            if let Some((key, listener)) = first {
                return Some((key, listener.clone()));
            }
            start = number.checked_add(1)?;
        }
    }

    pub(crate) fn listeners(&self) -> impl Iterator<Item = &Connection> {
        let claims = self.0.values().flat_map(|port| port.claims.iter());
        claims.filter_map(|claim| claim.listener.as_deref())
    }
}
