// SPDX-License-Identifier: GPL-2.0

//! How many of a pool's regions each user holds, so that none can take them all.

use kernel::prelude::*;
use kernel::rbtree::{RBTree, RBTreeNodeReservation};
use kernel_ext::user::User;

/// A user, and the memory to enter one in a [`Quota`] under a lock. Root is not entered.
pub(super) struct Applicant(pub(super) User, Option<RBTreeNodeReservation<u32, usize>>);

impl Applicant {
    pub(super) fn current() -> Result<Self> {
        let user = User::current();
        let room = (!user.is_root()).then(|| RBTreeNodeReservation::new(GFP_KERNEL));
        Ok(Self(user, room.transpose()?))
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

    /// Counts one more region of a pool of `limit`. It fails with `EAGAIN` past the user's share.
    pub(super) fn charge(&mut self, Applicant(user, room): Applicant, limit: usize) -> Result {
        let held = self.by_user.get_mut(&user.id());
        let own = held.as_deref().map_or(1, |held| held + 1);
        if !user.may_hold(own, self.total + 1, limit) {
            return Err(EAGAIN);
        }
        match (held, room) {
            (_, None) => {}
            (Some(held), _) => *held = own,
            (None, Some(room)) => _ = self.by_user.insert(room.into_node(user.id(), own)),
        }
        self.total += 1;
        Ok(())
    }

    pub(super) fn uncharge(&mut self, user: User) {
        self.total -= 1;
        if let Some(held) = self.by_user.get_mut(&user.id()).filter(|_| !user.is_root()) {
            *held -= 1;
            if *held == 0 {
                self.by_user.remove(&user.id());
            }
        }
    }
}
