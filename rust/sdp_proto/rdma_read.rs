// SPDX-License-Identifier: GPL-2.0

//! The sink's RDMA read, from the buffer of a SrcAvail into a reader's pages.

use crate::reason::BrokenInvariant;

/// `R` is the WR, which holds the reader's pages.
pub(crate) struct RdmaRead<R> {
    /// The WR, until the send queue has room for it.
    unposted: Option<R>,
    len: usize,
    step: Step,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    Idle,
    Pending,
    Succeeded,
}

impl<R> RdmaRead<R> {
    pub(crate) fn new() -> Self {
        Self {
            unposted: None,
            len: 0,
            step: Step::Idle,
        }
    }

    pub(crate) fn start(&mut self, read: R, len: usize) {
        self.len = len;
        self.unposted = Some(read);
        self.step = Step::Pending;
    }

    #[inline]
    pub(crate) fn next_wr(&mut self) -> Option<R> {
        // Look first: this runs for every frame sent, and `take` alone would copy the whole WR.
        self.unposted.as_ref()?;
        self.unposted.take()
    }

    /// Whether the device may still write to the reader's pages.
    pub(crate) fn is_pending(&self) -> bool {
        self.step == Step::Pending
    }

    pub(crate) fn completed(&mut self) -> Result<(), BrokenInvariant> {
        if self.step != Step::Pending {
            return Err(BrokenInvariant);
        }
        self.step = Step::Succeeded;
        Ok(())
    }

    /// Gives up a pending read, once the QP is gone.
    pub(crate) fn qp_destroyed(&mut self) {
        if self.is_pending() {
            *self = Self::new();
        }
    }

    /// Makes ready for the next read. Returns the length of this one, if it has succeeded.
    pub(crate) fn finish(&mut self) -> Option<usize> {
        let Self { len, step, .. } = core::mem::replace(self, Self::new());
        (step == Step::Succeeded).then_some(len)
    }
}
