// SPDX-License-Identifier: GPL-2.0

//! CM ids that are done with, but whose DREQ or REJ must not be sent yet.
//!
//! `Source::must_not_send` says why. There are no more of them than there were connections when the
//! address or the link went.

use kernel::prelude::*;
use kernel::sync::{new_mutex, Mutex};

/// An id, which is destroyed when this is dropped.
pub(crate) trait ParkedId: Send + 'static {
    /// Whether it must still wait.
    fn must_wait(&self) -> bool;

    /// The address of its device.
    fn device(&self) -> *mut sys::ib_device;
}

/// All of its methods sleep.
#[pin_data]
pub(crate) struct ParkedIds {
    #[pin]
    ids: Mutex<KVVec<KBox<dyn ParkedId>>>,
}

impl ParkedIds {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self { ids <- new_mutex!(KVVec::new(), "rdma_ulp::ParkedIds") })
    }

    /// Keeps `id` if it must wait, its device `is_staying`, and there is memory. Otherwise drops it.
    pub(crate) fn park(&self, id: impl ParkedId, is_staying: impl FnOnce() -> bool) {
        let Ok(id) = KBox::new(id, GFP_KERNEL) else {
            return;
        };
        // Both are asked under the lock, so a later change or removal finds it here.
        let mut ids = self.ids.lock();
        if id.must_wait() && is_staying() {
            _ = ids.push(id, GFP_KERNEL);
        }
    }

    pub(super) fn release_due(&self) {
        self.ids.lock().retain(|id| id.must_wait());
    }

    pub(super) fn release_device(&self, device: *mut sys::ib_device) {
        self.ids.lock().retain(|id| id.device() != device);
    }
}
