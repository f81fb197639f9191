// SPDX-License-Identifier: GPL-2.0

//! Send work requests (WRs) as the driver reads them, chained until they are posted.
//!
//! Wraps `struct ib_send_wr`, `struct ib_rdma_wr`, `struct ib_atomic_wr` and `struct ib_reg_wr`.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use crate::atomic::Atomic;
use crate::mr::frwr::Frwr;
use crate::mr::RemoteAddr;
use crate::verbs;
use core::mem::MaybeUninit;
use core::ptr;
use kernel::prelude::*;

/// The most WRs in one call of `ib_post_send()`.
const CHAIN_LEN: usize = 16;

/// The `wr_id` of a WR that has no slot in the send ring.
pub(crate) const NO_SLOT: usize = usize::MAX;

/// Which way an [`RdmaRw`](crate::RdmaRw) moves the bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the peer: an RDMA READ.
    #[doc(alias = "IB_WR_RDMA_READ")]
    Read,
    /// To the peer: an RDMA WRITE.
    #[doc(alias = "IB_WR_RDMA_WRITE")]
    Write,
}

/// A WR's opcode and operands, without its SGEs.
#[derive(Clone, Copy)]
pub(crate) enum SendWr {
    Send {
        inline: bool,
        solicited: bool,
        fenced: bool,
    },
    Rdma(Direction, RemoteAddr),
    /// A READ that ends by invalidating its sink, whose lkey this has.
    ReadWithInv(RemoteAddr, u32),
    Atomic(Atomic, RemoteAddr),
    RegMr {
        mr: *mut sys::ib_mr,
        key: u32,
        access: c_int,
    },
    LocalInv {
        rkey: u32,
        fenced: bool,
    },
}

impl SendWr {
    pub(crate) fn reg_mr(mr: &Frwr, access: c_int) -> Self {
        Self::RegMr {
            mr: mr.raw(),
            key: mr.remote().rkey,
            access,
        }
    }

    pub(crate) fn local_inv(rkey: u32) -> Self {
        Self::LocalInv {
            rkey,
            fenced: false,
        }
    }
}

/// A post that has failed.
pub(crate) struct Refusal {
    pub(crate) error: Error,
    /// Of the WR that was refused, or [`NO_SLOT`].
    pub(crate) wr_id: usize,
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self {
            error,
            wr_id: NO_SLOT,
        }
    }
}

/// Room for any kind of WR. Each starts with a `struct ib_send_wr`.
type Entry = MaybeUninit<sys::ib_atomic_wr>;

static_assert!(size_of::<Entry>() >= size_of::<sys::ib_rdma_wr>());
static_assert!(size_of::<Entry>() >= size_of::<sys::ib_reg_wr>());

#[inline(always)]
fn flag_if(wanted: bool, flag: sys::ib_send_flags) -> sys::ib_send_flags {
    if wanted {
        flag
    } else {
        0
    }
}

#[inline(always)]
fn write_rdma_wr(entry: &mut Entry, remote: RemoteAddr) {
    let wr = entry.as_mut_ptr().cast::<sys::ib_rdma_wr>();
    // SAFETY: `entry` is borrowed mutably, and has room for an `ib_rdma_wr` (asserted above).
    unsafe {
        (*wr).rkey = remote.rkey;
        (*wr).remote_addr = remote.addr;
    }
}

#[inline(always)]
fn write_atomic_wr(entry: &mut Entry, remote: RemoteAddr, operands: [u64; 4]) {
    let [compare_add, swap, compare_add_mask, swap_mask] = operands;
    let wr = entry.as_mut_ptr();
    // SAFETY: `entry` is borrowed mutably, and is the room for an `ib_atomic_wr`.
    unsafe {
        (*wr).rkey = remote.rkey;
        (*wr).remote_addr = remote.addr;
        (*wr).compare_add = compare_add;
        (*wr).swap = swap;
        (*wr).compare_add_mask = compare_add_mask;
        (*wr).swap_mask = swap_mask;
    }
}

#[inline(always)]
fn write_reg_wr(entry: &mut Entry, mr: *mut sys::ib_mr, key: u32, access: c_int) {
    let wr = entry.as_mut_ptr().cast::<sys::ib_reg_wr>();
    // SAFETY: `entry` is borrowed mutably, and has room for an `ib_reg_wr` (asserted above).
    unsafe {
        (*wr).mr = mr;
        (*wr).key = key;
        (*wr).access = access;
    }
}

/// # Invariants
///
/// The first `len` entries have every field that their opcode uses, but for `next`.
pub(crate) struct WrChain {
    entries: [Entry; CHAIN_LEN],
    len: usize,
    /// `IB_SEND_SOLICITED`, or 0 if no SEND may have it.
    solicited: sys::ib_send_flags,
}

impl WrChain {
    pub(crate) fn new(may_solicit: bool) -> Self {
        Self {
            entries: [const { MaybeUninit::uninit() }; CHAIN_LEN],
            len: 0,
            solicited: flag_if(may_solicit, sys::IB_SEND_SOLICITED),
        }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub(crate) fn is_full(&self) -> bool {
        self.len == CHAIN_LEN
    }

    /// Adds a WR, which points to `sges` until it is posted. It fails if the chain is full.
    #[inline(always)]
    pub(crate) fn push(
        &mut self,
        wr: SendWr,
        wr_id: usize,
        sges: &mut [sys::ib_sge],
        signaled: bool,
    ) -> Result {
        let entry = self.entries.get_mut(self.len).ok_or(ENOSPC)?;
        let mut flags = flag_if(signaled, sys::IB_SEND_SIGNALED);
        let mut invalidate_rkey = 0;
        let opcode = match wr {
            SendWr::Send {
                inline,
                solicited,
                fenced,
            } => {
                flags |= flag_if(inline, sys::IB_SEND_INLINE);
                flags |= flag_if(fenced, sys::IB_SEND_FENCE);
                flags |= flag_if(solicited || signaled, self.solicited);
                sys::IB_WR_SEND
            }
            SendWr::Rdma(direction, remote) => {
                write_rdma_wr(entry, remote);
                match direction {
                    Direction::Read => sys::IB_WR_RDMA_READ,
                    Direction::Write => sys::IB_WR_RDMA_WRITE,
                }
            }
            SendWr::ReadWithInv(remote, lkey) => {
                write_rdma_wr(entry, remote);
                invalidate_rkey = lkey;
                sys::IB_WR_RDMA_READ_WITH_INV
            }
            SendWr::Atomic(atomic, remote) => {
                let (opcode, operands) = atomic.encode();
                write_atomic_wr(entry, remote, operands);
                opcode
            }
            SendWr::RegMr { mr, key, access } => {
                write_reg_wr(entry, mr, key, access);
                sys::IB_WR_REG_MR
            }
            SendWr::LocalInv { rkey, fenced } => {
                flags |= flag_if(fenced, sys::IB_SEND_FENCE);
                invalidate_rkey = rkey;
                sys::IB_WR_LOCAL_INV
            }
        };
        // irdma reads the first SGE of a READ whatever their number, unless the list is null.
        let sg_list = if sges.is_empty() {
            ptr::null_mut()
        } else {
            sges.as_mut_ptr()
        };
        let base = entry.as_mut_ptr().cast::<sys::ib_send_wr>();
        // SAFETY: `entry` is borrowed mutably, and starts with an `ib_send_wr`. Its anonymous union
        // holds the 64-bit `wr_id`, and `ex` holds the 32-bit `invalidate_rkey`.
        unsafe {
            (&raw mut (*base).__bindgen_anon_1)
                .cast::<u64>()
                .write(wr_id as u64);
            (&raw mut (*base).ex).cast::<u32>().write(invalidate_rkey);
            (*base).opcode = opcode;
            (*base).send_flags = flags as c_int;
            (*base).sg_list = sg_list;
            (*base).num_sge = sges.len() as c_int;
        }
        // INVARIANT: The entry has just been filled in.
        self.len += 1;
        Ok(())
    }

    /// Links the WRs and empties the chain. Returns the first WR, which is valid until the next push.
    ///
    /// In a run of SENDs, one solicited event at the end wakes the peer for all. So an unsignaled
    /// SEND loses `IB_SEND_SOLICITED` if a later one of its run has it.
    #[inline(always)]
    fn link(&mut self) -> *const sys::ib_send_wr {
        let len = core::mem::take(&mut self.len);
        let mut next = ptr::null_mut::<sys::ib_send_wr>();
        let mut later_solicits = false;
        for entry in self.entries.iter_mut().take(len).rev() {
            let wr = entry.as_mut_ptr().cast::<sys::ib_send_wr>();
            // SAFETY: `entry` is borrowed mutably, and starts with an `ib_send_wr`.
            unsafe { (*wr).next = next };
            // SAFETY: `push` has set the entry's `opcode` (type invariant).
            let is_send = unsafe { (*wr).opcode } == sys::IB_WR_SEND;
            // SAFETY: `push` has set its `send_flags` too, and nothing else refers to them.
            let flags = unsafe { &mut (*wr).send_flags };
            let solicits = *flags & sys::IB_SEND_SOLICITED as c_int != 0;
            if later_solicits && *flags & sys::IB_SEND_SIGNALED as c_int == 0 {
                *flags &= !(sys::IB_SEND_SOLICITED as c_int);
            }
            later_solicits = is_send && (solicits || later_solicits);
            next = wr;
        }
        next
    }

    /// Posts the chain, and empties it. Returns its length.
    ///
    /// # Safety
    ///
    /// `qp` is a live QP on `device`. The SGEs that were pushed are still in place. The memory and
    /// the MRs that the WRs name stay until they complete, or `qp` is destroyed.
    #[inline]
    pub(crate) unsafe fn post(
        &mut self,
        device: *mut sys::ib_device,
        qp: *mut sys::ib_qp,
    ) -> Result<usize, Refusal> {
        let len = self.len;
        let first = self.link();
        let mut bad_wr = ptr::null();
        // SAFETY: `first` starts a chain of whole WRs (type invariant), and the caller guarantees
        // the rest.
        match unsafe { verbs::ib_post_send(device, qp, first, &mut bad_wr) } {
            Ok(()) => Ok(len),
            Err(error) => Err(Refusal {
                error,
                wr_id: self.wr_id_of(bad_wr, len),
            }),
        }
    }

    /// The `wr_id` of `wr`, if that is among the `len` WRs that have just been posted.
    #[cold]
    fn wr_id_of(&self, wr: *const sys::ib_send_wr, len: usize) -> usize {
        let mut posted = self
            .entries
            .iter()
            .take(len)
            .map(|entry| entry.as_ptr().cast());
        match posted.find(|&posted| posted == wr) {
            Some(wr) => {
                // SAFETY: `push` has set the `wr_id` of `wr`, which is the 64 bits of this union.
                let wr_id = unsafe { (&raw const (*wr).__bindgen_anon_1).cast::<u64>().read() };
                wr_id as usize
            }
            None => NO_SLOT,
        }
    }
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kunit_tests(rdma_wr_chain)]
mod tests {
    use super::*;

    const REMOTE: RemoteAddr = RemoteAddr {
        rkey: 0x1234,
        addr: 0x5678,
    };
    const SOLICITED: SendWr = SendWr::Send {
        inline: false,
        solicited: true,
        fenced: false,
    };
    const QUIET: SendWr = SendWr::Send {
        inline: false,
        solicited: false,
        fenced: false,
    };

    /// Links the chain, and follows the links.
    fn linked(chain: &mut WrChain) -> impl Iterator<Item = *const sys::ib_send_wr> + '_ {
        let not_null = |wr: *const sys::ib_send_wr| (!wr.is_null()).then_some(wr);
        core::iter::successors(not_null(chain.link()), move |&wr| {
            // SAFETY: `wr` is in `chain`, which is borrowed, and `link` has set its `next`.
            not_null(unsafe { (*wr).next })
        })
    }

    /// The `wr_id`, the opcode and the flags of a WR from `linked`.
    fn header(wr: *const sys::ib_send_wr) -> (u64, sys::ib_wr_opcode, sys::ib_send_flags) {
        // SAFETY: The tests pass a WR whose chain is still there, and `push` has set these fields.
        unsafe {
            let wr_id = (&raw const (*wr).__bindgen_anon_1).cast::<u64>().read();
            (wr_id, (*wr).opcode, (*wr).send_flags as sys::ib_send_flags)
        }
    }

    /// For WRs that are each signaled or not, a bit for each one that is posted as solicited.
    fn solicited(wrs: &[(SendWr, bool)]) -> Result<u32> {
        let mut chain = WrChain::new(true);
        for (wr_id, &(wr, signaled)) in wrs.iter().enumerate() {
            chain.push(wr, wr_id, &mut [], signaled)?;
        }
        let posted = linked(&mut chain).map(header);
        let solicited = posted.filter(|(_, _, flags)| flags & sys::IB_SEND_SOLICITED != 0);
        Ok(solicited.map(|(wr_id, ..)| 1 << wr_id).sum())
    }

    #[test]
    fn a_full_chain_is_linked_in_order_and_takes_no_more() -> Result {
        let mut chain = WrChain::new(true);
        for wr_id in 0..CHAIN_LEN {
            assert!(!chain.is_full());
            chain.push(QUIET, wr_id, &mut [], false)?;
        }
        assert!(chain.is_full());
        assert_eq!(chain.push(QUIET, 99, &mut [], false), Err(ENOSPC));
        assert!(linked(&mut chain)
            .map(|wr| header(wr).0)
            .eq(0..CHAIN_LEN as u64));
        assert!(chain.is_empty());
        chain.push(QUIET, 7, &mut [], false)?;
        assert!(linked(&mut chain).map(|wr| header(wr).0).eq([7]));
        Ok(())
    }

    #[test]
    fn only_the_last_solicited_send_of_a_run_stays_so() -> Result {
        let write = SendWr::Rdma(Direction::Write, REMOTE);
        assert_eq!(
            solicited(&[
                (SOLICITED, false),
                (QUIET, false),
                (SOLICITED, false),
                (QUIET, false)
            ])?,
            0b100
        );
        assert_eq!(
            solicited(&[(SOLICITED, false), (write, false), (SOLICITED, false)])?,
            0b101
        );
        assert_eq!(solicited(&[(QUIET, true), (SOLICITED, false)])?, 0b11);
        Ok(())
    }

    #[test]
    fn each_kind_has_its_opcode_and_flags() -> Result {
        let send = SendWr::Send {
            inline: true,
            solicited: false,
            fenced: true,
        };
        let fenced_inv = SendWr::LocalInv {
            rkey: 1,
            fenced: true,
        };
        let reg_mr = SendWr::RegMr {
            mr: ptr::null_mut(),
            key: 1,
            access: 0,
        };
        let mut chain = WrChain::new(true);
        for (wr, opcode, flags) in [
            (
                send,
                sys::IB_WR_SEND,
                sys::IB_SEND_INLINE | sys::IB_SEND_FENCE,
            ),
            (
                SendWr::Rdma(Direction::Read, REMOTE),
                sys::IB_WR_RDMA_READ,
                0,
            ),
            (
                SendWr::Rdma(Direction::Write, REMOTE),
                sys::IB_WR_RDMA_WRITE,
                0,
            ),
            (reg_mr, sys::IB_WR_REG_MR, 0),
            (SendWr::local_inv(1), sys::IB_WR_LOCAL_INV, 0),
            (fenced_inv, sys::IB_WR_LOCAL_INV, sys::IB_SEND_FENCE),
        ] {
            chain.push(wr, 3, &mut [], false)?;
            assert_eq!(header(chain.link()), (3, opcode, flags));
        }
        Ok(())
    }

    #[test]
    fn a_read_with_invalidate_names_both_keys_and_its_sges() -> Result {
        let mut chain = WrChain::new(true);
        let mut sges = [crate::dma::EMPTY_SGE; 2];
        chain.push(SendWr::ReadWithInv(REMOTE, 0x9a), 5, &mut sges, true)?;
        let wr = chain.link();
        assert_eq!(
            header(wr),
            (5, sys::IB_WR_RDMA_READ_WITH_INV, sys::IB_SEND_SIGNALED)
        );
        // SAFETY: `push` and `link` have written every field of an `ib_rdma_wr` in `chain`.
        let wr = unsafe { wr.cast::<sys::ib_rdma_wr>().read() };
        // SAFETY: The union `ex` has 32 bits.
        let invalidate_rkey = unsafe { (&raw const wr.wr.ex).cast::<u32>().read() };
        assert_eq!(
            (wr.rkey, wr.remote_addr, invalidate_rkey),
            (0x1234, 0x5678, 0x9a)
        );
        assert_eq!((wr.wr.sg_list, wr.wr.num_sge), (sges.as_mut_ptr(), 2));
        Ok(())
    }

    #[test]
    fn an_atomic_has_each_operand_in_its_field() -> Result {
        let atomic = Atomic::CompareSwap {
            compare: 1,
            swap: 2,
            compare_mask: 3,
            swap_mask: 4,
        };
        let mut chain = WrChain::new(true);
        chain.push(SendWr::Atomic(atomic, REMOTE), 0, &mut [], true)?;
        // SAFETY: `push` and `link` have written every field of an `ib_atomic_wr` in `chain`.
        let wr = unsafe { chain.link().cast::<sys::ib_atomic_wr>().read() };
        assert_eq!(wr.wr.opcode, sys::IB_WR_MASKED_ATOMIC_CMP_AND_SWP);
        assert_eq!(
            [wr.compare_add, wr.swap, wr.compare_add_mask, wr.swap_mask],
            [1, 2, 3, 4]
        );
        assert_eq!((wr.rkey, wr.remote_addr), (0x1234, 0x5678));
        Ok(())
    }
}
