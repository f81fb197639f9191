// SPDX-License-Identifier: GPL-2.0

//! SDP as a TCP upper-layer protocol: a TCP socket whose bytes move to RDMA, and back.
//! `docs/sdp-on-tcp.md` says what programs see.
//!
//! A socket starts with little more than two gates, through which its calls go straight to TCP. At
//! its first offer it gets a [`Mover`], which has a [`Connection`](crate::connection::Connection)
//! like that of an SDP socket, and a job that does what must sleep on TCP's side.
//!
//! Locks are taken in this order:
//!
//! 1. The connection's `reader`, its `writer`, the mover's `resend`, then TCP's socket lock. A
//!    program can hold any of these for as long as it likes, by a page fault.
//! 2. `control`, which the acceptor takes. So none of the above is taken under it.
//! 3. The connection's `state`.

mod control;
mod ending;
mod gate;
mod mover;
pub(crate) mod offers;
mod options;
mod poll;
mod queues;
mod receive;
mod send;
mod service;
pub(crate) mod status;

use crate::host::Host;
use control::Control;
use core::sync::atomic::{AtomicIsize, Ordering::Relaxed};
use gate::Gate;
use kernel::prelude::*;
use kernel::sync::{new_mutex, Arc, Mutex, MutexGuard, SetOnce};
use kernel::time::Msecs;
use kernel_ext::job::{Job, Trigger};
use kernel_ext::owner::Ref;
use kernel_ext::user::User;
use mover::Mover;
use sdp_proto::inbound::Progress;
use sdp_proto::offer::Key;
use sdp_proto::timers::ALLOCATION_RETRY;
use service::Service;
use socket::tcp::{
    Closing, Direction, GetOption, Incoming, Outgoing, Query, SetOption, SpliceFrom, TcpSock, Ulp,
};
use socket::Shut;

/// What a call counts for at least, since a small one costs nearly as much as one of this size.
const MIN_CALL_BYTES: usize = 256;
/// In place of the bytes until an offer: they are not counted.
const NOT_COUNTING: isize = isize::MAX;
/// Far enough below that for the calls which count by mistake, just as it is set.
const MAX_COUNT: isize = isize::MAX / 2;

type Call<'a> = socket::tcp::Call<'a, TcpEnd>;

/// SDP's state for one TCP socket.
pub(crate) struct TcpEnd {
    senders: Gate,
    receivers: Gate,
    /// How many more bytes must go by TCP before an offer is made.
    until_offer: AtomicIsize,
    mover: SetOnce<KBox<Mover>>,
    control: Pin<KBox<Mutex<Control>>>,
    /// For a listener, and the connections that it has accepted.
    service: SetOnce<Arc<Service>>,
    /// Starts that, for a socket that was already listening.
    _starter: Option<Job>,
    /// Who pays for its RDMA connections.
    user: User,
    host: Ref<Host>,
}

impl TcpEnd {
    fn new(host: &Ref<Host>, control: Control) -> Result<Self> {
        let control = new_mutex!(control, "sdp::tcp::control");
        Ok(Self {
            senders: Gate::default(),
            receivers: Gate::default(),
            until_offer: AtomicIsize::new(NOT_COUNTING),
            mover: SetOnce::new(),
            control: KBox::pin_init(control, GFP_KERNEL_ACCOUNT)?,
            service: SetOnce::new(),
            _starter: None,
            user: User::current(),
            host: host.clone(),
        })
    }

    #[inline]
    fn mover(&self) -> Option<&Mover> {
        self.mover.as_ref().map(|mover| &**mover)
    }

    fn lock_control(&self) -> MutexGuard<'_, Control> {
        self.control.lock()
    }

    fn move_after_bytes(&self, sock: &TcpSock) -> usize {
        let netns = sock.netns();
        let settings = self.host.namespace(&netns).settings();
        settings.move_after_bytes.get()
    }

    /// Has an offer made once `bytes` more have gone by TCP.
    fn offer_after(&self, bytes: usize) {
        self.until_offer.store(bytes as isize, Relaxed);
    }

    /// One run of the mover's job.
    fn run_job(&self, sock: &TcpSock, again: &Trigger) {
        let Some(mover) = self.mover() else {
            return;
        };
        mover.watch_route(sock);
        let is_starved = mover.try_advance(self, sock) == Progress::Starved;
        mover.update_tcp_info(sock);
        let delays = [
            is_starved.then_some(ALLOCATION_RETRY),
            mover.limit_hold(),
            offers::step(self, mover, sock),
            ending::linger(self, mover, sock),
        ];
        if let Some(delay) = delays.into_iter().flatten().min() {
            again.schedule_after(delay.clamp(1, Msecs::MAX.into()) as Msecs);
        }
    }

    /// No call is inside TCP's receiving code any more, so the peer can be told that we are ready.
    #[cold]
    #[inline(never)]
    fn readers_left(&self) {
        if let Some(mover) = self.mover() {
            mover.schedule();
        }
    }

    /// Counts the bytes of a call that TCP has carried out. Returns whether an offer is due.
    #[inline(always)]
    fn count_down(&self, bytes: usize) -> bool {
        if self.until_offer.load(Relaxed) > MAX_COUNT || bytes == 0 {
            return false;
        }
        let bytes = bytes.max(MIN_CALL_BYTES) as isize;
        self.until_offer.fetch_sub(bytes, Relaxed) <= bytes
    }

    fn count(&self, call: &Call<'_>, result: Result<usize>) -> Result<usize> {
        if self.count_down(result.unwrap_or(0)) {
            offers::want(self, call, false);
        }
        result
    }
}

impl Ulp for TcpEnd {
    const NAME: &'static CStr = c"sdp";
    type Context = Ref<Host>;

    fn create(host: &Ref<Host>, sock: &TcpSock) -> Result<Self> {
        let mut this = Self::new(host, Control::active())?;
        // For a socket that connects by `sendmsg`.
        this.offer_after(this.move_after_bytes(sock));
        if sock.state().is_listening() {
            let service = Service::new()?;
            this._starter = Some(Service::start_soon(&service, host, sock.netns())?);
            this.service.populate(service);
        }
        Ok(this)
    }

    fn accept(&self, sock: &TcpSock) -> Result<Self> {
        let [passive, active] = sock.first_sequences(false);
        let control = self.lock_control().child(Key { active, passive });
        let this = Self::new(&self.host, control)?;
        if let Some(service) = self.service.as_ref() {
            this.service.populate(service.clone());
        }
        Ok(this)
    }

    fn accepted(&self, call: &Call<'_>) {
        if self.move_after_bytes(call) == 0 {
            offers::expect(self, call);
        }
    }

    fn listen(&self, call: &Call<'_>) {
        // Without the memory for this, its connections stay on TCP.
        if let Ok(service) = Service::new() {
            self.service.populate(service);
        }
        if let Some(service) = self.service.as_ref() {
            service.start(&self.host, &call.netns());
        }
    }

    fn connect(&self, call: &Call<'_>, dissolves: bool, native: impl FnOnce() -> Result) -> Result {
        if dissolves {
            ending::dissolve(self, call, native)
        } else {
            offers::connect(self, call, native)
        }
    }

    #[inline(always)]
    fn enter(&self, direction: Direction, len: usize) -> bool {
        match direction {
            Direction::Send => len <= send::PART && self.senders.try_enter(|| {}),
            Direction::Receive => self.receivers.try_enter(|| self.readers_left()),
        }
    }

    #[inline(always)]
    fn leave(&self, direction: Direction, bytes: usize) -> bool {
        match direction {
            Direction::Send => _ = self.senders.leave(),
            Direction::Receive if self.receivers.leave() => self.readers_left(),
            Direction::Receive => {}
        }
        self.count_down(bytes)
    }

    fn follow_up(&self, call: &Call<'_>) {
        offers::want(self, call, false);
    }

    #[inline]
    fn send(&self, call: &Call<'_>, message: &mut Outgoing<'_>) -> Result<usize> {
        send::send(self, call, message)
    }

    fn splice_ended(&self) {
        if let Some(mover) = self.mover() {
            mover.end_more();
        }
    }

    #[inline]
    fn receive(&self, call: &Call<'_>, message: &mut Incoming<'_>) -> Result<usize> {
        receive::receive(self, call, message)
    }

    fn splice(
        &self,
        call: &Call<'_>,
        splice: impl FnOnce(SpliceFrom) -> Result<usize>,
    ) -> Result<usize> {
        if !self.enter(Direction::Receive, 0) {
            return splice(SpliceFrom::Ulp);
        }
        let spliced = splice(SpliceFrom::Tcp);
        if self.leave(Direction::Receive, spliced.unwrap_or(0)) {
            self.follow_up(call);
        }
        spliced
    }

    #[inline]
    fn poll(&self, sock: &TcpSock, native: impl Fn() -> u32) -> u32 {
        if !self.senders.is_diverted() && !self.receivers.is_diverted() {
            return native();
        }
        match self.mover() {
            Some(mover) => poll::events(mover, sock, native),
            None => native(),
        }
    }

    fn query(
        &self,
        sock: &TcpSock,
        query: Query,
        native: impl FnOnce() -> Result<usize>,
    ) -> Result<usize> {
        match self.mover() {
            Some(mover) => poll::query(self, mover, sock, query, native),
            None => native(),
        }
    }

    fn shutdown(&self, call: &Call<'_>, how: Shut, native: impl FnOnce() -> Result) -> Result {
        ending::shutdown(self, call, how, native)
    }

    fn set_option(&self, call: &Call<'_>, option: SetOption<'_>) -> Result {
        options::set(self, call, option)
    }

    fn get_option(&self, call: &Call<'_>, option: GetOption<'_>) -> Result {
        options::get(self, call, option)
    }

    fn wake(&self, is_data: bool) {
        if let Some(mover) = self.mover() {
            mover.tcp_changed(is_data);
        }
    }

    fn release(&self, closing: Closing<'_, Self>) {
        ending::close(self, closing);
    }
}
