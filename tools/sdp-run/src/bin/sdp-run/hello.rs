// SPDX-License-Identifier: GPL-2.0

//! How `sdp-run` finds a supervisor that it is already under. A task can have only one.
//!
//! A hello is a `listen` on a number that is no descriptor, so with no supervisor it fails.

use crate::ffi;
use libc::c_int;

#[derive(Clone, Copy, PartialEq)]
pub enum Hello {
    /// The caller is about to execute a program that bypasses the library.
    Launch = -0x5d9_0001,
    /// The caller is an inner `sdp-run`, whose programs have settings of their own.
    Nested = -0x5d9_0002,
}

impl Hello {
    /// Returns the pid of the supervisor's keeper, or 0 if that is in another pid namespace.
    pub fn send(self) -> Option<c_int> {
        ffi::listen(self as c_int, 0).ok()
    }

    pub fn from_descriptor(fd: c_int) -> Option<Self> {
        let all = [Self::Launch, Self::Nested];
        all.into_iter().find(|&it| it as c_int == fd)
    }
}
