// SPDX-License-Identifier: GPL-2.0

//! Fault injection, switches and object counts for the selftests.
//!
//! Without `CONFIG_RDMA_ULP_TEST` it all compiles to nothing. `docs/testing.md` describes the files
//! in debugfs.

pub(crate) mod arrival;
pub(crate) mod fault;
pub(crate) mod objects;

pub(crate) use fault::Step;
pub(crate) use objects::Object;
