// SPDX-License-Identifier: GPL-2.0

//! Lets the kernel empty a cache when memory is short. Wraps `struct shrinker`.
//!
//! C header: [`include/linux/shrinker.h`](srctree/include/linux/shrinker.h)

use kernel::prelude::*;
use kernel::sync::Arc;

/// `SHRINK_STOP`.
const STOP: c_ulong = c_ulong::MAX;

/// A cache. The calls come from reclaim, so they must not allocate, nor wait for anything that does.
pub trait Shrink: Send + Sync + 'static {
    /// How many objects it could free.
    fn count(&self) -> usize;
    /// Frees about `count` objects, and returns how many.
    fn scan(&self, count: usize) -> usize;
}

/// A registered shrinker. Dropping it sleeps.
///
/// # Invariants
///
/// `raw` is registered, and only this value frees it. Its `private_data` is `_cache`.
pub struct Shrinker<T: Shrink> {
    raw: *mut sys::shrinker,
    _cache: Arc<T>,
}

// SAFETY: `shrinker_free()` may be called from any thread, and `T` is `Send` and `Sync`.
unsafe impl<T: Shrink> Send for Shrinker<T> {}
// SAFETY: `&Shrinker` has no methods.
unsafe impl<T: Shrink> Sync for Shrinker<T> {}

impl<T: Shrink> Shrinker<T> {
    /// It sleeps.
    pub fn new(name: &CStr, cache: Arc<T>) -> Result<Self> {
        // SAFETY: The format takes one string, and `name` is copied during the call.
        let raw = unsafe { sys::shrinker_alloc(0, c"%s".as_char_ptr(), name.as_char_ptr()) };
        if raw.is_null() {
            return Err(ENOMEM);
        }
        // SAFETY: `raw` is new, so nothing else uses it. The result keeps `cache` for the callbacks.
        unsafe {
            (*raw).count_objects = Some(Self::count_objects);
            (*raw).scan_objects = Some(Self::scan_objects);
            // Its objects cost no I/O to make again.
            (*raw).seeks = 0;
            (*raw).private_data = Arc::as_ptr(&cache).cast_mut().cast();
            sys::shrinker_register(raw);
        }
        // INVARIANT: `raw` has just been registered, with `cache`.
        Ok(Self { raw, _cache: cache })
    }

    /// # Safety
    ///
    /// `raw` is that of a `Self`.
    unsafe extern "C" fn count_objects(
        raw: *mut sys::shrinker,
        _: *mut sys::shrink_control,
    ) -> c_ulong {
        // SAFETY: `private_data` is a `T` (type invariant), which is kept until the last call ends.
        unsafe { &*(*raw).private_data.cast::<T>() }.count()
    }

    /// # Safety
    ///
    /// `raw` is that of a `Self`, and `control` is readable.
    unsafe extern "C" fn scan_objects(
        raw: *mut sys::shrinker,
        control: *mut sys::shrink_control,
    ) -> c_ulong {
        // SAFETY: `private_data` is a `T` (type invariant), which is kept until the last call ends.
        let (cache, count) = unsafe { (&*(*raw).private_data.cast::<T>(), (*control).nr_to_scan) };
        match cache.scan(count) {
            0 => STOP,
            freed => freed,
        }
    }
}

impl<T: Shrink> Drop for Shrinker<T> {
    fn drop(&mut self) {
        // SAFETY: Only this value frees `self.raw` (type invariant). That waits for the callbacks.
        unsafe { sys::shrinker_free(self.raw) };
    }
}
