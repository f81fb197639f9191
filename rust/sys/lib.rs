// SPDX-License-Identifier: GPL-2.0

//! Raw bindings: the kernel's own, and those of RDMA and of our C shims.

mod address;

pub use address::RawAddress;
pub use generated::*;

#[allow(warnings, missing_docs, unreachable_pub, unsafe_op_in_unsafe_fn)]
#[allow(clippy::all, clippy::pedantic, clippy::restriction)]
mod generated {
    pub use kernel::bindings::*;
    use kernel::ffi;

    include!(concat!(env!("RDMA_ULP_OBJ"), "/rust/sys/generated.rs"));
}
