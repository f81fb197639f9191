// SPDX-License-Identifier: GPL-2.0

//! How many MRs of one size each user holds, so that none can take them all.

use kernel::prelude::*;
use kernel::rbtree::{RBTree, RBTreeNode, RBTreeNodeReservation};
use kernel::warn_on;
use kernel_ext::user::User;

/// The memory to enter a user in a [`Quota`] under a spinlock.
pub(super) type QuotaNode = RBTreeNodeReservation<u32, usize>;

pub(super) struct Quota {
    total: usize,
    /// Root has no limit, and no entry.
    by_user: RBTree<u32, usize>,
    /// That of the last user who gave everything back, which saves the next an allocation.
    spare: Option<QuotaNode>,
}

impl Quota {
    pub(super) fn new() -> Self {
        Self {
            total: 0,
            by_user: RBTree::new(),
            spare: None,
        }
    }

    pub(super) fn total(&self) -> usize {
        self.total
    }

    pub(super) fn needs_node(&self, user: User) -> bool {
        !user.is_root() && self.spare.is_none() && self.by_user.get(&user.id()).is_none()
    }

    /// Counts one more MR out of `max_mrs`. It fails with `EAGAIN` past the user's share. `node` must
    /// be given if [`Quota::needs_node`].
    pub(super) fn charge(&mut self, user: User, node: Option<QuotaNode>, max_mrs: usize) -> Result {
        let entry = self.by_user.get_mut(&user.id());
        let held = entry.as_deref().map_or(1, |held| held + 1);
        if !user.may_hold(held, self.total + 1, max_mrs) {
            return Err(EAGAIN);
        }
        match entry {
            Some(entry) => *entry = held,
            None if user.is_root() => {}
            None => {
                let node = node.or_else(|| self.spare.take()).ok_or(ENOMEM)?;
                self.by_user.insert(node.into_node(user.id(), held));
            }
        }
        self.total += 1;
        Ok(())
    }

    pub(super) fn uncharge(&mut self, user: User) {
        self.total -= 1;
        if user.is_root() {
            return;
        }
        match self.by_user.get_mut(&user.id()) {
            Some(held) if *held > 1 => *held -= 1,
            _ => {
                let removed = self.by_user.remove_node(&user.id());
                warn_on!(removed.is_none());
                self.spare = removed.map(RBTreeNode::into_reservation);
            }
        }
    }
}
