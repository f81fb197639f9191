// SPDX-License-Identifier: GPL-2.0

//! Listens, vets each connect request, and hands it to its connection.

use crate::{link, settings, Handle, Path};
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel::sync::{Arc, SetOnce};
use kernel_ext::job::{Context, Job};
use kernel_ext::new_job;
use rdma_ulp::cm::{Demand, Fabrics, IwarpPort, Listener, Request};
use rdma_ulp::ClientHandle;
use rds::Address;
use rds_proto::handshake::{Refusal, Terms, REJECT_DATA};
use rds_proto::private_data::PrivateData;
use rds_proto::{PORT, PORT_IPV6};

/// Requests that may wait at each listener.
const BACKLOG: usize = 512;

/// A request that would be accepted if the connection were idle.
pub(crate) struct Petition {
    pub(crate) request: Request,
    pub(crate) data: PrivateData,
}

/// The answer under the present settings, which may change while a petition waits.
pub(crate) fn terms(request: &Request, data: &PrivateData) -> Result<Terms, Refusal> {
    let device = request.endpoint().device();
    link::offer(&device.map_err(|_| Refusal::Resources)?).answer(data)
}

pub(crate) fn refuse(stats: &crate::counters::Stats, request: Request, refusal: Refusal) {
    stats.count_refusals(refusal, 1);
    request.reject(&REJECT_DATA);
}

struct Desk {
    listeners: KVec<Listener>,
    transport: SetOnce<Handle>,
    /// Connections that exist because a peer asked.
    made_for_peers: Atomic<u32>,
}

pub(crate) struct Acceptor {
    /// The core answers pings with no socket, so the transport always needs to listen.
    _pings: Demand,
    _iwarp: IwarpPort,
    job: Job,
    desk: Arc<Desk>,
}

impl Acceptor {
    /// Requests wait until [`Acceptor::serve`].
    pub(crate) fn listen(client: &ClientHandle) -> Result<Self> {
        let mut job = new_job!(Context::Background, c"rds_rdma::acceptor")?;
        let places: [SocketAddr; 2] = [
            (Ipv4Addr::UNSPECIFIED, PORT).into(),
            (Ipv6Addr::UNSPECIFIED, PORT_IPV6).into(),
        ];
        let mut listeners = KVec::new();
        for address in places {
            match Listener::new(
                client,
                address,
                Fabrics::InfiniBand,
                BACKLOG,
                &REJECT_DATA,
                job.trigger().clone(),
            ) {
                Ok(listener) => listeners.push(listener, GFP_KERNEL)?,
                Err(error) if error == EAFNOSUPPORT && address.is_ipv6() => {}
                Err(error) => {
                    pr_err!("cannot listen at {:?}: {:?}\n", address, error);
                    return Err(error);
                }
            }
        }
        // For IPv6 too: iWARP listens on a real TCP port, and the other one is RDS over TCP's.
        let iwarp = listeners.first().ok_or(EINVAL)?.reserve_iwarp_port(PORT)?;
        let desk = Desk {
            listeners,
            transport: SetOnce::new(),
            made_for_peers: Atomic::new(0),
        };
        let desk = Arc::new(desk, GFP_KERNEL)?;
        let worked = desk.clone();
        job.start(move |_| worked.work())?;
        Ok(Self {
            _pings: iwarp.demand(),
            _iwarp: iwarp,
            job,
            desk,
        })
    }

    pub(crate) fn serve(&self, transport: Handle) {
        self.desk.transport.populate(transport);
        self.job.trigger().schedule();
    }
}

impl Desk {
    fn work(&self) {
        let Some(transport) = self.transport.as_ref() else {
            return;
        };
        for listener in &self.listeners {
            transport
                .stats
                .count_refusals(Refusal::Backlog, listener.take_backlog_drops());
            // Any request that comes meanwhile has this run again.
            for request in core::iter::from_fn(|| listener.take_request()).take(BACKLOG) {
                if !request.is_withdrawn() {
                    self.take(transport, request);
                }
            }
        }
    }

    fn take(&self, transport: &Handle, request: Request) {
        let vetted = vet(&request).and_then(|(local, remote, data)| {
            terms(&request, &data)?;
            Ok((self.path(transport, local, remote, data.tos)?, data))
        });
        match vetted {
            Ok((path, data)) => {
                let earlier = path.petition.lock().replace(Petition { request, data });
                path.wake();
                if let Some(earlier) = earlier {
                    refuse(&transport.stats, earlier.request, Refusal::Raced);
                }
            }
            Err(refusal) => refuse(&transport.stats, request, refusal),
        }
    }

    fn path(
        &self,
        transport: &Handle,
        local: Address,
        remote: Address,
        tos: u8,
    ) -> Result<Path, Refusal> {
        let is_new = !transport.has_path(local, remote, tos);
        if is_new && self.made_for_peers.load(Relaxed) >= settings::MAX_PEER_CONNECTIONS.get() {
            return Err(Refusal::PeerLimit);
        }
        let path = transport
            .path_for_request(local, remote, tos)
            .map_err(|_| Refusal::Resources)?;
        self.made_for_peers.add(u32::from(is_new), Relaxed);
        Ok(path)
    }
}

/// The two ends that a request names, if they are those that it came by, and its private data.
fn vet(request: &Request) -> Result<(Address, Address, PrivateData), Refusal> {
    let ends = request
        .addresses()
        .ok_or(Refusal::Address)?
        .map(|end| end.ip());
    let [local, remote] = ends;
    let data = PrivateData::parse(&request.endpoint().peer_data(), local.is_ipv6())
        .ok_or(Refusal::Malformed)?;
    // The core would take a mapped address for an IPv4 one.
    let is_a_host =
        |ip: &IpAddr| *ip == ip.to_canonical() && !ip.is_unspecified() && !ip.is_multicast();
    let is_genuine = [data.destination, data.source] == ends
        && ends.iter().all(is_a_host)
        && request
            .routed_addresses()
            .is_none_or(|routed| routed == ends);
    if !is_genuine {
        return Err(Refusal::Address);
    }
    let is_scoped = ends
        .iter()
        .any(|&ip| Address { ip, scope: 0 }.is_link_local());
    let scope = if is_scoped { request.interface() } else { 0 };
    Ok((
        Address { ip: local, scope },
        Address { ip: remote, scope },
        data,
    ))
}
