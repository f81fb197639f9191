// SPDX-License-Identifier: GPL-2.0

//! RDS over InfiniBand, RoCE and iWARP. `docs/architecture.md` follows a message through it.
//!
//! The protocol's decisions are `rds_proto`'s, and the handshake and the queues are `rdma_ulp`'s.
//! This crate joins both to the RDS core. Each row uses only the rows below it:
//!
//! | Modules | Job |
//! |---|---|
//! | `listeners`, `netlink`, `debugfs` | Connect requests, and what operators read |
//! | `reset` | Drops the connections that an operator names |
//! | `failover` | New attempts when an address or a link has come |
//! | `transport` | What the core calls. It names the types that hold all state |
//! | `worker`, `link` | One connection's QPs, as a protocol of the RDMA layer |
//! | `heartbeats` | What watches the idle connections of each peer |
//! | `events`, `queue_usage` | What operators are told of one connection |
//! | `conn`, `delivery`, `data_path` | One connection, as the engines see it |
//! | `send_queue`, `recv_queue` | One QP's queues, as the engines see them |
//! | The rest | MRs, devices, limits on memory and connects, counters and settings |
//!
//! Locks are taken in this order:
//!
//! 1. A connection's `worker`, then the list of devices, then an MR pool's mutexes. Or that
//!    `worker`, then the table of heartbeats, then a peer in it.
//! 2. A connection's `tx` or its `rx`, never both.
//! 3. An MR pool's state, a connection's request slot, status or source, the connect slots, the
//!    ports' usage, or the waiters for receive memory.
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

mod conn;
mod connect_slots;
mod counters;
mod data_path;
mod debugfs;
mod delivery;
mod devices;
mod events;
mod failover;
mod heartbeats;
mod link;
mod listeners;
mod mr_pool;
mod netlink;
mod netlink_uapi;
mod peer_limit;
mod pongs;
mod port_usage;
mod probers;
mod qp_config;
mod queue_usage;
mod reason;
mod recv_memory;
mod recv_queue;
mod request;
mod reset;
mod send_queue;
mod settings;
mod status;
mod transport;
mod worker;

use kernel::prelude::*;
use kernel::sync::Arc;

module! {
    type: RdsRdma,
    name: "rds_rdma",
    description: "RDS over InfiniBand, RoCE and iWARP, in Rust",
    license: "GPL",
}

/// Its fields are dropped in order: each may use those after it.
struct RdsRdma {
    _files: debugfs::Files,
    _netlink: netlink::Netlink,
    _listeners: listeners::Listeners,
    _failover: failover::Failover,
    _registration: rds::Registration<transport::Rdma>,
    _sysctls: kernel_ext::sysctl::Registration,
    _client: rdma_ulp::Client,
}

impl kernel::Module for RdsRdma {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let client = rdma_ulp::Client::new(c"rds_rdma")?;
        let sysctls = settings::register_sysctls()?;
        let stats = Arc::new(counters::Stats::new()?, GFP_KERNEL)?;
        let failover = failover::Failover::new()?;
        let devices = devices::DeviceList::new(&client, stats.clone(), failover.trigger())?;
        let transport = transport::Rdma::new(client.handle().clone(), devices, stats)?;
        // A socket can use the transport from the moment it is registered, and holds the module
        // only against unloading. So all that can fail comes first.
        let listeners = listeners::Listeners::new(client.handle())?;
        let files = debugfs::Files::new()?;
        let netlink = netlink::Netlink::new(module)?;
        let registration = rds::Registration::new(module, transport)?;
        listeners.serve(registration.handle());
        failover.serve(registration.handle());
        files.show(registration.handle());
        netlink.show(registration.handle());
        Ok(Self {
            _files: files,
            _netlink: netlink,
            _listeners: listeners,
            _failover: failover,
            _registration: registration,
            _sysctls: sysctls,
            _client: client,
        })
    }
}
