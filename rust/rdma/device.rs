// SPDX-License-Identifier: GPL-2.0

//! An RDMA device, with the protection domain that a client has on it.

use crate::testing::Object;
use kernel::error::from_err_ptr;
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel_ext::drop_queue::DropQueue;
use kernel_ext::owner::{Owner, Ref};

/// What a device can do.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct DeviceAttr {
    /// It speaks iWARP, not InfiniBand or RoCE.
    pub iwarp: bool,
    /// Requests in one queue.
    pub max_qp_wr: usize,
    /// Pieces of memory in one send or write.
    pub max_send_sge: usize,
    /// Pieces of memory in one receive.
    pub max_recv_sge: usize,
    /// Pieces of memory in one read.
    pub max_sge_rd: usize,
    /// Regions in all.
    pub max_mr: usize,
    /// Pages in one [`FastRegMr`](crate::FastRegMr); 0 if it has no fast registration.
    pub max_fast_reg_page_list_len: usize,
    /// Reads and atomics that a queue pair may have outstanding.
    pub max_qp_init_rd_atom: u8,
    /// Reads and atomics that a queue pair can serve at once.
    pub max_qp_rd_atom: u8,
    /// It has fetch-add and compare-swap.
    pub atomics: bool,
    /// It has their masked forms.
    pub masked_atomics: bool,
    /// It has on-demand paging for reads and writes.
    pub on_demand_paging: bool,
}

impl DeviceAttr {
    fn new(attributes: &sys::ib_device_attr, node_type: u8) -> Self {
        let depth = |depth: u32| u8::try_from(depth).unwrap_or(u8::MAX);
        let registers =
            attributes.device_cap_flags as usize & sys::IB_DEVICE_MEM_MGT_EXTENSIONS != 0;
        let paged = sys::IB_ODP_SUPPORT_READ | sys::IB_ODP_SUPPORT_WRITE;
        Self {
            iwarp: u32::from(node_type) == sys::RDMA_NODE_RNIC,
            max_qp_wr: attributes.max_qp_wr.min(attributes.max_cqe) as usize,
            max_send_sge: attributes.max_send_sge as usize,
            max_recv_sge: attributes.max_recv_sge as usize,
            max_sge_rd: attributes.max_sge_rd.max(1) as usize,
            max_mr: attributes.max_mr as usize,
            max_fast_reg_page_list_len: match registers {
                true => attributes.max_fast_reg_page_list_len as usize,
                false => 0,
            },
            max_qp_init_rd_atom: depth(attributes.max_qp_init_rd_atom),
            max_qp_rd_atom: depth(attributes.max_qp_rd_atom),
            atomics: attributes.atomic_cap != sys::IB_ATOMIC_NONE,
            masked_atomics: attributes.masked_atomic_cap != sys::IB_ATOMIC_NONE,
            on_demand_paging: attributes.kernel_cap_flags & u64::from(sys::IBK_ON_DEMAND_PAGING)
                != 0
                && attributes.odp_caps.per_transport_caps.rc_odp_caps & paged == paged,
        }
    }
}

/// One client's hold on one device.
///
/// # Invariants
///
/// `raw` is a registered device, and `domain` a protection domain on it that only this value frees.
pub(crate) struct Opened {
    raw: *mut sys::ib_device,
    domain: *mut sys::ib_pd,
    local_key: u32,
    maps_virtually: bool,
    is_rxe: bool,
    limits: DeviceAttr,
    name: [u8; sys::IB_DEVICE_NAME_MAX as usize],
    client_name: &'static CStr,
    vectors: u32,
    next_vector: Atomic<u32>,
    drop_queue: Ref<DropQueue>,
}

// SAFETY: Any thread may use a device and a protection domain.
unsafe impl Send for Opened {}
// SAFETY: The verbs do their own locking.
unsafe impl Sync for Opened {}

impl Opened {
    /// # Safety
    ///
    /// `raw` stays registered until the result is dropped.
    pub(crate) unsafe fn new(
        raw: *mut sys::ib_device,
        client_name: &'static CStr,
        drop_queue: &Ref<DropQueue>,
    ) -> Result<Owner<Self>> {
        // SAFETY: The device is registered. No flag asks for a global remote key.
        let domain = unsafe { sys::__ib_alloc_pd(raw, 0, client_name.as_char_ptr()) };
        let domain = from_err_ptr(domain)?;
        Object::Device.count(1);
        // SAFETY: Both pointers are valid, and these fields do not change after registration. The
        // name can, but stays a terminated string.
        let opened = unsafe {
            Self {
                raw,
                domain,
                local_key: (*domain).local_dma_lkey,
                maps_virtually: sys::ulp_uses_virt_dma(raw),
                is_rxe: (*raw).ops.driver_id == sys::RDMA_DRIVER_RXE,
                limits: DeviceAttr::new(&(*raw).attrs, (*raw).node_type),
                name: (&raw const (*raw).name).read_volatile(),
                client_name,
                vectors: (*raw).num_comp_vectors.max(0) as u32,
                next_vector: Atomic::new(0),
                drop_queue: drop_queue.clone(),
            }
        };
        Owner::new::<Error>(Ok(opened), GFP_KERNEL)
    }

    #[inline]
    pub(crate) fn raw(&self) -> *mut sys::ib_device {
        self.raw
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        // SAFETY: It is ours by the invariant. Everything made in it held a `Device`, and the
        // `Owner` has waited for those.
        unsafe { sys::ib_dealloc_pd_user(self.domain, core::ptr::null_mut()) };
        Object::Device.count(-1);
    }
}

/// A device, as one [`Client`](crate::Client) sees it. Its removal waits for every clone.
#[derive(Clone)]
pub struct Device(Ref<Opened>);

impl PartialEq for Device {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Ref::same(&self.0, &other.0)
    }
}

impl Device {
    pub(crate) fn new(opened: &Owner<Opened>) -> Self {
        Self(opened.share())
    }

    /// The name that it had when the client first saw it.
    pub fn name(&self) -> &str {
        let name = CStr::from_bytes_until_nul(&self.0.name).ok();
        name.and_then(|name| name.to_str().ok()).unwrap_or("?")
    }

    /// What it can do.
    #[inline]
    pub fn attr(&self) -> &DeviceAttr {
        &self.0.limits
    }

    #[inline]
    pub(crate) fn raw(&self) -> *mut sys::ib_device {
        self.0.raw
    }

    pub(crate) fn domain(&self) -> *mut sys::ib_pd {
        self.0.domain
    }

    /// The key for local access to any mapped memory.
    #[inline]
    pub(crate) fn lkey(&self) -> u32 {
        self.0.local_key
    }

    #[inline]
    pub(crate) fn maps_virtually(&self) -> bool {
        self.0.maps_virtually
    }

    /// That driver has faults to be got round.
    #[inline]
    pub(crate) fn is_rxe(&self) -> bool {
        self.0.is_rxe
    }

    pub(crate) fn client_name(&self) -> *const c_char {
        self.0.client_name.as_char_ptr()
    }

    pub(crate) fn drop_queue(&self) -> &Ref<DropQueue> {
        &self.0.drop_queue
    }

    /// Spreads completion queues over the device's interrupts.
    pub(crate) fn next_vector(&self) -> u32 {
        self.0
            .next_vector
            .fetch_add(1, Relaxed)
            .checked_rem(self.0.vectors)
            .unwrap_or(0)
    }
}
