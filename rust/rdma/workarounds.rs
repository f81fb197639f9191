// SPDX-License-Identifier: GPL-2.0

//! The code that only a workaround for a driver's bug needs. [`crate::quirks`] has the table.

pub(crate) mod connect_thread;
pub(crate) mod probe_mr;
pub(crate) mod rxe_teardown;
pub(crate) mod siw_listener;
