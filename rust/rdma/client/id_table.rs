// SPDX-License-Identifier: GPL-2.0

//! A client's CM ids by device, so that their owners hear in time of a device's removal, and of
//! changes to its ports.
//!
//! The core tells its clients in turn, and this layer before `rdma_cm`. The layer then waits for
//! the QPs on that device, so `RDMA_CM_EVENT_DEVICE_REMOVAL` would come too late to end them.

use kernel::prelude::*;
use kernel::rbtree::{RBTree, RBTreeNode};
use kernel::sync::{new_mutex, Arc, Mutex};

/// Takes the news for one id. It is called under the table's mutex, and must not wait for the id's
/// owner.
pub(crate) trait IdEvents: Send + Sync + 'static {
    /// Some address, link, GID or port has changed.
    fn network_changed(&self);

    /// The id's device is leaving.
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
    handlers: Mutex<RBTree<IdKey, Arc<dyn IdEvents>>>,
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
        handler: Arc<dyn IdEvents>,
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

    /// Runs `action` between two announcements, so that each either precedes it or sees its effect.
    pub(crate) fn between_announcements(&self, action: impl FnOnce()) {
        let _handlers = self.handlers.lock();
        action();
    }

    pub(super) fn announce_change(&self) {
        for handler in self.handlers.lock().values() {
            handler.network_changed();
        }
    }

    pub(super) fn announce_removal(&self, device: *mut sys::ib_device) {
        for (key, handler) in self.handlers.lock().iter() {
            if key.device == device.addr() {
                handler.device_removed();
            }
        }
    }
}
