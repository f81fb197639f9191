// SPDX-License-Identifier: GPL-2.0

//! A queue of values that are already boxed, so that moving one between queues cannot fail.

use crate::chunk::PageOrSlab;
use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;
use kernel::alloc::Flags;
use kernel::prelude::*;

/// It reaches `kmalloc` in fewer steps than `KBox` does. `T` may be aligned to at most 8 bytes.
type Boxed<T> = kernel::alloc::Box<T, PageOrSlab>;

#[repr(C)]
struct Link<T> {
    value: T,
    next: Option<NonNull<Link<T>>>,
}

/// A boxed value that a [`Fifo`] can hold.
pub struct Node<T>(Boxed<Link<T>>);

// SAFETY: Outside a queue `next` is unused, so it is as a box.
unsafe impl<T: Send> Send for Node<T> {}
// SAFETY: As for `Send`.
unsafe impl<T: Sync> Sync for Node<T> {}

impl<T> Node<T> {
    /// Boxes `value`.
    #[inline]
    pub fn new(value: T, flags: Flags) -> Result<Self> {
        Ok(Self(Boxed::new(Link { value, next: None }, flags)?))
    }

    /// Boxes the value that `make` gives, which is then not copied. It is called only on success.
    #[inline(always)]
    pub fn with(make: impl FnOnce() -> T, flags: Flags) -> Result<Self> {
        let mut place = Boxed::<Link<T>>::new_uninit(flags)?;
        let link = place.as_mut_ptr();
        // SAFETY: The box is ours to write, and these are all of its fields.
        unsafe {
            (&raw mut (*link).value).write(make());
            (&raw mut (*link).next).write(None);
            Ok(Self(place.assume_init()))
        }
    }

    /// Unboxes the value.
    pub fn into_inner(self) -> T {
        Boxed::into_inner(self.0).value
    }

    /// Leaks the box, for [`Node::from_raw`].
    #[inline]
    pub fn into_raw(self) -> *mut T {
        Boxed::into_raw(self.0).cast()
    }

    /// Takes back a leaked box.
    ///
    /// # Safety
    ///
    /// `value` is from [`Node::into_raw`], and is taken back once.
    #[inline]
    pub unsafe fn from_raw(value: *mut T) -> Self {
        // SAFETY: The value starts its link, which is a leaked box by our own requirement.
        Self(unsafe { Boxed::from_raw(value.cast()) })
    }
}

impl<T> Deref for Node<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0.value
    }
}

impl<T> DerefMut for Node<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0.value
    }
}

/// A first-in, first-out queue.
///
/// # Invariants
///
/// It owns a chain of `len` leaked boxes from `first`. Unless that is empty, `last` is its end.
pub struct Fifo<T> {
    first: Option<NonNull<Link<T>>>,
    last: Option<NonNull<Link<T>>>,
    len: usize,
}

// SAFETY: It owns its values.
unsafe impl<T: Send> Send for Fifo<T> {}
// SAFETY: A shared one gives only `&T`.
unsafe impl<T: Sync> Sync for Fifo<T> {}

impl<T> Fifo<T> {
    /// An empty queue.
    pub const fn new() -> Self {
        Self {
            first: None,
            last: None,
            len: 0,
        }
    }

    /// The number of values.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    /// Adds a value at the back.
    #[inline(always)]
    pub fn push(&mut self, mut node: Node<T>) {
        node.0.next = None;
        let link = Some(NonNull::from(Boxed::leak(node.0)));
        match self.first.and(self.last) {
            // SAFETY: By the invariant it is ours, and `&mut self` rules out other references.
            Some(last) => unsafe { (*last.as_ptr()).next = link },
            None => self.first = link,
        }
        self.last = link;
        self.len += 1;
    }

    /// Takes the value at the front.
    #[inline]
    pub fn pop(&mut self) -> Option<Node<T>> {
        // SAFETY: By the invariant it is a leaked box of ours, which now leaves the chain.
        let link = unsafe { Boxed::from_raw(self.first?.as_ptr()) };
        self.first = link.next;
        self.len -= 1;
        Some(Node(link))
    }

    /// The value at the back.
    #[inline]
    pub fn last_mut(&mut self) -> Option<&mut T> {
        // SAFETY: By the invariant it is ours, and `&mut self` rules out other references.
        Some(unsafe { &mut (*self.first.and(self.last)?.as_ptr()).value })
    }

    /// Takes the first value that `wanted` picks, keeping the order of the rest.
    pub fn remove(&mut self, mut wanted: impl FnMut(&T) -> bool) -> Option<Node<T>> {
        let mut found = None;
        for _ in 0..self.len {
            match self.pop() {
                Some(node) if found.is_none() && wanted(&node) => found = Some(node),
                Some(node) => self.push(node),
                None => break,
            }
        }
        found
    }

    /// The values, from the front.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        let mut next = self.first;
        core::iter::from_fn(move || {
            // SAFETY: By the invariant it is ours, and the borrow of `self` keeps the chain as is.
            let link = unsafe { next?.as_ref() };
            next = link.next;
            Some(&link.value)
        })
    }
}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Drop for Fifo<T> {
    #[inline]
    fn drop(&mut self) {
        while self.pop().is_some() {}
    }
}
