// SPDX-License-Identifier: GPL-2.0

//! The two queues of a connection, and the conversation that runs over them.

mod buffers;
mod receive;
mod tick;
mod transmit;

use crate::budget::{Charge, Direction, Purpose};
use crate::connection::{Connection, State};
use crate::reason::Cause;
use crate::settings;
use buffers::Pool;
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel_ext::bytes::{Bytes, CHUNK, LARGE_CHUNK};
use kernel_ext::memory::Either;
use kernel_ext::pinned::PinnedPages;
use kernel_ext::system::Time;
use rdma_ulp::cm::Endpoint;
use rdma_ulp::{Config, Next, Poll, QpEvent, QueuePair, RecvBuffer, RecvQueue, SendQueue};
use sdp_proto::conversation::Conversation;
use sdp_proto::credits::{LEAST_OPEN, MOST_BUFFERS};
use sdp_proto::frame::HEADER_LEN;
use sdp_proto::hello::Buffers;

pub(crate) use buffers::FIRST_SIZE;

const SEND_RING: usize = 48;
/// The pages of a reader that one request fills. A frame needs far fewer pieces.
const READ_SPANS: usize = 16;
/// The most payload in a frame, either way.
const MOST_PAYLOAD: usize = 2 * LARGE_CHUNK;
/// The most that one packet of InfiniBand or RoCE carries. Every other size divides it.
const PACKET: usize = 4096;

pub(crate) type Payload = Either<Bytes, PinnedPages>;

/// What a request that has finished was for.
pub(crate) enum Tag {
    /// Registering or invalidating the region of a loan.
    Loan,
    Fetch,
    /// DisConn or AbortConn has reached the peer.
    Close,
    Abort,
    Probe,
}

/// Whether a message that ends the connection has been sent, and has arrived.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Farewell {
    Unneeded,
    Owed,
    Sent,
    Delivered,
}

pub(crate) struct Queues {
    pub(crate) send: SendQueue<Payload, Tag>,
    pub(crate) recv: RecvQueue,
    /// What it starts with.
    pub(crate) buffers: Buffers,
    pub(crate) pool: Pool,
}

impl State {
    /// Reserves the memory for a new link's receive buffers. Returns how many it may post.
    fn first_buffers(&mut self, pool: &Pool) -> usize {
        let wanted = self.fill().open_buffers(CHUNK).unwrap_or(MOST_BUFFERS);
        let memory = pool.memory_for(wanted);
        let has_all =
            |charge: &mut Charge| charge.reserve(Direction::Receive, memory, Purpose::Speed);
        if self.charge.as_mut().is_some_and(has_all) {
            wanted
        } else {
            LEAST_OPEN
        }
    }
}

impl Queues {
    /// Makes a queue pair, with its first buffers posted.
    pub(crate) fn new(endpoint: &Endpoint, connection: &Connection) -> Result<(QueuePair, Self)> {
        let mut config = Config::default();
        config.max_send_wr = SEND_RING;
        config.max_unsignaled = SEND_RING;
        config.max_send_sge = READ_SPANS;
        config.max_recv_wr = MOST_BUFFERS;
        config.recv_data_len = RecvBuffer::MAX_DATA;
        config.context = settings::POLL_MODE.get().context();
        let (queue_pair, send, mut recv) = endpoint.queue_pair(&config)?;
        let pool = Pool::new(recv.device())?;
        let wanted = connection.state.lock().first_buffers(&pool);
        for _ in 0..wanted {
            recv.push(pool.layout().build(None, recv.device(), GFP_KERNEL)?)?;
        }
        let count = recv.post().map_err(|_| ENOMEM)? as u16;
        let buffers = Buffers {
            count,
            size: FIRST_SIZE,
        };
        Ok((
            queue_pair,
            Self {
                send,
                recv,
                buffers,
                pool,
            },
        ))
    }
}

pub(crate) struct Link {
    pub(crate) talk: Conversation,
    pub(crate) queues: Queues,
    pub(crate) queue_pair: u32,
    /// Frames whose data has found no memory yet, in order.
    unstored: KVec<receive::Unstored>,
    /// An allocation has failed, and the driver is to try again.
    pub(crate) is_starved: bool,
    /// The end that accepted must wait until the other is known to be ready.
    pub(crate) may_speak: bool,
    /// It must hear from the peer before it asks for anything to be confirmed.
    is_wary: bool,
    /// Goes up with each sign of the peer's life.
    pub(crate) heard: u64,
    owes_probe: bool,
    /// While a probe is under way, the data that was sent before it.
    probing: Option<u64>,
    /// The data that a probe, or the delivery of DisConn, has shown to have arrived.
    confirmed: u64,
    /// When the peer last offered memory, or let us read it.
    pub(crate) offered_at: Time,
    close: Farewell,
    abort: Farewell,
    /// The bytes of the stream that have been staged, and the memory that the send queue holds.
    pub(crate) sent: u64,
    pub(crate) in_flight: usize,
    /// Data has gone since any last came.
    is_streaming: bool,
    /// Since the last tick, it has had a use for large buffers or for its region.
    pub(crate) is_bulky: bool,
    /// No more buffers could be paid for, so the peer is stopped before `SO_RCVBUF` is reached.
    pub(crate) is_out_of_budget: bool,
    clock: tick::Clock,
}

impl Link {
    pub(crate) fn new(
        queues: Queues,
        queue_pair: &QueuePair,
        peer: Buffers,
        endpoint: &Endpoint,
        is_active: bool,
    ) -> Result<KBox<Self>> {
        let is_wary = endpoint.forbids_early_probes();
        let greets = is_wary || (is_active && queue_pair.device().attr().iwarp);
        let link = Self {
            talk: Conversation::new(queues.buffers, peer, greets),
            queues,
            queue_pair: queue_pair.number(),
            unstored: KVec::with_capacity(MOST_BUFFERS, GFP_KERNEL)?,
            is_starved: false,
            may_speak: is_active,
            is_wary,
            heard: 0,
            owes_probe: false,
            probing: None,
            confirmed: 0,
            offered_at: Time::now(),
            close: Farewell::Unneeded,
            abort: Farewell::Unneeded,
            sent: 0,
            in_flight: 0,
            is_streaming: false,
            is_bulky: false,
            is_out_of_budget: false,
            clock: tick::Clock::new(),
        };
        Ok(KBox::new(link, GFP_KERNEL)?)
    }

    #[inline]
    pub(crate) fn posted(&self) -> u16 {
        self.queues.recv.held() as u16
    }

    /// The most chunks in the payload of one frame.
    #[inline]
    pub(crate) fn most_chunks(&self) -> usize {
        self.queues.send.max_sge() - 1
    }

    /// The most payload that this host can put in one frame. A segment's first chunk may be small.
    #[inline]
    fn most_payload(&self) -> usize {
        ((self.queues.send.max_sge() - 2) * LARGE_CHUNK).clamp(CHUNK, MOST_PAYLOAD)
    }

    /// The most payload in a frame, as things stand. Where writes `may_merge`, a long frame is cut
    /// so that its header does not cost one more packet.
    #[inline]
    pub(crate) fn segment_len(&self, may_merge: bool) -> usize {
        match (self.talk.peer_size() - HEADER_LEN).min(self.most_payload()) {
            len if may_merge && len > PACKET => (HEADER_LEN + len) / PACKET * PACKET - HEADER_LEN,
            len => len,
        }
    }

    #[inline]
    pub(crate) fn has_offer(&self) -> bool {
        self.talk.sink.offered().is_some() && self.unstored.is_empty()
    }

    pub(crate) fn has_unstored(&self) -> bool {
        !self.unstored.is_empty()
    }

    pub(crate) fn has_delivered_close(&self) -> bool {
        self.close == Farewell::Delivered
    }

    /// The bytes that have been sent, and are not known to have arrived.
    pub(crate) fn unconfirmed(&self) -> usize {
        let unprobed = self.talk.data_sent() - self.confirmed;
        unprobed.min(self.talk.data_unacknowledged().into()) as usize
    }

    /// Has a probe sent, unless one is under way. Its answer gives back all that was sent before.
    pub(crate) fn ask_for_probe(&mut self) {
        self.owes_probe = self.probing.is_none();
    }

    pub(crate) fn is_probing(&self) -> bool {
        self.owes_probe || self.probing.is_some()
    }

    /// Whether the send queue holds memory that no completion is due to give back.
    pub(crate) fn holds_unsignaled(&self) -> bool {
        self.in_flight != 0 && self.queues.send.has_unsignaled()
    }

    fn may_probe(&self) -> bool {
        !self.is_wary || self.heard != 0
    }

    pub(crate) fn owe_abort(&mut self) {
        if self.may_speak && self.may_probe() {
            self.abort = Farewell::Owed;
        }
    }

    /// Whether the peer has yet to learn of an abort.
    pub(crate) fn is_aborting(&self) -> bool {
        matches!(self.abort, Farewell::Owed | Farewell::Sent)
    }
}

impl State {
    /// Takes a failure of either queue, after which nothing more can be said.
    fn queue_failed(&mut self, reason: impl Into<crate::reason::Reason>) {
        if let Some(link) = &mut self.link {
            (link.abort, link.may_speak) = (Farewell::Unneeded, false);
        }
        self.fail(reason);
    }
}

/// Leads the completions and events of a queue pair to its connection.
#[derive(Clone)]
pub(crate) struct Pollers(pub(crate) Arc<Connection>);

impl Poll for Pollers {
    #[inline]
    fn poll_send(&self) -> Next {
        self.0.state.lock().poll_send(&self.0)
    }

    #[inline]
    fn poll_recv(&self) -> Next {
        self.0.state.lock().poll_recv(&self.0)
    }

    fn event(&self, event: QpEvent) {
        // The frame that caused that event says as much.
        if event != QpEvent::Established {
            self.0.state.lock().queue_failed(Cause::QueueError);
        }
    }
}
