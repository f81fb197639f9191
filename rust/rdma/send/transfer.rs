// SPDX-License-Identifier: GPL-2.0

//! RDMA reads and writes, cut into as many requests as the device needs.

use super::chain::Work;
use super::requests::{Held, Requests, Slot};
use crate::mr::{FastMr, PageTable};
use crate::{dma, Device, Lkey, RemoteAddr, SendCompletion, WcStatus};
use kernel::prelude::*;
use kernel_ext::memory::{Cursor, Memory};

pub(super) const SINKS: usize = 2;
const SINK_PAGES: usize = 64;
/// Well under what any device takes in one request.
const LONGEST_REQUEST: usize = 1 << 23;

/// Which way the bytes go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the peer.
    Read,
    /// To the peer.
    Write,
}

/// This host's end of a transfer.
pub enum Local<M> {
    /// Memory, from its first byte. For a read it must be writable.
    Memory(M),
    /// An address in an [`OdpMr`](crate::OdpMr).
    OnDemand(Lkey, u64),
}

/// A read or a write.
pub struct RdmaRw<M> {
    /// Which way the bytes go.
    pub direction: Direction,
    /// This host's end.
    pub local: Local<M>,
    /// The peer's end.
    pub remote: RemoteAddr,
    /// How many bytes; at least 1.
    pub len: usize,
}

/// What is left of a transfer.
pub(super) struct Underway<M, T> {
    rest: RdmaRw<M>,
    cursor: Cursor,
    tag: Option<T>,
}

impl<M, T> Underway<M, T> {
    fn into_parts(self) -> (Option<M>, Option<T>) {
        match self.rest.local {
            Local::Memory(memory) => (Some(memory), self.tag),
            Local::OnDemand(..) => (None, self.tag),
        }
    }

    pub(super) fn abandon(self) -> SendCompletion<M, T> {
        let (memory, tag) = self.into_parts();
        SendCompletion {
            status: WcStatus::WrFlushErr,
            memory,
            region: None,
            tag,
        }
    }
}

/// Regions for the local end of reads, which on iWARP the peer writes by key.
///
/// # Invariants
///
/// The key of a region that is not busy is invalid, and no request uses its pages.
pub(super) struct Sinks {
    /// Each with whether it is busy.
    regions: KVec<(FastMr, bool)>,
    table: PageTable,
    /// The reads on iWARP that have not finished. Nothing else is staged meanwhile: the peer's
    /// device may deliver a frame before it has served, or refused, a read that came first.
    pub(super) holding_back: u8,
}

impl Sinks {
    pub(super) fn new(device: &Device, needed: bool) -> Result<Self> {
        let (count, pages) = if needed {
            (
                SINKS,
                SINK_PAGES.min(device.attr().max_fast_reg_page_list_len),
            )
        } else {
            (0, 0)
        };
        let mut regions = KVec::new();
        for _ in 0..count {
            regions.push((FastMr::new(device, pages)?, false), GFP_KERNEL)?;
        }
        Ok(Self {
            regions,
            table: PageTable::new(pages)?,
            holding_back: 0,
        })
    }

    /// # Safety
    ///
    /// The sink's key has been invalidated, or the sinks deregistered.
    pub(super) unsafe fn put_back(&mut self, index: u8) {
        if let Some((region, busy)) = self.regions.get_mut(usize::from(index)) {
            // SAFETY: The caller vouches for the key, and its requests have finished.
            unsafe { region.unmap() };
            *busy = false;
            self.holding_back = self.holding_back.saturating_sub(1);
        }
    }

    pub(super) fn deregister(&mut self) {
        self.regions.clear();
    }
}

/// The last request of one step of a transfer, not yet staged.
struct Piece<M, T> {
    slot: Slot<M, T>,
    work: Result<Work, WcStatus>,
    len: usize,
}

impl<M: Memory, T> Requests<M, T> {
    pub(super) fn begin_transfer(&mut self, rest: RdmaRw<M>, tag: Option<T>) {
        // Only the first sink lacks an invalidation before it. Any sink's key will do: it is
        // invalid by the time that this runs.
        if rest.direction == Direction::Read && self.may_repeat_registration() {
            if let Some((sink, _)) = self.sinks.regions.first() {
                self.stage_invalidation(sink.remote().rkey);
            }
        }
        self.transfer = Some(Underway {
            rest,
            cursor: Cursor::default(),
            tag,
        });
        self.continue_transfer();
    }

    #[inline(always)]
    pub(super) fn continue_transfer(&mut self) {
        while self.transfer.is_some() && self.has_room() && self.step() {}
    }

    /// Stages the next piece. Returns `false` if that must wait for a sink.
    fn step(&mut self) -> bool {
        let Some(mut underway) = self.transfer.take() else {
            return false;
        };
        let Some(Piece {
            mut slot,
            work,
            len,
        }) = self.next_piece(&mut underway)
        else {
            self.transfer = Some(underway);
            return false;
        };
        let rest = &mut underway.rest;
        rest.len -= len;
        rest.remote.addr = rest.remote.addr.wrapping_add(len as u64);
        let work = work.and_then(|work| (len != 0).then_some(work).ok_or(WcStatus::Unmappable));
        if rest.len != 0 && work.is_ok() {
            self.transfer = Some(underway);
            self.stage(slot, work);
            return true;
        }
        let needs_probe = rest.direction == Direction::Write && self.device.attr().iwarp;
        (slot.memory, slot.tag) = underway.into_parts();
        let confirming = slot.tag.take_if(|_| needs_probe);
        slot.signaled |= slot.tag.is_some();
        self.stage(slot, work);
        if confirming.is_some() {
            self.stage_probe(confirming);
        }
        true
    }

    fn next_piece(&mut self, underway: &mut Underway<M, T>) -> Option<Piece<M, T>> {
        let RdmaRw {
            direction,
            local,
            remote,
            len,
        } = &mut underway.rest;
        let (is_read, most) = (*direction == Direction::Read, LONGEST_REQUEST.min(*len));
        let (mut slot, cursor) = (Slot::new(None, is_read), &mut underway.cursor);
        let gathered = match local {
            // A stale key, or another device's, could equal the one that opens all of memory.
            Local::OnDemand(key, _)
                if key.0 == self.device.lkey() || !self.device.attr().on_demand_paging =>
            {
                Err(WcStatus::Unmappable)
            }
            Local::OnDemand(key, address) => {
                let segment = sys::ib_sge {
                    addr: *address,
                    length: most as u32,
                    lkey: key.0,
                };
                *address = address.wrapping_add(most as u64);
                self.add_borrowed(&mut slot, segment).map(|()| most)
            }
            Local::Memory(memory) if is_read && !memory.is_writable() => Err(WcStatus::Unmappable),
            Local::Memory(memory) if is_read && !self.sinks.regions.is_empty() => {
                // SAFETY: It is writable, and `step` keeps it at least until this piece is done.
                return unsafe { self.read_into_sink(memory, cursor, most, *remote) };
            }
            Local::Memory(memory) => {
                let (spans, way) = match is_read {
                    true => (self.device.attr().max_sge_rd, dma::FROM_DEVICE),
                    false => (usize::MAX, dma::TO_DEVICE),
                };
                // SAFETY: As above.
                unsafe { self.gather(&mut slot, memory, cursor, most, spans, way) }
            }
        };
        Some(Piece {
            slot,
            work: gathered.map(|_| Work::Transfer(*direction, *remote)),
            len: gathered.unwrap_or(0),
        })
    }

    /// Stages the registration of a sink, and perhaps a read into it. The piece ends its key.
    ///
    /// # Safety
    ///
    /// `memory` is writable, and is kept until the piece is given back.
    unsafe fn read_into_sink(
        &mut self,
        memory: &M,
        cursor: &mut Cursor,
        most: usize,
        remote: RemoteAddr,
    ) -> Option<Piece<M, T>> {
        let Sinks { regions, table, .. } = &mut self.sinks;
        let (index, (sink, busy)) = regions
            .iter_mut()
            .enumerate()
            .find(|(_, (_, busy))| !busy)?;
        let mut slot = Slot::new(None, true);
        (*busy, slot.held) = (true, Held::Sink(index as u8));
        // SAFETY: It was not busy. It is unmapped or dropped before the piece is given back.
        let mapped = unsafe {
            sink.inc_rkey();
            sink.map(memory, cursor, most, dma::FROM_DEVICE, table)
        };
        let Ok(len) = mapped else {
            return Some(Piece {
                slot,
                work: Err(WcStatus::Unmappable),
                len: 0,
            });
        };
        let RemoteAddr {
            rkey: key,
            addr: address,
        } = sink.remote();
        let segment = sys::ib_sge {
            addr: address,
            length: len as u32,
            lkey: sink.mr.lkey(),
        };
        let register = Work::register(
            sink,
            (sys::IB_ACCESS_LOCAL_WRITE | sys::IB_ACCESS_REMOTE_WRITE) as c_int,
        );
        self.stage(Slot::new(None, false), Ok(register));
        // siw answers no read of the peer's while a fence holds it up, so two could deadlock.
        if self.device.attr().iwarp {
            self.sinks.holding_back += 1;
            let work = Work::ReadAndInvalidate(remote, segment.lkey);
            let work = self.add_borrowed(&mut slot, segment).map(|()| work);
            return Some(Piece { slot, work, len });
        }
        let mut read = Slot::new(None, true);
        let added = self.add_borrowed(&mut read, segment);
        self.stage(
            read,
            added.map(|()| Work::Transfer(Direction::Read, remote)),
        );
        Some(Piece {
            slot,
            work: Ok(Work::Invalidate { key, fenced: true }),
            len,
        })
    }
}
