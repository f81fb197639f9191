// SPDX-License-Identifier: GPL-2.0

//! The work on a connection that sleeps or keeps time, from its request to its teardown.
//!
//! Each attempt has two jobs. The worker steps the layer's connection and runs the engine's timers.
//! The tick only calls [`Engine::tick`](sdp_proto::Engine::tick).

use crate::budget::{Charge, TreeNodes};
use crate::connection::Connection;
use crate::host::Host;
use crate::protocol::{Handshake, SdpProtocol};
use crate::reason;
use crate::rx_queue::RxQueue;
use crate::tx_queue::TxQueue;
use core::net::SocketAddr;
use kernel::prelude::*;
use kernel::sync::{new_mutex, Arc, Mutex};
use kernel::time::Msecs;
use kernel_ext::job::{Context, Job, Trigger};
use kernel_ext::owner::Ref;
use kernel_ext::system::Time;
use rdma_ulp::cm::Request;
use rdma_ulp::{DropReason, Queues, Stopped, Target, Timeouts};
use sdp_proto::hello::Refusal;
use sdp_proto::lifecycle::Phase;
use sdp_proto::timers::{Wait, ALLOCATION_RETRY};
use sdp_proto::SERVICE_BASE;

type Rdma = rdma_ulp::Connection<SdpProtocol>;

fn connect_timeouts(connection: &Connection, own: Option<Msecs>) -> Timeouts {
    Timeouts {
        phase: None,
        total: own.or(Some(connection.settings().connect_timeout_ms.get() as Msecs)),
    }
}

/// An attempt to connect that has found its device, and has not started.
pub(crate) struct Attempt {
    rdma: Rdma,
    job: Job,
}

impl Attempt {
    /// It fails with `ENETUNREACH` unless an RDMA device has the address `local`, and with
    /// `EOPNOTSUPP` if that is iWARP's and the socket's namespace has no iWARP.
    pub(crate) fn bind(
        host: &Host,
        connection: &Arc<Connection>,
        [local, remote]: [SocketAddr; 2],
        sdp_port: u16,
        timeout: Option<Msecs>,
    ) -> Result<Self> {
        let mut target = Target::new(local, remote);
        target.netns = connection.netns().clone();
        target.iwarp_port = host.listeners().iwarp_port(connection.netns());
        target.service_id = Some(SERVICE_BASE + u64::from(sdp_port));
        target.tos = connection.lock().sock.tuning.tos();
        let job = new_worker_job()?;
        let protocol = SdpProtocol::new(connection.clone(), job.trigger().clone());
        match Rdma::connect(
            host.client(),
            target,
            connect_timeouts(connection, timeout),
            protocol,
        ) {
            Ok(rdma) => Ok(Self { rdma, job }),
            // These are the errors that TCP's `connect` gives.
            Err(error) if error == EADDRNOTAVAIL => Err(ENETUNREACH),
            Err(error) if error == EADDRINUSE => Err(EADDRNOTAVAIL),
            Err(error) => Err(error),
        }
    }

    pub(crate) fn start(
        self,
        host: &Ref<Host>,
        connection: &Arc<Connection>,
        handshake: Handshake,
    ) -> Result {
        spawn(host, connection, self.job)?.hand_over(self.rdma, handshake);
        Ok(())
    }
}

/// Starts to accept a request, or refuses it.
pub(crate) fn accept(
    host: &Ref<Host>,
    connection: &Arc<Connection>,
    handshake: Handshake,
    request: Request,
) -> Result {
    match new_worker_job().and_then(|job| spawn(host, connection, job)) {
        Ok(spawned) => {
            let protocol = SdpProtocol::new(connection.clone(), spawned.trigger.clone());
            let rdma = Rdma::accept(request, connect_timeouts(connection, None), protocol);
            spawned.hand_over(rdma, handshake);
            Ok(())
        }
        Err(error) => {
            let refusal = if error == ENOBUFS {
                Refusal::Busy
            } else {
                Refusal::NoMemory
            };
            request.reject(host.shared().refuse(refusal));
            Err(error)
        }
    }
}

/// Both sides use it, so that they share a lock class.
fn new_worker_job() -> Result<Job> {
    kernel_ext::new_job!(Context::Background, c"sdp::worker")
}

/// A worker that has all its resources, and waits for the layer's connection.
#[must_use]
struct Spawned {
    worker: Arc<Mutex<Worker>>,
    trigger: Arc<Trigger>,
}

impl Spawned {
    fn hand_over(self, rdma: Rdma, handshake: Handshake) {
        self.worker.lock().running = Some((rdma, handshake));
        self.trigger.schedule_now();
    }
}

/// Charges for a connection, and starts its jobs. It fails with `ENOBUFS` past a limit.
fn spawn(host: &Ref<Host>, connection: &Arc<Connection>, job: Job) -> Result<Spawned> {
    let account = connection.lock().sock.memory.sibling_account();
    let charge = Charge::new(host.shared().budget(), account, TreeNodes::new()?)?;
    let started = Time::now();

    let mut tick = kernel_ext::new_job!(Context::Background, c"sdp::tick")?;
    let tick_trigger = tick.trigger().clone();
    let ticked = connection.clone();
    tick.start(move |_| {
        let state = &mut *ticked.lock();
        let now = started.elapsed().as_millis();
        let timeouts = ticked.settings().timeouts();
        state.engine.tick(&mut state.sock, &timeouts, now);
        state.sock.waiters.wake_tcp_worker();
    })?;

    let key = host.shared().new_id();
    let worker = Worker {
        running: None,
        tick,
        started,
        key,
        connection: connection.clone(),
        host: host.clone(),
    };
    let worker = Arc::pin_init(new_mutex!(worker, "sdp::Worker"), GFP_KERNEL)?;
    let spawned = Spawned {
        worker: worker.clone(),
        trigger: job.trigger().clone(),
    };
    host.connections()
        .insert(key, connection.clone(), job, |job| {
            job.start(move |again| worker.lock().run(again))?;
            let sock = &mut connection.lock().sock;
            sock.waiters
                .attach_jobs(job.trigger().clone(), tick_trigger);
            sock.memory.set_charge(charge);
            Ok(())
        })?;
    Ok(spawned)
}

struct Worker {
    /// From [`Spawned::hand_over`] until teardown.
    running: Option<(Rdma, Handshake)>,
    tick: Job,
    /// The engine's times count from here.
    started: Time,
    /// Its place in the table of connections.
    key: u64,
    connection: Arc<Connection>,
    host: Ref<Host>,
}

impl Worker {
    fn run(&mut self, again: &Trigger) {
        let Some((mut rdma, mut handshake)) = self.running.take() else {
            return;
        };
        match self.step(&mut rdma, &mut handshake) {
            Wait::For(delay) => again.schedule_after(delay.clamp(1, Msecs::MAX.into()) as Msecs),
            Wait::UntilWoken => {}
            Wait::TearDown if self.holds_unstored() => {
                again.schedule_after(ALLOCATION_RETRY as Msecs)
            }
            Wait::TearDown => return self.tear_down(rdma, handshake),
        }
        self.running = Some((rdma, handshake));
    }

    fn step(&self, rdma: &mut Rdma, handshake: &mut Handshake) -> Wait {
        // A handshake that has been given up must go no further.
        let state = self.connection.lock();
        if state.life().failure().is_some() && state.life().phase() != Phase::Ended {
            return Wait::TearDown;
        }
        drop(state);
        let layer_delay = match rdma.step(handshake) {
            Ok(delay) => delay,
            Err(reason) => {
                self.fail(reason);
                return Wait::TearDown;
            }
        };
        let state = &mut *self.connection.lock();
        let now = self.started.elapsed().as_millis();
        let timeouts = self.connection.settings().timeouts();
        let wait = state.engine.run_timers(&mut state.sock, &timeouts, now);
        match (wait, layer_delay) {
            (Wait::For(own), Some(delay)) => Wait::For(own.min(delay.into())),
            (Wait::UntilWoken, Some(delay)) => Wait::For(delay.into()),
            _ => wait,
        }
    }

    fn holds_unstored(&self) -> bool {
        let state = &mut *self.connection.lock();
        state.engine.holds_unstored(&mut state.sock)
    }

    fn fail(&self, reason: DropReason) {
        let state = &mut *self.connection.lock();
        state.engine.fail(&mut state.sock, reason::of_layer(reason));
    }

    fn tear_down(&mut self, rdma: Rdma, mut handshake: Handshake) {
        self.tick.stop();
        let stopped = rdma.stop(&mut handshake);
        // The peer's disconnect may be why a queue has failed.
        if let Some(reason) = stopped.reason {
            self.fail(reason);
        }
        // The peer takes a connection for made, and its data for delivered, whether or not we
        // have had the time to offer it to `accept`.
        if stopped.was_established {
            handshake.finish_accept(&self.connection);
        }

        let mut guard = self.connection.lock();
        let state = &mut *guard;
        state.engine.drain(&mut state.sock);
        // From here on, a socket whose attempt has failed can start another. A TCP socket would
        // have a new engine by the time that its QP is destroyed, so it waits for that.
        let is_for_tcp = state.engine.is_for_tcp();
        if !is_for_tcp {
            state.sock.waiters.release_jobs();
        }
        let queues = state.engine.detach(&mut state.sock);
        // Unread data stays charged until `close`. Otherwise the charge ends once the QP is gone.
        // That of a TCP socket lasts until all its bytes are back on TCP.
        let charge = if state.sock.recv_buf.unread() == 0 && !is_for_tcp {
            state.sock.memory.take_charge()
        } else {
            None
        };
        let label = state.sock.label;
        let failure = state.life().failure();
        let has_moved = state.engine.has_moved();
        drop(guard);

        if let Some(reason) = failure {
            // Most hosts take no offers, and a peer that returns to TCP may simply disconnect.
            let is_routine =
                reason.is_routine() || (is_for_tcp && (!has_moved || reason.is_a_disconnect()));
            self.host
                .shared()
                .report_drop(label, reason, stopped.detail, is_routine);
        }
        drop(handshake);
        match queues {
            Some((send, recv)) => self.destroy_qp(stopped, send, recv),
            None => drop(stopped),
        }
        drop(charge);
        if is_for_tcp {
            self.connection.lock().sock.waiters.release_jobs();
        }
        self.host.connections().remove(self.key);
    }

    /// Destroys the QP and the MR, and only then lets go of calls that have lent their pages.
    fn destroy_qp(&self, stopped: Stopped, send: TxQueue, recv: RxQueue) {
        let queues = Queues::<SdpProtocol> {
            send: send.into_inner(),
            recv: recv.into_inner(),
        };
        let mut mr = self.connection.lock().engine.take_mr();
        stopped.close(queues, |completion| {
            if completion.region.is_some() {
                mr = completion.region;
            }
        });
        if let Some(mr) = mr {
            mr.close();
        }
        let state = &mut *self.connection.lock();
        state.engine.qp_destroyed(&mut state.sock);
    }
}
