// SPDX-License-Identifier: GPL-2.0

//! The files `objects` and `fault` in debugfs.

use super::{Object, Step};
use kernel::debugfs::Scope;
use kernel::fmt;
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Full, Relaxed};
use kernel::uaccess::UserSliceReader;

const DISARMED: usize = usize::MAX;

static LIVE: [Atomic<i64>; Object::ALL.len()] = [const { Atomic::new(0) }; Object::ALL.len()];
static ARMED: Atomic<usize> = Atomic::new(DISARMED);
/// Steps to pass before the first failure.
static SPARED: Atomic<i64> = Atomic::new(0);
static FAILURES_LEFT: Atomic<i64> = Atomic::new(0);
static INJECTED: Atomic<u64> = Atomic::new(0);

pub(super) fn count(object: Object, change: i64) {
    if let Some(live) = LIVE.get(object as usize) {
        live.add(change, Relaxed);
    }
}

pub(super) fn should_fail(step: Step) -> bool {
    let fails = ARMED.load(Relaxed) == step as usize
        && SPARED.fetch_sub(1, Full) <= 0
        && FAILURES_LEFT.fetch_sub(1, Full) > 0;
    if fails {
        INJECTED.add(1, Relaxed);
    }
    fails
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

/// Takes `off`, or `STEP N [TIMES]`.
fn set_fault((): &(), reader: &mut UserSliceReader) -> Result {
    let mut buffer = [0; 64];
    let text = buffer.get_mut(..reader.len()).ok_or(EINVAL)?;
    reader.read_slice(text)?;
    let mut words = core::str::from_utf8(text)?.split_ascii_whitespace();
    let name = words.next().ok_or(EINVAL)?;
    ARMED.xchg(DISARMED, Full);
    if name == "off" {
        return Ok(());
    }
    let step = Step::ALL
        .iter()
        .find(|step| step.name() == name)
        .ok_or(EINVAL)?;
    let positive = |word: &str| word.parse::<i64>().ok().filter(|&n| n > 0).ok_or(EINVAL);
    SPARED.store(positive(words.next().ok_or(EINVAL)?)? - 1, Relaxed);
    FAILURES_LEFT.store(words.next().map_or(Ok(1), positive)?, Relaxed);
    ARMED.xchg(*step as usize, Full);
    Ok(())
}

pub(crate) struct Controls {
    _directory: Pin<KBox<Scope<()>>>,
}

impl Controls {
    pub(crate) fn new() -> Result<Self> {
        let directory = Scope::dir((), c"rdma_ulp", |data, directory| {
            directory.read_callback_file(c"objects", data, &show_objects);
            directory.read_write_callback_file(c"fault", data, &show_fault, &set_fault);
        });
        Ok(Self {
            _directory: KBox::pin_init(directory, GFP_KERNEL)?,
        })
    }
}
