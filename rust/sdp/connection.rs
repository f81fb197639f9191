// SPDX-License-Identifier: GPL-2.0

//! A socket's state, which starts before `accept` and outlives `close`, and the ways that it ends.

use crate::backlog::Backlog;
use crate::budget::Charge;
use crate::host::Host;
use crate::inbox::{Inbox, Reader};
use crate::link::Link;
use crate::options::Tuning;
use crate::outbox::Outbox;
use crate::reason::{Cause, Reason};
use crate::setup::Setup;
use crate::turn::Turn;
use crate::zero_copy::{Fetch, Loan, Reluctance};
use core::net::{Ipv4Addr, SocketAddr};
use kernel::prelude::*;
use kernel::sync::{new_mutex, Arc, Mutex};
use kernel_ext::job::Trigger;
use kernel_ext::lock::BhLock;
use kernel_ext::new_bh_lock;
use kernel_ext::owner::Ref;
use sdp_proto::credits::{Fill, MOST_BUFFERS};
use sdp_proto::hello::Hello;
use socket::trace::Label;
use socket::{events, Account, Handle, Options, Shut};

pub(crate) const NOWHERE: SocketAddr =
    SocketAddr::new(core::net::IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0);
const BOTH_WAYS: Shut = Shut {
    read: true,
    write: true,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    Idle,
    Listening,
    Connecting,
    /// It has no socket yet, nor can `accept` take it.
    Accepting,
    Open,
    /// It has failed to open. `connect` reports that, and makes it idle.
    Failed,
    Ended,
}

pub(crate) struct State {
    pub(crate) phase: Phase,
    /// It holds the module, so it stays after `close` until all has been delivered.
    pub(crate) socket: Option<Handle>,
    /// Who made its socket or accepted it. Until then, its listener's.
    pub(crate) account: Account,
    /// Its socket has been closed.
    pub(crate) is_orphan: bool,
    /// For a socket that is yet to come.
    pub(crate) early_error: Option<Error>,
    pub(crate) options: Options,
    pub(crate) tuning: Tuning,
    /// An IPv4 address is never in its IPv6 form here.
    pub(crate) local: SocketAddr,
    pub(crate) remote: SocketAddr,
    pub(crate) shut: Shut,
    /// The peer has closed, and all its data is in the inbox.
    pub(crate) has_all_data: bool,
    pub(crate) backlog: Backlog,
    pub(crate) inbox: Inbox,
    /// While it has a driver, and afterwards if something is unread.
    pub(crate) charge: Option<Charge>,
    pub(crate) outbox: Outbox,
    pub(crate) loan: Loan,
    /// What had not been delivered when it ended.
    pub(crate) lost: usize,
    pub(crate) write_turn: Turn,
    pub(crate) read_turn: Turn,
    pub(crate) fetch: Fetch,
    pub(crate) link: Option<KBox<Link>>,
    pub(crate) driver: Option<Arc<Trigger>>,
    /// The job that calls `tick`, and whether a run of it is due.
    pub(crate) ticker: Option<Arc<Trigger>>,
    pub(crate) is_ticking: bool,
    /// Why the driver is to end it, or has.
    pub(crate) failure: Option<Reason>,
}

#[pin_data]
pub(crate) struct Connection {
    pub(crate) id: u64,
    #[pin]
    pub(crate) setup: Mutex<Setup>,
    /// Held while a program's bytes are on their way into the outbox.
    #[pin]
    pub(crate) writer: Mutex<Reluctance>,
    #[pin]
    pub(crate) reader: Mutex<Reader>,
    #[pin]
    pub(crate) state: BhLock<State>,
    pub(crate) host: Ref<Host>,
}

impl Connection {
    pub(crate) fn new(host: &Ref<Host>, account: Account) -> Result<Arc<Self>> {
        let state = State {
            phase: Phase::Idle,
            socket: None,
            account,
            is_orphan: false,
            early_error: None,
            options: Options::default(),
            tuning: Tuning::new(),
            local: NOWHERE,
            remote: NOWHERE,
            shut: Shut::default(),
            has_all_data: false,
            backlog: Backlog::default(),
            inbox: Inbox::default(),
            charge: None,
            outbox: Outbox::default(),
            loan: Loan::new(),
            lost: 0,
            write_turn: Turn::default(),
            read_turn: Turn::default(),
            fetch: Fetch::Idle,
            link: None,
            driver: None,
            ticker: None,
            is_ticking: false,
            failure: None,
        };
        let connection = pin_init!(Self {
            id: host.new_id(),
            setup <- new_mutex!(Setup::default(), "sdp::setup"),
            writer <- new_mutex!(Reluctance::default(), "sdp::writer"),
            reader <- new_mutex!(Reader::default(), "sdp::reader"),
            state <- new_bh_lock!(state, c"sdp::state"),
            host: host.clone(),
        });
        Arc::pin_init(connection, GFP_KERNEL_ACCOUNT)
    }

    pub(crate) fn child_of(listener: &Self, hello: &Hello) -> Result<Arc<Self>> {
        let inherited = listener.state.lock();
        let (options, tuning) = (inherited.options, inherited.tuning);
        let account = inherited.account.sibling();
        drop(inherited);
        let child = Self::new(&listener.host, account)?;
        let mut state = child.state.lock();
        (state.options, state.tuning) = (options, tuning);
        (state.local, state.remote) = (hello.destination, hello.source);
        state.enter(&child, Phase::Accepting);
        drop(state);
        Ok(child)
    }
}

impl State {
    pub(crate) fn label(&self, connection: &Connection) -> Label {
        Label {
            id: connection.id,
            local: self.local,
            remote: self.remote,
        }
    }

    pub(crate) fn name(&self) -> &'static str {
        match (self.phase, self.shut.write, self.has_all_data) {
            (Phase::Listening, ..) => "listen",
            (Phase::Connecting, ..) => "connecting",
            (Phase::Accepting, ..) => "accepting",
            (Phase::Open, false, false) => "established",
            (Phase::Open, true, false) => "fin_wait",
            (Phase::Open, false, true) => "close_wait",
            (Phase::Open, true, true) => "closing",
            (Phase::Idle | Phase::Failed | Phase::Ended, ..) => "closed",
        }
    }

    /// Tells whoever may care that its phase, or a direction, has changed.
    pub(crate) fn announce(&self, connection: &Connection) {
        self.label(connection).state(self.name());
        self.socket.iter().for_each(Handle::wake_all);
    }

    pub(crate) fn enter(&mut self, connection: &Connection, phase: Phase) {
        self.phase = phase;
        self.announce(connection);
    }

    #[inline]
    pub(crate) fn wake(&self, events: u32) {
        if let Some(socket) = &self.socket {
            socket.wake(events);
        }
    }

    pub(crate) fn wake_driver(&self) {
        self.driver.iter().for_each(|driver| driver.schedule_now());
    }

    #[inline]
    pub(crate) fn fill(&self) -> Fill {
        Fill {
            unread: self.inbox.unread(),
            limit: self.options.receive_buffer,
            affordable: MOST_BUFFERS,
        }
    }

    /// The bytes that have been written, and are not known to have reached the peer.
    pub(crate) fn undelivered(&self) -> usize {
        let link = self.link.as_deref().filter(|_| self.phase != Phase::Ended);
        self.lost + self.outbox.len() + link.map_or(0, Link::unconfirmed)
    }

    /// Whether the peer has memory for a reader to fetch, with no data due before it.
    #[inline]
    pub(crate) fn has_offer(&self) -> bool {
        self.phase == Phase::Open && self.link.as_ref().is_some_and(|link| link.has_offer())
    }

    pub(crate) fn events(&mut self, connection: &Connection) -> u32 {
        let when = |condition: bool, events: u32| if condition { events } else { 0 };
        let shut = when(self.shut.read, events::READABLE | events::READ_HANG_UP);
        match self.phase {
            Phase::Listening => return when(!self.backlog.ready.is_empty(), events::READABLE),
            Phase::Connecting => return shut,
            _ => {}
        }
        let enough = match &self.link {
            // No more will come until some is read.
            Some(link) if link.is_out_of_budget => 1,
            _ => self.options.low_water.min(self.options.receive_buffer),
        };
        let hidden = usize::from(self.inbox.is_at_mark() && !self.options.urgent_inline);
        let is_readable = self.inbox.unread() >= enough + hidden;
        // A program that polls will not read until the data is here.
        if !is_readable && self.has_offer() {
            self.decline_offer(connection);
        }
        let is_writable = self.shut.write || self.watch_writable(connection);
        shut | when(
            self.shut == BOTH_WAYS || self.phase != Phase::Open,
            events::HANG_UP,
        ) | when(is_readable, events::READABLE)
            | when(is_writable, events::WRITABLE)
            | when(self.inbox.has_urgent(), events::URGENT)
    }

    /// Has the driver end it, once what has arrived has been taken in.
    pub(crate) fn fail(&mut self, reason: impl Into<Reason>) {
        let reason = reason.into();
        let explains_more =
            |known: Reason| known.is_a_disconnect() && reason != Cause::QueueError.into();
        if self.driver.is_some()
            && self.phase != Phase::Ended
            && self.failure.is_none_or(explains_more)
        {
            self.failure = Some(reason);
        }
        self.wake_driver();
    }

    /// Ends it here and now, and tells the peer.
    pub(crate) fn abort(&mut self, connection: &Connection, reason: impl Into<Reason>) {
        self.fail(reason);
        if self.phase != Phase::Ended && self.link.is_some() {
            self.conclude(connection);
            self.link.iter_mut().for_each(|link| link.owe_abort());
            self.pump(connection);
        }
    }

    /// Ends it as far as its socket can tell: for its `failure`, or in good order.
    pub(crate) fn conclude(&mut self, connection: &Connection) {
        self.lost = self.undelivered();
        // As with TCP, a peer that has closed and then forgets the connection has broken nothing.
        let is_whole = self.has_all_data && self.lost == 0;
        let failure = self
            .failure
            .filter(|reason| !(is_whole && reason.is_a_disconnect()));
        let error = failure.map(|reason| match reason.error() {
            error if error == ECONNRESET && self.has_all_data && !self.shut.write => EPIPE,
            error => error,
        });
        match (&self.socket, error) {
            (Some(socket), Some(error)) => socket.set_error(error),
            _ => self.early_error = error,
        }
        (self.shut, self.outbox) = (BOTH_WAYS, Outbox::default());
        let phase = match self.phase {
            Phase::Connecting => Phase::Failed,
            _ => Phase::Ended,
        };
        self.enter(connection, phase);
        self.release_socket();
        self.wake_driver();
    }
}
