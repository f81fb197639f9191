// SPDX-License-Identifier: GPL-2.0

//! MRs for the local end of RDMA READs.
//!
//! On iWARP a READ's response is written by rkey, as an RDMA WRITE is. So its *sink* must be
//! registered for remote writes, and is invalidated again as soon as the READ has finished.

use crate::device::Device;
use crate::dma;
use crate::mr::frwr::Frwr;
use crate::wr::SendWr;
use kernel::prelude::*;
use kernel_ext::memory::{Cursor, Memory};

/// With two, one READ is being served while the next is on its way.
pub(super) const SINKS: usize = 2;
const SINK_PAGES: usize = 64;

struct Sink {
    mr: Frwr,
    is_busy: bool,
}

/// What the WRs of one READ need to know of its sink.
pub(super) struct MappedSink {
    pub(super) reg_mr: SendWr,
    pub(super) sge: sys::ib_sge,
    pub(super) rkey: u32,
}

/// # Invariants
///
/// The key of a sink that is not busy is invalid, and no WR uses its pages.
pub(super) struct Sinks {
    sinks: KVec<Sink>,
    is_iwarp: bool,
    /// It stays 0 on other devices.
    iwarp_reads: u8,
}

impl Sinks {
    /// Without `is_needed` it has no sinks, and allocates nothing.
    pub(super) fn new(device: &Device, is_needed: bool) -> Result<Self> {
        let mut sinks = KVec::new();
        if is_needed {
            let pages = SINK_PAGES.min(device.attr().max_fast_reg_page_list_len);
            for _ in 0..SINKS {
                let mut mr = Frwr::new(device, pages)?;
                mr.reserve(pages)?;
                // INVARIANT: The key of a new MR is invalid.
                let sink = Sink { mr, is_busy: false };
                sinks.push(sink, GFP_KERNEL)?;
            }
        }
        Ok(Self {
            sinks,
            is_iwarp: device.attr().iwarp,
            iwarp_reads: 0,
        })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.sinks.is_empty()
    }

    pub(super) fn any_rkey(&self) -> Option<u32> {
        Some(self.sinks.first()?.mr.remote().rkey)
    }

    /// Whether a READ on iWARP has not finished. A SEND must wait for it, since the peer may deliver
    /// that before it has served, or refused, a READ that came first.
    #[inline]
    pub(super) fn has_iwarp_reads(&self) -> bool {
        self.iwarp_reads != 0
    }

    /// Takes a sink, if one is free, and maps at most `len` bytes of `memory` to it. Its index is
    /// taken even if the mapping fails.
    ///
    /// # Safety
    ///
    /// `memory` is writable, and is kept until that index is released or the sinks are deregistered.
    pub(super) unsafe fn acquire(
        &mut self,
        memory: &impl Memory,
        cursor: &mut Cursor,
        len: usize,
    ) -> Option<(u8, Result<MappedSink>)> {
        let (index, sink) = self
            .sinks
            .iter_mut()
            .enumerate()
            .find(|(_, sink)| !sink.is_busy)?;
        sink.is_busy = true;
        self.iwarp_reads += u8::from(self.is_iwarp);
        let mr = &mut sink.mr;
        // SAFETY: The sink was not busy, so its key is invalid and no WR uses it (type invariant).
        unsafe { mr.inc_rkey() };
        // SAFETY: The sink is as above, and the caller keeps `memory` until it is unmapped.
        let mapped = unsafe { mr.map(memory, cursor, len, dma::BIDIRECTIONAL, 0) };
        let access = sys::IB_ACCESS_LOCAL_WRITE | sys::IB_ACCESS_REMOTE_WRITE;
        let mapped = mapped.map(|len| MappedSink {
            reg_mr: SendWr::reg_mr(mr, access as c_int),
            sge: mr.sge(len as u32),
            rkey: mr.remote().rkey,
        });
        Some((index as u8, mapped))
    }

    /// # Safety
    ///
    /// The WR that invalidates the sink's key has succeeded, or the sinks have been deregistered.
    pub(super) unsafe fn release(&mut self, index: u8) {
        // After `deregister` there is none.
        if let Some(sink) = self.sinks.get_mut(usize::from(index)) {
            sink.mr.sync_for_cpu(0..usize::MAX);
            // SAFETY: The key is invalid, and the WRs before the invalidation have finished too
            // (caller's guarantee).
            unsafe { sink.mr.unmap() };
            // INVARIANT: As just said.
            sink.is_busy = false;
            self.iwarp_reads -= u8::from(self.is_iwarp);
        }
    }

    /// Kills every key, whatever its state. It sleeps.
    pub(super) fn deregister(&mut self) {
        self.sinks.clear();
    }
}
