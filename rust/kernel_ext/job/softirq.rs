// SPDX-License-Identifier: GPL-2.0

//! Runs a job in the `irq_poll` softirq, which costs half of what a BH workqueue does.
//!
//! Wraps `struct irq_poll`. C header: `include/linux/irq_poll.h`.

use super::Trigger;
use crate::once::Once;
use core::mem::offset_of;
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Full};
use kernel::types::Opaque;
use portable::job_state::{AfterRun, StateWord, BUSY, STOPPED};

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
        let mut old = self.0.read_once();
        while let Err(current) = self.0.cmpxchg(old, change(old), Full) {
            old = current;
        }
        old
    }
}

impl Softirq {
    /// Makes one that is stopped.
    pub(super) fn new() -> impl PinInit<Self> {
        // SAFETY: `raw` is pinned memory for a `ulp_softirq`. A run never uses up its weight, so
        // the kernel does not touch `raw` after `run` returns.
        let raw = Opaque::ffi_init(|raw| unsafe {
            sys::ulp_softirq_init(raw, COST + 1, Some(Self::run))
        });
        pin_init!(Self { raw <- raw, state: State(Atomic::new(STOPPED)) })
    }

    #[inline]
    pub(super) fn request(&self) {
        if self.state.request() {
            // SAFETY: This call has set `BUSY`, so the kernel does not have `self.raw` (type
            // invariant), and `stop` will wait for the run.
            unsafe { sys::ulp_softirq_raise(self.raw.get()) };
        }
    }

    /// Accepts requests again. The caller has stopped it, so no run is under way.
    pub(super) fn start(&self) {
        self.state.0.xchg(0, Full);
    }

    /// Refuses requests, and waits until no run is left.
    pub(super) fn stop(&self) {
        self.state.refuse_requests();
        // SAFETY: `self.state` outlives the call, and is only ever accessed atomically.
        unsafe { sys::ulp_wait_until_clear(self.state.0.as_ptr(), BUSY) };
        // SAFETY: `new` has initialised `self.raw`.
        unsafe { sys::ulp_softirq_sync(self.raw.get()) };
    }

    /// # Safety
    ///
    /// `poll` is that of a `Softirq`, and the kernel is running it.
    unsafe extern "C" fn run(poll: *mut sys::irq_poll, _: c_int) -> c_int {
        // SAFETY: `poll` starts a `Softirq`, which is alive while it is `BUSY`. `end_run` may clear
        // that bit, and borrows only the atomic.
        let state = unsafe { &(*poll.cast::<Self>()).state };
        let word = state.0.as_ptr();
        if state.begin_run() {
            let trigger = poll
                .wrapping_byte_sub(offset_of!(Trigger, softirq))
                .cast::<Trigger>();
            // SAFETY: `trigger` contains this `Softirq` (type invariant), which is `BUSY` and
            // running.
            unsafe { (*trigger).call_body() };
        }
        // SAFETY: The kernel is running `poll`, which is still `BUSY`.
        unsafe { sys::irq_poll_complete(poll) };
        match state.end_run() {
            AfterRun::Idle => {}
            // SAFETY: The state is still `BUSY`, so `poll` is alive.
            AfterRun::RunAgain => unsafe { sys::irq_poll_sched(poll) },
            // SAFETY: `wake_up_var` only hashes `word`, which may have been freed by now.
            AfterRun::WakeStopper => unsafe { sys::wake_up_var(word.cast()) },
        }
        COST
    }
}
