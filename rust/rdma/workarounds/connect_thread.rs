// SPDX-License-Identifier: GPL-2.0

//! A thread for an `rdma_connect()` that blocks: the workaround for `Quirk::BlockingConnect`.
//!
//! siw connects its TCP socket inside that call, which takes minutes if the peer is silent. From a
//! thread the call holds up no protocol, and can be interrupted.
//!
//! Interrupting it closes the TCP connection. If a siw peer has not yet accepted that connection,
//! it frees its listener (`siw_cm_llp_state_change()`, Linux 7.3.8). So the thread first gets time
//! to finish, whatever driver the peer has. Other drivers' connects are never interrupted: they
//! return at once, and `iw_destroy_cm_id()` waits for their outcome.

use kernel::prelude::*;
use kernel::time::Msecs;
use kernel_ext::thread::Thread;

/// A connect is interrupted only if it takes this much longer.
const GRACE_MS: Msecs = 2000;

/// Dropping it sleeps until the thread has ended.
pub(crate) struct ConnectThread(Thread);

impl ConnectThread {
    pub(crate) fn spawn(connect: impl FnOnce() + Send + 'static) -> Result<Self> {
        Ok(Self(Thread::spawn(c"rdma_ulp_conn", connect)?))
    }
}

impl Drop for ConnectThread {
    fn drop(&mut self) {
        // Dropping the field then interrupts the thread.
        self.0.wait(GRACE_MS);
    }
}
