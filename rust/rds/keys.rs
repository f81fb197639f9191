// SPDX-License-Identifier: GPL-2.0

//! The R_Keys that the core holds.
//!
//! `__rds_rdma_map()` has a `BUG_ON` for a key that it holds already, and two devices can choose
//! the same one. So a transport can give the core only a [`Key`], of which there is one for each.

use kernel::prelude::*;
use kernel::rbtree::{Entry, RBTree, RBTreeNode, RBTreeNodeReservation};
use kernel::sync::Arc;
use kernel_ext::lock::BhLock;
use kernel_ext::new_bh_lock;

struct Set {
    held: RBTree<u32, ()>,
    spare: Option<RBTreeNodeReservation<u32, ()>>,
}

/// The keys of one [`Registration`](crate::Registration).
pub struct Keys(Arc<BhLock<Set>>);

impl Keys {
    pub(crate) fn new() -> Result<Self> {
        let set = Set {
            held: RBTree::new(),
            spare: None,
        };
        Arc::pin_init(new_bh_lock!(set, c"rds::keys"), GFP_KERNEL).map(Self)
    }

    /// Takes the sole right to `value`, or returns `None` if it is taken. It sleeps.
    pub fn claim(&self, value: u32) -> Result<Option<Key>> {
        let mut set = self.0.lock();
        let room = match set.spare.take() {
            Some(room) => room,
            None => {
                drop(set);
                let room = RBTreeNodeReservation::new(GFP_KERNEL)?;
                set = self.0.lock();
                room
            }
        };
        let Entry::Vacant(entry) = set.held.entry(value) else {
            return Ok(None);
        };
        entry.insert((), room);
        Ok(Some(Key {
            set: self.0.clone(),
            value,
        }))
    }

    /// The value of `key`, unless it is left from an earlier registration.
    pub(crate) fn value_of(&self, key: &Key) -> Option<u32> {
        Arc::ptr_eq(&self.0, &key.set).then_some(key.value)
    }
}

/// The sole right to an R_Key, until it is dropped.
pub struct Key {
    set: Arc<BhLock<Set>>,
    value: u32,
}

impl Drop for Key {
    fn drop(&mut self) {
        let mut set = self.set.lock();
        set.spare = set
            .held
            .remove_node(&self.value)
            .map(RBTreeNode::into_reservation);
    }
}
