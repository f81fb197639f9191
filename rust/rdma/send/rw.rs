// SPDX-License-Identifier: GPL-2.0

//! An RDMA READ or WRITE of any size, cut into as many WRs as the device needs.
//!
//! The WRs are staged as the ring has room for them. The last one owns the memory and the tag, so
//! both come back when all have finished.
//!
//! # Why not `rdma_rw`
//!
//! `rdma_rw_ctx_init()` does the same cutting. But it allocates its WRs with `GFP_KERNEL`, and
//! protocols stage under a spinlock or in a softirq. It also posts a whole operation as one chain,
//! for which the send queue would have to be as deep as the largest one.

use super::mapped::Mapped;
use super::sq::{Held, Resources, SendCompletion, Sq};
use crate::dma::{self, DataDirection};
use crate::mr::odp::Lkey;
use crate::mr::RemoteAddr;
use crate::wc::WcStatus;
use crate::wr::{Direction, SendWr};
use kernel_ext::fifo::Node;
use kernel_ext::memory::{Cursor, Memory};

/// Well under what any device takes in one WR.
const MAX_WR_LEN: usize = 1 << 23;

/// This host's end of an [`RdmaRw`].
pub enum Local<M> {
    /// Memory, from its first byte. For a READ it must be writable.
    Memory(M),
    /// An address in an [`OdpMr`](crate::OdpMr).
    OnDemand(Lkey, u64),
}

/// An RDMA READ or WRITE, for [`SendPermit::rdma_rw`](crate::SendPermit::rdma_rw).
#[doc(alias = "rdma_rw_ctx", alias = "ib_rdma_wr")]
pub struct RdmaRw<M> {
    /// Which way the bytes go.
    pub direction: Direction,
    /// This host's end.
    pub local: Local<M>,
    /// The peer's end.
    pub remote: RemoteAddr,
    /// How many bytes, at least 1.
    pub len: usize,
}

/// The last WR of one step, not yet staged, and the bytes that the step moves.
struct Piece<M, T> {
    resources: Resources<M, T>,
    wr: Result<SendWr, WcStatus>,
    len: usize,
}

/// The part of an operation that has not been staged.
struct Remainder<M, T> {
    /// The bytes before `cursor` that no WR has yet. It is dropped before the memory.
    mapped: Option<Node<Mapped>>,
    rw: RdmaRw<M>,
    cursor: Cursor,
    tag: Option<T>,
}

impl<M: Memory, T> Remainder<M, T> {
    fn into_memory_and_tag(self) -> (Option<M>, Option<T>) {
        drop(self.mapped);
        match self.rw.local {
            Local::Memory(memory) => (Some(memory), self.tag),
            Local::OnDemand(..) => (None, self.tag),
        }
    }

    /// Builds the WR for the next bytes. Returns `None` if that must wait for a sink.
    ///
    /// # Safety
    ///
    /// The piece is staged next, and the memory is kept until `sq` has released that WR.
    unsafe fn next_piece(&mut self, sq: &mut Sq<M, T>) -> Option<Piece<M, T>> {
        let is_read = self.rw.direction == Direction::Read;
        let len = self.rw.len.min(MAX_WR_LEN);
        let cursor = &mut self.cursor;
        let mut resources = Resources::default();
        let mapped = &mut self.mapped;
        let added = match &mut self.rw.local {
            _ if !sq.device().attr().allows_rkey(self.rw.remote.rkey) => Err(WcStatus::NotPosted),
            Local::OnDemand(lkey, addr) => match lkey.for_device(sq.device()) {
                Some(lkey) => {
                    let sge = sys::ib_sge {
                        addr: *addr,
                        length: len as u32,
                        lkey,
                    };
                    *addr = addr.wrapping_add(len as u64);
                    sq.add_borrowed_sge(&mut resources, sge).map(|()| len)
                }
                None => Err(WcStatus::Unmappable),
            },
            Local::Memory(memory) if !is_read => {
                // SAFETY: The caller stages the piece and keeps `memory`, which is only read.
                unsafe {
                    add_sges(
                        sq,
                        &mut resources,
                        mapped,
                        memory,
                        cursor,
                        len,
                        dma::TO_DEVICE,
                    )
                }
            }
            Local::Memory(memory) if !memory.is_writable() => Err(WcStatus::Unmappable),
            Local::Memory(memory) if sq.sinks_mut().is_empty() => {
                // SAFETY: The caller stages the piece and keeps `memory`, which is writable.
                unsafe {
                    add_sges(
                        sq,
                        &mut resources,
                        mapped,
                        memory,
                        cursor,
                        len,
                        dma::FROM_DEVICE,
                    )
                }
            }
            Local::Memory(memory) => {
                // SAFETY: The caller stages the piece and keeps `memory`, which is writable.
                return unsafe { read_into_sink(sq, memory, cursor, len, self.rw.remote) };
            }
        };
        Some(Piece {
            resources,
            wr: added.map(|_| SendWr::Rdma(self.rw.direction, self.rw.remote)),
            len: added.unwrap_or(0),
        })
    }
}

/// Gives a WR the SGEs of the next bytes, at most `len`. Returns how many bytes.
///
/// One list serves several WRs, and the last of them takes it out of `mapped`. If there is no
/// memory for a list, each SGE is mapped by itself.
///
/// # Safety
///
/// As for [`Sq::map_sges`]. `resources` is new. What is left in `mapped` goes to a later WR, or is
/// kept until `sq` has been flushed.
unsafe fn add_sges<M: Memory, T>(
    sq: &mut Sq<M, T>,
    resources: &mut Resources<M, T>,
    mapped: &mut Option<Node<Mapped>>,
    memory: &M,
    cursor: &mut Cursor,
    len: usize,
    dir: DataDirection,
) -> Result<usize, WcStatus> {
    let max_sge = if dir == dma::FROM_DEVICE {
        sq.device().attr().max_sge_rd
    } else {
        usize::MAX
    };
    if mapped.is_none() && Mapped::is_worthwhile(sq.device(), len) {
        let pieces = len / kernel::page::PAGE_SIZE + 2;
        let (device, lists) = sq.lists();
        // SAFETY: The list is kept as `memory` is, and is dropped first (caller's guarantee).
        *mapped = unsafe { lists.map(device, memory, cursor, len, pieces, dir) }.ok();
    }
    let Some(list) = mapped else {
        // SAFETY: The caller guarantees what `map_sges` needs.
        return unsafe { sq.map_sges(resources, memory, cursor, len, max_sge, dir) };
    };
    // SAFETY: `resources` is new and is staged next, and the caller keeps `list` unless it moves there.
    let added = unsafe { sq.add_mapped_sges(resources, list, max_sge) };
    // After an error this WR is the operation's last.
    if let Some(list) = mapped.take_if(|list| list.is_used_up() || added.is_err()) {
        resources.hold(Held::Mapped(list));
    }
    added
}

/// Stages the REG_MR of a sink, if one is free. The piece is the WR that invalidates it: the READ
/// itself if the device can do that, and otherwise a LOCAL_INV behind the READ.
///
/// # Safety
///
/// The piece is staged next. `memory` is writable, and is kept until `sq` has released that WR.
unsafe fn read_into_sink<M: Memory, T>(
    sq: &mut Sq<M, T>,
    memory: &M,
    cursor: &mut Cursor,
    len: usize,
    remote: RemoteAddr,
) -> Option<Piece<M, T>> {
    // SAFETY: `memory` is writable, and is kept until the piece, which holds `index`, is released
    // (caller's guarantee).
    let (index, sink) = unsafe { sq.sinks_mut().acquire(memory, cursor, len) }?;
    let mut resources = Resources::default();
    resources.hold(Held::Sink(index));
    let Ok(sink) = sink else {
        return Some(Piece {
            resources,
            wr: Err(WcStatus::Unmappable),
            len: 0,
        });
    };
    let sys::ib_sge { length, lkey, .. } = sink.sge;
    sq.stage_bare(sink.reg_mr);
    let wr = if sq.device().has_read_inv() {
        let added = sq.add_borrowed_sge(&mut resources, sink.sge);
        added.map(|()| SendWr::ReadWithInv(remote, lkey))
    } else {
        let mut read = Resources::default();
        let added = sq.add_borrowed_sge(&mut read, sink.sge);
        sq.stage(
            read,
            added.map(|()| SendWr::Rdma(Direction::Read, remote)),
            true,
        );
        Ok(SendWr::LocalInv {
            rkey: sink.rkey,
            fenced: true,
        })
    };
    Some(Piece {
        resources,
        wr,
        len: length as usize,
    })
}

/// The operation that a send queue is staging, if any.
///
/// Posted WRs may name its memory, so it must be dropped after the [`Sq`].
pub(super) struct RwCtx<M, T>(Option<Remainder<M, T>>);

impl<M: Memory, T> RwCtx<M, T> {
    pub(super) fn new() -> Self {
        Self(None)
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.0.is_none()
    }

    /// Starts an operation. The context is idle, and the ring has room.
    pub(super) fn start(&mut self, sq: &mut Sq<M, T>, rw: RdmaRw<M>, tag: Option<T>) {
        if rw.direction == Direction::Read && sq.may_repeat_reg_mr() {
            // Only the first sink's REG_MR lacks a LOCAL_INV before it. Any sink's rkey will do,
            // since all are invalid by the time that this runs.
            if let Some(rkey) = sq.sinks_mut().any_rkey() {
                sq.stage_bare(SendWr::local_inv(rkey));
            }
        }
        self.0 = Some(Remainder {
            mapped: None,
            rw,
            cursor: Cursor::default(),
            tag,
        });
        self.resume(sq);
    }

    /// Stages as much as there is room for.
    #[inline(always)]
    pub(super) fn resume(&mut self, sq: &mut Sq<M, T>) {
        while !self.is_idle() && sq.ring().has_room() && self.step(sq) {}
    }

    /// Stages the next piece. Returns `false` if that must wait for a sink.
    fn step(&mut self, sq: &mut Sq<M, T>) -> bool {
        let Some(mut rest) = self.0.take() else {
            return false;
        };
        // SAFETY: The piece is staged below. The memory goes back into `self`, which outlives `sq`,
        // or into the resources of the operation's last WR.
        let Some(mut piece) = (unsafe { rest.next_piece(sq) }) else {
            self.0 = Some(rest);
            return false;
        };
        if piece.len == 0 && piece.wr.is_ok() {
            // The memory is shorter than the operation.
            piece.wr = Err(WcStatus::Unmappable);
        }
        rest.rw.len -= piece.len;
        rest.rw.remote.addr = rest.rw.remote.addr.wrapping_add(piece.len as u64);
        // Every READ is signaled: see `ring`.
        let is_read = rest.rw.direction == Direction::Read;
        if rest.rw.len != 0 && piece.wr.is_ok() {
            self.0 = Some(rest);
            sq.stage(piece.resources, piece.wr, is_read);
            return true;
        }
        let (memory, tag) = rest.into_memory_and_tag();
        piece.resources.set_memory(memory);
        if tag.is_some() && !is_read && sq.device().attr().iwarp {
            // On iWARP a WRITE's WC only means that TCP has the bytes. So a probe takes the tag.
            sq.stage(piece.resources, piece.wr, false);
            sq.stage_probe(tag);
        } else {
            let signaled = is_read || tag.is_some();
            piece.resources.set_tag(tag);
            sq.stage(piece.resources, piece.wr, signaled);
        }
        true
    }

    /// Gives up what has not been staged.
    ///
    /// # Safety
    ///
    /// The [`Sq`] has been flushed.
    pub(super) unsafe fn flush(&mut self) -> Option<SendCompletion<M, T>> {
        let (memory, tag) = self.0.take()?.into_memory_and_tag();
        Some(SendCompletion {
            status: WcStatus::WrFlushErr,
            memory,
            region: None,
            tag,
        })
    }
}
