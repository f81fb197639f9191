// SPDX-License-Identifier: GPL-2.0

//! The message of a send or a receive. Wraps `struct msghdr`. C header: `include/linux/socket.h`.

use crate::Flags;
use core::marker::PhantomData;
use kernel::iov::{IovIterDest, IovIterSource};
use kernel::prelude::*;

/// The result of a kernel function that returns a count or an errno.
#[inline]
pub(super) fn count(result: c_int) -> Result<usize> {
    usize::try_from(result).map_err(|_| Error::from_errno(result))
}

/// What a program sends.
///
/// # Invariants
///
/// `raw` is the message of a `sendmsg`, and only this value uses it during `'a`.
pub struct Outgoing<'a> {
    raw: *mut sys::msghdr,
    _call: PhantomData<&'a mut ()>,
}

impl<'a> Outgoing<'a> {
    /// # Safety
    ///
    /// `raw` is the message of a `sendmsg`, and nothing else uses it during `'a`.
    #[inline]
    pub(super) unsafe fn new(raw: *mut sys::msghdr) -> Self {
        // INVARIANT: The caller guarantees it.
        Self {
            raw,
            _call: PhantomData,
        }
    }

    #[inline]
    pub(super) fn raw(&self) -> *mut sys::msghdr {
        self.raw
    }

    /// Its flags.
    #[inline]
    pub fn flags(&self) -> Flags {
        // SAFETY: `raw` is valid (type invariant).
        Flags(unsafe { (*self.raw).msg_flags })
    }

    /// The bytes that have not been taken yet.
    #[inline]
    pub fn bytes(&mut self) -> &mut IovIterSource<'a> {
        // SAFETY: `msg_iter` is a source that only `self` uses (type invariant).
        unsafe { IovIterSource::from_raw(&raw mut (*self.raw).msg_iter) }
    }

    /// How many they are.
    #[inline]
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&mut self) -> usize {
        self.bytes().len()
    }

    #[inline]
    pub(super) fn may_need_tcp(&self) -> bool {
        // SAFETY: `raw` is valid (type invariant).
        let has_control = unsafe { (*self.raw).msg_controllen } != 0;
        has_control || self.flags().0 & (sys::MSG_ZEROCOPY | sys::MSG_FASTOPEN) != 0
    }

    /// Raises `SIGPIPE` unless the flags forbid that, and returns `EPIPE`.
    pub fn broken_pipe(&self) -> Error {
        self.flags().raise_sigpipe();
        EPIPE
    }
}

/// Where a program receives.
///
/// # Invariants
///
/// `raw` is the message of a `recvmsg`, and only this value uses it during `'a`. `control` is what
/// it had at first as the start and the length of its buffer for control messages.
pub struct Incoming<'a> {
    raw: *mut sys::msghdr,
    flags: Flags,
    control: (*mut c_void, usize),
    _call: PhantomData<&'a mut ()>,
}

impl<'a> Incoming<'a> {
    /// # Safety
    ///
    /// `raw` is the message of a `recvmsg`, and nothing else uses it during `'a`.
    #[inline]
    pub(super) unsafe fn new(raw: *mut sys::msghdr, flags: Flags) -> Self {
        // SAFETY: The caller guarantees that `raw` is valid. Its union is of two pointers.
        let control = unsafe { ((*raw).__bindgen_anon_1.msg_control, (*raw).msg_controllen) };
        // INVARIANT: The caller guarantees it.
        Self {
            raw,
            flags,
            control,
            _call: PhantomData,
        }
    }

    #[inline]
    pub(super) fn raw(&self) -> *mut sys::msghdr {
        self.raw
    }

    /// The call's flags.
    #[inline]
    pub fn flags(&self) -> Flags {
        self.flags
    }

    /// The part of the program's buffer that has not been filled yet.
    #[inline]
    pub fn buffer(&mut self) -> &mut IovIterDest<'a> {
        // SAFETY: `msg_iter` is a destination that only `self` uses (type invariant).
        unsafe { IovIterDest::from_raw(&raw mut (*self.raw).msg_iter) }
    }

    /// Its length.
    #[inline]
    pub fn room(&mut self) -> usize {
        self.buffer().len()
    }

    /// Forgets the control messages so far, so that a call in several steps gives each only once.
    #[inline]
    pub(super) fn rewind_control(&mut self) {
        // SAFETY: `raw` is valid, and gets its own buffer back (type invariant).
        unsafe {
            (*self.raw).__bindgen_anon_1.msg_control = self.control.0;
            (*self.raw).msg_controllen = self.control.1;
        }
    }

    /// Says how many bytes are left to read: to io_uring if that asks, and `as_cmsg` as `TCP_INQ` does.
    #[inline]
    pub fn report_unread(&mut self, unread: usize, as_cmsg: bool) {
        // SAFETY: `raw` is valid (type invariant).
        if as_cmsg || unsafe { (*self.raw).msg_get_inq() } {
            self.rewind_control();
            let unread = unread.try_into().unwrap_or(c_int::MAX);
            // SAFETY: `raw` is the message of a `recvmsg` (type invariant).
            unsafe { sys::ulp_tcp_report_unread(self.raw, unread, as_cmsg) };
        }
    }
}
