// SPDX-License-Identifier: GPL-2.0

//! A client's endpoints, so that they hear of a device's removal in time.
//!
//! The core tells its clients in turn, and this layer before the connection manager. So the
//! connection manager's own event would come only after we had waited for the queue pairs.

use super::mailbox::{Event, Mailbox};
use kernel::prelude::*;
use kernel::rbtree::{RBTree, RBTreeNode};
use kernel::sync::{new_mutex, Arc, Mutex};

#[pin_data]
pub(crate) struct Roll {
    /// By the addresses of the device and of the mailbox.
    #[pin]
    mailboxes: Mutex<RBTree<(usize, usize), Arc<Mailbox>>>,
}

/// A place on a [`Roll`].
pub(super) struct Entry((usize, usize));

impl Roll {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            mailboxes <- new_mutex!(RBTree::new(), "rdma_ulp::Roll"),
        })
    }

    pub(super) fn enter(
        &self,
        device: *mut sys::ib_device,
        mailbox: &Arc<Mailbox>,
    ) -> Result<Entry> {
        let key = (device as usize, Arc::as_ptr(mailbox) as usize);
        let node = RBTreeNode::new(key, mailbox.clone(), GFP_KERNEL)?;
        self.mailboxes.lock().insert(node);
        Ok(Entry(key))
    }

    pub(super) fn leave(&self, entry: Entry) {
        self.mailboxes.lock().remove(&entry.0);
    }

    pub(crate) fn announce_removal(&self, device: *mut sys::ib_device) {
        for ((on, _), mailbox) in self.mailboxes.lock().iter() {
            if *on == device as usize {
                mailbox.file(Event::DeviceRemoved, 0);
            }
        }
    }
}
