// SPDX-License-Identifier: GPL-2.0

//! Socket options that are plain data.

#![allow(unsafe_code)]

use libc::{c_int, socklen_t};
use std::io;
use std::os::fd::{AsFd, AsRawFd};

fn checked(result: c_int) -> io::Result<()> {
    if result == -1 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}

/// What the socket does not fill is zero.
pub fn option<const N: usize>(socket: impl AsFd, level: c_int, name: c_int) -> io::Result<[u8; N]> {
    let (mut value, mut size) = ([0; N], N as socklen_t);
    let (fd, start) = (socket.as_fd().as_raw_fd(), value.as_mut_ptr().cast());
    // SAFETY: `start` points at `size` writable bytes.
    checked(unsafe { libc::getsockopt(fd, level, name, start, &mut size) })?;
    Ok(value)
}

pub fn set_option(socket: impl AsFd, level: c_int, name: c_int, value: &[u8]) -> io::Result<()> {
    let (start, size) = (value.as_ptr().cast(), value.len() as socklen_t);
    // SAFETY: `start` points at `size` readable bytes.
    checked(unsafe { libc::setsockopt(socket.as_fd().as_raw_fd(), level, name, start, size) })
}
