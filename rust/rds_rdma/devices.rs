// SPDX-License-Identifier: GPL-2.0

//! The RDMA devices that are present, and what the transport keeps for each.
//!
//! All of it is generic over a [`Member`], the handle of a connection, since connections hold their
//! device and the device holds them.

mod connection_set;
mod device;
mod list;

pub(crate) use connection_set::Member;
pub(crate) use device::RdsDevice;
pub(crate) use list::DeviceList;
