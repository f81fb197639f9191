// SPDX-License-Identifier: GPL-2.0

//! A socket's state and its locks. It starts before `accept` and outlives `close`.

use crate::backlog::Backlog;
use crate::binding::Binding;
use crate::recv_buf::Reader;
use crate::rx_queue::RxQueue;
use crate::send_buf::SendBuf;
use crate::settings::Settings;
use crate::shared::{Shared, Stats};
use crate::sock_state::SockState;
use crate::turn::Turn;
use crate::tx_queue::TxQueue;
use kernel::prelude::*;
use kernel::sync::lock::Guard;
use kernel::sync::{new_mutex, Arc, Mutex, MutexGuard};
use kernel_ext::job::Trigger;
use kernel_ext::lock::{BhBackend, BhLock};
use kernel_ext::netns::NetNs;
use kernel_ext::new_bh_lock;
use kernel_ext::owner::Ref;
use sdp_proto::hello::Hello;
use sdp_proto::io::Io;
use sdp_proto::lifecycle::{Lifecycle, Phase};
use sdp_proto::reason::Cause;
use sdp_proto::src_avail::ZcopyBackoff;
use sdp_proto::Engine;
use socket::{events, Account, Handle};

/// The types on which the engine runs in the kernel.
pub(crate) enum Kernel {}

impl Io for Kernel {
    type Socket = SockState;
    type SendQueue = TxQueue;
    type RecvQueue = RxQueue;
}

/// All that is under a connection's spinlock. The engine decides, and acts on `sock`.
pub(crate) struct State {
    pub(crate) engine: Engine<Kernel>,
    pub(crate) sock: SockState,
    /// Empty unless it listens.
    pub(crate) backlog: Backlog<Arc<Connection>>,
}

/// Short forms of the engine's calls that many files make.
impl State {
    #[inline]
    pub(crate) fn life(&self) -> &Lifecycle {
        self.engine.life()
    }

    /// Makes a new connection that of a TCP socket, on whose side `worker` works.
    pub(crate) fn serve_tcp(&mut self, socket: Handle, worker: Arc<Trigger>) {
        self.engine = Engine::for_tcp();
        self.sock.send_buf = SendBuf::keeping_sent();
        self.sock.waiters.attach_tcp(socket, worker);
    }

    pub(crate) fn restart(&mut self, phase: Phase) {
        self.engine.restart(&mut self.sock, phase);
    }

    #[inline]
    pub(crate) fn pump(&mut self) {
        self.engine.pump(&mut self.sock);
    }

    #[inline]
    pub(crate) fn poll_writable(&mut self) -> bool {
        self.engine.poll_writable(&mut self.sock)
    }

    #[inline]
    pub(crate) fn has_src_avail(&self) -> bool {
        self.engine.offered().is_some()
    }

    pub(crate) fn decline_src_avail(&mut self) {
        self.engine.decline_src_avail(&mut self.sock);
    }

    pub(crate) fn undelivered(&self) -> usize {
        self.engine.undelivered(&self.sock)
    }

    pub(crate) fn abort(&mut self, cause: Cause) {
        self.engine.abort(&mut self.sock, cause.into());
    }
}

#[pin_data]
pub(crate) struct Connection {
    id: u64,
    /// Held by `bind`, `listen` and `connect`.
    #[pin]
    binding: Mutex<Binding>,
    /// Held while a program's bytes are on their way into the send buffer.
    #[pin]
    writer: Mutex<ZcopyBackoff>,
    #[pin]
    reader: Mutex<Reader>,
    #[pin]
    state: BhLock<State>,
    shared: Ref<Shared>,
    netns: NetNs,
    /// Those of `netns`.
    settings: Arc<Settings>,
}

impl Connection {
    pub(crate) fn new(
        shared: &Ref<Shared>,
        netns: &NetNs,
        settings: &Arc<Settings>,
        account: Account,
    ) -> Result<Arc<Self>> {
        let id = shared.new_id();
        let state = State {
            engine: Engine::default(),
            sock: SockState::new(id, netns, account, shared.clone()),
            backlog: Backlog::new(),
        };
        let connection = pin_init!(Self {
            id,
            binding <- new_mutex!(Binding::default(), "sdp::binding"),
            writer <- new_mutex!(ZcopyBackoff::default(), "sdp::writer"),
            reader <- new_mutex!(Reader::default(), "sdp::reader"),
            state <- new_bh_lock!(state, c"sdp::state"),
            shared: shared.clone(),
            netns: netns.clone(),
            settings: settings.clone(),
        });
        Arc::pin_init(connection, GFP_KERNEL_ACCOUNT)
    }

    /// The passive side of a new connection, with its listener's namespace, options and account.
    pub(crate) fn child_of(listener: &Self, hello: &Hello) -> Result<Arc<Self>> {
        let parent = listener.lock();
        let options = parent.sock.options;
        let tuning = parent.sock.tuning;
        let account = parent.sock.memory.sibling_account();
        drop(parent);

        let child = Self::new(
            &listener.shared,
            &listener.netns,
            &listener.settings,
            account,
        )?;
        let mut state = child.lock();
        state.sock.options = options;
        state.sock.tuning = tuning;
        state.sock.label.local = hello.destination;
        state.sock.label.remote = hello.source;
        state.restart(Phase::Accepting);
        drop(state);
        Ok(child)
    }

    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    pub(crate) fn netns(&self) -> &NetNs {
        &self.netns
    }

    #[inline]
    pub(crate) fn settings(&self) -> &Settings {
        &self.settings
    }

    pub(crate) fn shared(&self) -> &Shared {
        &self.shared
    }

    #[inline]
    pub(crate) fn stats(&self) -> &Stats {
        self.shared.stats()
    }

    #[inline]
    pub(crate) fn lock(&self) -> Guard<'_, State, BhBackend> {
        self.state.lock()
    }

    pub(crate) fn lock_binding(&self) -> MutexGuard<'_, Binding> {
        self.binding.lock()
    }

    /// Becomes the one writer. If the present one has a long [`Turn`], it asks that to end instead.
    #[inline]
    pub(crate) fn lock_writer(&self) -> Option<MutexGuard<'_, ZcopyBackoff>> {
        let guard = self.writer.try_lock();
        guard.or_else(|| self.await_turn(&self.writer, |sock| &mut sock.write_turn))
    }

    /// The same for the one reader.
    #[inline]
    pub(crate) fn lock_reader(&self) -> Option<MutexGuard<'_, Reader>> {
        let guard = self.reader.try_lock();
        guard.or_else(|| self.await_turn(&self.reader, |sock| &mut sock.read_turn))
    }

    #[inline]
    pub(crate) fn try_lock_reader(&self) -> Option<MutexGuard<'_, Reader>> {
        self.reader.try_lock()
    }

    /// Becomes the one writer, however long that takes.
    pub(crate) fn wait_for_writer(&self) -> MutexGuard<'_, ZcopyBackoff> {
        self.writer.lock()
    }

    /// The same for the one reader.
    #[inline]
    pub(crate) fn wait_for_reader(&self) -> MutexGuard<'_, Reader> {
        self.reader.lock()
    }

    #[cold]
    fn await_turn<'a, T>(
        &self,
        mutex: &'a Mutex<T>,
        turn_of: fn(&mut SockState) -> &mut Turn,
    ) -> Option<MutexGuard<'a, T>> {
        let mut state = self.lock();
        if !turn_of(&mut state.sock).begin_wait() {
            state.sock.waiters.wake(events::PRIVATE);
            return None;
        }
        drop(state);
        let guard = mutex.lock();
        turn_of(&mut self.lock().sock).end_wait();
        Some(guard)
    }
}
