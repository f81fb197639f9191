// SPDX-License-Identifier: GPL-2.0

//! Generic netlink families, with commands, dumps and a multicast group.
//!
//! Wraps `struct genl_family`. C header: `include/net/genetlink.h`. `kernel::net::netlink` has
//! neither commands nor nests, and sends only in the first namespace.
//!
//! A protocol describes a [`Family`] and holds its [`Registration`]. Handlers run at the same time,
//! in the task that asks, and may sleep.

mod group;
mod message;
mod registration;
mod request;

pub use group::Group;
pub use message::Message;
pub use registration::Registration;
pub use request::Request;

use kernel::prelude::*;

/// A family whose handlers share a `T`.
#[doc(alias = "genl_family")]
pub struct Family<T: 'static> {
    /// At most 15 bytes.
    pub name: &'static CStr,
    /// The version in each message's header.
    pub version: u8,
    /// Whether it exists in every network namespace, and not only in the first.
    pub netnsok: bool,
    /// No two may have the same number.
    pub commands: &'static [Command<T>],
    /// Its multicast group, which any user may join.
    pub group: Option<&'static Group>,
}

/// The type of an attribute in a request.
#[derive(Clone, Copy)]
pub enum Policy {
    /// No payload.
    Flag,
    /// One byte.
    U8,
    /// Four bytes, in the host's order.
    U32,
    /// Eight bytes, in the host's order.
    U64,
    /// An IP address, for [`Request::ip`].
    Ip,
}

/// Carries out a request. If it puts any attribute in the message, that is sent as the reply.
pub type Doit<T> = fn(&T, &Request<'_>, &mut Message<'_>) -> Result;

/// Starts a dump.
pub type Start<T> = fn(&T, &Request<'_>) -> Result<Dump<T>>;

enum Handler<T> {
    Doit(Doit<T>),
    Dump(Start<T>),
}

/// A command. Its replies have the same number.
#[doc(alias = "genl_ops")]
pub struct Command<T> {
    number: u8,
    handler: Handler<T>,
    policy: &'static [(u16, Policy)],
    needs_admin: bool,
}

impl<T> Command<T> {
    const fn new(number: u8, handler: Handler<T>) -> Self {
        Self {
            number,
            handler,
            policy: &[],
            needs_admin: false,
        }
    }

    /// One that is sent without `NLM_F_DUMP`.
    pub const fn doit(number: u8, handler: Doit<T>) -> Self {
        Self::new(number, Handler::Doit(handler))
    }

    /// One that is sent with `NLM_F_DUMP`.
    pub const fn dump(number: u8, start: Start<T>) -> Self {
        Self::new(number, Handler::Dump(start))
    }

    /// The attributes that a request may have, numbered from 1. Any other fails it with `EINVAL`.
    pub const fn policy(mut self, policy: &'static [(u16, Policy)]) -> Self {
        self.policy = policy;
        self
    }

    /// Has it fail with `EPERM` without `CAP_NET_ADMIN` over the caller's network namespace.
    #[doc(alias = "GENL_UNS_ADMIN_PERM")]
    pub const fn admin(mut self) -> Self {
        self.needs_admin = true;
        self
    }
}

type Next<T> = dyn FnMut(&T, &Request<'_>, &mut Message<'_>) -> Result<bool> + Send;

/// A dump in progress. Any user can keep one open for ever, and it holds the module meanwhile. So it
/// should own only copies, allocated with `GFP_KERNEL_ACCOUNT`, and nothing that others wait for.
pub struct Dump<T>(KBox<Next<T>>);

impl<T: 'static> Dump<T> {
    /// A dump with a cursor. Each call of `next` writes one message and returns `true`, until it
    /// returns `false`. After `EMSGSIZE` it is called again with more room, and must write the same
    /// entry.
    pub fn new(
        next: impl FnMut(&T, &Request<'_>, &mut Message<'_>) -> Result<bool> + Send + 'static,
    ) -> Result<Self> {
        let next = KBox::new(next, GFP_KERNEL_ACCOUNT)?;
        Ok(Self(next))
    }

    /// A dump of a snapshot, with one message for each entry.
    pub fn of<E: Send + 'static>(
        entries: KVVec<E>,
        write: impl Fn(&E, &mut Message<'_>) -> Result + Send + 'static,
    ) -> Result<Self> {
        let mut index = 0;
        Self::new(move |_, _, message| {
            let Some(entry) = entries.get(index) else {
                return Ok(false);
            };
            write(entry, message)?;
            index += 1;
            Ok(true)
        })
    }
}
