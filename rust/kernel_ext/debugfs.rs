// SPDX-License-Identifier: GPL-2.0

//! Text files in debugfs that may stay open after their module is unloaded.
//!
//! `kernel::debugfs` puts a file's `file_operations` in the module that uses it, with no owner, and
//! debugfs reads them again when the file is closed. Here they are one table in `rdma_ulp.ko`,
//! which an open file holds. C header: `include/linux/debugfs.h`.

use core::fmt::{self, Formatter};
use core::ops::Deref;
use kernel::error::from_result;
use kernel::prelude::*;
use kernel::seq_file::SeqFile;
use kernel::sync::Arc;

/// Writes the whole text of a file.
pub type Show<T> = fn(&T, &mut Formatter<'_>) -> fmt::Result;

/// Takes the text of one `write`. More than 128 bytes, or anything but UTF-8, fails with `EINVAL`.
pub type Store<T> = fn(&T, &str) -> Result;

/// A file that only root may open. Its functions may sleep.
pub struct File<T> {
    name: &'static CStr,
    show: Option<Show<T>>,
    store: Option<Store<T>>,
}

impl<T> File<T> {
    /// One of mode 0400.
    pub fn read_only(name: &'static CStr, show: Show<T>) -> Self {
        Self {
            name,
            show: Some(show),
            store: None,
        }
    }

    /// One of mode 0200.
    pub fn write_only(name: &'static CStr, store: Store<T>) -> Self {
        Self {
            name,
            show: None,
            store: Some(store),
        }
    }

    /// One of mode 0600.
    pub fn read_write(name: &'static CStr, show: Show<T>, store: Store<T>) -> Self {
        Self {
            name,
            show: Some(show),
            store: Some(store),
        }
    }
}

/// What an inode points at. A pointer to it is also one to `callbacks`.
#[repr(C)]
struct Entry<T> {
    callbacks: sys::ulp_debugfs_callbacks,
    file: File<T>,
    data: Arc<T>,
}

impl<T> Entry<T> {
    /// # Safety
    ///
    /// `entry` is a live `Entry<T>`, and `out` a `seq_file` that only this call writes.
    unsafe extern "C" fn show(entry: *const c_void, out: *mut sys::seq_file) -> c_int {
        // SAFETY: The caller guarantees that `entry` is live.
        let entry = unsafe { &*entry.cast::<Self>() };
        // SAFETY: The caller guarantees that only this call writes `out`.
        let out = unsafe { SeqFile::from_raw(out) };
        from_result(|| {
            let show = entry.file.show.ok_or(EINVAL)?;
            let text = Shown(show, &*entry.data);
            kernel::seq_print!(out, "{}", text);
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// `entry` is a live `Entry<T>`, and `text` is `len` bytes that do not change during the call.
    unsafe extern "C" fn store(entry: *const c_void, text: *const c_char, len: usize) -> c_int {
        // SAFETY: The caller guarantees that `entry` is live.
        let entry = unsafe { &*entry.cast::<Self>() };
        // SAFETY: The caller guarantees that `text` has `len` readable bytes.
        let text = unsafe { core::slice::from_raw_parts(text, len) };
        from_result(|| {
            let store = entry.file.store.ok_or(EINVAL)?;
            store(&entry.data, core::str::from_utf8(text)?).map(|()| 0)
        })
    }
}

struct Shown<'a, T>(Show<T>, &'a T);

impl<T> kernel::fmt::Display for Shown<'_, T> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        (self.0)(self.1, f)
    }
}

/// A directory at the top of debugfs, whose files share a `T`. Dropping it removes them, and sleeps
/// until their functions have returned. A file that is still open then fails with `EIO`.
///
/// # Invariants
///
/// `dentry` is from `ulp_debugfs_create_dir`, and only this value removes it. Its files point into
/// the buffer of `_entries`, which does not move or change.
pub struct Directory<T> {
    dentry: *mut sys::dentry,
    _entries: KVec<Entry<T>>,
    data: Arc<T>,
}

// SAFETY: Any thread may remove a dentry, and `T` may be dropped on any.
unsafe impl<T: Send + Sync> Send for Directory<T> {}
// SAFETY: `&Directory<T>` gives only `&T`.
unsafe impl<T: Sync> Sync for Directory<T> {}

impl<T: Send + Sync + 'static> Directory<T> {
    /// Creates the directory and its files. As in C, a failure of debugfs itself is no error.
    pub fn new<const N: usize>(name: &CStr, data: T, files: [File<T>; N]) -> Result<Self> {
        let data = Arc::new(data, GFP_KERNEL)?;
        let mut entries = KVec::with_capacity(N, GFP_KERNEL)?;
        for file in files {
            let callbacks = sys::ulp_debugfs_callbacks {
                show: Some(Entry::<T>::show),
                store: Some(Entry::<T>::store),
            };
            let entry = Entry {
                callbacks,
                file,
                data: data.clone(),
            };
            entries.push(entry, GFP_KERNEL)?;
        }
        // SAFETY: `name` is a C string, which is copied.
        let dentry = unsafe { sys::ulp_debugfs_create_dir(name.as_char_ptr()) };
        for entry in &entries {
            let mode = entry.file.show.map_or(0, |_| 0o400) | entry.file.store.map_or(0, |_| 0o200);
            let name = entry.file.name.as_char_ptr();
            let entry = core::ptr::from_ref(entry);
            // SAFETY: `entry` starts with its callbacks, and lives until `dentry` is removed. They
            // may run on any thread, since `T` is `Sync`.
            unsafe { sys::ulp_debugfs_create_file(name, mode, dentry, entry.cast()) };
        }
        // INVARIANT: Moving `entries` does not move its buffer.
        Ok(Self {
            dentry,
            _entries: entries,
            data,
        })
    }
}

impl<T> Deref for Directory<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.data
    }
}

impl<T> Drop for Directory<T> {
    fn drop(&mut self) {
        // SAFETY: `dentry` is ours to remove (type invariant). After that no callback runs.
        unsafe { sys::ulp_debugfs_remove(self.dentry) };
    }
}
