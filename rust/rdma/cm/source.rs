// SPDX-License-Identifier: GPL-2.0

//! The port, GID and address that a connection leaves from, and whether it still has them.
//!
//! Wraps `struct ib_gid_attr`.
//!
//! C header: [`include/rdma/ib_cache.h`](srctree/include/rdma/ib_cache.h)

use super::interface::Interface;
use crate::device::Device;
use crate::quirks::Quirk;
use core::net::IpAddr;
use kernel::prelude::*;
use kernel::sync::Arc;

/// An entry of a RoCE port's GID table. An address that is deleted and added again gets another
/// entry, and the QPs of the first can never send again.
///
/// # Invariants
///
/// It counts in `attr`, which is of `device`.
pub(super) struct RoceGid {
    attr: *const sys::ib_gid_attr,
    device: Device,
}

// SAFETY: The core counts an entry atomically, and reads it under the table's lock.
unsafe impl Send for RoceGid {}
// SAFETY: As above.
unsafe impl Sync for RoceGid {}

impl RoceGid {
    /// There is none unless `attr` is of a RoCE port of `device`.
    ///
    /// # Safety
    ///
    /// `attr` is null, or is held during the call.
    pub(super) unsafe fn hold(device: &Device, attr: *const sys::ib_gid_attr) -> Option<Self> {
        // SAFETY: A `Device` is registered, and `attr` is null or held (caller's guarantee).
        let is_held = unsafe { sys::ulp_hold_roce_gid(device.raw(), attr) };
        // INVARIANT: The shim has checked the device, and has counted us.
        is_held.then(|| Self {
            attr,
            device: device.clone(),
        })
    }

    fn is_valid(&self) -> bool {
        // SAFETY: `self.attr` is held, and `self.device` keeps its table (type invariant).
        unsafe { sys::ulp_roce_gid_is_valid(self.attr) }
    }
}

impl Clone for RoceGid {
    fn clone(&self) -> Self {
        // SAFETY: `self.attr` is held (type invariant).
        unsafe { sys::rdma_hold_gid_attr(self.attr) };
        // INVARIANT: The clone has just been counted.
        Self {
            attr: self.attr,
            device: self.device.clone(),
        }
    }
}

impl Drop for RoceGid {
    fn drop(&mut self) {
        // SAFETY: This value counts in `self.attr`, and `self.device` keeps its table until after
        // the call (type invariant).
        unsafe { sys::rdma_put_gid_attr(self.attr) };
    }
}

/// What a source has lost.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Loss {
    /// Its entry in the GID table of a RoCE port.
    Gid,
    /// Its IP address, which has left the interface.
    Address,
    /// Its link.
    Link,
}

struct Parts {
    device: Device,
    port_num: u32,
    gid: Option<RoceGid>,
    address: Option<(Interface, IpAddr)>,
}

/// The port, GID and address that a connection leaves from.
///
/// The removal of the device waits until every clone is dropped. No method sleeps.
#[doc(alias = "sgid_attr", alias = "ib_gid_attr")]
#[derive(Clone)]
pub struct Source(Arc<Parts>);

impl Source {
    pub(super) fn new(
        device: Device,
        port_num: u32,
        gid: Option<RoceGid>,
        address: Option<(Interface, IpAddr)>,
    ) -> Result<Self> {
        let parts = Parts {
            device,
            port_num,
            gid,
            // The CM also takes an address through an interface that does not own it, such as the
            // one below a VLAN. That must not pass for a loss.
            address: address.filter(|(interface, ip)| interface.owns(*ip)),
        };
        Ok(Self(Arc::new(parts, GFP_KERNEL)?))
    }

    /// Whether its address is still on its port. That is so up to the moment when the address is
    /// deleted, or a bond fails over, which is before the connection hears of it.
    pub fn has_its_address(&self) -> bool {
        self.address_loss().is_none()
    }

    pub(crate) fn is_roce(&self) -> bool {
        self.0.gid.is_some()
    }

    /// Whether its interface knows the hardware address of `remote`, as a neighbour.
    pub(crate) fn has_neighbour(&self, remote: IpAddr) -> bool {
        let address = self.0.address.as_ref();
        address.is_some_and(|(interface, _)| interface.has_neighbour(remote))
    }

    pub(crate) fn loss(&self) -> Option<Loss> {
        let link = || self.is_link_down().then_some(Loss::Link);
        self.address_loss().or_else(link)
    }

    /// Whether a message of the CM's would do harm now. That is known to end with a change that the
    /// layer hears of, so never outside the first network namespace.
    pub(crate) fn must_not_send(&self) -> bool {
        let address = self.0.address.as_ref();
        let is_harmful = match self.loss() {
            // The GID follows in a moment. Until then a DREQ would get out, and have the peer send a
            // REQ to the old port, which the CM repeats only after four seconds.
            Some(Loss::Address) => self.is_roce(),
            Some(Loss::Link) => self.0.device.has_quirk(Quirk::FailedSendEndsGsiQp),
            Some(Loss::Gid) | None => false,
        };
        is_harmful && address.is_some_and(|(interface, _)| interface.netns.is_init())
    }

    fn address_loss(&self) -> Option<Loss> {
        if self.0.gid.as_ref().is_some_and(|gid| !gid.is_valid()) {
            return Some(Loss::Gid);
        }
        let (interface, ip) = self.0.address.as_ref()?;
        (!interface.owns(*ip)).then_some(Loss::Address)
    }

    fn is_link_down(&self) -> bool {
        let Parts {
            device,
            port_num,
            address,
            ..
        } = &*self.0;
        // SAFETY: A `Device` is registered, and the core checks the port.
        let is_port_down = || unsafe { sys::ulp_port_is_down(device.raw(), *port_num) };
        match address {
            Some((interface, _)) if interface.has_carrier() => false,
            // The core's copy of the port's state follows the interface only after a while.
            Some(_) if self.is_roce() || device.attr().iwarp => true,
            // IPoIB also drops its carrier while it rejoins its multicast groups.
            _ => is_port_down(),
        }
    }
}
