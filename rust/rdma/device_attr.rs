// SPDX-License-Identifier: GPL-2.0

//! What a device can do for a kernel protocol, which can be less than its driver reports.
//!
//! Wraps `struct ib_device_attr`.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use crate::quirks::{Quirk, Quirks};
use crate::verbs;
use core::fmt::{self, Display, Formatter};
use kernel::page::PAGE_SIZE;

/// With [`Quirk::OverstatesSendSge`]: the SGEs that fit in a WQE of 512 bytes.
const SGES_IN_512_BYTES: u32 = 23;
/// With [`Quirk::CutsInlineData`]: the bytes that lie in the WQE itself.
const INLINE_IN_WQE: u32 = 32;

/// What a device can do.
#[doc(alias = "ib_device_attr")]
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct DeviceAttr {
    /// The device speaks iWARP, and not InfiniBand or RoCE.
    #[doc(alias = "rdma_protocol_iwarp")]
    pub iwarp: bool,
    /// A SEND that finds no receive posted is tried again. Otherwise a protocol needs credits.
    pub rnr_retry: bool,
    /// A SEND that has been received can be lost if its QP then fails, though the peer's WC is a
    /// success. A protocol then needs its own acks to know of delivery.
    pub discards_wcs: bool,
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
    /// The device can both issue and serve fetch-and-add and compare-and-swap.
    #[doc(alias = "atomic_cap")]
    pub atomics: bool,
    /// The device has their masked forms.
    #[doc(alias = "masked_atomic_cap")]
    pub masked_atomics: bool,
    /// The device has on-demand paging (ODP) for READs and WRITEs: see [`OdpMr`](crate::OdpMr).
    pub on_demand_paging: bool,
    /// The unit of an MR's list of pages, which divides the kernel's page size.
    pub(crate) mr_page_size: usize,
    /// The most inline data that is safe. No attribute says how much the device takes.
    pub(crate) max_inline_data: u32,
    quirks: Quirks,
}

impl DeviceAttr {
    pub(crate) fn new(attr: &sys::ib_device_attr, iwarp: bool, quirks: Quirks) -> Self {
        let has = |quirk| quirks.contains(quirk);
        let depth = |depth: u32| u8::try_from(depth).unwrap_or(u8::MAX);
        let usable_sizes = attr.page_size_cap as usize & (2 * PAGE_SIZE - 1);
        let mr_page_size = usable_sizes
            .checked_ilog2()
            .map_or(PAGE_SIZE, |log| 1 << log);
        let has_fast_reg = attr.device_cap_flags as usize & sys::IB_DEVICE_MEM_MGT_EXTENSIONS != 0
            && usable_sizes != 0
            && !has(Quirk::NoLocalInv);
        let atomics = attr.atomic_cap != sys::IB_ATOMIC_NONE && !has(Quirk::NoKernelAtomics);
        let has_odp = attr.kernel_cap_flags & u64::from(sys::IBK_ON_DEMAND_PAGING) != 0;
        let odp_ops = sys::IB_ODP_SUPPORT_READ | sys::IB_ODP_SUPPORT_WRITE;
        Self {
            iwarp,
            rnr_retry: !iwarp && !has(Quirk::IgnoresRnrRetry),
            discards_wcs: has(Quirk::ErrorDiscardsWcs),
            max_qp_wr: attr.max_qp_wr.min(attr.max_cqe.saturating_sub(1)) as usize,
            max_send_sge: if has(Quirk::OverstatesSendSge) {
                attr.max_send_sge.min(SGES_IN_512_BYTES)
            } else {
                attr.max_send_sge
            } as usize,
            max_recv_sge: attr.max_recv_sge as usize,
            max_sge_rd: attr.max_sge_rd.max(1) as usize,
            max_mr: attr.max_mr as usize,
            max_fast_reg_page_list_len: if has_fast_reg {
                attr.max_fast_reg_page_list_len as usize / (PAGE_SIZE / mr_page_size)
            } else {
                0
            },
            max_qp_init_rd_atom: depth(attr.max_qp_init_rd_atom),
            max_qp_rd_atom: depth(attr.max_qp_rd_atom),
            atomics,
            masked_atomics: atomics
                && attr.masked_atomic_cap != sys::IB_ATOMIC_NONE
                && !has(Quirk::NoMaskedAtomics),
            on_demand_paging: has_odp
                && attr.odp_caps.per_transport_caps.rc_odp_caps & odp_ops == odp_ops,
            mr_page_size,
            max_inline_data: if has(Quirk::LosesInlineData) {
                0
            } else if has(Quirk::CutsInlineData) {
                INLINE_IN_WQE
            } else {
                u32::MAX
            },
            quirks,
        }
    }

    /// # Safety
    ///
    /// `device` is registered.
    pub(crate) unsafe fn of(device: *const sys::ib_device) -> Self {
        // SAFETY: `device` is registered (caller's guarantee), after which these do not change.
        let (attrs, driver) = unsafe { (&(*device).attrs, (*device).ops.driver_id) };
        // SAFETY: `device` is registered (caller's guarantee).
        let iwarp = unsafe { verbs::rdma_protocol_iwarp(device) };
        Self::new(attrs, iwarp, Quirks::of_driver(driver))
    }

    #[inline]
    pub(crate) fn quirks(&self) -> Quirks {
        self.quirks
    }

    /// Whether a READ, a WRITE or an atomic may name `rkey`. On some fabrics 0 opens all of a peer's
    /// kernel memory.
    #[inline]
    pub fn allows_rkey(&self, rkey: u32) -> bool {
        rkey != 0 || !self.quirks.contains(Quirk::RkeyZeroOpensMemory)
    }

    /// Why the layer cannot serve the device, if so.
    pub(crate) fn obstacle(&self) -> Option<&'static str> {
        if self.quirks.contains(Quirk::NoKernelRcQp) {
            Some("its driver has no RC QPs for the kernel")
        } else if self.max_send_sge < 2 || self.max_recv_sge == 0 {
            Some("it has too few SGEs in a WR")
        } else if self.iwarp && self.max_fast_reg_page_list_len == 0 {
            Some("it has no fast registration in pages of a usable size, which iWARP needs")
        } else {
            None
        }
    }
}

/// Words of the form `key=value`.
impl Display for DeviceAttr {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let atomics = match (self.atomics, self.masked_atomics) {
            (false, _) => "none",
            (true, false) => "plain",
            (true, true) => "masked",
        };
        let numbers = [
            ("iwarp", self.iwarp.into()),
            ("max_qp_wr", self.max_qp_wr),
            ("max_send_sge", self.max_send_sge),
            ("max_recv_sge", self.max_recv_sge),
            ("max_sge_rd", self.max_sge_rd),
            ("max_mr", self.max_mr),
            ("max_mr_pages", self.max_fast_reg_page_list_len),
            ("mr_page_size", self.mr_page_size),
            ("max_ord", self.max_qp_init_rd_atom.into()),
            ("max_ird", self.max_qp_rd_atom.into()),
            ("odp", self.on_demand_paging.into()),
        ];
        for (key, value) in numbers {
            write!(f, "{key}={value} ")?;
        }
        write!(f, "atomics={atomics} quirks={}", self.quirks)
    }
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kernel::prelude::kunit_tests(rdma_device_attr)]
mod tests {
    use super::*;

    /// A device that claims everything.
    fn attr(driver: sys::rdma_driver_id, page_size_cap: usize) -> DeviceAttr {
        // SAFETY: `ib_device_attr` has only integers, for which zero is valid.
        let mut raw: sys::ib_device_attr = unsafe { core::mem::zeroed() };
        raw.device_cap_flags = sys::IB_DEVICE_MEM_MGT_EXTENSIONS as u64;
        raw.page_size_cap = page_size_cap as u64;
        raw.max_fast_reg_page_list_len = 512;
        raw.max_send_sge = 30;
        raw.max_recv_sge = 30;
        raw.atomic_cap = sys::IB_ATOMIC_HCA;
        raw.masked_atomic_cap = sys::IB_ATOMIC_HCA;
        DeviceAttr::new(&raw, false, Quirks::of_driver(driver))
    }

    #[test]
    fn an_mr_has_the_largest_pages_that_fit_in_the_kernels() {
        for (cap, size, pages) in [
            (usize::MAX << 9, PAGE_SIZE, 512),
            ((PAGE_SIZE / 4) | (PAGE_SIZE * 512), PAGE_SIZE / 4, 128),
            (PAGE_SIZE * 2, PAGE_SIZE, 0),
        ] {
            let attr = attr(sys::RDMA_DRIVER_MLX4, cap);
            assert_eq!(attr.mr_page_size, size);
            assert_eq!(attr.max_fast_reg_page_list_len, pages);
        }
    }

    #[test]
    fn drivers_that_have_no_model_get_their_limits() {
        let of = |driver| attr(driver, PAGE_SIZE);
        assert!(of(sys::RDMA_DRIVER_MLX4).masked_atomics);
        assert!(of(sys::RDMA_DRIVER_IONIC).atomics);
        assert!(!of(sys::RDMA_DRIVER_IONIC).masked_atomics);
        assert!(of(sys::RDMA_DRIVER_MLX4).allows_rkey(0));
        assert!(!of(sys::RDMA_DRIVER_HFI1).allows_rkey(0));
        assert!(of(sys::RDMA_DRIVER_HFI1).allows_rkey(1));
        assert!(of(sys::RDMA_DRIVER_QEDR).obstacle().is_none());
        assert!(of(sys::RDMA_DRIVER_MANA).obstacle().is_some());
    }
}
