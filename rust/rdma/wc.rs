// SPDX-License-Identifier: GPL-2.0

//! A work completion (WC), and its status.
//!
//! Wraps `struct ib_wc` and `enum ib_wc_status`.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use core::fmt::{self, Display, Formatter};
use kernel::prelude::*;

/// How a WR ended.
///
/// Any status but `Success` means that the QP has failed for good.
#[doc(alias = "ib_wc_status")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WcStatus {
    /// The WR was carried out.
    #[doc(alias = "IB_WC_SUCCESS")]
    Success,
    /// The QP failed first. The WR may or may not have been carried out.
    #[doc(alias = "IB_WC_WR_FLUSH_ERR")]
    WrFlushErr,
    /// The peer refused the rkey or the range.
    #[doc(alias = "IB_WC_REM_ACCESS_ERR")]
    RemAccessErr,
    /// The peer found the WR invalid. On a receive queue: the peer sent something other than a SEND.
    #[doc(alias = "IB_WC_REM_INV_REQ_ERR")]
    RemInvReqErr,
    /// The peer could not carry the WR out.
    #[doc(alias = "IB_WC_REM_OP_ERR")]
    RemOpErr,
    /// The peer did not answer. The WR may or may not have been carried out.
    #[doc(alias = "IB_WC_RETRY_EXC_ERR")]
    RetryExcErr,
    /// The peer had no receive posted: it was not ready (RNR).
    #[doc(alias = "IB_WC_RNR_RETRY_EXC_ERR")]
    RnrRetryExcErr,
    /// A SEND was longer than the receive buffer.
    #[doc(alias = "IB_WC_LOC_LEN_ERR")]
    LocLenErr,
    /// The WR's memory could not be mapped for DMA, or did not fit its SGEs. This is the layer's own.
    Unmappable,
    /// The WR could not be posted. This is the layer's own.
    NotPosted,
    /// Another failure, by its number in `enum ib_wc_status`.
    Other(u8),
}

impl WcStatus {
    #[inline]
    fn from_raw(status: sys::ib_wc_status) -> Self {
        match status {
            sys::IB_WC_SUCCESS => Self::Success,
            sys::IB_WC_WR_FLUSH_ERR => Self::WrFlushErr,
            sys::IB_WC_REM_ACCESS_ERR => Self::RemAccessErr,
            sys::IB_WC_REM_INV_REQ_ERR => Self::RemInvReqErr,
            sys::IB_WC_REM_OP_ERR => Self::RemOpErr,
            sys::IB_WC_RETRY_EXC_ERR => Self::RetryExcErr,
            sys::IB_WC_RNR_RETRY_EXC_ERR => Self::RnrRetryExcErr,
            sys::IB_WC_LOC_LEN_ERR => Self::LocLenErr,
            other => Self::Other(other as u8),
        }
    }

    /// Its number, unless it is this layer's own.
    fn to_raw(self) -> Option<sys::ib_wc_status> {
        Some(match self {
            Self::Success => sys::IB_WC_SUCCESS,
            Self::WrFlushErr => sys::IB_WC_WR_FLUSH_ERR,
            Self::RemAccessErr => sys::IB_WC_REM_ACCESS_ERR,
            Self::RemInvReqErr => sys::IB_WC_REM_INV_REQ_ERR,
            Self::RemOpErr => sys::IB_WC_REM_OP_ERR,
            Self::RetryExcErr => sys::IB_WC_RETRY_EXC_ERR,
            Self::RnrRetryExcErr => sys::IB_WC_RNR_RETRY_EXC_ERR,
            Self::LocLenErr => sys::IB_WC_LOC_LEN_ERR,
            Self::Other(raw) => raw.into(),
            Self::Unmappable | Self::NotPosted => return None,
        })
    }
}

impl Display for WcStatus {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Some(raw) = self.to_raw() else {
            return write!(f, "{self:?}");
        };
        // SAFETY: `ib_wc_status_msg` returns a static C string for any number.
        let text = unsafe { CStr::from_char_ptr(sys::ib_wc_status_msg(raw)) };
        write!(f, "{raw}: {}", text.to_str().unwrap_or_default())
    }
}

/// So that `?` can follow a post. The connection keeps the status itself.
impl From<WcStatus> for Error {
    fn from(_: WcStatus) -> Self {
        EIO
    }
}

/// The fields of a WC that the queues read.
#[derive(Clone, Copy)]
pub(crate) struct Wc {
    /// The slot that the WR had in its ring.
    pub(crate) wr_id: usize,
    pub(crate) status: WcStatus,
    /// It is 0 for a success.
    pub(crate) vendor_err: u32,
    /// The length of a SEND that was received with success, and otherwise `None`.
    pub(crate) byte_len: Option<usize>,
}

impl Wc {
    /// Stands for an error of `ib_poll_cq()`. It is of no WR.
    pub(crate) const FAILED_POLL: Self = Self {
        wr_id: usize::MAX,
        status: WcStatus::Other(sys::IB_WC_GENERAL_ERR as u8),
        vendor_err: 0,
        byte_len: None,
    };

    /// # Safety
    ///
    /// `ib_poll_cq()` has filled in `wc`. A driver writes only the fields that the status makes valid.
    #[inline(always)]
    pub(crate) unsafe fn from_raw(wc: *const sys::ib_wc) -> Self {
        // SAFETY: `wr_id`, which comes first, is valid in every WC.
        let wr_id = unsafe { wc.cast::<u64>().read() } as usize;
        // SAFETY: `status` is valid in every WC.
        let status = WcStatus::from_raw(unsafe { (*wc).status });
        let mut vendor_err = 0;
        let mut byte_len = None;
        if status == WcStatus::Success {
            // SAFETY: `opcode` is valid for a success.
            if unsafe { (*wc).opcode } == sys::IB_WC_RECV {
                // SAFETY: `byte_len` is valid for a successful receive.
                byte_len = Some(unsafe { (*wc).byte_len } as usize);
            }
        } else {
            // SAFETY: `vendor_err` is valid for a failure.
            vendor_err = unsafe { (*wc).vendor_err };
        }
        Self {
            wr_id,
            status,
            vendor_err,
            byte_len,
        }
    }
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kunit_tests(rdma_wc)]
mod tests {
    use super::*;

    fn wc(status: sys::ib_wc_status, opcode: sys::ib_wc_opcode) -> Wc {
        // SAFETY: `ib_wc` has only integers and pointers, for which zero is valid.
        let mut raw: sys::ib_wc = unsafe { core::mem::zeroed() };
        raw.status = status;
        raw.opcode = opcode;
        raw.vendor_err = 0x81;
        raw.byte_len = 100;
        // SAFETY: `wr_id` is the first 64 bits of `raw`.
        unsafe { (&raw mut raw).cast::<u64>().write(7) };
        // SAFETY: Every field of `raw` is initialised.
        unsafe { Wc::from_raw(&raw) }
    }

    #[test]
    fn every_status_keeps_its_number() {
        for raw in 0..=sys::IB_WC_GENERAL_ERR {
            assert_eq!(WcStatus::from_raw(raw).to_raw(), Some(raw));
        }
        assert_eq!(
            WcStatus::from_raw(sys::IB_WC_RNR_RETRY_EXC_ERR),
            WcStatus::RnrRetryExcErr
        );
        assert_eq!(
            WcStatus::from_raw(sys::IB_WC_LOC_PROT_ERR),
            WcStatus::Other(4)
        );
        assert_eq!(WcStatus::NotPosted.to_raw(), None);
    }

    #[test]
    fn only_a_received_send_has_a_length() {
        assert_eq!(wc(sys::IB_WC_SUCCESS, sys::IB_WC_RECV).byte_len, Some(100));
        assert_eq!(
            wc(sys::IB_WC_SUCCESS, sys::IB_WC_RECV_RDMA_WITH_IMM).byte_len,
            None
        );
        assert_eq!(wc(sys::IB_WC_LOC_LEN_ERR, sys::IB_WC_RECV).byte_len, None);
    }

    #[test]
    fn only_a_failure_has_a_vendor_err() {
        let failed = wc(sys::IB_WC_REM_ACCESS_ERR, sys::IB_WC_SEND);
        assert_eq!(
            (failed.wr_id, failed.status, failed.vendor_err),
            (7, WcStatus::RemAccessErr, 0x81)
        );
        assert_eq!(wc(sys::IB_WC_SUCCESS, sys::IB_WC_SEND).vendor_err, 0);
    }
}
