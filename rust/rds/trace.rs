// SPDX-License-Identifier: GPL-2.0

//! The tracepoints under `events/rds_rdma`. One that is off is a no-op instruction.

/// One of a QP's two work queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    /// The send queue.
    Send,
    /// The receive queue.
    Receive,
}

macro_rules! trace {
    ($tracepoint:ident, $call:expr) => {
        #[cfg(CONFIG_TRACEPOINTS)]
        // SAFETY: `$tracepoint` is a tracepoint. `$call` is given the tracer's connection, which is
        // alive (type invariant), and any string with its own length.
        unsafe {
            kernel_ext::if_traced!($tracepoint, $call)
        }
    };
}

/// The tracepoints of one connection.
///
/// # Invariants
///
/// `*conn` is a connection that is alive for `'a`.
#[cfg_attr(not(CONFIG_TRACEPOINTS), expect(dead_code))]
pub struct Tracer<'a> {
    /// A reference, so that a tracepoint that is off does not even load the pointer.
    conn: &'a *mut sys::rds_connection,
}

#[cfg_attr(not(CONFIG_TRACEPOINTS), expect(unused_variables))]
impl<'a> Tracer<'a> {
    /// # Safety
    ///
    /// `*conn` is a connection that is alive for `'a`.
    #[inline]
    pub(crate) unsafe fn new(conn: &'a *mut sys::rds_connection) -> Self {
        // INVARIANT: By our own requirement.
        Self { conn }
    }

    /// `rds_rdma_cm`: an event of the connection manager.
    pub fn cm(self, name: &str, status: i32) {
        trace!(
            __tracepoint_rds_rdma_cm,
            sys::ulp_rds_trace_cm(*self.conn, name.as_ptr(), name.len(), status)
        );
    }

    /// `rds_rdma_state`: a change of state.
    pub fn state(self, name: &str) {
        trace!(
            __tracepoint_rds_rdma_state,
            sys::ulp_rds_trace_state(*self.conn, name.as_ptr(), name.len(), 0)
        );
    }

    /// `rds_rdma_drop`: the end of a QP, or of an attempt to connect.
    pub fn dropped(self, reason: &str, status: i32) {
        trace!(
            __tracepoint_rds_rdma_drop,
            sys::ulp_rds_trace_drop(*self.conn, reason.as_ptr(), reason.len(), status)
        );
    }

    /// `rds_rdma_post`: a chain of WRs.
    #[inline]
    pub fn post(self, queue: Queue, wrs: usize) {
        trace!(
            __tracepoint_rds_rdma_post,
            sys::ulp_rds_trace_post(*self.conn, queue == Queue::Send, wrs as u32)
        );
    }

    /// `rds_rdma_completion`: a batch of work completions.
    #[inline]
    pub fn completions(self, queue: Queue, completions: usize) {
        trace!(
            __tracepoint_rds_rdma_completion,
            sys::ulp_rds_trace_completion(*self.conn, queue == Queue::Send, completions as u32)
        );
    }
}
