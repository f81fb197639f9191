// SPDX-License-Identifier: GPL-2.0

//! How many MRs of one size each user holds, so that none can take them all.

use kernel::prelude::*;
use kernel::rbtree::{RBTree, RBTreeNodeReservation};
use kernel::warn_on;
use kernel_ext::user::User;

/// A user, and the memory to enter that user in a [`Quota`] under a spinlock.
pub(super) struct QuotaRequest {
    user: User,
    /// `None` for root, who has no limit and no entry.
    node: Option<RBTreeNodeReservation<u32, usize>>,
}

impl QuotaRequest {
    /// It sleeps.
    pub(super) fn for_current_user() -> Result<Self> {
        let user = User::current();
        let node = if user.is_root() {
            None
        } else {
            Some(RBTreeNodeReservation::new(GFP_KERNEL)?)
        };
        Ok(Self { user, node })
    }
}

pub(super) struct Quota {
    total: usize,
    by_user: RBTree<u32, usize>,
}

impl Quota {
    pub(super) fn new() -> Self {
        Self {
            total: 0,
            by_user: RBTree::new(),
        }
    }

    /// Counts one more MR out of `max_mrs`. It fails with `EAGAIN` past the user's share.
    pub(super) fn charge(&mut self, request: QuotaRequest, max_mrs: usize) -> Result<User> {
        let QuotaRequest { user, node } = request;
        let held = self.by_user.get(&user.id()).map_or(1, |held| held + 1);
        if !user.may_hold(held, self.total + 1, max_mrs) {
            return Err(EAGAIN);
        }
        if let Some(node) = node {
            // This replaces the user's earlier count.
            self.by_user.insert(node.into_node(user.id(), held));
        }
        self.total += 1;
        Ok(user)
    }

    pub(super) fn uncharge(&mut self, user: User) {
        self.total -= 1;
        if user.is_root() {
            return;
        }
        match self.by_user.get_mut(&user.id()) {
            Some(held) if *held > 1 => *held -= 1,
            _ => {
                let removed = self.by_user.remove(&user.id());
                warn_on!(removed.is_none());
            }
        }
    }
}
