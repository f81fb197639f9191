// SPDX-License-Identifier: GPL-2.0

//! Raw bindings: all of `sys`, and those of `net/rds/rds.h` and of the shims beside this file.

pub use generated::*;

#[allow(warnings, missing_docs, unreachable_pub, unsafe_op_in_unsafe_fn)]
#[allow(clippy::all, clippy::pedantic, clippy::restriction)]
mod generated {
    use kernel::ffi;
    pub use sys::*;

    include!(concat!(env!("RDMA_ULP_OBJ"), "/rust/rds/sys/generated.rs"));
}
