// SPDX-License-Identifier: GPL-2.0

//! A TCP connect to port 0, which a host that is there refuses. Wraps `struct ulp_tcp_probe`.
//!
//! C header: `rust/sys/probe_shims.h`

use super::event::Event;
use super::event_queue::EventQueue;
use super::rdma_cm::RdmaCmId;
use core::ptr::NonNull;
use kernel::error::from_err_ptr;
use kernel::prelude::*;
use kernel::sync::Arc;

/// Dropping it sleeps.
///
/// # Invariants
///
/// `raw` is a probe that only this value ends. Its context is `_events`.
pub(super) struct TcpProbe {
    raw: NonNull<sys::ulp_tcp_probe>,
    _events: Arc<EventQueue>,
}

// SAFETY: `raw` may be ended from any thread.
unsafe impl Send for TcpProbe {}
// SAFETY: `&TcpProbe` has no methods.
unsafe impl Sync for TcpProbe {}

impl TcpProbe {
    /// Has [`Event::Rejected`] queued if the peer of `routed` answers. It sleeps.
    pub(super) fn start(routed: &RdmaCmId, events: Arc<EventQueue>) -> Result<Self> {
        let context = Arc::as_ptr(&events).cast_mut().cast();
        let locked = routed.lock();
        // SAFETY: The addresses are copied during the call. `refused` expects an `EventQueue`, and the
        // result holds `events` until the probe has ended.
        let raw = unsafe { sys::ulp_tcp_probe_start(&locked.route().addr, Some(refused), context) };
        // INVARIANT: `raw` is new, and has `events` as its context.
        Ok(Self {
            raw: NonNull::new(from_err_ptr(raw)?).ok_or(ENOMEM)?,
            _events: events,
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
    // SAFETY: `context` is a live `EventQueue` (type invariant of `TcpProbe`).
    let events = unsafe { &*context.cast::<EventQueue>() };
    events.push(Event::Rejected, ECONNREFUSED.to_errno());
}
