// SPDX-License-Identifier: GPL-2.0

//! Congests a port whose unread messages take much more memory than the core counts.
//!
//! The core holds only payload against `SO_RCVBUF`, so empty messages never congest a socket. They
//! would fill the cap on receive memory and stop the connection for everyone, while the sender,
//! whose `SO_SNDBUF` is as blind, queued more without limit.
//!
//! Counting begins at a quarter of the cap, so it costs nothing on a host whose readers keep up.

use crate::{settings, Path};
use core::net::IpAddr;
use kernel::prelude::*;
use kernel::rbtree::RBTree;
use kernel::sync::atomic::{AtomicFlag, Relaxed};
use kernel_ext::lock::BhLock;
use kernel_ext::new_bh_lock;
use rds_proto::header::{Header, HEADER_LEN};

/// The bytes beside their payload that the counted messages of a port may take: 1,024 empty ones.
const MOST_OVERHEAD: usize = 256 << 10;

/// A local address, its scope, and a port.
type Port = (IpAddr, u32, u16);

pub(crate) struct PortUsage {
    ports: Pin<KBox<BhLock<RBTree<Port, Usage>>>>,
    has_entries: AtomicFlag,
}

#[derive(Default)]
struct Usage {
    overhead: usize,
    has_congested: bool,
}

fn port_of(path: &Path, header: &Header) -> Port {
    let local = path.local();
    let scope = if local.is_link_local() {
        local.scope
    } else {
        0
    };
    (local.ip, scope, header.destination_port.get())
}

fn is_memory_short(path: &Path) -> bool {
    path.transport().receive_memory.get() > settings::receive_memory() / 4
}

impl PortUsage {
    pub(crate) fn new() -> Result<Self> {
        let ports = new_bh_lock!(RBTree::new(), c"rds_rdma::port_usage");
        Ok(Self {
            ports: KBox::pin_init(ports, GFP_KERNEL)?,
            has_entries: AtomicFlag::new(false),
        })
    }

    /// Whether [`PortUsage::charge`] is to see the messages of a batch.
    #[inline]
    pub(super) fn is_counting(&self, path: &Path) -> bool {
        is_memory_short(path) || self.has_entries.load(Relaxed)
    }

    /// Counts a message that takes `cost` bytes, unless there is no need. Returns whether it has,
    /// which the caller must record as a `credit` of 1 in the header. The core ignores that field.
    #[cold]
    pub(super) fn charge(&self, path: &Path, header: &Header, cost: usize) -> bool {
        let (port, mut ports) = (port_of(path, header), self.ports.lock());
        if ports.get(&port).is_none() && port.2 != 0 && is_memory_short(path) {
            let _ = ports.try_create_and_insert(port, Usage::default(), GFP_ATOMIC | __GFP_NOWARN);
            self.has_entries.store(true, Relaxed);
        }
        let Some(usage) = ports.get_mut(&port) else {
            return false;
        };
        usage.overhead += cost - header.message_len();
        if usage.overhead > MOST_OVERHEAD {
            // Each time, since the core may have cleared the bit.
            rds::congestion::set_local_port(path, port.2, true);
            usage.has_congested = true;
        }
        true
    }

    /// Undoes [`PortUsage::charge`], if that has counted the message.
    #[inline]
    pub(crate) fn uncharge(&self, path: &Path, header: &[u8; HEADER_LEN], cost: usize) {
        if Header::from_bytes(*header).credit != 0 {
            self.uncharge_counted(path, &Header::from_bytes(*header), cost);
        }
    }

    #[cold]
    pub(super) fn uncharge_counted(&self, path: &Path, header: &Header, cost: usize) {
        let (port, mut ports) = (port_of(path, header), self.ports.lock());
        let Some(usage) = ports.get_mut(&port) else {
            return;
        };
        usage.overhead -= cost - header.message_len();
        // Not before: only when the socket is empty is the core sure not to want the bit either.
        if usage.overhead == 0 {
            if usage.has_congested {
                rds::congestion::set_local_port(path, port.2, false);
            }
            ports.remove(&port);
            self.has_entries.store(!ports.is_empty(), Relaxed);
        }
    }
}
