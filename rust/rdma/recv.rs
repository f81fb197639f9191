// SPDX-License-Identifier: GPL-2.0

//! The receive queue of a queue pair.

use crate::qp_status::{post_result, QpError};
use crate::queue_pair::{Half, SharedVerbs};
use crate::testing::Step;
use crate::{Device, Polled, Received, RecvBuffer, WcStatus};
use core::ptr;
use kernel::prelude::*;
use portable::ring::Ring;

/// # Invariants
///
/// The used slots of `order` hold buffers. The newest `staged` of them are not yet posted, and are
/// chained from `first` to `last`.
pub(crate) struct Buffers {
    order: Ring,
    slots: KVVec<Option<RecvBuffer>>,
    staged: usize,
    first: *mut sys::ib_recv_wr,
    last: *mut sys::ib_recv_wr,
    has_received: bool,
    failure: Option<WcStatus>,
}

// SAFETY: The pointers lead into buffers that it owns.
unsafe impl Send for Buffers {}

/// Holds the buffers that the device may write.
///
/// # Examples
///
/// ```
/// use kernel::prelude::*;
/// use rdma_ulp::{RecvBuffer, RecvQueue};
///
/// /// Fills it with buffers for a head of 16 bytes and 4 KiB of data.
/// pub fn fill(queue: &mut RecvQueue) -> Result {
///     while queue.held() < queue.capacity() {
///         queue.push(RecvBuffer::new(queue.device(), 16, 4096, GFP_KERNEL)?)?;
///     }
///     queue.post().map(drop).map_err(|_| EIO)
/// }
/// ```
pub struct RecvQueue(pub(crate) Half<Buffers>);

impl RecvQueue {
    pub(crate) fn new(verbs: &SharedVerbs, sizes: &sys::ib_qp_cap) -> Result<Self> {
        let capacity = sizes.max_recv_wr as usize;
        let mut slots = KVVec::with_capacity(capacity, GFP_KERNEL)?;
        for _ in 0..capacity {
            slots.push(None, GFP_KERNEL)?;
        }
        let buffers = Buffers {
            order: Ring::new(capacity),
            slots,
            staged: 0,
            first: ptr::null_mut(),
            last: ptr::null_mut(),
            has_received: false,
            failure: None,
        };
        Ok(Self(Half::new(buffers, verbs, |verbs| {
            &verbs.recv_remains
        })?))
    }

    /// Its device.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.0.verbs.device
    }

    /// The most buffers that it can hold.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.0.ring.order.capacity()
    }

    /// The buffers that it holds.
    #[inline]
    pub fn held(&self) -> usize {
        self.0.ring.order.used()
    }

    /// Takes a buffer for the next [`RecvQueue::post`]. It fails with `ENOSPC` if the queue is
    /// full, and with `EINVAL` if the buffer lacks a chunk or is another device's.
    #[inline]
    pub fn push(&mut self, buffer: RecvBuffer) -> Result {
        let ring = &mut **self.0.ring;
        let index = ring.order.next_free().ok_or(ENOSPC)?;
        let slot = ring.slots.get_mut(index).ok_or(ENOSPC)?;
        let Some(request) = slot.insert(buffer).request(index, &self.0.verbs.device) else {
            *slot = None;
            return Err(EINVAL);
        };
        match ring.staged {
            0 => ring.first = request,
            // SAFETY: By the invariant it is the request of a buffer that we hold, not yet posted.
            _ => unsafe { (*ring.last).next = request },
        }
        ring.last = request;
        ring.staged += 1;
        ring.order.push();
        Ok(())
    }

    /// Posts the buffers pushed since the last call, as one chain. Returns how many.
    ///
    /// An error is for good: closing the queue pair is all that is left.
    #[inline]
    pub fn post(&mut self) -> Result<usize, WcStatus> {
        let (ring, verbs) = (&mut **self.0.ring, &*self.0.verbs);
        let staged = core::mem::take(&mut ring.staged);
        if staged != 0 && ring.failure.is_none() {
            let mut refused = ptr::null();
            let posted = Step::Refill.check().and_then(|()| {
                // SAFETY: The queue pair is alive. The chain is of buffers that stay in the ring
                // until they complete or the queue pair is destroyed, however far the driver gets.
                post_result(unsafe {
                    (*verbs.device.raw()).ops.post_recv.ok_or(EINVAL)?(
                        verbs.raw(),
                        ring.first,
                        &mut refused,
                    )
                })
            });
            if let Err(error) = posted {
                ring.failure = Some(WcStatus::NotPosted);
                verbs.status.fail(QpError::Post(error));
            }
        }
        ring.failure.map_or(Ok(staged), Err)
    }

    /// Takes one batch of frames, in order.
    #[inline(always)]
    pub fn poll(&mut self, mut each: impl FnMut(Received)) -> Polled {
        let ring = &mut **self.0.ring;
        let verbs = &**self.0.verbs;
        let held = ring.order.used();
        let completions = verbs.recv_completions.poll(|completion| {
            let is_oldest = ring.order.oldest() == Some(completion.slot);
            let slot = ring
                .slots
                .get_mut(completion.slot)
                .filter(|_| is_oldest && completion.received.is_some());
            match (slot.and_then(Option::take), completion.received) {
                (Some(buffer), Some(len)) => {
                    ring.order.pop();
                    // SAFETY: This is its completion.
                    each(unsafe { Received::new(buffer, len) });
                }
                // The oldest buffer stays, so nothing after this is taken either.
                _ => {
                    let status = match completion.status {
                        WcStatus::Success => WcStatus::RemInvReqErr,
                        status => status,
                    };
                    if ring.failure.is_none() {
                        let vendor_err = completion.vendor_err;
                        verbs
                            .status
                            .fail(QpError::Completion { status, vendor_err });
                        ring.failure = Some(status);
                    }
                }
            }
        });
        if !ring.has_received && ring.order.used() != held {
            ring.has_received = true;
            verbs.status.first_receive();
        }
        Polled {
            completions,
            failure: ring.failure,
        }
    }
}
