// SPDX-License-Identifier: GPL-2.0

//! The connections of one transport. The core has a hash table of them, but exports no lookup.

use crate::address::Address;
use crate::path::{Path, PathData, PathId, PathOps};
use core::net::{IpAddr, Ipv4Addr};
use kernel::prelude::*;
use kernel::rbtree::{RBTree, RBTreeNode};
use kernel::sync::atomic::{AtomicFlag, Full, Release};
use kernel_ext::lock::BhLock;
use kernel_ext::new_bh_lock;
use kernel_ext::owner::Owner;

/// What the core tells connections apart by. Two share one if they are the halves of a connection
/// to its own address, or if one has lost the race to be created.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ConnKey {
    /// First, so that the connections of one local address are neighbours.
    local: Address,
    remote: Address,
    tos: u8,
}

impl ConnKey {
    pub(crate) fn new(local: Address, remote: Address, tos: u8) -> Self {
        Self { local, remote, tos }
    }

    /// No greater than the key of any connection from `ip`.
    fn first_from(ip: IpAddr) -> Self {
        let lowest = Address {
            ip: Ipv4Addr::UNSPECIFIED.into(),
            scope: 0,
        };
        Self::new(Address { ip, scope: 0 }, lowest, 0)
    }
}

struct Trees<T: PathOps> {
    by_id: RBTree<PathId, (ConnKey, Owner<PathData<T>>)>,
    by_key: RBTree<(ConnKey, PathId), ()>,
}

impl<T: PathOps> Trees<T> {
    fn new() -> Self {
        Self {
            by_id: RBTree::new(),
            by_key: RBTree::new(),
        }
    }
}

#[pin_data]
pub(crate) struct PathTable<T: PathOps> {
    #[pin]
    trees: BhLock<Trees<T>>,
    /// The core may have freed a connection that lost the race to be created.
    has_freed: AtomicFlag,
}

impl<T: PathOps> PathTable<T> {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            trees <- new_bh_lock!(Trees::new(), c"rds::paths"),
            has_freed: AtomicFlag::new(false),
        })
    }

    /// It does not sleep, since nobody else holds `data` yet.
    pub(crate) fn insert(&self, key: ConnKey, data: Owner<PathData<T>>) -> Result {
        let by_key = RBTreeNode::new((key, data.id()), (), GFP_ATOMIC)?;
        let by_id = RBTreeNode::new(data.id(), (key, data), GFP_ATOMIC)?;
        let mut trees = self.trees.lock();
        trees.by_key.insert(by_key);
        trees.by_id.insert(by_id);
        Ok(())
    }

    /// The published paths from `first` on, for as long as `is_in_range`. The lock is held only for
    /// each step, so one that is made meanwhile may be missed.
    fn range<'a>(
        &'a self,
        first: ConnKey,
        is_in_range: impl Fn(&ConnKey) -> bool + 'a,
    ) -> impl Iterator<Item = Path<T>> + 'a {
        let mut next = (first, PathId::MIN);
        let step = move || {
            let trees = self.trees.lock();
            let cursor = trees.by_key.cursor_lower_bound(&next)?;
            let (&(key, id), ()) = cursor.current();
            next = (key, id.successor());
            let (_, data) = trees.by_id.get(&id)?;
            is_in_range(&key).then(|| Path::if_published(data))
        };
        core::iter::from_fn(step).flatten()
    }

    /// The first result of `find` among the connections from `next` on, oldest first. It runs under
    /// the lock, which is dropped between two. `next` is left at the one after.
    fn find_from<R>(
        &self,
        next: &mut PathId,
        find: impl Fn(&Owner<PathData<T>>) -> Option<R>,
    ) -> Option<R> {
        loop {
            let trees = self.trees.lock();
            let cursor = trees.by_id.cursor_lower_bound(next)?;
            let (id, (_, data)) = cursor.current();
            *next = id.successor();
            if let Some(found) = find(data) {
                return Some(found);
            }
        }
    }

    /// Whether a published path has `key`.
    pub(crate) fn contains(&self, key: ConnKey) -> bool {
        self.range(key, |other| *other == key).next().is_some()
    }

    /// Calls `action` on each published path from the local address `ip`.
    pub(crate) fn for_each_from(&self, ip: IpAddr, mut action: impl FnMut(&Path<T>)) {
        let paths = self.range(ConnKey::first_from(ip), |key| key.local.ip == ip);
        paths.for_each(|path| action(&path));
    }

    /// The oldest published path whose id is at least `first`.
    pub(crate) fn published_from(&self, mut first: PathId) -> Option<Path<T>> {
        self.find_from(&mut first, Path::if_published)
    }

    /// The published paths, oldest first. It sleeps.
    pub(crate) fn published(&self) -> Result<KVVec<Path<T>>> {
        let mut found = KVVec::new();
        let mut next = PathId::MIN;
        while let Some(path) = self.find_from(&mut next, Path::if_published) {
            found.push(path, GFP_KERNEL)?;
        }
        Ok(found)
    }

    /// Has [`PathTable::remove_freed`] look again. It may be called with interrupts off, which is how
    /// the core calls `conn_free`.
    pub(crate) fn note_freed(&self) {
        self.has_freed.store(true, Release);
    }

    /// Drops the data of the connections that the core has freed. It sleeps.
    pub(crate) fn remove_freed(&self) {
        if self.has_freed.xchg(false, Full) {
            let mut next = PathId::MIN;
            let if_freed = |data: &Owner<PathData<T>>| data.is_freed().then(|| data.id());
            while let Some(id) = self.find_from(&mut next, if_freed) {
                drop(self.remove(id));
            }
        }
    }

    fn remove(&self, id: PathId) -> Option<Owner<PathData<T>>> {
        let mut trees = self.trees.lock();
        let (key, data) = trees.by_id.remove(&id)?;
        trees.by_key.remove(&(key, id));
        Some(data)
    }

    /// Shuts each connection down, waits for each [`Path`], and has the core free them. It sleeps.
    ///
    /// # Safety
    ///
    /// `t_unloading` has returned true since before an RCU grace period, and no socket is left.
    pub(crate) unsafe fn destroy_all(&self) {
        let mut paths = core::mem::replace(&mut *self.trees.lock(), Trees::new()).by_id;
        for (_, data) in paths.values().filter(|(_, data)| !data.is_freed()) {
            // SAFETY: `data` is not freed, and the transport is unloading by our own requirement.
            unsafe { data.close() };
        }
        // One connection may hold the path of another, so all are closed before any is waited for.
        for (_, data) in paths.values_mut() {
            data.wait_until_unshared();
        }
        for (_, data) in paths.values().filter(|(_, data)| !data.is_freed()) {
            // SAFETY: `data` is not freed, and the loops above have closed it and waited for it.
            unsafe { data.destroy() };
        }
    }
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kunit_tests(rds_path_table)]
mod tests {
    use super::*;
    use crate::testing::{FakeConn, Unregistered};

    type Table = PathTable<Unregistered>;

    fn host(number: u8) -> Address {
        Address {
            ip: Ipv4Addr::new(10, 0, 0, number).into(),
            scope: 0,
        }
    }

    fn key(local: u8, remote: u8, tos: u8) -> ConnKey {
        ConnKey::new(host(local), host(remote), tos)
    }

    /// Returns the id and the transport data of the new connection.
    ///
    /// # Safety
    ///
    /// `conn` outlives `table`.
    unsafe fn add(
        table: &Table,
        conn: &FakeConn,
        key: ConnKey,
        is_published: bool,
    ) -> Result<(PathId, *mut c_void)> {
        // SAFETY: `table` takes `data`, and by our own requirement drops it before `conn`.
        let (data, path) = unsafe { conn.path() }?;
        if is_published {
            path.publish();
        }
        let added = (data.id(), data.transport_data());
        table.insert(key, data)?;
        Ok(added)
    }

    #[test]
    fn a_lookup_needs_the_whole_key_and_a_published_path() -> Result {
        let conn = FakeConn::new()?;
        let table = KBox::pin_init(Table::new(), GFP_KERNEL)?;
        // SAFETY: `conn` is dropped after `table`.
        let add = |key, is_published| unsafe { add(&table, &conn, key, is_published) };
        add(key(2, 5, 1), false)?;
        assert!(!table.contains(key(2, 5, 1)));
        add(key(2, 5, 1), true)?;
        assert!(table.contains(key(2, 5, 1)));
        for other in [key(1, 5, 1), key(2, 4, 1), key(2, 5, 0), key(2, 5, 2)] {
            assert!(!table.contains(other));
        }
        Ok(())
    }

    #[test]
    fn a_range_is_one_local_address_and_the_list_is_oldest_first() -> Result {
        let conn = FakeConn::new()?;
        let table = KBox::pin_init(Table::new(), GFP_KERNEL)?;
        // SAFETY: `conn` is dropped after `table`.
        let add = |key| unsafe { add(&table, &conn, key, true) }.map(|(id, _)| id);
        let ids = [
            add(key(3, 1, 0))?,
            add(key(2, 9, 0))?,
            add(key(1, 9, 0))?,
            add(key(2, 1, 0))?,
        ];
        let mut seen = KVec::with_capacity(ids.len(), GFP_KERNEL)?;
        table.for_each_from(host(2).ip, |path| _ = seen.push_within_capacity(path.id()));
        assert_eq!(seen.as_slice(), [ids[3], ids[1]]);
        assert!(table.published()?.iter().map(Path::id).eq(ids));
        Ok(())
    }

    #[test]
    fn the_loser_of_a_race_leaves_both_trees() -> Result {
        let conn = FakeConn::new()?;
        let table = KBox::pin_init(Table::new(), GFP_KERNEL)?;
        // SAFETY: `conn` is dropped after `table`.
        let add = |is_published| unsafe { add(&table, &conn, key(1, 2, 0), is_published) };
        let (_, loser) = add(false)?;
        let (winner, _) = add(true)?;
        // SAFETY: `loser` is the data of a connection in `table`, and no path of it is left.
        unsafe { PathData::<Unregistered>::set_freed(loser) };
        table.note_freed();
        table.remove_freed();
        let trees = table.trees.lock();
        let is_alone =
            trees.by_id.keys().eq([&winner]) && trees.by_key.keys().map(|(_, id)| id).eq([&winner]);
        drop(trees);
        assert!(is_alone);
        Ok(())
    }
}
