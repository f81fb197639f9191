// SPDX-License-Identifier: GPL-2.0

//! What a send queue and a receive queue are both made of: a ring of WRs, and a share of the QP.

use crate::qp::{QpInner, SharedQp, Side};
use core::mem::ManuallyDrop;
use core::ptr;
use kernel::prelude::*;
use kernel::sync::Arc;

/// Dropping it parks the ring with the QP, so the ring always outlives the QP.
pub(crate) struct WorkQueue<R: Send + 'static> {
    ring: ManuallyDrop<KBox<R>>,
    qp: SharedQp,
    side: Side,
}

impl<R: Send + 'static> WorkQueue<R> {
    pub(crate) fn new(ring: R, qp: &SharedQp, side: Side) -> Result<Self> {
        Ok(Self {
            ring: ManuallyDrop::new(KBox::new(ring, GFP_KERNEL)?),
            qp: qp.clone(),
            side,
        })
    }

    #[inline(always)]
    pub(crate) fn ring(&self) -> &R {
        &self.ring
    }

    #[inline(always)]
    pub(crate) fn ring_mut(&mut self) -> &mut R {
        &mut self.ring
    }

    #[inline(always)]
    pub(crate) fn qp(&self) -> &QpInner {
        &self.qp
    }

    #[inline(always)]
    pub(crate) fn ring_and_qp(&mut self) -> (&mut R, &QpInner) {
        (&mut self.ring, &self.qp)
    }

    pub(crate) fn belongs_to(&self, qp: &SharedQp) -> bool {
        Arc::ptr_eq(&self.qp, qp)
    }

    /// Gives up the share of the QP, and keeps the ring. That must not be dropped until the device
    /// has let go of its buffers.
    pub(crate) fn into_ring(self) -> ManuallyDrop<KBox<R>> {
        let this = ManuallyDrop::new(self);
        // SAFETY: `this` is never dropped, and `qp` is moved out of it once.
        drop(unsafe { ptr::read(&this.qp) });
        // SAFETY: `this` is never dropped, and `ring` is moved out of it once.
        unsafe { ptr::read(&this.ring) }
    }
}

impl<R: Send + 'static> Drop for WorkQueue<R> {
    fn drop(&mut self) {
        // SAFETY: `self.ring` is not used again.
        let ring = unsafe { ManuallyDrop::take(&mut self.ring) };
        self.qp.park(self.side, ring);
    }
}
