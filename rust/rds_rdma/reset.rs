// SPDX-License-Identifier: GPL-2.0

//! Drops connections at an operator's request.

use crate::data_path::DataTransport;
use crate::reason::Cause;
use crate::transport::{Handle, Path, Rdma};
use kernel::prelude::*;

/// Drops those that `is_chosen`, and waits for their workers. Returns how many there were.
pub(crate) fn reset(transport: &Handle, is_chosen: impl Fn(&Path) -> bool) -> Result<usize> {
    let mut chosen = transport.paths()?;
    chosen.retain(|path| is_chosen(path));
    // Mark all before waking any. Otherwise one half of a loopback connection would report the
    // other half's disconnect as its reason.
    for path in &chosen {
        Rdma::data_path(path).failure().note(Cause::Reset.into());
    }
    for path in &chosen {
        path.wake_and_wait();
    }
    Ok(chosen.len())
}
