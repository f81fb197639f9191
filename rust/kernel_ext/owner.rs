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

// SAFETY: The owner drops the value on its own thread, and shares it with others.
unsafe impl<T: Send + Sync> Send for Owner<T> {}
// SAFETY: A shared owner gives only `&T` and `Ref<T>`.
unsafe impl<T: Sync> Sync for Owner<T> {}
// SAFETY: It gives only `&T`, and never drops the value.
unsafe impl<T: Sync> Send for Ref<T> {}
// SAFETY: As for `Send`.
unsafe impl<T: Sync> Sync for Ref<T> {}

// `'static`, since a forgotten owner no longer ties its `Ref`s to anything that the value borrows.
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
        // SAFETY: Nothing is ever moved out of the box.
        let shared = KBox::leak(unsafe { Pin::into_inner_unchecked(shared) });
        Ok(Self(shared.into()))
    }
}

impl<T> Owner<T> {
    fn shared(&self) -> &Shared<T> {
        // SAFETY: By the invariant the box is alive.
        unsafe { self.0.as_ref() }
    }

    /// Makes a holder.
    pub fn share(&self) -> Ref<T> {
        self.shared().holders.inc();
        Ref(self.0)
    }

    /// A pointer for C to keep, and for [`Ref::borrow_raw`].
    pub fn as_raw(&self) -> *mut c_void {
        self.0.as_ptr().cast()
    }

    /// Waits until there is no holder but the owner.
    pub fn wait_until_unshared(&mut self) {
        let shared = self.shared();
        if !shared.holders.dec_and_test() {
            shared.released.wait_for_completion();
        }
        let shared = self.0.as_ptr();
        // SAFETY: No `Ref` is left, and `&mut self` allows no new one. The one that completed
        // `released` is done with it, since the waiter took its lock afterwards. Writing it anew
        // moves nothing.
        unsafe {
            sys::init_completion((&raw mut (*shared).released).cast());
            (*shared).holders.set(1);
        }
    }
}

impl<T> Drop for Owner<T> {
    fn drop(&mut self) {
        self.wait_until_unshared();
        // SAFETY: By the invariant it is ours to free, and no `Ref` is left.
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
    /// A holder that does not count.
    ///
    /// # Safety
    ///
    /// `raw` is from [`Owner::as_raw`] for this `T`. The result is only borrowed, and only while
    /// that owner is neither waiting nor dropped, or another holder is alive.
    #[inline]
    pub unsafe fn borrow_raw(raw: *mut c_void) -> ManuallyDrop<Self> {
        // SAFETY: An owner's pointer is not null.
        ManuallyDrop::new(Self(unsafe { NonNull::new_unchecked(raw.cast()) }))
    }

    /// Whether both hold the same value.
    #[inline]
    pub fn same(this: &Self, other: &Self) -> bool {
        this.0 == other.0
    }
}

impl<T> Clone for Ref<T> {
    #[inline]
    fn clone(&self) -> Self {
        // SAFETY: By the invariant the pointer is valid.
        unsafe { self.0.as_ref() }.holders.inc();
        Self(self.0)
    }
}

impl<T> Drop for Ref<T> {
    #[inline]
    fn drop(&mut self) {
        let shared = self.0.as_ptr();
        // SAFETY: By the invariant the pointer is valid. The count reaches 0 only while the owner
        // waits for `released`, so it stays valid until that is completed. No reference is held
        // across either call, after which the owner may free it.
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
        // SAFETY: By the invariant the pointer is valid.
        unsafe { &(*self.0.as_ptr()).value }
    }
}
