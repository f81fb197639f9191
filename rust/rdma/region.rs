// SPDX-License-Identifier: GPL-2.0

//! Memory that a peer may read or write by key.

use crate::dma;
use crate::mr::{FastMr, Mr, PageTable};
use crate::testing::Step;
use crate::{Device, Remote};
use kernel::page::PAGE_SIZE;
use kernel::prelude::*;
use kernel_ext::memory::{Cursor, Memory};
use kernel_ext::reaper::Deferred;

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
        let atomic = if device.limits().atomics {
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
/// [`Region::bind`] gives it memory, [`Room::register`](crate::Room::register) makes the key work
/// on every queue pair of the device, and [`Room::invalidate`](crate::Room::invalidate) ends that.
/// Dropping the region kills the key first and then drops the memory.
///
/// # Examples
///
/// ```
/// use kernel::prelude::*;
/// use kernel_ext::bytes::Bytes;
/// use rdma_ulp::{Access, Device, Region, Remote};
///
/// /// A region to register, and what to tell a peer that is to read one page of `data`.
/// pub fn lend(device: &Device, data: Bytes) -> Result<(Remote, Region)> {
///     let mut region = Region::new(device, 1)?;
///     region.bind(data, 4096, Access::Read)?;
///     Ok((region.remote(), region))
/// }
/// ```
pub struct Region(pub(crate) Deferred<Binding>);

impl Region {
    /// Makes one for up to `pages` pages, or fails with `EMSGSIZE`. It sleeps.
    pub fn new(device: &Device, pages: usize) -> Result<Self> {
        let mr = FastMr::new(device, pages)?;
        let binding = Binding {
            registered_key: mr.remote().key,
            mr,
            memory: None,
            table: PageTable::new(0)?,
            access: 0,
            state: KeyState::Invalid,
        };
        Ok(Self(Deferred::new(binding, device.reaper())?))
    }

    /// Takes the first `len` bytes of `memory`, in place of any that it had. It sleeps.
    ///
    /// It fails with `EBUSY` if the key may be valid, and with `EMSGSIZE` unless the bytes lie in
    /// few enough pages with gaps only between pages. Where a page is larger than the chunks of a
    /// `Bytes`, that must therefore be one piece.
    pub fn bind(&mut self, memory: impl Memory, len: usize, access: Access) -> Result {
        self.unbind()?;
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
            self.unbind()?;
            return Err(mapped.err().unwrap_or(EMSGSIZE));
        }
        Ok(())
    }

    /// Drops its memory here and now. It fails with `EBUSY` if the key may be valid.
    pub fn unbind(&mut self) -> Result {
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
    pub fn rotate_key(&mut self) -> Result {
        if !self.is_invalid() {
            return Err(EBUSY);
        }
        // SAFETY: The key is invalid, and a region in a request is out of reach.
        unsafe { self.0.mr.rotate_key() };
        Ok(())
    }

    /// What a peer needs to reach the first byte. The address is that byte's offset in its page.
    pub fn remote(&self) -> Remote {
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

/// Names an [`OnDemandRegion`] in a transfer. If that is gone by then, the transfer fails.
#[derive(Clone, Copy, Debug)]
pub struct LocalKey(pub(crate) u32);

/// A range of the calling process's addresses, whose pages the device faults in as it needs them.
pub struct OnDemandRegion(Deferred<Mr>);

impl OnDemandRegion {
    /// Registers `len` bytes from `start`, to be known by `address`. It sleeps.
    pub fn new(
        device: &Device,
        start: u64,
        len: u64,
        address: u64,
        access: Access,
    ) -> Result<Self> {
        if !device.limits().on_demand_paging {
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
        Ok(Self(Deferred::new(mr, device.reaper())?))
    }

    /// The key for a peer.
    pub fn remote_key(&self) -> u32 {
        self.0.remote_key()
    }

    /// The key for this host's own transfers.
    pub fn local_key(&self) -> LocalKey {
        LocalKey(self.0.local_key())
    }

    /// Kills the keys. It sleeps.
    pub fn close(self) {
        drop(self.0.into_inner());
    }
}
