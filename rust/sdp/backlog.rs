// SPDX-License-Identifier: GPL-2.0

//! The connections of a listener that `accept` has not yet taken.

use kernel_ext::fifo::{Fifo, Node};

pub(crate) struct Backlog<T> {
    /// Established ones, oldest first.
    ready: Fifo<T>,
    /// How many are still in their handshake.
    unready: usize,
    limit: usize,
}

impl<T> Backlog<T> {
    pub(crate) fn new() -> Self {
        Self {
            ready: Fifo::new(),
            unready: 0,
            limit: 0,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.ready.len() + self.unready
    }

    pub(crate) fn limit(&self) -> usize {
        self.limit
    }

    pub(crate) fn set_limit(&mut self, limit: usize) {
        self.limit = limit;
    }

    pub(crate) fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    /// Counts a new handshake, if there is room. As with TCP, one more than the limit fits.
    pub(crate) fn begin_handshake(&mut self) -> bool {
        let has_room = self.len() <= self.limit;
        self.unready += usize::from(has_room);
        has_room
    }

    pub(crate) fn end_handshake(&mut self) {
        self.unready -= 1;
    }

    pub(crate) fn push(&mut self, connection: Node<T>) {
        self.ready.push(connection);
    }

    pub(crate) fn pop(&mut self) -> Option<T> {
        self.ready.pop().map(Node::into_inner)
    }

    pub(crate) fn take_ready(&mut self) -> Fifo<T> {
        core::mem::take(&mut self.ready)
    }
}
