// SPDX-License-Identifier: GPL-2.0

//! What the RDS core calls, and the state that all connections share.

use crate::conn::Conn;
use crate::connect_slots::{ConnectSlots, RECOVERY_SLOTS, REQUEST_SLOTS};
use crate::counters::{self, Stats};
use crate::data_path::{DataPath, DataTransport};
use crate::delivery;
use crate::devices::{DeviceList, RdsDevice};
use crate::heartbeats::Heartbeats;
use crate::link::LinkTransport;
use crate::mr_pool::MrHandle;
use crate::peer_limit::PeerLimit;
use crate::port_usage::PortUsage;
use crate::probers::Probers;
use crate::qp_config::PeersMet;
use crate::recv_memory::RecvMemory;
use crate::recv_queue::Fragments;
use crate::request::RequestSlot;
use crate::status::Status;
use crate::worker::{Worker, WorkerState, WorkerTransport};
use core::net::IpAddr;
use kernel::prelude::*;
use kernel::sync::atomic::{AtomicFlag, Full};
use kernel::sync::{new_mutex, Arc, Mutex};
use kernel_ext::lock::BhLock;
use kernel_ext::ratelimit::RateLimit;
use kernel_ext::{new_bh_lock, system};
use rdma_ulp::cm::{self, Source};
use rdma_ulp::{ClientHandle, Device};
use rds::{
    Address, ConnectionInfo, Message, MrMemory, MrOps, PathOps, Position, Rkey, RkeySet, State,
    Transport, HEADER_LEN,
};
use rds_proto::datapath::{self, Stopped};
use rds_proto::{control, rx, tx};

pub(crate) type Path = rds::Path<Rdma>;
pub(crate) type Handle = rds::Handle<Rdma>;

/// The transport's part of one of the core's connections. It outlasts each QP.
#[pin_data]
pub(crate) struct Connection {
    #[pin]
    data_path: DataPath,
    /// Only the connection's ordered workqueue takes it, so it is never contended.
    #[pin]
    worker: Mutex<WorkerState<Rdma>>,
    #[pin]
    request_slot: RequestSlot,
    #[pin]
    status: Status,
    #[pin]
    source: BhLock<Option<Source>>,
    is_for_peer: AtomicFlag,
    /// An address or a link has changed, and the worker has yet to hear of it.
    has_network_changed: AtomicFlag,
}

impl Connection {
    /// Whether it has a QP on the port that has its address now.
    fn has_its_address(&self) -> bool {
        let source = self.source.lock();
        source.as_ref().is_some_and(Source::has_its_address)
    }
}

pub(crate) struct Rdma {
    client: ClientHandle,
    devices: Arc<DeviceList<Path>>,
    stats: Arc<Stats>,
    log_limit: RateLimit,
    recv_memory: RecvMemory,
    port_usage: PortUsage,
    connect_slots: ConnectSlots<Self>,
    recovery_slots: ConnectSlots<Self>,
    heartbeats: Heartbeats<Self>,
    peers_met: PeersMet,
    peer_limit: PeerLimit,
    probers: Probers,
    incarnation: u64,
}

impl Rdma {
    pub(crate) fn new(
        client: ClientHandle,
        devices: Arc<DeviceList<Path>>,
        stats: Arc<Stats>,
    ) -> Result<Self> {
        let all_devices = devices.clone();
        let wake_waiter = move |id, waiter| {
            // One that has no QP gets a new waiter with its next.
            if let Some(path) = all_devices.find_map(|device| device.connection(id)) {
                path.data_path.put_waiter(waiter);
                Conn(&path).end_wait_for_memory();
            }
        };
        Ok(Self {
            client,
            devices,
            stats,
            log_limit: RateLimit::new()?,
            recv_memory: RecvMemory::new(wake_waiter)?,
            port_usage: PortUsage::new()?,
            connect_slots: ConnectSlots::new(REQUEST_SLOTS)?,
            recovery_slots: ConnectSlots::new(RECOVERY_SLOTS)?,
            heartbeats: Heartbeats::new()?,
            peers_met: PeersMet::new(),
            peer_limit: PeerLimit::new(),
            probers: Probers::new(),
            incarnation: system::random().max(1),
        })
    }

    /// Tells a connection's worker that an address or a link has changed.
    pub(crate) fn note_network_change(path: &Path) {
        path.has_network_changed.xchg(true, Full);
        path.wake();
    }

    /// The device that has the address `local`. A connection from there knows it sooner than the CM.
    fn device_for_mr(&self, local: Address) -> Result<RdsDevice<Path>> {
        let serves = |device: &RdsDevice<Path>| {
            let newest = device.newest_from(local)?;
            newest.has_its_address().then(|| device.clone())
        };
        if let Some(device) = self.devices.find_map(serves) {
            return Ok(device);
        }
        self.devices
            .get(&self.device_at(local).map_err(|_| ENODEV)?)
    }

    fn device_at(&self, address: Address) -> Result<Device> {
        cm::device_at(&self.client, address.with_port(0))
    }
}

impl DataTransport for Rdma {
    #[inline]
    fn data_path(path: &Path) -> &DataPath {
        &path.data_path
    }

    #[inline]
    fn stats(&self) -> &Arc<Stats> {
        &self.stats
    }

    #[inline]
    fn recv_memory(&self) -> &RecvMemory {
        &self.recv_memory
    }

    #[inline]
    fn port_usage(&self) -> &PortUsage {
        &self.port_usage
    }

    fn incarnation(&self) -> u64 {
        self.incarnation
    }
}

impl LinkTransport for Rdma {
    fn status(path: &Path) -> &Status {
        &path.status
    }

    fn source(path: &Path) -> &BhLock<Option<Source>> {
        &path.source
    }

    fn is_for_peer(path: &Path) -> &AtomicFlag {
        &path.is_for_peer
    }

    fn peer_limit(&self) -> &PeerLimit {
        &self.peer_limit
    }

    fn probers(&self) -> &Probers {
        &self.probers
    }

    fn devices(&self) -> &DeviceList<Path> {
        &self.devices
    }

    fn connect_slots(&self) -> &ConnectSlots<Self> {
        &self.connect_slots
    }

    fn recovery_slots(&self) -> &ConnectSlots<Self> {
        &self.recovery_slots
    }

    fn heartbeats(&self) -> &Heartbeats<Self> {
        &self.heartbeats
    }

    fn peers_met(&self) -> &PeersMet {
        &self.peers_met
    }
}

impl WorkerTransport for Rdma {
    fn request_slot(path: &Path) -> &RequestSlot {
        &path.request_slot
    }

    fn client(&self) -> &ClientHandle {
        &self.client
    }

    fn log_limit(&self) -> &RateLimit {
        &self.log_limit
    }
}

impl PathOps for Rdma {
    type Connection = Connection;

    fn conn_alloc() -> impl PinInit<Connection> {
        pin_init!(Connection {
            data_path <- DataPath::new(),
            worker <- new_mutex!(WorkerState::new()),
            request_slot <- RequestSlot::new(),
            status <- Status::new(),
            source <- new_bh_lock!(None, c"rds_rdma::source"),
            is_for_peer: AtomicFlag::new(false),
            has_network_changed: AtomicFlag::new(false),
        })
    }

    fn conn_path_connect(path: &Path) {
        control::connect(&mut Worker::new(path, &mut path.worker.lock()));
    }

    fn conn_path_shutdown(path: &Path) {
        control::shutdown(&mut Worker::new(path, &mut path.worker.lock()));
    }

    fn work(path: &Path) {
        let mut state = path.worker.lock();
        let mut worker = Worker::new(path, &mut state);
        if path.has_network_changed.xchg(false, Full) {
            worker.network_changed();
        }
        control::work(&mut worker);
    }

    fn recv_path(path: &Path) -> Result {
        rx::request_refill(&Conn(path));
        Ok(())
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
        let pool_of_qp = path.filter(|path| path.has_its_address()).and_then(|path| {
            let tx = path.data_path.lock_tx();
            tx.as_ref().map(|tx| tx.queue().mr_pool().clone())
        });
        let pool = match pool_of_qp {
            Some(pool) => pool,
            None => self.device_for_mr(local)?.mr_pool().clone(),
        };
        MrHandle::new(pool, path.map(Path::id), memory, rkeys)
    }

    fn flush_mrs(&self) {
        self.devices.for_each(|device| device.mr_pool().flush());
    }
}

#[inline]
fn errno(stopped: Stopped) -> Error {
    match stopped {
        Stopped::NoQp => ENOTCONN,
        Stopped::Busy => EBUSY,
    }
}

impl Transport for Rdma {
    type Payload = Fragments;

    fn laddr_check(&self, address: Address) -> Result {
        let is_on_its_interface = match address.ip {
            // The CM would accept a link-local address on any interface that the scope names.
            IpAddr::V6(ip) if address.is_link_local() => {
                system::interface_has_address(address.scope, ip)
            }
            _ => true,
        };
        if !is_on_its_interface || self.device_at(address).is_err() {
            return Err(EADDRNOTAVAIL);
        }
        Ok(())
    }

    #[inline]
    fn xmit(path: &Path, message: &Message, position: Position) -> Result<usize> {
        let position = tx::io::Position {
            sent: position.sent,
            cursor: position.cursor,
        };
        datapath::xmit(&Conn(path), message, position).map_err(errno)
    }

    fn xmit_ops(path: &Path, message: &Message) -> Result {
        datapath::xmit_operations(&Conn(path), message).map_err(errno)
    }

    #[inline]
    fn xmit_path_complete(path: &Path) {
        datapath::xmit_path_complete(&Conn(path));
    }

    #[inline]
    fn inc_free(path: &Path, header: &[u8; HEADER_LEN], cost: usize) {
        delivery::uncharge(path, &Conn(path), header, cost);
    }

    fn counter(&self, index: usize) -> Option<([&'static str; 3], u64)> {
        counters::get(&self.stats, index)
    }

    fn conn_info(path: &Path) -> ConnectionInfo {
        match path.status.get().qp {
            Some(qp) if path.state() == State::Up => qp.info,
            _ => ConnectionInfo::default(),
        }
    }
}
