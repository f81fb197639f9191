// SPDX-License-Identifier: GPL-2.0

//! A shared value whose owner decides when, and in which context, it is dropped.
//!
//! With an `Arc` the last holder runs the destructor, wherever it happens to be, and nobody can
//! tell when that will be. Here a [`Ref`] may be dropped in any context, and dropping the
//! [`Owner`] waits for them all.

use core::{mem::ManuallyDrop, ops::Deref, ptr::NonNull};
use kernel::alloc::Flags;
use kernel::prelude::*;
use kernel::sync::{Completion, Refcount};
use kernel::types::ForeignOwnable;

// Each is nothing but its C structure, so a pointer to it can be cast.
static_assert!(size_of::<Completion>() == size_of::<sys::completion>());
static_assert!(size_of::<Refcount>() == size_of::<sys::refcount_t>());

#[pin_data]
struct Shared<T> {
    /// The owner and each [`Ref`].
    holders: Refcount,
    #[pin]
    released: Completion,
    #[pin]
    value: T,
}

/// Owns a `T` that others may hold by [`Ref`]. Its drop sleeps while any do.
///
/// # Invariants
///
/// The pointer is from a pinned `KBox`, which only this value frees.
pub struct Owner<T>(NonNull<Shared<T>>);

/// Keeps the drop of an [`Owner`] from finishing.
///
/// # Invariants
///
/// It counts in `holders`, so the pointer is valid.
pub struct Ref<T>(NonNull<Shared<T>>);

// SAFETY: An `Owner` drops its value on whichever thread has it, and shares it with others.
unsafe impl<T: Send + Sync> Send for Owner<T> {}
// SAFETY: `&Owner<T>` gives only `&T` and `Ref<T>`.
unsafe impl<T: Sync> Sync for Owner<T> {}
// SAFETY: A `Ref` gives only `&T`, and never drops the value.
unsafe impl<T: Sync> Send for Ref<T> {}
// SAFETY: `&Ref<T>` gives only `&T` and `Ref<T>`.
unsafe impl<T: Sync> Sync for Ref<T> {}

// Without `'static`, forgetting the owner would let a `Ref` outlive what the value borrows.
impl<T: 'static> Owner<T> {
    /// Allocates the value.
    pub fn new<E>(value: impl PinInit<T, E>, flags: Flags) -> Result<Self>
    where
        Error: From<E>,
    {
        let shared = try_pin_init!(Shared {
            holders: Refcount::new(1),
            released <- Completion::new(),
            value <- value,
        });
        let shared = KBox::pin_init::<Error>(shared, flags)?;
        // SAFETY: Nothing is ever moved out of `shared`.
        let shared = KBox::leak(unsafe { Pin::into_inner_unchecked(shared) });
        // INVARIANT: `shared` is the leaked box.
        Ok(Self(shared.into()))
    }
}

impl<T> Owner<T> {
    fn shared(&self) -> &Shared<T> {
        // SAFETY: Only the drop of `self` frees `self.0` (type invariant).
        unsafe { self.0.as_ref() }
    }

    /// Makes a [`Ref`] to the value.
    pub fn share(&self) -> Ref<T> {
        self.shared().holders.inc();
        // INVARIANT: The new `Ref` has just been counted.
        Ref(self.0)
    }

    /// Makes a handle that does not hold the value, for a C structure to keep.
    pub fn uncounted(&self) -> Uncounted<T> {
        Uncounted(self.0)
    }

    /// Waits until there is no holder but the owner.
    pub fn wait_until_unshared(&mut self) {
        let shared = self.shared();
        if !shared.holders.dec_and_test() {
            shared.released.wait_for_completion();
        }
        let shared = self.0.as_ptr();
        // SAFETY: No `Ref` is left, and `&mut self` allows no new one. The last `Ref` is done with
        // `released`, since the waiter took its lock after `complete`.
        unsafe {
            sys::init_completion((&raw mut (*shared).released).cast());
            (*shared).holders.set(1);
        }
    }
}

impl<T> Drop for Owner<T> {
    fn drop(&mut self) {
        self.wait_until_unshared();
        // SAFETY: Only this value frees `self.0` (type invariant), and no `Ref` is left.
        drop(unsafe { KBox::from_raw(self.0.as_ptr()) });
    }
}

impl<T> Deref for Owner<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.shared().value
    }
}

impl<T> Ref<T> {
    /// Whether both hold the same value.
    #[inline]
    pub fn same(this: &Self, other: &Self) -> bool {
        this.0 == other.0
    }
}

impl<T> Clone for Ref<T> {
    #[inline]
    fn clone(&self) -> Self {
        // SAFETY: `self.0` is valid while this `Ref` counts (type invariant).
        unsafe { self.0.as_ref() }.holders.inc();
        // INVARIANT: The new `Ref` has just been counted.
        Self(self.0)
    }
}

impl<T> Drop for Ref<T> {
    #[inline]
    fn drop(&mut self) {
        let shared = self.0.as_ptr();
        // SAFETY: `shared` is valid while this `Ref` counts (type invariant). The count reaches 0
        // only while the owner waits for `released`, so it stays valid until `complete`. The owner
        // may free it during either call, so no reference is held across them.
        unsafe {
            if sys::refcount_dec_and_test((&raw mut (*shared).holders).cast()) {
                sys::complete((&raw mut (*shared).released).cast());
            }
        }
    }
}

impl<T> Deref for Ref<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: `self.0` is valid while this `Ref` counts (type invariant).
        unsafe { &(*self.0.as_ptr()).value }
    }
}

/// Names the value of an [`Owner`] without holding it, so it may dangle.
///
/// # Invariants
///
/// The pointer is, or was, that of an `Owner<T>`.
pub struct Uncounted<T>(NonNull<Shared<T>>);

impl<T> Uncounted<T> {
    /// Makes a [`Ref`] that does not count, and that can be borrowed or cloned.
    ///
    /// # Safety
    ///
    /// The result is not dropped. It is used only while the owner is neither waiting nor dropped,
    /// or while another `Ref` is alive.
    #[inline]
    pub unsafe fn assume_held(self) -> ManuallyDrop<Ref<T>> {
        // INVARIANT: The caller guarantees that the owner or another `Ref` counts for this one.
        ManuallyDrop::new(Ref(self.0))
    }
}

// SAFETY: `into_foreign` returns the pointer of a box of `Shared<T>`: aligned, and not null.
unsafe impl<T> ForeignOwnable for Uncounted<T> {
    const FOREIGN_ALIGN: usize = align_of::<Shared<T>>();
    type Borrowed<'a>
        = Self
    where
        T: 'a;
    type BorrowedMut<'a>
        = Self
    where
        T: 'a;

    #[inline]
    fn into_foreign(self) -> *mut c_void {
        self.0.as_ptr().cast()
    }

    #[inline]
    unsafe fn from_foreign(ptr: *mut c_void) -> Self {
        // SAFETY: The caller guarantees that `ptr` is from `into_foreign`, so it is not null.
        Self(unsafe { NonNull::new_unchecked(ptr.cast()) })
    }

    #[inline]
    unsafe fn borrow<'a>(ptr: *mut c_void) -> Self::Borrowed<'a>
    where
        T: 'a,
    {
        // SAFETY: `ptr` is from `into_foreign`. An `Uncounted` owns nothing, so there may be many.
        unsafe { Self::from_foreign(ptr) }
    }

    #[inline]
    unsafe fn borrow_mut<'a>(ptr: *mut c_void) -> Self::BorrowedMut<'a>
    where
        T: 'a,
    {
        // SAFETY: `ptr` is from `into_foreign`. An `Uncounted` owns nothing, so there may be many.
        unsafe { Self::from_foreign(ptr) }
    }
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kunit_tests(ext_owner)]
mod tests {
    use super::*;
    use crate::test_support::{pause, Count, CountsDrop};
    use crate::thread::Thread;

    /// Holds `held` on another thread for a while, and counts in `released` just before it lets go.
    fn hold<T: Sync + 'static>(held: Ref<T>, released: &Count) -> Result<Thread> {
        let released = released.clone();
        Thread::spawn(c"hold", move || {
            pause();
            released.inc();
            drop(held);
        })
    }

    #[test]
    fn the_drop_waits_for_every_ref() -> Result {
        let drops = Count::new()?;
        let released = Count::new()?;
        let owner = Owner::new::<Error>(Ok(CountsDrop(drops.clone())), GFP_KERNEL)?;
        let first = owner.share();
        let _holder = hold(first.clone(), &released)?;
        drop(first);
        assert_eq!(drops.get(), 0);
        drop(owner);
        assert_eq!(released.get(), 1);
        assert_eq!(drops.get(), 1);
        Ok(())
    }

    #[test]
    fn the_value_can_be_shared_again_after_a_wait() -> Result {
        let released = Count::new()?;
        let mut owner = Owner::new::<Error>(Ok(7), GFP_KERNEL)?;
        for round in 1..=2 {
            let _holder = hold(owner.share(), &released)?;
            owner.wait_until_unshared();
            assert_eq!(released.get(), round);
        }
        assert_eq!(*owner, 7);
        Ok(())
    }

    #[test]
    fn an_uncounted_handle_finds_the_value_and_holds_nothing() -> Result {
        let owner = Owner::new::<Error>(Ok(7), GFP_KERNEL)?;
        let foreign = owner.uncounted().into_foreign();
        // SAFETY: `foreign` is from `into_foreign`, and `found` is not used once `owner` is dropped.
        let found = unsafe { Uncounted::<i32>::borrow(foreign).assume_held() };
        assert_eq!(**found, 7);
        assert!(Ref::same(&found, &owner.share()));
        assert_eq!(
            owner
                .shared()
                .holders
                .as_atomic()
                .load(kernel::sync::atomic::Relaxed),
            1
        );
        Ok(())
    }
}
