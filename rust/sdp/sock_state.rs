// SPDX-License-Identifier: GPL-2.0

//! The kernel's side of a socket, as the engine sees it.

use crate::budget::Direction;
use crate::reason;
use crate::recv_buf::RecvBuf;
use crate::send_buf::{Segment, SendBuf, MIN_WRITE_MEMORY};
use crate::shared::Shared;
use crate::sock_memory::SockMemory;
use crate::spare_chunks::Taken;
use crate::tuning::Tuning;
use crate::turn::Turn;
use crate::tx_queue::WrMemory;
use crate::waiters::Waiters;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use kernel::time::Msecs;
use kernel_ext::fifo::Node;
use kernel_ext::netns::NetNs;
use kernel_ext::owner::Ref;
use kernel_ext::system::Time;
use sdp_proto::credits::{Fill, MAX_BUFS};
use sdp_proto::io::{self, Event, Keepalive, Millis, Purpose};
use sdp_proto::reason::Reason;
use sdp_proto::Counter;
use socket::trace::Label;
use socket::{events, Account, Options, Shut};

/// The address of a socket that is not bound, or not connected.
pub(crate) const NOWHERE: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0);
/// A SrcAvail or an RDMA read that is no older shows by itself that the peer is alive.
const FRESH_US: i64 = 1000;

/// What only the connection of a TCP socket uses.
#[derive(Default)]
pub(crate) struct ForTcp {
    /// A `shutdown` that TCP has not been told of, since bytes have yet to come back to it.
    pub(crate) deferred: Shut,
    /// It has no link yet, and will probably get one at once.
    pub(crate) expects_link: bool,
    /// A cork or `MSG_MORE` keeps a partial segment from being sent.
    pub(crate) holds_back: bool,
    /// What TCP has been given that is not the program's, or that the peer's host has had: the
    /// sequence number after it, and its length.
    pub(crate) repeated: (u32, usize),
    /// A write would have to wait for the bytes that have left the send buffer to go back to TCP.
    pub(crate) is_resend_in_the_way: bool,
    /// `TCP_INQ`.
    pub(crate) wants_inq: bool,
    /// `SO_SNDBUF`, where the options have the lower `TCP_NOTSENT_LOWAT`.
    pub(crate) max_in_flight: usize,
}

/// A group of parts that can be borrowed one by one. Each keeps its own invariants.
pub(crate) struct SockState {
    /// Its id and its addresses. An IPv4 address is never in its IPv6 form here.
    pub(crate) label: Label,
    pub(crate) options: Options,
    pub(crate) tuning: Tuning,
    pub(crate) send_buf: SendBuf,
    pub(crate) write_turn: Turn,
    pub(crate) recv_buf: RecvBuf,
    pub(crate) read_turn: Turn,
    pub(crate) memory: SockMemory,
    pub(crate) waiters: Waiters,
    pub(crate) tcp: ForTcp,
    source_alive_at: Time,
    shared: Ref<Shared>,
}

impl SockState {
    pub(crate) fn new(id: u64, netns: &NetNs, account: Account, shared: Ref<Shared>) -> Self {
        Self {
            label: Label {
                id,
                local: NOWHERE,
                remote: NOWHERE,
            },
            options: Options::default(),
            tuning: Tuning::new(netns),
            send_buf: SendBuf::default(),
            write_turn: Turn::default(),
            recv_buf: RecvBuf::default(),
            read_turn: Turn::default(),
            memory: SockMemory::new(account),
            waiters: Waiters::default(),
            tcp: ForTcp::default(),
            source_alive_at: Time::now(),
            shared,
        }
    }

    /// An address as its program expects to see it.
    pub(crate) fn present(&self, address: SocketAddr) -> SocketAddr {
        match address {
            SocketAddr::V4(_) if !self.tuning.is_ipv6() => address,
            SocketAddr::V4(_) if address == NOWHERE => (Ipv6Addr::UNSPECIFIED, 0).into(),
            SocketAddr::V4(address) => (address.ip().to_ipv6_mapped(), address.port()).into(),
            SocketAddr::V6(_) => address,
        }
    }

    /// Whether a zero-copy call is under way.
    fn is_lending(&self) -> bool {
        self.write_turn.is_long() || self.read_turn.is_long()
    }

    /// Whether the source of a SrcAvail has shown just now that it is alive.
    pub(crate) fn is_source_alive(&self) -> bool {
        self.source_alive_at.elapsed().as_micros_ceil() <= FRESH_US
    }

    /// Reserves `wanted` bytes of memory for a write, beside the `in_flight` of the send queue.
    /// Returns how many it has got.
    #[inline]
    pub(crate) fn reserve_to_send(&mut self, in_flight: usize, wanted: usize) -> usize {
        let held = self.send_buf.memory_with(in_flight);
        if self
            .memory
            .reserve(Direction::Send, held + wanted, Purpose::Speed)
        {
            return wanted;
        }
        self.shared.stats().count(Counter::MemoryLimited);
        self.send_buf.memory_refused();
        self.memory.reserved(Direction::Send).saturating_sub(held)
    }

    /// Takes spare chunks for `len` bytes, of a write that has begun. It frees those that the
    /// reserved memory no longer covers.
    #[inline]
    pub(crate) fn take_spare_chunks(&mut self, in_flight: usize, len: usize) -> Option<Taken> {
        if self.send_buf.spare_chunks().is_empty() {
            return None;
        }
        let reserved = self.memory.reserved(Direction::Send);
        let room = reserved.saturating_sub(self.send_buf.memory_with(in_flight));
        Some(self.send_buf.spare_chunks().take(len, room))
    }

    /// For a direction that is on its way back to TCP. A write takes the rest of that way itself.
    pub(crate) fn is_writable_while_returning(&self) -> bool {
        self.send_buf.has_ample_room(self.options.send_buffer)
            && !self.tcp.is_resend_in_the_way
            && !self.write_turn.is_long()
    }
}

impl io::Socket for SockState {
    type Buffer = Node<Segment>;
    type Payload = WrMemory;

    #[inline]
    fn send_limit(&self) -> usize {
        self.options.send_buffer.max(self.tcp.max_in_flight)
    }

    #[inline]
    fn nagle(&self) -> bool {
        self.tuning.nagle()
    }

    fn user_timeout(&self) -> Option<Millis> {
        self.tuning.user_timeout()
    }

    fn keepalive(&self) -> Option<Keepalive> {
        self.options.keepalive.then(|| self.tuning.keepalive())
    }

    #[inline]
    fn fill(&self) -> Fill {
        Fill {
            unread: self.recv_buf.unread(),
            limit: self.options.receive_buffer,
            affordable: MAX_BUFS,
        }
    }

    #[inline]
    fn unsent(&self) -> usize {
        self.send_buf.len()
    }

    fn has_unsent_urgent(&self) -> bool {
        self.send_buf.has_urgent()
    }

    fn is_writing(&self) -> bool {
        self.send_buf.memory() != 0 || self.write_turn.is_long()
    }

    #[inline]
    fn take_segment(&mut self, full_only: bool) -> Option<io::Segment<Self::Buffer>> {
        // A writer that waits for room, or with a SrcAvail, would never fill the segment.
        let holds_back = self.tcp.holds_back
            && !self.write_turn.is_long()
            && self.send_buf.has_ample_room(self.options.send_buffer);
        let segment = self.send_buf.take(full_only || holds_back)?;
        if self.send_buf.keeps_sent() {
            self.count(Counter::TxBytes, segment.len);
        }
        Some(segment)
    }

    fn first_byte(buffer: &Self::Buffer) -> Option<u8> {
        buffer.first_byte()
    }

    #[inline]
    fn forget_sent(&mut self, len: usize) {
        self.send_buf.forget_sent(len);
    }

    #[inline]
    fn copy_segment(&mut self, buffer: Self::Buffer, send: impl FnOnce(&[u8])) {
        self.send_buf.copy_out(buffer, send);
    }

    #[inline]
    fn detach_segment(&mut self, buffer: Self::Buffer) -> WrMemory {
        self.send_buf.detach(buffer)
    }

    #[inline]
    fn recycle_payload(&mut self, payload: WrMemory) {
        self.send_buf.recycle_payload(payload);
    }

    #[inline]
    fn lacks_send_memory(&self) -> bool {
        self.send_buf.is_out_of_budget()
    }

    #[inline]
    fn poll_writable(&mut self, in_flight: usize) -> bool {
        // A TCP socket that is short of memory here returns to TCP at its next write.
        let is_writable = self.send_buf.has_ample_room(self.options.send_buffer)
            && !self.write_turn.is_contended()
            && (self.send_buf.keeps_sent()
                || self.reserve_to_send(in_flight, MIN_WRITE_MEMORY) == MIN_WRITE_MEMORY);
        if !is_writable {
            self.send_buf.set_blocked_writer(true);
        }
        is_writable
    }

    #[inline]
    fn has_blocked_writer(&self) -> bool {
        self.send_buf.has_blocked_writer()
    }

    fn trim(&mut self, in_flight: usize, receive_memory: Option<usize>) {
        self.send_buf.trim();
        let send = self.send_buf.memory_with(in_flight) + MIN_WRITE_MEMORY;
        let receive = receive_memory.unwrap_or(self.recv_buf.memory());
        self.memory.trim(send, receive);
    }

    fn schedule_tick(&mut self, delay: Millis) -> bool {
        self.waiters.schedule_tick(delay as Msecs)
    }

    // Each caller passes a known variant, so only its arm remains.
    #[inline(always)]
    fn notify(&mut self, event: Event) {
        match event {
            Event::StateChanged(state) => {
                self.label.state(state.name());
                // A needless wake-up can make a read inside TCP take too few bytes for
                // `SO_RCVLOWAT` ever to be met.
                if !self.send_buf.keeps_sent() {
                    self.waiters.wake_all();
                } else if self.is_lending() {
                    self.waiters.wake(events::PRIVATE);
                }
            }
            Event::Writable => {
                self.send_buf.set_blocked_writer(false);
                self.waiters.wake(events::WRITABLE);
            }
            // On a TCP socket only a zero-copy call waits for that.
            Event::WrFinished if self.send_buf.keeps_sent() && !self.is_lending() => {}
            Event::WrFinished => self.waiters.wake(events::PRIVATE),
            Event::SourceAlive => self.source_alive_at = Time::now(),
            Event::NeedsWorker => self.waiters.wake_worker(),
            Event::NeedsTcpWorker => self.waiters.wake_tcp_worker(),
            Event::Ended(error) => {
                self.send_buf = SendBuf::default();
                if let Some(error) = error {
                    self.waiters.set_error(reason::errno(error));
                }
            }
            Event::Released => self.waiters.release_socket(),
            Event::BrokenInvariant => {
                kernel::warn_on!(true);
            }
        }
    }

    #[inline]
    fn count(&self, counter: Counter, amount: usize) {
        self.shared.stats().add(counter, amount);
    }

    fn count_drop(&self, reason: Reason) {
        self.shared.stats().count_drop(reason);
    }
}
