// SPDX-License-Identifier: GPL-2.0

//! One queue pair in a connection's life, from its making to its teardown.
//!
//! Its two queues live in the connection's `sender` and `receiver` for as long as it does.

use crate::connection::Summary;
use crate::devices::RdsDevice;
use crate::pollers::Pollers;
use crate::reason::{Cause, Reason};
use crate::receiver::{self, Receiver};
use crate::sender::{self, Sender};
use crate::{settings, Path};
use kernel::prelude::*;
use kernel::sync::atomic::Relaxed;
use kernel_ext::bytes::CHUNK;
use rdma_ulp::cm::{Endpoint, Parameters};
use rdma_ulp::{Config, Device, QueuePair, RecvBuffer};
use rds_proto::credits::MIN_RING;
use rds_proto::handshake::{Lane, Offer, Terms};
use rds_proto::private_data::Features;

/// With large fragments these keep as many bytes moving as whole rings do without, and each fits
/// the power of two that a driver rounds it up to.
const LEAN_SEND_RING: usize = 119;
const LEAN_RECV_RING: usize = 255;

/// A transfer takes this many pages in each request. More would double the size of rxe's queue.
const SEND_SPANS: usize = 17;

/// What this host is willing to do on `device`.
pub(crate) fn offer(device: &Device) -> Offer {
    let limits = device.attr();
    let chunks = limits
        .max_send_sge
        .min(limits.max_recv_sge)
        .saturating_sub(1);
    Offer {
        extensions: settings::extensions(),
        device_fragment: chunks.saturating_mul(CHUNK).min(RecvBuffer::MAX_DATA),
        // iWARP ends a connection on a frame that finds no buffer.
        flow_control: settings::FLOW_CONTROL.is_on() || limits.iwarp,
    }
}

pub(crate) fn lane(path: &Path) -> Lane {
    Lane {
        local: path.local().ip,
        remote: path.remote().ip,
        tos: path.tos(),
    }
}

pub(crate) fn parameters(private_data: &[u8]) -> Parameters<'_> {
    let mut parameters = Parameters::new(private_data);
    parameters.retries = settings::retries();
    parameters
}

/// What a link is made for, before its terms are known.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) fragment: usize,
    pub(crate) features: Features,
    /// The peer is expected to agree to `features`.
    pub(crate) likely: bool,
}

impl Shape {
    fn config(&self) -> Config {
        let lean = self.likely && self.features.has(Features::LARGE_FRAGMENTS);
        let mut config = Config::default();
        config.max_send_wr =
            settings::send_ring().min(if lean { LEAN_SEND_RING } else { usize::MAX });
        config.max_recv_wr =
            settings::recv_ring().min(if lean { LEAN_RECV_RING } else { usize::MAX });
        config.max_send_sge = SEND_SPANS;
        config.recv_data_len = self.fragment;
        config.max_unsignaled = settings::MAX_UNSIGNALED.get();
        config.context = settings::poll_context();
        config.register_read_sinks = settings::FORCE_READ_REGISTRATION.get();
        config
    }
}

pub(crate) struct Link {
    pub(crate) queue_pair: QueuePair,
    device: RdsDevice<Path>,
    terms: Option<Terms>,
}

impl Link {
    /// Makes one with empty queues.
    pub(crate) fn new(path: &Path, endpoint: &Endpoint, shape: &Shape) -> Result<Self> {
        let device = path.transport().devices.get(&endpoint.device()?)?;
        let (queue_pair, sends, receives) = endpoint.queue_pair(&shape.config())?;
        let sender = KBox::new(Sender::new(sends, device.mr_pool().clone()), GFP_KERNEL)?;
        let receiver = KBox::new(Receiver::new(receives, shape)?, GFP_KERNEL)?;
        device.attach(path)?;
        path.heard.store(false, Relaxed);
        *path.sender.lock() = Some(sender);
        *path.receiver.lock() = Some(receiver);
        Ok(Self {
            queue_pair,
            device,
            terms: None,
        })
    }

    /// Posts the first buffers. Returns how many.
    pub(crate) fn prime(&self, path: &Path) -> Result<u16, Reason> {
        let filled = receiver::top_up(path);
        match receiver::posted(path) {
            posted @ MIN_RING.. => Ok(posted as u16),
            _ => Err(filled.map_or_else(Reason::from, |()| Cause::MemoryCap.into())),
        }
    }

    /// Starts to receive, after the peer has been told of the buffers that are posted.
    pub(crate) fn start(&mut self, path: &Path, terms: Terms) -> Result {
        self.terms = Some(terms);
        path.credits.reset(&terms, receiver::posted(path) as u16);
        path.sender
            .lock()
            .as_deref_mut()
            .ok_or(ENOTCONN)?
            .adopt(&terms, path.transport().incarnation);
        path.receiver
            .lock()
            .as_deref_mut()
            .ok_or(ENOTCONN)?
            .adopt(&terms);
        self.queue_pair.start(Pollers(path.clone()))
    }

    /// Starts to send, and tells the core.
    pub(crate) fn open(&self, path: &Path, endpoint: &Endpoint, is_active: bool) {
        let Some(terms) = self.terms else { return };
        let mut info = self.device.mr_pool().info();
        if let Some(sender) = path.sender.lock().as_ref() {
            (info.max_send_wr, info.max_send_sge) = (
                sender.queue().capacity() as u32,
                sender.queue().max_sge() as u32,
            );
        }
        info.max_recv_wr = path
            .receiver
            .lock()
            .as_ref()
            .map_or(0, |receiver| receiver.queue().capacity() as u32);
        (info.gids, info.sl) = (endpoint.gids(), path.tos() & 0xf);
        path.record.lock().link = Some(Summary {
            info,
            queue_pair: self.queue_pair.number(),
            terms,
        });
        path.connect_complete();
        self.device.set_ready(path);
        let is_wary = endpoint.forbids_early_probes();
        sender::resume(path, |sender| sender.open(is_active, is_wary));
    }

    pub(crate) fn terms(&self) -> Option<Terms> {
        self.terms
    }

    /// Tears it down: nothing of it is left, and what had arrived has been delivered.
    pub(crate) fn close(mut self, path: &Path, endpoint: Option<Endpoint>) {
        self.device.detach(path);
        self.queue_pair.stop();
        if let Some(endpoint) = endpoint {
            endpoint.close();
        }
        // The peer may take a completion for proof that a message has arrived.
        receiver::drain(path);
        self.dismantle(path, true);
    }

    /// Leaves the teardown of one that was never answered to a worker, since on iWARP that waits
    /// for the answer.
    pub(crate) fn abandon(self, path: &Path) {
        self.device.detach(path);
        self.dismantle(path, false);
    }

    fn dismantle(self, path: &Path, now: bool) {
        path.record.lock().link = None;
        let sender = path.sender.lock().take();
        let receiver = path.receiver.lock().take();
        let receives = receiver.map(|receiver| KBox::into_inner(receiver).into_queue(path));
        if let Some((sender, receives)) = sender.zip(receives).filter(|_| now) {
            KBox::into_inner(sender).close(path, self.queue_pair, receives);
        }
    }
}
