// SPDX-License-Identifier: GPL-2.0

//! A REG_MR or LOCAL_INV work request, on its way through a send queue.

use super::mr::{PoolMr, WrKind};
use kernel_ext::fifo::Node;
use kernel_ext::memory::Memory;
use rdma_ulp::{FastRegMr, MrPermit};

/// A WR that a sender has taken from the pool, and must stage.
#[must_use]
pub(crate) struct MrWr {
    mr: FastRegMr,
    posted: PostedMrWr,
}

impl MrWr {
    /// `mr` has been taken out of `owner`.
    pub(super) fn new(mr: FastRegMr, owner: Node<PoolMr>) -> Self {
        Self {
            mr,
            posted: PostedMrWr(owner),
        }
    }

    pub(crate) fn is_unsignaled(&self) -> bool {
        self.posted.is_unsignaled()
    }

    /// `tag` wraps what must come back with the completion.
    pub(crate) fn stage<M: Memory, T>(
        self,
        permit: MrPermit<'_, M, T>,
        tag: impl FnOnce(PostedMrWr) -> T,
    ) {
        let Self { mr, posted } = self;
        match posted.0.wr_kind() {
            WrKind::Reg | WrKind::DeferredReg => permit.reg_mr(mr, tag(posted)),
            WrKind::LocalInv => permit.local_inv(mr, true, tag(posted)),
            WrKind::UnsignaledLocalInv => permit.local_inv(mr, false, tag(posted)),
        }
    }
}

/// A WR in a send queue. The sender returns it to the pool when it completes or is flushed.
pub(crate) struct PostedMrWr(Node<PoolMr>);

impl PostedMrWr {
    pub(crate) fn is_unsignaled(&self) -> bool {
        self.0.wr_kind() == WrKind::UnsignaledLocalInv
    }

    pub(super) fn into_mr(self) -> Node<PoolMr> {
        self.0
    }
}
