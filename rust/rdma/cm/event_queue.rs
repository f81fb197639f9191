// SPDX-License-Identifier: GPL-2.0

//! Where the events of one CM id wait for their protocol.
//!
//! It is a set of bits and not a list, so a handler allocates nothing, and no peer can make it grow.

use super::conn_param::PeerConnParam;
use super::event::{Event, Wake};
use super::source::Source;
use crate::client::id_table::IdEvents;
use kernel::prelude::*;
use kernel::sync::{new_condvar, Arc, CondVar, CondVarTimeoutResult, SetOnce};
use kernel::time::{msecs_to_jiffies, Msecs};
use kernel_ext::lock::BhLock;
use kernel_ext::new_bh_lock;

static_assert!(Event::ALL.len() <= u32::BITS as usize);

struct State {
    /// A bit for each [`Event`] that is waiting.
    events: u32,
    /// Both the layer and `rdma_cm` report a removal, and the protocol is told once.
    has_seen_removal: bool,
    status: i32,
    peer: PeerConnParam,
    wake: Option<KBox<dyn Wake>>,
}

impl State {
    fn pop(&mut self) -> Option<Event> {
        let event = *Event::ALL.get(self.events.trailing_zeros() as usize)?;
        self.events &= !(1 << event as u32);
        Some(event)
    }

    fn wake_if_waiting(&self) {
        match &self.wake {
            Some(wake) if self.events != 0 => wake.wake(),
            _ => {}
        }
    }
}

#[pin_data]
pub(super) struct EventQueue {
    is_active: bool,
    source: SetOnce<Source>,
    #[pin]
    state: BhLock<State>,
    #[pin]
    pushed: CondVar,
}

impl EventQueue {
    /// The passive side gives the peer's `request`, and the active side none.
    pub(super) fn new(request: Option<PeerConnParam>) -> Result<Arc<Self>> {
        let state = State {
            events: 0,
            has_seen_removal: false,
            status: 0,
            peer: request.unwrap_or(PeerConnParam::EMPTY),
            wake: None,
        };
        let queue = pin_init!(Self {
            is_active: request.is_none(),
            source: SetOnce::new(),
            state <- new_bh_lock!(state, c"rdma_ulp::EventQueue"),
            pushed <- new_condvar!(),
        });
        Arc::pin_init(queue, GFP_KERNEL)
    }

    pub(super) fn is_active(&self) -> bool {
        self.is_active
    }

    /// Has [`Event::SourceLost`] queued whenever `source` is found to lack something, starting now.
    pub(super) fn watch_source(&self, source: Source) {
        self.source.populate(source);
        self.network_changed();
    }

    pub(super) fn source(&self) -> Option<&Source> {
        self.source.as_ref()
    }

    /// Keeps the peer's reply or reject. The passive side goes on keeping the request instead.
    pub(super) fn set_answer(&self, answer: PeerConnParam) {
        if self.is_active {
            self.state.lock().peer = answer;
        }
    }

    pub(super) fn push(&self, event: Event, status: i32) {
        let mut state = self.state.lock();
        if event == Event::DeviceRemoved {
            if state.has_seen_removal {
                return;
            }
            state.has_seen_removal = true;
        }
        state.events |= 1 << event as u32;
        if status != 0 {
            state.status = status;
        }
        state.wake_if_waiting();
        self.pushed.notify_all();
    }

    pub(super) fn set_wake(&self, wake: Option<KBox<dyn Wake>>) {
        let mut state = self.state.lock();
        let old = core::mem::replace(&mut state.wake, wake);
        state.wake_if_waiting();
        // The old one is a protocol's value, whose drop must not run under our lock.
        drop(state);
        drop(old);
    }

    pub(super) fn pop(&self) -> Option<Event> {
        self.state.lock().pop()
    }

    pub(super) fn wait(&self, timeout: Msecs) -> Result<Event> {
        let mut left = msecs_to_jiffies(timeout);
        let mut state = self.state.lock();
        loop {
            if let Some(event) = state.pop() {
                return Ok(event);
            }
            left = match self.pushed.wait_interruptible_timeout(&mut state, left) {
                CondVarTimeoutResult::Woken { jiffies } => jiffies,
                CondVarTimeoutResult::Timeout => return Err(ETIMEDOUT),
                CondVarTimeoutResult::Signal { .. } => return Err(EINTR),
            };
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.state.lock().events == 0
    }

    pub(super) fn status(&self) -> i32 {
        self.state.lock().status
    }

    pub(super) fn peer(&self) -> PeerConnParam {
        self.state.lock().peer
    }
}

impl IdEvents for EventQueue {
    fn network_changed(&self) {
        if self.source().and_then(Source::loss).is_some() {
            self.push(Event::SourceLost, 0);
        }
    }

    fn device_removed(&self) {
        self.push(Event::DeviceRemoved, 0);
    }
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kunit_tests(rdma_event_queue)]
mod tests {
    use super::*;
    use crate::cm::private_data::PrivateData;
    use kernel::sync::atomic::{Atomic, Relaxed};

    struct CountWakes(Arc<Atomic<u32>>);

    impl Wake for CountWakes {
        fn wake(&self) {
            self.0.add(1, Relaxed);
        }
    }

    fn saying(data: &[u8]) -> Result<PeerConnParam> {
        Ok(PeerConnParam::new(PrivateData::new(data)?, false))
    }

    #[test]
    fn waiting_events_come_once_each_in_the_order_of_a_connection() -> Result {
        let queue = EventQueue::new(None)?;
        queue.push(Event::Disconnected, -5);
        queue.push(Event::Replied, 0);
        queue.push(Event::Disconnected, 0);
        assert_eq!(queue.wait(1), Ok(Event::Replied));
        assert_eq!(queue.pop(), Some(Event::Disconnected));
        assert!(queue.is_empty());
        assert_eq!(queue.wait(1), Err(ETIMEDOUT));
        assert_eq!(queue.status(), -5);
        Ok(())
    }

    #[test]
    fn a_removal_is_reported_once() -> Result {
        let queue = EventQueue::new(None)?;
        queue.device_removed();
        assert_eq!(queue.pop(), Some(Event::DeviceRemoved));
        queue.push(Event::DeviceRemoved, 0);
        assert_eq!(queue.pop(), None);
        Ok(())
    }

    #[test]
    fn a_wake_hears_of_earlier_events_and_of_none_after_it_is_removed() -> Result {
        let wakes = Arc::new(Atomic::new(0), GFP_KERNEL)?;
        let queue = EventQueue::new(None)?;
        queue.push(Event::AddressResolved, 0);
        queue.set_wake(Some(KBox::new(CountWakes(wakes.clone()), GFP_KERNEL)?));
        assert_eq!(wakes.load(Relaxed), 1);
        queue.push(Event::RouteResolved, 0);
        assert_eq!(wakes.load(Relaxed), 2);
        queue.set_wake(None);
        queue.push(Event::Replied, 0);
        assert_eq!(wakes.load(Relaxed), 2);
        Ok(())
    }

    #[test]
    fn a_reject_does_not_replace_the_request_of_the_passive_side() -> Result {
        let active = EventQueue::new(None)?;
        active.set_answer(saying(b"reject")?);
        assert_eq!(&*active.peer().data(), b"reject");
        let passive = EventQueue::new(Some(saying(b"request")?))?;
        passive.set_answer(saying(b"reject")?);
        assert_eq!(&*passive.peer().data(), b"request");
        Ok(())
    }
}
