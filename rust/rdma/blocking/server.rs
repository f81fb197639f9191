// SPDX-License-Identifier: GPL-2.0

//! Accepts blocking connections, and serves each in a worker of its own.

use super::link::Link;
use super::shared::Shared;
use crate::client::Client;
use crate::cm::Request;
use crate::connection::{Accepted, Acceptor};
use core::net::SocketAddr;
use kernel::prelude::*;
use kernel::sync::atomic::{Acquire, AtomicFlag, Release};
use kernel::sync::{new_mutex, Arc};
use kernel_ext::job::{Context, Job};
use kernel_ext::new_job;

/// Links that are served at once. Each takes a kernel thread and about 150 KiB.
const MAX_LINKS: usize = 64;

type Serve = dyn Fn(&Link) -> Result + Send + Sync;

/// One link, and the job that serves it.
struct Served {
    shared: Shared,
    is_done: Arc<AtomicFlag>,
    _job: Job,
}

impl Served {
    fn start(request: Request, serve: Arc<Serve>) -> Result<Self> {
        let mut job = new_job!(Context::Background, c"rdma_ulp::Server::serve")?;
        let is_done = Arc::new(AtomicFlag::new(false), GFP_KERNEL)?;
        let link = Link::accept(request)?;
        let shared = link.shared().clone();
        let link = KBox::pin_init(new_mutex!(Some(link)), GFP_KERNEL)?;
        let done = is_done.clone();
        job.start(move |_| {
            let link = link.lock().take();
            if let Some(link) = link {
                // However it ends, the peer finds out when the link is dropped.
                let _ = link.shared().wait_established().and_then(|()| serve(&link));
            }
            done.store(true, Release);
        })?;
        Ok(Self {
            shared,
            is_done,
            _job: job,
        })
    }
}

impl Accepted for Served {
    fn has_ended(&self) -> bool {
        self.is_done.load(Acquire)
    }

    fn abort(&self) {
        self.shared.abort(ESHUTDOWN);
    }
}

/// Listens, and calls a function with each [`Link`] that a peer makes.
///
/// It serves up to 64 links at once, and rejects further requests. Dropping it makes every call on
/// those links fail with `ESHUTDOWN`, and waits for the function to return.
pub struct Server {
    _acceptor: Acceptor,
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
        let serve: Arc<Serve> = Arc::new(serve, GFP_KERNEL)?;
        let accept = move |request| Served::start(request, serve.clone());
        Ok(Self {
            _acceptor: Acceptor::listen_for(client, address, MAX_LINKS, accept)?,
        })
    }
}
