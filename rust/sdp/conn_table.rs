// SPDX-License-Identifier: GPL-2.0

//! Every connection and attempt, with the job that runs its worker.

use crate::connection::Connection;
use kernel::prelude::*;
use kernel::rbtree::{RBTree, RBTreeNodeReservation};
use kernel::sync::{new_mutex, Arc, Mutex};
use kernel_ext::drop_queue::Deferred;
use kernel_ext::job::Job;
use sdp_proto::reason::Cause;

struct Entry {
    connection: Arc<Connection>,
    /// The job removes its own entry, and cannot wait for itself. So its drop is deferred.
    _job: Deferred<Job>,
}

/// A socket can try to connect again before its last attempt is gone, so each attempt has a key.
#[pin_data]
pub(crate) struct ConnTable {
    #[pin]
    entries: Mutex<RBTree<u64, Entry>>,
}

impl ConnTable {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            entries <- new_mutex!(RBTree::new(), "sdp::conn_table"),
        })
    }

    /// Adds a connection, if `start` succeeds in starting its job.
    pub(crate) fn insert(
        &self,
        key: u64,
        connection: Arc<Connection>,
        job: Job,
        start: impl FnOnce(&mut Job) -> Result,
    ) -> Result {
        let node = RBTreeNodeReservation::new(GFP_KERNEL)?;
        let mut job = Deferred::new(job, connection.shared().drop_queue())?;
        let mut entries = self.entries.lock();
        start(&mut job)?;
        entries.insert(node.into_node(
            key,
            Entry {
                connection,
                _job: job,
            },
        ));
        Ok(())
    }

    pub(crate) fn remove(&self, key: u64) {
        self.entries.lock().remove(&key);
    }

    pub(crate) fn try_for_each<E>(
        &self,
        mut visit: impl FnMut(&Connection) -> Result<(), E>,
    ) -> Result<(), E> {
        for entry in self.entries.lock().values() {
            visit(&entry.connection)?;
        }
        Ok(())
    }

    /// The first connection that `is_wanted`, from the key `start` on, and its key.
    pub(crate) fn find_from(
        &self,
        mut start: u64,
        is_wanted: impl Fn(&Connection) -> bool,
    ) -> Option<(u64, Arc<Connection>)> {
        let entries = self.entries.lock();
        loop {
            let cursor = entries.cursor_lower_bound(&start)?;
            let (&key, Entry { connection, .. }) = cursor.current();
            if is_wanted(connection) {
                return Some((key, connection.clone()));
            }
            start = key + 1;
        }
    }

    pub(crate) fn reset_all(&self) {
        for Entry { connection, .. } in self.entries.lock().values() {
            connection.lock().abort(Cause::Reset);
        }
    }
}
