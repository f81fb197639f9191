// SPDX-License-Identifier: GPL-2.0

//! A spinlock for data that softirqs share with tasks.
//!
//! Wraps `spinlock_t` with `spin_lock_bh()`. C header: `include/linux/spinlock.h`.

use kernel::prelude::*;
use kernel::sync::lock::{spinlock::SpinLockBackend, Backend, Lock};

/// A spinlock that holds off softirqs. It must not be taken with interrupts off.
#[doc(alias("spin_lock_bh", "spinlock_t", "SpinLockBh"))]
pub type BhLock<T> = Lock<T, BhBackend>;

/// Makes the initialiser of a [`BhLock`].
///
/// `$name` is a C string, such as `c"my_module::state"`, that lockdep shows.
#[macro_export]
macro_rules! new_bh_lock {
    ($inner:expr, $name:literal $(,)?) => {
        $crate::lock::BhLock::new($inner, $name, ::kernel::static_lock_class!())
    };
}

/// The backend of [`BhLock`].
pub struct BhBackend;

// SAFETY: A `spinlock_t` gives mutual exclusion, and `relock` is the default one.
unsafe impl Backend for BhBackend {
    type State = sys::spinlock_t;
    type GuardState = ();

    unsafe fn init(ptr: *mut Self::State, name: *const c_char, key: *mut sys::lock_class_key) {
        // SAFETY: `SpinLockBackend` has the same state, and the same requirements of the caller.
        unsafe { SpinLockBackend::init(ptr, name, key) }
    }

    #[inline]
    unsafe fn lock(ptr: *mut Self::State) {
        // SAFETY: The caller guarantees that `ptr` is an initialised lock.
        unsafe { sys::ulp_spin_lock_bh(ptr) }
    }

    #[inline]
    unsafe fn try_lock(ptr: *mut Self::State) -> Option<()> {
        // SAFETY: The caller guarantees that `ptr` is an initialised lock.
        unsafe { sys::ulp_spin_trylock_bh(ptr) }.then_some(())
    }

    #[inline]
    unsafe fn unlock(ptr: *mut Self::State, (): &()) {
        // SAFETY: The caller guarantees that it holds the lock at `ptr`.
        unsafe { sys::ulp_spin_unlock_bh(ptr) }
    }

    #[inline]
    unsafe fn assert_is_held(ptr: *mut Self::State) {
        // Each new guard calls this, and without lockdep the helper does nothing.
        if cfg!(CONFIG_LOCKDEP) {
            // SAFETY: `SpinLockBackend` has the same state, and the same requirements of the caller.
            unsafe { SpinLockBackend::assert_is_held(ptr) }
        }
    }
}
