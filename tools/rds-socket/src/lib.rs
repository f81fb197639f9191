// SPDX-License-Identifier: GPL-2.0

//! A safe binding of Linux's `AF_RDS` sockets, after `include/uapi/linux/rds.h`.

pub mod info;
pub mod rdma;
mod socket;

pub use socket::{Socket, Transport};

const SOL_RDS: libc::c_int = 276;

/// The most that one message, or one registered region, can hold.
pub const MAX_MESSAGE: usize = 1 << 20;

/// Turns the return value of a system call into a length or the error in `errno`.
fn checked(result: impl TryInto<usize>) -> std::io::Result<usize> {
    result
        .try_into()
        .map_err(|_| std::io::Error::last_os_error())
}
