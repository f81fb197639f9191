// SPDX-License-Identifier: GPL-2.0

//! DMA mappings. Software devices use virtual addresses, and need no call at all.

use crate::testing::Object;
use crate::Device;
use kernel::prelude::*;
use kernel_ext::memory::Span;

pub(crate) type Way = sys::dma_data_direction;
pub(crate) const TO_DEVICE: Way = sys::dma_data_direction::DMA_TO_DEVICE;
pub(crate) const FROM_DEVICE: Way = sys::dma_data_direction::DMA_FROM_DEVICE;
pub(crate) const BOTH_WAYS: Way = sys::dma_data_direction::DMA_BIDIRECTIONAL;

pub(crate) const NO_SEGMENT: sys::ib_sge = sys::ib_sge {
    addr: 0,
    length: 0,
    lkey: 0,
};

impl Device {
    /// Maps `span` and hands it to the device.
    ///
    /// # Safety
    ///
    /// The span is in the linear map, and stays allocated until it is unmapped.
    #[inline]
    pub(crate) unsafe fn map(&self, span: Span, way: Way) -> Result<sys::ib_sge> {
        let length = u32::try_from(span.len)?;
        let mut addr = span.address as u64;
        let memory = span.address as *mut c_void;
        if !self.maps_virtually()
            // SAFETY: The device is registered, and the caller vouches for the span.
            && !unsafe { sys::ulp_dma_map(self.raw(), memory, span.len, way, &mut addr) }
        {
            return Err(ENOMEM);
        }
        Object::DmaMap.count(1);
        Ok(sys::ib_sge {
            addr,
            length,
            lkey: self.lkey(),
        })
    }

    /// Ends a mapping.
    ///
    /// # Safety
    ///
    /// `segment` is from [`Device::map`] with this `way`, and is unmapped once. The device has
    /// finished with it.
    #[inline]
    pub(crate) unsafe fn unmap(&self, segment: &sys::ib_sge, way: Way) {
        if !self.maps_virtually() {
            // SAFETY: The caller vouches for the mapping.
            unsafe { sys::ulp_dma_unmap(self.raw(), segment.addr, segment.length as usize, way) };
        }
        Object::DmaMap.count(-1);
    }

    /// Lets the CPU see what the device wrote.
    ///
    /// # Safety
    ///
    /// `segment` lies within a live mapping with this `way`.
    #[inline]
    pub(crate) unsafe fn sync_for_cpu(&self, segment: &sys::ib_sge, way: Way) {
        if !self.maps_virtually() {
            // SAFETY: The caller vouches for the mapping.
            unsafe {
                sys::ulp_dma_sync_for_cpu(self.raw(), segment.addr, segment.length as usize, way)
            };
        }
    }

    /// Lets the device see what the CPU wrote, or write again.
    ///
    /// # Safety
    ///
    /// `segment` lies within a live mapping with this `way`.
    #[inline]
    pub(crate) unsafe fn sync_for_device(&self, segment: &sys::ib_sge, way: Way) {
        if !self.maps_virtually() {
            // SAFETY: The caller vouches for the mapping.
            unsafe {
                sys::ulp_dma_sync_for_device(self.raw(), segment.addr, segment.length as usize, way)
            };
        }
    }
}
