// SPDX-License-Identifier: GPL-2.0

//! Listens for a service id through `ib_cm`, with one id on each InfiniBand and RoCE device.

use super::ib_cm::IbCmId;
use super::request_queue::RequestQueue;
use crate::client::handle::ClientHandle;
use crate::client::listen_table::{DeviceListener, ListenKey};
use crate::device::Device;
use kernel::prelude::*;
use kernel::sync::Arc;

/// `ib_cm` hands out the service ids whose first byte is this.
const ASSIGNED_BY_CM: u64 = 0x02;

struct ServiceListener {
    service_id: u64,
    ids: KVec<IbCmId>,
    queue: Arc<RequestQueue>,
}

impl DeviceListener for ServiceListener {
    fn attach(&mut self, device: &Device) -> Result {
        if device.attr().iwarp {
            return Ok(());
        }
        match RequestQueue::listen_ib_cm(&self.queue, device, self.service_id) {
            Ok(id) => Ok(self.ids.push(id, GFP_KERNEL)?),
            Err(error) if error == EBUSY => Err(EADDRINUSE),
            Err(error) => Err(error),
        }
    }

    fn detach(&mut self, device: &Device) {
        self.ids.retain(|id| id.device() != device);
    }
}

/// A service id for which a [`Listener`](super::Listener) takes requests, from
/// [`Listener::serve`](super::Listener::serve). Dropping it stops that, and sleeps.
pub struct Service {
    client: ClientHandle,
    service_id: u64,
}

impl Service {
    pub(super) fn new(queue: Arc<RequestQueue>, service_id: u64) -> Result<Self> {
        if service_id >> 56 == ASSIGNED_BY_CM {
            return Err(EINVAL);
        }
        let client = queue.client().clone();
        let listener = ServiceListener {
            service_id,
            ids: KVec::new(),
            queue,
        };
        client
            .listeners()
            .insert(ListenKey::Service(service_id), listener)?;
        Ok(Self { client, service_id })
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.client
            .listeners()
            .remove(ListenKey::Service(self.service_id));
    }
}
