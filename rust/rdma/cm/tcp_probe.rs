// SPDX-License-Identifier: GPL-2.0

//! A TCP connect to port 0, which a host that is there refuses. Wraps `struct ulp_tcp_probe`.

use super::mailbox::{Event, Mailbox};
use core::ptr::NonNull;
use kernel::error::from_err_ptr;
use kernel::prelude::*;
use kernel::sync::Arc;

/// Dropping it sleeps.
///
/// # Invariants
///
/// `raw` is a probe that only this value ends. Its context is `_mailbox`.
pub(super) struct TcpProbe {
    raw: NonNull<sys::ulp_tcp_probe>,
    _mailbox: Arc<Mailbox>,
}

// SAFETY: Any thread may close a socket.
unsafe impl Send for TcpProbe {}
// SAFETY: A shared one gives access to nothing.
unsafe impl Sync for TcpProbe {}

impl TcpProbe {
    /// Has [`Event::Rejected`] filed if the peer of `routed` answers. It sleeps.
    ///
    /// # Safety
    ///
    /// `routed` is alive and locked.
    pub(super) unsafe fn start(
        routed: *mut sys::rdma_cm_id,
        mailbox: Arc<Mailbox>,
    ) -> Result<Self> {
        let context = Arc::as_ptr(&mailbox).cast_mut().cast();
        // SAFETY: The addresses of `routed` are copied. The result keeps `mailbox` for `refused`.
        let raw = unsafe {
            sys::ulp_tcp_probe_start(&raw const (*routed).route.addr, Some(refused), context)
        };
        Ok(Self {
            raw: NonNull::new(from_err_ptr(raw)?).ok_or(ENOMEM)?,
            _mailbox: mailbox,
        })
    }
}

impl Drop for TcpProbe {
    fn drop(&mut self) {
        // SAFETY: Only this value ends `raw` (type invariant). This waits for a running `refused`.
        unsafe { sys::ulp_tcp_probe_end(self.raw.as_ptr()) };
    }
}

/// # Safety
///
/// `context` is that of a probe which has not ended.
unsafe extern "C" fn refused(context: *mut c_void) {
    // SAFETY: `context` is a live mailbox (type invariant of `TcpProbe`).
    let mailbox = unsafe { &*context.cast::<Mailbox>() };
    mailbox.file(Event::Rejected, ECONNREFUSED.to_errno());
}
