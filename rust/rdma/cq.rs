// SPDX-License-Identifier: GPL-2.0

//! A completion queue (CQ), and the loop of its poller.
//!
//! Wraps `struct ib_cq` and `struct ib_wc`.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)
//!
//! # Why not `ib_alloc_cq()`
//!
//! Most kernel users let the core poll, through `ib_alloc_cq()`. This layer calls `ib_create_cq()`
//! and polls by itself, for two reasons:
//!
//! - The core calls one function for each WC, and does not say where a batch ends. A protocol would
//!   take its lock, refill its receives and send its acks for each WC, and not once for a batch.
//! - The core always arms with `IB_CQ_NEXT_COMP`. [`Next::WaitForSolicited`] lets a receiver sleep
//!   through all SENDs of a burst but the last.
//!
//! The price is the core's CQ pools, its tracepoints, and its dynamic interrupt moderation (DIM),
//! which only its own poller drives.

use crate::device::Device;
use crate::testing::{Object, Step};
use crate::verbs;
use crate::wc::Wc;
use core::mem::MaybeUninit;
use core::ptr;
use kernel::error::from_err_ptr;
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel_ext::job::Trigger;
use portable::poll::{Next, BATCH};

/// The batches that a poller takes before it lets other work run.
const BUDGET: usize = 16;

/// Its QP must be destroyed before it is dropped.
///
/// # Invariants
///
/// `raw` is a live CQ on `device` that only this value destroys. Its context is `poller`.
pub(crate) struct Cq {
    raw: *mut sys::ib_cq,
    poller: Arc<Trigger>,
    device: Device,
}

// SAFETY: `raw` may be used and destroyed from any thread.
unsafe impl Send for Cq {}
// SAFETY: Drivers lock `raw` while they poll or arm it.
unsafe impl Sync for Cq {}

impl Cq {
    /// `len` must cover every WR that its queue can hold, so that it never overflows.
    pub(crate) fn new(
        device: &Device,
        len: usize,
        vector: u32,
        poller: &Arc<Trigger>,
    ) -> Result<Self> {
        let cq = Self::create(device, len.max(1), vector, poller)?;
        // SAFETY: `cq.raw` is a live CQ (type invariant), and is never resized.
        if unsafe { (*cq.raw).cqe } as usize >= len {
            return Ok(cq);
        }
        // hns makes a CQ of a power of two, and then has one entry fewer.
        drop(cq);
        Self::create(device, len + 1, vector, poller)
    }

    fn create(device: &Device, len: usize, vector: u32, poller: &Arc<Trigger>) -> Result<Self> {
        Step::Connect.check()?;
        let attr = sys::ib_cq_init_attr {
            cqe: len.try_into()?,
            comp_vector: vector,
            flags: 0,
        };
        let handler: sys::ib_comp_handler = Some(Self::comp_handler);
        let context = Arc::as_ptr(poller).cast_mut().cast();
        let name = device.client_name();
        // It has no event handler, since the only event of a CQ is an overflow.
        // SAFETY: A `Device` is registered. `context` is what `handler` expects, and the result
        // holds it for as long as the CQ exists.
        let raw = unsafe { sys::__ib_create_cq(device.raw(), handler, None, context, &attr, name) };
        let raw = from_err_ptr(raw)?;
        Object::Cq.count(1);
        // INVARIANT: `raw` is new, and was given `poller` as its context.
        Ok(Self {
            raw,
            poller: poller.clone(),
            device: device.clone(),
        })
    }

    /// Drivers call this with their locks held and interrupts off, so it only schedules.
    ///
    /// # Safety
    ///
    /// `context` is that of a live [`Cq`].
    unsafe extern "C" fn comp_handler(_: *mut sys::ib_cq, context: *mut c_void) {
        // SAFETY: `context` is the `Trigger` that the `Cq` holds (type invariant).
        unsafe { &*context.cast::<Trigger>() }.schedule();
    }

    pub(crate) fn raw(&self) -> *mut sys::ib_cq {
        self.raw
    }

    /// Takes one batch. Returns how many WCs it had. An error of the driver may have lost some, and
    /// counts as a WC that fails the queue.
    #[inline(always)]
    pub(crate) fn poll(&self, mut each: impl FnMut(Wc)) -> usize {
        let mut batch = [const { MaybeUninit::<sys::ib_wc>::uninit() }; BATCH];
        let wcs = batch.as_mut_ptr().cast();
        // SAFETY: `self.raw` is a live CQ on `self.device` (type invariant), and `wcs` has room for
        // `BATCH` entries.
        let taken = unsafe { verbs::ib_poll_cq(self.device.raw(), self.raw, BATCH, wcs) };
        for index in 0..taken.unwrap_or(1) {
            // One call of `each`, so that it is inlined once.
            each(match (taken, batch.get(index)) {
                // SAFETY: The driver has filled in the first `taken` entries.
                (Ok(_), Some(wc)) => unsafe { Wc::from_raw(wc.as_ptr()) },
                _ => Wc::FAILED_POLL,
            });
        }
        taken.unwrap_or(1)
    }

    /// Asks for an event. Returns whether a WC may have arrived before that.
    #[inline]
    fn arm(&self, flags: sys::ib_cq_notify_flags) -> bool {
        // SAFETY: `self.raw` is a live CQ (type invariant).
        unsafe { verbs::ib_req_notify_cq(self.raw, flags | sys::IB_CQ_REPORT_MISSED_EVENTS) > 0 }
    }

    /// One run of the poller: take batches under a budget, arm, and look again for what was missed.
    #[inline]
    pub(crate) fn run_poller(&self, mut batch: impl FnMut() -> Next) {
        for _ in 0..BUDGET {
            let again = match batch() {
                Next::Again => true,
                // On iWARP no SEND is solicited: see `crate::quirks`.
                Next::WaitForSolicited if !self.device.attr().iwarp => {
                    self.arm(sys::IB_CQ_SOLICITED)
                }
                Next::Wait | Next::WaitForSolicited => self.arm(sys::IB_CQ_NEXT_COMP),
                Next::Stop => false,
            };
            if !again {
                return;
            }
        }
        self.poller.schedule();
    }

    pub(crate) fn schedule_poller(&self) {
        self.poller.schedule();
    }
}

impl Drop for Cq {
    fn drop(&mut self) {
        // SAFETY: Only this value destroys `self.raw` (type invariant). Its owner, `QpInner`, has
        // destroyed the QP.
        unsafe { sys::ib_destroy_cq_user(self.raw, ptr::null_mut()) };
        Object::Cq.count(-1);
    }
}
