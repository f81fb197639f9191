// SPDX-License-Identifier: GPL-2.0

//! What the core calls, and the state that all connections share.

use crate::budget::Tally;
use crate::connection::{fail, Connection};
use crate::counters::Stats;
use crate::devices::{DeviceList, Member, RdsDevice};
use crate::dialling::Slots;
use crate::log::Log;
use crate::mr_pool::MrHandle;
use crate::reason::Cause;
use crate::receiver::{PortUsage, Refiller};
use crate::{receiver, sender, Path};
use core::net::IpAddr;
use kernel::prelude::*;
use kernel::sync::atomic::Relaxed;
use kernel::sync::Arc;
use kernel_ext::system;
use rdma_ulp::cm::Endpoint;
use rdma_ulp::{ClientHandle, Device};
use rds::{
    Address, ConnectionInfo, Message, MrMemory, MrOps, PathId, PathOps, Position, Rkey, RkeySet,
    State, Transport, HEADER_LEN,
};

pub(crate) struct Rdma {
    pub(crate) client: ClientHandle,
    pub(crate) devices: Arc<DeviceList<Path>>,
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
        devices: Arc<DeviceList<Path>>,
        stats: Arc<Stats>,
    ) -> Result<Self> {
        Ok(Self {
            client,
            refiller: Refiller::new(devices.clone())?,
            port_usage: PortUsage::new()?,
            dial_slots: Slots::new()?,
            devices,
            stats,
            log: Log::new()?,
            receive_memory: Tally::new(),
            incarnation: system::random().max(1),
        })
    }

    fn device_at(&self, address: Address) -> Result<Device> {
        Endpoint::bind(&self.client, address.with_port(0))?.device()
    }

    /// The device of a connection from `local` that is up, or else the one that has that address.
    fn device_for_mr(&self, local: Address) -> Result<RdsDevice<Path>> {
        let is_from_local = |path: &Path| {
            path.local().ip == local.ip
                && (!local.is_link_local() || path.local().scope == local.scope)
        };
        match self.devices.find(|device| device.has_ready(is_from_local)) {
            Some(device) => Ok(device),
            None => self
                .devices
                .get(&self.device_at(local).map_err(|_| ENODEV)?),
        }
    }
}

impl PathOps for Rdma {
    type Connection = Connection;

    fn conn_alloc() -> impl PinInit<Connection> {
        Connection::new()
    }

    fn conn_path_connect(path: &Path) {
        path.control.lock().connect(path);
    }

    fn conn_path_shutdown(path: &Path) {
        path.control.lock().shut_down(path);
    }

    fn recv_path(path: &Path) -> Result {
        let refilled = receiver::top_up(path);
        sender::resume(path, |_| ());
        refilled
    }

    fn work(path: &Path) {
        path.control.lock().attend(path);
    }
}

impl MrOps for Rdma {
    type Mr = MrHandle;

    fn get_mr(
        &self,
        local: Address,
        path: Option<&Path>,
        memory: MrMemory,
        rkeys: &RkeySet,
    ) -> Result<(MrHandle, Rkey)> {
        let of_link = path.and_then(|path| Some(path.sender.lock().as_ref()?.mr_pool().clone()));
        let pool = match of_link {
            Some(pool) => pool,
            None => self.device_for_mr(local)?.mr_pool().clone(),
        };
        MrHandle::new(pool, path.map(Path::id), memory, rkeys)
    }

    fn flush_mrs(&self) {
        self.devices.for_each(|device| device.mr_pool().flush());
    }
}

impl Transport for Rdma {
    fn laddr_check(&self, address: Address) -> Result {
        let on_its_interface = match address.ip {
            // The connection manager would take it for an address of any interface that it names.
            IpAddr::V6(ip) if address.is_link_local() => {
                system::interface_has_address(address.scope, ip)
            }
            _ => true,
        };
        if on_its_interface && self.device_at(address).is_ok() {
            Ok(())
        } else {
            Err(EADDRNOTAVAIL)
        }
    }

    #[inline]
    fn xmit(path: &Path, message: &Message, position: Position) -> Result<usize> {
        sender::take(path, message, position)
    }

    fn xmit_ops(path: &Path, message: &Message) -> Result {
        path.needs_flush.store(true, Relaxed);
        path.sender
            .lock()
            .as_deref_mut()
            .ok_or(ENOTCONN)?
            .take_operations(path, message)
    }

    #[inline]
    fn xmit_path_complete(path: &Path) {
        sender::flush(path);
    }

    #[inline]
    fn inc_free(path: &Path, header: &[u8; HEADER_LEN], cost: usize) {
        path.transport().port_usage.uncharge(path, header, cost);
        path.unread.change(-(cost as isize));
        path.transport().receive_memory.change(-(cost as isize));
        path.transport().refiller.freed(path);
    }

    fn counter(&self, index: usize) -> Option<([&'static str; 3], u64)> {
        crate::counters::get(&self.stats, index)
    }

    fn conn_info(path: &Path) -> ConnectionInfo {
        let link = path
            .record
            .lock()
            .link
            .filter(|_| path.state() == State::Up);
        link.map(|link| link.info).unwrap_or_default()
    }
}

impl Member for Path {
    fn id(&self) -> PathId {
        Path::id(self)
    }

    fn has_failed(&self) -> bool {
        Connection::has_failed(self)
    }

    fn post_mr_wrs(&self) {
        sender::pump(self);
    }

    fn resume_sending(&self) {
        sender::request_resume(self);
    }

    fn request_completion(&self) {
        if self.has_quiet_errand.load(Relaxed) {
            self.wake();
        }
    }

    fn device_removed(&self) {
        fail(self, Cause::DeviceRemoved);
    }
}
