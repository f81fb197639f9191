// SPDX-License-Identifier: GPL-2.0

//! One byte that an iWARP peer may always read and write, which gets round two faults of siw.
//!
//! A read of no bytes needs no key, but siw answers one that finds it busy with the key and length
//! of its previous request, and ends the connection. So each end names a beacon in a [`ProbeMrDesc`]
//! at the end of its private data. A peer that names none gets empty reads.
//!
//! What reaches siw while it is still accepting is not read until more arrives, and the accepting
//! end may not speak first. So the connecting end nudges: it writes no bytes, a few times. It must
//! not use the key yet, which the accepting end can register only once it has accepted.

use super::chain::{Chain, Work};
use crate::mr::{FastMr, PageTable};
use crate::{dma, Device, Direction, RemoteAddr};
use kernel::prelude::*;
use kernel::sync::atomic::{Acquire, Atomic, Relaxed, Release};
use kernel::sync::SetOnce;
use kernel::time::Msecs;
use kernel_ext::bytes::Bytes;
use kernel_ext::chunk::Chunk;
use kernel_ext::job::Trigger;
use kernel_ext::memory::Cursor;
use portable::probe_mr::ProbeMrDesc;

/// The wait before each nudge.
const NUDGES: [Msecs; 4] = [50, 200, 800, 3200];

pub(crate) struct ProbeMr {
    /// Before the byte, so that the key is dead when that is freed.
    region: FastMr,
    _byte: Bytes,
    /// The peer's beacon. It is set when ours is registered.
    peer: SetOnce<RemoteAddr>,
    /// An index into [`NUDGES`], past its end when none is due.
    next_nudge: Atomic<usize>,
}

impl ProbeMr {
    /// The requests that it posts in all. They take no slot of a [`SendQueue`](super::SendQueue).
    pub(crate) const REQUESTS: usize = 1 + NUDGES.len();

    pub(crate) fn new(device: &Device) -> Result<Self> {
        let mut byte = Bytes::default();
        byte.push_chunk(Chunk::from_elem(0, 1, GFP_KERNEL)?, GFP_KERNEL)?;
        let (mut region, mut table) = (FastMr::new(device, 1)?, PageTable::new(1)?);
        // SAFETY: The region is new, and is dropped before the byte, at which nobody looks.
        unsafe { region.map(&byte, &mut Cursor::default(), 1, dma::BOTH_WAYS, &mut table) }?;
        Ok(Self {
            region,
            _byte: byte,
            peer: SetOnce::new(),
            next_nudge: Atomic::new(NUDGES.len()),
        })
    }

    /// What follows the protocol's private data.
    pub(crate) fn notice(&self) -> [u8; 16] {
        let RemoteAddr {
            rkey: key,
            addr: address,
        } = self.region.remote();
        // The address of a region's first byte is its offset in its page.
        let address = address as u32;
        ProbeMrDesc { key, address }.encode()
    }

    /// Parts a peer's private data into the protocol's own and its beacon, if it names one.
    pub(crate) fn split(data: &[u8]) -> Option<(&[u8], RemoteAddr)> {
        let (rest, ProbeMrDesc { key, address }) = ProbeMrDesc::split(data)?;
        let address = address.into();
        Some((
            rest,
            RemoteAddr {
                rkey: key,
                addr: address,
            },
        ))
    }

    /// Registers it, once, and aims probes at `peer`. iWARP takes no request before it connects.
    /// The connecting end gives the job that calls [`ProbeMr::nudge`].
    ///
    /// # Safety
    ///
    /// As for [`ProbeMr::post`].
    pub(crate) unsafe fn light(
        &self,
        queue_pair: *mut sys::ib_qp,
        peer: RemoteAddr,
        nudger: Option<&Trigger>,
    ) -> Result {
        if !self.peer.populate(peer) {
            return Err(EINVAL);
        }
        // It is also the sink of our own probes, which iWARP writes by key.
        let access =
            sys::IB_ACCESS_LOCAL_WRITE | sys::IB_ACCESS_REMOTE_WRITE | sys::IB_ACCESS_REMOTE_READ;
        // SAFETY: The requirements are the same.
        unsafe {
            self.post(
                queue_pair,
                Work::register(&self.region, access as c_int),
                &mut [],
            )
        }?;
        if let Some(nudger) = nudger {
            self.next_nudge.store(0, Release);
            nudger.schedule_after(NUDGES[0]);
        }
        Ok(())
    }

    /// One run of `nudger`.
    ///
    /// # Safety
    ///
    /// As for [`ProbeMr::post`].
    pub(crate) unsafe fn nudge(&self, queue_pair: *mut sys::ib_qp, nudger: &Trigger) {
        let index = self.next_nudge.load(Acquire);
        let Some((byte, peer)) = self.probe().filter(|_| index < NUDGES.len()) else {
            return;
        };
        self.next_nudge.store(index + 1, Relaxed);
        // SAFETY: The requirements are the same.
        let posted = unsafe {
            self.post(
                queue_pair,
                Work::Transfer(Direction::Write, peer),
                &mut [sys::ib_sge { length: 0, ..byte }],
            )
        };
        if let (Ok(()), Some(&delay)) = (posted, NUDGES.get(index + 1)) {
            nudger.schedule_after(delay);
        }
    }

    /// Posts a request that names no memory but the beacon's. Only its failure is reported, and
    /// as a flush.
    ///
    /// # Safety
    ///
    /// `queue_pair` is alive and on the beacon's device, has [`ProbeMr::REQUESTS`] to spare, and is
    /// destroyed before the beacon is dropped.
    unsafe fn post(
        &self,
        queue_pair: *mut sys::ib_qp,
        work: Work,
        segments: &mut [sys::ib_sge],
    ) -> Result {
        let mut chain = Chain::new();
        chain.push(work, usize::MAX, segments, false);
        // SAFETY: The caller vouches for the queue pair, and keeps the beacon for as long. The
        // driver copies the segments.
        let posted = unsafe { chain.post(&self.region.mr.device, queue_pair) };
        posted.map(drop)
    }

    /// The two ends of a probe, once there is a peer.
    pub(super) fn probe(&self) -> Option<(sys::ib_sge, RemoteAddr)> {
        let sink = sys::ib_sge {
            addr: self.region.remote().addr,
            length: 1,
            lkey: self.region.mr.lkey(),
        };
        Some((sink, *self.peer.as_ref()?))
    }
}
