// SPDX-License-Identifier: GPL-2.0

//! Where the events of one connection wait for their protocol.

use crate::send::ProbeMr;
use crate::RemoteAddr;
use core::ops::Deref;
use kernel::prelude::*;
use kernel::sync::{new_condvar, Arc, CondVar, CondVarTimeoutResult};
use kernel::time::{msecs_to_jiffies, Msecs};
use kernel_ext::job::Trigger;
use kernel_ext::lock::BhLock;
use kernel_ext::new_bh_lock;

portable::named_enum! {
    /// What happens to a connection. Those that wait together are given once each, in this order.
    pub enum Event {
        /// The peer's address is resolved.
        AddressResolved = "address_resolved",
        /// The route to it is resolved.
        RouteResolved = "route_resolved",
        /// The peer has accepted our request.
        /// [`Endpoint::establish`](super::Endpoint::establish) is next.
        Replied = "replied",
        /// The connection that we accepted is ready. A received frame shows that too, and comes
        /// seconds earlier if the peer's last message is lost.
        Established = "established",
        /// The peer's address cannot be resolved.
        AddressError = "address_error",
        /// There is no route.
        RouteError = "route_error",
        /// No request was sent, because TCP is using the local port. The connection manager picks
        /// ports without regard to TCP, on which siw runs. Try again from a new endpoint: see
        /// [`PORT_TRIES`].
        PortTaken = "port_taken",
        /// Setting up failed.
        ConnectError = "connect_error",
        /// The peer does not answer.
        Unreachable = "unreachable",
        /// The peer has refused, or withdrawn its own request.
        Rejected = "rejected",
        /// The peer has closed the connection.
        Disconnected = "disconnected",
        /// The closed connection's queue pair could be used again.
        TimewaitExit = "timewait_exit",
        /// The local interface's hardware address has changed.
        AddressChanged = "address_changed",
        /// The device is leaving, and waits for the endpoint to be dropped.
        DeviceRemoved = "device_removed",
    }
}

impl Event {
    /// What it means, and with what status, that sending an iWARP request has failed so.
    pub(super) fn of_failed_dial(error: Error) -> (Self, Error) {
        let is_in = |errors: &[Error]| errors.contains(&error);
        match error {
            _ if error == ECONNREFUSED => (Self::Rejected, error),
            _ if is_in(&[ECONNRESET, EPIPE]) => (Self::Rejected, ECONNRESET),
            _ if is_in(&[EADDRINUSE, EADDRNOTAVAIL]) => (Self::PortTaken, error),
            _ if is_in(&[EHOSTUNREACH, ENETUNREACH]) => (Self::Unreachable, EHOSTUNREACH),
            _ if error == ETIMEDOUT => (Self::Unreachable, error),
            _ => (Self::ConnectError, error),
        }
    }
}

/// So many [`Event::PortTaken`] in a row show that next to no port is free.
pub const PORT_TRIES: u8 = 32;

/// Tells a protocol that there is something to take. It is called under a lock, and must only
/// schedule.
pub trait Wake: Send + 'static {
    /// Has the protocol look soon.
    fn wake(&self);
}

impl Wake for Arc<Trigger> {
    fn wake(&self) {
        self.schedule();
    }
}

/// The bytes that came with a request, a reply or a rejection. On InfiniBand and RoCE they are
/// padded with zeroes.
#[derive(Clone, Copy)]
pub struct PrivateData {
    bytes: [u8; 255],
    len: u8,
}

impl PrivateData {
    /// No bytes.
    pub const EMPTY: Self = Self {
        bytes: [0; 255],
        len: 0,
    };

    /// Copies `given`. It fails with `EINVAL` beyond 255 bytes.
    pub fn new(given: &[u8]) -> Result<Self> {
        let mut data = Self {
            len: given.len().try_into()?,
            ..Self::EMPTY
        };
        data.bytes
            .iter_mut()
            .zip(given)
            .for_each(|(to, from)| *to = *from);
        Ok(data)
    }

    pub(super) fn append(&mut self, more: &[u8]) -> Result {
        let (start, end) = (usize::from(self.len), usize::from(self.len) + more.len());
        self.bytes
            .get_mut(start..end)
            .ok_or(EINVAL)?
            .copy_from_slice(more);
        self.len = end as u8;
        Ok(())
    }
}

impl Deref for PrivateData {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.bytes.get(..self.len.into()).unwrap_or_default()
    }
}

/// What the peer said when it connected, accepted or rejected.
#[derive(Clone, Copy)]
pub(super) struct Greeting {
    pub(super) data: PrivateData,
    pub(super) beacon: Option<RemoteAddr>,
    pub(super) initiator_depth: u8,
    pub(super) responder_depth: u8,
}

impl Greeting {
    pub(super) const SILENCE: Self = Self {
        data: PrivateData::EMPTY,
        beacon: None,
        initiator_depth: 0,
        responder_depth: 0,
    };

    /// # Safety
    ///
    /// `event` is being handled for `id`, and is of a connection.
    pub(super) unsafe fn of(id: *const sys::rdma_cm_id, event: *const sys::rdma_cm_event) -> Self {
        // SAFETY: For a connection the union holds these parameters.
        let said = unsafe { &*(&raw const (*event).param).cast::<sys::rdma_conn_param>() };
        // SAFETY: The id of a connection has a device.
        let is_iwarp = u32::from(unsafe { (*(*id).device).node_type }) == sys::RDMA_NODE_RNIC;
        Self {
            initiator_depth: said.initiator_depth,
            responder_depth: said.responder_resources,
            // SAFETY: While the event is handled, its data is null or of the length beside it.
            ..unsafe { Self::of_data(said.private_data, said.private_data_len, is_iwarp) }
        }
    }

    /// # Safety
    ///
    /// `start` is null, or `len` bytes are readable there.
    pub(super) unsafe fn of_data(start: *const c_void, len: u8, is_iwarp: bool) -> Self {
        if start.is_null() {
            return Self::SILENCE;
        }
        // SAFETY: The caller vouches for the bytes.
        let bytes = unsafe { core::slice::from_raw_parts(start.cast(), len.into()) };
        let (bytes, beacon) = match ProbeMr::split(bytes).filter(|_| is_iwarp) {
            Some((bytes, beacon)) => (bytes, Some(beacon)),
            None => (bytes, None),
        };
        Self {
            beacon,
            data: PrivateData::new(bytes).unwrap_or(PrivateData::EMPTY),
            ..Self::SILENCE
        }
    }
}

struct Mail {
    /// A bit for each [`Event`].
    events: u32,
    /// Both this layer and the connection manager report that.
    device_removed: bool,
    status: i32,
    greeting: Greeting,
    wake: Option<KBox<dyn Wake>>,
}

impl Mail {
    fn take(&mut self) -> Option<Event> {
        let event = Event::ALL.get(self.events.trailing_zeros() as usize)?;
        self.events &= self.events - 1;
        Some(*event)
    }
}

#[pin_data]
pub(super) struct Mailbox {
    is_active: bool,
    #[pin]
    mail: BhLock<Mail>,
    #[pin]
    arrived: CondVar,
}

impl Mailbox {
    /// `request` is what the peer said, if it is the active side.
    pub(super) fn new(request: Option<Greeting>) -> Result<Arc<Self>> {
        let mail = Mail {
            events: 0,
            device_removed: false,
            status: 0,
            greeting: request.unwrap_or(Greeting::SILENCE),
            wake: None,
        };
        let mailbox = pin_init!(Self {
            is_active: request.is_none(),
            mail <- new_bh_lock!(mail, c"rdma_ulp::Mailbox"),
            arrived <- new_condvar!(),
        });
        Arc::pin_init(mailbox, GFP_KERNEL)
    }

    /// The handler of every id that has a mailbox as its context.
    ///
    /// # Safety
    ///
    /// The connection manager is reporting `event` for such an id.
    pub(super) unsafe extern "C" fn handle(
        id: *mut sys::rdma_cm_id,
        event: *mut sys::rdma_cm_event,
    ) -> c_int {
        // SAFETY: Both are valid during the call, and the id's owner keeps the mailbox until it
        // has destroyed the id.
        let (this, kind, status) = unsafe {
            (
                &*(*id).context.cast::<Self>(),
                (*event).event,
                (*event).status,
            )
        };
        let kind = match kind {
            sys::RDMA_CM_EVENT_ADDR_RESOLVED => Event::AddressResolved,
            sys::RDMA_CM_EVENT_ROUTE_RESOLVED => Event::RouteResolved,
            sys::RDMA_CM_EVENT_CONNECT_RESPONSE => Event::Replied,
            // iWARP has no third message.
            sys::RDMA_CM_EVENT_ESTABLISHED if this.is_active => Event::Replied,
            sys::RDMA_CM_EVENT_ESTABLISHED => Event::Established,
            sys::RDMA_CM_EVENT_ADDR_ERROR => Event::AddressError,
            sys::RDMA_CM_EVENT_ROUTE_ERROR => Event::RouteError,
            sys::RDMA_CM_EVENT_CONNECT_ERROR => Event::ConnectError,
            sys::RDMA_CM_EVENT_UNREACHABLE => Event::Unreachable,
            sys::RDMA_CM_EVENT_REJECTED => Event::Rejected,
            sys::RDMA_CM_EVENT_DISCONNECTED => Event::Disconnected,
            sys::RDMA_CM_EVENT_TIMEWAIT_EXIT => Event::TimewaitExit,
            sys::RDMA_CM_EVENT_ADDR_CHANGE => Event::AddressChanged,
            sys::RDMA_CM_EVENT_DEVICE_REMOVAL => Event::DeviceRemoved,
            // The rest answer calls that this layer does not make.
            _ => return 0,
        };
        if matches!(kind, Event::Replied | Event::Rejected) {
            // SAFETY: It is being handled, and is of a connection.
            this.answered(unsafe { Greeting::of(id, event) });
        }
        this.file(kind, status);
        0
    }

    /// Keeps what the peer said to our request. The passive side keeps the request instead.
    pub(super) fn answered(&self, greeting: Greeting) {
        if self.is_active {
            self.mail.lock().greeting = greeting;
        }
    }

    pub(super) fn file(&self, event: Event, status: i32) {
        let mut mail = self.mail.lock();
        if event == Event::DeviceRemoved && core::mem::replace(&mut mail.device_removed, true) {
            return;
        }
        mail.events |= 1 << event as u32;
        if status != 0 {
            mail.status = status;
        }
        if let Some(wake) = &mail.wake {
            wake.wake();
        }
        self.arrived.notify_all();
    }

    pub(super) fn set_wake(&self, wake: Option<KBox<dyn Wake>>) {
        let mut mail = self.mail.lock();
        if let Some(wake) = wake.as_ref().filter(|_| mail.events != 0) {
            wake.wake();
        }
        let old = core::mem::replace(&mut mail.wake, wake);
        drop(mail);
        drop(old);
    }

    pub(super) fn take(&self) -> Option<Event> {
        self.mail.lock().take()
    }

    pub(super) fn wait(&self, timeout: Msecs) -> Result<Event> {
        let (mut mail, mut left) = (self.mail.lock(), msecs_to_jiffies(timeout));
        loop {
            if let Some(event) = mail.take() {
                return Ok(event);
            }
            left = match self.arrived.wait_interruptible_timeout(&mut mail, left) {
                CondVarTimeoutResult::Woken { jiffies } => jiffies,
                CondVarTimeoutResult::Timeout => return Err(ETIMEDOUT),
                CondVarTimeoutResult::Signal { .. } => return Err(EINTR),
            };
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.mail.lock().events == 0
    }

    pub(super) fn status(&self) -> i32 {
        self.mail.lock().status
    }

    pub(super) fn greeting(&self) -> Greeting {
        self.mail.lock().greeting
    }
}
