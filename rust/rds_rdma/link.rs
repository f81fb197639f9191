// SPDX-License-Identifier: GPL-2.0

//! RDS as a protocol of the RDMA layer. A *link* is one QP in a connection's life.
//!
//! The layer's `Connection` calls these methods as an attempt goes on. They pass each step to the
//! connect engine, and keep the QP's two queues in the connection's [`DataPath`].
//!
//! [`DataPath`]: crate::data_path::DataPath

use crate::conn::Conn;
use crate::connect_slots::{Claim, ConnectSlots, RECOVERY_SLOT_MS};
use crate::counters::Counter;
use crate::data_path::DataTransport;
use crate::devices::{DeviceList, RdsDevice};
use crate::events;
use crate::heartbeats::Heartbeats;
use crate::peer_limit::{PeerLimit, Share};
use crate::probers::{Prober, Probers};
use crate::qp_config::{self, PeersMet};
use crate::reason::Cause;
use crate::recv_memory::Waiter;
use crate::recv_queue::{self, RecvQueue};
use crate::send_queue::{Payload, SendQueue, WrOwner};
use crate::status::{Event, QpSummary, Status};
use kernel::prelude::*;
use kernel::sync::atomic::{AtomicFlag, Relaxed};
use kernel::time::{delay::fsleep, Delta, Msecs};
use kernel_ext::lock::BhLock;
use kernel_ext::system::Time;
use rdma_ulp::cm::{PrivateData, Source};
use rdma_ulp::{
    Config, ConnectionInfo, Device, DropReason, Next, Protocol, Queues, RecvBuffer, RecvLayout,
    Rejection, Stopped,
};
use rds::Path;
use rds_proto::connect::{Connect, Instant, Phase, QpParams, SetupError};
use rds_proto::datapath::{self, Connection};
use rds_proto::handshake::{Refusal, REJECT_DATA};
use rds_proto::host::{Failure, Host};
use rds_proto::private_data::Features;
use rds_proto::rx::io::RecvQueue as _;
use rds_proto::rx::Rx;
use rds_proto::tx::Tx;

/// What making a link needs of the transport.
pub(crate) trait LinkTransport: DataTransport {
    fn status(path: &Path<Self>) -> &Status;
    /// Where its QP leaves from, while it has one.
    fn source(path: &Path<Self>) -> &BhLock<Option<Source>>;
    /// Whether it counts against the [`PeerLimit`].
    fn is_for_peer(path: &Path<Self>) -> &AtomicFlag;
    fn peer_limit(&self) -> &PeerLimit;
    fn probers(&self) -> &Probers;
    fn devices(&self) -> &DeviceList<Path<Self>>;
    fn connect_slots(&self) -> &ConnectSlots<Self>;
    fn recovery_slots(&self) -> &ConnectSlots<Self>;
    fn heartbeats(&self) -> &Heartbeats<Self>;
    fn peers_met(&self) -> &PeersMet;
}

/// What a connection's worker lends to its links, one after the other.
pub(crate) struct LinkState<T: LinkTransport> {
    engine: Connect,
    /// The engine's time counts from here.
    epoch: Time,
    claim: Claim,
    recovery_claim: Claim,
    /// When that got its slot, while it has one.
    recovery_began: Option<Time>,
    prober: Prober,
    share: Share,
    /// The limit on peers has refused the present link.
    is_over_limit: bool,
    /// Kept from `config` for `prepare`.
    params: Option<QpParams>,
    /// The device that the connection is attached to, while its `DataPath` has queues.
    device: Option<RdsDevice<Path<T>>>,
}

impl<T: LinkTransport> LinkState<T> {
    pub(crate) fn new() -> Self {
        Self {
            engine: Connect::default(),
            epoch: Time::now(),
            claim: Claim::default(),
            recovery_claim: Claim::default(),
            recovery_began: None,
            prober: Prober::default(),
            share: Share::default(),
            is_over_limit: false,
            params: None,
            device: None,
        }
    }

    pub(crate) fn engine(&mut self) -> &mut Connect {
        &mut self.engine
    }

    pub(crate) fn instant(&self, time: Time) -> Instant {
        Instant((time - self.epoch).as_nanos())
    }

    pub(crate) fn now(&self) -> Instant {
        self.instant(Time::now())
    }

    pub(crate) fn enter(&mut self, path: &Path<T>, phase: Phase) {
        if !matches!(phase, Phase::Resolving | Phase::Probing | Phase::Connecting) {
            path.transport().connect_slots().release(&mut self.claim);
            self.release_recovery_slot(path);
        }
        if !matches!(phase, Phase::Resolving | Phase::Probing) {
            path.transport().probers().leave(&mut self.prober);
        }
        self.engine.enter(phase, self.now());
        path.trace().state(phase.name());
    }

    /// Whether it may begin an attempt now. If not, it is woken when its turn comes.
    pub(crate) fn take_turn(&mut self, path: &Path<T>) -> bool {
        // One that has joined the queue stays in it, or all would leave it together.
        if !self.engine.is_recovering(self.now()) && !self.recovery_claim.is_waiting() {
            return true;
        }
        let (slots, claim) = (path.transport().recovery_slots(), &mut self.recovery_claim);
        if slots.try_take(claim) {
            self.recovery_began = Some(Time::now());
            return true;
        }
        !claim.is_waiting() && slots.wait(claim, path).is_err()
    }

    /// How much longer it may keep its recovery slot. It gives up one that it has had for too long.
    pub(crate) fn turn_left_ms(&mut self, path: &Path<T>) -> Option<Msecs> {
        let left = RECOVERY_SLOT_MS - self.recovery_began?.elapsed().as_millis();
        if left <= 0 {
            self.release_recovery_slot(path);
            return None;
        }
        Some(left as Msecs)
    }

    fn release_recovery_slot(&mut self, path: &Path<T>) {
        self.recovery_began = None;
        let slots = path.transport().recovery_slots();
        slots.release(&mut self.recovery_claim);
    }

    /// Whether it has waited for a connect slot, and now has one.
    pub(crate) fn got_slot(&mut self, path: &Path<T>) -> bool {
        self.claim.is_waiting() && path.transport().connect_slots().try_take(&mut self.claim)
    }

    /// Keeps the MR pool's WRs, refills and new frames away from a link that is about to stop.
    pub(crate) fn detach(&mut self, path: &Path<T>) {
        if let Some(device) = self.device.take() {
            path.transport().heartbeats().remove(path);
            device.detach(path);
            datapath::quiesce(&Conn(path));
        }
        *T::source(path).lock() = None;
        path.transport().peer_limit().release(&mut self.share);
        self.is_over_limit = false;
    }
}

/// Takes the queues of a link that has stopped, destroys its QP, and settles the WRs that it held.
pub(crate) fn close<T: LinkTransport>(path: &Path<T>, stopped: Stopped) {
    if !datapath::deliver_kept_frames(&Conn(path), |ms| fsleep(Delta::from_millis(ms.into()))) {
        // This takes a second on an ordered workqueue, which limits the rate of the line.
        pr_warn!(
            "connection {:?} to {:?} tos {}: no memory for its last messages\n",
            path.local().ip,
            path.remote().ip,
            path.tos()
        );
    }
    let Some((tx, recv)) = take_queues(path) else {
        return;
    };
    let at_ack = tx.reports_at_ack();
    let (send_queue, unfinished) = KBox::into_inner(tx).into_parts();
    send_queue.close(unfinished, at_ack, |send, give_back| {
        stopped.close(Queues::<Link<T>> { send, recv }, give_back);
    });
    // Messages whose operations have just been reported can be freed now.
    path.drop_acked(Conn(path).shared().sequences().peer_ack());
}

fn take_queues<T: LinkTransport>(
    path: &Path<T>,
) -> Option<(KBox<Tx<SendQueue>>, rdma_ulp::RecvQueue)> {
    let conn = Conn(path);
    T::status(path).set_qp(None);
    let tx = conn.lock_tx().take();
    let rx = conn.lock_rx().take();
    let recv = KBox::into_inner(rx?).into_queue(&conn).into_raw();
    Some((tx?, recv))
}

pub(crate) struct Link<T: LinkTransport>(Path<T>);

impl<T: LinkTransport> Clone for Link<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: LinkTransport> Link<T> {
    pub(crate) fn new(path: &Path<T>) -> Self {
        Self(path.clone())
    }

    #[inline]
    fn conn(&self) -> Conn<'_, T> {
        Conn(&self.0)
    }

    /// The error that ends the attempt.
    fn setup_failed(&self, error: SetupError) -> Error {
        match error {
            SetupError::NoMemory => ENOMEM,
            SetupError::BadReply => EPROTO,
            SetupError::OutOfOrder => EINVAL,
            SetupError::MemoryCap => {
                self.conn().drop_for(Cause::MemoryCap);
                ENOBUFS
            }
        }
    }

    fn summary(&self, state: &LinkState<T>, established: &ConnectionInfo) -> Option<QpSummary> {
        let conn = self.conn();
        let mut info = state.device.as_ref()?.mr_pool().info();
        info.gids = established.gids;
        info.sl = self.0.tos() & 0xf;
        info.max_recv_wr = conn.lock_rx().as_ref()?.queue().capacity() as u32;
        let tx = conn.lock_tx();
        let send_queue = tx.as_ref()?.queue().raw();
        info.max_send_wr = send_queue.capacity() as u32;
        info.max_send_sge = send_queue.max_sge() as u32;
        Some(QpSummary {
            info,
            qp_num: established.qp_num,
            negotiated: state.engine.negotiated()?,
        })
    }
}

impl<T: LinkTransport> Protocol for Link<T> {
    type Memory = Payload;
    type Tag = WrOwner;
    type State = LinkState<T>;

    fn wake(&self) {
        self.0.wake();
    }

    fn bound(&self, _: &mut LinkState<T>, source: &Source) {
        *T::source(&self.0).lock() = Some(source.clone());
    }

    /// An adapter carries what is for its own host with no link.
    fn fails_over(&self, _: &mut LinkState<T>, reason: DropReason) -> bool {
        reason != DropReason::LinkDown || !self.0.is_loopback()
    }

    fn should_probe(&self, state: &mut LinkState<T>, device: &Device) -> Result<bool> {
        let slots = self.0.transport().connect_slots();
        let is_iwarp = device.attr().iwarp;
        let take_slot = || slots.try_take(&mut state.claim);
        let probes = state.engine.should_probe(&self.conn(), is_iwarp, take_slot);
        if probes && is_iwarp {
            // A firewall may drop the probe, so a free slot also ends the wait.
            slots.wait(&mut state.claim, &self.0)?;
        }
        Ok(probes)
    }

    fn retry_interval(&self, state: &mut LinkState<T>) -> Option<Msecs> {
        let now = state.now();
        let join = || self.0.transport().probers().join(&mut state.prober);
        state.engine.retry_interval(now, join)
    }

    fn probe_answered(&self, state: &mut LinkState<T>) {
        state.engine.probe_answered();
        self.0.transport().connect_slots().release(&mut state.claim);
    }

    fn config(&self, state: &mut LinkState<T>, device: &Device) -> Config {
        let params = state.engine.qp_params(qp_config::offer(device));
        qp_config::config(state.params.insert(params), self.0.transport().peers_met())
    }

    fn prepare(
        &self,
        state: &mut LinkState<T>,
        queues: Queues<Self>,
        _request: Option<&[u8]>,
    ) -> Result<PrivateData> {
        let conn = self.conn();
        let Some(params) = state.params.take() else {
            conn.fail(Failure::Bug);
            return Err(EINVAL);
        };
        let transport = self.0.transport();
        let is_for_peer = T::is_for_peer(&self.0).load(Relaxed);
        if is_for_peer && !transport.peer_limit().try_take(&mut state.share) {
            state.is_over_limit = true;
            conn.drop_for(Cause::PeerLimit);
            return Err(EUSERS);
        }
        let device = queues.recv.device().clone();
        let rds_device = transport.devices().get(&device)?;

        let mr_pool = rds_device.mr_pool().clone();
        let send_queue =
            SendQueue::new(queues.send, self.0.id(), mr_pool, transport.stats().clone());
        let recv_queue = RecvQueue::new(queues.recv, params.fragment)?;
        let tx = KBox::new(Tx::new(send_queue), GFP_KERNEL)?;
        let rx = Rx::new(recv_queue, params.fragment, params.features);
        let rx = KBox::new(rx, GFP_KERNEL)?;
        T::data_path(&self.0).put_waiter(Waiter::new(self.0.id(), (), GFP_KERNEL)?);
        rds_device.attach(&self.0)?;
        state.device = Some(rds_device);
        *conn.lock_tx() = Some(tx);
        *conn.lock_rx() = Some(rx);

        let refill = || self.refill(&device).is_ok();
        let data = (state.engine).prepare(&conn, conn.key(), self.0.last_received(), refill);
        let data = data.map_err(|error| self.setup_failed(error))?;
        PrivateData::new(data.encode().as_bytes())
    }

    fn connected(&self, state: &mut LinkState<T>, info: &ConnectionInfo) -> Result {
        let conn = self.conn();
        let now = state.now();
        let connected = (state.engine).connected(&conn, conn.key(), &info.peer_data, now);
        connected.map_err(|error| self.setup_failed(error))?;
        let negotiated = state.engine.negotiated().ok_or(EINVAL)?;
        let transport = self.0.transport();
        transport.peers_met().note(negotiated.extended);
        if negotiated.features.has(Features::HEARTBEAT) {
            transport.heartbeats().add(&self.0)?;
        }
        Ok(())
    }

    fn established(&self, state: &mut LinkState<T>, info: &ConnectionInfo) {
        let (Some(summary), Some(device)) = (self.summary(state, info), &state.device) else {
            return self.conn().fail(Failure::Bug);
        };
        T::status(&self.0).set_qp(Some(summary));
        self.0.connect_complete();
        device.set_ready(&self.0);
        datapath::start(&self.conn(), info.must_send_first, info.ack_timeout);
        events::notify(&self.0, &T::status(&self.0).record(Event::Up));
    }

    #[inline]
    fn poll_send(&self) -> Next {
        datapath::poll_send(&self.conn())
    }

    #[inline]
    fn poll_recv(&self) -> Next {
        datapath::poll_recv(&self.conn())
    }

    fn missing_buffers(&self) -> Option<(usize, RecvLayout)> {
        let (count, fragment) = datapath::missing_buffers(&self.conn())?;
        Some((count, recv_queue::layout(fragment)))
    }

    fn add_buffers(&self, buffers: &mut KVec<RecvBuffer>) {
        datapath::add_buffers(&self.conn(), |queue| queue.add_spares(buffers));
    }

    fn discard(&self, state: &mut LinkState<T>) {
        state.detach(&self.0);
        drop(take_queues(&self.0));
    }

    /// The core retries, with its own back-off.
    fn should_retry(&self, _: &mut LinkState<T>, _: &Rejection) -> bool {
        false
    }

    fn rejecting(&self, state: &mut LinkState<T>) -> &'static [u8] {
        let refusal = if state.is_over_limit {
            Refusal::PeerLimit
        } else {
            Refusal::Resources
        };
        self.0.transport().stats().count_refusals(refusal, 1);
        &REJECT_DATA
    }

    fn entered(&self, state: &mut LinkState<T>, phase: rdma_ulp::Phase) {
        let phase = match phase {
            rdma_ulp::Phase::Resolving | rdma_ulp::Phase::Backoff => Phase::Resolving,
            rdma_ulp::Phase::Probing => Phase::Probing,
            rdma_ulp::Phase::Connecting => Phase::Connecting,
            rdma_ulp::Phase::Accepting => Phase::Accepting,
            rdma_ulp::Phase::Established => Phase::Up,
        };
        state.enter(&self.0, phase);
    }

    fn cm_event(&self, _: &mut LinkState<T>, name: &'static str, status: i32) {
        self.0.trace().cm(name, status);
    }

    #[inline]
    fn poller_woken(&self) {
        self.0.transport().stats().count(Counter::PollerRuns);
    }
}
