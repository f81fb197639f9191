// SPDX-License-Identifier: GPL-2.0

//! The right to stage one operation, with a method for each kind.

use super::rw::{RdmaRw, RwCtx};
use super::sq::{BodyAt, Held, Resources, Sq};
use crate::atomic::Atomic;
use crate::dma;
use crate::mr::fast_reg::{FastRegMr, KeyState};
use crate::mr::RemoteAddr;
use crate::wc::WcStatus;
use crate::wr::SendWr;
use kernel_ext::memory::{Cursor, Memory};

/// The part of a SEND that is not copied. The device reads it in place.
pub struct Body<M> {
    /// The memory that it is part of, which comes back when the SEND has finished.
    pub memory: M,
    /// Where in that memory it starts.
    pub start: Cursor,
    /// Its length. Each contiguous piece takes an SGE, and with the head's they must fit in
    /// [`SendQueue::max_sge`](crate::SendQueue::max_sge).
    pub len: usize,
}

/// The options of a SEND. By default all are off.
#[doc(alias = "ib_send_flags")]
#[derive(Clone, Copy, Debug, Default)]
pub struct SendFlags {
    /// Ask for a WC. Without one, the memory and the tag come back with a later WR's WC. The queue
    /// also signals as many WRs as it needs to keep moving.
    #[doc(alias = "IB_SEND_SIGNALED")]
    pub signaled: bool,
    /// Give the tag back only when this SEND, and every WR before it, has reached the peer.
    ///
    /// On InfiniBand and RoCE any WC means that. On iWARP it does not, so a
    /// [probe](SendPermit::probe) follows the SEND and carries the tag.
    pub confirmed: bool,
    /// Wake a peer that [waits for solicited SENDs](crate::Next::WaitForSolicited), by this SEND or
    /// by one that is posted right behind it. A signaled SEND always does. On iWARP
    /// the peer wakes for every SEND.
    #[doc(alias = "IB_SEND_SOLICITED")]
    pub solicited: bool,
    /// Start only when earlier RDMA READs and atomics have finished.
    #[doc(alias = "IB_SEND_FENCE")]
    pub fenced: bool,
}

/// Room for one operation in a [`SendQueue`](crate::SendQueue), from
/// [`SendQueue::room`](crate::SendQueue::room).
///
/// Each method *stages* the operation: it moves the memory, the MR and the tag into the queue, for
/// the next [`SendQueue::post`](crate::SendQueue::post). No method returns an error. If a WR cannot
/// be built, the queue fails as it would had the device refused it. `post` then says so, and
/// [`QueuePair::close`](crate::QueuePair::close) gives everything back.
#[doc(alias = "ib_send_wr")]
pub struct SendPermit<'a, M: Memory, T> {
    sq: &'a mut Sq<M, T>,
    rw: &'a mut RwCtx<M, T>,
}

impl<'a, M: Memory, T> SendPermit<'a, M, T> {
    /// The ring of `sq` has room, and `rw` is idle.
    #[inline(always)]
    pub(super) fn new(sq: &'a mut Sq<M, T>, rw: &'a mut RwCtx<M, T>) -> Self {
        Self { sq, rw }
    }

    /// Stages a SEND: a copy of `head`, and then `body`. The head has 1 to
    /// [`HEAD_CAPACITY`](crate::HEAD_CAPACITY) bytes.
    #[doc(alias = "IB_WR_SEND")]
    #[inline]
    pub fn send(self, head: &[u8], body: Option<Body<M>>, flags: SendFlags, tag: Option<T>) {
        let write = |to: &mut [u8]| to.copy_from_slice(head);
        let mut cursor = body.as_ref().map(|body| body.start).unwrap_or_default();
        let body = body.map(|Body { memory, len, .. }| BodyAt {
            memory,
            cursor: &mut cursor,
            len,
        });
        self.stage_send(head.len(), write, body, flags, tag);
    }

    /// As [`SendPermit::send`], with the next `len` bytes of `memory` as the body. It moves `cursor`
    /// past them, for the next SEND.
    #[inline(always)]
    pub fn send_next(
        self,
        head: &[u8],
        memory: M,
        cursor: &mut Cursor,
        len: usize,
        flags: SendFlags,
        tag: Option<T>,
    ) {
        let body = BodyAt {
            memory,
            cursor,
            len,
        };
        self.stage_send(
            head.len(),
            |to| to.copy_from_slice(head),
            Some(body),
            flags,
            tag,
        );
    }

    /// Stages a SEND of `len` bytes, 1 to [`HEAD_CAPACITY`](crate::HEAD_CAPACITY), which `write`
    /// makes in place. Any byte that it leaves alone is from an earlier SEND of this queue.
    #[inline(always)]
    pub fn send_with(
        self,
        len: usize,
        flags: SendFlags,
        tag: Option<T>,
        write: impl FnOnce(&mut [u8]),
    ) {
        self.stage_send(len, write, None, flags, tag);
    }

    #[inline(always)]
    fn stage_send(
        self,
        head_len: usize,
        write: impl FnOnce(&mut [u8]),
        body: Option<BodyAt<'_, M>>,
        flags: SendFlags,
        mut tag: Option<T>,
    ) {
        let sq = self.sq;
        let mut probe_tag = None;
        if flags.confirmed && sq.device().attr().iwarp {
            probe_tag = tag.take();
        }
        let wr = SendWr::Send {
            inline: body.is_none() && head_len <= sq.max_inline_data(),
            solicited: flags.solicited,
            fenced: sq.fences_send(flags.fenced),
        };
        let signaled = flags.signaled || flags.confirmed;
        sq.stage_send(wr, head_len, write, body, tag, signaled);
        if probe_tag.is_some() {
            sq.stage_probe(probe_tag);
        }
    }

    /// Stages a probe: an RDMA READ of nothing, which the peer's device answers without its
    /// protocol's help. `tag` comes back with that answer, when every earlier WR has reached the peer.
    ///
    /// On iWARP, see [`SendQueue::has_safe_probes`](crate::SendQueue::has_safe_probes).
    pub fn probe(self, tag: T) {
        self.sq.stage_probe(Some(tag));
    }

    /// Stages an RDMA READ or WRITE of any size. A `tag` comes back when the bytes have arrived, and
    /// needs no later WR for that.
    ///
    /// A large one takes many WRs, which [`SendQueue::post`](crate::SendQueue::post) stages as room
    /// comes free. The queue has no room for anything else until all are staged, or on siw until a
    /// READ has finished. The memory may come back in an earlier completion than the tag.
    ///
    /// The queue fails unless the device [allows the rkey](crate::DeviceAttr::allows_rkey).
    #[doc(
        alias = "IB_WR_RDMA_READ",
        alias = "IB_WR_RDMA_WRITE",
        alias = "rdma_rw_ctx_post"
    )]
    pub fn rdma_rw(self, transfer: RdmaRw<M>, tag: Option<T>) {
        self.rw.start(self.sq, transfer, tag);
    }

    /// Stages an atomic, which leaves the old value in the first 8 bytes of `result`.
    ///
    /// The queue fails unless [`Atomic::is_possible`] holds, and those bytes are writable and
    /// contiguous.
    pub fn atomic(self, atomic: Atomic, remote: RemoteAddr, result: M, tag: Option<T>) {
        let sq = self.sq;
        let mut resources = Resources::with_tag(tag);
        let mut wr = Err(WcStatus::NotPosted);
        if result.is_writable() && atomic.is_possible(sq.device().attr(), remote) {
            let mut start = Cursor::default();
            // SAFETY: `result` is writable, and goes into `resources`, which is staged next.
            let mapped =
                unsafe { sq.map_sges(&mut resources, &result, &mut start, 8, 1, dma::FROM_DEVICE) };
            wr = match mapped {
                Ok(8) => Ok(SendWr::Atomic(atomic, remote)),
                _ => Err(WcStatus::Unmappable),
            };
        }
        resources.set_memory(Some(result));
        sq.stage(resources, wr, true);
    }

    /// Stages the REG_MR of a [mapped](FastRegMr::map) MR, whose rkey is valid from the next WR on.
    /// If the rkey may be valid already, a LOCAL_INV goes first.
    ///
    /// It is signaled. Keep the MR that its completion gives back, since dropping that ends the rkey.
    #[doc(alias = "IB_WR_REG_MR")]
    pub fn reg_mr(self, mut region: FastRegMr, tag: T) {
        let is_ready = region.is_mapped_on(self.sq.device()) && region.prepare_reg_mr().is_ok();
        if is_ready {
            if !region.is_invalid() {
                self.sq.stage_bare(SendWr::local_inv(region.remote().rkey));
            } else if self.sq.may_repeat_reg_mr() {
                self.sq.stage_bare(SendWr::local_inv(region.last_rkey()));
            }
        }
        let wr = SendWr::reg_mr(region.frwr(), region.access_flags());
        self.change_key(region, KeyState::Valid, is_ready.then_some(wr), true, tag);
    }

    /// Stages a LOCAL_INV. The rkey is invalid when the MR comes back with success. Unless the WR is
    /// `signaled`, that waits for a later WR's WC.
    #[doc(alias = "IB_WR_LOCAL_INV")]
    pub fn local_inv(self, region: FastRegMr, signaled: bool, tag: T) {
        let wr = SendWr::local_inv(region.remote().rkey);
        let wr = region.is_mapped_on(self.sq.device()).then_some(wr);
        self.change_key(region, KeyState::Invalid, wr, signaled, tag);
    }

    /// Stages `wr`, which on success leaves the key of `mr` in `state`. With none the queue fails.
    fn change_key(
        self,
        mut mr: FastRegMr,
        state: KeyState,
        wr: Option<SendWr>,
        signaled: bool,
        tag: T,
    ) {
        if wr.is_some() {
            mr.begin_key_change();
        }
        let wr = wr.ok_or(WcStatus::NotPosted);
        let mut resources = Resources::with_tag(Some(tag));
        resources.hold(Held::Mr(mr, state));
        self.sq.stage(resources, wr, signaled);
    }
}

/// Room for one WR on an MR, from [`SendQueue::mr_room`](crate::SendQueue::mr_room).
pub struct MrPermit<'a, M: Memory, T>(SendPermit<'a, M, T>);

impl<'a, M: Memory, T> MrPermit<'a, M, T> {
    #[inline(always)]
    pub(super) fn new(permit: SendPermit<'a, M, T>) -> Self {
        Self(permit)
    }

    /// As [`SendPermit::reg_mr`].
    pub fn reg_mr(self, mr: FastRegMr, tag: T) {
        self.0.reg_mr(mr, tag);
    }

    /// As [`SendPermit::local_inv`].
    pub fn local_inv(self, mr: FastRegMr, signaled: bool, tag: T) {
        self.0.local_inv(mr, signaled, tag);
    }
}
