// SPDX-License-Identifier: GPL-2.0

//! The fields of `struct rds_statistics` that the core leaves to transports.
//!
//! C header: `net/rds/rds.h`

/// A counter of the core's.
#[derive(Clone, Copy, Debug)]
#[repr(u32)]
pub enum CoreCounter {
    /// `copy_to_user`.
    CopiedToUser = sys::ULP_RDS_COPIED_TO_USER,
    /// `recv_drop_bad_checksum`.
    BadChecksum = sys::ULP_RDS_BAD_CHECKSUM,
    /// `recv_ack_required`.
    AcksRequired = sys::ULP_RDS_ACKS_REQUIRED,
    /// `send_rdma_bytes`.
    BytesWritten = sys::ULP_RDS_BYTES_WRITTEN,
    /// `recv_rdma_bytes`.
    BytesRead = sys::ULP_RDS_BYTES_READ,
}

impl CoreCounter {
    /// Adds to it, in any context.
    #[inline]
    pub fn add(self, amount: u64) {
        // SAFETY: `ulp_rds_count` takes any values, and changes only a per-CPU counter.
        unsafe { sys::ulp_rds_count(self as u32, amount) };
    }
}
