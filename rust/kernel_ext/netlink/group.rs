// SPDX-License-Identifier: GPL-2.0

//! Notifications to the members of a multicast group.
//!
//! Wraps `struct genl_multicast_group`. C header: `include/net/genetlink.h`.

use super::message::{Buffer, Header, Message};
use crate::netns::NetNs;
use kernel::prelude::*;
use kernel::sync::atomic::{Acquire, Atomic, Full, Relaxed};
use kernel::sync::rcu;

/// A multicast group, to be kept in a static. While its family is not registered it has no
/// listeners. Its methods do not sleep, and may be called in any context but a hard interrupt.
///
/// # Invariants
///
/// `family` is 0, or a registered `genl_family` with one group. That stays registered for an RCU
/// grace period after it is taken out.
pub struct Group {
    name: &'static CStr,
    family: Atomic<usize>,
}

impl Group {
    /// Declares one. The name has at most 15 bytes.
    pub const fn new(name: &'static CStr) -> Self {
        Self {
            name,
            family: Atomic::new(0),
        }
    }

    pub(super) fn name(&self) -> &'static CStr {
        self.name
    }

    /// Fails with `EBUSY` if another family has the group.
    ///
    /// # Safety
    ///
    /// `family` has one group, and stays registered until [`Group::detach`] has returned.
    pub(super) unsafe fn attach(&self, family: *const sys::genl_family) -> Result {
        // INVARIANT: The caller guarantees it.
        let attached = self.family.cmpxchg(0, family as usize, Full);
        attached.map(drop).map_err(|_| EBUSY)
    }

    /// Sleeps until no sender uses `family`.
    pub(super) fn detach(&self, family: *const sys::genl_family) {
        if self.family.cmpxchg(family as usize, 0, Relaxed).is_ok() {
            rcu::synchronize_rcu();
        }
    }

    fn heard_family<'a>(&self, netns: &NetNs, _: &'a rcu::Guard) -> Option<&'a sys::genl_family> {
        let family = self.family.load(Acquire) as *const sys::genl_family;
        // SAFETY: It stays registered, and so unchanged, while the guard lives (type invariant).
        let family = unsafe { family.as_ref() }?;
        let exists = netns.is_init() || family.netnsok() != 0;
        // SAFETY: `family` has one group (type invariant), and `netns` is alive.
        let is_heard = exists && unsafe { sys::ulp_genl_has_listeners(family, netns.as_ptr()) };
        is_heard.then_some(family)
    }

    /// Whether a message might reach anybody. The kernel keeps one bit for all namespaces.
    pub fn has_listeners(&self, netns: &NetNs) -> bool {
        self.heard_family(netns, &rcu::read_lock()).is_some()
    }

    /// Sends a message to the listeners in `netns`. `write` is called only if there may be any, and
    /// must not sleep. A listener with no room for it gets `ENOBUFS`.
    pub fn send(
        &self,
        netns: &NetNs,
        command: u8,
        write: impl FnOnce(&mut Message<'_>) -> Result,
    ) -> Result {
        let guard = rcu::read_lock();
        let Some(family) = self.heard_family(netns, &guard) else {
            return Ok(());
        };
        let header = Header {
            family,
            port: 0,
            sequence: 0,
            flags: 0,
            command,
        };
        let flags = sys::GFP_ATOMIC | sys::__GFP_NOWARN;
        if let Some(buffer) = Buffer::with(flags, &header, |it| write(it).map(|()| true))? {
            // SAFETY: `family` is registered with one group, `netns` is alive, and the buffer is
            // given up.
            unsafe { sys::ulp_genlmsg_multicast(family, netns.as_ptr(), buffer.into_raw()) };
        }
        Ok(())
    }
}
