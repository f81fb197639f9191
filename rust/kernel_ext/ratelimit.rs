// SPDX-License-Identifier: GPL-2.0

//! A limit on the log lines that peers can cause.
//!
//! Wraps `struct ratelimit_state`. C header: `include/linux/ratelimit.h`.

use kernel::fmt::{Display, Formatter};
use kernel::prelude::*;
use kernel::types::Opaque;

/// Allows the kernel's default of 10 lines in 5 seconds.
///
/// # Invariants
///
/// `ulp_ratelimit_init` has initialised the state.
#[doc(alias("ratelimit_state", "___ratelimit"))]
pub struct RateLimit(Pin<KBox<Opaque<sys::ratelimit_state>>>);

// SAFETY: A `ratelimit_state` is tied to no thread.
unsafe impl Send for RateLimit {}
// SAFETY: A `ratelimit_state` is changed only atomically or under its own lock.
unsafe impl Sync for RateLimit {}

impl RateLimit {
    /// Allocates one, which may sleep.
    pub fn new() -> Result<Self> {
        // SAFETY: `state` is pinned memory for a `ratelimit_state`.
        let state = Opaque::ffi_init(|state| unsafe { sys::ulp_ratelimit_init(state) });
        // INVARIANT: The initialiser above has run.
        KBox::pin_init(state, GFP_KERNEL).map(Self)
    }

    /// Asks to print one line, from any context. `None` means that the line is suppressed.
    pub fn admit(&self) -> Option<Suppressed> {
        // SAFETY: `self.0` is an initialised `ratelimit_state` (type invariant).
        let suppressed = unsafe { sys::ulp_ratelimit(self.0.get()) };
        u32::try_from(suppressed).ok().map(Suppressed)
    }
}

/// The end of a log line, which says how many lines were suppressed before it, if any were.
pub struct Suppressed(u32);

impl Display for Suppressed {
    fn fmt(&self, f: &mut Formatter<'_>) -> core::fmt::Result {
        match self.0 {
            0 => Ok(()),
            lines => write!(f, " ({lines} lines withheld)"),
        }
    }
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kunit_tests(ext_ratelimit)]
mod tests {
    use super::*;
    use kernel::str::CString;

    #[test]
    fn the_first_line_of_a_period_counts_those_suppressed() -> Result {
        let limit = RateLimit::new()?;
        let admitted = (0..13).filter_map(|_| limit.admit()).count();
        assert_eq!(admitted, 10);
        // SAFETY: The state is initialised, and no other thread has `limit`.
        let begin = unsafe { &mut (*limit.0.get()).begin };
        *begin = begin.wrapping_sub(kernel::time::msecs_to_jiffies(6000));
        for expected in [c" (3 lines withheld)", c""] {
            let end = limit.admit().ok_or(EBUSY)?;
            assert_eq!(&*CString::try_from_fmt(fmt!("{end}"))?, expected);
        }
        Ok(())
    }
}
