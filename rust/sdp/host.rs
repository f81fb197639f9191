// SPDX-License-Identifier: GPL-2.0

//! The module's tables and its way to the RDMA layer, which each socket and each worker holds.

use crate::conn_table::ConnTable;
use crate::listeners::Listeners;
use crate::namespace::Namespace;
use crate::ports::Ports;
use crate::shared::Shared;
use kernel::prelude::*;
use kernel::sync::MutexGuard;
use kernel_ext::netns::NetNs;
use kernel_ext::owner::{Owner, Ref};
use kernel_ext::pernet::PerNet;
use rdma_ulp::ClientHandle;

#[pin_data]
pub(crate) struct Host {
    listeners: Listeners,
    /// After `listeners`. Its drop waits for namespaces that are being dismantled, and they can wait
    /// for a device that a queued request holds.
    namespaces: PerNet<Namespace>,
    #[pin]
    connections: ConnTable,
    shared: Ref<Shared>,
    client: ClientHandle,
}

impl Host {
    pub(crate) fn listeners(&self) -> &Listeners {
        &self.listeners
    }

    pub(crate) fn namespace<'a>(&'a self, netns: &'a NetNs) -> &'a Namespace {
        self.namespaces.get(netns)
    }

    pub(crate) fn lock_ports<'a>(&'a self, netns: &'a NetNs) -> MutexGuard<'a, Ports> {
        self.namespace(netns).lock_ports()
    }

    pub(crate) fn connections(&self) -> &ConnTable {
        &self.connections
    }

    pub(crate) fn shared(&self) -> &Ref<Shared> {
        &self.shared
    }

    pub(crate) fn client(&self) -> &ClientHandle {
        &self.client
    }
}

/// Owns the host. Dropping it aborts the connections that closed sockets have left, and sleeps
/// until their workers have finished.
pub(crate) struct HostOwner(Owner<Host>);

impl HostOwner {
    pub(crate) fn new(
        client: &ClientHandle,
        shared: Ref<Shared>,
        listeners: Listeners,
    ) -> Result<Self> {
        let host = try_pin_init!(Host {
            listeners,
            namespaces: PerNet::new()?,
            connections <- ConnTable::new(),
            shared,
            client: client.clone(),
        });
        Owner::new::<Error>(host, GFP_KERNEL).map(Self)
    }

    pub(crate) fn share(&self) -> Ref<Host> {
        self.0.share()
    }
}

impl Drop for HostOwner {
    fn drop(&mut self) {
        self.0.connections.reset_all();
    }
}
