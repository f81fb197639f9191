// SPDX-License-Identifier: GPL-2.0

//! A pooled region, and what a link is to do with it.

use super::pool::Size;
use kernel::prelude::*;
use kernel_ext::fifo::Node;
use kernel_ext::memory::Memory;
use rdma_ulp::{FastRegMr, SendPermit};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Aim {
    /// Start the key. Its user waits, and takes another region if this is cut short.
    Register,
    /// Start a key that its user already has, however many links that takes.
    KeepPromise,
    Invalidate,
    /// Nobody waits, so the next completion of any request will do.
    InvalidateQuietly,
}

pub(super) struct Task {
    /// `None` while a send queue has it.
    pub(super) region: Option<FastRegMr>,
    pub(super) size: Size,
    pub(super) aim: Aim,
    /// Its entry in the ledger.
    pub(super) id: u64,
}

/// It is boxed once, so that no later move can fail.
pub(crate) struct Errand(pub(super) Node<Task>);

impl Errand {
    pub(super) fn new(region: FastRegMr, size: Size) -> Result<Self> {
        Node::new(
            Task {
                region: Some(region),
                size,
                aim: Aim::Register,
                id: 0,
            },
            GFP_KERNEL,
        )
        .map(Self)
    }

    pub(super) fn region(&mut self) -> Result<&mut FastRegMr> {
        self.0.region.as_mut().ok_or(EINVAL)
    }

    pub(crate) fn is_quiet(&self) -> bool {
        self.0.aim == Aim::InvalidateQuietly
    }

    pub(crate) fn stage<M: Memory, T>(
        mut self,
        room: SendPermit<'_, M, T>,
        tag: impl FnOnce(Self) -> T,
    ) {
        match (self.0.region.take(), self.0.aim) {
            (Some(region), Aim::Invalidate) => room.local_inv(region, true, tag(self)),
            (Some(region), Aim::InvalidateQuietly) => room.local_inv(region, false, tag(self)),
            (Some(region), Aim::Register | Aim::KeepPromise) => room.reg_mr(region, tag(self)),
            (None, _) => {}
        }
    }
}
