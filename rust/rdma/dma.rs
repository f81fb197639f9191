// SPDX-License-Identifier: GPL-2.0

//! DMA mappings, each described by a `struct ib_sge`. Wraps `ib_dma_map_single()` and its kin.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)
//!
//! A software device uses the CPU's addresses, so for it these functions call nothing.

use crate::device::Device;
use crate::testing::Object;
use kernel::prelude::*;
use kernel_ext::memory::Span;

pub(crate) type DataDirection = sys::dma_data_direction;
pub(crate) const TO_DEVICE: DataDirection = DataDirection::DMA_TO_DEVICE;
pub(crate) const FROM_DEVICE: DataDirection = DataDirection::DMA_FROM_DEVICE;
pub(crate) const BIDIRECTIONAL: DataDirection = DataDirection::DMA_BIDIRECTIONAL;

pub(crate) const EMPTY_SGE: sys::ib_sge = sys::ib_sge {
    addr: 0,
    length: 0,
    lkey: 0,
};

/// An SGE of no bytes, for a WR that must have one.
pub(crate) fn empty_sge(device: &Device) -> sys::ib_sge {
    sys::ib_sge {
        lkey: device.local_dma_lkey(),
        ..EMPTY_SGE
    }
}

/// Maps `span`, and hands it to the device.
///
/// # Safety
///
/// `span` is in the linear map, and stays allocated until it is unmapped.
#[inline]
pub(crate) unsafe fn map(device: &Device, span: Span, dir: DataDirection) -> Result<sys::ib_sge> {
    let length = u32::try_from(span.len)?;
    let mut addr = span.address as u64;
    if !device.uses_virt_dma() {
        let memory = span.address as *mut c_void;
        // SAFETY: A `Device` is registered, and `span` is in the linear map (caller's guarantee).
        if !unsafe { sys::ulp_dma_map(device.raw(), memory, span.len, dir, &mut addr) } {
            return Err(ENOMEM);
        }
    }
    Object::DmaMap.count(1);
    Ok(sys::ib_sge {
        addr,
        length,
        lkey: device.local_dma_lkey(),
    })
}

/// Ends a mapping.
///
/// # Safety
///
/// `sge` is from [`map`] with this `device` and `dir`, and is unmapped once. The device has
/// finished with it.
#[inline]
pub(crate) unsafe fn unmap(device: &Device, sge: &sys::ib_sge, dir: DataDirection) {
    if !device.uses_virt_dma() {
        // SAFETY: `sge` is a live mapping on `device` with `dir` (caller's guarantee).
        unsafe { sys::ulp_dma_unmap(device.raw(), sge.addr, sge.length as usize, dir) };
    }
    Object::DmaMap.count(-1);
}

/// Whether [`sync_for_cpu`] or [`sync_for_device`] would do anything to this mapping.
pub(crate) fn needs_sync(device: &Device, sge: &sys::ib_sge) -> bool {
    // SAFETY: A `Device` is registered, and the address is only compared.
    unsafe { sys::ulp_dma_need_sync(device.raw(), sge.addr) }
}

/// Lets the CPU see what the device wrote.
///
/// # Safety
///
/// `sge` lies within a live mapping with this `device` and `dir`.
#[inline]
pub(crate) unsafe fn sync_for_cpu(device: &Device, sge: &sys::ib_sge, dir: DataDirection) {
    if !device.uses_virt_dma() {
        // SAFETY: `sge` lies within a live mapping on `device` with `dir` (caller's guarantee).
        unsafe { sys::ulp_dma_sync_for_cpu(device.raw(), sge.addr, sge.length as usize, dir) };
    }
}

/// Lets the device see what the CPU wrote, or write again.
///
/// # Safety
///
/// `sge` lies within a live mapping with this `device` and `dir`.
#[inline]
pub(crate) unsafe fn sync_for_device(device: &Device, sge: &sys::ib_sge, dir: DataDirection) {
    if !device.uses_virt_dma() {
        // SAFETY: `sge` lies within a live mapping on `device` with `dir` (caller's guarantee).
        unsafe { sys::ulp_dma_sync_for_device(device.raw(), sge.addr, sge.length as usize, dir) };
    }
}
