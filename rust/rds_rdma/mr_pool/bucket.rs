// SPDX-License-Identifier: GPL-2.0

//! The MRs of one size class: how many there may be, and those that are free.

use super::mr::PoolMr;
use super::quota::{Quota, QuotaNode};
use super::size_class::SizeClass;
use kernel::page::PAGE_SIZE;
use kernel::prelude::*;
use kernel_ext::fifo::{Fifo, Node};
use kernel_ext::user::User;
use rdma_ulp::DeviceAttr;

/// Clean MRs beyond this many are deregistered.
const MAX_CLEAN: usize = 256;

/// How a bucket answers a request for an MR.
pub(super) enum Grant {
    /// A clean MR.
    Reuse(Node<PoolMr>),
    /// The only free MRs are dirty. The caller cleans one, and asks again.
    CleanFirst,
    /// The caller allocates one, which is already counted. It first destroys the one it `replaces`.
    Allocate { replaces: Option<Node<PoolMr>> },
}

pub(super) struct Bucket {
    class: SizeClass,
    max_pages: usize,
    /// Neither class may take all that the device has.
    device_share: usize,
    /// Its MRs, wherever they are.
    allocated: usize,
    quota: Quota,
    dirty_list: Fifo<PoolMr>,
    /// An MR is between the two lists. The pool cleans one at a time.
    is_cleaning: bool,
    clean_list: Fifo<PoolMr>,
}

impl Bucket {
    pub(super) fn new(class: SizeClass, attr: &DeviceAttr) -> Self {
        // A range that is not aligned touches one more page.
        let pages = class.max_bytes().div_ceil(PAGE_SIZE) + 1;
        Self {
            class,
            max_pages: pages.min(attr.max_fast_reg_page_list_len),
            device_share: attr.max_mr / 2,
            allocated: 0,
            quota: Quota::new(),
            dirty_list: Fifo::new(),
            is_cleaning: false,
            clean_list: Fifo::new(),
        }
    }

    /// The pages that each of its MRs has room for.
    pub(super) fn max_pages(&self) -> usize {
        self.max_pages
    }

    /// The operator may lower it below what is in use.
    pub(super) fn max_mrs(&self) -> usize {
        self.class.configured_mrs().min(self.device_share)
    }

    pub(super) fn charge(&mut self, user: User, node: Option<QuotaNode>) -> Result {
        self.quota.charge(user, node, self.max_mrs())
    }

    pub(super) fn quota(&mut self) -> &mut Quota {
        &mut self.quota
    }

    /// Returns `None` if every MR is in use. Unless `may_reuse`, it asks for a new MR.
    pub(super) fn grant(&mut self, may_reuse: bool) -> Option<Grant> {
        let is_full = self.allocated >= self.max_mrs();
        let mut replaces = None;
        if may_reuse || is_full {
            match self.clean_list.pop() {
                Some(mr) if may_reuse => return Some(Grant::Reuse(mr)),
                Some(mr) => replaces = Some(mr),
                None if self.is_cleaning || !self.dirty_list.is_empty() => {
                    return Some(Grant::CleanFirst)
                }
                None if is_full => return None,
                None => {}
            }
        }
        self.allocated += 1;
        Some(Grant::Allocate { replaces })
    }

    /// Stops counting an MR that has been destroyed, or was granted and could not be allocated.
    pub(super) fn forget_one(&mut self) {
        self.allocated -= 1;
    }

    /// An MR whose rkey is invalid.
    pub(super) fn pop_free(&mut self) -> Option<Node<PoolMr>> {
        self.clean_list.pop().or_else(|| self.dirty_list.pop())
    }

    pub(super) fn push_dirty(&mut self, mr: Node<PoolMr>) {
        self.dirty_list.push(mr);
    }

    /// The MR counts as free until [`Bucket::end_cleaning`].
    pub(super) fn pop_dirty(&mut self) -> Option<Node<PoolMr>> {
        self.is_cleaning = !self.dirty_list.is_empty();
        self.dirty_list.pop()
    }

    pub(super) fn end_cleaning(&mut self) {
        self.is_cleaning = false;
    }

    pub(super) fn wants_clean(&self) -> bool {
        self.clean_list.len() < MAX_CLEAN && self.allocated <= self.max_mrs()
    }

    pub(super) fn push_clean(&mut self, mr: Node<PoolMr>) {
        self.clean_list.push(mr);
    }
}
