// SPDX-License-Identifier: GPL-2.0

//! What the benchmark of stream sockets needs beyond `socket2`.

use crate::checked;
use libc::c_int;
use std::io;
use std::os::fd::{AsFd, AsRawFd};

/// Reads an option that is plain data. What the socket does not fill is zero.
pub fn option<const N: usize>(socket: impl AsFd, level: c_int, name: c_int) -> io::Result<[u8; N]> {
    let (mut value, mut size) = ([0; N], N as libc::socklen_t);
    let (fd, start) = (socket.as_fd().as_raw_fd(), value.as_mut_ptr().cast());
    // SAFETY: `start` points at `size` writable bytes.
    checked(unsafe { libc::getsockopt(fd, level, name, start, &mut size) })?;
    Ok(value)
}
