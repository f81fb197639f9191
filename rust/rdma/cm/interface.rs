// SPDX-License-Identifier: GPL-2.0

//! A network interface of any namespace, and the addresses that can be at its two ends.
//!
//! Wraps `struct ulp_interface`. C header: `rust/sys/cm_shims.h`

use core::net::IpAddr;
use kernel_ext::netns::NetNs;
use sys::RawAddress;

/// A network interface. It holds the namespace, but the interface itself may go or move.
#[derive(Clone, Debug, PartialEq, Eq)]
#[doc(alias = "net_device", alias = "ifindex")]
pub struct Interface {
    /// The namespace that it is in.
    pub netns: NetNs,
    /// Its index there.
    pub index: u32,
}

impl Interface {
    /// The interface of that index in the first namespace. There is none for 0.
    pub(super) fn in_init_net(index: u32) -> Option<Self> {
        (index != 0).then(|| Self {
            netns: NetNs::init(),
            index,
        })
    }

    /// # Safety
    ///
    /// `found` has just been returned by a shim, and is not used again.
    pub(super) unsafe fn from_raw(found: sys::ulp_interface) -> Option<Self> {
        (!found.net.is_null()).then(|| Self {
            // SAFETY: The shim has counted the namespace. An RDMA device's interface can be made
            // in it, or moved there, only after its setup.
            netns: unsafe { NetNs::from_counted(found.net) },
            index: found.index,
        })
    }

    /// Its index, for a caller that knows only the first namespace.
    pub(super) fn index_in_init_net(self) -> Option<u32> {
        self.netns.is_init().then_some(self.index)
    }

    /// Whether `address` is one of its own.
    pub(super) fn owns(&self, address: IpAddr) -> bool {
        // SAFETY: `self` holds the namespace. The `RawAddress` is a whole socket address, which is
        // only read during the call.
        unsafe { sys::ulp_interface_owns(self.netns.as_ptr(), self.index, raw(address).as_ptr()) }
    }

    /// Whether it knows the hardware address of a neighbour.
    pub(super) fn has_neighbour(&self, address: IpAddr) -> bool {
        let (net, mut address) = (self.netns.as_ptr(), raw(address));
        // SAFETY: `self` holds `net`. `address` is a whole socket address, which is only read during
        // the call.
        unsafe { sys::ulp_interface_has_neighbour(net, self.index, address.as_ptr()) }
    }

    /// Whether it is up, and so is its link.
    pub(super) fn has_carrier(&self) -> bool {
        // SAFETY: `self` holds the namespace.
        unsafe { sys::ulp_interface_has_carrier(self.netns.as_ptr(), self.index) }
    }

    /// Whether `remote` is another host's, and has a route through it.
    pub(super) fn reaches(&self, local: IpAddr, remote: IpAddr) -> bool {
        if local.is_ipv4() != remote.is_ipv4() {
            return false;
        }
        let net = self.netns.as_ptr();
        let [mut local, mut remote] = [local, remote].map(raw);
        // SAFETY: `self` holds `net`. `local` and `remote` are of one family, and are only read
        // during the call.
        unsafe { sys::ulp_interface_reaches(net, self.index, local.as_ptr(), remote.as_ptr()) }
    }
}

pub(super) fn raw(address: IpAddr) -> RawAddress {
    RawAddress::new((address, 0).into())
}
