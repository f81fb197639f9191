// SPDX-License-Identifier: GPL-2.0

//! The arguments of `setsockopt` and `getsockopt` on a TCP socket.

use crate::OptionValue;
use core::marker::PhantomData;
use kernel::error::to_result;
use kernel::prelude::*;
use kernel::uaccess::{UserPtr, UserSlice};

/// What setting an option asks of a protocol that has bytes of the stream outside TCP's queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OptionKind {
    /// Nothing beforehand.
    Ordinary,
    /// They must be back in those queues first.
    NeedsQueues,
    /// `TCP_ULP`: the protocol must also be off the socket.
    OtherUlp,
}

/// A call of `setsockopt`.
///
/// # Invariants
///
/// The fields are the arguments of such a call on a TCP socket, which lasts for `'a`.
pub struct SetOption<'a> {
    socket: *mut sys::socket,
    level: c_int,
    name: c_int,
    start: sys::sockptr_t,
    len: c_uint,
    _call: PhantomData<&'a ()>,
}

impl SetOption<'_> {
    /// # Safety
    ///
    /// These are the arguments of a `setsockopt` on a TCP socket, which outlasts the result.
    pub(super) unsafe fn new(
        socket: *mut sys::socket,
        (level, name): (c_int, c_int),
        start: sys::sockptr_t,
        len: c_uint,
    ) -> Self {
        // INVARIANT: The caller guarantees it.
        Self {
            socket,
            level,
            name,
            start,
            len,
            _call: PhantomData,
        }
    }

    /// The option's level and name.
    pub fn id(&self) -> (u32, u32) {
        (self.level as u32, self.name as u32)
    }

    /// The value, as an `int`.
    pub fn int(&self) -> Result<i32> {
        // SAFETY: `start` and `len` are an option's value (type invariant).
        unsafe { OptionValue::new(self.start, self.len as usize) }.int()
    }

    /// What it asks for.
    pub fn kind(&self) -> OptionKind {
        // SAFETY: `start` and `len` are an option's value (type invariant).
        match unsafe { sys::ulp_tcp_option_kind(self.level, self.name, self.start, self.len) } {
            sys::ULP_TCP_NEEDS_QUEUES => OptionKind::NeedsQueues,
            sys::ULP_TCP_OTHER_ULP => OptionKind::OtherUlp,
            _ => OptionKind::Ordinary,
        }
    }

    /// For [`OptionKind::OtherUlp`]: fails as TCP would without the protocol, if that can be foreseen.
    pub fn try_other_ulp(&self) -> Result {
        // SAFETY: The arguments are those of the call (type invariant).
        to_result(unsafe { sys::ulp_tcp_try_other(self.socket, self.start, self.len) })
    }

    /// Takes the protocol off the socket for good. Its state is dropped some seconds after the
    /// socket's last `close`, and without [`Ulp::release`](super::Ulp::release).
    pub fn retire_ulp(&self) {
        // SAFETY: `socket` is a TCP socket that is not being released (type invariant).
        unsafe { sys::ulp_tcp_retire(self.socket) };
    }

    /// Has TCP carry it out.
    pub fn native(self) -> Result {
        let Self {
            socket,
            level,
            name,
            start,
            len,
            ..
        } = self;
        // SAFETY: The arguments are those of the call (type invariant).
        to_result(unsafe { sys::ulp_tcp_native_setsockopt(socket, level, name, start, len) })
    }
}

/// A call of `getsockopt`.
///
/// # Invariants
///
/// The fields are the arguments of such a call on a TCP socket, which lasts for `'a`.
pub struct GetOption<'a> {
    socket: *mut sys::socket,
    level: c_int,
    name: c_int,
    value: *mut c_char,
    len: *mut c_int,
    _call: PhantomData<&'a ()>,
}

impl GetOption<'_> {
    /// # Safety
    ///
    /// These are the arguments of a `getsockopt` on a TCP socket, which outlasts the result.
    pub(super) unsafe fn new(
        socket: *mut sys::socket,
        (level, name): (c_int, c_int),
        value: *mut c_char,
        len: *mut c_int,
    ) -> Self {
        // INVARIANT: The caller guarantees it.
        Self {
            socket,
            level,
            name,
            value,
            len,
            _call: PhantomData,
        }
    }

    /// The option's level and name.
    pub fn id(&self) -> (u32, u32) {
        (self.level as u32, self.name as u32)
    }

    /// Gives the program as many of `bytes` as it has room for.
    pub fn answer(self, bytes: &[u8]) -> Result {
        let len = UserSlice::new(UserPtr::from_ptr(self.len.cast()), size_of::<c_int>());
        let (mut given, mut taken) = len.reader_writer();
        let room = usize::try_from(given.read::<c_int>()?)?;
        let fitting = bytes.get(..room).unwrap_or(bytes);
        taken.write(&(fitting.len() as c_int))?;
        let value = UserSlice::new(UserPtr::from_ptr(self.value.cast()), fitting.len());
        value.writer().write_slice(fitting)
    }

    /// Has TCP carry it out.
    pub fn native(self) -> Result {
        // SAFETY: The arguments are those of the call (type invariant).
        to_result(unsafe {
            sys::sock_common_getsockopt(self.socket, self.level, self.name, self.value, self.len)
        })
    }
}
