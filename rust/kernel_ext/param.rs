// SPDX-License-Identifier: GPL-2.0

//! Module parameters that show in sysfs. Those of `module!` do not show there.
//!
//! Wraps `struct kernel_param`. C header: `include/linux/moduleparam.h`.

use core::fmt::Write;
use core::net::Ipv4Addr;
use core::ptr;
use kernel::prelude::*;
use kernel::str::{kstrtobool_bytes, parse_int::ParseInt, BStr, Formatter};
use kernel::sync::atomic::{Atomic, Relaxed};

/// The longest text of a value, with its newline.
const MAX_TEXT_LEN: usize = 64;

/// A type that a parameter can have. It is stored in 32 bits.
pub trait Value: Sized + 'static {
    /// The type's name for `modinfo`.
    const TYPE: &'static str;
    /// Reads the user's text as the stored form.
    fn parse(text: &[u8]) -> Result<u32>;
    /// Writes the stored form as text.
    fn show(stored: u32, out: &mut dyn Write) -> core::fmt::Result;
    /// Converts the stored form.
    fn from_stored(stored: u32) -> Self;
}

impl Value for i32 {
    const TYPE: &'static str = "int";

    fn parse(text: &[u8]) -> Result<u32> {
        Ok(<i32 as ParseInt>::from_str(BStr::from_bytes(text))? as u32)
    }

    fn show(stored: u32, out: &mut dyn Write) -> core::fmt::Result {
        write!(out, "{}", stored as i32)
    }

    fn from_stored(stored: u32) -> Self {
        stored as i32
    }
}

impl Value for u32 {
    const TYPE: &'static str = "uint";

    fn parse(text: &[u8]) -> Result<u32> {
        <u32 as ParseInt>::from_str(BStr::from_bytes(text))
    }

    fn show(stored: u32, out: &mut dyn Write) -> core::fmt::Result {
        write!(out, "{stored}")
    }

    fn from_stored(stored: u32) -> Self {
        stored
    }
}

impl Value for bool {
    const TYPE: &'static str = "bool";

    fn parse(text: &[u8]) -> Result<u32> {
        // A bare name means yes.
        Ok((text.is_empty() || kstrtobool_bytes(text)?).into())
    }

    fn show(stored: u32, out: &mut dyn Write) -> core::fmt::Result {
        u32::show(stored, out)
    }

    fn from_stored(stored: u32) -> Self {
        stored != 0
    }
}

impl Value for Ipv4Addr {
    const TYPE: &'static str = "IPv4 address";

    fn parse(text: &[u8]) -> Result<u32> {
        let address = core::str::from_utf8(text)
            .ok()
            .and_then(|text| text.parse().ok());
        address.map(Self::to_bits).ok_or(EINVAL)
    }

    fn show(stored: u32, out: &mut dyn Write) -> core::fmt::Result {
        write!(out, "{}", Self::from_bits(stored))
    }

    fn from_stored(stored: u32) -> Self {
        Self::from_bits(stored)
    }
}

/// A parameter, declared by [`sysfs_param`](crate::sysfs_param).
#[doc(alias("module_param", "kernel_param"))]
#[repr(transparent)]
pub struct Param<T>(Atomic<u32>, core::marker::PhantomData<fn() -> T>);

impl<T: Value> Param<T> {
    const OPS: sys::kernel_param_ops = sys::kernel_param_ops {
        flags: sys::KERNEL_PARAM_OPS_FL_NOARG,
        set: Some(Self::set),
        get: Some(Self::show),
        free: None,
    };

    /// Its value.
    pub fn get(&self) -> T {
        T::from_stored(self.0.load(Relaxed))
    }

    #[doc(hidden)]
    pub const fn new(stored: u32) -> Self {
        Self(Atomic::new(stored), core::marker::PhantomData)
    }

    #[doc(hidden)]
    pub const fn entry(
        &'static self,
        name: &'static str,
        module: &'static ThisModule,
        mode: u16,
    ) -> Entry {
        assert!(matches!(name.as_bytes().last(), Some(0)));
        Entry(sys::kernel_param {
            name: name.as_ptr(),
            mod_: module.as_ptr(),
            ops: &Self::OPS,
            perm: mode,
            level: -1,
            flags: 0,
            __bindgen_anon_1: sys::kernel_param__bindgen_ty_1 {
                arg: ptr::from_ref(self).cast_mut().cast(),
            },
        })
    }

    /// # Safety
    ///
    /// `entry` was made by [`Param::entry`] for this `T`.
    unsafe fn of(entry: *const sys::kernel_param) -> &'static Self {
        // SAFETY: `Param::entry` has set `arg` to a static `Self`.
        unsafe { &*(*entry).__bindgen_anon_1.arg.cast() }
    }

    /// # Safety
    ///
    /// `entry` is from [`Param::entry`] for this `T`, and `text` is null or a C string.
    unsafe extern "C" fn set(text: *const c_char, entry: *const sys::kernel_param) -> c_int {
        // The kernel passes null for a name without a value.
        let text = if text.is_null() {
            c""
        } else {
            // SAFETY: The caller guarantees that `text` is a C string if it is not null.
            unsafe { CStr::from_char_ptr(text) }
        };
        // A write to sysfs ends in a newline, as a rule.
        match T::parse(text.to_bytes().trim_ascii()) {
            Ok(stored) => {
                // SAFETY: The caller guarantees that `entry` is from `Param::entry` for this `T`.
                unsafe { Self::of(entry) }.0.store(stored, Relaxed);
                0
            }
            Err(error) => error.to_errno(),
        }
    }

    /// # Safety
    ///
    /// `entry` is from [`Param::entry`] for this `T`, and `page` is a writable page.
    unsafe extern "C" fn show(page: *mut c_char, entry: *const sys::kernel_param) -> c_int {
        // SAFETY: The caller guarantees that `entry` is from `Param::entry` for this `T`.
        let stored = unsafe { Self::of(entry) }.0.load(Relaxed);
        let mut text = [0; MAX_TEXT_LEN];
        let mut out = Formatter::new(&mut text);
        if T::show(stored, &mut out).is_err() || out.write_char('\n').is_err() {
            return EOVERFLOW.to_errno();
        }
        let len = out.bytes_written();
        // SAFETY: The last write succeeded, so `len` is within `text`, which is smaller than
        // `page`.
        unsafe { ptr::copy_nonoverlapping(text.as_ptr(), page, len) };
        len as c_int
    }
}

#[doc(hidden)]
#[repr(transparent)]
pub struct Entry(sys::kernel_param);

// SAFETY: An `Entry` is never written, and what it points at is static and `Sync`.
unsafe impl Sync for Entry {}

/// Joins `parts` into a record for `modinfo`, which is `N` bytes with its terminator.
#[doc(hidden)]
#[expect(clippy::indexing_slicing, reason = "it runs at compile time")]
pub const fn record<const N: usize>(parts: [&str; 2]) -> [u8; N] {
    let (head, tail) = (parts[0].as_bytes(), parts[1].as_bytes());
    let mut bytes = [0; N];
    let mut at = 0;
    while at + 1 < N {
        bytes[at] = if at < head.len() {
            head[at]
        } else {
            tail[at - head.len()]
        };
        at += 1;
    }
    bytes
}

/// Declares a parameter of the module `$module`, whose type in `module!` is `$owner`.
/// The default is given in the stored form of its [`Value`]. Root can change one that is followed
/// by `writable`, at any time.
#[macro_export]
macro_rules! sysfs_param {
    ($owner:ty, $module:literal, $(
        $visibility:vis static $static:ident: $type:ty = ($name:literal, $default:expr, $about:literal) $($writable:ident)?;
    )*) => {$(
        #[doc = $about]
        $visibility static $static: $crate::param::Param<$type> =
            $crate::param::Param::new($default);

        const _: () = {
            #[link_section = "__param"]
            #[used(compiler)]
            static ENTRY: $crate::param::Entry = $static.entry(
                if cfg!(MODULE) { concat!($name, "\0") } else { concat!($module, ".", $name, "\0") },
                ::kernel::module::this_module::<$owner>(),
                $crate::sysfs_param!(@mode $($writable)?),
            );
            $crate::sysfs_param!(@info concat!("parm=", $name, ":"), $about);
            $crate::sysfs_param!(@info concat!("parmtype=", $name, ":"),
                <$type as $crate::param::Value>::TYPE);
        };
    )*};
    (@mode) => { 0o444 };
    (@mode writable) => { 0o644 };
    (@info $head:expr, $tail:expr) => {
        #[cfg(MODULE)]
        const _: () = {
            #[link_section = ".modinfo"]
            #[used(compiler)]
            static INFO: [u8; $head.len() + $tail.len() + 1] = $crate::param::record([$head, $tail]);
        };
    };
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kunit_tests(ext_param)]
mod tests {
    use super::*;

    /// Shows as that many letters.
    struct Long;

    impl Value for Long {
        const TYPE: &'static str = "long text";

        fn parse(text: &[u8]) -> Result<u32> {
            u32::parse(text)
        }

        fn show(stored: u32, out: &mut dyn Write) -> core::fmt::Result {
            (0..stored).try_for_each(|_| out.write_char('x'))
        }

        fn from_stored(_: u32) -> Self {
            Self
        }
    }

    // SAFETY: Built-in code has a null module, and these entries are never given to the kernel.
    static NO_MODULE: ThisModule = unsafe { ThisModule::from_ptr(ptr::null_mut()) };

    fn set<T: Value>(param: &'static Param<T>, text: Option<&CStr>) -> Result {
        let entry = param.entry("test\0", &NO_MODULE, 0o444);
        let text = text.map_or(ptr::null(), |text| text.as_char_ptr());
        // SAFETY: `entry` is for this `T`, and `text` is null or a C string.
        kernel::error::to_result(unsafe { Param::<T>::set(text, &entry.0) })
    }

    fn show<T: Value>(param: &'static Param<T>) -> Result<KVec<u8>> {
        let entry = param.entry("test\0", &NO_MODULE, 0o444);
        let mut page = KVec::from_elem(0, kernel::page::PAGE_SIZE, GFP_KERNEL)?;
        // SAFETY: `entry` is for this `T`, and `page` is a page.
        let len = unsafe { Param::<T>::show(page.as_mut_ptr(), &entry.0) };
        kernel::error::to_result(len)?;
        page.truncate(len as usize);
        Ok(page)
    }

    #[test]
    fn what_is_set_is_shown_and_bad_text_changes_nothing() -> Result {
        static NUMBER: Param<i32> = Param::new(0);
        set(&NUMBER, Some(c"-12"))?;
        assert_eq!(set(&NUMBER, Some(c"2147483648")), Err(EINVAL));
        assert_eq!(set(&NUMBER, None), Err(EINVAL));
        assert_eq!(NUMBER.get(), -12);
        assert_eq!(show(&NUMBER)?.as_slice(), b"-12\n");

        static ADDRESS: Param<Ipv4Addr> = Param::new(0);
        set(&ADDRESS, Some(c"10.1.2.3"))?;
        assert_eq!(set(&ADDRESS, Some(c"10.1.2")), Err(EINVAL));
        assert_eq!(show(&ADDRESS)?.as_slice(), b"10.1.2.3\n");
        Ok(())
    }

    #[test]
    fn a_flag_without_a_value_is_on() -> Result {
        static FLAG: Param<bool> = Param::new(0);
        set(&FLAG, None)?;
        assert!(FLAG.get());
        set(&FLAG, Some(c"n"))?;
        assert!(!FLAG.get());
        Ok(())
    }

    #[test]
    fn text_that_does_not_fit_is_an_error() -> Result {
        static FITS: Param<Long> = Param::new(MAX_TEXT_LEN as u32 - 1);
        static TOO_LONG: Param<Long> = Param::new(MAX_TEXT_LEN as u32);
        assert_eq!(show(&FITS)?.len(), MAX_TEXT_LEN);
        assert_eq!(show(&TOO_LONG).err(), Some(EOVERFLOW));
        Ok(())
    }
}
