// SPDX-License-Identifier: GPL-2.0

//! What a client shares with the endpoints and listeners that are made from it.

use super::id_table::IdTable;
use super::listen_table::ListenTable;
use super::parked_ids::ParkedIds;
use crate::device::{Device, Pd};
use kernel::prelude::*;
use kernel::rbtree::{RBTree, RBTreeNodeReservation};
use kernel::sync::Arc;
use kernel_ext::drop_queue::DropQueue;
use kernel_ext::lock::BhLock;
use kernel_ext::new_bh_lock;
use kernel_ext::owner::{Owner, Ref};

#[pin_data]
struct Shared {
    name: &'static CStr,
    drop_queue: Ref<DropQueue>,
    /// By the address of the `ib_device`.
    #[pin]
    pds: BhLock<RBTree<usize, Owner<Pd>>>,
    #[pin]
    ids: IdTable,
    #[pin]
    parked_ids: ParkedIds,
    #[pin]
    listeners: ListenTable,
}

/// Stands for a [`Client`](crate::Client) where that cannot be borrowed. The client's drop waits
/// until every clone is dropped.
#[derive(Clone)]
pub struct ClientHandle(Arc<Shared>);

impl ClientHandle {
    pub(super) fn new(name: &'static CStr, drop_queue: Ref<DropQueue>) -> Result<Self> {
        let shared = pin_init!(Shared {
            name,
            drop_queue,
            pds <- new_bh_lock!(RBTree::new(), c"rdma_ulp::ClientHandle::pds"),
            ids <- IdTable::new(),
            parked_ids <- ParkedIds::new(),
            listeners <- ListenTable::new(),
        });
        Ok(Self(Arc::pin_init(shared, GFP_KERNEL)?))
    }

    /// Whether both stand for the same client.
    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Allocates the client's PD on a device that has none.
    ///
    /// # Safety
    ///
    /// `device` stays registered until the result of [`ClientHandle::remove_pd`] is dropped.
    pub(super) unsafe fn add_pd(&self, device: *mut sys::ib_device) -> Result<Device> {
        // SAFETY: `device` stays registered until the PD is dropped (caller's guarantee).
        let pd = unsafe { Pd::new(device, self.0.name, &self.0.drop_queue) }?;
        // The node comes first: dropping `pd` on an error would wait for the `Device`.
        let node = RBTreeNodeReservation::new(GFP_KERNEL)?;
        let added = Device::new(&pd);
        let node = node.into_node(device as usize, pd);
        let replaced = self.0.pds.lock().insert(node);
        kernel::warn_on!(replaced.is_some());
        Ok(added)
    }

    /// Takes the PD out of view. Dropping the result sleeps until every [`Device`] has gone.
    pub(super) fn remove_pd(&self, device: *mut sys::ib_device) -> Option<Owner<Pd>> {
        self.0.pds.lock().remove(&(device as usize))
    }

    /// The client's view of `device`, unless that is leaving.
    pub(crate) fn device(&self, device: *mut sys::ib_device) -> Option<Device> {
        self.0.pds.lock().get(&(device as usize)).map(Device::new)
    }

    pub(crate) fn name(&self) -> &'static CStr {
        self.0.name
    }

    pub(crate) fn ids(&self) -> &IdTable {
        &self.0.ids
    }

    pub(crate) fn parked_ids(&self) -> &ParkedIds {
        &self.0.parked_ids
    }

    pub(crate) fn listeners(&self) -> &ListenTable {
        &self.0.listeners
    }

    pub(crate) fn drop_queue(&self) -> &Ref<DropQueue> {
        &self.0.drop_queue
    }
}
