// SPDX-License-Identifier: GPL-2.0

//! What `bind` and `connect` remember from one call to the next.

use core::net::SocketAddr;

#[derive(Default)]
pub(crate) struct Binding {
    /// What the socket holds in its namespace's ports.
    address: Option<SocketAddr>,
    /// `connect` has picked that port, and only for its attempt.
    is_implicit: bool,
    /// `connect` has yet to report how an attempt went.
    is_connect_pending: bool,
}

impl Binding {
    pub(crate) fn address(&self) -> Option<SocketAddr> {
        self.address
    }

    pub(crate) fn bind(&mut self, address: SocketAddr) {
        self.address = Some(address);
        self.is_implicit = false;
    }

    pub(crate) fn bind_for_connect(&mut self, address: SocketAddr) {
        self.address = Some(address);
        self.is_implicit = true;
    }

    /// Forgets the address, and returns it, if it was only for an attempt to connect.
    pub(crate) fn take_implicit(&mut self) -> Option<SocketAddr> {
        if self.is_implicit {
            self.address.take()
        } else {
            None
        }
    }

    pub(crate) fn is_connect_pending(&self) -> bool {
        self.is_connect_pending
    }

    pub(crate) fn set_connect_pending(&mut self, is_pending: bool) {
        self.is_connect_pending = is_pending;
    }
}
