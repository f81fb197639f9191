// SPDX-License-Identifier: GPL-2.0

//! The rkeys that the core holds.
//!
//! `__rds_rdma_map()` has a `BUG_ON` for an rkey that the socket holds already, and two devices can
//! choose the same one. So a transport can give the core only an [`Rkey`], and no two of those have
//! the same value.

use kernel::prelude::*;
use kernel::rbtree::{Entry, RBTree, RBTreeNode, RBTreeNodeReservation};
use kernel::sync::Arc;
use kernel_ext::lock::BhLock;
use kernel_ext::new_bh_lock;

struct Set {
    held: RBTree<u32, ()>,
    /// The node of the last rkey that was dropped, which saves the next claim an allocation.
    spare: Option<RBTreeNodeReservation<u32, ()>>,
}

/// The rkeys of one [`Registration`](crate::Registration).
pub struct RkeySet(Arc<BhLock<Set>>);

impl RkeySet {
    pub(crate) fn new() -> Result<Self> {
        let set = Set {
            held: RBTree::new(),
            spare: None,
        };
        Arc::pin_init(new_bh_lock!(set, c"rds::rkeys"), GFP_KERNEL).map(Self)
    }

    /// Takes the sole right to `value`, or returns `None` if it is taken. It sleeps.
    pub fn claim(&self, value: u32) -> Result<Option<Rkey>> {
        let mut set = self.0.lock();
        let node = match set.spare.take() {
            Some(node) => node,
            None => {
                drop(set);
                let node = RBTreeNodeReservation::new(GFP_KERNEL)?;
                set = self.0.lock();
                node
            }
        };
        let Entry::Vacant(entry) = set.held.entry(value) else {
            return Ok(None);
        };
        entry.insert((), node);
        Ok(Some(Rkey {
            set: self.0.clone(),
            value,
        }))
    }

    /// The value of `rkey`, unless it was claimed from another set.
    pub(crate) fn value_of(&self, rkey: &Rkey) -> Option<u32> {
        Arc::ptr_eq(&self.0, &rkey.set).then_some(rkey.value)
    }
}

/// The sole right to an rkey, until it is dropped.
pub struct Rkey {
    set: Arc<BhLock<Set>>,
    value: u32,
}

impl Drop for Rkey {
    fn drop(&mut self) {
        let mut set = self.set.lock();
        let node = set.held.remove_node(&self.value);
        set.spare = node.map(RBTreeNode::into_reservation);
    }
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kunit_tests(rds_rkey)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_taken_until_its_rkey_is_dropped() -> Result {
        let set = RkeySet::new()?;
        let first = set.claim(7)?;
        assert!(first.is_some());
        assert!(set.claim(7)?.is_none());
        assert!(set.claim(8)?.is_some());
        drop(first);
        assert!(set.claim(7)?.is_some());
        Ok(())
    }

    #[test]
    fn an_rkey_of_another_set_has_no_value() -> Result {
        let set = RkeySet::new()?;
        let rkey = set.claim(7)?.ok_or(EEXIST)?;
        assert_eq!(set.value_of(&rkey), Some(7));
        assert_eq!(RkeySet::new()?.value_of(&rkey), None);
        Ok(())
    }
}
