// SPDX-License-Identifier: GPL-2.0

//! SDP on the layer's connection: the Hello and the HelloAck, and the way from a CQ to the engine.

use crate::backlog_slot::BacklogSlot;
use crate::connection::{Connection, Kernel, State};
use crate::rx_pool::FIRST_SIZE;
use crate::rx_queue::RxQueue;
use crate::settings;
use crate::tx_queue::{TxQueue, WrMemory};
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel_ext::job::Trigger;
use kernel_ext::system::random;
use rdma_ulp::cm::PrivateData;
use rdma_ulp::{
    Config, ConnectionInfo, Device, DropReason, Next, Protocol, Queues, RecvBuffer, RecvLayout,
    Rejection, SendQueue,
};
use sdp_proto::credits::MAX_BUFS;
use sdp_proto::hello::{Buffers, Hello, Refusal, BUSY, HELLO_LEN};
use sdp_proto::io::Tag;
use sdp_proto::offer::{Key, Offer};
use sdp_proto::reason::Cause;
use sdp_proto::stay::Stay;
use sdp_proto::{Confirm, Counter, Link};

const MAX_SEND_WR: usize = 48;
/// The pages of a reader that one RDMA read WR fills. A SEND needs far fewer SGEs.
const MAX_SEND_SGE: usize = 16;

/// The queues of a QP whose handshake is under way.
struct Prepared {
    send: SendQueue<WrMemory, Tag>,
    recv: RxQueue,
    /// What our Hello or HelloAck has announced.
    own: Buffers,
}

/// What the handshake holds until the engine or the listener takes it over.
#[derive(Default)]
pub(crate) struct Handshake {
    prepared: Option<Prepared>,
    /// The peer's first buffers, once its Hello or HelloAck is known.
    peer: Option<Buffers>,
    /// It is the passive side, and has yet to be established.
    is_accepting: bool,
    /// Its place in its listener's backlog.
    slot: Option<BacklogSlot>,
    /// If the connection is to carry a TCP stream.
    offer: Option<(Offer, Key)>,
    confirm: Option<Confirm>,
}

impl Handshake {
    pub(crate) fn active() -> Self {
        Self::default()
    }

    pub(crate) fn passive(peer: Buffers, slot: Option<BacklogSlot>) -> Self {
        Self {
            peer: Some(peer),
            is_accepting: true,
            slot,
            ..Self::default()
        }
    }

    pub(crate) fn with_offer(mut self, offer: Offer, key: Key) -> Self {
        self.offer = Some((offer, key));
        self
    }

    fn hello_ack(&mut self, own: Buffers) -> Result<PrivateData> {
        let Some((offer, key)) = self.offer else {
            return PrivateData::new(&own.ack());
        };
        let (ack, confirm) = offer.answer(key, own, random());
        self.confirm = Some(Confirm::Expect(confirm));
        PrivateData::new(&ack)
    }

    fn read_hello_ack(&mut self, data: &[u8]) -> Option<()> {
        self.peer = Some(Buffers::parse_ack(data)?);
        if let Some((offer, key)) = self.offer {
            self.confirm = Some(Confirm::Send(offer.verify_answer(key, data)?));
        }
        Some(())
    }

    /// Gives the queues to the engine.
    fn attach(&mut self, state: &mut State, info: &ConnectionInfo) {
        let (Some(Prepared { send, recv, own }), Some(peer)) = (self.prepared.take(), self.peer)
        else {
            return state.engine.invariant_broken(&mut state.sock);
        };
        let send = TxQueue::new(send, info.qp_num, state.sock.label.id);
        let mut link = Link::<Kernel>::new(send, recv, own, peer, info.must_send_first);
        if let Some(confirm) = self.confirm {
            link.carry_tcp(confirm);
        }
        state.engine.attach(link);
    }

    /// Opens the passive side and offers it to `accept`, unless that has been done.
    pub(crate) fn finish_accept(&mut self, connection: &Connection) {
        if !core::mem::take(&mut self.is_accepting) {
            return;
        }
        let mut guard = connection.lock();
        let state = &mut *guard;
        state.engine.established(&mut state.sock);
        drop(guard);
        connection.stats().count(Counter::Accepts);
        if self.slot.take().is_some_and(|slot| !slot.fill()) {
            connection.lock().abort(Cause::Aborted);
        }
    }
}

#[derive(Clone)]
pub(crate) struct SdpProtocol {
    connection: Arc<Connection>,
    worker: Arc<Trigger>,
}

impl SdpProtocol {
    pub(crate) fn new(connection: Arc<Connection>, worker: Arc<Trigger>) -> Self {
        Self { connection, worker }
    }

    fn hello(
        &self,
        handshake: &Handshake,
        buffers: Buffers,
        device: &Device,
    ) -> Result<PrivateData> {
        let label = self.connection.lock().sock.label;
        let hello = Hello {
            source: label.local,
            destination: label.remote,
            buffers,
            wanted_size: FIRST_SIZE,
        };
        let with_port = match handshake.offer {
            Some((offer, key)) => offer.encode(key, buffers),
            None => hello.encode(),
        };
        // Elsewhere the service id gives the port, and a REQ has no room for it.
        if device.attr().iwarp {
            PrivateData::new(&with_port)
        } else {
            PrivateData::new(with_port.split_at(HELLO_LEN).0)
        }
    }
}

impl Protocol for SdpProtocol {
    type Memory = WrMemory;
    type Tag = Tag;
    type State = Handshake;

    fn wake(&self) {
        self.worker.schedule_now();
    }

    /// A TCP connection goes on over TCP, and is offered again from its new port.
    fn fails_over(&self, handshake: &mut Handshake, reason: DropReason) -> bool {
        handshake.offer.is_some() && reason != DropReason::LinkDown
    }

    fn config(&self, _: &mut Handshake, _: &Device) -> Config {
        let mut config = Config::default();
        config.max_send_wr = MAX_SEND_WR;
        config.max_unsignaled = MAX_SEND_WR;
        config.max_send_sge = MAX_SEND_SGE;
        config.max_recv_wr = MAX_BUFS;
        config.recv_data_len = RecvBuffer::MAX_DATA;
        config.context = settings::POLL_MODE.get().context();
        config
    }

    fn prepare(
        &self,
        handshake: &mut Handshake,
        queues: Queues<Self>,
        request: Option<&[u8]>,
    ) -> Result<PrivateData> {
        let send = queues.send;
        let mut recv = RxQueue::new(queues.recv)?;
        let count = recv.reserve_first(&mut self.connection.lock().sock);
        let own = recv.post_first(count)?;
        let private_data = match request {
            Some(_) => handshake.hello_ack(own),
            None => self.hello(handshake, own, send.device()),
        };
        handshake.prepared = Some(Prepared { send, recv, own });
        private_data
    }

    fn connected(&self, handshake: &mut Handshake, info: &ConnectionInfo) -> Result {
        if info.is_active {
            handshake.read_hello_ack(&info.peer_data).ok_or(EPROTO)?;
        } else {
            // Frames may arrive before the RTU.
            handshake.attach(&mut self.connection.lock(), info);
        }
        Ok(())
    }

    fn established(&self, handshake: &mut Handshake, info: &ConnectionInfo) {
        if !info.is_active {
            return handshake.finish_accept(&self.connection);
        }
        self.connection.stats().count(Counter::Connects);
        // Both under one lock: a socket whose attempt can still fail, and be made again, has no link.
        let state = &mut *self.connection.lock();
        handshake.attach(state, info);
        state.engine.established(&mut state.sock);
    }

    #[inline]
    fn poll_send(&self) -> Next {
        let state = &mut *self.connection.lock();
        state.engine.poll_send(&mut state.sock)
    }

    #[inline]
    fn poll_recv(&self) -> Next {
        let state = &mut *self.connection.lock();
        state.engine.poll_recv(&mut state.sock)
    }

    fn discard(&self, handshake: &mut Handshake) {
        handshake.prepared = None;
    }

    fn missing_buffers(&self) -> Option<(usize, RecvLayout)> {
        let engine = &self.connection.lock().engine;
        Some((
            engine.missing_buffers(),
            engine.link()?.recv_queue().layout(),
        ))
    }

    fn add_buffers(&self, buffers: &mut KVec<RecvBuffer>) {
        let state = &mut *self.connection.lock();
        state.engine.supply_buffers(&mut state.sock, |queue| {
            while let Some(buffer) = buffers.pop() {
                queue.add_spare(buffer);
            }
        });
    }

    fn should_retry(&self, handshake: &mut Handshake, rejection: &Rejection) -> bool {
        let is_busy = rejection.peer_data.starts_with(BUSY);
        if is_busy && handshake.offer.is_some() {
            // No program waits, so it tries again by a back-off of its own.
            let state = &mut *self.connection.lock();
            state.engine.return_to_tcp(&mut state.sock, Stay::Busy);
            return false;
        }
        rejection.is_transient || is_busy
    }

    fn rejecting(&self, _: &mut Handshake) -> &'static [u8] {
        self.connection.shared().refuse(Refusal::NoMemory)
    }

    fn cm_event(&self, _: &mut Handshake, name: &'static str, _status: i32) {
        self.connection.lock().sock.label.event(name);
    }
}
