// SPDX-License-Identifier: GPL-2.0

//! A client's CM ids by device, so that their owners hear of a device's removal in time.
//!
//! The core tells its clients in turn, and this layer before `rdma_cm`. The layer then waits for
//! the QPs on that device, so `RDMA_CM_EVENT_DEVICE_REMOVAL` would come too late to end them.

use kernel::prelude::*;
use kernel::rbtree::{RBTree, RBTreeNode};
use kernel::sync::{new_mutex, Arc, Mutex};

/// Takes the news that an id's device is leaving.
pub(crate) trait RemovalHandler: Send + Sync + 'static {
    /// It is called under the table's mutex, and must not wait for the id's owner.
    fn device_removed(&self);
}

/// A place in an [`IdTable`]: the addresses of the device and of the handler.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct IdKey {
    device: usize,
    handler: usize,
}

#[pin_data]
pub(crate) struct IdTable {
    #[pin]
    handlers: Mutex<RBTree<IdKey, Arc<dyn RemovalHandler>>>,
}

impl IdTable {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            handlers <- new_mutex!(RBTree::new(), "rdma_ulp::IdTable"),
        })
    }

    pub(crate) fn insert(
        &self,
        device: *mut sys::ib_device,
        handler: Arc<dyn RemovalHandler>,
    ) -> Result<IdKey> {
        let key = IdKey {
            device: device.addr(),
            handler: Arc::as_ptr(&handler).addr(),
        };
        let node = RBTreeNode::new(key, handler, GFP_KERNEL)?;
        self.handlers.lock().insert(node);
        Ok(key)
    }

    pub(crate) fn remove(&self, key: IdKey) {
        self.handlers.lock().remove(&key);
    }

    pub(super) fn announce_removal(&self, device: *mut sys::ib_device) {
        for (key, handler) in self.handlers.lock().iter() {
            if key.device == device.addr() {
                handler.device_removed();
            }
        }
    }
}
