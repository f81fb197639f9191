// SPDX-License-Identifier: GPL-2.0

//! Listens, vets each connect request, and hands it to its connection.

use crate::data_path::DataTransport;
use crate::link::LinkTransport;
use crate::request::{self, ConnectRequest};
use crate::transport::{Handle, Path, Rdma};
use crate::worker::WorkerTransport;
use core::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use kernel::prelude::*;
use kernel::sync::atomic::Relaxed;
use kernel::sync::{Arc, SetOnce};
use kernel_ext::job::{Context, Job};
use kernel_ext::new_job;
use rdma_ulp::cm::{Demand, Fabrics, IwarpPort, Listener, Request};
use rdma_ulp::ClientHandle;
use rds::Address;
use rds_proto::handshake::{Refusal, REJECT_DATA};
use rds_proto::private_data::PrivateData;
use rds_proto::{PORT, PORT_IPV6};

/// Requests that may wait at each listener.
const BACKLOG: usize = 512;

pub(crate) struct Listeners {
    /// The core answers pings with no socket, so the transport always needs to listen.
    _pings: Demand,
    _iwarp: IwarpPort,
    job: Job,
    acceptor: Arc<Acceptor>,
}

impl Listeners {
    /// Requests wait until [`Listeners::serve`].
    pub(crate) fn new(client: &ClientHandle) -> Result<Self> {
        let mut job = new_job!(Context::Background, c"rds_rdma::acceptor")?;
        let addresses: [SocketAddr; 2] = [
            (Ipv4Addr::UNSPECIFIED, PORT).into(),
            (Ipv6Addr::UNSPECIFIED, PORT_IPV6).into(),
        ];
        let mut listeners = KVec::new();
        for address in addresses {
            let wake = job.trigger().clone();
            let fabrics = Fabrics::InfiniBand;
            match Listener::new(client, address, fabrics, BACKLOG, &REJECT_DATA, wake) {
                Ok(listener) => listeners.push(listener, GFP_KERNEL)?,
                Err(error) if error == EAFNOSUPPORT && address.is_ipv6() => {}
                Err(error) => {
                    pr_err!("cannot listen at {:?}: {:?}\n", address, error);
                    return Err(error);
                }
            }
        }
        // iWARP listens on a real TCP port, and `PORT_IPV6` is RDS over TCP's. So there both
        // families use `PORT`.
        let iwarp = listeners.first().ok_or(EINVAL)?.reserve_iwarp_port(PORT)?;
        let acceptor = Acceptor {
            listeners,
            transport: SetOnce::new(),
        };
        let acceptor = Arc::new(acceptor, GFP_KERNEL)?;
        let for_job = acceptor.clone();
        job.start(move |_| for_job.work())?;
        Ok(Self {
            _pings: iwarp.demand(),
            _iwarp: iwarp,
            job,
            acceptor,
        })
    }

    pub(crate) fn serve(&self, transport: Handle) {
        self.acceptor.transport.populate(transport);
        self.job.trigger().schedule();
    }
}

struct Acceptor {
    listeners: KVec<Listener>,
    transport: SetOnce<Handle>,
}

impl Acceptor {
    fn work(&self) {
        let Some(transport) = self.transport.as_ref() else {
            return;
        };
        for listener in &self.listeners {
            let dropped = listener.take_backlog_drops();
            transport.stats().count_refusals(Refusal::Backlog, dropped);
            listener.take_requests(|request| self.hand_over(transport, request));
        }
    }

    fn hand_over(&self, transport: &Handle, request: Request) {
        let (path, data) = match self.vet(transport, &request) {
            Ok(vetted) => vetted,
            Err(refusal) => return request::reject(transport.stats(), request, refusal),
        };
        let earlier = Rdma::request_slot(&path).replace(ConnectRequest::new(request, data));
        path.wake();
        if let Some(earlier) = earlier {
            request::reject(transport.stats(), earlier.into_inner(), Refusal::Raced);
        }
    }

    /// The connection that a request is for, and its private data.
    fn vet(&self, transport: &Handle, request: &Request) -> Result<(Path, PrivateData), Refusal> {
        let [local, remote] = request.verified_addresses().ok_or(Refusal::Address)?;
        let data = PrivateData::parse(&request.peer_data(), local.is_ipv6());
        let data = data.ok_or(Refusal::Malformed)?;
        if data.destination != local.ip() || data.source != remote.ip() {
            return Err(Refusal::Address);
        }
        // Refuse now what can never be accepted, since the core keeps a connection for good.
        request::offer(request)?.answer(&data)?;

        let mut local = Address {
            ip: local.ip(),
            scope: 0,
        };
        let mut remote = Address {
            ip: remote.ip(),
            scope: 0,
        };
        if local.is_link_local() || remote.is_link_local() {
            local.scope = request.interface();
            remote.scope = request.interface();
        }
        Ok((self.path(transport, local, remote, data.tos)?, data))
    }

    fn path(
        &self,
        transport: &Handle,
        local: Address,
        remote: Address,
        tos: u8,
    ) -> Result<Path, Refusal> {
        let is_new = !transport.has_path(local, remote, tos);
        if is_new && !transport.peer_limit().admits_new() {
            return Err(Refusal::PeerLimit);
        }
        let path = transport.path_for_request(local, remote, tos);
        let path = path.map_err(|_| Refusal::Resources)?;
        if is_new {
            transport.peer_limit().count_new();
            Rdma::is_for_peer(&path).store(true, Relaxed);
        }
        Ok(path)
    }
}
