// SPDX-License-Identifier: GPL-2.0

//! Runs a job in the `irq_poll` softirq, which costs half of what a BH workqueue does.

use super::Trigger;
use core::mem::offset_of;
use kernel::prelude::*;
use kernel::sync::atomic::{Acquire, Atomic, Full, Relaxed};
use kernel::time::{delay::fsleep, Delta};
use kernel::types::Opaque;
use portable::job_state::{StateWord, BUSY, STOPPED};

/// What a run takes from the softirq's budget of 256.
const COST: c_int = 16;

/// # Invariants
///
/// It is the `softirq` of a [`Trigger`]. The kernel has `raw` only while `state` is `BUSY`.
#[pin_data]
#[repr(C)]
pub(super) struct Softirq {
    #[pin]
    raw: Opaque<sys::ulp_softirq>,
    state: State,
}

struct State(Atomic<u32>);

impl StateWord for State {
    #[inline]
    fn update(&self, change: impl Fn(u32) -> u32) -> u32 {
        let mut old = self.0.load(Relaxed);
        while let Err(current) = self.0.cmpxchg(old, change(old), Full) {
            old = current;
        }
        old
    }
}

impl Softirq {
    /// A stopped one.
    pub(super) fn new() -> impl PinInit<Self> {
        // SAFETY: `raw` is pinned memory of that type. A run never uses up its weight, so the
        // kernel leaves it to `run` to ask again.
        let raw = Opaque::ffi_init(|raw| unsafe {
            sys::ulp_softirq_init(raw, COST + 1, Some(Self::run))
        });
        pin_init!(Self { raw <- raw, state: State(Atomic::new(STOPPED)) })
    }

    #[inline]
    pub(super) fn request(&self) {
        if self.state.request() {
            // SAFETY: We made it busy, so the kernel does not have it, and `stop` waits.
            unsafe { sys::ulp_softirq_raise(self.raw.get()) };
        }
    }

    /// It must be stopped.
    pub(super) fn start(&self) {
        self.state.0.xchg(0, Full);
    }

    /// Refuses requests, and waits until no run is left.
    pub(super) fn stop(&self) {
        self.state.refuse_requests();
        while self.state.0.load(Acquire) & BUSY != 0 {
            fsleep(Delta::from_micros(50));
        }
        // SAFETY: It is initialised.
        unsafe { sys::ulp_softirq_sync(self.raw.get()) };
    }

    /// # Safety
    ///
    /// `poll` is that of a `Softirq`, and the kernel is running it.
    unsafe extern "C" fn run(poll: *mut sys::irq_poll, _: c_int) -> c_int {
        // SAFETY: `poll` starts a `Softirq`, whose trigger is alive while it is busy. Only an
        // atomic is borrowed by the update that ends that.
        unsafe {
            let state = &(*poll.cast::<Self>()).state;
            if state.begin_run() {
                (*poll
                    .byte_sub(offset_of!(Trigger, softirq))
                    .cast::<Trigger>())
                .call_body();
            }
            sys::irq_poll_complete(poll);
            if state.end_run() {
                sys::irq_poll_sched(poll);
            }
        }
        COST
    }
}
