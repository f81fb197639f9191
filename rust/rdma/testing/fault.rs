// SPDX-License-Identifier: GPL-2.0

//! Steps that a test can make fail, or hold up.
//!
//! The kernel's `fail-nth` counts within one task. These steps run in workers and softirqs, so they
//! have one count for the whole host.

use kernel::prelude::*;

portable::named_enum! {
    /// A family of fallible steps.
    pub(crate) enum Step {
        /// Setting up a connection, from either side.
        Connect = "connect",
        /// Allocating and posting receive buffers.
        Refill = "refill",
        /// Mapping and posting send WRs.
        Post = "post",
        /// Registering memory.
        Register = "register",
    }
}

impl Step {
    /// Fails with `ENOMEM` if a test has asked for this step to.
    #[inline]
    pub(crate) fn check(self) -> Result {
        #[cfg(CONFIG_RDMA_ULP_TEST)]
        if switch::should_fail(self) {
            return Err(ENOMEM);
        }
        Ok(())
    }
}

#[cfg(CONFIG_RDMA_ULP_TEST)]
pub(crate) mod switch {
    use super::Step;
    use kernel::fmt;
    use kernel::prelude::*;
    use kernel::sync::atomic::{Atomic, Full, Relaxed};
    use kernel::time::{delay::fsleep, Delta};

    const DISARMED: usize = usize::MAX;
    const LONGEST_DELAY_MS: i64 = 60_000;

    /// The step that is to fail.
    static ARMED: Atomic<usize> = Atomic::new(DISARMED);
    /// Steps to pass before the first failure.
    static SPARED: Atomic<i64> = Atomic::new(0);
    static FAILURES_LEFT: Atomic<i64> = Atomic::new(0);
    /// Unless it is 0, the step takes this long instead of failing.
    static DELAY_MS: Atomic<i64> = Atomic::new(0);
    static INJECTED: Atomic<u64> = Atomic::new(0);

    pub(super) fn should_fail(step: Step) -> bool {
        let is_hit = ARMED.load(Relaxed) == step as usize
            && SPARED.fetch_sub(1, Full) <= 0
            && FAILURES_LEFT.fetch_sub(1, Full) > 0;
        if !is_hit {
            return false;
        }
        INJECTED.add(1, Relaxed);
        match (step, DELAY_MS.load(Relaxed)) {
            // Of the four families, only this one may always sleep.
            (Step::Connect, delay @ 1..) => {
                fsleep(Delta::from_millis(delay));
                false
            }
            _ => true,
        }
    }

    pub(crate) fn show((): &(), f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let armed = ARMED.load(Relaxed) != DISARMED && FAILURES_LEFT.load(Relaxed) > 0;
        writeln!(
            f,
            "injected {} armed {}",
            INJECTED.load(Relaxed),
            u8::from(armed)
        )
    }

    /// Takes `off`, `STEP N [TIMES]`, or `slow N MILLISECONDS`.
    pub(crate) fn store((): &(), text: &str) -> Result {
        let mut words = text.split_ascii_whitespace();
        let name = words.next().ok_or(EINVAL)?;
        ARMED.xchg(DISARMED, Full);
        if name == "off" {
            return Ok(());
        }
        let positive = |word: &str| word.parse::<i64>().ok().filter(|&n| n > 0).ok_or(EINVAL);
        SPARED.store(positive(words.next().ok_or(EINVAL)?)? - 1, Relaxed);
        let amount = words.next().map(positive).transpose()?;
        let named = Step::ALL.iter().find(|step| step.name() == name);
        let (step, times, delay) = match (named, amount) {
            (Some(&step), times) => (step, times.unwrap_or(1), 0),
            (None, Some(delay @ ..=LONGEST_DELAY_MS)) if name == "slow" => {
                (Step::Connect, 1, delay)
            }
            _ => return Err(EINVAL),
        };
        FAILURES_LEFT.store(times, Relaxed);
        DELAY_MS.store(delay, Relaxed);
        ARMED.xchg(step as usize, Full);
        Ok(())
    }
}
