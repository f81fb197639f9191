// SPDX-License-Identifier: GPL-2.0

//! Numeric sysctls under `net`. Those of [`Registration`] are in the first network namespace, and
//! [`pernet`](crate::pernet) has one of each for every namespace.
//!
//! Wraps `struct ctl_table`. C header: `include/linux/sysctl.h`.

use crate::once::Once;
use core::ptr::{self, NonNull};
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};

/// A sysctl of the C type `unsigned long`. A write outside its range fails with `EINVAL`.
pub struct Ranged {
    name: &'static CStr,
    value: Atomic<usize>,
    min: usize,
    max: usize,
}

impl Ranged {
    /// Declares one.
    pub const fn new(name: &'static CStr, default: usize, min: usize, max: usize) -> Self {
        Self {
            name,
            value: Atomic::new(default),
            min,
            max,
        }
    }

    /// Its value.
    #[inline]
    pub fn get(&self) -> usize {
        self.value.read_once()
    }

    /// Sets it, for a default that is not a constant.
    pub fn set(&self, value: usize) {
        self.value.store(value.max(self.min).min(self.max), Relaxed);
    }
}

/// A sysctl of its own, which starts with the present value.
impl Clone for Ranged {
    fn clone(&self) -> Self {
        Self::new(self.name, self.get(), self.min, self.max)
    }
}

/// A sysctl of the C type `int`, on unless it is 0.
pub struct Switch {
    name: &'static CStr,
    value: Atomic<i32>,
}

impl Switch {
    /// Declares one.
    pub const fn new(name: &'static CStr, default: bool) -> Self {
        Self {
            name,
            value: Atomic::new(default as i32),
        }
    }

    /// Its value.
    pub fn is_on(&self) -> bool {
        self.value.load(Relaxed) != 0
    }
}

/// Registered sysctls, of mode 0644. Dropping it removes them.
///
/// # Invariants
///
/// `header` is the registration of the buffer of `_table`, and only this value unregisters it.
/// Without `CONFIG_SYSCTL` it is `None`.
#[doc(alias("register_net_sysctl", "ctl_table_header"))]
pub struct Registration {
    header: Option<NonNull<sys::ctl_table_header>>,
    _table: KVec<sys::ctl_table>,
}

// SAFETY: Any thread may unregister a table, and the table points only at values that are `Sync`.
unsafe impl Send for Registration {}
// SAFETY: `&Registration` gives access to nothing.
unsafe impl Sync for Registration {}

impl Registration {
    /// Registers them in a directory such as `net/rds/ib`.
    pub fn new(
        directory: &CStr,
        ranged: &[&'static Ranged],
        switches: &[&'static Switch],
    ) -> Result<Self> {
        let ranged = ranged.iter().copied();
        // SAFETY: The namespace and the sysctls are static.
        unsafe { Self::in_net(&raw mut sys::init_net, directory, ranged, switches) }
    }

    /// # Safety
    ///
    /// `net` has its sysctls, and each of `ranged` stays valid, until the result is dropped.
    pub(crate) unsafe fn in_net<'a>(
        net: *mut sys::net,
        directory: &CStr,
        ranged: impl Iterator<Item = &'a Ranged>,
        switches: &[&'static Switch],
    ) -> Result<Self> {
        let entry = |name: &CStr, data: *mut c_void, len: usize| sys::ctl_table {
            procname: name.as_char_ptr(),
            data,
            maxlen: len as c_int,
            mode: 0o644,
            ..pin_init::zeroed()
        };
        let mut table = KVec::with_capacity(ranged.size_hint().0 + switches.len(), GFP_KERNEL)?;
        for sysctl in ranged {
            let mut entry = entry(
                sysctl.name,
                sysctl.value.as_ptr().cast(),
                size_of::<usize>(),
            );
            entry.proc_handler = Some(sys::proc_doulongvec_minmax);
            entry.extra1 = ptr::from_ref(&sysctl.min).cast_mut().cast();
            entry.extra2 = ptr::from_ref(&sysctl.max).cast_mut().cast();
            table.push(entry, GFP_KERNEL)?;
        }
        for sysctl in switches {
            let mut entry = entry(sysctl.name, sysctl.value.as_ptr().cast(), size_of::<i32>());
            entry.proc_handler = Some(sys::proc_dointvec);
            table.push(entry, GFP_KERNEL)?;
        }
        let directory = directory.as_char_ptr();
        // SAFETY: `net`, the buffer of `table` and what its entries point at live until it is
        // unregistered (caller's guarantee). Those have the types that their handlers expect, and
        // the handlers only read `min` and `max`.
        let header =
            unsafe { sys::ulp_register_net_sysctl(net, directory, table.as_ptr(), table.len()) };
        if header.is_null() && cfg!(CONFIG_SYSCTL) {
            return Err(ENOMEM);
        }
        // INVARIANT: Moving `table` does not move its buffer.
        Ok(Self {
            header: NonNull::new(header),
            _table: table,
        })
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Some(header) = self.header {
            // SAFETY: Only this value unregisters `header` (type invariant).
            unsafe { sys::ulp_unregister_net_sysctl(header.as_ptr()) };
        }
    }
}
