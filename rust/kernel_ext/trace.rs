// SPDX-License-Identifier: GPL-2.0

//! Tracepoints that cost a no-op instruction while they are off.

/// Runs `$call` if `$tracepoint`, a `struct tracepoint` in the caller's `sys`, is on. It needs
/// `CONFIG_TRACEPOINTS`.
///
/// # Safety
///
/// `$tracepoint` really has that type.
#[macro_export]
macro_rules! if_traced {
    ($tracepoint:ident, $call:expr) => {{
        if ::kernel::jump_label::static_branch_unlikely!(sys::$tracepoint, sys::tracepoint, key) {
            $call;
        }
    }};
}
