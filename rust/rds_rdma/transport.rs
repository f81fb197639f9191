// SPDX-License-Identifier: GPL-2.0

//! What the core calls, and the state that all connections share.

use crate::adapter::Adapters;
use crate::budget::Tally;
use crate::connection::Connection;
use crate::counters::Stats;
use crate::dialling::Slots;
use crate::log::Log;
use crate::receiver::{PortUsage, Refiller};
use crate::regions::Loan;
use crate::{receiver, sender, Path};
use core::net::IpAddr;
use kernel::prelude::*;
use kernel::sync::atomic::Relaxed;
use kernel::sync::Arc;
use kernel_ext::system;
use rdma_ulp::cm::Endpoint;
use rdma_ulp::{ClientHandle, Device};
use rds::{
    Address, ConnectionInfo, Key, Keys, Lendable, Message, Position, State, Transport, HEADER_LEN,
};

pub(crate) struct Rdma {
    pub(crate) client: ClientHandle,
    pub(crate) adapters: Arc<Adapters>,
    pub(crate) stats: Arc<Stats>,
    pub(crate) log: Log,
    pub(crate) receive_memory: Tally,
    pub(crate) refiller: Refiller,
    pub(crate) port_usage: PortUsage,
    pub(crate) dial_slots: Slots,
    /// Tells this load of the module, and so its message numbers, from any other. It is not 0.
    pub(crate) incarnation: u64,
}

impl Rdma {
    pub(crate) fn new(
        client: ClientHandle,
        adapters: Arc<Adapters>,
        stats: Arc<Stats>,
    ) -> Result<Self> {
        Ok(Self {
            client,
            refiller: Refiller::new(adapters.clone())?,
            port_usage: PortUsage::new()?,
            dial_slots: Slots::new()?,
            adapters,
            stats,
            log: Log::new()?,
            receive_memory: Tally::new(),
            incarnation: system::random().max(1),
        })
    }

    fn device_at(&self, address: Address) -> Result<Device> {
        Endpoint::bind(&self.client, address.with_port(0))?.device()
    }
}

impl Transport for Rdma {
    type Connection = Connection;
    type Region = Loan;

    fn serves(&self, address: Address) -> Result {
        let on_its_interface = match address.ip {
            // The connection manager would take it for an address of any interface that it names.
            IpAddr::V6(ip) if address.is_link_local() => {
                system::interface_has_address(address.scope, ip)
            }
            _ => true,
        };
        match on_its_interface && self.device_at(address).is_ok() {
            true => Ok(()),
            false => Err(EADDRNOTAVAIL),
        }
    }

    fn new_connection() -> impl PinInit<Connection> {
        Connection::new()
    }

    fn connect(path: &Path) {
        path.control.lock().connect(path);
    }

    fn shut_down(path: &Path) {
        path.control.lock().shut_down(path);
    }

    fn attend(path: &Path) {
        path.control.lock().attend(path);
    }

    fn refill(path: &Path) -> Result {
        let refilled = receiver::top_up(path);
        sender::resume(path, |_| ());
        refilled
    }

    fn send_operations(path: &Path, message: &Message) -> Result {
        path.needs_flush.store(true, Relaxed);
        path.sender
            .lock()
            .as_deref_mut()
            .ok_or(ENOTCONN)?
            .take_operations(path, message)
    }

    #[inline]
    fn send(path: &Path, message: &Message, position: Position) -> Result<usize> {
        sender::take(path, message, position)
    }

    #[inline]
    fn sent_all(path: &Path) {
        sender::flush(path);
    }

    #[inline]
    fn consumed(path: &Path, header: &[u8; HEADER_LEN], cost: usize) {
        path.transport().port_usage.uncharge(path, header, cost);
        path.unread.change(-(cost as isize));
        path.transport().receive_memory.change(-(cost as isize));
        path.transport().refiller.freed(path);
    }

    fn register(
        &self,
        local: Address,
        path: Option<&Path>,
        memory: Lendable,
        keys: &Keys,
    ) -> Result<(Loan, Key)> {
        let of_link = path.and_then(|path| Some(path.sender.lock().as_ref()?.adapter().clone()));
        let adapter = match of_link.or_else(|| self.adapters.serving(local)) {
            Some(adapter) => adapter,
            None => self
                .adapters
                .of(&self.device_at(local).map_err(|_| ENODEV)?)?,
        };
        Loan::new(adapter, path, memory, keys)
    }

    fn flush_regions(&self) {
        self.adapters.each(|adapter| adapter.flush());
    }

    fn counter(&self, index: usize) -> Option<([&'static str; 3], u64)> {
        crate::counters::get(&self.stats, index)
    }

    fn describe(path: &Path) -> ConnectionInfo {
        let link = path
            .record
            .lock()
            .link
            .filter(|_| path.state() == State::Up);
        link.map(|link| link.info).unwrap_or_default()
    }
}
