// SPDX-License-Identifier: GPL-2.0

//! The tracepoints under `events/rds_rdma`. One that is off is a no-op instruction.

use crate::{Path, Transport};

/// One of a connection's two work queues.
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
        // SAFETY: It is a tracepoint. The call takes a live connection, and any string with its
        // length.
        unsafe {
            kernel_ext::if_traced!($tracepoint, $call)
        }
    };
}

#[cfg_attr(not(CONFIG_TRACEPOINTS), expect(unused_variables))]
impl<T: Transport> Path<T> {
    /// Traces an event of the connection manager.
    pub fn trace_event(&self, name: &str, status: i32) {
        trace!(
            __tracepoint_rds_rdma_cm,
            sys::ulp_rds_trace_cm(self.raw(), name.as_ptr(), name.len(), status)
        );
    }

    /// Traces a change of state.
    pub fn trace_state(&self, name: &str) {
        trace!(
            __tracepoint_rds_rdma_state,
            sys::ulp_rds_trace_state(self.raw(), name.as_ptr(), name.len(), 0)
        );
    }

    /// Traces a drop.
    pub fn trace_drop(&self, reason: &str, status: i32) {
        trace!(
            __tracepoint_rds_rdma_drop,
            sys::ulp_rds_trace_drop(self.raw(), reason.as_ptr(), reason.len(), status)
        );
    }

    /// Traces the posting of a chain.
    #[inline]
    pub fn trace_post(&self, queue: Queue, requests: usize) {
        trace!(
            __tracepoint_rds_rdma_post,
            sys::ulp_rds_trace_post(self.raw(), queue == Queue::Send, requests as u32)
        );
    }

    /// Traces a batch of completions.
    #[inline]
    pub fn trace_completions(&self, queue: Queue, completions: usize) {
        trace!(
            __tracepoint_rds_rdma_completion,
            sys::ulp_rds_trace_completion(self.raw(), queue == Queue::Send, completions as u32)
        );
    }
}
