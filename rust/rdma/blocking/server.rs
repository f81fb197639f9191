// SPDX-License-Identifier: GPL-2.0

//! Accepts blocking connections, and serves each in a worker of its own.

use super::link::Link;
use super::shared::Shared;
use crate::client::Client;
use crate::cm::{Fabrics, Listener, Request};
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use kernel::prelude::*;
use kernel::sync::atomic::{Acquire, AtomicFlag, Release};
use kernel::sync::{new_mutex, Arc};
use kernel_ext::job::{Context, Job, Trigger};
use kernel_ext::new_job;

/// Links that are served at once. Each takes a kernel thread and about 150 KiB.
const MAX_LINKS: usize = 64;

type Serve = KBox<dyn Fn(&Link) -> Result + Send + Sync>;

/// One link, and the job that serves it.
struct Served {
    shared: Shared,
    is_done: Arc<AtomicFlag>,
    _job: Job,
}

impl Served {
    fn start(request: Request, serve: &Arc<Serve>, acceptor: &Arc<Trigger>) -> Result<Self> {
        let mut job = new_job!(Context::Background, c"rdma_ulp::Server::serve")?;
        let is_done = Arc::new(AtomicFlag::new(false), GFP_KERNEL)?;
        let link = Link::accept(request)?;
        let shared = link.shared().clone();
        let link = KBox::pin_init(new_mutex!(Some(link)), GFP_KERNEL)?;
        let (serve, acceptor, done) = (serve.clone(), acceptor.clone(), is_done.clone());
        job.start(move |_| {
            let link = link.lock().take();
            if let Some(link) = link {
                // However it ends, the peer finds out when the link is dropped.
                let _ = link.shared().wait_established().and_then(|()| serve(&link));
            }
            done.store(true, Release);
            acceptor.schedule();
        })?;
        Ok(Self {
            shared,
            is_done,
            _job: job,
        })
    }
}

struct Links(KVec<Served>);

impl Drop for Links {
    /// Dropping a job waits for it, and one may be waiting for another. So all must fail first.
    fn drop(&mut self) {
        for link in &self.0 {
            link.shared.abort(ESHUTDOWN);
        }
    }
}

/// Listens, and calls a function with each [`Link`] that a peer makes.
///
/// It serves up to 64 links at once, and rejects further requests. Dropping it makes every call on
/// those links fail with `ESHUTDOWN`, and waits for the function to return.
pub struct Server {
    _acceptor: Job,
}

impl Server {
    /// Listens at `address`, on InfiniBand, RoCE and iWARP. An unspecified IP address stands for
    /// every address of its family. It fails with `EADDRINUSE` if the port is taken.
    ///
    /// `serve` may sleep. The link is dropped when it returns, and its error is not reported.
    pub fn listen(
        client: &Client,
        address: SocketAddr,
        serve: impl Fn(&Link) -> Result + Send + Sync + 'static,
    ) -> Result<Self> {
        Self::start(client, address, KBox::new(serve, GFP_KERNEL)?)
    }

    // Generic code must not make a lock class.
    fn start(client: &Client, address: SocketAddr, serve: Serve) -> Result<Self> {
        if address.port() == 0 {
            return Err(EINVAL);
        }
        let any: IpAddr = match address {
            SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let mut acceptor = new_job!(Context::Background, c"rdma_ulp::Server")?;
        let trigger = acceptor.trigger().clone();
        let wildcard = (any, address.port()).into();
        let listener = Listener::new(
            client.handle(),
            wildcard,
            Fabrics::All,
            MAX_LINKS,
            &[],
            trigger.clone(),
        )?;
        let serve = Arc::new(serve, GFP_KERNEL)?;
        let links = Links(KVec::with_capacity(MAX_LINKS, GFP_KERNEL)?);
        let links = KBox::pin_init(new_mutex!(links), GFP_KERNEL)?;
        acceptor.start(move |_| {
            let Links(links) = &mut *links.lock();
            links.retain(|link| !link.is_done.load(Acquire));
            // A request that is dropped is rejected.
            listener.take_requests(|request| {
                let is_ours = request
                    .verified_addresses()
                    .is_some_and(|[local, _]| address.ip() == any || address.ip() == local.ip());
                if is_ours && links.len() < MAX_LINKS {
                    if let Ok(served) = Served::start(request, &serve, &trigger) {
                        let _ = links.push_within_capacity(served);
                    }
                }
            });
        })?;
        Ok(Self {
            _acceptor: acceptor,
        })
    }
}
