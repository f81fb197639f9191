// SPDX-License-Identifier: GPL-2.0

//! The Sockets Direct Protocol. `docs/sdp.md` says what programs see, and `docs/architecture.md`
//! follows a write through it.
//!
//! The protocol's decisions are in the `sdp_proto` crate. This one gives its engine memory, locks,
//! time and a QP. Each module uses only those of its own row and of the rows below it:
//!
//! | Modules | Job |
//! |---|---|
//! | `acceptor`, `netlink`, `debugfs` | Requests from peers, and from operators |
//! | `admin`, `status` | What operators can do to connections, and are told of one |
//! | `tcp` | The calls on a TCP socket whose bytes may move |
//! | `stream`, `setup`, `closing`, `reader`, `writer`, `zero_copy`, `poll`, `options` | The calls on an SDP socket |
//! | `worker`, `protocol`, `backlog_slot` | A connection on the RDMA layer, from request to teardown |
//! | `host`, `namespace`, `conn_table`, `ports`, `listeners` | The module's tables |
//! | `connection` | One socket's locks, and what they cover |
//! | `sock_state`, `tx_queue`, `rx_queue` | The traits through which the engine acts |
//! | The rest | Parts that know no connection: buffers, memory, options and settings |
//!
//! Locks are taken in this order:
//!
//! 1. A connection's `writer`, `reader`, `binding` or its worker, then a namespace's ports or the
//!    table of connections. The table of service ids comes after the ports.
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
mod admin;
mod backlog;
mod backlog_slot;
mod binding;
mod budget;
mod closing;
mod conn_table;
mod connection;
mod debugfs;
mod host;
mod listeners;
mod namespace;
mod netlink;
mod options;
mod poll;
mod ports;
mod protocol;
mod reader;
mod reason;
mod recv_buf;
mod rx_pool;
mod rx_queue;
mod send_buf;
mod settings;
mod setup;
mod shared;
mod silent_hosts;
mod sock_memory;
mod sock_state;
mod spare_chunks;
mod status;
mod stream;
mod tcp;
mod tuning;
mod turn;
mod tx_queue;
mod waiters;
mod worker;
mod writer;
mod zero_copy;

use kernel::prelude::*;
use kernel_ext::drop_queue::DropQueue;
use kernel_ext::job::{Context, Job};
use kernel_ext::owner::Owner;

module! {
    type: Sdp,
    name: "sdp",
    description: "Sockets Direct Protocol: stream sockets over RDMA",
    license: "GPL",
}

/// Its fields are dropped in order: each may use those after it.
struct Sdp {
    _family: socket::Registration<stream::Sock>,
    _ulp: socket::tcp::Registration<tcp::TcpEnd>,
    _netlink: netlink::Registration,
    _files: debugfs::Files,
    _acceptor: Job,
    _host: host::HostOwner,
    _shared: Owner<shared::Shared>,
    _drop_queue: Owner<DropQueue>,
    _sysctls: kernel_ext::sysctl::Registration,
    _client: rdma_ulp::Client,
}

impl kernel::Module for Sdp {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let client = rdma_ulp::Client::new(c"sdp")?;
        let sysctls = settings::register_sysctls()?;
        let mut acceptor = kernel_ext::new_job!(Context::Background, c"sdp::acceptor")?;
        let drop_queue = DropQueue::new(c"sdp")?;
        let shared = shared::Shared::new(drop_queue.share())?;
        let listeners = listeners::Listeners::new(client.handle(), acceptor.trigger())?;
        let host = host::HostOwner::new(client.handle(), shared.share(), listeners)?;
        let acceptor_host = host.share();
        acceptor.start(move |_| acceptor::answer_requests(&acceptor_host))?;
        // Rebound so that an error below drops it before `host`, which waits for its reference.
        let acceptor = acceptor;
        let files = debugfs::create(host.share())?;
        let netlink = netlink::register(module, host.share())?;
        let ulp = socket::tcp::Registration::new(host.share())?;
        Ok(Self {
            _family: socket::Registration::new(module, host.share())?,
            _ulp: ulp,
            _netlink: netlink,
            _files: files,
            _acceptor: acceptor,
            _host: host,
            _shared: shared,
            _drop_queue: drop_queue,
            _sysctls: sysctls,
            _client: client,
        })
    }
}
