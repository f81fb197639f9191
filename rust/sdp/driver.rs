// SPDX-License-Identifier: GPL-2.0

//! The work on a connection that sleeps or keeps time, from its request to its teardown.
//!
//! A driver is a job. It owns the endpoint and the queue pair, and is woken by the connection
//! manager, by its connection and by its own timer.

mod handshake;
mod timers;

use crate::acceptor;
use crate::backlog::Ticket;
use crate::budget::{Charge, Entries};
use crate::connection::{Connection, Phase};
use crate::counters::Counter;
use crate::host::Host;
use crate::link::Queues;
use crate::reason::{Cause, Reason};
use core::net::SocketAddr;
use kernel::prelude::*;
use kernel::sync::{new_mutex, Arc, Mutex};
use kernel::time::Msecs;
use kernel_ext::job::{Context, Job, Trigger};
use kernel_ext::system::Time;
use rdma_ulp::cm::{Endpoint, Request, Wake};
use rdma_ulp::{Next, QueuePair};
use sdp_proto::hello::{Hello, Refusal};
use socket::events;

struct Hasten(Arc<Trigger>);

impl Wake for Hasten {
    fn wake(&self) {
        self.0.schedule_now();
    }
}

enum Stage {
    /// A request is to be made at this age, from the endpoint or a new one.
    Dial(Msecs),
    /// It has been asked for. It has queues once its route is known.
    Dialling(Option<Queues>),
    Answer(Request, Hello),
    /// Its connection has a link.
    Linked,
    Done,
}

struct Driver {
    connection: Arc<Connection>,
    /// Its place among the host's drivers.
    key: u64,
    /// Once the connection has ended, until its QP is gone.
    charge: Option<Charge>,
    ticker: Job,
    trigger: Arc<Trigger>,
    stage: Stage,
    endpoint: Option<Endpoint>,
    queue_pair: Option<QueuePair>,
    ticket: Option<Ticket>,
    /// How many requests in a row have ended without an answer.
    hang_ups: u8,
    /// How many in a row have found their port taken.
    taken_ports: u8,
    born: Time,
    clock: timers::Clock,
}

/// The connection is to be torn down.
struct Over;

/// An endpoint from which to connect. It fails with `ENETUNREACH` unless an RDMA device has that
/// address.
pub(crate) fn endpoint_at(host: &Host, mut local: SocketAddr) -> Result<Endpoint> {
    local.set_port(0);
    Endpoint::bind(&host.client, local).map_err(|error| match error {
        error if error == EADDRNOTAVAIL => ENETUNREACH,
        error if error == EADDRINUSE => EADDRNOTAVAIL,
        error => error,
    })
}

/// Starts to connect to the connection's remote address.
pub(crate) fn connect(connection: Arc<Connection>, endpoint: Endpoint) -> Result {
    spawn(&connection, |driver| {
        (driver.stage, driver.endpoint) = (Stage::Dial(0), Some(endpoint));
    })
}

/// Starts to accept a request, or refuses it.
pub(crate) fn accept(connection: Arc<Connection>, ticket: Ticket, request: Request, hello: Hello) {
    let mut request = Some(request);
    let spawned = spawn(&connection, |driver| {
        driver.ticket = Some(ticket);
        if let Some(request) = request.take() {
            driver.stage = Stage::Answer(request, hello);
        }
    });
    if let Some(request) = request {
        let refusal = if spawned == Err(ENOBUFS) {
            Refusal::Busy
        } else {
            Refusal::NoMemory
        };
        acceptor::refuse(&connection.host, request, refusal);
    }
}

/// `brief` is called only on success, and before the driver's first run.
fn spawn(connection: &Arc<Connection>, brief: impl FnOnce(&mut Driver)) -> Result {
    let (host, job) = (&connection.host, new_job()?);
    let key = host.new_id();
    let account = connection.state.lock().account.sibling();
    let charge = Charge::new(&host.budget, account, Entries::new()?)?;
    let (mut ticker, ticked) = (new_ticker()?, connection.clone());
    ticker.start(move |_| ticked.state.lock().tick(&ticked))?;
    let ticker_trigger = ticker.trigger().clone();
    let driver = new_lock(Driver {
        connection: connection.clone(),
        key,
        charge: None,
        ticker,
        trigger: job.trigger().clone(),
        stage: Stage::Done,
        endpoint: None,
        queue_pair: None,
        ticket: None,
        hang_ups: 0,
        taken_ports: 0,
        born: Time::now(),
        clock: timers::Clock::new(),
    })?;
    let (shared, mut driver) = (driver.clone(), driver.lock());
    host.engage(key, connection.clone(), job, |job| {
        job.start(move |again| shared.lock().run(again))?;
        let mut state = connection.state.lock();
        state.driver = Some(job.trigger().clone());
        state.ticker = Some(ticker_trigger);
        state.charge = Some(charge);
        Ok(())
    })?;
    brief(&mut driver);
    Ok(())
}

// Generic code must not make a lock class.
fn new_job() -> Result<Job> {
    kernel_ext::new_job!(Context::Background, c"sdp::driver")
}

fn new_ticker() -> Result<Job> {
    kernel_ext::new_job!(Context::Background, c"sdp::ticker")
}

fn new_lock(driver: Driver) -> Result<Arc<Mutex<Driver>>> {
    Arc::pin_init(new_mutex!(driver, "sdp::Driver"), GFP_KERNEL)
}

impl Driver {
    fn run(&mut self, again: &Trigger) {
        if matches!(self.stage, Stage::Done) {
            return;
        }
        let shaken = self.shake_hands().map_err(|reason| {
            self.connection.state.lock().fail(reason);
            Over
        });
        match shaken.and_then(|()| self.keep_time()) {
            Ok(Some(delay)) => again.schedule_after(delay),
            Ok(None) => {}
            Err(Over) => self.tear_down(),
        }
    }

    /// Takes in what had arrived, tells the socket how it has ended, and returns the link's queues.
    fn conclude(&mut self) -> Option<Queues> {
        let connection = &*self.connection.clone();
        let mut guard = connection.state.lock();
        while guard.poll_recv(connection) == Next::Again {}
        while guard.poll_send(connection) == Next::Again {}
        drop(guard);
        self.admit_if_heard();

        let mut guard = connection.state.lock();
        let state = &mut *guard;
        if let Some(link) = &mut state.link {
            state.loan.settle(link);
        }
        if state.phase != Phase::Ended {
            let is_a_disconnect = state.failure.is_some_and(Reason::is_a_disconnect);
            match &state.link {
                Some(link) if link.has_unstored() => state.failure = Some(Cause::NoMemory.into()),
                Some(link) if link.talk.is_over() && is_a_disconnect => state.failure = None,
                _ => {}
            }
        }
        let (label, failure) = (state.label(connection), state.failure);
        match failure {
            Some(reason) => connection.host.stats.count_drop(reason),
            None => connection.host.stats.count(Counter::Closes),
        }
        self.charge = state.charge.take_if(|_| state.inbox.unread() == 0);
        // A socket whose attempt has failed can start another as soon as it knows.
        state.driver = None;
        state.ticker = None;
        state.is_ticking = false;
        if state.phase != Phase::Ended {
            state.conclude(connection);
        }
        let link = state.link.take();
        drop(guard);
        if let Some(reason) = failure {
            label.dropped(reason.name());
            let line = (!reason.is_routine()).then(|| connection.host.log.admit());
            if let Some(withheld) = line.flatten() {
                let (local, remote, why) = (label.local, label.remote, reason.name());
                pr_info!(
                    "connection {:?} to {:?} dropped: {}{}\n",
                    local,
                    remote,
                    why,
                    withheld
                );
            }
        }
        link.map(|link| KBox::into_inner(link).queues)
    }

    fn tear_down(&mut self) {
        self.ticker.stop();
        self.queue_pair.iter_mut().for_each(QueuePair::stop);
        // The peer's disconnect may be why a queue has failed.
        let _ = (self.shake_hands()).map_err(|reason| self.connection.state.lock().fail(reason));
        let queues = self.conclude();
        (self.stage, self.ticket) = (Stage::Done, None);
        let (endpoint, queue_pair) = (self.endpoint.take(), self.queue_pair.take());
        // An attempt is left to a worker, since on iWARP that waits for the peer's answer.
        if let Some((queues, queue_pair)) = queues.zip(queue_pair) {
            endpoint.into_iter().for_each(Endpoint::close);
            let mut region = self.connection.state.lock().loan.take_region();
            queue_pair.close(queues.send, queues.recv, |done| {
                region = done.region.or(region.take());
            });
            region.into_iter().for_each(rdma_ulp::FastRegMr::close);
            let mut state = self.connection.state.lock();
            state.loan.write_off();
            state.fetch.write_off();
            state.trim_memory();
            state.wake(events::PRIVATE);
        }
        self.charge = None;
        self.connection.host.dismiss(self.key);
    }
}
