// SPDX-License-Identifier: GPL-2.0

//! Listens, and owns the connections that it has accepted.

use super::worker::Worker;
use crate::client::Client;
use crate::cm::{Fabrics, Listener, Request};
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use kernel::prelude::*;
use kernel::sync::new_mutex;
use kernel_ext::job::{Context, Job};
use kernel_ext::new_job;

/// What runs one accepted connection. Dropping it waits until that has ended.
pub(crate) trait Accepted: Send {
    fn has_ended(&self) -> bool;

    /// Has it end soon.
    fn abort(&self);
}

impl Accepted for Worker {
    fn has_ended(&self) -> bool {
        self.has_stopped()
    }

    fn abort(&self) {
        self.handle().stop();
    }
}

type Accept = KBox<dyn Fn(Request) -> Result<KBox<dyn Accepted>> + Send + Sync>;

struct Connections(KVec<KBox<dyn Accepted>>);

impl Drop for Connections {
    /// One may be waiting for another, so all must be told before any is waited for.
    fn drop(&mut self) {
        for connection in &self.0 {
            connection.abort();
        }
    }
}

/// The passive side of a protocol whose connections run on [`Worker`]s.
///
/// Dropping it stops listening and stops those connections, and sleeps until they have.
#[doc(alias = "rdma_listen")]
pub struct Acceptor {
    _job: Job,
}

impl Acceptor {
    /// Listens at `address`, on InfiniBand, RoCE and iWARP. An unspecified IP address stands for
    /// every address of its family. It fails with `EADDRINUSE` if the port is taken.
    ///
    /// `accept` gets each request, and may sleep. It returns a worker that it has started on
    /// [`Connection::accept`](crate::Connection::accept), or an error, which rejects the request.
    /// While `limit` connections have not stopped, further requests are rejected.
    pub fn listen(
        client: &Client,
        address: SocketAddr,
        limit: usize,
        accept: impl Fn(Request) -> Result<Worker> + Send + Sync + 'static,
    ) -> Result<Self> {
        Self::listen_for(client, address, limit, accept)
    }

    pub(crate) fn listen_for<T: Accepted + 'static>(
        client: &Client,
        address: SocketAddr,
        limit: usize,
        accept: impl Fn(Request) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Self> {
        let accept = move |request| -> Result<KBox<dyn Accepted>> {
            let place = KBox::<T>::new_uninit(GFP_KERNEL)?;
            let accepted: KBox<T> = KBox::write(place, accept(request)?);
            Ok(accepted)
        };
        Self::start(client, address, limit, KBox::new(accept, GFP_KERNEL)?)
    }

    // Generic code must not make a lock class.
    fn start(client: &Client, address: SocketAddr, limit: usize, accept: Accept) -> Result<Self> {
        if address.port() == 0 {
            return Err(EINVAL);
        }
        let any: IpAddr = match address {
            SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let mut job = new_job!(Context::Background, c"rdma_ulp::Acceptor")?;
        let wildcard = (any, address.port()).into();
        let wake = job.trigger().clone();
        let listener = Listener::new(client.handle(), wildcard, Fabrics::All, limit, &[], wake)?;
        let connections = KBox::pin_init(new_mutex!(Connections(KVec::new())), GFP_KERNEL)?;
        job.start(move |_| {
            let Connections(connections) = &mut *connections.lock();
            // One that has ended holds nothing of a device, so it can wait for the next request.
            connections.retain(|connection| !connection.has_ended());
            // A request that is dropped is rejected.
            listener.take_requests(|request| {
                let is_ours = request
                    .verified_addresses()
                    .is_some_and(|[local, _]| address.ip() == any || address.ip() == local.ip());
                if is_ours && connections.len() < limit {
                    if let Ok(connection) = accept(request) {
                        let _ = connections.push(connection, GFP_KERNEL);
                    }
                }
            });
        })?;
        Ok(Self { _job: job })
    }
}
