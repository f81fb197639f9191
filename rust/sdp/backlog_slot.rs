// SPDX-License-Identifier: GPL-2.0

//! A place in a listener's backlog, for a connection that is in its handshake.

use crate::connection::Connection;
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel_ext::fifo::Node;
use sdp_proto::lifecycle::Phase;
use socket::events;

pub(crate) struct BacklogSlot {
    listener: Arc<Connection>,
    /// Allocated ahead, so that [`BacklogSlot::fill`] cannot fail. `None` once that has used it.
    node: Option<Node<Arc<Connection>>>,
}

impl BacklogSlot {
    /// `None` if the backlog is full.
    pub(crate) fn new(listener: Arc<Connection>, child: Arc<Connection>) -> Result<Option<Self>> {
        let node = Some(Node::new(child, GFP_KERNEL)?);
        if !listener.lock().backlog.begin_handshake() {
            return Ok(None);
        }
        Ok(Some(Self { listener, node }))
    }

    /// Offers the connection to `accept`. Returns `false` if nobody listens any more.
    pub(crate) fn fill(mut self) -> bool {
        let mut state = self.listener.lock();
        if state.life().phase() != Phase::Listening {
            return false;
        }
        let Some(node) = self.node.take() else {
            return false;
        };
        state.backlog.end_handshake();
        state.backlog.push(node);
        state.sock.waiters.wake(events::READABLE);
        true
    }
}

impl Drop for BacklogSlot {
    fn drop(&mut self) {
        if self.node.is_some() {
            self.listener.lock().backlog.end_handshake();
        }
    }
}
