// SPDX-License-Identifier: GPL-2.0

//! The connections of a listener that `accept` has not yet taken.

use crate::connection::{Connection, Phase};
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel_ext::fifo::{Fifo, Node};
use socket::events;

#[derive(Default)]
pub(crate) struct Backlog {
    pub(crate) ready: Fifo<Arc<Connection>>,
    /// Those that are still in their handshake.
    unready: usize,
    /// As with TCP, there is room for one more than this.
    pub(crate) limit: usize,
}

impl Backlog {
    pub(crate) fn len(&self) -> usize {
        self.ready.len() + self.unready
    }
}

/// A place in a backlog, for a connection in its handshake.
pub(crate) struct Ticket {
    listener: Arc<Connection>,
    place: Option<Node<Arc<Connection>>>,
}

impl Ticket {
    /// `None` if the backlog is full.
    pub(crate) fn new(listener: Arc<Connection>, child: Arc<Connection>) -> Result<Option<Self>> {
        let place = Some(Node::new(child, GFP_KERNEL)?);
        let mut state = listener.state.lock();
        if state.backlog.len() > state.backlog.limit {
            return Ok(None);
        }
        state.backlog.unready += 1;
        drop(state);
        Ok(Some(Self { listener, place }))
    }

    /// Offers the connection to `accept`. Returns `false` if nobody listens any more.
    pub(crate) fn redeem(mut self) -> bool {
        let mut state = self.listener.state.lock();
        let Some(place) = self.place.take_if(|_| state.phase == Phase::Listening) else {
            return false;
        };
        state.backlog.unready -= 1;
        state.backlog.ready.push(place);
        state.wake(events::READABLE);
        true
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if self.place.is_some() {
            self.listener.state.lock().backlog.unready -= 1;
        }
    }
}
