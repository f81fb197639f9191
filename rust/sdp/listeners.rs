// SPDX-License-Identifier: GPL-2.0

//! Where connect requests arrive: a service id for each port on InfiniBand and RoCE, and one TCP
//! port for all on iWARP. Every network namespace shares the service ids. iWARP is the first one's.

use crate::settings;
use kernel::prelude::*;
use kernel::rbtree::RBTree;
use kernel::sync::{new_mutex, Arc, Mutex};
use kernel_ext::job::Trigger;
use kernel_ext::netns::NetNs;
use rdma_ulp::cm::{Demand, IwarpPort, Listener, Service};
use rdma_ulp::ClientHandle;
use sdp_proto::hello::BUSY;
use sdp_proto::SERVICE_BASE;

/// Requests that wait to be looked at. Beyond that, peers are told to ask again.
const WAITING_REQUESTS: usize = 256;

struct SharedService {
    _service: Service,
    /// Its [`Listening`]s.
    holders: usize,
}

/// By port.
type Services = Arc<Mutex<RBTree<u16, SharedService>>>;

/// Requests for one port arrive while this lives. It does not hold its namespace. Dropping it sleeps.
pub(crate) struct Listening {
    services: Services,
    port: u16,
    _iwarp: Option<Demand>,
}

impl Drop for Listening {
    fn drop(&mut self) {
        // The id is given up under the lock, so that a new listener never finds it taken.
        let mut services = self.services.lock();
        if let Some(shared) = services.get_mut(&self.port) {
            shared.holders -= 1;
            if shared.holders == 0 {
                services.remove(&self.port);
            }
        }
    }
}

pub(crate) struct Listeners {
    services: Services,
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
            services: Arc::pin_init(new_mutex!(RBTree::new(), "sdp::services"), GFP_KERNEL)?,
            iwarp_port,
            iwarp: listener.reserve_iwarp_port(iwarp_port)?,
            listener,
        })
    }

    /// The TCP port for iWARP, if `netns` has iWARP.
    pub(crate) fn iwarp_port(&self, netns: &NetNs) -> Option<u16> {
        netns.is_init().then_some(self.iwarp_port)
    }

    /// The queue of requests for all ports.
    pub(crate) fn requests(&self) -> &Listener {
        &self.listener
    }

    /// Has the requests for `port` in `netns` arrive. Any number of callers may ask for one port.
    pub(crate) fn serve(&self, netns: &NetNs, port: u16) -> Result<Listening> {
        let mut services = self.services.lock();
        if let Some(shared) = services.get_mut(&port) {
            shared.holders += 1;
        } else {
            let shared = SharedService {
                _service: self.listener.serve(SERVICE_BASE + u64::from(port))?,
                holders: 1,
            };
            services.try_create_and_insert(port, shared, GFP_KERNEL)?;
        }
        drop(services);
        Ok(Listening {
            services: self.services.clone(),
            port,
            _iwarp: netns.is_init().then(|| self.iwarp.demand()),
        })
    }
}
