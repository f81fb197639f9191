// SPDX-License-Identifier: GPL-2.0

//! One heartbeat for each pair of addresses, so that an idle connection needs no timer.
//!
//! Every other beat has one idle connection probe the peer, each in its turn. If the next beat finds
//! no answer, all the idle ones probe, and each is then judged by its own watchdog.

use crate::conn::Conn;
use crate::data_path::DataTransport;
use kernel::prelude::*;
use kernel::rbtree::RBTree;
use kernel::sync::{new_mutex, Arc, Mutex};
use kernel_ext::job::{Context, Job};
use kernel_ext::new_job;
use rds::{Address, Path};
use rds_proto::datapath;
use rds_proto::watchdog::HEARTBEAT_MS;

struct Peer<T: DataTransport> {
    /// At most two for each type of service. The next to probe is at `turn`.
    connections: KVec<Path<T>>,
    turn: usize,
    /// The one that has probed at the last beat.
    prober: Option<Path<T>>,
}

impl<T: DataTransport> Peer<T> {
    fn beat(&mut self) {
        let Some(prober) = self.prober.take() else {
            return self.probe();
        };
        if !datapath::heartbeat_is_answered(&Conn(&prober)) {
            for path in &self.connections {
                datapath::suspect_peer(&Conn(path));
            }
        }
    }

    fn probe(&mut self) {
        for _ in 0..self.connections.len() {
            self.turn = (self.turn + 1) % self.connections.len();
            let next = self.connections.get(self.turn);
            if next.is_some_and(|path| datapath::send_heartbeat(&Conn(path))) {
                self.prober = next.cloned();
                return;
            }
        }
    }
}

struct Entry<T: DataTransport> {
    _heartbeat: Job,
    peer: Arc<Mutex<Peer<T>>>,
}

impl<T: DataTransport> Entry<T> {
    fn new(first: &Path<T>) -> Result<Self> {
        let mut connections = KVec::new();
        connections.push(first.clone(), GFP_KERNEL)?;
        let peer = Peer {
            connections,
            turn: 0,
            prober: None,
        };
        let peer = Arc::pin_init(new_mutex!(peer), GFP_KERNEL)?;
        let beating = peer.clone();
        let mut heartbeat = new_job!(Context::Background, c"rds_rdma::heartbeat")?;
        heartbeat.start(move |trigger| {
            beating.lock().beat();
            trigger.schedule_after(HEARTBEAT_MS);
        })?;
        Ok(Self {
            _heartbeat: heartbeat,
            peer,
        })
    }
}

type Table<T> = RBTree<(Address, Address), Entry<T>>;

/// All of its methods sleep.
pub(crate) struct Heartbeats<T: DataTransport>(Pin<KBox<Mutex<Table<T>>>>);

impl<T: DataTransport> Heartbeats<T> {
    pub(crate) fn new() -> Result<Self> {
        KBox::pin_init(new_mutex!(RBTree::new()), GFP_KERNEL).map(Self)
    }

    /// Adds a connection, until [`Heartbeats::remove`].
    pub(crate) fn add(&self, path: &Path<T>) -> Result {
        let key = (path.local(), path.remote());
        let mut table = self.0.lock();
        if let Some(entry) = table.get(&key) {
            let mut peer = entry.peer.lock();
            return Ok(peer.connections.push(path.clone(), GFP_KERNEL)?);
        }
        table.try_create_and_insert(key, Entry::new(path)?, GFP_KERNEL)?;
        Ok(())
    }

    /// It does nothing for a connection that is not there.
    pub(crate) fn remove(&self, path: &Path<T>) {
        let key = (path.local(), path.remote());
        let mut table = self.0.lock();
        let Some(entry) = table.get(&key) else {
            return;
        };
        let mut peer = entry.peer.lock();
        peer.connections.retain(|other| other != path);
        let was_last = peer.connections.is_empty();
        drop(peer);
        if was_last {
            table.remove(&key);
        }
    }
}
