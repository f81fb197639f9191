// SPDX-License-Identifier: GPL-2.0

//! An RDMA device, and the PD that a client has on it.
//!
//! Wraps `struct ib_device` and `struct ib_pd`.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use crate::chunk_pool::ChunkPool;
use crate::device_attr::DeviceAttr;
use crate::quirks::{Quirk, Quirks};
use crate::testing::Object;
use crate::verbs;
use kernel::error::from_err_ptr;
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel_ext::drop_queue::DropQueue;
use kernel_ext::owner::{Owner, Ref};

/// A device's name at one moment.
#[derive(Clone, Copy)]
pub(crate) struct Name([u8; sys::IB_DEVICE_NAME_MAX as usize]);

impl Name {
    /// # Safety
    ///
    /// `device` is registered.
    pub(crate) unsafe fn of(device: *const sys::ib_device) -> Self {
        // SAFETY: `device` is live. Its name can change, but stays a terminated string.
        Self(unsafe { (&raw const (*device).name).read_volatile() })
    }

    pub(crate) fn as_str(&self) -> &str {
        let name = CStr::from_bytes_until_nul(&self.0).ok();
        name.and_then(|name| name.to_str().ok()).unwrap_or("?")
    }
}

/// One client's PD on one device, with a copy of what the data path needs to know of that device.
///
/// # Invariants
///
/// `device` is registered, and `raw` is a live PD on it that only this value frees.
pub(crate) struct Pd {
    device: *mut sys::ib_device,
    raw: *mut sys::ib_pd,
    local_dma_lkey: u32,
    uses_virt_dma: bool,
    has_read_inv: bool,
    attr: DeviceAttr,
    /// The most inline data that a QP is asked for. It falls to what the driver has taken.
    max_inline_data: Atomic<u32>,
    name: Name,
    client_name: &'static CStr,
    num_comp_vectors: u32,
    next_comp_vector: Atomic<u32>,
    chunk_pool: ChunkPool,
    drop_queue: Ref<DropQueue>,
}

// SAFETY: `device` and `raw` may be used, and `raw` freed, from any thread.
unsafe impl Send for Pd {}
// SAFETY: The verbs that take `device` or `raw` do their own locking.
unsafe impl Sync for Pd {}

impl Pd {
    /// # Safety
    ///
    /// `device` stays registered until the result is dropped.
    pub(crate) unsafe fn new(
        device: *mut sys::ib_device,
        client_name: &'static CStr,
        drop_queue: &Ref<DropQueue>,
    ) -> Result<Owner<Self>> {
        // SAFETY: The result drops the pool while `device` is registered (caller's guarantee).
        let chunk_pool = unsafe { ChunkPool::new(device, client_name) }?;
        // SAFETY: `device` is registered (caller's guarantee), and the name is static. No flag asks
        // for a global rkey.
        let raw = unsafe { sys::__ib_alloc_pd(device, 0, client_name.as_char_ptr()) };
        let raw = from_err_ptr(raw)?;
        Object::Device.count(1);
        // SAFETY: `device` is registered (caller's guarantee).
        let attr = unsafe { DeviceAttr::of(device) };
        // INVARIANT: `raw` is new, and the caller keeps `device` registered.
        // SAFETY: `device` and `raw` are live, and these fields do not change after registration.
        let pd = unsafe {
            Self {
                device,
                raw,
                local_dma_lkey: (*raw).local_dma_lkey,
                uses_virt_dma: sys::ulp_uses_virt_dma(device),
                has_read_inv: verbs::rdma_cap_read_inv(device),
                attr,
                max_inline_data: Atomic::new(attr.max_inline_data),
                name: Name::of(device),
                client_name,
                num_comp_vectors: sys::ulp_near_comp_vectors(device),
                next_comp_vector: Atomic::new(0),
                chunk_pool,
                drop_queue: drop_queue.clone(),
            }
        };
        Owner::new::<Error>(Ok(pd), GFP_KERNEL)
    }
}

impl Drop for Pd {
    fn drop(&mut self) {
        // SAFETY: Only this value frees `self.raw` (type invariant). Each QP and MR in it held a
        // `Device`, and the `Owner` has waited for those.
        unsafe { sys::ib_dealloc_pd_user(self.raw, core::ptr::null_mut()) };
        Object::Device.count(-1);
    }
}

/// A device, together with the PD that one [`Client`](crate::Client) has on it.
///
/// Get one from [`Endpoint::device`](crate::cm::Endpoint::device) or through
/// [`DeviceEvents`](crate::DeviceEvents). The device's removal waits until every clone is dropped.
#[doc(alias = "ib_device", alias = "ib_pd")]
#[derive(Clone)]
pub struct Device(Ref<Pd>);

impl PartialEq for Device {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Ref::same(&self.0, &other.0)
    }
}

impl Device {
    pub(crate) fn new(pd: &Owner<Pd>) -> Self {
        Self(pd.share())
    }

    /// The name that the device had when the client first saw it, such as `mlx5_0`.
    pub fn name(&self) -> &str {
        self.0.name.as_str()
    }

    /// What the device can do.
    #[inline]
    pub fn attr(&self) -> &DeviceAttr {
        &self.0.attr
    }

    /// The device, which stays registered while `self` lives.
    #[inline]
    pub(crate) fn raw(&self) -> *mut sys::ib_device {
        self.0.device
    }

    /// The PD, which stays allocated while `self` lives.
    pub(crate) fn pd(&self) -> *mut sys::ib_pd {
        self.0.raw
    }

    /// The lkey for any DMA-mapped memory.
    #[inline]
    pub(crate) fn local_dma_lkey(&self) -> u32 {
        self.0.local_dma_lkey
    }

    /// Whether it is a software device, whose DMA addresses are the CPU's.
    #[inline]
    pub(crate) fn uses_virt_dma(&self) -> bool {
        self.0.uses_virt_dma
    }

    /// Whether its driver has this bug, and no test has turned the workaround off.
    #[inline]
    pub(crate) fn has_quirk(&self, quirk: Quirk) -> bool {
        self.0.attr.quirks().contains(quirk) && !Quirks::disabled().contains(quirk)
    }

    pub(crate) fn has_read_inv(&self) -> bool {
        self.0.has_read_inv
    }

    pub(crate) fn driver_id(&self) -> sys::rdma_driver_id {
        // SAFETY: The device is registered (invariant of `Pd`), so its `ops` do not change.
        unsafe { (*self.raw()).ops.driver_id }
    }

    pub(crate) fn max_inline_data(&self) -> &Atomic<u32> {
        &self.0.max_inline_data
    }

    /// The static name that `rdma resource` shows for what the client makes.
    pub(crate) fn client_name(&self) -> *const c_char {
        self.0.client_name.as_char_ptr()
    }

    pub(crate) fn drop_queue(&self) -> &Ref<DropQueue> {
        &self.0.drop_queue
    }

    #[inline]
    pub(crate) fn chunk_pool(&self) -> &ChunkPool {
        &self.0.chunk_pool
    }

    /// Spreads QPs over the device's interrupts, as far as those are on its NUMA node.
    pub(crate) fn next_comp_vector(&self) -> u32 {
        let turn = self.0.next_comp_vector.fetch_add(1, Relaxed);
        turn.checked_rem(self.0.num_comp_vectors).unwrap_or(0)
    }
}
