// SPDX-License-Identifier: GPL-2.0

//! What all sockets share.

use crate::budget::Budget;
use crate::connection::Connection;
use crate::counters::Stats;
use crate::ports::Ports;
use crate::reason::Cause;
use crate::settings;
use kernel::prelude::*;
use kernel::rbtree::{RBTree, RBTreeNodeReservation};
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel::sync::{new_mutex, Arc, Mutex};
use kernel_ext::drop_queue::{Deferred, DropQueue};
use kernel_ext::job::{Job, Trigger};
use kernel_ext::owner::{Owner, Ref};
use kernel_ext::ratelimit::RateLimit;
use rdma_ulp::cm::{IwarpPort, Listener};
use rdma_ulp::ClientHandle;
use sdp_proto::hello::BUSY;

/// Requests that wait to be looked at. Beyond that peers are told to ask again.
const WAITING_REQUESTS: usize = 256;

struct Driven {
    connection: Arc<Connection>,
    /// A job cannot stop itself.
    _job: Deferred<Job>,
}

#[pin_data]
pub(crate) struct Host {
    pub(crate) stats: Stats,
    pub(crate) log: RateLimit,
    pub(crate) iwarp_port: u16,
    pub(crate) iwarp: IwarpPort,
    /// For `iwarp`, and for the service id of each port that is listened on.
    pub(crate) listener: Listener,
    #[pin]
    pub(crate) ports: Mutex<Ports>,
    #[pin]
    drivers: Mutex<RBTree<u64, Driven>>,
    pub(crate) budget: Arc<Budget>,
    last_id: Atomic<u64>,
    pub(crate) drop_queue: Ref<DropQueue>,
    pub(crate) client: ClientHandle,
}

impl Host {
    pub(crate) fn new_id(&self) -> u64 {
        self.last_id.fetch_add(1, Relaxed) + 1
    }

    /// Keeps a connection and its job, which `start` is given, until [`Host::dismiss`].
    pub(crate) fn engage(
        &self,
        key: u64,
        connection: Arc<Connection>,
        job: Job,
        start: impl FnOnce(&mut Job) -> Result,
    ) -> Result {
        let room = RBTreeNodeReservation::new(GFP_KERNEL)?;
        let mut job = Deferred::new(job, &self.drop_queue)?;
        let mut drivers = self.drivers.lock();
        start(&mut job)?;
        let driven = Driven {
            connection,
            _job: job,
        };
        drivers.insert(room.into_node(key, driven));
        Ok(())
    }

    pub(crate) fn dismiss(&self, key: u64) {
        self.drivers.lock().remove(&key);
    }

    /// Visits every connection and attempt.
    pub(crate) fn each_connection<E>(
        &self,
        mut visit: impl FnMut(&Connection) -> Result<(), E>,
    ) -> Result<(), E> {
        let drivers = self.drivers.lock();
        let mut all = drivers.values();
        all.try_for_each(|driven| visit(&driven.connection))
    }

    /// Aborts the connection of that id, or all. Returns how many.
    pub(crate) fn reset(&self, id: Option<u64>) -> usize {
        let drivers = self.drivers.lock();
        let all = drivers.values().map(|driven| &driven.connection);
        all.filter(|connection| id.is_none_or(|id| id == connection.id))
            .map(|connection| connection.state.lock().abort(connection, Cause::Reset))
            .count()
    }
}

/// Aborts the connections that closed sockets have left, when it is dropped.
struct Eviction(Ref<Host>);

impl Drop for Eviction {
    fn drop(&mut self) {
        self.0.reset(None);
    }
}

/// Owns the host. Dropping it sleeps until no connection is left.
pub(crate) struct Keeper {
    _eviction: Eviction,
    host: Owner<Host>,
    _reaper: Owner<DropQueue>,
}

impl Keeper {
    /// Reserves the port for iWARP. Requests have `acceptor` scheduled.
    pub(crate) fn new(client: &ClientHandle, acceptor: &Arc<Trigger>) -> Result<Self> {
        let port = u16::try_from(settings::IWARP_PORT.get()).unwrap_or(0);
        if port == 0 {
            pr_err!("iwarp_port must be from 1 to 65535\n");
            return Err(EINVAL);
        }
        let listener = Listener::unbound(client, WAITING_REQUESTS, BUSY, acceptor.clone())?;
        let drop_queue = DropQueue::new(c"sdp")?;
        let shared = drop_queue.share();
        let host = try_pin_init!(Host {
            stats: Stats::new()?,
            log: RateLimit::new()?,
            iwarp_port: port,
            iwarp: listener.reserve_iwarp_port(port)?,
            listener,
            ports <- new_mutex!(Ports::default(), "sdp::ports"),
            drivers <- new_mutex!(RBTree::new(), "sdp::drivers"),
            budget: Budget::new()?,
            last_id: Atomic::new(0),
            drop_queue: shared,
            client: client.clone(),
        });
        let host = Owner::new::<Error>(host, GFP_KERNEL)?;
        Ok(Self {
            _eviction: Eviction(host.share()),
            host,
            _reaper: drop_queue,
        })
    }

    pub(crate) fn share(&self) -> Ref<Host> {
        self.host.share()
    }
}
