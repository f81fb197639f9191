// SPDX-License-Identifier: GPL-2.0

//! A reliable connected (RC) queue pair with its two CQs: what the three public handles share.
//!
//! Wraps `struct ib_qp`.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)
//!
//! [`QueuePair`](crate::QueuePair), [`SendQueue`](crate::SendQueue) and
//! [`RecvQueue`](crate::RecvQueue) can live under different locks. They share one [`QpInner`], which
//! is destroyed when the last of them goes. A queue that goes earlier parks its ring there. So in
//! whatever order they are dropped, no buffer is freed before the device has let go of it.
//!
//! # Why not `ib_drain_qp()`
//!
//! Other users drain a QP because only a flushed WC gives them a buffer back. Here the rings know
//! every WR that they hold. So the QP is destroyed first, after which the device touches no buffer,
//! and the rings then give back the rest as flushed. Besides, `ib_drain_qp()` waits for a WC that
//! only the poller of `ib_alloc_cq()` would deliver, and [`crate::cq`] does not use that.

use crate::cq::Cq;
use crate::device::Device;
use crate::device_attr::DeviceAttr;
use crate::qp_status::QpStatus;
use crate::quirks::Quirk;
use crate::recv_buffer::RecvBuffer;
use crate::testing::{Object, Step};
use crate::workarounds::probe_mr::ProbeMr;
use crate::workarounds::rxe_teardown::{self, BacklogSlot};
use core::ptr;
use kernel::error::{from_err_ptr, to_result};
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, AtomicFlag, Relaxed};
use kernel::sync::{Arc, SetOnce};
use kernel::time::Msecs;
use kernel_ext::drop_queue::Deferred;
use kernel_ext::job::{Context, Trigger};
use kernel_ext::owner::{Owner, Ref};

/// The most READs and atomics that a QP has outstanding, or serves at once. Each that it can serve
/// costs it memory.
pub(crate) const MAX_RD_ATOMIC: u8 = 16;
/// The inline data that a QP asks for first. More would make each entry of its send queue larger.
pub(crate) const MAX_INLINE_DATA: u32 = 128;
/// Inline limits that drivers have, largest first.
const INLINE_LIMITS: [u32; 4] = [96, 64, 48, 0];
/// A send queue of this depth fits every device that reports it.
const SAFE_SEND_WR: u32 = 2048;

/// The sizes and options of a QP. Sizes are cut to what the device allows.
///
/// Start from [`Config::default`], and set the fields that differ.
#[doc(alias = "ib_qp_init_attr", alias = "ib_qp_cap")]
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The WRs in the send queue, at least 4. The default is 32.
    pub max_send_wr: usize,
    /// The WRs, and so the buffers, in the receive queue. The default is 32.
    pub max_recv_wr: usize,
    /// The SGEs in one send WR, from 2 to 32. A SEND's head takes one. The default is 4.
    pub max_send_sge: usize,
    /// The most data in one [`RecvBuffer`], after its head. The default is one chunk.
    pub recv_data_len: usize,
    /// At most this many WRs in a row are unsignaled. It is cut to under half of the send queue. The
    /// default is 16.
    pub max_unsignaled: usize,
    /// Where the pollers run. The default is [`Context::HighPri`].
    pub context: Context,
    /// On rxe, register the local end of each RDMA READ, as iWARP demands. It is for tests, and other
    /// drivers ignore it: some would sleep, or invalidate the MR under its READ.
    pub register_read_sinks: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            max_send_wr: 32,
            max_recv_wr: 32,
            max_send_sge: 4,
            recv_data_len: kernel_ext::bytes::CHUNK,
            max_unsignaled: 16,
            context: Context::HighPri,
            register_read_sinks: false,
        }
    }
}

impl Config {
    /// The sizes of the rings on a device whose send queue needs `extra_wrs` beyond its ring.
    pub(crate) fn cap(&self, attr: &DeviceAttr, extra_wrs: usize) -> Result<sys::ib_qp_cap> {
        let max_send_wr = attr.max_qp_wr.saturating_sub(extra_wrs);
        let recv_sge = RecvBuffer::num_sge_for(self.recv_data_len);
        Ok(sys::ib_qp_cap {
            max_send_wr: self.max_send_wr.max(4).min(max_send_wr).try_into()?,
            max_recv_wr: self.max_recv_wr.max(1).min(attr.max_qp_wr).try_into()?,
            max_send_sge: self
                .max_send_sge
                .clamp(2, 32)
                .min(attr.max_send_sge)
                .try_into()?,
            max_recv_sge: recv_sge.min(attr.max_recv_sge).try_into()?,
            max_inline_data: 0,
            max_rdma_ctxs: 0,
        })
    }
}

/// Asks `create` for a QP with less and less, until the driver takes it. `create` returns the QP
/// and its inline limit.
///
/// No attribute gives a device's limit on inline data, or on the bytes of a send queue. It just
/// refuses a QP that asks for more, and may log that. So `known_inline` keeps what it has taken.
fn negotiate<Qp>(
    known_inline: &Atomic<u32>,
    cap: &mut sys::ib_qp_cap,
    create: impl Fn(&sys::ib_qp_cap) -> Result<(Qp, u32)>,
) -> Result<Qp> {
    let wish = cap.max_inline_data.min(known_inline.load(Relaxed));
    cap.max_inline_data = wish;
    loop {
        let less_inline = INLINE_LIMITS.iter().find(|&&len| len < cap.max_inline_data);
        match (create(cap), less_inline) {
            (Ok((qp, granted)), _) => {
                if cap.max_inline_data < wish {
                    known_inline.store(cap.max_inline_data, Relaxed);
                }
                cap.max_inline_data = cap.max_inline_data.min(granted);
                return Ok(qp);
            }
            (Err(error), _) if error == ENOMEM && cap.max_send_wr > SAFE_SEND_WR => {
                cap.max_send_wr /= 2;
            }
            (Err(error), Some(&len)) if error != ENOMEM => cap.max_inline_data = len,
            (Err(error), _) => return Err(error),
        }
    }
}

/// One of a QP's two work queues.
#[derive(Clone, Copy)]
pub(crate) enum Side {
    Send,
    Recv,
}

/// The ring of a queue that has been dropped. It is kept only to be dropped after the QP.
struct ParkedRing {
    _ring: KBox<dyn Send>,
}

// SAFETY: `&ParkedRing` gives no access to the ring.
unsafe impl Sync for ParkedRing {}

/// # Invariants
///
/// `raw` is a live QP on `device` that only this value destroys. Its CQs are `send_cq` and `recv_cq`,
/// and its context is `status`. It has the WRs to spare that `probe_mr` needs.
///
/// Only [`QpInner::release_buffers`] and the drop make `raw` null, and nothing uses it after either.
pub(crate) struct QpInner {
    raw: *mut sys::ib_qp,
    /// Held by whoever has given the QP's number to a call that may not have looked it up yet.
    qp_num_users: Owner<()>,
    /// The local ACK timeout, as a power of two times 4.096 us.
    timeout: Atomic<u32>,
    /// For [`rxe_teardown`].
    is_loopback: AtomicFlag,
    backlog_slot: Option<BacklogSlot>,
    // The rest is in the order in which it must be dropped, after the QP.
    status: Arc<QpStatus>,
    send_cq: Cq,
    recv_cq: Cq,
    probe_mr: Option<Arc<ProbeMr>>,
    parked_send_ring: SetOnce<ParkedRing>,
    parked_recv_ring: SetOnce<ParkedRing>,
    device: Device,
}

// SAFETY: `raw` may be used and destroyed from any thread.
unsafe impl Send for QpInner {}
// SAFETY: Drivers lock `raw` while they post to it or modify it.
unsafe impl Sync for QpInner {}

pub(crate) type SharedQp = Arc<Deferred<QpInner>>;

impl QpInner {
    /// Creates the QP. `cap` is a wish, and comes back as what the device grants.
    pub(crate) fn new(
        device: &Device,
        port: u32,
        cap: &mut sys::ib_qp_cap,
        send_poller: &Arc<Trigger>,
        recv_poller: &Arc<Trigger>,
    ) -> Result<Self> {
        let probe_mr = if ProbeMr::is_needed(device) {
            Some(Arc::new(ProbeMr::new(device)?, GFP_KERNEL)?)
        } else {
            None
        };
        let extra_wrs = ProbeMr::extra_wrs(device) as u32;
        // The two pollers share a protocol's locks, so they share a CPU too.
        let vector = device.next_comp_vector();
        let send_cq = Cq::new(
            device,
            (cap.max_send_wr + extra_wrs) as usize,
            vector,
            send_poller,
        )?;
        let recv_cq = Cq::new(device, cap.max_recv_wr as usize, vector, recv_poller)?;
        let status = QpStatus::new(send_poller)?;
        let qp_num_users = Owner::new::<Error>(Ok(()), GFP_KERNEL)?;
        Step::Connect.check()?;
        let raw = negotiate(device.max_inline_data(), cap, |cap| {
            let mut attr = sys::ib_qp_init_attr {
                event_handler: Some(Self::event_handler),
                qp_context: Arc::as_ptr(&status).cast_mut().cast(),
                send_cq: send_cq.raw(),
                recv_cq: recv_cq.raw(),
                cap: sys::ib_qp_cap {
                    max_send_wr: cap.max_send_wr + extra_wrs,
                    ..*cap
                },
                sq_sig_type: sys::IB_SIGNAL_REQ_WR,
                qp_type: sys::IB_QPT_RC,
                port_num: port,
                // SAFETY: The other fields are integers and pointers, and zero leaves each unused.
                ..unsafe { core::mem::zeroed() }
            };
            // SAFETY: The result holds the PD, both CQs and `status` until it destroys the QP.
            let raw =
                unsafe { sys::ib_create_qp_kernel(device.pd(), &mut attr, device.client_name()) };
            Ok((from_err_ptr(raw)?, attr.cap.max_inline_data))
        })?;
        Object::Qp.count(1);
        // INVARIANT: `raw` is new, and was created with these CQs, this context and the extra WRs.
        Ok(Self {
            raw,
            qp_num_users,
            timeout: Atomic::new(0),
            is_loopback: AtomicFlag::new(false),
            backlog_slot: None,
            status,
            send_cq,
            recv_cq,
            probe_mr,
            parked_send_ring: SetOnce::new(),
            parked_recv_ring: SetOnce::new(),
            device: device.clone(),
        })
    }

    /// Drivers may call this with interrupts off.
    ///
    /// # Safety
    ///
    /// `event` is readable, and `context` is that of a live [`QpInner`].
    unsafe extern "C" fn event_handler(event: *mut sys::ib_event, context: *mut c_void) {
        // SAFETY: `context` is the `QpStatus` that the `QpInner` holds (type invariant).
        let status = unsafe { &*context.cast::<QpStatus>() };
        // SAFETY: `event` is readable (caller's guarantee).
        status.raise(unsafe { (*event).event });
    }

    #[inline]
    pub(crate) fn raw(&self) -> *mut sys::ib_qp {
        self.raw
    }

    #[inline]
    pub(crate) fn device(&self) -> &Device {
        &self.device
    }

    #[inline]
    pub(crate) fn status(&self) -> &Arc<QpStatus> {
        &self.status
    }

    #[inline]
    pub(crate) fn send_cq(&self) -> &Cq {
        &self.send_cq
    }

    #[inline]
    pub(crate) fn recv_cq(&self) -> &Cq {
        &self.recv_cq
    }

    pub(crate) fn qp_num(&self) -> u32 {
        // SAFETY: `self.raw` is a live QP (type invariant), whose number does not change.
        unsafe { (*self.raw).qp_num }
    }

    /// Keeps the QP from being destroyed, and so its number from being used again.
    pub(crate) fn hold_qp_num(&self) -> Ref<()> {
        self.qp_num_users.share()
    }

    pub(crate) fn modify(&self, attr: &mut sys::ib_qp_attr, mask: c_int) -> Result {
        // SAFETY: `self.raw` is a live QP (type invariant), and `attr` is only used during the call.
        to_result(unsafe { sys::ib_modify_qp(self.raw, attr, mask) })?;
        if mask & sys::IB_QP_TIMEOUT as c_int != 0 {
            self.timeout.store(attr.timeout.into(), Relaxed);
        }
        if mask & sys::IB_QP_AV as c_int != 0 && self.device.has_quirk(Quirk::UsesQpAfterDestroy) {
            // SAFETY: `self.raw` is live, and has just been given this path.
            let is_loopback = unsafe { rxe_teardown::is_loopback(self.raw, &attr.ah_attr) };
            self.is_loopback.store(is_loopback, Relaxed);
        }
        Ok(())
    }

    pub(crate) fn ack_timeout(&self) -> Msecs {
        ((4096u64 << (self.timeout.load(Relaxed) % 32)) / 1_000_000) as Msecs
    }

    pub(crate) fn probe_mr(&self) -> Option<&Arc<ProbeMr>> {
        self.probe_mr.as_ref()
    }

    /// See [`ProbeMr::kick_rx`].
    pub(crate) fn kick_rx(&self, kick_job: &Trigger) {
        if let Some(probe_mr) = &self.probe_mr {
            // SAFETY: `self.raw` is live and has the extra WRs (type invariant). It is destroyed
            // before `probe_mr` is dropped.
            unsafe { probe_mr.kick_rx(self.raw, kick_job) };
        }
    }

    /// Keeps a queue's ring until the QP has been destroyed. Each side has one queue.
    pub(crate) fn park(&self, side: Side, ring: KBox<dyn Send>) {
        let place = match side {
            Side::Send => &self.parked_send_ring,
            Side::Recv => &self.parked_recv_ring,
        };
        if kernel::warn_on!(place.as_ref().is_some()) {
            // The device may be using its buffers.
            core::mem::forget(ring);
            return;
        }
        place.populate(ParkedRing { _ring: ring });
    }

    /// Makes the device let go of every buffer, and frees those of the receive queue. It sleeps.
    ///
    /// # Safety
    ///
    /// `self` is only dropped afterwards.
    pub(crate) unsafe fn release_buffers(&mut self) {
        if self.device.has_quirk(Quirk::UsesQpAfterDestroy) {
            self.backlog_slot = BacklogSlot::take();
        }
        if self.backlog_slot.is_some() {
            // Destroying it takes a grace period, which is left to the worker that drops `self`.
            // SAFETY: `self.raw` is a live QP of rxe, and `&mut self` shows that its queues are gone.
            unsafe { rxe_teardown::reset(self.raw) };
        } else {
            self.destroy();
        }
        self.parked_recv_ring = SetOnce::new();
    }

    fn destroy(&mut self) {
        let raw = core::mem::replace(&mut self.raw, ptr::null_mut());
        if raw.is_null() {
            return;
        }
        self.qp_num_users.wait_until_unshared();
        if self.device.has_quirk(Quirk::UsesQpAfterDestroy) {
            // SAFETY: `raw` is a live QP of rxe, and `&mut self` shows that its queues are gone.
            unsafe { rxe_teardown::quiesce(raw, self.is_loopback.load(Relaxed)) };
        }
        // SAFETY: Only this value destroys `raw` (type invariant), and it has forgotten it.
        unsafe { sys::ib_destroy_qp_user(raw, ptr::null_mut()) };
        Object::Qp.count(-1);
    }
}

impl Drop for QpInner {
    fn drop(&mut self) {
        self.destroy();
    }
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kunit_tests(rdma_qp_config)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_raised_to_the_least_and_cut_to_the_device() -> Result {
        // SAFETY: `ib_device_attr` has only integers, for which zero is valid.
        let mut raw: sys::ib_device_attr = unsafe { core::mem::zeroed() };
        raw.max_qp_wr = 200;
        raw.max_cqe = 101;
        raw.max_send_sge = 6;
        raw.max_recv_sge = 3;
        let attr = DeviceAttr::new(&raw, true, crate::quirks::Quirks::NONE);
        let sizes = |wish: usize| -> Result<[u32; 4]> {
            let config = Config {
                max_send_wr: wish,
                max_recv_wr: wish,
                max_send_sge: wish,
                recv_data_len: wish,
                ..Config::default()
            };
            let cap = config.cap(&attr, 5)?;
            Ok([
                cap.max_send_wr,
                cap.max_recv_wr,
                cap.max_send_sge,
                cap.max_recv_sge,
            ])
        };
        assert_eq!(sizes(0)?, [4, 1, 2, 1]);
        assert_eq!(sizes(usize::MAX)?, [95, 100, 6, 3]);
        Ok(())
    }
}
