// SPDX-License-Identifier: GPL-2.0

//! One MR of the pool, and the pages that are mapped to it.

use super::size_class::SizeClass;
use kernel::prelude::*;
use kernel::warn_on;
use kernel_ext::fifo::Node;
use kernel_ext::memory;
use rdma_ulp::{Access, Coherence, Device, FastRegMr, WcStatus};
use rds::{MrPages, Rkey, RkeySet};

/// An rkey that the core holds is another device's, and each device has one for an index.
const MAX_KEY_STEPS: usize = 16;
/// A deferred REG_MR holds back all senders of its device. So one that fails every QP is given up.
const MAX_FLUSHES: u8 = 16;
/// A driver may also refuse a WR because its QP has just failed.
const MAX_REFUSALS: u8 = 2;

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
    has_first_rkey: bool,
    /// How often its deferred REG_MR has come back undone, for each cause.
    flushes: u8,
    refusals: u8,
    /// Of the pages at their last sync, if they are bounced.
    hash: Option<u64>,
    /// Its device has gone while it was lent.
    is_revoked: bool,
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
            has_first_rkey: true,
            flushes: 0,
            refusals: 0,
            hash: None,
            is_revoked: false,
        };
        Node::new(mr, GFP_KERNEL)
    }

    pub(super) fn class(&self) -> SizeClass {
        self.class
    }

    pub(super) fn id(&self) -> MrId {
        self.id
    }

    pub(super) fn has_first_rkey(&self) -> bool {
        self.has_first_rkey
    }

    /// Counts a deferred REG_MR that has not succeeded, and says whether to post it again.
    pub(super) fn may_repeat(&mut self, status: WcStatus) -> bool {
        let (count, limit) = match status {
            WcStatus::WrFlushErr => (&mut self.flushes, MAX_FLUSHES),
            WcStatus::NotPosted => (&mut self.refusals, MAX_REFUSALS),
            _ => return false,
        };
        *count = count.saturating_add(1);
        *count < limit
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

    /// Claims a fresh rkey for a clean MR. Returns `None` if the core holds each that it may have:
    /// unless it `may_step`, a new MR keeps its first. It sleeps.
    pub(super) fn claim_rkey(
        &mut self,
        rkeys: &RkeySet,
        may_step: impl Fn() -> bool,
    ) -> Result<Option<Rkey>> {
        let mut must_step = self.id != 0;
        for _ in 0..MAX_KEY_STEPS {
            if must_step {
                self.mr()?.inc_rkey()?;
                self.has_first_rkey = false;
            }
            let claimed = rkeys.claim(self.mr()?.remote().rkey)?;
            if claimed.is_some() || !may_step() {
                return Ok(claimed);
            }
            must_step = true;
        }
        Ok(None)
    }

    /// Maps `pages` to a clean MR. It sleeps.
    pub(super) fn map(&mut self, pages: &MrPages) -> Result {
        self.hash = self.hash_if_bounced(pages);
        // `get_mr` is not told what the peer may do.
        self.mr()?
            .map(pages.clone(), pages.bytes(), Access::ReadWrite)?;
        self.pages = Some(pages.clone());
        Ok(())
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
        let (Some(mr), Some(pages)) = (&self.mr, &self.pages) else {
            return;
        };
        // In this order, a write that races with the copy to the device shows as a change.
        if for_cpu {
            mr.sync_for_cpu();
        }
        self.hash = self.hash_if_bounced(pages);
        if !for_cpu {
            mr.sync_for_device();
        }
    }

    fn hash_if_bounced(&self, pages: &MrPages) -> Option<u64> {
        (self.mr.as_ref()?.coherence() == Coherence::Bounced).then(|| memory::hash(pages))
    }

    /// Shows the user what a peer has written silently or with an atomic, which the core never syncs.
    ///
    /// It keeps what the user has written since the last sync. The pages may have a new use, as the
    /// core tells of `RDS_FREE_MR` only when the last message with the cookie has gone.
    pub(super) fn sync_last_time(&self) {
        let (Some(mr), Some(pages)) = (&self.mr, &self.pages) else {
            return;
        };
        match mr.coherence() {
            Coherence::Coherent => return,
            Coherence::Bounced if self.hash.is_some_and(|hash| hash != memory::hash(pages)) => {
                return
            }
            Coherence::Bounced => {}
            Coherence::Cached => mr.sync_for_device(),
        }
        mr.sync_for_cpu();
    }

    pub(super) fn revoke(&mut self) {
        self.is_revoked = true;
    }

    /// Deregisters it, which needs no QP, and then unpins the pages. It sleeps.
    pub(super) fn deregister(self) {
        if self.is_revoked {
            self.sync_last_time();
        }
        if let Some(mr) = self.mr {
            mr.close();
        }
        if let Some(pages) = self.pages {
            pages.unpin();
        }
    }
}
