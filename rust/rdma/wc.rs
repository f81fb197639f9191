// SPDX-License-Identifier: GPL-2.0

//! The status of a work completion: `enum ib_wc_status`.
//!
//! C header: `include/rdma/ib_verbs.h`

use core::fmt::{self, Display, Formatter};
use kernel::prelude::*;

/// How a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WcStatus {
    /// It was carried out.
    Success,
    /// The queue pair failed first. It may or may not have been carried out.
    WrFlushErr,
    /// The peer refused the key or the range.
    RemAccessErr,
    /// The peer found the request invalid.
    RemInvReqErr,
    /// The peer could not carry it out.
    RemOpErr,
    /// The peer could not be reached. It may or may not have been carried out.
    RetryExcErr,
    /// The peer had no receive buffer.
    RnrRetryExcErr,
    /// A frame was longer than the buffer for it.
    LocLenErr,
    /// Its memory could not be mapped for the device.
    Unmappable,
    /// It could not be handed to the device.
    NotPosted,
    /// Another failure, by its number in `enum ib_wc_status`.
    Other(u8),
}

impl WcStatus {
    #[inline]
    pub(crate) fn from_raw(status: sys::ib_wc_status) -> Self {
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
