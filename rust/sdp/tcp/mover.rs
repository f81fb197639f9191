// SPDX-License-Identifier: GPL-2.0

//! What a TCP socket has from its first offer on.

use super::control::{self, Control};
use super::TcpEnd;
use crate::connection::{Connection, State};
use crate::send_buf::Resend;
use core::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use kernel::prelude::*;
use kernel::sync::{new_mutex, Arc, Mutex, MutexGuard};
use kernel::time::Msecs;
use kernel_ext::bytes::CHUNK;
use kernel_ext::drop_queue::Deferred;
use kernel_ext::job::{Context, Trigger};
use kernel_ext::system::Time;
use sdp_proto::io::Millis;
use sdp_proto::stay::Stay;
use sdp_proto::ways::{Inbound, Outbound};
use socket::tcp::{Attachment, Keeper, TcpSock};
use socket::Account;

/// How long a cork or `MSG_MORE` holds data back, as in TCP.
const MAX_HOLD: Millis = 200;
/// How often the route of a busy connection is looked at. A tick comes a little less often.
const CHECK_PERIOD: Millis = 400;
/// How often TCP sends a segment for a busy connection, so that firewalls do not forget it.
const REFRESH_PERIOD: Millis = 30_000;

pub(super) struct Mover {
    connection: Arc<Connection>,
    job: Arc<Trigger>,
    resend: Pin<KBox<Mutex<Option<Resend>>>>,
    /// TCP has had an event that [`Mover::advance`] has yet to look at.
    has_news: AtomicBool,
    /// Data that arrives by TCP is such an event.
    awaits_data: AtomicBool,
    /// Copies of `TCP_CORK`, and of whether the send buffer holds its last segment back.
    is_corked: AtomicBool,
    is_holding: AtomicBool,
    held_at: AtomicI64,
    checked_at: AtomicI64,
    refreshed_at: AtomicI64,
    /// Its times count from here.
    started: Time,
}

impl Mover {
    /// Gives a socket its mover, unless it has one.
    pub(super) fn ensure<'a>(
        end: &'a Attachment<TcpEnd>,
        control: &mut Control,
        sock: &TcpSock,
    ) -> Result<&'a Self> {
        if control.job.is_some() {
            return end.mover().ok_or(EINVAL);
        }
        let shared = end.host.shared();
        let job = kernel_ext::new_job!(Context::Background, c"sdp::tcp::mover")?;
        let mut job = Deferred::new(job, shared.drop_queue())?;
        let keeper = Keeper::new()?;
        let mover = KBox::new(Self::new(end, sock, job.trigger())?, GFP_KERNEL_ACCOUNT)?;
        let (job_end, job_sock) = (end.clone(), sock.clone());
        job.start(move |again| job_end.run_job(&job_sock, again))?;
        end.mover.populate(mover);
        control.job = Some(job);
        control.keeper = Some(keeper);
        sock.engage();
        let mover = end.mover().ok_or(EINVAL)?;
        mover.reload_options(sock);
        Ok(mover)
    }

    fn new(end: &TcpEnd, sock: &TcpSock, job: &Arc<Trigger>) -> Result<Self> {
        let netns = sock.netns();
        let settings = end.host.namespace(&netns).settings();
        let account = Account::beside(sock, end.user)?;
        let connection = Connection::new(end.host.shared(), &netns, settings, account)?;
        connection.lock().serve_tcp((**sock).clone(), job.clone());
        Ok(Self {
            connection,
            job: job.clone(),
            resend: KBox::pin_init(new_mutex!(None, "sdp::tcp::resend"), GFP_KERNEL_ACCOUNT)?,
            has_news: AtomicBool::new(false),
            awaits_data: AtomicBool::new(false),
            is_corked: AtomicBool::new(false),
            is_holding: AtomicBool::new(false),
            held_at: AtomicI64::new(0),
            checked_at: AtomicI64::new(0),
            refreshed_at: AtomicI64::new(0),
            started: Time::now(),
        })
    }

    #[inline]
    pub(super) fn connection(&self) -> &Arc<Connection> {
        &self.connection
    }

    pub(super) fn lock_resend(&self) -> MutexGuard<'_, Option<Resend>> {
        self.resend.lock()
    }

    pub(super) fn now(&self) -> Millis {
        self.started.elapsed().as_millis()
    }

    pub(super) fn schedule(&self) {
        self.job.schedule_now();
    }

    pub(super) fn tcp_changed(&self, is_data: bool) {
        if !is_data || self.awaits_data.load(Ordering::Relaxed) {
            self.has_news.store(true, Ordering::Release);
            self.schedule();
        }
    }

    #[inline]
    pub(super) fn has_news(&self) -> bool {
        self.has_news.load(Ordering::Acquire)
    }

    /// Before a look at TCP, so that no event after it is missed.
    pub(super) fn clear_news(&self) {
        self.has_news.swap(false, Ordering::AcqRel);
    }

    /// Takes the socket's options over. Returns whether its type of service has changed.
    pub(super) fn reload_options(&self, sock: &TcpSock) -> bool {
        let settings = self.connection().settings();
        let mut state = self.connection().lock();
        let mut options = sock.options();
        let tcp = sock.tcp_options();
        // TCP would grow the buffers that the program has not set.
        if !tcp.has_own_sndbuf {
            options.send_buffer = settings.send_buffer.get();
        }
        if !tcp.has_own_rcvbuf {
            options.receive_buffer = options.receive_buffer.max(settings.receive_buffer.get());
        }
        state.sock.tcp.max_in_flight = options.send_buffer;
        options.send_buffer = options.send_buffer.min(tcp.notsent_lowat.max(CHUNK));
        // TCP sends its own probes.
        options.keepalive = false;
        state.sock.options = options;
        state.sock.tcp.wants_inq = tcp.wants_inq;
        let has_new_tos = state.sock.tuning.tos() != tcp.tos;
        state.sock.tuning.follow(&tcp);
        state.pump();
        drop(state);
        self.set_corked(tcp.cork);
        has_new_tos
    }

    /// Gives up the RDMA connection, or the attempt at one. It does not sleep.
    pub(super) fn return_to_tcp(&self, why: Stay) {
        let state = &mut *self.connection.lock();
        state.engine.return_to_tcp(&mut state.sock, why);
    }

    /// Has the gates, and [`Mover::tcp_changed`], follow the engine.
    pub(super) fn follow(&self, end: &TcpEnd, state: &State) {
        let State { engine, sock, .. } = state;
        let is_away = engine.inbound() != Inbound::Tcp;
        let deferred = sock.tcp.deferred;
        let may_leave = engine.wants_link() || sock.tcp.expects_link;
        end.receivers
            .set_diverted(is_away || may_leave || deferred.read);
        end.senders.set_diverted(
            engine.outbound() != Outbound::Tcp || engine.may_switch() || deferred.write,
        );
        // TCP's socket lock orders this before the next look at its queue.
        self.awaits_data
            .store(is_away || engine.awaits_tcp(), Ordering::Relaxed);
    }

    /// Has `TCP_INFO` count the program's bytes, whichever way they went.
    pub(super) fn update_tcp_info(&self, sock: &TcpSock) {
        let bytes = self.connection.lock().engine.take_uncounted();
        if bytes != Default::default() {
            sock.add_bytes(bytes.sent, bytes.received);
        }
    }

    /// The ticks of a busy link have the job run.
    pub(super) fn watch_route(&self, sock: &TcpSock) {
        let now = self.now();
        let is_due = |last: &AtomicI64, period| {
            let is_due = now - last.load(Ordering::Relaxed) >= period;
            if is_due {
                last.store(now, Ordering::Relaxed);
            }
            is_due
        };
        if !self.connection.lock().engine.wants_link() || !is_due(&self.checked_at, CHECK_PERIOD) {
            return;
        }
        if let Some(why) = control::obstacle(sock) {
            self.return_to_tcp(why);
        } else if is_due(&self.refreshed_at, REFRESH_PERIOD) {
            sock.send_ack();
        }
    }
}

/// `TCP_CORK` and `MSG_MORE`.
impl Mover {
    /// Whether a write need neither catch up nor change what is held back.
    #[inline]
    pub(super) fn is_steady(&self, has_more: bool) -> bool {
        let holds = has_more || self.is_corked.load(Ordering::Relaxed);
        !self.has_news() && holds == self.is_holding.load(Ordering::Relaxed)
    }

    /// Has the next write held back, or not. Returns whether that lets go of an earlier one.
    #[inline]
    pub(super) fn hold(&self, has_more: bool) -> bool {
        let holds = has_more || self.is_corked.load(Ordering::Relaxed);
        let changes = holds != self.is_holding.load(Ordering::Relaxed);
        if changes {
            self.set_holding(&mut self.connection.lock(), holds);
        }
        changes && !holds
    }

    #[cold]
    fn set_holding(&self, state: &mut State, holds: bool) {
        state.sock.tcp.holds_back = holds;
        self.is_holding.store(holds, Ordering::Relaxed);
        if holds {
            self.held_at.store(self.now(), Ordering::Relaxed);
            self.job.schedule_after(MAX_HOLD as Msecs);
        }
    }

    /// Sends what is held back.
    pub(super) fn flush(&self) {
        let mut state = self.connection.lock();
        self.set_holding(&mut state, false);
        state.pump();
    }

    pub(super) fn set_corked(&self, is_corked: bool) {
        if self.is_corked.swap(is_corked, Ordering::Relaxed) && !is_corked {
            self.flush();
        }
    }

    /// Nothing follows a write that has said `MSG_MORE`.
    pub(super) fn end_more(&self) {
        if self.hold(false) {
            self.flush();
        }
    }

    /// Returns how soon it must be called again.
    pub(super) fn limit_hold(&self) -> Option<Millis> {
        if !self.is_holding.load(Ordering::Relaxed) {
            return None;
        }
        let left = self.held_at.load(Ordering::Relaxed) + MAX_HOLD - self.now();
        if left <= 0 {
            self.flush();
        }
        (left > 0).then_some(left)
    }
}
