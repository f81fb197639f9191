// SPDX-License-Identifier: GPL-2.0

//! Who pays for a socket's memory.
//!
//! Wraps `mem_cgroup_sk_charge()`, through a `struct sock` that has no other use. C header:
//! `include/linux/memcontrol.h`.

use crate::Handle;
use core::ptr::NonNull;
use kernel::page::PAGE_SIZE;
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel_ext::user::User;

/// The kernel takes the size of a charge as an `int`.
const MAX_BYTES: usize = 1 << 30;

/// A user and a memory cgroup.
///
/// # Invariants
///
/// `raw` is from `ulp_account_alloc`, and only this value frees it.
struct Shared {
    raw: NonNull<sys::sock>,
    user: User,
    cgroup: u64,
}

// SAFETY: Any thread may free a sock.
unsafe impl Send for Shared {}
// SAFETY: A cgroup's counters are atomic, and nothing else of the sock is both written and used.
unsafe impl Sync for Shared {}

impl Drop for Shared {
    fn drop(&mut self) {
        // SAFETY: Only this value frees `raw` (type invariant).
        unsafe { sys::ulp_account_free(self.raw.as_ptr()) };
    }
}

/// Bytes that are charged to a task's memory cgroup, until they are given back or it is dropped.
/// Only making one sleeps.
///
/// # Invariants
///
/// `charged` is whole pages, at most [`MAX_BYTES`], and is what this value has charged.
pub struct Account {
    shared: Arc<Shared>,
    charged: usize,
}

impl Account {
    /// An account of the calling task, with nothing charged.
    pub fn current() -> Result<Self> {
        Self::new(None, User::current())
    }

    /// An account of `user`, and of the cgroup that pays for a socket's own memory.
    pub fn beside(socket: &Handle, user: User) -> Result<Self> {
        Self::new(Some(socket), user)
    }

    fn new(like: Option<&Handle>, user: User) -> Result<Self> {
        let mut cgroup = 0;
        let like = like.map_or(core::ptr::null_mut(), Handle::raw);
        // SAFETY: `like` is null, or a sock that its handle holds.
        let raw = NonNull::new(unsafe { sys::ulp_account_alloc(like) }).ok_or(ENOMEM)?;
        // SAFETY: `raw` is a live account, and the call writes only `cgroup`.
        unsafe { sys::ulp_account_limit(raw.as_ptr(), &mut cgroup) };
        // INVARIANT: `raw` is a new account.
        let shared = Shared { raw, user, cgroup };
        Ok(Self {
            shared: Arc::new(shared, GFP_KERNEL_ACCOUNT)?,
            charged: 0,
        })
    }

    /// Another account of the same user and cgroup, with nothing charged.
    pub fn sibling(&self) -> Self {
        Self {
            shared: self.shared.clone(),
            charged: 0,
        }
    }

    /// Its user.
    pub fn user(&self) -> User {
        self.shared.user
    }

    /// The id of the cgroup, its own or an ancestor, that had the lowest limit when it was made.
    pub fn cgroup(&self) -> u64 {
        self.shared.cgroup
    }

    /// The lowest `memory.max` or `memory.high` that applies to it now.
    pub fn limit(&self) -> usize {
        // SAFETY: `raw` is a live account (type invariant).
        unsafe { sys::ulp_account_limit(self.shared.raw.as_ptr(), &mut 0) }
    }

    /// Whether its cgroup has had trouble reclaiming memory in the last second.
    pub fn is_under_pressure(&self) -> bool {
        // SAFETY: `raw` is a live account (type invariant).
        unsafe { sys::ulp_account_is_under_pressure(self.shared.raw.as_ptr()) }
    }

    /// The bytes that are charged.
    #[inline]
    pub fn charged(&self) -> usize {
        self.charged
    }

    /// Charges or gives back, to have `bytes` rounded up to pages. Only an increase can fail. As
    /// with TCP's received data it can take the cgroup past [`Account::limit`], so ask that first.
    pub fn set_charged(&mut self, bytes: usize) -> Result {
        if bytes > MAX_BYTES {
            return Err(ENOBUFS);
        }
        let raw = self.shared.raw.as_ptr();
        let bytes = bytes.next_multiple_of(PAGE_SIZE);
        let change = bytes.abs_diff(self.charged) as c_int;
        if bytes < self.charged {
            // SAFETY: `raw` is a live account, to which at least this is charged (type invariants).
            unsafe { sys::ulp_account_uncharge(raw, change) };
        }
        // SAFETY: `raw` is a live account (type invariant).
        if bytes > self.charged && !unsafe { sys::ulp_account_charge(raw, change) } {
            return Err(ENOBUFS);
        }
        // INVARIANT: `bytes` is whole pages, within the maximum, and is now what is charged.
        self.charged = bytes;
        Ok(())
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        let _ = self.set_charged(0);
    }
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kunit_tests(socket_account)]
mod tests {
    use super::*;

    #[test]
    fn a_charge_is_whole_pages_and_a_refusal_changes_nothing() -> Result {
        let mut account = Account::current()?;
        for (bytes, pages) in [(1, 1), (2 * PAGE_SIZE + 1, 3), (0, 0), (PAGE_SIZE, 1)] {
            account.set_charged(bytes)?;
            assert_eq!(account.charged(), pages * PAGE_SIZE);
        }
        for bytes in [MAX_BYTES + 1, usize::MAX] {
            assert_eq!(account.set_charged(bytes), Err(ENOBUFS));
        }
        assert_eq!(account.charged(), PAGE_SIZE);
        Ok(())
    }

    #[test]
    fn a_sibling_starts_empty_and_outlives_the_first() -> Result {
        let mut first = Account::current()?;
        first.set_charged(PAGE_SIZE)?;
        let limit = first.limit();
        let sibling = first.sibling();
        drop(first);
        assert_eq!(sibling.charged(), 0);
        assert_eq!(sibling.limit(), limit);
        Ok(())
    }
}
