// SPDX-License-Identifier: GPL-2.0

//! A connection on which one thing happens at a time.

use crate::handshake::{expect, resolve, PATIENCE};
use core::net::{IpAddr, Ipv4Addr};
use kernel::prelude::*;
use kernel::sync::atomic::{AtomicFlag, Relaxed};
use kernel::sync::{new_condvar, Arc, CondVar, CondVarTimeoutResult};
use kernel::time::msecs_to_jiffies;
use kernel_ext::bytes::{Bytes, CHUNK};
use kernel_ext::job::{Context, Job};
use kernel_ext::{lock::BhLock, new_bh_lock, new_job};
use rdma_ulp::cm::{Endpoint, Event, Fabrics, Listener, Parameters, Request, Wake, PORT_TRIES};
use rdma_ulp::{Client, Config, Next, Poll, QueuePair, Received, RecvBuffer, RecvQueue};
use rdma_ulp::{FastRegMr, SendPermit, SendQueue};

/// The length of every frame's head. Up to [`CHUNK`] bytes may follow.
pub(crate) const HEAD_LEN: usize = 12;
const BACKLOG: usize = 4;

static UNLOADING: AtomicFlag = AtomicFlag::new(false);

/// What a finished request gave back.
#[derive(Default)]
pub(crate) struct Returned {
    pub(crate) memory: Option<Bytes>,
    pub(crate) region: Option<FastRegMr>,
    finished: bool,
}

struct State {
    send: SendQueue<Bytes, ()>,
    recv: RecvQueue,
    returned: Returned,
    /// There is one receive buffer, and so at most one frame.
    frame: Option<Received>,
    ended: bool,
}

#[pin_data]
struct Shared {
    #[pin]
    state: BhLock<State>,
    #[pin]
    changed: CondVar,
}

#[derive(Clone)]
struct Handle(Arc<Shared>);

impl Handle {
    fn update(&self, change: impl FnOnce(&mut State) -> Next) -> Next {
        let mut state = self.0.state.lock();
        let next = change(&mut state);
        state.ended |= next == Next::Stop;
        self.0.changed.notify_all();
        next
    }

    fn wait<R>(&self, ready: impl Fn(&mut State) -> Option<R>) -> Result<R> {
        let (mut state, mut left) = (self.0.state.lock(), msecs_to_jiffies(PATIENCE));
        while !UNLOADING.load(Relaxed) {
            match ready(&mut state) {
                Some(result) => return Ok(result),
                None if state.ended => break,
                None => {}
            }
            left = match self.0.changed.wait_interruptible_timeout(&mut state, left) {
                CondVarTimeoutResult::Woken { jiffies } => jiffies,
                CondVarTimeoutResult::Timeout => return Err(ETIMEDOUT),
                CondVarTimeoutResult::Signal { .. } => return Err(EINTR),
            };
        }
        Err(ECONNRESET)
    }
}

impl Poll for Handle {
    fn poll_send(&self) -> Next {
        self.update(|State { send, returned, .. }| {
            let polled = send.poll(|done| {
                returned.memory = done.memory.or(returned.memory.take());
                returned.region = done.region.or(returned.region.take());
                returned.finished |= done.tag.is_some();
            });
            send.post().map_or(Next::Stop, |_| polled.next())
        })
    }

    fn poll_recv(&self) -> Next {
        self.update(|State { recv, frame, .. }| recv.poll(|new| *frame = Some(new)).next())
    }
}

impl Wake for Handle {
    /// Any event ends an established connection. One of them is the removal of its device.
    fn wake(&self) {
        self.update(|_| Next::Stop);
    }
}

fn prepare(endpoint: &Endpoint) -> Result<(QueuePair, Handle)> {
    let (mut queue_pair, send, mut recv) = endpoint.queue_pair(&Config::default())?;
    recv.push(RecvBuffer::new(
        queue_pair.device(),
        HEAD_LEN,
        CHUNK,
        GFP_KERNEL,
    )?)?;
    recv.post().map_err(|_| EIO)?;
    let state = State {
        send,
        recv,
        returned: Returned::default(),
        frame: None,
        ended: false,
    };
    let shared = pin_init!(Shared {
        state <- new_bh_lock!(state, c"sample::Link"),
        changed <- new_condvar!(),
    });
    let handle = Handle(Arc::pin_init(shared, GFP_KERNEL)?);
    queue_pair.start(handle.clone())?;
    Ok((queue_pair, handle))
}

/// A connection. Dropping it disconnects, and lets go of the device.
pub(crate) struct Link {
    _endpoint: Endpoint,
    pub(crate) queue_pair: QueuePair,
    handle: Handle,
}

impl Link {
    pub(crate) fn connect(
        client: &Client,
        local: Ipv4Addr,
        peer: Ipv4Addr,
        port: u16,
    ) -> Result<Self> {
        (0..PORT_TRIES)
            .map(|_| Self::dial(client, local, peer, port))
            .find(|dialled| !matches!(dialled, Err(error) if *error == EADDRINUSE))
            .unwrap_or(Err(EADDRNOTAVAIL))
    }

    fn dial(client: &Client, local: Ipv4Addr, peer: Ipv4Addr, port: u16) -> Result<Self> {
        let mut endpoint = resolve(client, local, peer, port)?;
        let (queue_pair, handle) = prepare(&endpoint)?;
        endpoint.connect(&queue_pair, &Parameters::new(&[]))?;
        expect(&endpoint, Event::Replied)?;
        endpoint.establish(&queue_pair)?;
        endpoint.set_wake(handle.clone())?;
        Ok(Self {
            _endpoint: endpoint,
            queue_pair,
            handle,
        })
    }

    fn accept(request: Request, local: Ipv4Addr) -> Result<Self> {
        if request
            .addresses()
            .is_none_or(|[asked, _]| asked.ip() != IpAddr::V4(local))
        {
            return Err(EADDRNOTAVAIL);
        }
        let (queue_pair, handle) = prepare(request.endpoint())?;
        let endpoint = request.accept(&queue_pair, &Parameters::new(&[]))?;
        expect(&endpoint, Event::Established)?;
        endpoint.set_wake(handle.clone())?;
        Ok(Self {
            _endpoint: endpoint,
            queue_pair,
            handle,
        })
    }

    /// Posts the request that `stage` makes, which must have a tag, and waits for it.
    pub(crate) fn execute(
        &self,
        stage: impl FnOnce(SendPermit<'_, Bytes, ()>),
    ) -> Result<Returned> {
        let mut state = self.handle.0.state.lock();
        stage(state.send.room().ok_or(EIO)?);
        state.send.post().map_err(|_| EIO)?;
        drop(state);
        self.handle.wait(|state| {
            state
                .returned
                .finished
                .then(|| core::mem::take(&mut state.returned))
        })
    }

    /// Waits for a frame, shows it to `read`, and posts its buffer again.
    pub(crate) fn receive<R>(&self, read: impl FnOnce(&mut Received) -> Result<R>) -> Result<R> {
        let mut frame = self.handle.wait(|state| state.frame.take())?;
        let result = read(&mut frame)?;
        let mut buffer = frame.into_buffer();
        buffer.fill(CHUNK, GFP_KERNEL)?;
        let mut state = self.handle.0.state.lock();
        state.recv.push(buffer)?;
        state.recv.post().map_err(|_| EIO)?;
        Ok(result)
    }
}

/// Serves one peer after another until it is dropped.
pub(crate) struct Server {
    _job: Job,
    _client: Client,
}

impl Server {
    pub(crate) fn new(
        client: Client,
        local: Ipv4Addr,
        port: u16,
        serve: fn(&Link) -> Result,
    ) -> Result<Self> {
        let mut job = new_job!(Context::Background, c"sample::Server")?;
        let (wildcard, wake) = ((Ipv4Addr::UNSPECIFIED, port).into(), job.trigger().clone());
        let listener = Listener::new(client.handle(), wildcard, Fabrics::All, BACKLOG, &[], wake)?;
        job.start(move |again| {
            if let Some(request) = listener.take_request() {
                // However it ends, the peer finds out and the next one is served.
                let _ = Link::accept(request, local).and_then(|link| serve(&link));
                again.schedule();
            }
        })?;
        Ok(Self {
            _job: job,
            _client: client,
        })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        UNLOADING.store(true, Relaxed);
    }
}

/// `len` bytes that differ from place to place and from round to round.
pub(crate) fn pattern(round: u32, len: usize) -> Result<Bytes> {
    let mut bytes = Bytes::default();
    for start in (0..len).step_by(8) {
        let word = (u64::from(round) << 32 | start as u64)
            .wrapping_add(1)
            .wrapping_mul(0x9e37_79b9_7f4a_7c15);
        bytes.append(&word.to_be_bytes(), GFP_KERNEL)?;
    }
    bytes.truncate(len);
    Ok(bytes)
}
