// SPDX-License-Identifier: GPL-2.0

//! The kernel's own state of a socket: its options, its error, and those who wait on it.

use core::mem::{ManuallyDrop, MaybeUninit};
use core::ops::Deref;
use core::ptr::NonNull;
use kernel::error::to_result;
use kernel::prelude::*;
use kernel::time::{msecs_to_jiffies, Msecs};

/// The options at `SOL_SOCKET` that a protocol must act on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// `SO_SNDBUF`.
    pub send_buffer: usize,
    /// `SO_RCVBUF`.
    pub receive_buffer: usize,
    /// `SO_RCVLOWAT`.
    pub low_water: usize,
    /// `SO_LINGER`.
    pub linger: Option<Timeout>,
    /// `SO_REUSEADDR`.
    pub reuse_address: bool,
    /// `SO_KEEPALIVE`.
    pub keepalive: bool,
    /// `SO_OOBINLINE`.
    pub urgent_inline: bool,
}

/// How much longer a call may wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timeout(c_long);

impl Timeout {
    /// Not at all.
    pub const NONE: Self = Self(0);
    /// Without end.
    pub const ENDLESS: Self = Self(c_long::MAX);

    /// For about that long.
    pub fn after(time: Msecs) -> Self {
        Self(msecs_to_jiffies(time).min(c_long::MAX as c_ulong) as c_long)
    }

    /// How long, unless that is too long to count.
    pub fn as_millis(self) -> Option<Msecs> {
        (self.0.checked_mul(1000)? / msecs_to_jiffies(1000) as c_long)
            .try_into()
            .ok()
    }
}

/// What ends a wait early.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Patience {
    /// Any signal.
    Interruptible,
    /// A fatal one.
    Killable,
    /// Nothing.
    Uninterruptible,
}

/// Reaches a socket from any context but an interrupt. After the last `close` that does nothing.
///
/// # Invariants
///
/// It holds a reference to a sock that `ulp_sock_create` has made.
pub struct Handle(NonNull<sys::sock>);

// SAFETY: Any thread may drop the reference.
unsafe impl Send for Handle {}
// SAFETY: Each call takes the locks that it needs, or touches one word.
unsafe impl Sync for Handle {}

impl Handle {
    #[inline]
    pub(crate) fn raw(&self) -> *mut sys::sock {
        self.0.as_ptr()
    }

    /// Wakes those who wait for any of these [`events`](crate::events).
    #[inline]
    pub fn wake(&self, events: u32) {
        // SAFETY: The sock is held.
        unsafe { sys::ulp_sock_wake(self.raw(), events) };
    }

    /// Wakes all who wait.
    pub fn wake_all(&self) {
        self.wake(0);
    }

    /// Sends `SIGURG` to its owner.
    pub fn signal_urgent(&self) {
        // SAFETY: The sock is held.
        unsafe { sys::ulp_sock_signal_urgent(self.raw()) };
    }

    /// Sets the error that one later call, or `SO_ERROR`, will report.
    pub fn set_error(&self, error: Error) {
        // SAFETY: The sock is held.
        unsafe { sys::ulp_sock_set_error(self.raw(), error.to_errno()) };
    }

    /// Reports that error, and clears it.
    #[inline]
    pub fn take_error(&self) -> Result {
        // SAFETY: The sock is held.
        to_result(unsafe { sys::ulp_sock_error(self.raw(), true) })
    }

    /// Whether there is one.
    #[inline]
    pub fn has_error(&self) -> bool {
        // SAFETY: The sock is held.
        unsafe { sys::ulp_sock_error(self.raw(), false) != 0 }
    }

    /// Its options.
    pub fn options(&self) -> Options {
        let mut raw = MaybeUninit::uninit();
        // SAFETY: The sock is held, and the call writes the whole structure.
        let raw = unsafe {
            sys::ulp_sock_options(self.raw(), raw.as_mut_ptr());
            raw.assume_init()
        };
        Options {
            send_buffer: raw.send_buffer.max(1) as usize,
            receive_buffer: raw.receive_buffer.max(1) as usize,
            low_water: raw.low_water.max(1) as usize,
            linger: (raw.linger >= 0).then_some(Timeout(raw.linger)),
            reuse_address: raw.reuse_address,
            keepalive: raw.keepalive,
            urgent_inline: raw.urgent_inline,
        }
    }
}

impl Clone for Handle {
    fn clone(&self) -> Self {
        // SAFETY: The sock is held.
        unsafe { sys::ulp_sock_hold(self.raw()) };
        Self(self.0)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: The reference is ours by the invariant.
        unsafe { sys::ulp_sock_put(self.raw()) };
    }
}

/// A socket during a call on it.
///
/// # Invariants
///
/// The socket is not released while this value lives.
pub struct Socket(ManuallyDrop<Handle>);

impl Socket {
    /// # Safety
    ///
    /// `socket` has a sock that `ulp_sock_create` has made, and outlives the result.
    #[inline]
    pub(crate) unsafe fn new(socket: *mut sys::socket) -> Self {
        // SAFETY: The caller vouches for the sock, whose reference is borrowed and never dropped.
        let sock = unsafe { NonNull::new_unchecked((*socket).sk.cast()) };
        Self(ManuallyDrop::new(Handle(sock)))
    }

    /// A handle to keep. It holds the module until it is dropped.
    pub fn handle(&self) -> Handle {
        (*self.0).clone()
    }

    /// Sets `SO_SNDBUF` and `SO_RCVBUF`.
    pub fn set_buffers(&self, send: usize, receive: usize) {
        let [send, receive] = [send, receive].map(|size| size.try_into().unwrap_or(c_int::MAX));
        // SAFETY: The sock is held.
        unsafe { sys::ulp_sock_set_buffers(self.raw(), send, receive) };
    }

    /// Sets `SO_ACCEPTCONN`.
    pub fn set_listening(&self, listening: bool) {
        // SAFETY: The sock is held.
        unsafe { sys::ulp_sock_set_listening(self.raw(), listening) };
    }

    /// Has `poll`, `accept` and `shutdown` also serve the calling task's TCP listener `descriptor`.
    /// It fails with `EBUSY` the second time.
    pub fn also_accept(&self, descriptor: i32) -> Result {
        // SAFETY: The socket is not yet released, which is when the listener is let go.
        to_result(unsafe { sys::ulp_sock_set_companion(self.raw(), descriptor) })
    }

    /// `SO_SNDTIMEO`, unless the call is not to wait.
    #[inline]
    pub fn send_timeout(&self, dont_wait: bool) -> Timeout {
        self.timeout(true, dont_wait)
    }

    /// `SO_RCVTIMEO`, unless the call is not to wait.
    #[inline]
    pub fn receive_timeout(&self, dont_wait: bool) -> Timeout {
        self.timeout(false, dont_wait)
    }

    #[inline]
    fn timeout(&self, send: bool, dont_wait: bool) -> Timeout {
        match dont_wait {
            true => Timeout::NONE,
            // SAFETY: The sock is held.
            false => Timeout(unsafe { sys::ulp_sock_timeout(self.raw(), send) }),
        }
    }

    /// Sleeps until `ready`, which is asked after each wake-up and may itself sleep. It fails with
    /// `EAGAIN` when the time is used up, and for a signal as an interrupted socket call does.
    #[inline]
    pub fn wait<F: FnMut() -> bool>(
        &self,
        patience: Patience,
        timeout: &mut Timeout,
        mut ready: F,
    ) -> Result {
        /// # Safety
        ///
        /// `ready` is an `F` that nothing else is using.
        unsafe extern "C" fn ask<F: FnMut() -> bool>(ready: *mut c_void) -> bool {
            // SAFETY: The caller vouches for it.
            unsafe { (*ready.cast::<F>())() }
        }
        // The freezer wakes an interruptible task as a signal does. It takes others as they lie.
        const UNINTERRUPTIBLE: u32 = sys::TASK_UNINTERRUPTIBLE | sys::ULP_TASK_FREEZABLE;
        let state = match patience {
            Patience::Interruptible => sys::TASK_INTERRUPTIBLE,
            Patience::Killable => sys::TASK_WAKEKILL | UNINTERRUPTIBLE,
            Patience::Uninterruptible => UNINTERRUPTIBLE,
        };
        let context = (&raw mut ready).cast();
        // SAFETY: The socket, and so its queue, outlasts the call, as does the closure.
        to_result(unsafe {
            sys::ulp_sock_wait(self.raw(), state, &mut timeout.0, Some(ask::<F>), context)
        })
    }
}

impl Deref for Socket {
    type Target = Handle;

    #[inline]
    fn deref(&self) -> &Handle {
        &self.0
    }
}
