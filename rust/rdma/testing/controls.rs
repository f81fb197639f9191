// SPDX-License-Identifier: GPL-2.0

//! The files `objects`, `fault` and `arrival` in debugfs.

use super::{ForcedInfiniBand, Object, Step};
use kernel::fmt;
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Full, Relaxed};
use kernel::time::{delay::fsleep, Delta};
use kernel_ext::debugfs::{Directory, File};

const DISARMED: usize = usize::MAX;
const LONGEST_DELAY_MS: i64 = 60_000;

static LIVE: [Atomic<i64>; Object::ALL.len()] = [const { Atomic::new(0) }; Object::ALL.len()];
static ARMED: Atomic<usize> = Atomic::new(DISARMED);
/// Steps to pass before the first failure.
static SPARED: Atomic<i64> = Atomic::new(0);
static FAILURES_LEFT: Atomic<i64> = Atomic::new(0);
/// Unless it is 0, the step takes this long instead of failing.
static DELAY_MS: Atomic<i64> = Atomic::new(0);
static INJECTED: Atomic<u64> = Atomic::new(0);
static FORCES_INFINIBAND: Atomic<u32> = Atomic::new(0);
/// These two are 0 unless they are forced.
static FORCED_INTERFACE: Atomic<u32> = Atomic::new(0);
static FORCED_PKEY: Atomic<u32> = Atomic::new(0);

pub(super) fn count(object: Object, change: i64) {
    if let Some(live) = LIVE.get(object as usize) {
        live.add(change, Relaxed);
    }
}

pub(super) fn should_fail(step: Step) -> bool {
    let is_hit = ARMED.load(Relaxed) == step as usize
        && SPARED.fetch_sub(1, Full) <= 0
        && FAILURES_LEFT.fetch_sub(1, Full) > 0;
    if !is_hit {
        return false;
    }
    INJECTED.add(1, Relaxed);
    match (step, DELAY_MS.load(Relaxed)) {
        // Only these steps may all sleep.
        (Step::Connect, delay @ 1..) => {
            fsleep(Delta::from_millis(delay));
            false
        }
        _ => true,
    }
}

fn show_objects((): &(), f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let mut counts = Object::ALL.iter().zip(&LIVE);
    counts.try_for_each(|(object, live)| writeln!(f, "{} {}", object.name(), live.load(Relaxed)))
}

fn show_fault((): &(), f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let armed = ARMED.load(Relaxed) != DISARMED && FAILURES_LEFT.load(Relaxed) > 0;
    writeln!(
        f,
        "injected {} armed {}",
        INJECTED.load(Relaxed),
        u8::from(armed)
    )
}

/// Takes `off`, `STEP N [TIMES]`, or `slow N MILLISECONDS`.
fn set_fault((): &(), text: &str) -> Result {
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
        (None, Some(delay @ ..=LONGEST_DELAY_MS)) if name == "slow" => (Step::Connect, 1, delay),
        _ => return Err(EINVAL),
    };
    FAILURES_LEFT.store(times, Relaxed);
    DELAY_MS.store(delay, Relaxed);
    ARMED.xchg(step as usize, Full);
    Ok(())
}

pub(crate) fn forced_infiniband() -> Option<ForcedInfiniBand> {
    let forced = |value: &Atomic<u32>| Some(value.load(Relaxed)).filter(|&value| value != 0);
    forced(&FORCES_INFINIBAND).map(|_| ForcedInfiniBand {
        interface: forced(&FORCED_INTERFACE),
        pkey: forced(&FORCED_PKEY).map(|pkey| pkey as u16),
    })
}

fn show_arrival((): &(), f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let Some(forced) = forced_infiniband() else {
        return writeln!(f, "off");
    };
    let (interface, pkey) = (forced.interface.unwrap_or(0), forced.pkey.unwrap_or(0));
    writeln!(f, "infiniband interface={interface} pkey={pkey}")
}

/// Takes `off`, or `infiniband [interface=INDEX] [pkey=NUMBER]`.
fn set_arrival((): &(), text: &str) -> Result {
    let mut words = text.split_ascii_whitespace();
    let is_on = match words.next() {
        Some("off") => false,
        Some("infiniband") => true,
        _ => return Err(EINVAL),
    };
    let (mut interface, mut pkey) = (0u32, 0u16);
    for word in words {
        match word.split_once('=') {
            Some(("interface", value)) => interface = value.parse().map_err(|_| EINVAL)?,
            Some(("pkey", value)) => pkey = value.parse().map_err(|_| EINVAL)?,
            _ => return Err(EINVAL),
        }
    }
    FORCED_INTERFACE.store(interface, Relaxed);
    FORCED_PKEY.store(pkey.into(), Relaxed);
    FORCES_INFINIBAND.store(is_on.into(), Relaxed);
    Ok(())
}

pub(crate) struct Controls {
    _directory: Directory<()>,
}

impl Controls {
    pub(crate) fn new() -> Result<Self> {
        let files = [
            File::read_only(c"objects", show_objects),
            File::read_write(c"fault", show_fault, set_fault),
            File::read_write(c"arrival", show_arrival, set_arrival),
        ];
        Ok(Self {
            _directory: Directory::new(c"rdma_ulp", (), files)?,
        })
    }
}
