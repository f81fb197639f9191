// SPDX-License-Identifier: GPL-2.0

//! The kernel's own state of a socket: its options, its error, and those who wait on it.
//!
//! Wraps `struct sock`. C header: `include/net/sock.h`.

use core::mem::{ManuallyDrop, MaybeUninit};
use core::ops::Deref;
use core::ptr::NonNull;
use kernel::error::to_result;
use kernel::prelude::*;
use kernel::task::Kuid;
use kernel::time::{msecs_to_jiffies, Msecs};
use kernel_ext::netns::NetNs;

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
    /// The call does not wait.
    pub const NONE: Self = Self(0);
    /// `MAX_SCHEDULE_TIMEOUT`.
    pub const ENDLESS: Self = Self(c_long::MAX);

    /// `time`, rounded up to jiffies.
    pub fn after(time: Msecs) -> Self {
        Self(msecs_to_jiffies(time).min(c_long::MAX as c_ulong) as c_long)
    }

    /// Fails as a call with this much time left does, if the task has a signal pending.
    pub fn check_signals(self) -> Result {
        match self {
            _ if !current!().signal_pending() => Ok(()),
            Self::ENDLESS => Err(ERESTARTSYS),
            _ => Err(EINTR),
        }
    }

    /// The time that is left, unless it does not fit.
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

/// A socket that can be woken from any context but a hard interrupt. After the last `close`,
/// waking it does nothing.
///
/// # Invariants
///
/// It holds a reference to a sock that `ulp_sock_create` has made, or to a program's TCP sock.
#[doc(alias = "sock")]
pub struct Handle(NonNull<sys::sock>);

// SAFETY: Any thread may drop a reference to a sock.
unsafe impl Send for Handle {}
// SAFETY: Each shim takes the locks that it needs, or accesses one word atomically.
unsafe impl Sync for Handle {}

impl Handle {
    /// # Safety
    ///
    /// The caller gives up a reference to a sock of either kind.
    #[inline]
    pub(crate) unsafe fn from_counted(raw: NonNull<sys::sock>) -> Self {
        // INVARIANT: The caller guarantees it.
        Self(raw)
    }

    #[inline]
    pub(crate) fn raw(&self) -> *mut sys::sock {
        self.0.as_ptr()
    }

    /// The network namespace that it was made in.
    pub fn netns(&self) -> NetNs {
        // SAFETY: `self` holds a sock that is not the kernel's own (type invariant), and so counts
        // in its namespace. The shim takes another reference.
        unsafe { NetNs::from_counted(sys::ulp_sock_get_net(self.raw())) }
    }

    /// The user that it belongs to, and whose ports it may share.
    #[doc(alias = "sk_uid")]
    pub fn owner(&self) -> Kuid {
        // SAFETY: `self` holds a reference to its sock (type invariant).
        Kuid::from_raw(unsafe { sys::ulp_sock_owner(self.raw()) })
    }

    /// The number by which `/proc/PID/fd` names it, or 0 after the last `close`.
    #[doc(alias = "sock_i_ino")]
    pub fn inode(&self) -> u64 {
        // SAFETY: `self` holds a reference to its sock (type invariant).
        unsafe { sys::ulp_sock_inode(self.raw()) }
    }

    /// Wakes those who wait for any of these [`events`](crate::events).
    #[inline]
    pub fn wake(&self, events: u32) {
        // SAFETY: `self` holds a reference to its sock (type invariant).
        unsafe { sys::ulp_sock_wake(self.raw(), events) };
    }

    /// Wakes all who wait.
    pub fn wake_all(&self) {
        self.wake(0);
    }

    /// Sends `SIGURG` to its owner.
    pub fn signal_urgent(&self) {
        // SAFETY: `self` holds a reference to its sock (type invariant).
        unsafe { sys::ulp_sock_signal_urgent(self.raw()) };
    }

    /// Sets the error that one later call, or `SO_ERROR`, will report.
    pub fn set_error(&self, error: Error) {
        // SAFETY: `self` holds a reference to its sock (type invariant).
        unsafe { sys::ulp_sock_set_error(self.raw(), error.to_errno()) };
    }

    /// Reports that error, and clears it.
    #[inline]
    pub fn take_error(&self) -> Result {
        // SAFETY: `self` holds a reference to its sock (type invariant).
        to_result(unsafe { sys::ulp_sock_error(self.raw(), true) })
    }

    /// Whether an error waits to be reported.
    #[inline]
    pub fn has_error(&self) -> bool {
        // SAFETY: `self` holds a reference to its sock (type invariant).
        unsafe { sys::ulp_sock_error(self.raw(), false) != 0 }
    }

    /// Its options.
    pub fn options(&self) -> Options {
        let mut raw = MaybeUninit::uninit();
        // SAFETY: `self` holds a reference to its sock, and the call writes all of `raw`.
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
        // SAFETY: `self` holds a reference to its sock (type invariant).
        unsafe { sys::ulp_sock_hold(self.raw()) };
        // INVARIANT: The new handle owns the reference just taken.
        Self(self.0)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: `self` owns one reference to its sock (type invariant).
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
    /// `socket` has a sock of a kind that a [`Handle`] may hold, and outlives the result.
    #[inline]
    pub(crate) unsafe fn new(socket: *mut sys::socket) -> Self {
        // SAFETY: The caller guarantees that `socket` is valid and that `sk` is not null.
        let sock = unsafe { NonNull::new_unchecked((*socket).sk.cast()) };
        // INVARIANT: The handle borrows the reference of `socket`, and is never dropped.
        Self(ManuallyDrop::new(Handle(sock)))
    }

    /// A handle to keep. Unless the socket is TCP's, it holds the module until it is dropped.
    pub fn handle(&self) -> Handle {
        (*self.0).clone()
    }

    /// Sets `SO_SNDBUF` and `SO_RCVBUF`.
    pub fn set_buffers(&self, send: usize, receive: usize) {
        let send = send.try_into().unwrap_or(c_int::MAX);
        let receive = receive.try_into().unwrap_or(c_int::MAX);
        // SAFETY: `self` holds a reference to its sock (type invariant).
        unsafe { sys::ulp_sock_set_buffers(self.raw(), send, receive) };
    }

    /// Sets `SO_ACCEPTCONN`.
    pub fn set_listening(&self, listening: bool) {
        // SAFETY: `self` holds a reference to its sock (type invariant).
        unsafe { sys::ulp_sock_set_listening(self.raw(), listening) };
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
        if dont_wait {
            return Timeout::NONE;
        }
        // SAFETY: `self` holds a reference to its sock (type invariant).
        Timeout(unsafe { sys::ulp_sock_timeout(self.raw(), send) })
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
            // SAFETY: The caller guarantees that `ready` is an `F` with no other user.
            unsafe { (*ready.cast::<F>())() }
        }
        // The freezer wakes an interruptible task with a fake signal. Any other task blocks a
        // suspend unless its state says that it may be frozen while it sleeps.
        const UNINTERRUPTIBLE: u32 = sys::TASK_UNINTERRUPTIBLE | sys::ULP_TASK_FREEZABLE;
        let state = match patience {
            Patience::Interruptible => sys::TASK_INTERRUPTIBLE,
            Patience::Killable => sys::TASK_WAKEKILL | UNINTERRUPTIBLE,
            Patience::Uninterruptible => UNINTERRUPTIBLE,
        };
        let context = (&raw mut ready).cast();
        // SAFETY: The socket and its wait queue outlive the call (type invariant), and `context` is
        // the `F` that `ask::<F>` expects.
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

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kunit_tests(socket_sock)]
mod tests {
    use super::*;
    use core::ptr::null_mut;
    use kernel::sync::atomic::{Acquire, AtomicFlag, Release};
    use kernel::sync::Arc;
    use kernel_ext::thread::Thread;

    /// Calls `action` on a socket without operations or a file.
    fn with_socket<R>(action: impl FnOnce(&Socket) -> R) -> Result<R> {
        // SAFETY: The name is a C string, and a protocol needs no module.
        let proto = unsafe { sys::ulp_proto_register(c"KUNIT".as_char_ptr(), null_mut()) };
        let proto = kernel::error::from_err_ptr(proto)?;
        let mut raw = null_mut();
        // SAFETY: Each call gets what the one before it has made, and they are undone in reverse.
        // `action` keeps no handle, so nothing uses `proto` at the end.
        unsafe {
            to_result(sys::sock_create_lite(
                0,
                sys::sock_type_SOCK_STREAM as c_int,
                0,
                &mut raw,
            ))?;
            to_result(sys::ulp_sock_create(
                &raw mut sys::init_net,
                raw,
                0,
                proto,
                0,
            ))?;
            let result = action(&Socket::new(raw));
            sys::ulp_sock_release(raw);
            sys::sock_release(raw);
            sys::ulp_proto_unregister(proto);
            Ok(result)
        }
    }

    #[test]
    fn an_error_is_reported_once() -> Result {
        with_socket(|socket| {
            socket.handle().set_error(ECONNRESET);
            assert!(socket.has_error());
            assert_eq!(socket.take_error(), Err(ECONNRESET));
            assert!(!socket.has_error());
            assert_eq!(socket.take_error(), Ok(()));
        })
    }

    #[test]
    fn buffer_sizes_stay_positive_ints() -> Result {
        with_socket(|socket| {
            socket.set_buffers(usize::MAX, 0);
            assert_eq!(socket.options().send_buffer, c_int::MAX as usize);
            assert_eq!(socket.options().receive_buffer, 1);
        })
    }

    #[test]
    fn a_wait_uses_up_its_timeout() -> Result {
        with_socket(|socket| {
            assert_eq!(socket.receive_timeout(false), Timeout::ENDLESS);
            assert_eq!(socket.send_timeout(true), Timeout::NONE);
            let mut timeout = Timeout::after(20);
            assert_eq!(
                socket.wait(Patience::Interruptible, &mut timeout, || false),
                Err(EAGAIN)
            );
            assert_eq!(timeout, Timeout::NONE);
            assert_eq!(
                socket.wait(Patience::Killable, &mut timeout, || true),
                Ok(())
            );
        })
    }

    #[test]
    fn a_handle_wakes_a_waiter_from_another_thread() -> Result {
        let is_ready = Arc::new(AtomicFlag::new(false), GFP_KERNEL)?;
        with_socket(|socket| {
            let handle = socket.handle();
            let set = is_ready.clone();
            let _waker = Thread::spawn(c"kunit", move || {
                kernel::time::delay::fsleep(kernel::time::Delta::from_millis(100));
                set.store(true, Release);
                handle.wake(sys::POLLIN);
            })?;
            let mut timeout = Timeout::after(10_000);
            socket.wait(Patience::Uninterruptible, &mut timeout, || {
                is_ready.load(Acquire)
            })?;
            assert!(timeout != Timeout::NONE);
            Ok(())
        })?
    }
}
