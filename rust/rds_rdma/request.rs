// SPDX-License-Identifier: GPL-2.0

//! A peer's connect request, from the listener that vets it to the connection that answers it.

use crate::counters::Stats;
use crate::qp_config;
use kernel::prelude::*;
use kernel_ext::lock::BhLock;
use kernel_ext::new_bh_lock;
use kernel_ext::system::Time;
use rdma_ulp::cm::Request;
use rds_proto::control;
use rds_proto::handshake::{Offer, Refusal, REJECT_DATA};
use rds_proto::private_data::PrivateData;

pub(crate) fn reject(stats: &Stats, request: Request, refusal: Refusal) {
    stats.count_refusals(refusal, 1);
    request.reject(&REJECT_DATA);
}

/// What this host is willing to do on the device that `request` came by.
pub(crate) fn offer(request: &Request) -> Result<Offer, Refusal> {
    let device = request.device().map_err(|_| Refusal::Resources)?;
    Ok(qp_config::offer(&device))
}

/// A request that would be accepted if its connection were idle.
pub(crate) struct ConnectRequest {
    request: Request,
    data: PrivateData,
}

impl ConnectRequest {
    pub(crate) fn new(request: Request, data: PrivateData) -> Self {
        Self { request, data }
    }

    pub(crate) fn arrived(&self) -> Time {
        self.request.arrived()
    }

    pub(crate) fn into_inner(self) -> Request {
        self.request
    }
}

impl control::ConnectRequest for ConnectRequest {
    fn data(&self) -> &PrivateData {
        &self.data
    }

    fn is_withdrawn(&self) -> bool {
        self.request.is_withdrawn()
    }

    fn offer(&self) -> Result<Offer, Refusal> {
        offer(&self.request)
    }
}

/// Where a connection's latest request waits for the connection's worker.
#[pin_data]
pub(crate) struct RequestSlot {
    #[pin]
    latest: BhLock<Option<ConnectRequest>>,
}

impl RequestSlot {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self { latest <- new_bh_lock!(None, c"rds_rdma::request") })
    }

    pub(crate) fn is_occupied(&self) -> bool {
        self.latest.lock().is_some()
    }

    /// Returns the earlier request, if one was waiting.
    pub(crate) fn replace(&self, request: ConnectRequest) -> Option<ConnectRequest> {
        self.latest.lock().replace(request)
    }

    pub(crate) fn take(&self) -> Option<ConnectRequest> {
        self.latest.lock().take()
    }

    /// Lets a request wait again. If a later one has come, this one is dropped, which rejects it.
    pub(crate) fn put_back(&self, request: ConnectRequest) {
        let mut latest = self.latest.lock();
        if latest.is_none() {
            *latest = Some(request);
        }
    }
}
