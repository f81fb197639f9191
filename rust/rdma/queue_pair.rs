// SPDX-License-Identifier: GPL-2.0

//! A reliable connected queue pair.
//!
//! Its three handles can live under different locks. They share one [`Verbs`], which is destroyed
//! when the last of them goes. A queue that goes earlier leaves its ring there, so in whatever
//! order they are dropped, no buffer is freed before the device has let go of it.

use crate::completion::CompletionQueue;
use crate::qp_status::{QpEvent, QpStatus};
use crate::send::ProbeMr;
use crate::testing::{Object, Step};
use crate::{rxe, Device, Next, RecvQueue, RemoteAddr, SendCompletion, SendQueue};
use core::mem::ManuallyDrop;
use core::ptr;
use kernel::error::{from_err_ptr, to_result};
use kernel::prelude::*;
use kernel::sync::atomic::{AtomicFlag, Relaxed};
use kernel::sync::{Arc, SetOnce};
use kernel_ext::drop_queue::Deferred;
use kernel_ext::job::{Context, Job};
use kernel_ext::memory::Memory;
use kernel_ext::new_job;
use kernel_ext::owner::{Owner, Ref};

/// The sizes and habits of a queue pair. Sizes are cut to what the device allows.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Config {
    /// Requests in the send queue; at least 4 are used.
    pub max_send_wr: usize,
    /// Buffers in the receive queue.
    pub max_recv_wr: usize,
    /// Pieces of memory in one send, its head included.
    pub max_send_sge: usize,
    /// The most data in one [`RecvBuffer`](crate::RecvBuffer), after its head.
    pub recv_data_len: usize,
    /// At most this many requests in a row go without asking for a completion.
    pub max_unsignaled: usize,
    /// Where the pollers run.
    pub context: Context,
    /// Register the sink of each read, as iWARP demands, on any device.
    pub register_read_sinks: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            max_send_wr: 32,
            max_recv_wr: 32,
            max_send_sge: 4,
            recv_data_len: kernel_ext::bytes::CHUNK,
            max_unsignaled: 16,
            context: Context::HighPri,
            register_read_sinks: false,
        }
    }
}

/// What the pollers of a queue pair call, in the context of its [`Config`].
///
/// The two may run at once, but neither runs twice at once.
pub trait Poll: Clone + Send + Sync + 'static {
    /// Calls [`SendQueue::poll`] once.
    fn poll_send(&self) -> Next;

    /// Calls [`RecvQueue::poll`] once.
    fn poll_recv(&self) -> Next;

    /// Notes that either poller has begun a run.
    fn woken(&self) {}

    /// Takes an event, in the send poller.
    fn event(&self, _event: QpEvent) {}
}

/// The ring of a dropped queue. It is only ever dropped.
pub(crate) struct Remains(#[expect(dead_code)] pub(crate) KBox<dyn Send>);

// SAFETY: A shared one gives access to nothing.
unsafe impl Sync for Remains {}

/// # Invariants
///
/// `raw` is a queue pair that only this value destroys, and null from then on. Its context is
/// `status`.
pub(crate) struct Verbs {
    raw: *mut sys::ib_qp,
    /// Held by whoever has given the queue pair's number to a call that may not have used it yet.
    number_in_use: Owner<()>,
    /// On rxe: the peer's packets do not pass through the network stack.
    is_loopback: AtomicFlag,
    backlog_slot: Option<rxe::BacklogSlot>,
    pub(crate) status: Arc<QpStatus>,
    pub(crate) send_completions: CompletionQueue,
    pub(crate) recv_completions: CompletionQueue,
    /// On iWARP.
    pub(crate) beacon: Option<Arc<ProbeMr>>,
    pub(crate) send_remains: SetOnce<Remains>,
    pub(crate) recv_remains: SetOnce<Remains>,
    pub(crate) device: Device,
}

// SAFETY: Any thread may use a queue pair.
unsafe impl Send for Verbs {}
// SAFETY: Drivers lock it while they post to it or change it.
unsafe impl Sync for Verbs {}

pub(crate) type SharedVerbs = Arc<Deferred<Verbs>>;

/// The room that a send queue needs beyond its ring.
fn spare_requests(device: &Device) -> usize {
    usize::from(device.attr().iwarp) * ProbeMr::REQUESTS
}

impl Verbs {
    /// Makes the queue pair. `sizes` comes back with what the device will send inline.
    fn new(
        device: &Device,
        sizes: &mut sys::ib_qp_cap,
        port: u32,
        pollers: &Pollers,
    ) -> Result<Self> {
        let (send, recv) = (pollers.send.trigger(), pollers.recv.trigger());
        let beacon = match device.attr().iwarp {
            true => Some(Arc::new(ProbeMr::new(device)?, GFP_KERNEL)?),
            false => None,
        };
        let max_send_wr = sizes.max_send_wr + spare_requests(device) as u32;
        let send_completions = CompletionQueue::new(device, max_send_wr as usize, send)?;
        let recv_completions = CompletionQueue::new(device, sizes.max_recv_wr as usize, recv)?;
        let status = QpStatus::new(send)?;
        let number_in_use = Owner::new::<Error>(Ok(()), GFP_KERNEL)?;
        Step::Connect.check()?;
        // No attribute gives the inline limit: a device just refuses more.
        let mut created = Err(EINVAL);
        for inline in [crate::HEAD_CAPACITY as u32, 64, 0] {
            let mut attributes = sys::ib_qp_init_attr {
                event_handler: Some(Self::note_event),
                qp_context: Arc::as_ptr(&status).cast_mut().cast(),
                send_cq: send_completions.raw(),
                recv_cq: recv_completions.raw(),
                cap: sys::ib_qp_cap {
                    max_send_wr,
                    max_inline_data: inline,
                    ..*sizes
                },
                sq_sig_type: sys::IB_SIGNAL_REQ_WR,
                qp_type: sys::IB_QPT_RC,
                port_num: port,
                // SAFETY: Zero is valid for the rest, and asks for none of it.
                ..unsafe { core::mem::zeroed() }
            };
            let (domain, name) = (device.domain(), device.client_name());
            // SAFETY: The result holds the domain, both queues and the context until it destroys
            // the queue pair.
            let raw = unsafe { sys::ib_create_qp_kernel(domain, &mut attributes, name) };
            created = from_err_ptr(raw);
            if created.is_ok() {
                sizes.max_inline_data = attributes.cap.max_inline_data.min(inline);
                break;
            }
        }
        let raw = created?;
        Object::QueuePair.count(1);
        Ok(Self {
            raw,
            number_in_use,
            is_loopback: AtomicFlag::new(false),
            backlog_slot: None,
            status,
            send_completions,
            recv_completions,
            beacon,
            send_remains: SetOnce::new(),
            recv_remains: SetOnce::new(),
            device: device.clone(),
        })
    }

    /// # Safety
    ///
    /// `event` is readable, and `context` is that of a live `Verbs`.
    unsafe extern "C" fn note_event(event: *mut sys::ib_event, context: *mut c_void) {
        // SAFETY: The core passes a valid event, and by the invariant the context is alive.
        let (kind, status) = unsafe { ((*event).event, &*context.cast::<QpStatus>()) };
        status.raise(kind);
    }

    #[inline]
    pub(crate) fn raw(&self) -> *mut sys::ib_qp {
        self.raw
    }

    /// After this the device touches no buffer.
    fn release_buffers(&mut self) {
        if self.device.is_rxe() {
            self.backlog_slot = rxe::BacklogSlot::take();
        }
        if self.backlog_slot.is_some() {
            // Destroying it takes a grace period, which is left to the worker that drops `self`.
            // SAFETY: `self.raw` is a live QP of rxe, and `&mut self` shows that its queues are gone.
            unsafe { rxe::reset(self.raw) };
        } else {
            self.destroy();
        }
        self.recv_remains = SetOnce::new();
    }

    fn destroy(&mut self) {
        let raw = core::mem::replace(&mut self.raw, ptr::null_mut());
        if !raw.is_null() {
            self.number_in_use.wait_until_unshared();
            if self.device.is_rxe() {
                // SAFETY: `raw` is a live QP of rxe, and `&mut self` shows that its queues are gone.
                unsafe { rxe::quiesce(raw, self.is_loopback.load(Relaxed)) };
            }
            // SAFETY: It is ours by the invariant.
            unsafe { sys::ib_destroy_qp_user(raw, ptr::null_mut()) };
            Object::QueuePair.count(-1);
        }
    }
}

impl Drop for Verbs {
    /// The fields then drop in the order that is needed: completion queues, buffers, the device.
    fn drop(&mut self) {
        self.destroy();
    }
}

/// What [`SendQueue`] and [`RecvQueue`] are made of: a ring, and a share of the queue pair.
pub(crate) struct Half<R: Send + 'static> {
    pub(crate) ring: ManuallyDrop<KBox<R>>,
    pub(crate) verbs: SharedVerbs,
    grave: fn(&Verbs) -> &SetOnce<Remains>,
}

impl<R: Send + 'static> Half<R> {
    /// `grave` is a place in `verbs` that no other half uses.
    pub(crate) fn new(
        ring: R,
        verbs: &SharedVerbs,
        grave: fn(&Verbs) -> &SetOnce<Remains>,
    ) -> Result<Self> {
        Ok(Self {
            ring: ManuallyDrop::new(KBox::new(ring, GFP_KERNEL)?),
            verbs: verbs.clone(),
            grave,
        })
    }

    /// Gives up the share and keeps the ring, which must outlive the queue pair.
    fn into_ring(self) -> ManuallyDrop<KBox<R>> {
        let this = ManuallyDrop::new(self);
        // SAFETY: Each field is read once, and `this` is not dropped.
        let (ring, _verbs) = unsafe { (ptr::read(&this.ring), ptr::read(&this.verbs)) };
        ring
    }
}

impl<R: Send + 'static> Drop for Half<R> {
    fn drop(&mut self) {
        // SAFETY: The field is not used again.
        let ring = unsafe { ManuallyDrop::take(&mut self.ring) };
        (self.grave)(&self.verbs).populate(Remains(ring));
    }
}

struct Pollers {
    send: Job,
    recv: Job,
}

impl Pollers {
    /// Generic code must not make a lock class: each module would give it a name of its own.
    fn new(context: Context) -> Result<Self> {
        Ok(Self {
            send: new_job!(context, c"rdma_ulp::send_poller")?,
            recv: new_job!(context, c"rdma_ulp::recv_poller")?,
        })
    }
}

struct Control {
    pollers: Pollers,
    nudger: Option<Job>,
    verbs: SharedVerbs,
}

/// The handle that starts, connects and closes a queue pair. Dropping it stops the pollers.
pub struct QueuePair(Deferred<Control>);

impl QueuePair {
    /// Makes a queue pair on a `port` of `device`, and its two queues. It sleeps.
    pub(crate) fn new<M: Memory, T: Send + 'static>(
        device: &Device,
        port: u32,
        config: &Config,
    ) -> Result<(Self, SendQueue<M, T>, RecvQueue)> {
        let limits = device.attr();
        let max_recv_sge = crate::RecvBuffer::spans_for(config.recv_data_len);
        let most_sends = limits.max_qp_wr.saturating_sub(spare_requests(device));
        let mut sizes = sys::ib_qp_cap {
            max_send_wr: config.max_send_wr.max(4).min(most_sends).try_into()?,
            max_recv_wr: config.max_recv_wr.max(1).min(limits.max_qp_wr).try_into()?,
            max_send_sge: config
                .max_send_sge
                .max(2)
                .min(limits.max_send_sge)
                .min(32)
                .try_into()?,
            max_recv_sge: max_recv_sge.min(limits.max_recv_sge).try_into()?,
            max_inline_data: 0,
            max_rdma_ctxs: 0,
        };
        let pollers = Pollers::new(config.context)?;
        let verbs = Verbs::new(device, &mut sizes, port, &pollers)?;
        let verbs = Arc::new(Deferred::new(verbs, device.drop_queue())?, GFP_KERNEL)?;
        let send = SendQueue::new(&verbs, &sizes, config)?;
        let recv = RecvQueue::new(&verbs, &sizes)?;
        let nudger = Self::nudger(&verbs)?;
        let control = Deferred::new(
            Control {
                pollers,
                nudger,
                verbs,
            },
            device.drop_queue(),
        )?;
        Ok((Self(control), send, recv))
    }

    fn nudger(verbs: &SharedVerbs) -> Result<Option<Job>> {
        let Some(beacon) = verbs.beacon.clone() else {
            return Ok(None);
        };
        let (verbs, mut job) = (
            verbs.clone(),
            new_job!(Context::Background, c"rdma_ulp::nudger")?,
        );
        // SAFETY: The body holds `Verbs`, which has the room and drops the beacon last.
        job.start(move |again| unsafe { beacon.nudge(verbs.raw(), again) })?;
        Ok(Some(job))
    }

    /// Its device.
    pub fn device(&self) -> &Device {
        &self.0.verbs.device
    }

    /// Its number on that device.
    pub fn number(&self) -> u32 {
        // SAFETY: The queue pair is alive, and its number does not change.
        unsafe { (*self.0.verbs.raw).qp_num }
    }

    pub(crate) fn status(&self) -> &Arc<QpStatus> {
        &self.0.verbs.status
    }

    /// Starts the pollers. It sleeps.
    pub fn start(&mut self, poll: impl Poll) -> Result {
        Step::Connect.check()?;
        let (verbs, send) = (self.0.verbs.clone(), poll.clone());
        self.0.pollers.send.start(move |_| {
            send.woken();
            verbs.status.take_events(|event| send.event(event));
            verbs.send_completions.run_poller(|| send.poll_send());
        })?;
        let verbs = self.0.verbs.clone();
        self.0.pollers.recv.start(move |_| {
            poll.woken();
            verbs.recv_completions.run_poller(|| poll.poll_recv());
        })
    }

    pub(crate) fn beacon(&self) -> Option<&ProbeMr> {
        self.0.verbs.beacon.as_deref()
    }

    /// Registers its beacon as soon as it is connected, if both ends have one.
    pub(crate) fn light_beacon(&self, peer: Option<RemoteAddr>, is_active: bool) -> Result {
        let Some((beacon, peer)) = self.beacon().zip(peer) else {
            return Ok(());
        };
        Step::Connect.check()?;
        let nudger = self.0.nudger.as_ref().filter(|_| is_active);
        // SAFETY: `Verbs` made the queue pair with room for this, and drops the beacon after it.
        unsafe { beacon.light(self.0.verbs.raw, peer, nudger.map(|job| &**job.trigger())) }
    }

    pub(crate) fn hold_number(&self) -> Ref<()> {
        self.0.verbs.number_in_use.share()
    }

    pub(crate) fn modify(&self, attributes: &mut sys::ib_qp_attr, mask: c_int) -> Result {
        // SAFETY: The queue pair is alive, and the attributes are only used during the call.
        to_result(unsafe { sys::ib_modify_qp(self.0.verbs.raw, attributes, mask) })?;
        if mask & sys::IB_QP_AV as c_int != 0 && self.device().is_rxe() {
            // SAFETY: The QP is alive, and has just been given this path.
            let is_own =
                unsafe { sys::ulp_path_is_to_own_mac(self.0.verbs.raw, &attributes.ah_attr) };
            self.0.verbs.is_loopback.store(is_own, Relaxed);
        }
        Ok(())
    }

    /// Makes the queue pair fail, and stops the pollers. What had completed by then can still be
    /// polled by hand. It sleeps.
    pub fn stop(&mut self) {
        // SAFETY: Zero is valid for every attribute.
        let mut attributes: sys::ib_qp_attr = unsafe { core::mem::zeroed() };
        attributes.qp_state = sys::IB_QPS_ERR;
        // If the device refuses, destroying the queue pair stops it just as well.
        let _ = self.modify(&mut attributes, sys::IB_QP_STATE as c_int);
        self.0.nudger = None;
        self.0.pollers.send.stop();
        self.0.pollers.recv.stop();
    }

    /// Ends the queue pair, then gives back every request that `send` still holds, in order.
    ///
    /// It sleeps. On iWARP it waits for the queue pair's [`Endpoint`](crate::cm::Endpoint) to let
    /// go, so close that first. Queues of another queue pair are merely dropped.
    pub fn close<M: Memory, T: Send + 'static>(
        mut self,
        mut send: SendQueue<M, T>,
        recv: RecvQueue,
        mut give_back: impl FnMut(SendCompletion<M, T>),
    ) {
        self.stop();
        let verbs = self.0.into_inner().verbs;
        if !Arc::ptr_eq(&verbs, &send.0.verbs) || !Arc::ptr_eq(&verbs, &recv.0.verbs) {
            return;
        }
        while send.poll(&mut give_back).next() == Next::Again {}
        drop(recv);
        let ring = send.0.into_ring();
        // The three handles and the jobs' bodies were the only holders.
        if let Some(mut verbs) = Arc::into_unique_or_drop(verbs) {
            verbs.release_buffers();
            // SAFETY: The device has let go of every buffer.
            unsafe { ManuallyDrop::into_inner(ring).give_back_all(give_back) };
        }
    }
}
