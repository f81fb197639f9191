// SPDX-License-Identifier: GPL-2.0

//! A queue of values that are already boxed, so that moving one between queues cannot fail.

use crate::chunk::Slab;
use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;
use kernel::alloc::Flags;
use kernel::prelude::*;
use kernel::types::ForeignOwnable;

/// A box that calls `kmalloc`, where `KBox` takes the slower `krealloc`.
/// `T` may be aligned to at most 8 bytes.
type Boxed<T> = kernel::alloc::Box<T, Slab>;

#[repr(C)]
struct Link<T> {
    value: T,
    next: Option<NonNull<Link<T>>>,
}

/// A boxed value that a [`Fifo`] can hold.
pub struct Node<T>(Boxed<Link<T>>);

// SAFETY: Outside a queue `next` is never followed, so a `Node` is only a box of `T`.
unsafe impl<T: Send> Send for Node<T> {}
// SAFETY: `&Node<T>` gives only `&T`.
unsafe impl<T: Sync> Sync for Node<T> {}

impl<T> Node<T> {
    /// Boxes `value`.
    #[inline]
    pub fn new(value: T, flags: Flags) -> Result<Self> {
        Ok(Self(Boxed::new(Link { value, next: None }, flags)?))
    }

    /// Unboxes the value.
    pub fn into_inner(self) -> T {
        Boxed::into_inner(self.0).value
    }
}

/// The foreign pointer points at the value, so C may use a structure that starts `T`.
// SAFETY: `into_foreign` returns the pointer of a box of `Link<T>`, which is aligned and not null.
unsafe impl<T> ForeignOwnable for Node<T> {
    const FOREIGN_ALIGN: usize = align_of::<Link<T>>();
    type Borrowed<'a>
        = &'a T
    where
        T: 'a;
    type BorrowedMut<'a>
        = &'a mut T
    where
        T: 'a;

    #[inline]
    fn into_foreign(self) -> *mut c_void {
        Boxed::into_raw(self.0).cast()
    }

    #[inline]
    unsafe fn from_foreign(ptr: *mut c_void) -> Self {
        // SAFETY: The caller guarantees that `ptr` is the box that `into_foreign` leaked.
        Self(unsafe { Boxed::from_raw(ptr.cast()) })
    }

    #[inline]
    unsafe fn borrow<'a>(ptr: *mut c_void) -> &'a T {
        // SAFETY: `ptr` is a `Link<T>`, which starts with its value and is not changed or freed
        // during `'a` (the caller's guarantee).
        unsafe { &*ptr.cast() }
    }

    #[inline]
    unsafe fn borrow_mut<'a>(ptr: *mut c_void) -> &'a mut T {
        // SAFETY: `ptr` is a `Link<T>`, which starts with its value and has no other user during
        // `'a` (the caller's guarantee).
        unsafe { &mut *ptr.cast() }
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

// SAFETY: A `Fifo` owns its values (type invariant).
unsafe impl<T: Send> Send for Fifo<T> {}
// SAFETY: `&Fifo<T>` gives only `&T`.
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
            // SAFETY: `last` ends a chain that `self` owns (type invariant) and borrows mutably.
            Some(last) => unsafe { (*last.as_ptr()).next = link },
            None => self.first = link,
        }
        // INVARIANT: `link` is a leaked box, and now ends the chain.
        self.last = link;
        self.len += 1;
    }

    /// Adds a value at the front.
    #[inline]
    pub fn push_front(&mut self, mut node: Node<T>) {
        node.0.next = self.first;
        let link = Some(NonNull::from(Boxed::leak(node.0)));
        if self.first.is_none() {
            self.last = link;
        }
        // INVARIANT: `link` is a leaked box, which leads to the old chain or else ends the new one.
        self.first = link;
        self.len += 1;
    }

    /// The value at the front.
    #[inline]
    pub fn first(&self) -> Option<&T> {
        self.iter().next()
    }

    /// Takes the first `count` values, or all if there are no more.
    #[inline]
    pub fn split_front(&mut self, count: usize) -> Self {
        if count >= self.len {
            return core::mem::take(self);
        }
        let mut front = Self::new();
        for _ in 0..count {
            let Some(link) = self.first else { break };
            front.first.get_or_insert(link);
            front.last = Some(link);
            // SAFETY: `link` is in the chain that `self` owns (type invariant).
            self.first = unsafe { (*link.as_ptr()).next };
        }
        if let Some(last) = front.last {
            // SAFETY: `last` has just left the chain of `self`, and ends that of `front`.
            unsafe { (*last.as_ptr()).next = None };
        }
        // INVARIANT: `count` links have moved, and `self` keeps at least one, so also its `last`.
        front.len = count;
        self.len -= count;
        front
    }

    /// Puts all of `other` in front.
    #[inline]
    pub fn prepend(&mut self, mut other: Self) {
        let Some(last) = other.first.and(other.last) else {
            return;
        };
        // SAFETY: `last` ends the chain that `other` owns (type invariant).
        unsafe { (*last.as_ptr()).next = self.first };
        if self.first.is_none() {
            self.last = Some(last);
        }
        // INVARIANT: The chain of `other` now leads to that of `self`, which owns both.
        self.first = other.first.take();
        self.len += core::mem::take(&mut other.len);
    }

    /// Takes the value at the front.
    #[inline]
    pub fn pop(&mut self) -> Option<Node<T>> {
        // SAFETY: `self.first` is a leaked box that `self` owns (type invariant), and it now leaves
        // the chain.
        let link = unsafe { Boxed::from_raw(self.first?.as_ptr()) };
        // INVARIANT: The chain goes on from the next link. If there is none, `last` is not used.
        self.first = link.next;
        self.len -= 1;
        Some(Node(link))
    }

    /// The value at the back.
    #[inline]
    pub fn last_mut(&mut self) -> Option<&mut T> {
        // SAFETY: If there is a `first`, `last` ends a chain that `self` owns (type invariant) and
        // borrows mutably.
        Some(unsafe { &mut (*self.first.and(self.last)?.as_ptr()).value })
    }

    /// The values, from the front.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        let mut next = self.first;
        core::iter::from_fn(move || {
            // SAFETY: `next` is in the chain that `self` owns (type invariant), which cannot change
            // while `self` is borrowed.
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

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kunit_tests(ext_fifo)]
mod tests {
    use super::*;
    use crate::test_support::{Count, CountsDrop};

    #[test]
    fn a_split_and_a_prepend_keep_the_order_and_the_end() -> Result {
        for count in 0..5 {
            let mut fifo = Fifo::new();
            for value in 1..=3 {
                fifo.push(Node::new(value, GFP_KERNEL)?);
            }
            let front = fifo.split_front(count);
            assert!(front.iter().copied().eq(1..=count.min(3)));
            assert_eq!((front.len(), fifo.len()), (count.min(3), 3 - count.min(3)));
            fifo.prepend(front);
            fifo.push(Node::new(4, GFP_KERNEL)?);
            fifo.push_front(Node::new(0, GFP_KERNEL)?);
            assert!(fifo.iter().copied().eq(0..=4));
            assert_eq!(fifo.len(), 5);
        }
        Ok(())
    }

    fn queue_of(values: &[u32]) -> Result<Fifo<u32>> {
        let mut queue = Fifo::new();
        for &value in values {
            queue.push(Node::new(value, GFP_KERNEL)?);
        }
        Ok(queue)
    }

    #[test]
    fn values_leave_in_the_order_that_they_came() -> Result {
        let mut queue = queue_of(&[1, 2, 3])?;
        assert_eq!(queue.len(), 3);
        assert_eq!(queue.last_mut(), Some(&mut 3));
        assert!(queue.iter().eq(&[1, 2, 3]));
        for value in 1..=3 {
            assert_eq!(queue.pop().map(Node::into_inner), Some(value));
        }
        assert!(queue.is_empty() && queue.pop().is_none());
        assert_eq!(queue.len(), 0);
        Ok(())
    }

    #[test]
    fn an_emptied_queue_forgets_its_last_node() -> Result {
        let mut queue = queue_of(&[1])?;
        let _taken = queue.pop();
        assert!(queue.last_mut().is_none());
        queue.push(Node::new(2, GFP_KERNEL)?);
        assert!(queue.iter().eq(&[2]));
        Ok(())
    }

    #[test]
    fn a_node_moves_without_its_successors() -> Result {
        let mut from = queue_of(&[1, 2])?;
        let mut to = Fifo::new();
        to.push(from.pop().ok_or(ENOENT)?);
        assert!(to.iter().eq(&[1]));
        assert!(from.iter().eq(&[2]));
        Ok(())
    }

    #[test]
    fn dropping_the_queue_drops_each_value_once() -> Result {
        let drops = Count::new()?;
        let mut queue = Fifo::new();
        for _ in 0..3 {
            queue.push(Node::new(CountsDrop(drops.clone()), GFP_KERNEL)?);
        }
        assert_eq!(drops.get(), 0);
        drop(queue);
        assert_eq!(drops.get(), 3);
        Ok(())
    }

    #[test]
    fn the_foreign_pointer_points_at_the_value() -> Result {
        let node = Node::new(7u8, GFP_KERNEL)?;
        let value = core::ptr::from_ref::<u8>(&node);
        let foreign = node.into_foreign();
        assert_eq!(foreign.addr(), value.addr());
        // SAFETY: `foreign` is from `into_foreign`, and is taken back once.
        assert_eq!(*unsafe { Node::<u8>::from_foreign(foreign) }, 7);
        Ok(())
    }
}
