// SPDX-License-Identifier: GPL-2.0

//! One byte that an iWARP peer may always read, as the target of its probes.
//!
//! A read of no bytes needs no key, but siw answers one that finds it busy with the key and length
//! of its previous request, and ends the connection. So each end names a beacon at the end of its
//! private data: a be32 key, a be32 address and [`MARK`]. A peer that names none gets empty reads.

use super::chain::{Chain, Work};
use crate::mr::{FastMr, PageTable};
use crate::{dma, Device, Remote};
use kernel::prelude::*;
use kernel::sync::SetOnce;
use kernel_ext::bytes::Bytes;
use kernel_ext::memory::Cursor;

const MARK: &[u8; 8] = b"ulpprobe";

pub(crate) struct Beacon {
    /// Before the byte, so that the key is dead when that is freed.
    region: FastMr,
    _byte: Bytes,
    /// The peer's beacon. It is set when ours is registered.
    peer: SetOnce<Remote>,
}

impl Beacon {
    pub(crate) fn new(device: &Device) -> Result<Self> {
        let mut byte = Bytes::default();
        byte.push_chunk(KVec::from_elem(0, 1, GFP_KERNEL)?, GFP_KERNEL)?;
        let (mut region, mut table) = (FastMr::new(device, 1)?, PageTable::new(1)?);
        // SAFETY: The region is new, and is dropped before the byte, at which nobody looks.
        unsafe { region.map(&byte, &mut Cursor::default(), 1, dma::BOTH_WAYS, &mut table) }?;
        Ok(Self {
            region,
            _byte: byte,
            peer: SetOnce::new(),
        })
    }

    /// What follows the protocol's private data.
    pub(crate) fn notice(&self) -> [u8; 16] {
        let Remote { key, address } = self.region.remote();
        let mark = u64::from_be_bytes(*MARK);
        (u128::from(key) << 96 | u128::from(address) << 64 | u128::from(mark)).to_be_bytes()
    }

    /// Parts a peer's private data into the protocol's own and its beacon, if it names one.
    pub(crate) fn split(data: &[u8]) -> Option<(&[u8], Remote)> {
        let (rest, address) = data.strip_suffix(MARK)?.split_last_chunk()?;
        let (rest, key) = rest.split_last_chunk()?;
        let (key, address) = (
            u32::from_be_bytes(*key),
            u32::from_be_bytes(*address).into(),
        );
        Some((rest, Remote { key, address }))
    }

    /// Registers it, once, and aims probes at `peer`. iWARP takes no request before it connects.
    ///
    /// # Safety
    ///
    /// `queue_pair` is alive and on the beacon's device, and is destroyed before the beacon is
    /// dropped. It has room for one request more than its [`SendQueue`](super::SendQueue) uses.
    pub(crate) unsafe fn light(&self, queue_pair: *mut sys::ib_qp, peer: Remote) -> Result {
        if !self.peer.populate(peer) {
            return Err(EINVAL);
        }
        // It is also the sink of our own probes, which iWARP writes by key.
        let access =
            sys::IB_ACCESS_LOCAL_WRITE | sys::IB_ACCESS_REMOTE_WRITE | sys::IB_ACCESS_REMOTE_READ;
        let mut chain = Chain::new();
        // It has no slot, so only its failure is reported, and as a flush.
        chain.push(
            Work::register(&self.region, access as c_int),
            usize::MAX,
            &mut [],
            false,
        );
        // SAFETY: The caller vouches for the queue pair, and keeps the region for as long.
        let posted = unsafe { chain.post(&self.region.mr.device, queue_pair) };
        posted.map(drop).ok_or(ENOTCONN)
    }

    /// The two ends of a probe, once there is a peer.
    pub(super) fn probe(&self) -> Option<(sys::ib_sge, Remote)> {
        let sink = sys::ib_sge {
            addr: self.region.remote().address,
            length: 1,
            lkey: self.region.mr.local_key(),
        };
        Some((sink, *self.peer.as_ref()?))
    }
}
