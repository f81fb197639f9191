// SPDX-License-Identifier: GPL-2.0

//! Memory that a peer may read or write by key.

use crate::dma;
use crate::mr::{FastMr, Mr, PageTable};
use crate::testing::Step;
use crate::{Device, RemoteAddr};
use kernel::page::PAGE_SIZE;
use kernel::prelude::*;
use kernel_ext::drop_queue::Deferred;
use kernel_ext::memory::{Cursor, Memory};

/// What a peer may do with a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// Nothing: the region is for this host's own transfers.
    Local,
    /// Read.
    Read,
    /// Read, write, and run atomics if the device has them.
    ReadWrite,
}

impl Access {
    fn flags(self, device: &Device) -> c_int {
        let atomic = if device.attr().atomics {
            sys::IB_ACCESS_REMOTE_ATOMIC
        } else {
            0
        };
        let write = sys::IB_ACCESS_LOCAL_WRITE | sys::IB_ACCESS_REMOTE_WRITE;
        (match self {
            Self::Local => sys::IB_ACCESS_LOCAL_WRITE,
            Self::Read => sys::IB_ACCESS_REMOTE_READ,
            Self::ReadWrite => sys::IB_ACCESS_REMOTE_READ | write | atomic,
        }) as c_int
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum KeyState {
    Invalid,
    Valid,
    /// A request to change it was posted, and did not complete.
    Unknown,
}

/// # Invariants
///
/// `mr` is mapped to `memory` or to nothing. If to nothing, `state` is `Invalid`.
pub(crate) struct Binding {
    /// Before `memory`, so that the key is dead when that is dropped.
    pub(crate) mr: FastMr,
    memory: Option<KBox<dyn Memory>>,
    table: PageTable,
    pub(crate) access: c_int,
    pub(crate) state: KeyState,
    /// The key by which the device knows an invalid region, whatever rotation has come since.
    pub(crate) registered_key: u32,
}

/// A key that can be lent again and again.
///
/// [`FastRegMr::map`] gives it memory, [`SendPermit::register`](crate::SendPermit::register) makes the key work
/// on every queue pair of the device, and [`SendPermit::invalidate`](crate::SendPermit::invalidate) ends that.
/// Dropping the region kills the key first and then drops the memory.
///
/// # Examples
///
/// ```
/// use kernel::prelude::*;
/// use kernel_ext::bytes::Bytes;
/// use rdma_ulp::{Access, Device, FastRegMr, RemoteAddr};
///
/// /// A region to register, and what to tell a peer that is to read one page of `data`.
/// pub fn lend(device: &Device, data: Bytes) -> Result<(RemoteAddr, FastRegMr)> {
///     let mut region = FastRegMr::new(device, 1)?;
///     region.map(data, 4096, Access::Read)?;
///     Ok((region.remote(), region))
/// }
/// ```
pub struct FastRegMr(pub(crate) Deferred<Binding>);

impl FastRegMr {
    /// Makes one for up to `pages` pages, or fails with `EMSGSIZE`. It sleeps.
    pub fn new(device: &Device, pages: usize) -> Result<Self> {
        let mr = FastMr::new(device, pages)?;
        let binding = Binding {
            registered_key: mr.remote().rkey,
            mr,
            memory: None,
            table: PageTable::new(0)?,
            access: 0,
            state: KeyState::Invalid,
        };
        Ok(Self(Deferred::new(binding, device.drop_queue())?))
    }

    /// Takes the first `len` bytes of `memory`, in place of any that it had. It sleeps.
    ///
    /// It fails with `EBUSY` if the key may be valid, and with `EMSGSIZE` unless the bytes lie in
    /// few enough pages with gaps only between pages. Where a page is larger than the chunks of a
    /// `Bytes`, that must therefore be one piece.
    pub fn map(&mut self, memory: impl Memory, len: usize, access: Access) -> Result {
        self.unmap()?;
        let way = match access {
            Access::Read => dma::TO_DEVICE,
            _ if memory.is_writable() => dma::BOTH_WAYS,
            _ => return Err(EACCES),
        };
        let binding = &mut *self.0;
        binding
            .table
            .grow(binding.mr.pages.min(len / PAGE_SIZE + 2))?;
        let memory: KBox<dyn Memory> = KBox::new(memory, GFP_KERNEL)?;
        let memory = &**binding.memory.insert(memory);
        // SAFETY: `unbind` found the key invalid, and a region in a request is out of reach. The
        // memory is kept until it is unmapped.
        let mapped = unsafe {
            binding
                .mr
                .map(memory, &mut Cursor::default(), len, way, &mut binding.table)
        };
        binding.access = access.flags(&binding.mr.mr.device);
        if mapped != Ok(len) {
            self.unmap()?;
            return Err(mapped.err().unwrap_or(EMSGSIZE));
        }
        Ok(())
    }

    /// Drops its memory here and now. It fails with `EBUSY` if the key may be valid.
    pub fn unmap(&mut self) -> Result {
        if !self.is_invalid() {
            return Err(EBUSY);
        }
        // SAFETY: The key is invalid, and a region in a request is out of reach.
        unsafe { self.0.mr.unmap() };
        self.0.memory = None;
        Ok(())
    }

    /// Moves to the next of its 256 keys. It fails with `EBUSY` if the key may be valid.
    ///
    /// A registration with a new key that is cut short cannot be repeated, as the device may then
    /// know the region by either key. One with the region's first key can.
    pub fn inc_rkey(&mut self) -> Result {
        if !self.is_invalid() {
            return Err(EBUSY);
        }
        // SAFETY: The key is invalid, and a region in a request is out of reach.
        unsafe { self.0.mr.inc_rkey() };
        Ok(())
    }

    /// What a peer needs to reach the first byte. The address is that byte's offset in its page.
    pub fn remote(&self) -> RemoteAddr {
        self.0.mr.remote()
    }

    /// Whether the key is known not to work.
    pub fn is_invalid(&self) -> bool {
        self.0.state == KeyState::Invalid
    }

    /// Lets the CPU see what a peer wrote.
    pub fn sync_for_cpu(&self) {
        self.0.mr.sync(true);
    }

    /// Lets a peer see what the CPU wrote.
    pub fn sync_for_device(&self) {
        self.0.mr.sync(false);
    }

    /// Kills the key without a queue pair, and drops the memory. It sleeps.
    pub fn close(self) {
        drop(self.0.into_inner());
    }

    pub(crate) fn is_bound(&self) -> bool {
        self.0.memory.is_some()
    }
}

/// Names an [`OdpMr`] in a transfer. If that is gone by then, the transfer fails.
#[derive(Clone, Copy, Debug)]
pub struct Lkey(pub(crate) u32);

/// A range of the calling process's addresses, whose pages the device faults in as it needs them.
pub struct OdpMr(Deferred<Mr>);

impl OdpMr {
    /// Registers `len` bytes from `start`, to be known by `address`. It sleeps.
    pub fn new(
        device: &Device,
        start: u64,
        len: u64,
        address: u64,
        access: Access,
    ) -> Result<Self> {
        if !device.attr().on_demand_paging {
            return Err(EOPNOTSUPP);
        }
        if current!().mm().is_none() {
            return Err(EFAULT);
        }
        Step::Register.check()?;
        let flags = access.flags(device) | sys::IB_ACCESS_ON_DEMAND as c_int;
        // SAFETY: The domain is alive, and the task has an address space. The device follows that
        // one's page tables, so it reaches only what the process could.
        let mr = unsafe {
            Mr::adopt(
                sys::ib_reg_user_mr(device.domain(), start, len, address, flags),
                device,
            )
        }?;
        Ok(Self(Deferred::new(mr, device.drop_queue())?))
    }

    /// The key for a peer.
    pub fn rkey(&self) -> u32 {
        self.0.rkey()
    }

    /// The key for this host's own transfers.
    pub fn lkey(&self) -> Lkey {
        Lkey(self.0.lkey())
    }

    /// Kills the keys. It sleeps.
    pub fn close(self) {
        drop(self.0.into_inner());
    }
}
