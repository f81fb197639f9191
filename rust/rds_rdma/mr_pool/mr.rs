// SPDX-License-Identifier: GPL-2.0

//! One MR of the pool, and the pages that are mapped to it.

use super::size_class::SizeClass;
use kernel::prelude::*;
use kernel::warn_on;
use kernel_ext::fifo::Node;
use rdma_ulp::{Access, Device, FastRegMr};
use rds::{MrPages, Rkey, RkeySet};

/// Names one registration in the pool's table. None is used twice.
pub(super) type MrId = u64;

/// The WR that an MR waits for, or had last.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum WrKind {
    /// A REG_MR for which the user waits. If it is flushed, the user takes another MR.
    Reg,
    /// A REG_MR whose rkey the user already has. If it is flushed, it is posted on the next QP.
    DeferredReg,
    /// A signaled LOCAL_INV.
    LocalInv,
    /// A LOCAL_INV that the completion of any later WR retires.
    UnsignaledLocalInv,
}

/// It lives in a [`Node`], so that no move from one list to another can fail.
pub(super) struct PoolMr {
    /// `None` while a send queue has it.
    mr: Option<FastRegMr>,
    /// A second reference to the MR's memory. Only [`MrPages::unpin`] unpins without a worker.
    pages: Option<MrPages>,
    class: SizeClass,
    wr_kind: WrKind,
    /// Its latest registration, or 0.
    id: MrId,
}

impl PoolMr {
    /// It sleeps.
    pub(super) fn new(device: &Device, class: SizeClass, max_pages: usize) -> Result<Node<Self>> {
        let mr = Self {
            mr: Some(FastRegMr::new(device, max_pages)?),
            pages: None,
            class,
            wr_kind: WrKind::Reg,
            id: 0,
        };
        Node::new(mr, GFP_KERNEL)
    }

    pub(super) fn class(&self) -> SizeClass {
        self.class
    }

    pub(super) fn id(&self) -> MrId {
        self.id
    }

    /// Whether it has had an entry in the table, and so has used its first rkey.
    pub(super) fn is_reused(&self) -> bool {
        self.id != 0
    }

    pub(super) fn set_id(&mut self, id: MrId) {
        self.id = id;
    }

    pub(super) fn wr_kind(&self) -> WrKind {
        self.wr_kind
    }

    pub(super) fn set_wr_kind(&mut self, kind: WrKind) {
        self.wr_kind = kind;
    }

    /// Takes out the MR, for a send queue.
    pub(super) fn take(&mut self) -> Option<FastRegMr> {
        warn_on!(self.mr.is_none());
        self.mr.take()
    }

    /// Puts back what a completion has returned. Returns whether that was the MR.
    pub(super) fn put_back(&mut self, mr: Option<FastRegMr>) -> bool {
        self.mr = mr;
        !warn_on!(self.mr.is_none())
    }

    fn mr(&mut self) -> Result<&mut FastRegMr> {
        warn_on!(self.mr.is_none());
        self.mr.as_mut().ok_or(EINVAL)
    }

    /// Maps `pages` to a clean MR under a fresh rkey. Returns `None` if the core holds that rkey.
    /// It sleeps.
    pub(super) fn map(&mut self, pages: &MrPages, rkeys: &RkeySet) -> Result<Option<Rkey>> {
        let is_reused = self.is_reused();
        let mr = self.mr()?;
        if is_reused {
            mr.inc_rkey()?;
        }
        let Some(rkey) = rkeys.claim(mr.remote().rkey)? else {
            return Ok(None);
        };
        // `get_mr` is not told what the peer may do.
        mr.map(pages.clone(), pages.bytes(), Access::ReadWrite)?;
        self.pages = Some(pages.clone());
        Ok(Some(rkey))
    }

    /// Unpins the pages. It sleeps, and fails if the rkey may be valid.
    pub(super) fn unmap(&mut self) -> Result {
        self.mr()?.unmap()?;
        if let Some(pages) = self.pages.take() {
            pages.unpin();
        }
        Ok(())
    }

    pub(super) fn sync(&mut self, for_cpu: bool) {
        let Ok(mr) = self.mr() else { return };
        if for_cpu {
            mr.sync_for_cpu();
        } else {
            mr.sync_for_device();
        }
    }

    /// Deregisters it, which needs no QP, and then unpins the pages. It sleeps.
    pub(super) fn deregister(self) {
        if let Some(mr) = self.mr {
            mr.close();
        }
        if let Some(pages) = self.pages {
            pages.unpin();
        }
    }
}
