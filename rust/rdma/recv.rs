// SPDX-License-Identifier: GPL-2.0

//! The receive queue of a QP. Wraps `ib_post_recv()`.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use crate::device::Device;
use crate::qp::{SharedQp, Side};
use crate::qp_status::{QpError, QpStatus};
use crate::recv_buffer::{Received, RecvBuffer};
use crate::testing::Step;
use crate::verbs;
use crate::wc::{Wc, WcStatus};
use crate::work_queue::WorkQueue;
use core::ptr;
use kernel::prelude::*;
use kernel::warn_on;
use portable::poll::Polled;
use portable::ring::Ring;

/// # Invariants
///
/// The used slots of `order` hold buffers, and a buffer's `wr_id` is its slot. The newest `staged`
/// of them are not yet posted, and their WRs are chained from `first` to `last`.
struct RecvRing {
    order: Ring,
    slots: KVVec<Option<RecvBuffer>>,
    staged: usize,
    first: *mut sys::ib_recv_wr,
    last: *mut sys::ib_recv_wr,
    has_received: bool,
    failure: Option<WcStatus>,
}

// SAFETY: `first` and `last` point into buffers that the ring owns.
unsafe impl Send for RecvRing {}

impl RecvRing {
    /// Takes the buffer that `wc` completes, with the length of its SEND.
    #[inline(always)]
    fn complete(&mut self, wc: &Wc) -> Option<(RecvBuffer, usize)> {
        let len = wc.byte_len?;
        if self.order.oldest() != Some(wc.wr_id) {
            return None;
        }
        let buffer = self.slots.get_mut(wc.wr_id)?.take()?;
        self.order.pop();
        Some((buffer, len))
    }

    /// Takes a WC that completed no buffer. The oldest buffer stays, so no later WC completes one.
    #[cold]
    fn fail(&mut self, wc: Wc, qp_status: &QpStatus) {
        if self.failure.is_some() {
            return;
        }
        // A receive queue completes in order, so a SEND is always for the oldest buffer.
        warn_on!(wc.byte_len.is_some());
        let status = match wc.status {
            // The peer has used up a receive with an RDMA WRITE that had immediate data.
            WcStatus::Success => WcStatus::RemInvReqErr,
            status => status,
        };
        self.failure = Some(status);
        let vendor_err = wc.vendor_err;
        qp_status.fail(QpError::Completion { status, vendor_err });
    }
}

/// The receive queue of a QP. It owns the buffers that the device may write.
///
/// [Push](RecvQueue::push) buffers and [post](RecvQueue::post) them before the peer can send. Each
/// SEND of the peer fills the oldest one, which [`RecvQueue::poll`] then gives back. On iWARP a SEND
/// that finds no buffer ends the connection, so a protocol needs credits there.
///
/// # Examples
///
/// ```
/// use kernel::prelude::*;
/// use rdma_ulp::{RecvBuffer, RecvQueue};
///
/// /// Fills the queue with buffers for a head of 16 bytes and 4 KiB of data.
/// pub fn fill(queue: &mut RecvQueue) -> Result {
///     while queue.held() < queue.capacity() {
///         queue.push(RecvBuffer::new(queue.device(), 16, 4096, GFP_KERNEL)?)?;
///     }
///     queue.post()?;
///     Ok(())
/// }
/// ```
#[doc(alias = "RQ")]
pub struct RecvQueue(WorkQueue<RecvRing>);

impl RecvQueue {
    pub(crate) fn new(qp: &SharedQp, cap: &sys::ib_qp_cap) -> Result<Self> {
        let capacity = cap.max_recv_wr as usize;
        let mut slots = KVVec::with_capacity(capacity, GFP_KERNEL)?;
        for _ in 0..capacity {
            slots.push(None, GFP_KERNEL)?;
        }
        // INVARIANT: No slot is used, and nothing is staged.
        let ring = RecvRing {
            order: Ring::new(capacity),
            slots,
            staged: 0,
            first: ptr::null_mut(),
            last: ptr::null_mut(),
            has_received: false,
            failure: None,
        };
        Ok(Self(WorkQueue::new(ring, qp, Side::Recv)?))
    }

    pub(crate) fn belongs_to(&self, qp: &SharedQp) -> bool {
        self.0.belongs_to(qp)
    }

    /// The QP's device.
    #[inline]
    pub fn device(&self) -> &Device {
        self.0.qp().device()
    }

    /// Runs the receive poller soon, as a completion would. It restarts a poller that has returned
    /// [`Next::Stop`](crate::Next::Stop) because it could not go on for a while.
    pub fn schedule_poller(&self) {
        self.0.qp().recv_cq().schedule_poller();
    }

    /// The most buffers that the queue can hold.
    #[doc(alias = "max_recv_wr")]
    #[inline]
    pub fn capacity(&self) -> usize {
        self.0.ring().order.capacity()
    }

    /// The buffers that the queue holds, whether posted or only pushed.
    #[inline]
    pub fn held(&self) -> usize {
        self.0.ring().order.used()
    }

    /// Takes a buffer for the next [`RecvQueue::post`].
    ///
    /// It fails with `ENOSPC` if the queue is full, and with `EINVAL` if the buffer lacks a chunk or
    /// is another device's. The buffer is then dropped.
    #[inline]
    pub fn push(&mut self, buffer: RecvBuffer) -> Result {
        let (ring, qp) = self.0.ring_and_qp();
        let index = ring.order.next_free().ok_or(ENOSPC)?;
        let slot = ring.slots.get_mut(index).ok_or(ENOSPC)?;
        let Some(wr) = slot.insert(buffer).wr(index, qp.device()) else {
            *slot = None;
            return Err(EINVAL);
        };
        if ring.staged == 0 {
            ring.first = wr;
        } else {
            // SAFETY: `ring.last` is the WR of a buffer that the ring owns and has not posted (type
            // invariant).
            unsafe { (*ring.last).next = wr };
        }
        // INVARIANT: The new slot holds the buffer, whose WR now ends the chain.
        ring.last = wr;
        ring.staged += 1;
        ring.order.push();
        Ok(())
    }

    /// Posts the buffers that were pushed since the last call, as one chain. Returns how many.
    ///
    /// An error is for good: all that is left then is to close the QP.
    #[doc(alias = "ib_post_recv")]
    #[inline]
    pub fn post(&mut self) -> Result<usize, WcStatus> {
        let (ring, qp) = self.0.ring_and_qp();
        let staged = core::mem::take(&mut ring.staged);
        if staged != 0 && ring.failure.is_none() {
            let posted = Step::Refill.check().and_then(|()| {
                // SAFETY: The QP is live while the queue is. `ring.first` starts the chain of the
                // staged buffers (type invariant), which stay in the ring until they complete or the
                // QP is destroyed, however many of them the driver takes.
                unsafe { verbs::ib_post_recv(qp.device().raw(), qp.raw(), ring.first) }
            });
            if let Err(error) = posted {
                ring.failure = Some(WcStatus::NotPosted);
                qp.status().fail(QpError::Post(error));
            }
        }
        match ring.failure {
            None => Ok(staged),
            Some(status) => Err(status),
        }
    }

    /// Takes one batch of WCs, and gives `each` the SENDs that have arrived, in order.
    #[doc(alias = "ib_poll_cq")]
    #[inline(always)]
    pub fn poll(&mut self, mut each: impl FnMut(Received)) -> Polled<WcStatus> {
        let (ring, qp) = self.0.ring_and_qp();
        let held = ring.order.used();
        let completions = qp.recv_cq().poll(|wc| match ring.complete(&wc) {
            // SAFETY: `wc` is from this queue's CQ, and completes `buffer` with `len` bytes.
            Some((buffer, len)) => each(unsafe { Received::new(buffer, len) }),
            None => ring.fail(wc, qp.status()),
        });
        if !ring.has_received && ring.order.used() != held {
            ring.has_received = true;
            qp.status().first_receive();
        }
        Polled::new(completions, ring.failure)
    }
}
