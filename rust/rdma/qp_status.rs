// SPDX-License-Identifier: GPL-2.0

//! What the two queues of a QP, its asynchronous events and its connection know in common: whether
//! this end may send yet, and the first error.
//!
//! The queues are under a protocol's own locks, where the layer cannot reach them. So they leave
//! their news here and schedule the send poller, which passes it on as a [`QpEvent`].
//!
//! Wraps the QP's part of `enum ib_event_type`.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use crate::wc::WcStatus;
use core::fmt::{self, Display, Formatter};
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, AtomicFlag, Full, Relaxed};
use kernel::sync::Arc;
use kernel_ext::job::Trigger;
use kernel_ext::lock::BhLock;
use kernel_ext::new_bh_lock;
use kernel_ext::once::{Flag, Once};

/// An asynchronous event of a QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ib_event")]
pub enum QpEvent {
    /// The peer is sending, perhaps ahead of the CM's last message. `IB_EVENT_COMM_EST`.
    Established,
    /// The peer used an rkey or a range that it may not. `IB_EVENT_QP_ACCESS_ERR`.
    AccessError,
    /// The peer sent an invalid request. `IB_EVENT_QP_REQ_ERR`.
    RequestError,
    /// The QP has failed. `IB_EVENT_QP_FATAL`.
    Fatal,
}

impl QpEvent {
    const ALL: [(sys::ib_event_type, Self); 4] = [
        (sys::IB_EVENT_COMM_EST, Self::Established),
        (sys::IB_EVENT_QP_ACCESS_ERR, Self::AccessError),
        (sys::IB_EVENT_QP_REQ_ERR, Self::RequestError),
        (sys::IB_EVENT_QP_FATAL, Self::Fatal),
    ];
}

/// Why a QP has failed, as the device or its driver put it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum QpError {
    /// A WR has completed in error.
    Completion {
        /// The WC's status.
        status: WcStatus,
        /// The WC's `vendor_err`, which only the adapter's maker can read.
        vendor_err: u32,
    },
    /// The driver refused a WR, with this error.
    Post(Error),
    /// A WR could not be built: [`WcStatus::Unmappable`] or [`WcStatus::NotPosted`].
    Staging(WcStatus),
    /// The device reported it apart from any WR.
    Event(QpEvent),
}

impl QpError {
    /// Whether any failure of the QP brings this about, so that it says nothing of the cause.
    pub(crate) fn is_symptom(self) -> bool {
        match self {
            Self::Completion { status, .. } => status == WcStatus::WrFlushErr,
            Self::Post(_) | Self::Staging(_) => true,
            Self::Event(event) => event == QpEvent::Fatal,
        }
    }
}

impl Display for QpError {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Completion { status, vendor_err } => {
                write!(f, "WC status {status}, vendor_err {vendor_err:#x}")
            }
            Self::Post(error) => write!(f, "post failed with {error:?}"),
            Self::Staging(status) => write!(f, "WR {status}"),
            Self::Event(event) => write!(f, "QP event {event:?}"),
        }
    }
}

#[pin_data]
pub(crate) struct QpStatus {
    /// A bit for each `enum ib_event_type` that the send poller has yet to take.
    events: Atomic<u32>,
    send_poller: Arc<Trigger>,
    /// A `Connection` runs the QP, and wants to hear of the first SEND and of errors.
    is_managed: AtomicFlag,
    may_send: Flag,
    /// False while the peer's probe MR may not be valid yet. Its first SEND shows that it is.
    may_probe: Flag,
    has_received: AtomicFlag,
    has_refused: Flag,
    #[pin]
    error: BhLock<Option<QpError>>,
}

impl QpStatus {
    pub(crate) fn new(send_poller: &Arc<Trigger>) -> Result<Arc<Self>> {
        let status = pin_init!(Self {
            events: Atomic::new(0),
            send_poller: send_poller.clone(),
            is_managed: AtomicFlag::new(false),
            may_send: Flag::new(true),
            may_probe: Flag::new(true),
            has_received: AtomicFlag::new(false),
            has_refused: Flag::new(false),
            error <- new_bh_lock!(None, c"rdma_ulp::QpStatus"),
        });
        Arc::pin_init(status, GFP_KERNEL)
    }

    /// Gives a new QP to a `Connection`. Nothing can be sent until [`QpStatus::open`], or until a
    /// SEND arrives.
    pub(crate) fn manage(&self) {
        self.is_managed.store(true, Relaxed);
        self.may_send.write_once(false);
        self.may_probe.write_once(false);
    }

    /// For an active QP whose peer has a probe MR. That peer cannot have sent yet.
    pub(crate) fn hold_probes(&self) {
        self.may_probe.write_once(false);
    }

    pub(crate) fn open(&self, may_probe: bool) {
        if may_probe {
            self.may_probe.write_once(true);
        }
        self.may_send.write_once(true);
    }

    #[inline]
    pub(crate) fn may_send(&self) -> bool {
        self.may_send.read_once()
    }

    #[inline]
    pub(crate) fn may_probe(&self) -> bool {
        self.may_probe.read_once()
    }

    /// Whether the peer has begun to send, which shows that it has accepted the connection.
    pub(crate) fn has_received(&self) -> bool {
        self.has_received.load(Relaxed)
    }

    pub(crate) fn set_received(&self) {
        self.has_received.store(true, Relaxed);
    }

    /// The receive queue has had its first SEND.
    #[cold]
    pub(crate) fn first_receive(&self) {
        self.set_received();
        self.open(true);
        if self.is_managed.load(Relaxed) {
            self.raise(sys::IB_EVENT_COMM_EST);
        }
    }

    /// Whether the device has refused a request of the peer's, which it answers with a NAK.
    pub(crate) fn has_refused(&self) -> bool {
        self.has_refused.read_once()
    }

    pub(crate) fn error(&self) -> Option<QpError> {
        *self.error.lock()
    }

    /// Keeps `error` if it is the first, or the first that is more than a symptom.
    #[cold]
    pub(crate) fn fail(&self, error: QpError) {
        let mut known = self.error.lock();
        if known.is_some_and(|known| error.is_symptom() || !known.is_symptom()) {
            return;
        }
        *known = Some(error);
        drop(known);
        if self.is_managed.load(Relaxed) {
            self.raise(sys::IB_EVENT_QP_FATAL);
        }
    }

    /// Queues an event for the send poller. It may be called with interrupts off.
    pub(crate) fn raise(&self, event: sys::ib_event_type) {
        if matches!(
            event,
            sys::IB_EVENT_QP_ACCESS_ERR | sys::IB_EVENT_QP_REQ_ERR
        ) {
            self.has_refused.write_once(true);
        }
        let bit = 1u32.checked_shl(event).unwrap_or(0);
        let mut old = 0;
        while let Err(current) = self.events.cmpxchg(old, old | bit, Full) {
            old = current;
        }
        self.send_poller.schedule();
    }

    #[inline]
    pub(crate) fn take_events(&self, each: impl Fn(QpEvent)) {
        if self.events.load(Relaxed) == 0 {
            return;
        }
        let pending = self.events.xchg(0, Full);
        for (kind, event) in QpEvent::ALL {
            if pending & (1 << kind) != 0 {
                each(event);
            }
        }
    }
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kunit_tests(rdma_qp_status)]
mod tests {
    use super::*;
    use core::cell::Cell;
    use kernel_ext::job::Context;

    const FLUSH: QpError = QpError::Completion {
        status: WcStatus::WrFlushErr,
        vendor_err: 0,
    };
    const CAUSE: QpError = QpError::Completion {
        status: WcStatus::RemAccessErr,
        vendor_err: 0x88,
    };

    /// Its poller is never started.
    fn status() -> Result<Arc<QpStatus>> {
        let poller = kernel_ext::new_job!(Context::Background, c"rdma_ulp::test")?;
        QpStatus::new(poller.trigger())
    }

    /// Takes the events, and returns a bit for each.
    fn events(status: &QpStatus) -> u32 {
        let taken = Cell::new(0);
        status.take_events(|event| taken.set(taken.get() | (1 << event as u32)));
        taken.get()
    }

    #[test]
    fn the_first_cause_replaces_a_symptom_and_stays() -> Result {
        let status = status()?;
        status.fail(FLUSH);
        status.fail(QpError::Post(ENOMEM));
        assert_eq!(status.error(), Some(FLUSH));
        status.fail(CAUSE);
        status.fail(QpError::Event(QpEvent::AccessError));
        status.fail(FLUSH);
        assert_eq!(status.error(), Some(CAUSE));
        assert_eq!(events(&status), 0);
        Ok(())
    }

    #[test]
    fn a_managed_qp_opens_at_its_first_receive_and_reports_each_change() -> Result {
        let status = status()?;
        status.manage();
        assert!(!status.may_send());
        status.open(false);
        assert!(status.may_send() && !status.may_probe());
        status.first_receive();
        assert!(status.may_probe() && status.has_received());
        assert_eq!(events(&status), 1 << QpEvent::Established as u32);
        status.fail(CAUSE);
        assert_eq!(events(&status), 1 << QpEvent::Fatal as u32);
        assert_eq!(events(&status), 0);
        Ok(())
    }
}
