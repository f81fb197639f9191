// SPDX-License-Identifier: GPL-2.0

//! Where connect requests arrive: a service id for each port on InfiniBand and RoCE, and one TCP
//! port for all on iWARP.

use crate::settings;
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel_ext::job::Trigger;
use rdma_ulp::cm::{Demand, IwarpPort, Listener, Service};
use rdma_ulp::ClientHandle;
use sdp_proto::hello::BUSY;
use sdp_proto::SERVICE_BASE;

/// Requests that wait to be looked at. Beyond that, peers are told to ask again.
const WAITING_REQUESTS: usize = 256;

/// Requests for one port arrive while this lives.
pub(crate) struct Listening {
    _service: Service,
    _iwarp: Demand,
}

pub(crate) struct Listeners {
    iwarp_port: u16,
    iwarp: IwarpPort,
    listener: Listener,
}

impl Listeners {
    /// Reserves the port for iWARP. A request has `acceptor` scheduled.
    pub(crate) fn new(client: &ClientHandle, acceptor: &Arc<Trigger>) -> Result<Self> {
        let Ok(iwarp_port @ 1..) = u16::try_from(settings::IWARP_PORT.get()) else {
            pr_err!("iwarp_port must be from 1 to 65535\n");
            return Err(EINVAL);
        };
        let listener = Listener::unbound(client, WAITING_REQUESTS, BUSY, acceptor.clone())?;
        Ok(Self {
            iwarp_port,
            iwarp: listener.reserve_iwarp_port(iwarp_port)?,
            listener,
        })
    }

    pub(crate) fn iwarp_port(&self) -> u16 {
        self.iwarp_port
    }

    /// The queue of requests for all ports.
    pub(crate) fn requests(&self) -> &Listener {
        &self.listener
    }

    pub(crate) fn serve(&self, port: u16) -> Result<Listening> {
        Ok(Listening {
            _service: self.listener.serve(SERVICE_BASE + u64::from(port))?,
            _iwarp: self.iwarp.demand(),
        })
    }
}
