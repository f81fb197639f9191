// SPDX-License-Identifier: GPL-2.0

//! An RDMA device, and the PD that a client has on it.
//!
//! Wraps `struct ib_device`, `struct ib_device_attr` and `struct ib_pd`.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use crate::testing::Object;
use crate::verbs;
use kernel::error::from_err_ptr;
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel_ext::drop_queue::DropQueue;
use kernel_ext::owner::{Owner, Ref};

/// What a device can do.
#[doc(alias = "ib_device_attr")]
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct DeviceAttr {
    /// The device speaks iWARP, and not InfiniBand or RoCE.
    #[doc(alias = "rdma_protocol_iwarp")]
    pub iwarp: bool,
    /// The most WRs in a send or receive queue, cut to the most entries in a CQ.
    pub max_qp_wr: usize,
    /// The most SGEs in a SEND or an RDMA WRITE.
    pub max_send_sge: usize,
    /// The most SGEs in a receive WR.
    pub max_recv_sge: usize,
    /// The most SGEs in an RDMA READ.
    pub max_sge_rd: usize,
    /// The most MRs on the device.
    pub max_mr: usize,
    /// The most pages in a [`FastRegMr`](crate::FastRegMr). It is 0 without fast registration.
    pub max_fast_reg_page_list_len: usize,
    /// The most READs and atomics that a QP may have outstanding: its initiator depth, or ORD.
    pub max_qp_init_rd_atom: u8,
    /// The most READs and atomics that a QP can serve at once: its responder resources, or IRD.
    pub max_qp_rd_atom: u8,
    /// The device has fetch-and-add and compare-and-swap.
    #[doc(alias = "atomic_cap")]
    pub atomics: bool,
    /// The device has their masked forms.
    #[doc(alias = "masked_atomic_cap")]
    pub masked_atomics: bool,
    /// The device has on-demand paging (ODP) for READs and WRITEs: see [`OdpMr`](crate::OdpMr).
    pub on_demand_paging: bool,
}

impl DeviceAttr {
    pub(crate) fn new(attr: &sys::ib_device_attr, iwarp: bool) -> Self {
        let depth = |depth: u32| u8::try_from(depth).unwrap_or(u8::MAX);
        let has_fast_reg = attr.device_cap_flags as usize & sys::IB_DEVICE_MEM_MGT_EXTENSIONS != 0;
        let has_odp = attr.kernel_cap_flags & u64::from(sys::IBK_ON_DEMAND_PAGING) != 0;
        let odp_ops = sys::IB_ODP_SUPPORT_READ | sys::IB_ODP_SUPPORT_WRITE;
        Self {
            iwarp,
            max_qp_wr: attr.max_qp_wr.min(attr.max_cqe) as usize,
            max_send_sge: attr.max_send_sge as usize,
            max_recv_sge: attr.max_recv_sge as usize,
            max_sge_rd: attr.max_sge_rd.max(1) as usize,
            max_mr: attr.max_mr as usize,
            max_fast_reg_page_list_len: if has_fast_reg {
                attr.max_fast_reg_page_list_len as usize
            } else {
                0
            },
            max_qp_init_rd_atom: depth(attr.max_qp_init_rd_atom),
            max_qp_rd_atom: depth(attr.max_qp_rd_atom),
            atomics: attr.atomic_cap != sys::IB_ATOMIC_NONE,
            masked_atomics: attr.masked_atomic_cap != sys::IB_ATOMIC_NONE,
            on_demand_paging: has_odp
                && attr.odp_caps.per_transport_caps.rc_odp_caps & odp_ops == odp_ops,
        }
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
    driver_id: sys::rdma_driver_id,
    attr: DeviceAttr,
    name: [u8; sys::IB_DEVICE_NAME_MAX as usize],
    client_name: &'static CStr,
    num_comp_vectors: u32,
    next_comp_vector: Atomic<u32>,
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
        // SAFETY: `device` is registered (caller's guarantee), and the name is static. No flag asks
        // for a global rkey.
        let raw = unsafe { sys::__ib_alloc_pd(device, 0, client_name.as_char_ptr()) };
        let raw = from_err_ptr(raw)?;
        Object::Device.count(1);
        // INVARIANT: `raw` is new, and the caller keeps `device` registered.
        // SAFETY: `device` and `raw` are live, and these fields do not change after registration.
        // The name can, but stays a terminated string.
        let pd = unsafe {
            Self {
                device,
                raw,
                local_dma_lkey: (*raw).local_dma_lkey,
                uses_virt_dma: sys::ulp_uses_virt_dma(device),
                has_read_inv: verbs::rdma_cap_read_inv(device),
                driver_id: (*device).ops.driver_id,
                attr: DeviceAttr::new(&(*device).attrs, verbs::rdma_protocol_iwarp(device)),
                name: (&raw const (*device).name).read_volatile(),
                client_name,
                num_comp_vectors: (*device).num_comp_vectors.max(0) as u32,
                next_comp_vector: Atomic::new(0),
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
        let name = CStr::from_bytes_until_nul(&self.0.name).ok();
        name.and_then(|name| name.to_str().ok()).unwrap_or("?")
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

    pub(crate) fn has_read_inv(&self) -> bool {
        self.0.has_read_inv
    }

    #[inline]
    pub(crate) fn driver_id(&self) -> sys::rdma_driver_id {
        self.0.driver_id
    }

    /// The static name that `rdma resource` shows for what the client makes.
    pub(crate) fn client_name(&self) -> *const c_char {
        self.0.client_name.as_char_ptr()
    }

    pub(crate) fn drop_queue(&self) -> &Ref<DropQueue> {
        &self.0.drop_queue
    }

    /// Spreads CQs over the device's interrupts.
    pub(crate) fn next_comp_vector(&self) -> u32 {
        let turn = self.0.next_comp_vector.fetch_add(1, Relaxed);
        turn.checked_rem(self.0.num_comp_vectors).unwrap_or(0)
    }
}
