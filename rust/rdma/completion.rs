// SPDX-License-Identifier: GPL-2.0

//! Completion queues, and the poller that each one has.

use crate::testing::{Object, Step};
use crate::wc::WcStatus;
use crate::Device;
use core::mem::MaybeUninit;
use core::ptr;
use kernel::error::from_err_ptr;
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel_ext::job::Trigger;

/// The most completions that one call of a queue's `poll` takes.
pub const BATCH: usize = 16;
/// Batches that a poller takes before it lets other work run.
const BUDGET: usize = 16;

/// What one call of a queue's `poll` found.
#[derive(Clone, Copy, Debug)]
#[must_use]
#[non_exhaustive]
pub struct Polled {
    /// The completions taken from the device.
    pub completions: usize,
    /// Why the queue has failed, if it has. Closing the queue pair is then all that is left.
    pub failure: Option<WcStatus>,
}

impl Polled {
    /// What the poller should do next.
    #[inline]
    pub fn next(&self) -> Next {
        match self.failure {
            Some(_) => Next::Stop,
            None if self.completions == BATCH => Next::Again,
            None => Next::Wait,
        }
    }
}

/// What a poller does after a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// Take another.
    Again,
    /// Wait for any completion.
    Wait,
    /// Wait for a failure, or a frame that its sender marked as solicited.
    WaitForSolicited,
    /// Do not wait.
    Stop,
}

/// One completion.
#[derive(Clone, Copy)]
pub(crate) struct Completion {
    pub(crate) slot: usize,
    pub(crate) status: WcStatus,
    /// 0 for a success.
    pub(crate) vendor_err: u32,
    /// For a receive, the bytes that the device stored. `None` for anything else.
    pub(crate) received: Option<usize>,
}

/// # Invariants
///
/// `raw` is a completion queue on `device` that only this value destroys. Its context is `poller`.
pub(crate) struct CompletionQueue {
    raw: *mut sys::ib_cq,
    poller: Arc<Trigger>,
    device: Device,
}

// SAFETY: Any thread may use a completion queue.
unsafe impl Send for CompletionQueue {}
// SAFETY: Drivers lock it while they poll or arm it.
unsafe impl Sync for CompletionQueue {}

impl CompletionQueue {
    pub(crate) fn new(device: &Device, len: usize, poller: &Arc<Trigger>) -> Result<Self> {
        Step::Connect.check()?;
        let attributes = sys::ib_cq_init_attr {
            cqe: len.max(1).try_into()?,
            comp_vector: device.next_vector(),
            flags: 0,
        };
        let context = Arc::as_ptr(poller).cast_mut().cast();
        let (raw, name) = (device.raw(), device.client_name());
        // SAFETY: The device is registered, and the result holds the context for as long as the
        // queue exists. The queue cannot overflow, so it has no events of its own to report.
        let raw = unsafe {
            sys::__ib_create_cq(raw, Some(Self::notify), None, context, &attributes, name)
        };
        let raw = from_err_ptr(raw)?;
        Object::CompletionQueue.count(1);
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
    /// `context` is that of a live `CompletionQueue`.
    unsafe extern "C" fn notify(_: *mut sys::ib_cq, context: *mut c_void) {
        // SAFETY: By the invariant the context is a live trigger.
        unsafe { &*context.cast::<Trigger>() }.schedule();
    }

    pub(crate) fn raw(&self) -> *mut sys::ib_cq {
        self.raw
    }

    /// Takes one batch. Returns how many completions it had.
    #[inline(always)]
    pub(crate) fn poll(&self, mut each: impl FnMut(Completion)) -> usize {
        let mut batch = [const { MaybeUninit::<sys::ib_wc>::uninit() }; BATCH];
        // SAFETY: The device and the queue are alive, and `batch` has room for `BATCH`.
        let taken = unsafe {
            let poll = (*self.device.raw()).ops.poll_cq;
            poll.map_or(0, |poll| {
                poll(self.raw, BATCH as c_int, batch.as_mut_ptr().cast())
            })
        };
        let taken = usize::try_from(taken).unwrap_or(0);
        for entry in batch.iter().take(taken).map(MaybeUninit::as_ptr) {
            // SAFETY: The driver has written the id, which comes first, and the status. For a
            // success it has written the opcode too, and for a receive the length. For a failure it has written `vendor_err`.
            each(unsafe {
                let status = WcStatus::from_raw((*entry).status);
                let is_receive = status == WcStatus::Success && (*entry).opcode == sys::IB_WC_RECV;
                Completion {
                    slot: entry.cast::<u64>().read() as usize,
                    status,
                    vendor_err: if status == WcStatus::Success {
                        0
                    } else {
                        (*entry).vendor_err
                    },
                    received: is_receive.then(|| (*entry).byte_len as usize),
                }
            });
        }
        taken
    }

    /// Asks for a notification. Returns whether a completion may have slipped in before that.
    #[inline]
    fn arm(&self, which: sys::ib_cq_notify_flags) -> bool {
        // SAFETY: `self.raw` is a live CQ (type invariant).
        unsafe { sys::ulp_req_notify_cq(self.raw, which | sys::IB_CQ_REPORT_MISSED_EVENTS) > 0 }
    }

    /// One run of the poller: batches under a budget, re-arm, and look again for what was missed.
    #[inline]
    pub(crate) fn run_poller(&self, mut batch: impl FnMut() -> Next) {
        for _ in 0..BUDGET {
            let again = match batch() {
                Next::Again => true,
                // siw never notifies of a solicited frame.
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
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: It is ours by the invariant, and its queue pair has been destroyed.
        unsafe { sys::ib_destroy_cq_user(self.raw, ptr::null_mut()) };
        Object::CompletionQueue.count(-1);
    }
}
