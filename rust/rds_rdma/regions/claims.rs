// SPDX-License-Identifier: GPL-2.0

//! The keys that the core holds. It panics if it is given one of them again, which another device,
//! or the same one added back, could otherwise do.

use kernel::prelude::*;
use kernel::rbtree::{Entry, RBTree, RBTreeNode, RBTreeNodeReservation};
use kernel::sync::Arc;
use kernel_ext::lock::BhLock;
use kernel_ext::new_bh_lock;

struct Keys {
    held: RBTree<u32, ()>,
    spare: Option<RBTreeNodeReservation<u32, ()>>,
}

#[pin_data]
pub(crate) struct Claims {
    #[pin]
    keys: BhLock<Keys>,
}

impl Claims {
    pub(crate) fn new() -> Result<Arc<Self>> {
        Arc::pin_init(
            pin_init!(Self { keys <- new_bh_lock!(Keys { held: RBTree::new(), spare: None }, c"rds_rdma::claims") }),
            GFP_KERNEL,
        )
    }
}

/// The sole right to a key.
pub(super) struct Claim {
    claims: Arc<Claims>,
    key: u32,
}

impl Claim {
    /// `None` if the key is taken.
    pub(super) fn new(claims: &Arc<Claims>, key: u32) -> Result<Option<Self>> {
        let mut keys = claims.keys.lock();
        let room = match keys.spare.take() {
            Some(room) => room,
            None => {
                drop(keys);
                let room = RBTreeNodeReservation::new(GFP_KERNEL)?;
                keys = claims.keys.lock();
                room
            }
        };
        let Entry::Vacant(entry) = keys.held.entry(key) else {
            return Ok(None);
        };
        entry.insert((), room);
        Ok(Some(Self {
            claims: claims.clone(),
            key,
        }))
    }

    pub(super) fn key(&self) -> u32 {
        self.key
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut keys = self.claims.keys.lock();
        keys.spare = keys
            .held
            .remove_node(&self.key)
            .map(RBTreeNode::into_reservation);
    }
}
