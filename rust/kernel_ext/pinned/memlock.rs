// SPDX-License-Identifier: GPL-2.0

//! Charges pinned pages to `RLIMIT_MEMLOCK`.
//!
//! The count is the user's (`user_struct::locked_vm`, as for io_uring and `MSG_ZEROCOPY`). A count
//! for each process would start again at every `fork` and `exec`, while the socket keeps the pages.
//! They also show in the process's `VmPin`.

use core::mem::MaybeUninit;
use kernel::error::to_result;
use kernel::prelude::*;

/// Pages that are charged to a user, until it is dropped. It may outlive the process, and must be
/// dropped where sleeping is allowed.
///
/// # Invariants
///
/// `ulp_memlock_charge` has filled the field, and only this value undoes that.
pub(super) struct Charge(sys::ulp_memlock);

// SAFETY: It holds counted references to a user and an `mm_struct`, which any task may put.
unsafe impl Send for Charge {}
// SAFETY: A shared one gives access to nothing.
unsafe impl Sync for Charge {}

impl Charge {
    /// Charges the calling task's user. It fails with `ENOMEM` past the task's limit.
    pub(super) fn new(pages: usize) -> Result<Self> {
        let mut raw = MaybeUninit::uninit();
        // SAFETY: `raw` is valid for writing.
        to_result(unsafe { sys::ulp_memlock_charge(raw.as_mut_ptr(), pages) })?;
        // SAFETY: The call has succeeded, so it has written every field.
        Ok(Self(unsafe { raw.assume_init() }))
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        // SAFETY: `self.0` is a charge that has not been undone (type invariant).
        unsafe { sys::ulp_memlock_uncharge(&self.0) };
    }
}
