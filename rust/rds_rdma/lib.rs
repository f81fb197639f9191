// SPDX-License-Identifier: GPL-2.0

//! RDS over InfiniBand, RoCE and iWARP. `docs/architecture.md` follows a message through it.
//!
//! Locks are taken in this order:
//!
//! 1. A connection's `control`, then the list of devices, then an MR pool's mutexes.
//! 2. A connection's `sender` or its `receiver`, never both.
//! 3. An MR pool's state, a connection's `petition` or its `record`, the slots for dialling, or
//!    the ports' usage.
//! 4. A device's set of connections.
//!
//! The core is asked to send, complete or deliver messages only outside the last three groups.

#![forbid(unsafe_code)]
#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    clippy::indexing_slicing
)]

mod acceptor;
mod budget;
mod connection;
mod control;
mod counters;
mod debugfs;
mod devices;
mod dialling;
mod link;
mod log;
mod mr_pool;
mod pending;
mod pollers;
mod reason;
mod receiver;
mod sender;
mod settings;
mod transport;

use kernel::prelude::*;
use kernel::sync::Arc;

type Path = rds::Path<transport::Rdma>;
type Handle = rds::Handle<transport::Rdma>;

module! {
    type: RdsRdma,
    name: "rds_rdma",
    description: "RDS over InfiniBand, RoCE and iWARP, in Rust",
    license: "GPL",
}

/// Its fields are dropped in order: each may use those after it.
struct RdsRdma {
    _files: debugfs::Files,
    _acceptor: acceptor::Acceptor,
    _registration: rds::Registration<transport::Rdma>,
    _sysctls: kernel_ext::sysctl::Registration,
    _client: rdma_ulp::Client,
}

impl kernel::Module for RdsRdma {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let client = rdma_ulp::Client::new(c"rds_rdma")?;
        let sysctls = settings::register_sysctls()?;
        let stats = Arc::new(counters::Stats::new()?, GFP_KERNEL)?;
        let devices = devices::DeviceList::new(&client, stats.clone())?;
        let transport = transport::Rdma::new(client.handle().clone(), devices, stats)?;
        // A socket can use the transport from the moment it is registered, and holds the module
        // only against unloading. So all that can fail comes first.
        let acceptor = acceptor::Acceptor::listen(client.handle())?;
        let files = debugfs::Files::new()?;
        let registration = rds::Registration::new(module, transport)?;
        acceptor.serve(registration.handle());
        files.show(registration.handle());
        Ok(Self {
            _files: files,
            _acceptor: acceptor,
            _registration: registration,
            _sysctls: sysctls,
            _client: client,
        })
    }
}
