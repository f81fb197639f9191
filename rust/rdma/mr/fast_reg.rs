// SPDX-License-Identifier: GPL-2.0

//! An MR that owns its memory, and is registered and invalidated by WRs.
//!
//! Wraps a `struct ib_mr` of type `IB_MR_TYPE_MEM_REG`.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use super::frwr::Frwr;
use super::{Access, RemoteAddr};
use crate::device::Device;
use crate::dma;
use crate::quirks::Quirk;
use core::ops::Range;
use kernel::page::PAGE_SIZE;
use kernel::prelude::*;
use kernel_ext::drop_queue::Deferred;
use kernel_ext::memory::{Cursor, Memory};

/// What is known of an MR's key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum KeyState {
    Invalid,
    Valid,
    /// A REG_MR or a LOCAL_INV was staged, and has not completed with success.
    Unknown,
}

/// # Invariants
///
/// `frwr` is mapped to `memory` or to nothing. If `state` is `Invalid`, the device does not accept
/// the key. Otherwise `frwr` is mapped.
struct Inner {
    /// Before `memory`, so that the key is dead when that is dropped.
    frwr: Frwr,
    memory: Option<KBox<dyn Memory>>,
    access: c_int,
    state: KeyState,
    /// The rkey of the last WR that succeeded. `inc_rkey` does not change it.
    last_rkey: u32,
    /// A REG_MR has been staged since the driver was given the pages.
    is_page_list_used: bool,
}

/// What the syncs of a [`FastRegMr`] do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coherence {
    /// Nothing: the CPU and the device see the same bytes.
    Coherent,
    /// They copy to and from bounce buffers.
    Bounced,
    /// They write back and discard cache lines, which the device does not snoop.
    Cached,
}

/// An MR for fast registration (FRWR): memory that a peer may read or write by an rkey.
///
/// One MR is used again and again:
///
/// 1. [`FastRegMr::map`] moves memory into it.
/// 2. [`SendPermit::reg_mr`](crate::SendPermit::reg_mr) makes the rkey valid on every QP that the
///    client has on that device. The MR comes back in a [`SendCompletion`](crate::SendCompletion).
/// 3. [`SendPermit::local_inv`](crate::SendPermit::local_inv) makes it invalid, and the MR comes back
///    again.
/// 4. [`FastRegMr::inc_rkey`] keeps a late peer from reaching the next memory.
///
/// [`FastRegMr::read_at`] and [`FastRegMr::write_at`] reach its memory at any step.
/// Dropping the MR kills the rkey first, and then drops the memory.
///
/// # Examples
///
/// ```
/// use kernel::prelude::*;
/// use kernel_ext::bytes::Bytes;
/// use rdma_ulp::{Access, Device, FastRegMr, RemoteAddr};
///
/// /// An MR to register, and what to tell a peer that is to read one page of `data`.
/// pub fn expose(device: &Device, data: Bytes) -> Result<(RemoteAddr, FastRegMr)> {
///     let mut mr = FastRegMr::new(device, 1)?;
///     mr.map(data, 4096, Access::Read)?;
///     Ok((mr.remote(), mr))
/// }
/// ```
#[doc(alias = "ib_mr", alias = "FRWR", alias = "FRMR")]
pub struct FastRegMr(Deferred<Inner>);

impl FastRegMr {
    /// Allocates an MR for up to `pages` pages. It fails with `EMSGSIZE` if that is 0, or more than
    /// the device allows. It sleeps.
    #[doc(alias = "ib_alloc_mr")]
    pub fn new(device: &Device, pages: usize) -> Result<Self> {
        let frwr = Frwr::new(device, pages)?;
        // INVARIANT: A new MR is mapped to nothing, and its key is invalid.
        let inner = Inner {
            last_rkey: frwr.remote().rkey,
            frwr,
            memory: None,
            is_page_list_used: false,
            access: 0,
            state: KeyState::Invalid,
        };
        Ok(Self(Deferred::new(inner, device.drop_queue())?))
    }

    /// Sets the MR to the first `len` bytes of `memory`, and drops any memory that it had. It sleeps.
    ///
    /// # Errors
    ///
    /// - `EBUSY`: the rkey may be valid.
    /// - `EACCES`: `access` lets the device write, and the memory is not writable.
    /// - `EMSGSIZE`: the bytes lie in too many pages, or have a gap that is not between two pages.
    ///   A `Bytes` has no such gap if it is one piece, or is from `Bytes::zeroed`.
    #[doc(alias = "ib_map_mr_sg")]
    pub fn map(&mut self, memory: impl Memory, len: usize, access: Access) -> Result {
        self.unmap()?;
        let dir = match access {
            Access::Read => dma::TO_DEVICE,
            _ if memory.is_writable() => dma::BIDIRECTIONAL,
            _ => return Err(EACCES),
        };
        let inner = &mut *self.0;
        inner.frwr.reserve(len / PAGE_SIZE + 2)?;
        inner.is_page_list_used = false;
        let memory: KBox<dyn Memory> = KBox::new(memory, GFP_KERNEL)?;
        let memory = &**inner.memory.insert(memory);
        let mut cursor = Cursor::default();
        // SAFETY: `unmap` found the key invalid. An MR that a WR points to is owned by the send
        // queue, so this is not one. `inner.memory` is kept until the MR is unmapped or dropped.
        let mapped = unsafe { inner.frwr.map(memory, &mut cursor, len, dir, 0) };
        inner.access = access.flags(inner.frwr.device().attr());
        if mapped != Ok(len) {
            self.unmap()?;
            return Err(mapped.err().unwrap_or(EMSGSIZE));
        }
        Ok(())
    }

    /// Drops the MR's memory at once, and does not [sync](FastRegMr::sync_for_cpu) it. It fails with `EBUSY` if the rkey may be valid.
    pub fn unmap(&mut self) -> Result {
        if !self.is_invalid() {
            return Err(EBUSY);
        }
        // SAFETY: The key is invalid, and an MR that a WR points to is owned by the send queue.
        unsafe { self.0.frwr.unmap() };
        self.0.memory = None;
        Ok(())
    }

    /// Moves to the next of the MR's 256 rkeys. It fails with `EBUSY` if the rkey may be valid.
    ///
    /// If the REG_MR for a new rkey is flushed, it cannot be repeated: the device may then know the
    /// MR by either key. A REG_MR with the MR's first rkey can be.
    #[doc(alias = "ib_inc_rkey", alias = "ib_update_fast_reg_key")]
    pub fn inc_rkey(&mut self) -> Result {
        if !self.is_invalid() {
            return Err(EBUSY);
        }
        // SAFETY: The key is invalid, and an MR that a WR points to is owned by the send queue.
        unsafe { self.0.frwr.inc_rkey() };
        Ok(())
    }

    /// What a peer needs to reach the first byte. For a program's pages, the address is that byte's offset
    /// in its page.
    pub fn remote(&self) -> RemoteAddr {
        self.0.frwr.remote()
    }

    /// Whether the rkey is known to be invalid. After a flushed REG_MR or LOCAL_INV it is not.
    pub fn is_invalid(&self) -> bool {
        self.0.state == KeyState::Invalid
    }

    /// Copies out of the MR's memory, from `offset` on. It does not sleep.
    ///
    /// The rkey may be valid, and bytes that a peer is writing are then old or new. It fails with
    /// `ERANGE` unless all the bytes are mapped.
    pub fn read_at(&self, offset: usize, out: &mut [u8]) -> Result {
        let (memory, mut cursor, range) = self.seek(offset, out.len())?;
        self.0.frwr.sync_for_cpu(range);
        let is_whole = cursor.read(memory, out);
        is_whole.then_some(()).ok_or(ERANGE)
    }

    /// Copies into the MR's memory, from `offset` on. It does not sleep.
    ///
    /// The rkey may be valid. Where DMA is not coherent, what a peer writes to the same cache lines
    /// meanwhile can be lost. It fails with `ERANGE` unless all the bytes are mapped, and with
    /// `EACCES` if the memory is not writable.
    pub fn write_at(&mut self, offset: usize, mut bytes: &[u8]) -> Result {
        let (memory, mut cursor, range) = self.seek(offset, bytes.len())?;
        if !memory.is_writable() {
            return Err(EACCES);
        }
        self.0.frwr.sync_for_cpu(range.clone());
        while let Some(span) = cursor.take(memory, bytes.len()) {
            let (now, later) = bytes.split_at(span.len);
            // SAFETY: `memory` is writable and the MR never lends it, so no reference points into
            // `span`, not even `now`. C's `memcpy` tolerates memory that a device is changing.
            unsafe { sys::memcpy(span.address as *mut _, now.as_ptr().cast(), span.len) };
            bytes = later;
        }
        self.0.frwr.sync_for_device(range);
        Ok(())
    }

    /// The memory, a cursor at `offset`, and the range, if `len` bytes are mapped from there on.
    fn seek(&self, offset: usize, len: usize) -> Result<(&dyn Memory, Cursor, Range<usize>)> {
        let memory = self.0.memory.as_deref().ok_or(ERANGE)?;
        let end = offset.checked_add(len);
        let end = end.filter(|&end| end <= self.0.frwr.mapped_len());
        let range = offset..end.ok_or(ERANGE)?;
        let (mut cursor, mut left) = (Cursor::default(), offset);
        while let Some(span) = cursor.take(memory, left) {
            left -= span.len;
        }
        Ok((memory, cursor, range))
    }

    /// How the device's view of the memory relates to the CPU's.
    pub fn coherence(&self) -> Coherence {
        let device = self.0.frwr.device();
        if device.uses_virt_dma() {
            return Coherence::Coherent;
        }
        // SAFETY: A `Device` is registered, and this one has a DMA device.
        match unsafe {
            (
                sys::ulp_dma_bounces(device.raw()),
                sys::ulp_dma_is_coherent(device.raw()),
            )
        } {
            (true, _) => Coherence::Bounced,
            (false, true) => Coherence::Coherent,
            (false, false) => Coherence::Cached,
        }
    }

    /// Lets a program see what a peer wrote to its pages. [`FastRegMr::read_at`] needs no such call.
    ///
    /// With bounce buffers nothing else does, and this undoes what the program has written since
    /// [`FastRegMr::sync_for_device`].
    #[doc(alias = "ib_dma_sync_single_for_cpu")]
    pub fn sync_for_cpu(&self) {
        self.0.frwr.sync_for_cpu(0..usize::MAX);
    }

    /// Lets a peer see what a program wrote to its pages. [`FastRegMr::write_at`] needs no such call.
    #[doc(alias = "ib_dma_sync_single_for_device")]
    pub fn sync_for_device(&self) {
        self.0.frwr.sync_for_device(0..usize::MAX);
    }

    /// Kills the rkey without a QP, and drops the memory. It sleeps, where dropping the MR would
    /// leave both to a worker.
    #[doc(alias = "ib_dereg_mr")]
    pub fn close(self) {
        drop(self.0.into_inner());
    }

    /// Whether a QP on `device` may post a WR for it.
    pub(crate) fn is_mapped_on(&self, device: &Device) -> bool {
        self.0.memory.is_some() && self.0.frwr.device() == device
    }

    pub(crate) fn frwr(&self) -> &Frwr {
        &self.0.frwr
    }

    pub(crate) fn access_flags(&self) -> c_int {
        self.0.access
    }

    /// The rkey by which the device knows the MR while it is invalid.
    pub(crate) fn last_rkey(&self) -> u32 {
        self.0.last_rkey
    }

    /// Readies a mapped MR for a REG_MR. It does not sleep.
    pub(crate) fn prepare_reg_mr(&mut self) -> Result {
        let was_used = core::mem::replace(&mut self.0.is_page_list_used, true);
        if was_used && self.0.frwr.device().has_quirk(Quirk::RegMrSwapsPageList) {
            // SAFETY: An MR that a WR points to is owned by the send queue, so this is not one.
            unsafe { self.0.frwr.map_mr_sg() }?;
        }
        Ok(())
    }

    /// Notes that a REG_MR or a LOCAL_INV is being staged for a mapped MR.
    pub(crate) fn begin_key_change(&mut self) {
        self.0.state = KeyState::Unknown;
    }

    /// Notes that it has succeeded.
    ///
    /// # Safety
    ///
    /// The device has completed the WR, which has left the key in `state`.
    pub(crate) unsafe fn finish_key_change(&mut self, state: KeyState) {
        // INVARIANT: `state` is true of the device (caller's guarantee).
        self.0.state = state;
        self.0.last_rkey = self.remote().rkey;
    }
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kunit_tests(rdma_fast_reg_mr)]
mod tests {
    use super::*;
    use crate::client::Client;
    use kernel_ext::bytes::Bytes;

    fn bytes(len: usize) -> Result<Bytes> {
        Bytes::zeroed(len, GFP_KERNEL)
    }

    #[test]
    fn the_rkey_comes_back_after_256_steps() -> Result {
        let client = Client::new(c"kunit")?;
        let mut mr = FastRegMr::new(&client.any_device()?, 1)?;
        let first = mr.remote().rkey;
        for step in 1..=256u32 {
            mr.inc_rkey()?;
            assert_eq!(
                mr.remote().rkey,
                (first & !0xff) | (first.wrapping_add(step) & 0xff)
            );
            assert_eq!(mr.frwr().sge(0).lkey & 0xff, mr.remote().rkey & 0xff);
        }
        assert_eq!(mr.last_rkey(), first);
        Ok(())
    }

    #[test]
    fn memory_that_does_not_fit_is_not_kept() -> Result {
        let client = Client::new(c"kunit")?;
        let device = client.any_device()?;
        assert_eq!(FastRegMr::new(&device, 0).err(), Some(EMSGSIZE));
        let mut mr = FastRegMr::new(&device, 1)?;
        mr.map(bytes(64)?, 64, Access::Read)?;
        assert!(mr.is_mapped_on(&device));
        assert!(mr.remote().addr < PAGE_SIZE as u64);
        assert_eq!(mr.map(bytes(64)?, 65, Access::Read), Err(EMSGSIZE));
        assert!(!mr.is_mapped_on(&device));
        Ok(())
    }

    /// 192 bytes across the edge of a page, as a slab can give them.
    struct Straddling(KVec<u8>);

    // SAFETY: The span lies in a `kmalloc` vector of two pages, which nothing changes.
    unsafe impl Memory for Straddling {
        fn span(&self, index: usize) -> Option<kernel_ext::memory::Span> {
            let address = self.0.as_ptr() as usize + PAGE_SIZE - 64;
            (index == 0).then_some(kernel_ext::memory::Span { address, len: 192 })
        }

        fn is_writable(&self) -> bool {
            false
        }
    }

    #[test]
    fn one_piece_may_cross_the_edge_of_a_page() -> Result {
        let client = Client::new(c"kunit")?;
        let mut mr = FastRegMr::new(&client.any_device()?, 2)?;
        let memory = Straddling(KVec::from_elem(0, 2 * PAGE_SIZE, GFP_KERNEL)?);
        assert_eq!(mr.map(memory, 192, Access::Read), Ok(()));
        assert_eq!(mr.remote().addr, PAGE_SIZE as u64 - 64);
        Ok(())
    }

    #[test]
    fn copies_cross_pages_and_stop_at_the_mapped_length() -> Result {
        let client = Client::new(c"kunit")?;
        let mut mr = FastRegMr::new(&client.any_device()?, 3)?;
        let mut out = [9; 6];
        assert_eq!(mr.read_at(0, &mut out), Err(ERANGE));
        let len = 2 * PAGE_SIZE + 3;
        mr.map(bytes(3 * PAGE_SIZE)?, len, Access::Read)?;
        mr.write_at(2 * PAGE_SIZE - 2, &[1, 2, 3, 4])?;
        for offset in [len - 5, usize::MAX] {
            assert_eq!(mr.write_at(offset, &out), Err(ERANGE));
            assert_eq!(mr.read_at(offset, &mut out), Err(ERANGE));
        }
        mr.read_at(len - 6, &mut out)?;
        assert_eq!(out, [0, 1, 2, 3, 4, 0]);
        Ok(())
    }

    #[test]
    fn nothing_changes_while_the_rkey_may_be_valid() -> Result {
        let client = Client::new(c"kunit")?;
        let mut mr = FastRegMr::new(&client.any_device()?, 1)?;
        mr.map(bytes(64)?, 64, Access::ReadWrite)?;
        mr.begin_key_change();
        assert_eq!(mr.unmap(), Err(EBUSY));
        assert_eq!(mr.inc_rkey(), Err(EBUSY));
        assert_eq!(mr.map(bytes(64)?, 64, Access::Read), Err(EBUSY));
        Ok(())
    }
}
