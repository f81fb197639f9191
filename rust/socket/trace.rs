// SPDX-License-Identifier: GPL-2.0

//! The tracepoints under `events/sdp`. One that is off is a no-op instruction.

#![cfg_attr(not(CONFIG_TRACEPOINTS), allow(unused))]

use core::net::SocketAddr;
use sys::RawAddress;

/// What names a connection in a trace.
#[derive(Clone, Copy, Debug)]
pub struct Label {
    /// Its number.
    pub id: u64,
    /// Our end.
    pub local: SocketAddr,
    /// The peer's.
    pub remote: SocketAddr,
}

macro_rules! named {
    ($label:expr, $name:expr, $tracepoint:ident, $function:ident) => {
        #[cfg(CONFIG_TRACEPOINTS)]
        // SAFETY: `$tracepoint` is a `struct tracepoint`. `$function` copies a `sockaddr_in6` from
        // each address, which is that large, and `$name` by its length.
        unsafe {
            kernel_ext::if_traced!(
                $tracepoint,
                sys::$function(
                    $label.id,
                    RawAddress::new($label.local).as_ptr(),
                    RawAddress::new($label.remote).as_ptr(),
                    $name.as_ptr(),
                    $name.len(),
                )
            )
        }
    };
}

macro_rules! batch {
    ($id:expr, $is_send:expr, $requests:expr, $tracepoint:ident, $function:ident) => {
        #[cfg(CONFIG_TRACEPOINTS)]
        // SAFETY: `$tracepoint` is a `struct tracepoint`, and `$function` takes only integers.
        unsafe {
            kernel_ext::if_traced!($tracepoint, sys::$function($id, $is_send, $requests as u32))
        }
    };
}

impl Label {
    /// Traces an event of the connection manager.
    pub fn event(&self, name: &str) {
        named!(self, name, __tracepoint_sdp_cm, ulp_sdp_trace_cm);
    }

    /// Traces a change of state.
    pub fn state(&self, name: &str) {
        named!(self, name, __tracepoint_sdp_state, ulp_sdp_trace_state);
    }

    /// Traces a drop.
    pub fn dropped(&self, reason: &str) {
        named!(self, reason, __tracepoint_sdp_drop, ulp_sdp_trace_drop);
    }
}

/// Traces the posting of a chain to the send or the receive queue.
#[inline]
pub fn post(id: u64, is_send: bool, requests: usize) {
    batch!(
        id,
        is_send,
        requests,
        __tracepoint_sdp_post,
        ulp_sdp_trace_post
    );
}

/// Traces a batch of completions.
#[inline]
pub fn completions(id: u64, is_send: bool, count: usize) {
    batch!(
        id,
        is_send,
        count,
        __tracepoint_sdp_completion,
        ulp_sdp_trace_completion
    );
}
