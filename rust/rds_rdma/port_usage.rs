// SPDX-License-Identifier: GPL-2.0

//! Congests a port whose unread messages take much more memory than the core counts.
//!
//! The core counts only payload against `SO_RCVBUF`, so empty messages never congest a socket. They
//! would fill the cap on receive memory and stop the connection for every socket. The sender's
//! `SO_SNDBUF` ignores them too, so it would go on queueing them without limit.
//!
//! Counting begins at a quarter of the cap, so it costs nothing on a host whose readers keep up.

use crate::recv_memory::RecvMemory;
use crate::settings;
use core::net::IpAddr;
use kernel::prelude::*;
use kernel::rbtree::RBTree;
use kernel::warn_on;
use kernel_ext::lock::BhLock;
use kernel_ext::new_bh_lock;
use kernel_ext::once::{Flag, Once};
use rds::{congestion, Path, PathOps};
use rds_proto::header::Header;

/// What the counted messages of a port may take besides their payload: 1,024 empty ones.
const MAX_OVERHEAD: usize = 256 << 10;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Port {
    ip: IpAddr,
    scope: u32,
    number: u16,
}

impl Port {
    fn of(path: &Path<impl PathOps>, header: &Header) -> Self {
        let local = path.local();
        Self {
            ip: local.ip,
            scope: if local.is_link_local() {
                local.scope
            } else {
                0
            },
            number: header.destination_port.get(),
        }
    }
}

#[derive(Default)]
struct Usage {
    overhead: usize,
    has_congested: bool,
}

pub(crate) struct PortUsage {
    ports: Pin<KBox<BhLock<RBTree<Port, Usage>>>>,
    has_entries: Flag,
}

#[inline]
fn is_short(memory: &RecvMemory) -> bool {
    memory.exceeds(settings::receive_memory() / 4)
}

impl PortUsage {
    pub(crate) fn new() -> Result<Self> {
        let ports = new_bh_lock!(RBTree::new(), c"rds_rdma::port_usage");
        Ok(Self {
            ports: KBox::pin_init(ports, GFP_KERNEL)?,
            has_entries: Flag::new(false),
        })
    }

    /// Whether [`PortUsage::charge`] must see the messages of the next batch.
    #[inline]
    pub(crate) fn is_counting(&self, memory: &RecvMemory) -> bool {
        is_short(memory) || self.has_entries.read_once()
    }

    /// Counts a message that takes `cost` bytes, unless there is no need. Returns whether it has.
    #[cold]
    pub(crate) fn charge(
        &self,
        memory: &RecvMemory,
        path: &Path<impl PathOps>,
        header: &Header,
        cost: usize,
    ) -> bool {
        let port = Port::of(path, header);
        let mut ports = self.ports.lock();
        if ports.get(&port).is_none() && port.number != 0 && is_short(memory) {
            // Without memory for the entry, the port's next message tries again.
            let _ = ports.try_create_and_insert(port, Usage::default(), GFP_ATOMIC | __GFP_NOWARN);
            self.has_entries.write_once(true);
        }
        let Some(usage) = ports.get_mut(&port) else {
            return false;
        };
        usage.overhead += cost - header.message_len();
        if usage.overhead > MAX_OVERHEAD {
            // Set it for each message, since the core may have cleared it.
            congestion::set_local_port(path, port.number, true);
            usage.has_congested = true;
        }
        true
    }

    /// Undoes a [`PortUsage::charge`] that has counted its message.
    #[cold]
    pub(crate) fn uncharge(&self, path: &Path<impl PathOps>, header: &Header, cost: usize) {
        let port = Port::of(path, header);
        let mut ports = self.ports.lock();
        let Some(usage) = ports.get_mut(&port) else {
            warn_on!(true);
            return;
        };
        usage.overhead -= cost - header.message_len();
        // The core uses the same bit for `SO_RCVBUF`. Only an empty socket is sure not to need it.
        if usage.overhead == 0 {
            if usage.has_congested {
                congestion::set_local_port(path, port.number, false);
            }
            ports.remove(&port);
            self.has_entries.write_once(!ports.is_empty());
        }
    }
}
