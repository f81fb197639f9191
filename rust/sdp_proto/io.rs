// SPDX-License-Identifier: GPL-2.0

//! What the engine needs of its owner: the two queues of a QP, and the socket above them.
//!
//! The owner calls the engine under one lock, so no method here may sleep.

use crate::counter::Counter;
use crate::credits::Fill;
use crate::frame::Frame;
use crate::lifecycle::{SocketError, TcpState};
use crate::reason::Reason;
use portable::poll::Polled;

/// A time or a duration, in milliseconds.
pub type Millis = i64;

/// The longest frame that [`SendPermit::send_copy`] is given.
pub const MAX_COPIED_FRAME: usize = 128;

/// The types with which an [`Engine`](crate::Engine) works.
pub trait Io {
    /// The socket.
    type Socket: Socket;
    /// The send queue.
    type SendQueue: SendQueue<Payload = <Self::Socket as Socket>::Payload>;
    /// The receive queue.
    type RecvQueue: RecvQueue<Socket = Self::Socket>;
}

/// The MR type of an [`Io`].
pub type Mr<I> = <<I as Io>::SendQueue as SendQueue>::Mr;
/// The RDMA read type of an [`Io`].
pub type Read<I> = <<I as Io>::SendQueue as SendQueue>::Read;

/// Names a WR whose completion the engine waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tag {
    /// REG_MR or LOCAL_INV, for our SrcAvail.
    Mr,
    /// The RDMA read for the peer's SrcAvail.
    RdmaRead,
    /// DisConn has reached the peer.
    DisConn,
    /// AbortConn has reached the peer.
    AbortConn,
    /// The peer's device has answered a probe.
    Probe,
}

/// A WR that has succeeded.
pub struct Completion<M, P> {
    /// The [`Segment::memory`] of its payload, which is now free.
    pub memory: usize,
    /// That payload.
    pub payload: Option<P>,
    /// Its tag.
    pub tag: Option<Tag>,
    /// The MR of a REG_MR or a LOCAL_INV.
    pub mr: Option<M>,
}

/// The send queue of a QP, with its CQ.
pub trait SendQueue {
    /// Bytes that are sent from where they are.
    type Payload;
    /// An MR that is mapped to a writer's pages.
    type Mr;
    /// An RDMA read into a reader's pages, ready to be posted.
    type Read;
    /// The right to stage one WR.
    type Permit<'a>: SendPermit<Payload = Self::Payload, Mr = Self::Mr, Read = Self::Read>
    where
        Self: 'a;

    /// A permit, unless the queue is full, has failed or is not yet open.
    fn permit(&mut self) -> Option<Self::Permit<'_>>;

    /// Posts what has been staged. Returns whether there was anything.
    fn post(&mut self) -> Result<bool, Reason>;

    /// Takes one batch of completions, in the order of their WRs.
    fn poll(&mut self, each: impl FnMut(Completion<Self::Mr, Self::Payload>)) -> Polled<Reason>;

    /// Frees the memory that it keeps only for speed.
    fn trim(&mut self) {}

    /// Whether a signaled WR is outstanding.
    fn awaits_completion(&self) -> bool;

    /// Whether unsignaled WRs are outstanding that no signaled one follows.
    fn has_unsignaled(&self) -> bool;

    /// Whether this end may send yet. The passive side must wait for its peer.
    fn is_open(&self) -> bool;

    /// Whether a probe, or a SEND with a tag, may be staged yet.
    fn may_probe(&self) -> bool;

    /// The most payload that one SEND can gather.
    fn max_payload(&self) -> usize;
}

/// Room for one WR. Staging cannot fail: an error shows in [`SendQueue::post`].
pub trait SendPermit {
    /// See [`SendQueue::Payload`].
    type Payload;
    /// See [`SendQueue::Mr`].
    type Mr;
    /// See [`SendQueue::Read`].
    type Read;

    /// Stages a SEND of a copy of `head` and `payload`. A `tag` comes back only once the frame has
    /// reached the peer.
    fn send_copy(self, head: &[u8], payload: &[u8], signaled: bool, tag: Option<Tag>);

    /// Stages a SEND of a copy of `head`, and of `payload` itself.
    fn send(self, head: &[u8], payload: Self::Payload, signaled: bool);

    /// Stages an RDMA read of no bytes, with [`Tag::Probe`].
    fn probe(self);

    /// Stages an RDMA read, with [`Tag::RdmaRead`].
    fn rdma_read(self, read: Self::Read);

    /// Stages a signaled REG_MR, with [`Tag::Mr`].
    fn reg_mr(self, mr: Self::Mr);

    /// Stages a signaled LOCAL_INV, with [`Tag::Mr`].
    fn local_inv(self, mr: Self::Mr);
}

/// What memory is wanted for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A connection cannot be made, or cannot go on, without it.
    Progress,
    /// It only makes the connection faster, and is refused sooner.
    Speed,
}

/// The engine's part in receiving a batch of frames.
pub trait FrameHandler {
    /// Checks and applies a frame, and returns it if its payload is to be stored.
    ///
    /// The first three arguments are those of [`Frame::parse`]. For a ChRcvBuf, `resize` is given
    /// the size asked for and the present one, and returns the size of future buffers.
    fn handle(
        &mut self,
        bsdh: &[u8],
        rest: usize,
        body: impl Fn(&mut [u8]),
        resize: impl FnOnce(u32, u32) -> u32,
    ) -> Option<Frame>;

    /// Has the connection aborted after this batch.
    fn abort(&mut self, reason: Reason);
}

/// The receive queue of a QP, with its CQ and its buffers.
pub trait RecvQueue {
    /// Where payload goes, and who pays for the buffers.
    type Socket;

    /// How many buffers are posted.
    fn posted(&self) -> usize;

    /// How many buffers hold payload for which the socket has found no memory yet.
    fn unstored(&self) -> usize;

    /// Reserves the memory to have `count` buffers posted. Returns whether it could.
    fn reserve(&self, socket: &mut Self::Socket, count: usize, purpose: Purpose) -> bool;

    /// How many buffers can be posted on the memory that is already reserved.
    fn affordable(&self, socket: &Self::Socket) -> usize;

    /// Posts buffers until `count` are posted. Returns `false` if an allocation has failed and
    /// must be retried.
    fn post(&mut self, socket: &Self::Socket, count: usize) -> Result<bool, Reason>;

    /// Whether allocations fail, so that only buffers which come back can be posted.
    fn lives_on_reserve(&self) -> bool;

    /// Stores what was unstored, then takes one batch of frames, and wakes the socket's reader.
    fn poll(
        &mut self,
        socket: &mut Self::Socket,
        handler: &mut impl FrameHandler,
    ) -> Polled<Reason>;

    /// Only stores what was unstored, and wakes the socket's reader.
    fn store_unstored(&mut self, socket: &mut Self::Socket);

    /// Drops one batch of frames.
    fn discard(&mut self) -> Polled<Reason>;

    /// Frees spare buffers. `has_older` says whether buffers of an earlier size may be in use.
    /// Returns the memory that receiving still needs.
    fn trim(&mut self, socket: &Self::Socket, has_older: bool) -> usize;
}

/// The payload of one Data message, as it leaves the send buffer.
pub struct Segment<B> {
    /// Its bytes.
    pub buffer: B,
    /// How many they are.
    pub len: usize,
    /// The memory that it takes.
    pub memory: usize,
    /// Its last byte is urgent.
    pub is_urgent: bool,
    /// A later write could still have been added to it.
    pub is_partial: bool,
}

/// `TCP_KEEPIDLE`, `TCP_KEEPINTVL` and `TCP_KEEPCNT`.
#[derive(Clone, Copy, Debug)]
pub struct Keepalive {
    /// The silence after which the peer is probed.
    pub idle: Millis,
    /// Times `count`, how long the answer may take.
    pub interval: Millis,
    /// See `interval`.
    pub count: u32,
}

/// Something that the engine's owner must act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The phase or a direction has changed. All who wait on the socket should look again.
    StateChanged(TcpState),
    /// A blocked writer can go on.
    Writable,
    /// A SrcAvail, an RDMA read, a probe or DisConn has finished, and a call may wait for that.
    WrFinished,
    /// The peer has sent a SrcAvail or served an RDMA read, so it was alive just now.
    SourceAlive,
    /// [`Engine::run_timers`](crate::Engine::run_timers) should be called soon.
    NeedsWorker,
    /// The link of a TCP connection has news for whoever works on the TCP socket.
    NeedsTcpWorker,
    /// The connection has ended. Unsent data is to be dropped, and the error reported. The link of
    /// a TCP connection ends without this.
    Ended(Option<SocketError>),
    /// A closed socket has nothing left to deliver, and can be freed.
    Released,
    /// The engine has found a bug in itself, and aborts the connection.
    BrokenInvariant,
}

/// The socket: its buffers and options, and those who wait on it.
pub trait Socket {
    /// The bytes of a [`Segment`].
    type Buffer;
    /// See [`SendQueue::Payload`].
    type Payload;

    /// `SO_SNDBUF`.
    fn send_limit(&self) -> usize;

    /// Whether Nagle's algorithm is on.
    fn nagle(&self) -> bool;

    /// `TCP_USER_TIMEOUT`, if it is set.
    fn user_timeout(&self) -> Option<Millis>;

    /// The settings for `SO_KEEPALIVE`, if it is on.
    fn keepalive(&self) -> Option<Keepalive>;

    /// How full the receive buffer is, with no limit on what is affordable.
    fn fill(&self) -> Fill;

    /// The bytes in the send buffer.
    fn unsent(&self) -> usize;

    /// Whether the send buffer holds an urgent byte.
    fn has_unsent_urgent(&self) -> bool;

    /// Whether the send buffer holds anything, or a write is in progress.
    fn is_writing(&self) -> bool;

    /// Takes the next segment. With `full_only` it leaves one that is partial.
    fn take_segment(&mut self, full_only: bool) -> Option<Segment<Self::Buffer>>;

    /// The first byte of a segment.
    fn first_byte(buffer: &Self::Buffer) -> Option<u8>;

    /// The peer has acknowledged `len` more bytes of a TCP connection. The socket of one keeps the
    /// segments that it is asked to copy or detach until then.
    fn forget_sent(&mut self, len: usize);

    /// Lends `send` the bytes of a short segment, and then reuses its buffer.
    fn copy_segment(&mut self, buffer: Self::Buffer, send: impl FnOnce(&[u8]));

    /// Turns the buffer of a segment into what a send queue takes.
    fn detach_segment(&mut self, buffer: Self::Buffer) -> Self::Payload;

    /// Takes back a payload that has been sent. It may keep the memory until [`Socket::trim`].
    fn recycle_payload(&mut self, _payload: Self::Payload) {}

    /// Whether a writer has been refused memory, so that what is sent should be freed soon.
    fn lacks_send_memory(&self) -> bool;

    /// Whether a write is worth trying, while the send queue holds `in_flight` bytes of memory.
    /// If not, [`Socket::has_blocked_writer`] holds until [`Event::Writable`].
    fn poll_writable(&mut self, in_flight: usize) -> bool;

    /// Whether somebody waits for [`Event::Writable`].
    fn has_blocked_writer(&self) -> bool;

    /// Frees what is kept only for speed, and gives back what is reserved and not needed.
    /// `receive_memory` is from [`RecvQueue::trim`], while there is a queue.
    fn trim(&mut self, in_flight: usize, receive_memory: Option<usize>);

    /// Has [`Engine::tick`](crate::Engine::tick) called after `delay`. Returns `false` if there is
    /// no timer, because there is no connection.
    fn schedule_tick(&mut self, delay: Millis) -> bool;

    /// Takes an event.
    fn notify(&mut self, event: Event);

    /// Adds to a counter.
    fn count(&self, counter: Counter, amount: usize);

    /// Counts a connection, or an attempt, that has failed.
    fn count_drop(&self, reason: Reason);
}
