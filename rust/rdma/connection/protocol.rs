// SPDX-License-Identifier: GPL-2.0

//! The trait that a protocol implements, and what its methods are given.

use crate::cm::{PrivateData, Source};
use crate::device::Device;
use crate::qp::Config;
use crate::reason::DropReason;
use crate::recv::RecvQueue;
use crate::recv_buffer::RecvBuffer;
use crate::recv_pool::RecvLayout;
use crate::send::SendQueue;
use kernel::prelude::*;
use kernel::time::Msecs;
use kernel_ext::memory::Memory;
use portable::poll::{Next, BATCH};

/// One end of a [`Connection`](crate::Connection), as its protocol sees it.
///
/// The implementing type is a cheap handle, such as a newtype round an `Arc`, to state under the
/// protocol's own locks. The two queues are part of that state, so that one lock covers a queue and whatever the
/// protocol decides by it, and any context can send.
///
/// | Method | Called | May sleep |
/// |---|---|---|
/// | `config`, `prepare`, `connected`, `established` | In that order, by `step`. After `discard`, from `config` again | Yes |
/// | `poll_send`, `poll_recv` | By the two pollers, after `connected` | No |
/// | `wake` | From any context, under locks | No |
/// | The rest | By `step` | Yes |
///
/// An error from a method fails the connection, and is kept in its
/// [`ErrorDetail`](crate::ErrorDetail).
pub trait Protocol: Clone + Send + Sync + 'static {
    /// The memory that a send WR may own. [`Bytes`](kernel_ext::bytes::Bytes) suits most.
    type Memory: Memory;
    /// What a send WR gives back with its completion.
    type Tag: Send + 'static;
    /// Whatever the caller of [`step`](crate::Connection::step) lends to the methods that it
    /// calls. It is `()` if they need only `self`.
    type State;

    /// Has [`step`](crate::Connection::step) called soon. It must only schedule that.
    fn wake(&self);

    /// A QP is about to be made that leaves from `source`. Drop any clone when that QP stops.
    fn bound(&self, _state: &mut Self::State, _source: &Source) {}

    /// Whether to fail for a `reason` that the QP might survive: [`DropReason::LinkDown`],
    /// [`DropReason::AddressMoved`] on InfiniBand and iWARP, or [`DropReason::AddressChanged`] for
    /// the peer's hardware address. That suits a protocol which loses nothing by connecting again.
    fn fails_over(&self, _state: &mut Self::State, _reason: DropReason) -> bool {
        false
    }

    /// The sizes of the QP that is about to be made on `device`.
    fn config(&self, _state: &mut Self::State, _device: &Device) -> Config {
        Config::default()
    }

    /// Takes the queues of a new QP, posts receive buffers, and returns the private data for the
    /// request or the reply. On the passive side `request` is the peer's private data, and an error
    /// rejects it.
    ///
    /// A request has room for 56 bytes, or 92 with a [service id](crate::Target::service_id), and a
    /// reply for 196. On iWARP both have room for 239.
    fn prepare(
        &self,
        state: &mut Self::State,
        queues: Queues<Self>,
        request: Option<&[u8]>,
    ) -> Result<PrivateData>;

    /// Both ends' private data are known, and the pollers are about to start. On the active side
    /// `EPROTO` refuses the reply.
    fn connected(&self, _state: &mut Self::State, _info: &ConnectionInfo) -> Result {
        Ok(())
    }

    /// The connection is up, so send what has waited for that.
    ///
    /// The passive side may have received by now. On iWARP it cannot send until it has, so
    /// `poll_recv` too must send what has waited: see [`SendQueue::is_open`].
    fn established(&self, _state: &mut Self::State, _info: &ConnectionInfo) {}

    /// Takes one batch of send completions, by one call of [`SendQueue::poll`], and returns its
    /// [`next`](crate::Polled::next). Without the queue it returns [`Next::Stop`].
    fn poll_send(&self) -> Next;

    /// As `poll_send`, with [`RecvQueue::poll`]. The two may run at once, but neither runs twice at
    /// once. While the connection stops, both are called for what is left in the CQs.
    fn poll_recv(&self) -> Next;

    /// Drops the queues of an attempt that is to be made again. Those of the last attempt go to
    /// [`Stopped::close`](crate::Stopped::close) instead.
    fn discard(&self, state: &mut Self::State);

    /// How many receive buffers the protocol lacks, and of what layout. Each `step` of a connected
    /// connection [`refill`](Protocol::refill)s them, and tries again 20 ms after a failure.
    fn missing_buffers(&self) -> Option<(usize, RecvLayout)> {
        None
    }

    /// Takes and posts buffers that were missing. Those that it leaves are freed.
    fn add_buffers(&self, _buffers: &mut KVec<RecvBuffer>) {}

    /// Allocates the [missing buffers](Protocol::missing_buffers), with no lock held, and adds them
    /// in batches until none is missing. `prepare` can call it for the first ones.
    fn refill(&self, device: &Device) -> Result {
        let mut buffers = KVec::new();
        while let Some((missing @ 1.., layout)) = self.missing_buffers() {
            let allocated = (0..missing.min(BATCH)).try_for_each(|_| -> Result {
                Ok(buffers.push(layout.build(device, GFP_KERNEL)?, GFP_KERNEL)?)
            });
            self.add_buffers(&mut buffers);
            buffers.clear();
            allocated?;
        }
        Ok(())
    }

    /// The route is known. Returns whether to [probe](Phase::Probing) before making a QP.
    fn should_probe(&self, _state: &mut Self::State, _device: &Device) -> Result<bool> {
        Ok(false)
    }

    /// A probe has been sent. Returns when to give it up for another, which is otherwise left to the
    /// CM and takes over a second.
    fn probe_interval(&self, _state: &mut Self::State) -> Option<Msecs> {
        None
    }

    /// The peer's host has answered the probe. The route is resolved again next.
    fn probe_answered(&self, _state: &mut Self::State) {}

    /// The peer has rejected our request. Returns whether to make it again after a pause, for as
    /// long as the [`Timeouts`](crate::Timeouts) allow.
    fn should_retry(&self, _state: &mut Self::State, rejection: &Rejection) -> bool {
        rejection.is_transient
    }

    /// The peer's request is being rejected, since no QP could be made or `prepare` failed. Returns
    /// up to 148 bytes for the peer.
    fn rejecting(&self, _state: &mut Self::State) -> &'static [u8] {
        &[]
    }

    /// For tracing: the connection has begun a phase, or begun it again.
    fn entered(&self, _state: &mut Self::State, _phase: Phase) {}

    /// For tracing: the CM has reported an event.
    fn cm_event(&self, _state: &mut Self::State, _name: &'static str, _status: i32) {}

    /// For counting: a poller has begun a run, of one or more batches.
    #[inline]
    fn poller_woken(&self) {}
}

/// The two queues of a QP.
pub struct Queues<P: Protocol> {
    /// Its send queue.
    pub send: SendQueue<P::Memory, P::Tag>,
    /// Its receive queue.
    pub recv: RecvQueue,
}

/// What is known of a connection once both ends have spoken.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct ConnectionInfo {
    /// This end sent the request.
    pub is_active: bool,
    /// The peer waits for a first SEND from this end, and any SEND will do. A protocol that may have
    /// nothing to say should send an empty message of its own.
    ///
    /// On iWARP it can be set at both ends, so each must accept that message. The accepting end
    /// waits before it sends at all, and on siw the connecting end waits before it probes.
    pub must_send_first: bool,
    /// The peer's private data, from its request or its reply.
    pub peer_data: PrivateData,
    /// The number of the local QP.
    pub qp_num: u32,
    /// The local and the remote GID.
    pub gids: [[u8; 16]; 2],
    /// How long the device waits before it sends a packet again. That comes from the path, and is 0
    /// on iWARP, or while the active side has yet to be established.
    pub ack_timeout: Msecs,
}

/// The peer's answer to a request that it has not accepted.
#[non_exhaustive]
pub struct Rejection {
    /// What it said. It is empty or zeroes if no protocol listens there.
    pub peer_data: PrivateData,
    /// It was not the peer's protocol that refused, and a new request may well succeed.
    pub is_transient: bool,
}

/// How far a connection has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Finding the peer's address and the route to it.
    Resolving,
    /// Asking whether the peer's host is there. That needs no QP, so it costs little memory.
    Probing,
    /// The request is sent.
    Connecting,
    /// Pausing before the request is made again.
    Backoff,
    /// Answering the peer's request, and then waiting for its RTU or its first SEND.
    Accepting,
    /// Up.
    Established,
}
