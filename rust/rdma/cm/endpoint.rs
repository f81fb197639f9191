// SPDX-License-Identifier: GPL-2.0

//! The public handle of a CM id: one end of one connection, or of one attempt at it.
//!
//! [`super::id`] says who owns the id in each state.

use super::conn_param::{ConnParam, Parameters, PeerConnParam};
use super::event::{Event, Wake};
use super::event_queue::EventQueue;
use super::id::CmId;
use super::private_data::PrivateData;
use super::rdma_cm::RdmaCmId;
use super::source::Source;
use super::tcp_probe::TcpProbe;
use crate::client::handle::ClientHandle;
use crate::client::id_table::IdKey;
use crate::device::Device;
use crate::qp::Config;
use crate::queue_pair::QueuePair;
use crate::quirks::Quirk;
use crate::recv::RecvQueue;
use crate::send::SendQueue;
use crate::testing::Step;
use core::net::SocketAddr;
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel::time::Msecs;
use kernel_ext::drop_queue::Deferred;
use kernel_ext::memory::Memory;
use kernel_ext::netns::NetNs;

/// The service id of port 0 in `RDMA_PS_TCP`, on which nothing can listen.
const UNUSED_SERVICE_ID: u64 = (sys::RDMA_PS_TCP as u64) << 16;

/// The part of an endpoint whose drop sleeps.
struct Inner {
    id: CmId,
    tcp_probe: Option<TcpProbe>,
    /// A request or a probe has been sent. Each attempt needs a new endpoint.
    is_used: bool,
    table_key: Option<IdKey>,
    client: ClientHandle,
}

impl Drop for Inner {
    fn drop(&mut self) {
        if let Some(key) = self.table_key {
            self.client.ids().remove(key);
        }
    }
}

/// Stops the protocol being woken as soon as the endpoint is dropped, though the id may outlive that.
struct WakeGuard(Arc<EventQueue>);

impl Drop for WakeGuard {
    fn drop(&mut self) {
        self.0.set_wake(None);
    }
}

/// One end of one connection, or of one attempt at it: a CM id and the queue of its events.
///
/// The [module's page](super) gives the order of the calls. An endpoint is used once, so after any
/// failure make a new one. Dropping it disconnects, withdraws the request or rejects, as the case
/// may be. Its QP is a separate value, and either may be dropped first.
///
/// # Invariants
///
/// Outside the `cm` module it has an id, which is bound to a device.
#[doc(
    alias = "rdma_cm_id",
    alias = "ib_cm_id",
    alias = "iw_cm_id",
    alias = "CmId"
)]
pub struct Endpoint {
    events: WakeGuard,
    inner: Deferred<Inner>,
}

impl Endpoint {
    /// Makes one with no id yet. The passive side gives the peer's `request`.
    pub(super) fn new(client: &ClientHandle, request: Option<PeerConnParam>) -> Result<Self> {
        let inner = Inner {
            id: CmId::Unset,
            tcp_probe: None,
            is_used: false,
            table_key: None,
            client: client.clone(),
        };
        Ok(Self {
            events: WakeGuard(EventQueue::new(request)?),
            inner: Deferred::new(inner, client.drop_queue())?,
        })
    }

    pub(super) fn events(&self) -> &Arc<EventQueue> {
        &self.events.0
    }

    pub(super) fn id(&self) -> &CmId {
        &self.inner.id
    }

    /// Gives a new endpoint its id, whose events must go to [`Endpoint::events`].
    pub(super) fn set_id(&mut self, id: CmId) {
        self.inner.id = id;
    }

    /// Has [`Event::DeviceRemoved`] queued when `device` leaves.
    pub(super) fn watch_removal(&mut self, device: *mut sys::ib_device) -> Result {
        let key = self
            .inner
            .client
            .ids()
            .insert(device, self.events().clone())?;
        self.inner.table_key = Some(key);
        Ok(())
    }

    /// Has [`Event::SourceLost`] queued if its address, GID or link goes, or has gone. It sleeps.
    pub(crate) fn watch_source(&self) -> Result {
        let source = self.id().source(self.device()?)?;
        let ids = self.inner.client.ids();
        ids.between_announcements(|| self.events().watch_source(source));
        Ok(())
    }

    /// Where it leaves from, after [`Endpoint::watch_source`].
    pub(crate) fn source(&self) -> Option<&Source> {
        self.events().source()
    }

    /// Makes an endpoint at a local address of the first network namespace. Port 0 picks any. It
    /// sleeps.
    ///
    /// It fails with `EADDRNOTAVAIL` unless an RDMA device has that address, and with `EADDRINUSE`
    /// if the port is taken.
    #[doc(alias = "rdma_create_id", alias = "rdma_bind_addr")]
    pub fn bind(client: &ClientHandle, local: SocketAddr) -> Result<Self> {
        Self::bind_in(client, &NetNs::init(), local)
    }

    /// As [`Endpoint::bind`], with the addresses, routes and ports of `netns`, which it holds.
    ///
    /// On iWARP it fails with `EOPNOTSUPP` in any namespace but the first. siw and erdma make their
    /// sockets in that of the calling thread, and other drivers look routes up in the first.
    pub fn bind_in(client: &ClientHandle, netns: &NetNs, local: SocketAddr) -> Result<Self> {
        let mut this = Self::new(client, None)?;
        let id = RdmaCmId::with_events(client, netns, this.events())?;
        this.set_id(CmId::Rdma(id));
        match this.inner.id.rdma_cm_mut()?.bind(local) {
            Err(error) if error == ENOMEM || error == EADDRINUSE => return Err(error),
            Err(_) => return Err(EADDRNOTAVAIL),
            Ok(()) => {}
        }
        // A wildcard or a loopback address binds to no device.
        let device = this.id().device();
        if device.is_null() {
            return Err(EADDRNOTAVAIL);
        }
        if !netns.is_init() {
            this.check_confined_to(netns)?;
        }
        this.watch_removal(device)?;
        // INVARIANT: The id is bound to `device`.
        Ok(this)
    }

    /// Fails unless the bound id's packets would leave by an interface of `netns`.
    ///
    /// For an address that is not on Ethernet, `cma_validate_port()` takes an equal GID of any
    /// namespace (Linux 7.3.8). Any user can give a namespace's `lo` one of the host's addresses.
    fn check_confined_to(&self, netns: &NetNs) -> Result {
        let device = self.device().map_err(|_| EADDRNOTAVAIL)?;
        if device.attr().iwarp {
            return Err(EOPNOTSUPP);
        }
        match self.id().rdma_cm()?.bound_interface(&device) {
            Some(interface) if interface.netns == *netns => Ok(()),
            _ => Err(EADDRNOTAVAIL),
        }
    }

    /// The endpoint's device. It fails with `ENODEV` if that is leaving.
    pub fn device(&self) -> Result<Device> {
        self.inner.client.device(self.id().device()).ok_or(ENODEV)
    }

    /// Has `wake` called for each event from now on, and at once if one is waiting.
    pub fn set_wake(&self, wake: impl Wake) -> Result {
        self.events().set_wake(Some(KBox::new(wake, GFP_KERNEL)?));
        Ok(())
    }

    /// The next event, if there is one.
    pub fn take_event(&self) -> Option<Event> {
        self.events().pop()
    }

    /// Sleeps until the next event. It fails with `ETIMEDOUT` or `EINTR`.
    pub fn wait_event(&self, timeout: Msecs) -> Result<Event> {
        self.events().wait(timeout)
    }

    /// The status of the last event that had one.
    ///
    /// That is a negative errno, but for a reject on InfiniBand or RoCE: there it is the positive
    /// `enum ib_cm_rej_reason`.
    pub fn status(&self) -> i32 {
        self.events().status()
    }

    /// The private data of the peer's request, reply or reject.
    ///
    /// siw loses an answer that arrives together with the close of its TCP connection. That shows
    /// as a reject with no data and the status `-ECONNRESET`.
    #[doc(alias = "private_data")]
    pub fn peer_data(&self) -> PrivateData {
        self.events().peer().data()
    }

    /// Whether the active side must receive a SEND before it stages a probe or a confirmed SEND.
    ///
    /// That is so on iWARP, between two users of this layer. A probe there reads an MR of the
    /// peer's, which is not valid before the peer's first SEND.
    pub(crate) fn forbids_early_probes(&self) -> bool {
        self.events().peer().probe_mr().is_some()
    }

    /// The local and the remote GID, once the route is known.
    #[doc(alias = "rdma_read_gids")]
    pub fn gids(&self) -> [[u8; 16]; 2] {
        self.id().gids()
    }

    /// Starts to resolve the peer's address, which ends in [`Event::AddressResolved`] or
    /// [`Event::AddressError`]. It sleeps.
    #[doc(alias = "rdma_resolve_addr")]
    pub fn resolve_address(&mut self, remote: SocketAddr, timeout: Msecs) -> Result {
        Step::Connect.check()?;
        self.inner.id.rdma_cm_mut()?.resolve_addr(remote, timeout)
    }

    /// Starts to resolve the route for a type of service, which ends in [`Event::RouteResolved`] or
    /// [`Event::RouteError`]. With 0, RoCE uses the port's default. It fails with `ENODEV` if the
    /// device is leaving. It sleeps.
    #[doc(alias = "rdma_resolve_route", alias = "rdma_set_service_type")]
    pub fn resolve_route(&mut self, tos: u8, timeout: Msecs) -> Result {
        Step::Connect.check()?;
        let device = self.device()?;
        self.inner
            .id
            .rdma_cm_mut()?
            .resolve_route(device, tos, timeout)
    }

    /// Sets the service level (SL) of a resolved route, if it has a path record. It sleeps.
    pub fn set_service_level(&mut self, level: u8) {
        // The passive side of a service id takes its path from the REQ.
        if let Ok(id) = self.id().rdma_cm() {
            id.lock().set_service_level(level);
        }
    }

    /// Makes a QP for this connection, with its two queues. It is ready for receive buffers. It
    /// sleeps.
    ///
    /// `M` is the memory that send WRs may own, and `T` a tag that comes back with them.
    #[doc(alias = "rdma_create_qp", alias = "ib_create_qp")]
    pub fn queue_pair<M: Memory, T: Send + 'static>(
        &self,
        config: &Config,
    ) -> Result<(QueuePair, SendQueue<M, T>, RecvQueue)> {
        let (qp, send, recv) = QueuePair::new(&self.device()?, self.id().port_num()?, config)?;
        self.modify_qp(&qp, sys::IB_QPS_INIT, None)?;
        Ok((qp, send, recv))
    }

    /// Moves a QP of this endpoint's device to `state`. The passive side gives its `reply`.
    pub(super) fn modify_qp(
        &self,
        qp: &QueuePair,
        state: sys::ib_qp_state,
        reply: Option<&ConnParam>,
    ) -> Result {
        if qp.device().raw() != self.id().device() {
            return Err(EINVAL);
        }
        Step::Connect.check()?;
        // SAFETY: `ib_qp_attr` has only integers and pointers, for which zero is valid.
        let mut attr: sys::ib_qp_attr = unsafe { core::mem::zeroed() };
        let mut mask = 0;
        attr.qp_state = state;
        self.id().init_qp_attr(&mut attr, &mut mask)?;
        attr.min_rnr_timer = sys::IB_RNR_TIMER_000_32 as u8;
        if qp.device().attr().iwarp {
            attr.qp_access_flags |=
                (sys::IB_ACCESS_REMOTE_READ | sys::IB_ACCESS_REMOTE_WRITE) as c_int;
        }
        if let Some(reply) = reply {
            reply.set_depths(&mut attr);
        }
        qp.modify(&mut attr, mask)
    }

    /// Claims the endpoint for its one request or probe.
    fn begin_attempt(&mut self) -> Result {
        if self.inner.is_used || !self.events().is_active() {
            return Err(EINVAL);
        }
        self.inner.is_used = true;
        Ok(())
    }

    fn send_req(&mut self, service_id: u64, param: &ConnParam) -> Result {
        let device = self.device()?;
        self.inner
            .id
            .send_req(device, &self.events.0, service_id, param)
    }

    /// Asks whether a host is at the end of the route, in place of [`Endpoint::connect`] and with no
    /// QP. It sleeps.
    ///
    /// A host that is there answers with [`Event::Rejected`], and none of its protocols hears of it.
    /// On iWARP this is a TCP connect to port 0, which a firewall may drop.
    pub fn probe(&mut self) -> Result {
        self.begin_attempt()?;
        if !self.device()?.attr().iwarp {
            return self.send_req(UNUSED_SERVICE_ID, &ConnParam::WITHOUT_QP);
        }
        let probe = TcpProbe::start(self.id().rdma_cm()?, self.events().clone())?;
        self.inner.tcp_probe = Some(probe);
        Ok(())
    }

    /// Sends the request: a REQ, or on iWARP an MPA request. Post receive buffers first. It sleeps,
    /// but does not wait for the peer.
    ///
    /// The answer is [`Event::Replied`], or an event that says why there is none.
    #[doc(alias = "rdma_connect", alias = "ib_send_cm_req")]
    pub fn connect(&mut self, queue_pair: &QueuePair, parameters: &Parameters<'_>) -> Result {
        let device = queue_pair.device();
        if device.raw() != self.id().device() {
            return Err(EINVAL);
        }
        self.begin_attempt()?;
        Step::Connect.check()?;
        let param = ConnParam::new(device.attr(), queue_pair.number(), parameters)?;
        if device.attr().iwarp {
            return self.connect_iwarp(queue_pair, param);
        }
        match parameters.service {
            Some(service_id) => self.send_req(service_id, &param),
            None => self.inner.id.rdma_cm_mut()?.connect(&param),
        }
    }

    /// An error of the driver's connect becomes an event, whether or not a thread makes the call.
    fn connect_iwarp(&mut self, qp: &QueuePair, mut param: ConnParam) -> Result {
        param.add_probe_mr(qp.probe_mr())?;
        self.modify_qp(qp, sys::IB_QPS_RTR, None)?;
        let shares_tcp_ports = qp.device().has_quirk(Quirk::SharesTcpPorts);
        let events = self.events().clone();
        // The driver looks the QP up by its number, so the QP must stay until the call has returned.
        let qp_num_hold = qp.hold_qp_num();
        let done = move |connected: Result| {
            drop(qp_num_hold);
            if let Err(error) = connected {
                let (event, status) = Event::from_iwarp_error(error, shares_tcp_ports);
                events.push(event, status.to_errno());
            }
        };
        let id = self.inner.id.rdma_cm_mut()?;
        if qp.device().has_quirk(Quirk::BlockingConnect) {
            return id.connect_in_thread(param, done);
        }
        done(id.connect(&param));
        Ok(())
    }

    /// Completes the connection after [`Event::Replied`]: moves the QP to RTS, and sends the RTU. The
    /// QP can then send. It sleeps.
    #[doc(alias = "RTU", alias = "ib_send_cm_rtu")]
    pub fn establish(&mut self, queue_pair: &QueuePair) -> Result {
        if queue_pair.device().attr().iwarp {
            // The driver has moved the QP to RTS, and iWARP has no RTU.
            return queue_pair.connect_probe_mr(self.events().peer().probe_mr(), true);
        }
        // INIT again, since the QP's access flags depend on the REP.
        for state in [sys::IB_QPS_INIT, sys::IB_QPS_RTR, sys::IB_QPS_RTS] {
            self.modify_qp(queue_pair, state, None)?;
        }
        self.id().send_rtu()
    }

    /// Disconnects and destroys the id now, where dropping the endpoint would leave that to a worker.
    ///
    /// It sleeps, on iWARP until a request that has been sent is answered or times out.
    #[doc(alias = "rdma_destroy_id", alias = "rdma_disconnect")]
    pub fn close(self) {
        let Self { events, inner } = self;
        drop(events);
        drop(inner.into_inner());
    }
}

/// The RDMA device that has the address `local`, or `EADDRNOTAVAIL` if none has. It sleeps.
pub fn device_at(client: &ClientHandle, mut local: SocketAddr) -> Result<Device> {
    local.set_port(0);
    Endpoint::bind(client, local)?.device()
}
