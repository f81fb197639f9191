// SPDX-License-Identifier: GPL-2.0

//! The dump of limits and pools.

use crate::data_path::DataTransport;
use crate::link::LinkTransport;
use crate::mr_pool::MrPool;
use crate::netlink_uapi::attribute;
use crate::settings;
use crate::transport::{Handle, Rdma};
use core::cell::RefCell;
use kernel::prelude::*;
use kernel::str::CString;
use kernel::sync::SetOnce;
use kernel_ext::netlink::{Dump, Message, Request};

struct Usage {
    name: &'static str,
    /// A copy of its name, since a user's open dump must not hold up the device's removal.
    device: Option<CString>,
    used: usize,
    limit: usize,
}

pub(super) fn dump(transport: &SetOnce<Handle>, _: &Request<'_>) -> Result<Dump<SetOnce<Handle>>> {
    let entries = match transport.as_ref() {
        Some(transport) => collect(transport)?,
        None => KVVec::new(),
    };
    Dump::of(entries, put_usage)
}

fn collect(transport: &Rdma) -> Result<KVVec<Usage>> {
    let entries = RefCell::new(KVVec::new());
    let add = |(name, used, limit), device| -> Result {
        let usage = Usage {
            name,
            device,
            used,
            limit,
        };
        Ok(entries.borrow_mut().push(usage, GFP_KERNEL_ACCOUNT)?)
    };
    let memory = transport.recv_memory().used();
    add(("recv_memory", memory, settings::receive_memory()), None)?;
    let (taken, slots) = transport.connect_slots().usage();
    add(("connect_slots", taken, slots), None)?;
    for usage in transport.peer_limit().usage() {
        add(usage, None)?;
    }

    let add_pools = |pool: &MrPool| -> Result {
        let Some(device) = pool.device() else {
            return Ok(());
        };
        for usage in pool.usage() {
            add(
                usage,
                Some(CString::try_from_fmt(fmt!("{}", device.name()))?),
            )?;
        }
        Ok(())
    };
    match transport
        .devices()
        .find_map(|device| add_pools(device.mr_pool()).err())
    {
        Some(error) => Err(error),
        None => Ok(entries.into_inner()),
    }
}

fn put_usage(usage: &Usage, message: &mut Message<'_>) -> Result {
    message.put_str(attribute::NAME, usage.name)?;
    if let Some(device) = &usage.device {
        message.put_bytes(attribute::DEVICE, device.to_bytes_with_nul())?;
    }
    message.put_u64(attribute::USED, usage.used as u64)?;
    message.put_u64(attribute::LIMIT, usage.limit as u64)
}
