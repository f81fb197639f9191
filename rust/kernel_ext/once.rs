// SPDX-License-Identifier: GPL-2.0

//! `READ_ONCE()`, `WRITE_ONCE()`, `smp_load_acquire()` and `smp_store_release()`, inline.
//!
//! Unless the kernel has `CONFIG_RUST_INLINE_HELPERS`, which Debian's lacks, each load or store of an
//! [`Atomic`] calls a C helper. On x86-64 those are plain moves with a compiler barrier, so these
//! methods make the move themselves. Elsewhere they call the helper.

use core::sync::atomic::{compiler_fence, Ordering::SeqCst};
use kernel::sync::atomic::{Acquire, Atomic, Full, Relaxed, Release};

const IS_INLINE: bool = cfg!(all(CONFIG_X86_64, not(CONFIG_KCSAN)));

/// The loads and stores of an [`Atomic`], for a hot path.
pub trait Once<T> {
    /// As `load(Relaxed)`.
    fn read_once(&self) -> T;
    /// As `store(value, Relaxed)`.
    fn write_once(&self, value: T);
    /// As `load(Acquire)`.
    fn load_acquire(&self) -> T;
    /// As `store(value, Release)`.
    fn store_release(&self, value: T);
}

macro_rules! impl_once {
    ($($word:ty),+) => {$(
        impl Once<$word> for Atomic<$word> {
            #[inline(always)]
            fn read_once(&self) -> $word {
                if !IS_INLINE {
                    return self.load(Relaxed);
                }
                // SAFETY: The pointer is to a live, aligned word. In the kernel's memory model a
                // volatile access of one is atomic.
                unsafe { self.as_ptr().read_volatile() }
            }

            #[inline(always)]
            fn write_once(&self, value: $word) {
                if !IS_INLINE {
                    return self.store(value, Relaxed);
                }
                // SAFETY: As in `read_once`, and the word is in an `UnsafeCell`.
                unsafe { self.as_ptr().write_volatile(value) }
            }

            #[inline(always)]
            fn load_acquire(&self) -> $word {
                if !IS_INLINE {
                    return self.load(Acquire);
                }
                let value = self.read_once();
                compiler_fence(SeqCst);
                value
            }

            #[inline(always)]
            fn store_release(&self, value: $word) {
                if !IS_INLINE {
                    return self.store(value, Release);
                }
                compiler_fence(SeqCst);
                self.write_once(value);
            }
        }
    )+};
}

impl_once!(u32, u64, usize);

/// An `AtomicFlag` that has [`Once`].
pub struct Flag(Atomic<u32>);

impl Flag {
    /// Makes one.
    pub const fn new(value: bool) -> Self {
        Self(Atomic::new(value as u32))
    }

    /// Replaces the value, and returns the old one. Fully ordered.
    #[inline]
    pub fn xchg(&self, value: bool) -> bool {
        self.0.xchg(value.into(), Full) != 0
    }
}

impl Once<bool> for Flag {
    #[inline(always)]
    fn read_once(&self) -> bool {
        self.0.read_once() != 0
    }

    #[inline(always)]
    fn write_once(&self, value: bool) {
        self.0.write_once(value.into());
    }

    #[inline(always)]
    fn load_acquire(&self) -> bool {
        self.0.load_acquire() != 0
    }

    #[inline(always)]
    fn store_release(&self, value: bool) {
        self.0.store_release(value.into());
    }
}
