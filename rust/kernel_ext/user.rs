// SPDX-License-Identifier: GPL-2.0

//! The user who is charged for something, and one user's share of a limit.

/// The user that a task acts for.
#[derive(Clone, Copy)]
pub struct User {
    id: u32,
    is_root: bool,
}

impl User {
    /// The user of the calling task.
    pub fn current() -> Self {
        let mut is_root = false;
        // SAFETY: `ulp_current_user` writes only `is_root`.
        let id = unsafe { sys::ulp_current_user(&mut is_root) };
        Self { id, is_root }
    }

    /// The id. All the ids of a user namespace count as the ordinary user who made it.
    pub fn id(self) -> u32 {
        self.id
    }

    /// Whether it is the host's root.
    pub fn is_root(self) -> bool {
        self.is_root
    }

    /// Whether this user may hold `own`, when all users together would then hold `total` of `limit`.
    ///
    /// An ordinary user may hold at most seven times what would stay free, so some is always left
    /// for the next user. Only root may use the last 1/32.
    pub fn may_hold(self, own: usize, total: usize, limit: usize) -> bool {
        limit.checked_sub(total).is_some_and(|left| {
            self.is_root || (left >= limit / 32 && own <= left.saturating_mul(7))
        })
    }
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kernel::macros::kunit_tests(ext_user)]
mod tests {
    use super::*;

    #[test]
    fn a_user_leaves_a_share_for_the_next_and_root_has_the_last() {
        let user = User {
            id: 1000,
            is_root: false,
        };
        assert!(user.may_hold(2800, 2800, 3200));
        assert!(!user.may_hold(2801, 2801, 3200));
        assert!(user.may_hold(1, 3100, 3200));
        assert!(!user.may_hold(1, 3101, 3200));
        let root = User::current();
        assert!(root.may_hold(3200, 3200, 3200));
        assert!(!root.may_hold(1, 3201, 3200));
    }
}
