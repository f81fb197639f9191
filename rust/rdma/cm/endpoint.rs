// SPDX-License-Identifier: GPL-2.0

//! One end of one connection, or of one attempt at it.
//!
//! The queue pair is not attached to the id, so either may go first.
//!
//! `rdma_notify` is not offered. If a connection ends just after it, the connection manager never
//! cancels its reply, and destroying the id waits out the retries, for over a minute.

use super::arrival::Arrival;
use super::direct::DirectId;
use super::iwarp::IwarpId;
use super::mailbox::{Event, Mailbox, PrivateData, Wake};
use super::roll::Entry;
use super::tcp_probe::TcpProbe;
use crate::testing::{Object, Step};
use crate::{ClientHandle, Config, Device, QueuePair, RecvQueue, SendQueue};
use core::net::SocketAddr;
use core::ptr;
use kernel::error::{from_err_ptr, to_result};
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel::time::Msecs;
use kernel_ext::address::RawAddress;
use kernel_ext::drop_queue::Deferred;
use kernel_ext::memory::Memory;
use kernel_ext::thread::Thread;

/// Each outstanding read that a queue pair can serve costs it memory.
pub(crate) const MAX_DEPTH: u8 = 16;
/// A TCP connection that is closed before a siw peer has accepted it frees that peer's listener. So
/// a connect is interrupted only when it has long gone unanswered.
const DIAL_GRACE_MS: Msecs = 2000;
pub(super) const RETRY_FOR_EVER: u8 = 7;
/// Port 0 of `RDMA_PS_TCP`, on which nothing can listen.
const UNUSED_SERVICE: u64 = (sys::RDMA_PS_TCP as u64) << 16;
/// That of multicast. A request that named a real QP would end the peer's connection to it as stale.
const UNUSED_QP_NUMBER: u32 = 0x00ff_ffff;

/// What one end says when it connects or accepts.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Parameters<'a> {
    /// For the peer. A request on InfiniBand or RoCE has room for 56 bytes, or 92 with a `service`,
    /// and a reply for 196. On iWARP both have room for 239.
    pub private_data: &'a [u8],
    /// How often an unanswered packet is sent again, at most 7. The active side decides.
    pub retries: u8,
    /// On InfiniBand and RoCE, the [`Service`](super::Service) that a request is for, in place of
    /// the port of the resolved address.
    pub service: Option<u64>,
}

impl<'a> Parameters<'a> {
    /// With as many retries as there can be.
    pub fn new(private_data: &'a [u8]) -> Self {
        Self {
            private_data,
            retries: 7,
            service: None,
        }
    }
}

/// A pointer to an id, for a holder that does not outlive it.
#[derive(Clone, Copy)]
pub(super) struct RawId(pub(super) *mut sys::rdma_cm_id);

// SAFETY: Any thread may use an id.
unsafe impl Send for RawId {}
// SAFETY: The connection manager does its own locking.
unsafe impl Sync for RawId {}

impl RawId {
    /// Makes an id in the first network namespace.
    ///
    /// # Safety
    ///
    /// `context` suits `handler` until the id is destroyed.
    pub(super) unsafe fn new(
        client: &ClientHandle,
        handler: sys::rdma_cm_event_handler,
        context: *const c_void,
    ) -> Result<Self> {
        let (net, name) = (&raw mut sys::init_net, client.name().as_char_ptr());
        // SAFETY: The namespace and the name are static, and the caller vouches for the rest.
        let id = unsafe {
            sys::__rdma_create_kernel_id(
                net,
                handler,
                context.cast_mut(),
                sys::RDMA_PS_TCP,
                sys::IB_QPT_RC,
                name,
            )
        };
        let id = from_err_ptr(id)?;
        Object::CmId.count(1);
        Ok(Self(id))
    }

    /// # Safety
    ///
    /// It is null, or an id that is not used again.
    pub(super) unsafe fn destroy(self) {
        if !self.0.is_null() {
            // SAFETY: The caller vouches for it. This waits for a running handler.
            unsafe { sys::rdma_destroy_id(self.0) };
            Object::CmId.count(-1);
        }
    }
}

/// # Invariants
///
/// `raw` is null or an id that only this value destroys. Its context is `mailbox`, as are those
/// of `direct` and `iwarp`.
pub(super) struct Id {
    pub(super) raw: RawId,
    /// It has the connection, if there is one. `raw` then only has the route, or is null.
    pub(super) direct: Option<DirectId>,
    /// Likewise, for a request to an [`IwarpPort`](super::IwarpPort).
    pub(super) iwarp: Option<IwarpId>,
    /// Where a request came in, if `raw` is null.
    pub(super) arrival: Option<Arrival>,
    pub(super) mailbox: Arc<Mailbox>,
    /// Makes a request whose call may block for minutes.
    dialler: Option<Thread>,
    tcp_probe: Option<TcpProbe>,
    /// Held from the route query on, so that the connection manager hears of the device's removal
    /// only once `raw` is gone. It cancels a query without a lock, and crashes if that races with
    /// destroying the id.
    routed_on: Option<Device>,
    entry: Option<Entry>,
    client: ClientHandle,
}

impl Id {
    /// Has the mailbox told when `device` leaves.
    pub(super) fn enrol(&mut self, device: *mut sys::ib_device) -> Result {
        self.entry = Some(self.client.endpoints().enter(device, &self.mailbox)?);
        Ok(())
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        if let Some(entry) = self.entry.take() {
            self.client.endpoints().leave(entry);
        }
        if let Some(dialler) = self.dialler.take() {
            dialler.wait(DIAL_GRACE_MS);
        }
        self.direct = None;
        self.iwarp = None;
        // SAFETY: It is ours by the invariant, and the dialler has stopped.
        unsafe { self.raw.destroy() };
    }
}

/// Stops the protocol being woken.
struct Interest {
    mailbox: Arc<Mailbox>,
}

impl Drop for Interest {
    fn drop(&mut self) {
        self.mailbox.set_wake(None);
    }
}

/// One end of a connection. Dropping it disconnects, withdraws or rejects, as the case may be.
///
/// # Invariants
///
/// Outside the `cm` module it has an id that is bound to a device, or else an `arrival`.
pub struct Endpoint {
    interest: Interest,
    pub(super) id: Deferred<Id>,
}

/// [`Parameters`] and the rest of what the connection manager needs.
#[derive(Clone, Copy)]
pub(super) struct Proposal {
    data: PrivateData,
    retries: u8,
    queue_pair: u32,
    pub(super) initiator_depth: u8,
    pub(super) responder_depth: u8,
}

impl Proposal {
    pub(super) fn new(queue_pair: &QueuePair, parameters: &Parameters<'_>) -> Result<Self> {
        let limits = queue_pair.device().attr();
        Ok(Self {
            data: PrivateData::new(parameters.private_data)?,
            retries: parameters.retries.min(7),
            queue_pair: queue_pair.number(),
            initiator_depth: limits.max_qp_init_rd_atom.min(MAX_DEPTH),
            responder_depth: limits.max_qp_rd_atom.min(MAX_DEPTH),
        })
    }

    pub(super) fn name_beacon(&mut self, queue_pair: &QueuePair) -> Result {
        queue_pair
            .beacon()
            .map_or(Ok(()), |beacon| self.data.append(&beacon.notice()))
    }

    /// It points into `self`.
    pub(super) fn raw(&self) -> sys::rdma_conn_param {
        sys::rdma_conn_param {
            private_data: self.data.as_ptr().cast(),
            private_data_len: self.data.len() as u8,
            responder_resources: self.responder_depth,
            initiator_depth: self.initiator_depth,
            flow_control: 0,
            retry_count: self.retries,
            rnr_retry_count: RETRY_FOR_EVER,
            srq: 0,
            qp_num: self.queue_pair,
            qkey: 0,
        }
    }
}

impl Endpoint {
    pub(super) fn without_id(client: &ClientHandle, mailbox: Arc<Mailbox>) -> Result<Self> {
        let interest = Interest {
            mailbox: mailbox.clone(),
        };
        let id = Id {
            raw: RawId(ptr::null_mut()),
            direct: None,
            iwarp: None,
            arrival: None,
            mailbox,
            dialler: None,
            tcp_probe: None,
            routed_on: None,
            entry: None,
            client: client.clone(),
        };
        Ok(Self {
            interest,
            id: Deferred::new(id, client.drop_queue())?,
        })
    }

    /// Makes one at a local address; port 0 picks any. It fails with `EADDRNOTAVAIL` unless an
    /// RDMA device has that address. It sleeps.
    pub fn bind(client: &ClientHandle, local: SocketAddr) -> Result<Self> {
        let mut this = Self::without_id(client, Mailbox::new(None)?)?;
        let context = Arc::as_ptr(&this.id.mailbox).cast();
        // SAFETY: `Id` keeps the mailbox until it has destroyed the id.
        this.id.raw = unsafe { RawId::new(client, Some(Mailbox::handle), context) }?;
        // SAFETY: The id is alive, and the address is only used during the call.
        match to_result(unsafe {
            sys::rdma_bind_addr(this.raw()?, RawAddress::new(local).as_ptr())
        }) {
            Err(error) if error == ENOMEM || error == EADDRINUSE => Err(error),
            Ok(()) if !this.raw_device().is_null() => {
                let device = this.raw_device();
                this.id.enrol(device).map(|()| this)
            }
            _ => Err(EADDRNOTAVAIL),
        }
    }

    /// Its `rdma_cm` id, which one with an `arrival` lacks.
    pub(super) fn raw(&self) -> Result<*mut sys::rdma_cm_id> {
        let raw = self.id.raw.0;
        (!raw.is_null()).then_some(raw).ok_or(EINVAL)
    }

    fn raw_device(&self) -> *mut sys::ib_device {
        match (&self.id.direct, &self.id.iwarp) {
            (Some(direct), _) => direct.device.raw(),
            (_, Some(iwarp)) => iwarp.device.raw(),
            // SAFETY: The id is alive. Its device is set by binding, and stays from then on.
            _ => (self.raw()).map_or(ptr::null_mut(), |id| unsafe { (*id).device }),
        }
    }

    /// Its device. It fails with `ENODEV` if that is leaving.
    pub fn device(&self) -> Result<Device> {
        self.id.client.device(self.raw_device()).ok_or(ENODEV)
    }

    /// Has `wake` called for each event from now on, and at once if one is waiting.
    pub fn set_wake(&self, wake: impl Wake) -> Result {
        self.id.mailbox.set_wake(Some(KBox::new(wake, GFP_KERNEL)?));
        Ok(())
    }

    /// The next event, if there is one.
    pub fn take_event(&self) -> Option<Event> {
        self.id.mailbox.take()
    }

    /// Sleeps until the next event. It fails with `ETIMEDOUT` or `EINTR`.
    pub fn wait_event(&self, timeout: Msecs) -> Result<Event> {
        self.id.mailbox.wait(timeout)
    }

    /// The detail of the last event that had one: an error number, or InfiniBand's reason for a
    /// rejection.
    pub fn status(&self) -> i32 {
        self.id.mailbox.status()
    }

    /// What the peer sent with its request, reply or rejection.
    ///
    /// siw loses an answer that arrives together with the close of its TCP connection. That shows
    /// as a rejection with no data and the status `ECONNRESET`.
    pub fn peer_data(&self) -> PrivateData {
        self.id.mailbox.greeting().data
    }

    /// Whether a probe or a confirmed request, from the end that connected, can fail the queue pair
    /// until that end has had a frame. So it is on iWARP, between two users of this layer.
    pub fn forbids_early_probes(&self) -> bool {
        self.id.mailbox.greeting().beacon.is_some()
    }

    /// The local and the remote GID, once the route is known.
    pub fn gids(&self) -> [[u8; 16]; 2] {
        let Ok(id) = self.raw() else {
            return self.id.arrival.map(|at| at.gids).unwrap_or_default();
        };
        #[repr(C, align(8))]
        struct Aligned([[u8; 16]; 2]);
        let mut gids = Aligned([[0; 16]; 2]);
        let [local, remote] = gids.0.each_mut().map(|gid| ptr::from_mut(gid).cast());
        // SAFETY: The id is alive and has a device, and each place is the size of a GID.
        unsafe { sys::rdma_read_gids(id, local, remote) };
        gids.0
    }

    /// Starts on the way to [`Event::AddressResolved`].
    pub fn resolve_address(&mut self, remote: SocketAddr, timeout: Msecs) -> Result {
        Step::Connect.check()?;
        // SAFETY: The id is alive, and the address is copied.
        to_result(unsafe {
            sys::rdma_resolve_addr(
                self.raw()?,
                ptr::null_mut(),
                RawAddress::new(remote).as_ptr(),
                timeout as c_ulong,
            )
        })
    }

    /// Starts on the way to [`Event::RouteResolved`], for a type of service. It fails with `ENODEV`
    /// if the device is leaving.
    pub fn resolve_route(&mut self, tos: u8, timeout: Msecs) -> Result {
        Step::Connect.check()?;
        self.id.routed_on = Some(self.device()?);
        // SAFETY: The id is alive, the connection manager checks its state, and the device stays
        // until the id is destroyed.
        to_result(unsafe {
            sys::rdma_set_service_type(self.raw()?, tos.into());
            sys::rdma_resolve_route(self.raw()?, timeout as c_ulong)
        })
    }

    /// Sets the service level of a resolved route, if it has a path record.
    pub fn set_service_level(&mut self, level: u8) {
        let _ = self.with_handler_locked(|id| {
            // SAFETY: The id is alive, and the count is not 0 until the record is there for good.
            unsafe {
                if (*id).route.num_pri_alt_paths != 0 && !(*id).route.path_rec.is_null() {
                    (*(*id).route.path_rec).sl = level & 0xf;
                }
            }
            Ok(())
        });
    }

    pub(super) fn with_handler_locked<R>(
        &self,
        action: impl FnOnce(*mut sys::rdma_cm_id) -> Result<R>,
    ) -> Result<R> {
        let id = self.raw()?;
        // SAFETY: The id is alive.
        unsafe { sys::rdma_lock_handler(id) };
        let result = action(id);
        // SAFETY: It was locked above.
        unsafe { sys::rdma_unlock_handler(id) };
        result
    }

    /// Makes a queue pair for this connection, ready for receive buffers. It sleeps.
    ///
    /// `M` is the memory that requests may carry, and `T` a tag that comes back with them.
    pub fn queue_pair<M: Memory, T: Send + 'static>(
        &self,
        config: &Config,
    ) -> Result<(QueuePair, SendQueue<M, T>, RecvQueue)> {
        let port = match self.id.arrival {
            Some(arrival) => arrival.port,
            // SAFETY: The id is alive, and its port is set with its device.
            None => unsafe { (*self.raw()?).port_num },
        };
        let made = QueuePair::new(&self.device()?, port, config)?;
        self.advance(&made.0, sys::IB_QPS_INIT, None)?;
        Ok(made)
    }

    /// Moves a queue pair of this endpoint's device to `state`.
    pub(super) fn advance(
        &self,
        queue_pair: &QueuePair,
        state: sys::ib_qp_state,
        accepted: Option<&Proposal>,
    ) -> Result {
        if queue_pair.device().raw() != self.raw_device() {
            return Err(EINVAL);
        }
        Step::Connect.check()?;
        // SAFETY: Zero is valid for every attribute.
        let mut attributes: sys::ib_qp_attr = unsafe { core::mem::zeroed() };
        let mut mask = 0;
        attributes.qp_state = state;
        match (&self.id.direct, self.id.iwarp.as_ref().zip(self.id.arrival)) {
            (Some(direct), _) => direct.describe(&mut attributes, &mut mask),
            (_, Some((iwarp, at))) => iwarp.describe(at.port, &mut attributes, &mut mask),
            _ => self.with_handler_locked(|id| {
                // SAFETY: The id is alive and has a device. The lock keeps its state still.
                to_result(unsafe { sys::rdma_init_qp_attr(id, &mut attributes, &mut mask) })
            }),
        }?;
        attributes.min_rnr_timer = sys::IB_RNR_TIMER_000_32 as u8;
        if queue_pair.device().attr().iwarp {
            attributes.qp_access_flags |=
                (sys::IB_ACCESS_REMOTE_READ | sys::IB_ACCESS_REMOTE_WRITE) as c_int;
        }
        if let Some(proposal) = accepted {
            attributes.max_rd_atomic = proposal.initiator_depth;
            attributes.max_dest_rd_atomic = proposal.responder_depth;
        }
        queue_pair.modify(&mut attributes, mask)
    }

    fn has_asked(&self) -> bool {
        self.id.dialler.is_some() || self.id.direct.is_some() || self.id.tcp_probe.is_some()
    }

    fn request_service(&mut self, service: u64, proposal: &Proposal) -> Result {
        // SAFETY: `Id` keeps the mailbox until it has dropped the id.
        let direct = unsafe { DirectId::for_mailbox(self.device()?, &self.id.mailbox) }?;
        let sent = self.with_handler_locked(|id| {
            // SAFETY: The id is alive and locked, and has that device.
            unsafe { direct.request(id, service, proposal) }
        });
        self.id.direct = Some(direct);
        sent
    }

    /// Asks whether a host is at the end of the route, in place of [`Endpoint::connect`] and with no
    /// queue pair. One that is there answers with [`Event::Rejected`], and none of its protocols
    /// hears of it. On iWARP it is a TCP connect to port 0, which a firewall may drop. It sleeps.
    pub fn probe(&mut self) -> Result {
        if self.has_asked() {
            return Err(EINVAL);
        }
        if self.device()?.attr().iwarp {
            // SAFETY: `with_handler_locked` passes an id that is alive and locked.
            let start = |id| unsafe { TcpProbe::start(id, self.id.mailbox.clone()) };
            self.id.tcp_probe = Some(self.with_handler_locked(start)?);
            return Ok(());
        }
        let proposal = Proposal {
            data: PrivateData::EMPTY,
            retries: 0,
            queue_pair: UNUSED_QP_NUMBER,
            initiator_depth: 0,
            responder_depth: 0,
        };
        self.request_service(UNUSED_SERVICE, &proposal)
    }

    /// Sends the request, which leads to [`Event::Replied`]. Post receive buffers first.
    pub fn connect(&mut self, queue_pair: &QueuePair, parameters: &Parameters<'_>) -> Result {
        if queue_pair.device().raw() != self.raw_device() || self.has_asked() {
            return Err(EINVAL);
        }
        Step::Connect.check()?;
        let (id, mut proposal) = (RawId(self.raw()?), Proposal::new(queue_pair, parameters)?);
        if let (Some(service), false) = (parameters.service, queue_pair.device().attr().iwarp) {
            return self.request_service(service, &proposal);
        }
        proposal.name_beacon(queue_pair)?;
        let connect = move || {
            // SAFETY: This runs only while the id is alive. The proposal is copied during the call.
            to_result(unsafe { sys::rdma_connect({ id }.0, &mut proposal.raw()) })
        };
        if !queue_pair.device().attr().iwarp {
            return connect();
        }
        self.advance(queue_pair, sys::IB_QPS_RTR, None)?;
        // siw waits here for TCP, which the protocol may want to give up on.
        let (number, mailbox) = (queue_pair.hold_number(), self.id.mailbox.clone());
        self.id.dialler = Some(Thread::spawn(c"rdma_ulp_dial", move || {
            let connected = connect();
            drop(number);
            if let Err((event, status)) = connected.map_err(Event::of_failed_dial) {
                mailbox.file(event, status.to_errno());
            }
        })?);
        Ok(())
    }

    /// Completes the connection after [`Event::Replied`]. The queue pair can then send.
    pub fn establish(&mut self, queue_pair: &QueuePair) -> Result {
        if queue_pair.device().attr().iwarp {
            return queue_pair.light_beacon(self.id.mailbox.greeting().beacon, true);
        }
        for state in [sys::IB_QPS_INIT, sys::IB_QPS_RTR, sys::IB_QPS_RTS] {
            self.advance(queue_pair, state, None)?;
        }
        if let Some(direct) = &self.id.direct {
            return direct.confirm();
        }
        // SAFETY: The id is alive and locked. With no parameters this answers a reply.
        self.with_handler_locked(|id| to_result(unsafe { sys::rdma_accept(id, ptr::null_mut()) }))
    }

    /// Ends it now. It sleeps, on iWARP until a request that has been sent is answered or times out.
    pub fn close(self) {
        let Self { interest, id } = self;
        drop(interest);
        drop(id.into_inner());
    }
}
