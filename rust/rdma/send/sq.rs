// SPDX-License-Identifier: GPL-2.0

//! Builds and posts the WRs of a send queue, and owns what they name until they have finished.
//!
//! A WR other than a SEND is built in three steps: make its [`Resources`], add its SGEs, and
//! [stage](Sq::stage) it.
//!
//! Staging always takes the resources. If the WR could not be built the queue fails, as it would had
//! the device refused it, and closing the QP gives them back. So no caller has anything to undo.

mod send;

pub(super) use send::BodyAt;

use super::heads::Heads;
use super::mapped::{Mapped, SpareLists};
use super::ring::SendRing;
use super::sinks::{Sinks, SINKS};
use crate::device::Device;
use crate::dma::{self, DataDirection};
use crate::mr::fast_reg::{FastRegMr, KeyState};
use crate::mr::RemoteAddr;
use crate::qp::{Config, QpInner, MAX_RD_ATOMIC};
use crate::qp_status::{QpError, QpStatus};
use crate::quirks::Quirk;
use crate::testing::Step;
use crate::wc::{Wc, WcStatus};
use crate::workarounds::probe_mr::ProbeMr;
use crate::wr::{Direction, Refusal, SendWr, WrChain, NO_SLOT};
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel::warn_on;
use kernel_ext::fifo::Node;
use kernel_ext::memory::{Cursor, Memory};

/// With [`Quirk::FenceBlocksReadResponses`] no READ may wait for room among the outstanding ones.
/// This many probes leave room for a READ into each sink.
const MAX_PROBES: u8 = MAX_RD_ATOMIC - SINKS as u8;

/// What a WR gives back when it has finished.
///
/// A WR that succeeds, and has neither memory nor a tag, gives nothing back.
#[doc(alias = "ib_wc")]
#[non_exhaustive]
pub struct SendCompletion<M, T> {
    /// How the WR ended. Of the WRs that a failed queue holds, one has the cause and the rest are
    /// [`WcStatus::WrFlushErr`].
    pub status: WcStatus,
    /// The memory that was staged with it.
    pub memory: Option<M>,
    /// The MR of a REG_MR or a LOCAL_INV.
    pub region: Option<FastRegMr>,
    /// The tag that was staged with it.
    #[doc(alias = "wr_id")]
    pub tag: Option<T>,
}

/// What a WR holds besides memory and a tag.
pub(super) enum Held {
    Nothing,
    /// The index of the sink that this WR invalidates.
    Sink(u8),
    /// One of [`MAX_PROBES`].
    Probe,
    /// An MR, and the state of its key if this WR succeeds.
    Mr(FastRegMr, KeyState),
    /// The mapping of its SGEs, and perhaps of those of the WRs before it.
    Mapped(Node<Mapped>),
}

/// All that one WR owns.
pub(super) struct Resources<M, T> {
    memory: Option<M>,
    tag: Option<T>,
    held: Held,
    sges: Sges,
}

/// Of a WR's `count` SGEs, those from `first_mapped` on are DMA mappings of its own, with `dir`.
#[derive(Clone, Copy)]
struct Sges {
    count: u8,
    first_mapped: u8,
    dir: DataDirection,
}

impl Sges {
    /// Maps the next `len` bytes of `memory` into the WR's `unused` SGEs, or as many as there are and
    /// as fit. Returns how many.
    ///
    /// # Safety
    ///
    /// `memory` is kept until the WR's slot is released, which unmaps the SGEs. If `self.dir` lets the
    /// device write, `memory` is writable.
    #[inline(always)]
    unsafe fn map(
        &mut self,
        device: &Device,
        unused: &mut [sys::ib_sge],
        memory: &impl Memory,
        cursor: &mut Cursor,
        len: usize,
    ) -> Result<usize> {
        let mut left = len;
        for place in unused {
            let Some(span) = cursor.take(memory, left) else {
                break;
            };
            // SAFETY: `span` is part of `memory`, which is kept until it is unmapped (caller's guarantee).
            *place = unsafe { dma::map(device, span, self.dir) }?;
            left = left.wrapping_sub(span.len);
            self.count = self.count.wrapping_add(1);
        }
        Ok(len.wrapping_sub(left))
    }

    /// Fills the `unused` SGEs of a WR that has no mapping of its own from `mapped`. Returns their bytes.
    #[inline(always)]
    fn take_from(&mut self, mapped: &mut Mapped, unused: &mut [sys::ib_sge]) -> usize {
        let (count, len) = mapped.take_sges(unused);
        self.count = self.count.wrapping_add(count as u8);
        self.first_mapped = self.count;
        len
    }
}

impl<M, T> Default for Resources<M, T> {
    #[inline]
    fn default() -> Self {
        Self::with_tag(None)
    }
}

impl<M, T> Resources<M, T> {
    #[inline]
    pub(super) fn with_tag(tag: Option<T>) -> Self {
        Self {
            memory: None,
            tag,
            held: Held::Nothing,
            sges: Sges {
                count: 0,
                first_mapped: 0,
                dir: dma::TO_DEVICE,
            },
        }
    }

    #[inline]
    pub(super) fn set_memory(&mut self, memory: Option<M>) {
        self.memory = memory;
    }

    #[inline]
    pub(super) fn set_tag(&mut self, tag: Option<T>) {
        self.tag = tag;
    }

    #[inline]
    pub(super) fn hold(&mut self, held: Held) {
        self.held = held;
    }

    #[inline]
    fn is_empty(&self) -> bool {
        self.sges.count == self.sges.first_mapped
            && self.memory.is_none()
            && self.tag.is_none()
            && matches!(self.held, Held::Nothing)
    }
}

/// # Invariants
///
/// - The memory and the MRs that a WR names are owned by its slot, by a later slot, or by a value
///   that is dropped after this one.
/// - `qp` is a live QP on `device` whenever a `SendQueue` can reach this value.
/// - If anything was posted, the device has let go of it before this value is dropped.
/// - `chain` is not full, unless the queue has failed.
pub(super) struct Sq<M: Memory, T> {
    ring: SendRing<Resources<M, T>>,
    /// `max_sge` entries for each slot.
    sges: KVVec<sys::ib_sge>,
    max_sge: usize,
    max_inline_data: usize,
    heads: Heads,
    chain: WrChain,
    spare_lists: SpareLists,
    sinks: Sinks,
    probe_mr: Option<Arc<ProbeMr>>,
    /// The slots that have [`Held::Probe`].
    probes: u8,
    /// The WRs that were posted since [`Sq::take_posted`].
    posted: usize,
    status: Arc<QpStatus>,
    qp: *mut sys::ib_qp,
    device: Device,
}

// SAFETY: `qp` may be used from any thread, and `chain` points only at what this value owns.
unsafe impl<M: Memory, T: Send> Send for Sq<M, T> {}

impl<M: Memory, T> Sq<M, T> {
    /// The result must go into a `WorkQueue` of `qp`, which upholds the invariants on the QP.
    pub(super) fn new(qp: &QpInner, cap: &sys::ib_qp_cap, config: &Config) -> Result<Self> {
        let capacity = cap.max_send_wr as usize;
        let max_sge = cap.max_send_sge as usize;
        let mut sges = KVVec::with_capacity(capacity * max_sge, GFP_KERNEL)?;
        for _ in 0..capacity * max_sge {
            sges.push_within_capacity(dma::EMPTY_SGE)?;
        }
        let device = qp.device();
        let forces_sinks = config.register_read_sinks && device.driver_id() == sys::RDMA_DRIVER_RXE;
        Ok(Self {
            ring: SendRing::new(capacity, config.max_unsignaled)?,
            sges,
            max_sge,
            max_inline_data: cap.max_inline_data as usize,
            heads: Heads::new(device, capacity)?,
            chain: WrChain::new(!device.attr().iwarp),
            spare_lists: SpareLists::default(),
            sinks: Sinks::new(device, device.attr().iwarp || forces_sinks)?,
            probe_mr: qp.probe_mr().cloned(),
            probes: 0,
            posted: 0,
            status: qp.status().clone(),
            qp: qp.raw(),
            device: device.clone(),
        })
    }

    #[inline]
    pub(super) fn ring(&self) -> &SendRing<Resources<M, T>> {
        &self.ring
    }

    #[inline]
    pub(super) fn device(&self) -> &Device {
        &self.device
    }

    #[inline]
    pub(super) fn status(&self) -> &QpStatus {
        &self.status
    }

    #[inline]
    pub(super) fn max_sge(&self) -> usize {
        self.max_sge
    }

    #[inline]
    pub(super) fn max_inline_data(&self) -> usize {
        self.max_inline_data
    }

    pub(super) fn sinks_mut(&mut self) -> &mut Sinks {
        &mut self.sinks
    }

    /// Whether unfinished READs hold back whatever would follow them.
    #[inline]
    pub(super) fn awaits_reads(&self) -> bool {
        (self.sinks.has_iwarp_reads() && !self.can_fence()) || self.probes >= MAX_PROBES
    }

    #[inline]
    fn can_fence(&self) -> bool {
        !self.device.has_quirk(Quirk::FenceBlocksReadResponses)
    }

    /// Whether the next SEND gets a fence. Without fences, none is staged behind a READ.
    #[inline]
    pub(super) fn fences_send(&self, is_wanted: bool) -> bool {
        (is_wanted || self.sinks.has_iwarp_reads()) && self.can_fence()
    }

    /// Whether a REG_MR that is staged now needs a LOCAL_INV before it, for
    /// [`Quirk::RetryRepeatsRegMr`]. In an empty queue there is no earlier WR to be sent again.
    pub(super) fn may_repeat_reg_mr(&self) -> bool {
        self.device.has_quirk(Quirk::RetryRepeatsRegMr) && self.ring.used() != 0
    }

    /// Gives the next WR its first SGE, which is not a mapping of its own.
    #[inline(always)]
    pub(super) fn add_borrowed_sge(
        &mut self,
        resources: &mut Resources<M, T>,
        sge: sys::ib_sge,
    ) -> Result<(), WcStatus> {
        self.ring.add_bytes(sge.length as usize);
        let index = self.ring.next_free().ok_or(WcStatus::Unmappable)?;
        *self
            .sges
            .get_mut(index * self.max_sge)
            .ok_or(WcStatus::Unmappable)? = sge;
        resources.sges.count = 1;
        resources.sges.first_mapped = 1;
        Ok(())
    }

    /// Maps the next `len` bytes of `memory` for the next WR, or as many as there are and as fit in
    /// `max_sge` SGEs. Returns how many.
    ///
    /// # Safety
    ///
    /// `resources` is staged next, and `memory` is kept as the type's invariant says. If `dir` lets
    /// the device write, `memory` is writable.
    pub(super) unsafe fn map_sges(
        &mut self,
        resources: &mut Resources<M, T>,
        memory: &M,
        cursor: &mut Cursor,
        len: usize,
        max_sge: usize,
        dir: DataDirection,
    ) -> Result<usize, WcStatus> {
        Step::Post.check().map_err(|_| WcStatus::Unmappable)?;
        let start = self.ring.next_free().ok_or(WcStatus::Unmappable)? * self.max_sge;
        let unused = start + usize::from(resources.sges.count)..start + self.max_sge.min(max_sge);
        let unused = self.sges.get_mut(unused).unwrap_or_default();
        resources.sges.dir = dir;
        // SAFETY: The caller keeps `memory` until the slot is released, and guarantees that it suits `dir`.
        let mapped = unsafe { (resources.sges).map(&self.device, unused, memory, cursor, len) };
        let mapped = mapped.map_err(|_| WcStatus::Unmappable)?;
        self.ring.add_bytes(mapped);
        Ok(mapped)
    }

    /// Its device, and the lists that it has for that.
    pub(super) fn lists(&mut self) -> (&Device, &mut SpareLists) {
        (&self.device, &mut self.spare_lists)
    }

    /// Frees the spare lists.
    pub(super) fn trim(&mut self) {
        self.spare_lists = SpareLists::default();
    }

    /// Gives the next WR the next SGEs of `mapped`, as many as fit in `max_sge`. Returns their bytes.
    ///
    /// # Safety
    ///
    /// `resources` has no mapping of its own, and is staged next. `mapped` is kept as the type's
    /// invariant says.
    pub(super) unsafe fn add_mapped_sges(
        &mut self,
        resources: &mut Resources<M, T>,
        mapped: &mut Mapped,
        max_sge: usize,
    ) -> Result<usize, WcStatus> {
        Step::Post.check().map_err(|_| WcStatus::Unmappable)?;
        let start = self.ring.next_free().ok_or(WcStatus::Unmappable)? * self.max_sge;
        let unused = start + usize::from(resources.sges.count)..start + self.max_sge.min(max_sge);
        let unused = self.sges.get_mut(unused).unwrap_or_default();
        let len = resources.sges.take_from(mapped, unused);
        self.ring.add_bytes(len);
        Ok(len)
    }

    /// Puts a WR in the next slot, for which the ring has room. If `wr` is an error, the queue fails.
    #[inline(always)]
    pub(super) fn stage(
        &mut self,
        resources: Resources<M, T>,
        wr: Result<SendWr, WcStatus>,
        wants_signal: bool,
    ) {
        let num_sge = usize::from(resources.sges.count);
        let Some((index, signaled)) = self.ring.push(resources, wants_signal) else {
            return self.fail_staging(WcStatus::NotPosted, NO_SLOT);
        };
        let wr = match wr {
            Ok(_) if self.ring.failure().is_some() => return,
            Ok(wr) => wr,
            Err(status) => return self.fail_staging(status, index),
        };
        let start = index * self.max_sge;
        let pushed = match self.sges.get_mut(start..start + num_sge) {
            Some(sges) => self.chain.push(wr, index, sges, signaled),
            None => Err(EINVAL),
        };
        self.after_push(pushed, index);
    }

    /// Posts the chain, if the WR of the slot `index` has filled it.
    #[inline(always)]
    fn after_push(&mut self, pushed: Result, index: usize) {
        if warn_on!(pushed.is_err()) {
            return self.fail_staging(WcStatus::NotPosted, index);
        }
        if self.chain.is_full() {
            // INVARIANT: This empties the chain, or fails the queue.
            self.post_chain();
        }
    }

    #[cold]
    fn fail_staging(&mut self, status: WcStatus, wr_id: usize) {
        self.ring.fail(status, wr_id);
        self.status.fail(QpError::Staging(status));
    }

    /// Stages an unsignaled WR that has no SGE and owns nothing.
    pub(super) fn stage_bare(&mut self, wr: SendWr) {
        self.stage(Resources::default(), Ok(wr), false);
    }

    /// The ends of a probe that reads the peer's probe MR, if it has one.
    fn probe_ends(&self) -> Option<(sys::ib_sge, RemoteAddr)> {
        self.probe_mr.as_ref()?.probe_ends()
    }

    pub(super) fn has_probe_target(&self) -> bool {
        self.probe_ends().is_some()
    }

    /// Stages a signaled READ that only shows that all WRs before it have reached the peer.
    pub(super) fn stage_probe(&mut self, tag: Option<T>) {
        let mut resources = Resources::with_tag(tag);
        if self.device.has_quirk(Quirk::FenceBlocksReadResponses) {
            resources.hold(Held::Probe);
            self.probes += 1;
        }
        let empty = dma::empty_sge(&self.device);
        let (sink, remote) = self.probe_ends().unwrap_or((empty, RemoteAddr::default()));
        // iWARP wants one SGE in every READ. Some other adapters take a length of 0 for 2 GiB.
        let added = if self.device.attr().iwarp || self.device.has_quirk(Quirk::ReadNeedsSge) {
            self.add_borrowed_sge(&mut resources, sink)
        } else {
            Ok(())
        };
        self.stage(
            resources,
            added.map(|()| SendWr::Rdma(Direction::Read, remote)),
            true,
        );
    }

    #[inline(always)]
    pub(super) fn post(&mut self) {
        if !self.chain.is_empty() && self.ring.failure().is_none() {
            self.post_chain();
        }
    }

    fn post_chain(&mut self) {
        match self.try_post_chain() {
            Ok(posted) => self.posted += posted,
            Err(Refusal { error, wr_id }) => {
                self.ring.fail(WcStatus::NotPosted, wr_id);
                self.status.fail(QpError::Post(error));
            }
        }
    }

    #[inline(always)]
    fn try_post_chain(&mut self) -> Result<usize, Refusal> {
        Step::Post.check()?;
        if let Some(probe_mr) = &self.probe_mr {
            // SAFETY: `self.qp` is live (type invariant), and was made with this MR's extra WRs. It
            // holds the MR too.
            unsafe { probe_mr.register(self.qp) }?;
        }
        // SAFETY: `self.qp` is live, and what the WRs name is kept (type invariant). Their SGEs are
        // in `self.sges`, which never moves.
        unsafe { self.chain.post(self.device.raw(), self.qp) }
    }

    #[inline]
    pub(super) fn take_posted(&mut self) -> usize {
        core::mem::take(&mut self.posted)
    }

    /// Takes a WC, and gives back the WRs that have now succeeded.
    ///
    /// # Safety
    ///
    /// `wc` is from this QP's send CQ.
    #[inline]
    pub(super) unsafe fn complete(
        &mut self,
        wc: Wc,
        give_back: &mut impl FnMut(SendCompletion<M, T>),
    ) {
        if let Err(status) = self.ring.complete(wc.wr_id, wc.status) {
            let vendor_err = wc.vendor_err;
            return self.status.fail(QpError::Completion { status, vendor_err });
        }
        while let Some(index) = self.ring.pop_finished() {
            // SAFETY: The ring has freed the slot because real WCs (caller's guarantee) have finished
            // its WR and all before it.
            unsafe { self.release(index, WcStatus::Success, give_back) };
        }
    }

    /// Unmaps and gives back what a slot owns.
    ///
    /// # Safety
    ///
    /// The ring has just freed the slot, and the device has finished with its WR. Unless `status` is
    /// a success, the sinks have been deregistered.
    #[inline]
    unsafe fn release(
        &mut self,
        index: usize,
        status: WcStatus,
        give_back: &mut impl FnMut(SendCompletion<M, T>),
    ) {
        let Some(resources) = self.ring.resources_mut(index) else {
            warn_on!(true);
            return self.fail_staging(WcStatus::NotPosted, NO_SLOT);
        };
        if status == WcStatus::Success && resources.is_empty() {
            return;
        }
        let start = index * self.max_sge;
        let mapped = start + usize::from(resources.sges.first_mapped)
            ..start + usize::from(resources.sges.count);
        for sge in self.sges.get(mapped).unwrap_or_default() {
            // SAFETY: `map_sges` mapped `sge` for this WR alone, and the device has finished with it
            // (caller's guarantee).
            unsafe { dma::unmap(&self.device, sge, resources.sges.dir) };
        }
        let region = match core::mem::replace(&mut resources.held, Held::Nothing) {
            Held::Nothing => None,
            Held::Probe => {
                self.probes -= 1;
                None
            }
            Held::Sink(sink) => {
                // SAFETY: This WR has invalidated the sink, or else the sinks are deregistered
                // (caller's guarantee).
                unsafe { self.sinks.release(sink) };
                None
            }
            Held::Mapped(mapped) => {
                // SAFETY: The device has finished with this WR (caller's guarantee), which is the
                // last with SGEs of `mapped`, and slots are freed in order.
                unsafe { self.spare_lists.unmap(mapped) };
                None
            }
            Held::Mr(mut mr, state) => {
                if status == WcStatus::Success {
                    // SAFETY: The WR has succeeded, and `state` is what it does to the key.
                    unsafe { mr.finish_key_change(state) };
                }
                Some(mr)
            }
        };
        let memory = resources.memory.take();
        let tag = resources.tag.take();
        if memory.is_some() || tag.is_some() || status != WcStatus::Success {
            give_back(SendCompletion {
                status,
                memory,
                region,
                tag,
            });
        }
    }

    /// Gives back every WR that it holds, as failed.
    ///
    /// # Safety
    ///
    /// The QP is destroyed or in RESET, or nothing was ever posted.
    pub(super) unsafe fn flush(&mut self, mut give_back: impl FnMut(SendCompletion<M, T>)) {
        // Their keys may still be valid, and lead to memory that the slots own.
        self.sinks.deregister();
        while let Some((index, status)) = self.ring.pop_unfinished() {
            // SAFETY: The device has let go of every WR (caller's guarantee), and the sinks are gone.
            unsafe { self.release(index, status, &mut give_back) };
        }
    }
}

impl<M: Memory, T> Drop for Sq<M, T> {
    fn drop(&mut self) {
        // SAFETY: The device has let go of whatever was posted (type invariant).
        unsafe { self.flush(drop) };
    }
}
