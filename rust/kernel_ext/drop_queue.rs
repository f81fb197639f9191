// SPDX-License-Identifier: GPL-2.0

//! Makes a value whose drop sleeps safe to drop in any context.

use crate::owner::{Owner, Ref};
use core::mem::ManuallyDrop;
use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;
use kernel::prelude::*;
use kernel::types::Opaque;

/// A workqueue that drops values. It is held by an [`Owner`], whose drop waits for every
/// [`Deferred`] made from it; a module's code is thus not unloaded under one.
///
/// # Invariants
///
/// The pointer is a workqueue that only this value destroys.
pub struct DropQueue(NonNull<sys::workqueue_struct>);

// SAFETY: Any thread may use or destroy a workqueue.
unsafe impl Send for DropQueue {}
// SAFETY: As for `Send`.
unsafe impl Sync for DropQueue {}

impl DropQueue {
    /// Makes one.
    pub fn new(name: &CStr) -> Result<Owner<Self>> {
        // SAFETY: The name is a C string, which is copied.
        let queue = unsafe { sys::ulp_alloc_workqueue(name.as_char_ptr()) };
        Owner::new::<Error>(Ok(Self(NonNull::new(queue).ok_or(ENOMEM)?)), GFP_KERNEL)
    }
}

impl Drop for DropQueue {
    fn drop(&mut self) {
        // SAFETY: By the invariant it is ours. This waits for work that is still returning.
        unsafe { sys::destroy_workqueue(self.0.as_ptr()) };
    }
}

#[repr(C)]
struct DropWork<T> {
    work: Opaque<sys::work_struct>,
    value: T,
    drop_queue: Ref<DropQueue>,
}

/// A box whose drop hands its value to a [`DropQueue`]. The value does not move until it is dropped
/// or taken out.
pub struct Deferred<T: Send + 'static>(ManuallyDrop<KBox<DropWork<T>>>);

// SAFETY: The work item is not touched until the drop, and the rest is `Send`.
unsafe impl<T: Send> Send for Deferred<T> {}
// SAFETY: A shared one gives only `&T`.
unsafe impl<T: Send + Sync> Sync for Deferred<T> {}

impl<T: Send + 'static> Deferred<T> {
    /// Boxes `value`. It may sleep, and drops the value if it fails.
    pub fn new(value: T, drop_queue: &Ref<DropQueue>) -> Result<Self> {
        let corpse = DropWork {
            work: Opaque::uninit(),
            value,
            drop_queue: drop_queue.clone(),
        };
        Ok(Self(ManuallyDrop::new(KBox::new(corpse, GFP_KERNEL)?)))
    }

    /// Takes the value out, for a caller that may sleep.
    pub fn into_inner(self) -> T {
        let mut this = ManuallyDrop::new(self);
        // SAFETY: `this` is not used again, nor dropped.
        KBox::into_inner(unsafe { ManuallyDrop::take(&mut this.0) }).value
    }

    /// # Safety
    ///
    /// `work` starts a leaked `KBox<DropWork<T>>`, which this call takes over.
    unsafe extern "C" fn reap(work: *mut sys::work_struct) {
        // SAFETY: `drop` queued the first field of a leaked box, once. A work item may free itself.
        drop(unsafe { KBox::from_raw(work.cast::<DropWork<T>>()) });
    }
}

impl<T: Send + 'static> Drop for Deferred<T> {
    fn drop(&mut self) {
        // The worker may drop the corpse's own hold before `queue_work_on` has returned.
        let drop_queue = self.0.drop_queue.clone();
        // SAFETY: The field is not used again.
        let corpse = KBox::into_raw(unsafe { ManuallyDrop::take(&mut self.0) });
        // SAFETY: The work item starts the leaked box, which `reap` takes over. The queue is held.
        unsafe {
            sys::ulp_init_work(corpse.cast(), Some(Self::reap));
            sys::queue_work_on(crate::job::ANY_CPU, drop_queue.0.as_ptr(), corpse.cast());
        }
    }
}

impl<T: Send + 'static> Deref for Deferred<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0.value
    }
}

impl<T: Send + 'static> DerefMut for Deferred<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0.value
    }
}
