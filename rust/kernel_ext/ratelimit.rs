// SPDX-License-Identifier: GPL-2.0

//! A limit on the log lines that peers can cause.

use crate::system::Time;
use kernel::fmt::{Display, Formatter};
use kernel::prelude::*;
use kernel::sync::{new_mutex, Mutex};

const LINES: u32 = 10;
const PERIOD_MS: i64 = 5000;

struct Period {
    since: Time,
    used: u32,
    withheld: u64,
}

/// Allows 10 lines in 5 seconds.
pub struct RateLimit(Pin<KBox<Mutex<Period>>>);

/// Ends a line, by saying how many were withheld before it, if any were.
pub struct Suppressed(u64);

impl Display for Suppressed {
    fn fmt(&self, f: &mut Formatter<'_>) -> core::fmt::Result {
        match self.0 {
            0 => Ok(()),
            lines => write!(f, " ({lines} lines withheld)"),
        }
    }
}

impl RateLimit {
    /// Makes one.
    pub fn new() -> Result<Self> {
        let period = Period {
            since: Time::now(),
            used: 0,
            withheld: 0,
        };
        KBox::pin_init(new_mutex!(period), GFP_KERNEL).map(Self)
    }

    /// Asks for one line. It sleeps.
    pub fn admit(&self) -> Option<Suppressed> {
        let mut period = self.0.lock();
        if period.since.elapsed().as_millis() >= PERIOD_MS {
            (period.since, period.used) = (Time::now(), 0);
        }
        if period.used == LINES {
            period.withheld += 1;
            return None;
        }
        period.used += 1;
        Some(Suppressed(core::mem::take(&mut period.withheld)))
    }
}
