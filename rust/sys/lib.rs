// SPDX-License-Identifier: GPL-2.0

//! Raw bindings: the kernel's own, and those for RDMA, RDS and our C shims.

#![allow(
    warnings,
    missing_docs,
    clippy::all,
    clippy::pedantic,
    clippy::restriction
)]
#![allow(unreachable_pub, unsafe_op_in_unsafe_fn)]

pub use kernel::bindings::*;
use kernel::ffi;

include!(env!("SYS_GENERATED"));
