// SPDX-License-Identifier: GPL-2.0

//! Memory regions (MRs): what all kinds have in common.
//!
//! Wraps `struct ib_mr` and `enum ib_access_flags`.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

pub(crate) mod fast_reg;
pub(crate) mod frwr;
pub(crate) mod odp;

use crate::device::Device;
use crate::device_attr::DeviceAttr;
use crate::testing::Object;
use core::ptr;
use kernel::error::from_err_ptr;
use kernel::prelude::*;

/// A place in an MR, as an RDMA READ, an RDMA WRITE or an atomic names it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RemoteAddr {
    /// The rkey of the MR.
    pub rkey: u32,
    /// The address within it.
    #[doc(alias = "remote_addr", alias = "iova")]
    pub addr: u64,
}

/// What a peer may do with an MR's rkey.
#[doc(alias = "ib_access_flags")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// Nothing: the MR is the local end of this host's own READs and WRITEs.
    Local,
    /// RDMA READ.
    Read,
    /// RDMA READ, RDMA WRITE, and atomics if the device has them.
    ReadWrite,
}

impl Access {
    fn flags(self, attr: &DeviceAttr) -> c_int {
        let read_write =
            sys::IB_ACCESS_LOCAL_WRITE | sys::IB_ACCESS_REMOTE_WRITE | sys::IB_ACCESS_REMOTE_READ;
        let flags = match self {
            Self::Local => sys::IB_ACCESS_LOCAL_WRITE,
            Self::Read => sys::IB_ACCESS_REMOTE_READ,
            Self::ReadWrite if attr.atomics => read_write | sys::IB_ACCESS_REMOTE_ATOMIC,
            Self::ReadWrite => read_write,
        };
        flags as c_int
    }
}

/// Dropping it deregisters the MR, which kills its keys and sleeps.
///
/// # Invariants
///
/// `raw` is a live MR on `device` that only this value changes or deregisters.
struct Mr {
    raw: *mut sys::ib_mr,
    device: Device,
}

// SAFETY: `raw` may be used and deregistered from any thread.
unsafe impl Send for Mr {}
// SAFETY: `&Mr` only reads the keys, and the owner changes those only through `&mut`.
unsafe impl Sync for Mr {}

impl Mr {
    /// # Safety
    ///
    /// `raw` is an error pointer, or a new MR on `device` that the caller gives up.
    unsafe fn from_raw(raw: *mut sys::ib_mr, device: &Device) -> Result<Self> {
        let raw = from_err_ptr(raw)?;
        Object::Mr.count(1);
        // INVARIANT: The caller has given up `raw`.
        Ok(Self {
            raw,
            device: device.clone(),
        })
    }

    fn raw(&self) -> *mut sys::ib_mr {
        self.raw
    }

    fn device(&self) -> &Device {
        &self.device
    }

    fn rkey(&self) -> u32 {
        // SAFETY: `self.raw` is a live MR (type invariant).
        unsafe { (*self.raw).rkey }
    }

    fn lkey(&self) -> u32 {
        // SAFETY: `self.raw` is a live MR (type invariant).
        unsafe { (*self.raw).lkey }
    }
}

impl Drop for Mr {
    fn drop(&mut self) {
        // SAFETY: Only this value deregisters `self.raw` (type invariant).
        unsafe { sys::ib_dereg_mr_user(self.raw, ptr::null_mut()) };
        Object::Mr.count(-1);
    }
}
