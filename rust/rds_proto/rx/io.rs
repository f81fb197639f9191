// SPDX-License-Identifier: GPL-2.0

//! What the receiving side needs of the receive queue, of memory and of the RDS core.

use crate::budget::Budget;
use crate::header::Header;
use crate::host::{Failure, Host};
use crate::pack::RECORD_LEN;
use crate::window::IDLE_BUFFERS;
use crate::Fault;
use portable::poll::Polled;

/// Why a frame cannot be taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecvError {
    /// An allocation has failed. Nothing is lost, and the call can be made again.
    NoMemory,
    /// The connection must end.
    Fatal(Failure),
}

impl From<Fault> for RecvError {
    #[inline]
    fn from(fault: Fault) -> Self {
        Self::Fatal(fault.into())
    }
}

/// What [`RecvQueue::post`] has done.
pub struct Posted<E> {
    /// How many buffers it has posted, or why the queue has failed.
    pub buffers: Result<usize, E>,
    /// The chunks that it has allocated for them.
    pub chunks: usize,
    /// It posted fewer than it was asked to, for lack of memory.
    pub ran_out: bool,
}

/// The receive queue of a QP, and the *spare* buffers on their way back to it.
pub trait RecvQueue {
    /// A filled buffer.
    type Frame;
    /// The payload of a message whose fragments are arriving.
    type Partial: Default;
    /// Why the queue has failed.
    type Error;

    /// The most buffers that it can have posted.
    fn capacity(&self) -> usize;
    /// How many it is to have posted while it is idle, if its window follows the load.
    fn idle_buffers(&self) -> usize {
        IDLE_BUFFERS
    }
    /// The buffers that are posted, and that no poll has returned.
    fn posted(&self) -> usize;
    /// Takes one batch of frames from the CQ. `take` returns whether it has finished with a frame,
    /// whose buffer then becomes a spare. If not, the queue *keeps* that frame and the rest of the
    /// batch, and must not be polled until it keeps none.
    fn poll(&mut self, take: impl FnMut(&mut Self::Frame) -> bool) -> Polled<Self::Error>;
    /// Whether it keeps any frames.
    fn keeps_frames(&self) -> bool;
    /// Offers `take` the kept frames in order, until it returns `false`.
    fn retry(&mut self, take: impl FnMut(&mut Self::Frame) -> bool);
    /// Runs the receive poller soon.
    fn schedule_poller(&self);
    /// Posts `count` buffers for `fragment` bytes: spares first, and then new ones, allocated
    /// without sleeping. It frees the spares that are left.
    fn post(&mut self, count: usize, fragment: usize) -> Posted<Self::Error>;
    /// How many used buffers wait to be posted again.
    fn spares(&self) -> usize;
    /// Frees all spares but `count`.
    fn trim_spares(&mut self, count: usize);

    /// The start of a frame: a whole header, unless the frame is shorter.
    fn head(frame: &Self::Frame) -> &[u8];
    /// How many bytes follow the header.
    fn data_len(frame: &Self::Frame) -> usize;
    /// The bytes of a pack's record, at `offset` in the data.
    fn read_record(frame: &Self::Frame, offset: usize) -> Option<[u8; RECORD_LEN]>;
    /// Moves the data of a frame to the end of a message. After an error it has moved none.
    fn gather(partial: &mut Self::Partial, frame: &mut Self::Frame) -> Result<(), RecvError>;
    /// The memory that a half-received message holds.
    fn memory(partial: &Self::Partial) -> usize;
}

/// The whole messages of one batch, on their way to the core.
pub trait Delivery<Q: RecvQueue> {
    /// Adds a message by copying its payload, which is at `offset` in the data of `frame`.
    fn add_copy(
        &mut self,
        header: &Header,
        frame: &Q::Frame,
        offset: usize,
    ) -> Result<(), RecvError>;
    /// Adds a message whose payload has been gathered. After an error `payload` still has it.
    fn add_gathered(&mut self, header: &Header, payload: &mut Q::Partial) -> Result<(), RecvError>;
    /// Charges the messages to the [`Budget`], as unread.
    fn charge(&self);
    /// Hands the messages to the core. The caller holds no lock.
    fn deliver(&mut self);
}

/// The RDS core, as the receiving side sees it. These may be called under that side's lock.
pub trait RxHost<Q: RecvQueue>: Host + Budget {
    /// The memory that a received message takes besides its payload.
    const MESSAGE_OVERHEAD: usize;

    /// Starts a batch.
    fn new_delivery(&self) -> impl Delivery<Q>;
    /// Replaces the peer's congestion map.
    fn update_congestion(&self, map: &mut Q::Partial) -> Result<(), RecvError>;
    /// Has the core forget which messages it has had, for a peer that counts from 1 again.
    fn forget_received(&self);
    /// Has the connection dropped soon.
    fn recv_queue_failed(&self, error: Q::Error);
}
