// SPDX-License-Identifier: GPL-2.0

//! A request's attributes, and who has sent it.
//!
//! Wraps `struct genl_info`. C header: `include/net/genetlink.h`.

use super::message::Header;
use crate::netns::NetNs;
use core::net::IpAddr;
use kernel::prelude::*;
use kernel::task::Kuid;

/// A request that has passed its command's policy. Each getter gives `None` for an attribute that is
/// absent, or has another length than its type.
///
/// # Invariants
///
/// `skb` is the request that `info` describes, and its sender's socket is open. `info.attrs` has
/// `max_attribute + 1` entries, unless `max_attribute` is 0.
#[doc(alias = "genl_info")]
pub struct Request<'a> {
    skb: *const sys::sk_buff,
    info: &'a sys::genl_info,
    max_attribute: u16,
    netns: NetNs,
}

impl<'a> Request<'a> {
    /// # Safety
    ///
    /// The arguments meet the type's invariants during `'a`.
    pub(super) unsafe fn new(
        skb: *const sys::sk_buff,
        info: &'a sys::genl_info,
        max_attribute: u16,
    ) -> Result<Self> {
        // SAFETY: The sender's socket is open, so its namespace is not freed.
        let net = unsafe { sys::ulp_genl_info_get_net(info) };
        if net.is_null() {
            return Err(ENOENT);
        }
        // INVARIANT: The caller guarantees them.
        Ok(Self {
            skb,
            info,
            max_attribute,
            // SAFETY: The shim has counted it, and a program's socket is in it, so it is set up.
            netns: unsafe { NetNs::from_counted(net) },
        })
    }

    pub(super) fn reply_header(&self, command: u8, flags: u32) -> Header<'a> {
        Header {
            // SAFETY: A family outlives its requests, and does not change while it has any.
            family: unsafe { &*self.info.family },
            port: self.info.snd_portid,
            sequence: self.info.snd_seq,
            flags,
            command,
        }
    }

    fn payload(&self, kind: u16) -> Option<&[u8]> {
        if !(1..=self.max_attribute).contains(&kind) {
            return None;
        }
        // SAFETY: `attrs` has an entry for `kind` (type invariant).
        let attribute = unsafe { *self.info.attrs.add(kind.into()) };
        // SAFETY: An entry is null, or an attribute in the request.
        let len = usize::from(unsafe { attribute.as_ref() }?.nla_len);
        let len = len.checked_sub(size_of::<sys::nlattr>())?;
        // SAFETY: The parser has checked that the payload is inside the request, which nobody writes.
        Some(unsafe { core::slice::from_raw_parts(attribute.add(1).cast(), len) })
    }

    fn array<const N: usize>(&self, kind: u16) -> Option<[u8; N]> {
        self.payload(kind)?.try_into().ok()
    }

    /// Whether it has the attribute.
    pub fn has(&self, kind: u16) -> bool {
        self.payload(kind).is_some()
    }

    /// A [`Policy::U8`](super::Policy::U8).
    pub fn u8(&self, kind: u16) -> Option<u8> {
        self.array(kind).map(u8::from_ne_bytes)
    }

    /// A [`Policy::U32`](super::Policy::U32).
    pub fn u32(&self, kind: u16) -> Option<u32> {
        self.array(kind).map(u32::from_ne_bytes)
    }

    /// A [`Policy::U64`](super::Policy::U64).
    pub fn u64(&self, kind: u16) -> Option<u64> {
        self.array(kind).map(u64::from_ne_bytes)
    }

    /// A [`Policy::Ip`](super::Policy::Ip). Any length but 4 or 16 is `EINVAL`.
    pub fn ip(&self, kind: u16) -> Result<Option<IpAddr>> {
        if !self.has(kind) {
            return Ok(None);
        }
        let ipv4 = self.array::<4>(kind).map(IpAddr::from);
        let address = ipv4.or_else(|| self.array::<16>(kind).map(IpAddr::from));
        address.map(Some).ok_or(EINVAL)
    }

    /// The network namespace of the sender's socket.
    pub fn netns(&self) -> &NetNs {
        &self.netns
    }

    /// Whether the calling task, and the one that opened the socket, have `CAP_NET_ADMIN` over that
    /// namespace.
    #[doc(alias = "netlink_net_capable")]
    pub fn is_admin(&self) -> bool {
        // SAFETY: `skb` is a request whose sender's socket is open (type invariant).
        unsafe { sys::netlink_net_capable(self.skb, sys::CAP_NET_ADMIN as c_int) }
    }

    /// The same over the whole host, which a container's administrator lacks.
    #[doc(alias = "netlink_capable")]
    pub fn is_host_admin(&self) -> bool {
        // SAFETY: `skb` is a request whose sender's socket is open (type invariant).
        unsafe { sys::netlink_capable(self.skb, sys::CAP_NET_ADMIN as c_int) }
    }

    /// The id of `user` in the sender's user namespace, or the overflow id if it has none there.
    #[doc(alias("from_kuid_munged", "sk_user_ns"))]
    pub fn uid_of(&self, user: Kuid) -> u32 {
        // SAFETY: `skb` is a request whose sender's socket is open (type invariant).
        unsafe { sys::ulp_netlink_from_kuid(self.skb, user.into_raw()) }
    }
}
