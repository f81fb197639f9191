// SPDX-License-Identifier: GPL-2.0

//! The generic netlink family `rds_rdma`. Like the transport, it is only in the first namespace.

mod connections;
mod usage;

use crate::events;
use crate::netlink_uapi::{attribute, command};
use crate::reset::reset;
use crate::transport::{Handle, Path};
use kernel::prelude::*;
use kernel::sync::SetOnce;
use kernel_ext::netlink::{Command, Family, Message, Policy, Registration, Request};

const RESET_POLICY: &[(u16, Policy)] = &[
    (attribute::LOCAL, Policy::Ip),
    (attribute::REMOTE, Policy::Ip),
    (attribute::TOS, Policy::U8),
];

static FAMILY: Family<SetOnce<Handle>> = Family {
    name: c"rds_rdma",
    version: 1,
    netnsok: false,
    commands: &[
        Command::dump(command::GET_CONNECTION, connections::dump),
        Command::dump(command::GET_USAGE, usage::dump),
        Command::doit(command::RESET, reset_chosen)
            .policy(RESET_POLICY)
            .admin(),
    ],
    group: Some(&events::GROUP),
};

pub(crate) struct Netlink(Registration<SetOnce<Handle>>);

impl Netlink {
    /// Its dumps are empty until [`Netlink::show`].
    pub(crate) fn new(module: &'static ThisModule) -> Result<Self> {
        Registration::new(module, &FAMILY, SetOnce::new()).map(Self)
    }

    pub(crate) fn show(&self, transport: Handle) {
        self.0.populate(transport);
    }
}

/// Each attribute narrows the choice. It fails with `ENOENT` if they leave no connection.
fn reset_chosen(transport: &SetOnce<Handle>, request: &Request<'_>, _: &mut Message<'_>) -> Result {
    let local = request.ip(attribute::LOCAL)?.map(|ip| ip.to_canonical());
    let remote = request.ip(attribute::REMOTE)?.map(|ip| ip.to_canonical());
    let tos = request.u8(attribute::TOS);
    let is_chosen = |path: &Path| {
        local.is_none_or(|ip| ip == path.local().ip)
            && remote.is_none_or(|ip| ip == path.remote().ip)
            && tos.is_none_or(|tos| tos == path.tos())
    };
    let count = reset(transport.as_ref().ok_or(ENOENT)?, is_chosen)?;
    if count == 0 && (local.is_some() || remote.is_some() || tos.is_some()) {
        return Err(ENOENT);
    }
    Ok(())
}
