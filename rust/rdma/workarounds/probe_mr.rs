// SPDX-License-Identifier: GPL-2.0

//! An MR of one byte that an iWARP peer may read and write. It works round two bugs of siw.
//!
//! Both bugs are the peer's, and nothing shows which driver a peer has. So every iWARP QP has this
//! MR, and describes it in a [`ProbeMrDesc`] at the end of its private data. The passive side does
//! so only if the active side has. With a peer that describes none, the MR is never registered.
//!
//! 1. A probe is a READ of no bytes, which needs no rkey. But a busy siw answers one with the key
//!    and length of its previous WR, and ends the connection (`siw_activate_tx()`, Linux 7.3.8). So
//!    a probe reads the peer's byte instead.
//! 2. siw does not read what arrives while it is still accepting, until more arrives
//!    (`siw_accept()`, Linux 7.3.8). The passive side may not send first, so both ends would wait.
//!    So the active side kicks the peer's receive path with a few WRITEs of no bytes. No rkey is
//!    checked for those, which matters since the peer can register its MR only after accepting.
//!    A passive side that is not siw says in its description that it needs none.

use crate::device::Device;
use crate::dma;
use crate::mr::frwr::Frwr;
use crate::mr::RemoteAddr;
use crate::quirks::Quirk;
use crate::wr::{Direction, SendWr, WrChain, NO_SLOT};
use kernel::prelude::*;
use kernel::sync::atomic::{Acquire, Atomic, AtomicFlag, Relaxed, Release};
use kernel::sync::SetOnce;
use kernel::time::Msecs;
use kernel_ext::bytes::Bytes;
use kernel_ext::chunk::Chunk;
use kernel_ext::job::Trigger;
use kernel_ext::memory::Cursor;
use portable::probe_mr::{ProbeMrDesc, NEEDS_NO_KICK};

/// The wait before each kick.
const KICK_DELAYS: [Msecs; 4] = [50, 200, 800, 3200];

pub(crate) struct ProbeMr {
    /// Before the byte, so that the rkey is dead when that is freed.
    mr: Frwr,
    _byte: Bytes,
    /// The peer's byte. It is set once the QP is connected.
    peer: SetOnce<RemoteAddr>,
    /// The REG_MR must go before the next WR.
    owes_reg_mr: AtomicFlag,
    /// An index into [`KICK_DELAYS`], past its end when no kick is due.
    next_kick: Atomic<usize>,
}

impl ProbeMr {
    pub(crate) fn is_needed(device: &Device) -> bool {
        device.attr().iwarp
    }

    /// The WRs that a QP on `device` needs for this, beyond the slots of its send ring.
    pub(crate) fn extra_wrs(device: &Device) -> usize {
        if Self::is_needed(device) {
            1 + KICK_DELAYS.len()
        } else {
            0
        }
    }

    pub(crate) fn new(device: &Device) -> Result<Self> {
        let mut byte = Bytes::default();
        byte.push_chunk(Chunk::from_elem(0, 1, GFP_KERNEL)?, GFP_KERNEL)?;
        let mut mr = Frwr::new(device, 1)?;
        mr.reserve(1)?;
        let base = if device.has_quirk(Quirk::AcceptMissesData) {
            0
        } else {
            NEEDS_NO_KICK
        };
        // SAFETY: `mr` is new, so its key is invalid. It is dropped before `byte`, which the CPU
        // never reads.
        unsafe {
            mr.map(
                &byte,
                &mut Cursor::default(),
                1,
                dma::BIDIRECTIONAL,
                base.into(),
            )
        }?;
        Ok(Self {
            mr,
            _byte: byte,
            peer: SetOnce::new(),
            owes_reg_mr: AtomicFlag::new(false),
            next_kick: Atomic::new(KICK_DELAYS.len()),
        })
    }

    /// The bytes that follow the protocol's private data.
    pub(crate) fn descriptor(&self) -> [u8; 16] {
        let ours = self.mr.remote();
        let descriptor = ProbeMrDesc {
            rkey: ours.rkey,
            // That is an offset in a page and perhaps `NEEDS_NO_KICK`, which fits.
            addr: ours.addr as u32,
        };
        descriptor.encode()
    }

    /// Splits a peer's private data into the protocol's own and the peer's byte, if it names one.
    pub(crate) fn split(data: &[u8]) -> (&[u8], Option<RemoteAddr>) {
        match ProbeMrDesc::split(data) {
            Some((rest, ProbeMrDesc { rkey, addr })) => {
                let addr = addr.into();
                (rest, Some(RemoteAddr { rkey, addr }))
            }
            None => (data, None),
        }
    }

    /// Aims probes at `peer`, once, when the QP has been connected. The active side passes the job
    /// that calls [`ProbeMr::kick_rx`].
    ///
    /// The MR is registered only by the first post. qedr's accept returns before the QP may be
    /// posted to, and no peer probes before it has had a SEND.
    pub(crate) fn connect(&self, peer: RemoteAddr, kick_job: Option<&Trigger>) -> Result {
        if !self.peer.populate(peer) {
            return Err(EINVAL);
        }
        self.owes_reg_mr.store(true, Release);
        if let (Some(kick_job), 0) = (kick_job, peer.addr & u64::from(NEEDS_NO_KICK)) {
            self.next_kick.store(0, Release);
            kick_job.schedule_after(KICK_DELAYS[0]);
        }
        Ok(())
    }

    /// Posts the REG_MR, if that is still to be done. Only the send queue calls it.
    ///
    /// # Safety
    ///
    /// As for [`ProbeMr::post`].
    #[inline]
    pub(crate) unsafe fn register(&self, qp: *mut sys::ib_qp) -> Result {
        if !self.owes_reg_mr.load(Acquire) {
            return Ok(());
        }
        self.owes_reg_mr.store(false, Relaxed);
        // The byte is also the sink of our own probes, and iWARP writes a sink by its rkey.
        let access =
            sys::IB_ACCESS_LOCAL_WRITE | sys::IB_ACCESS_REMOTE_WRITE | sys::IB_ACCESS_REMOTE_READ;
        // SAFETY: The caller guarantees of `qp` what `post` needs.
        unsafe { self.post(qp, SendWr::reg_mr(&self.mr, access as c_int), &mut []) }
    }

    /// One run of `kick_job`: posts the kick that is due, and schedules the next.
    ///
    /// # Safety
    ///
    /// As for [`ProbeMr::post`].
    pub(crate) unsafe fn kick_rx(&self, qp: *mut sys::ib_qp, kick_job: &Trigger) {
        let index = self.next_kick.load(Acquire);
        if index >= KICK_DELAYS.len() {
            return;
        }
        let Some(&peer) = self.peer.as_ref() else {
            return;
        };
        self.next_kick.store(index + 1, Relaxed);
        let empty = dma::empty_sge(self.mr.device());
        // SAFETY: The caller guarantees of `qp` what `post` needs.
        let posted = unsafe { self.post(qp, SendWr::Rdma(Direction::Write, peer), &mut [empty]) };
        if let (Ok(()), Some(&delay)) = (posted, KICK_DELAYS.get(index + 1)) {
            kick_job.schedule_after(delay);
        }
    }

    /// Posts an unsignaled WR that names no memory but the byte. If it fails later, the send queue
    /// sees a WC for none of its slots, and takes that for a flush.
    ///
    /// # Safety
    ///
    /// `qp` is a live QP on the MR's device, has [`ProbeMr::extra_wrs`] to spare, and is destroyed
    /// before `self` is dropped.
    #[inline(never)]
    unsafe fn post(&self, qp: *mut sys::ib_qp, wr: SendWr, sges: &mut [sys::ib_sge]) -> Result {
        let mut chain = WrChain::new(false);
        chain.push(wr, NO_SLOT, sges, false)?;
        // SAFETY: `qp` is live, and `self` keeps the MR and the byte for as long (caller's
        // guarantee). `sges` outlives the call, in which the driver copies it.
        let posted = unsafe { chain.post(self.mr.device().raw(), qp) };
        posted.map(drop).map_err(|refusal| refusal.error)
    }

    /// The local sink and the remote source of a probe, once the QP is connected.
    pub(crate) fn probe_ends(&self) -> Option<(sys::ib_sge, RemoteAddr)> {
        Some((self.mr.sge(1), *self.peer.as_ref()?))
    }
}
