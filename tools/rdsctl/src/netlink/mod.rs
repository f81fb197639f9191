// SPDX-License-Identifier: GPL-2.0

//! Generic netlink: a client for any family, and the family of `rds_rdma`.

mod attributes;
mod family;
pub mod rds;

pub use attributes::Attributes;
pub use family::{errno, Family};
