// SPDX-License-Identifier: GPL-2.0

//! The Sockets Direct Protocol. `docs/sdp.md` says what programs see, and `docs/architecture.md`
//! follows a write through it.
//!
//! Locks are taken in this order:
//!
//! 1. A connection's `setup`, `writer`, `reader` or its driver, then the host's ports or drivers.
//! 2. One connection's `state`.
//! 3. The budget.

#![forbid(unsafe_code)]
#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    clippy::indexing_slicing
)]

mod acceptor;
mod backlog;
mod budget;
mod closing;
mod connection;
mod counters;
mod debugfs;
mod driver;
mod host;
mod inbox;
mod link;
mod options;
mod outbox;
mod ports;
mod reader;
mod reason;
mod settings;
mod setup;
mod stillness;
mod stream;
mod turn;
mod writer;
mod zero_copy;

use kernel::prelude::*;
use kernel_ext::job::{Context, Job};

module! {
    type: Sdp,
    name: "sdp",
    description: "Sockets Direct Protocol: stream sockets over RDMA",
    license: "GPL",
}

/// Its fields are dropped in order: each may use those after it.
struct Sdp {
    _family: socket::Registration<stream::Sock>,
    _files: debugfs::Files,
    _acceptor: Job,
    _host: host::Keeper,
    _sysctls: kernel_ext::sysctl::Registration,
    _client: rdma_ulp::Client,
}

impl kernel::Module for Sdp {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let client = rdma_ulp::Client::new(c"sdp")?;
        let sysctls = settings::register_sysctls()?;
        let mut acceptor = kernel_ext::new_job!(Context::Background, c"sdp::acceptor")?;
        let host = host::Keeper::new(client.handle(), acceptor.trigger())?;
        let shared = host.share();
        acceptor.start(move |again| acceptor::answer_requests(&shared, again))?;
        // After a failure it must stop before the host waits for it.
        let acceptor = acceptor;
        let files = debugfs::create(host.share())?;
        Ok(Self {
            _family: socket::Registration::new(module, host.share())?,
            _files: files,
            _acceptor: acceptor,
            _host: host,
            _sysctls: sysctls,
            _client: client,
        })
    }
}
