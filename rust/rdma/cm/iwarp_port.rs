// SPDX-License-Identifier: GPL-2.0

//! A well-known port on iWARP: always kept from users, and listened on only on demand.
//!
//! A job does the listening, because siw makes its TCP socket with the caller's user, cgroup and
//! network namespace.

use super::endpoint::RawId;
use super::iwarp::IwarpId;
use super::listener::Queue;
use crate::{ClientHandle, Device};
use core::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use core::ptr;
use kernel::error::to_result;
use kernel::prelude::*;
use kernel::sync::{new_mutex, Arc, Mutex};
use kernel::time::Msecs;
use kernel_ext::address::RawAddress;
use kernel_ext::job::{Context, Job, Trigger};
use kernel_ext::new_job;
use kernel_ext::ratelimit::RateLimit;
use kernel_ext::system::{self, Time};
use kernel_ext::tcp_port::ReservedPort;

/// Nothing reports that a port has become free.
const RETRY_MS: Msecs = 1000;
/// siw is unsafe when a listener closes as a peer connects, so a user may not make that frequent.
const LINGER_MS: Msecs = 1000;
/// For one run of the job.
const MAX_EVICTIONS: usize = 256;
const MAX_LISTEN_TRIES: usize = 8;

/// An `rdma_cm` id that is bound and never listens. An adapter's ports are not in TCP's table, so
/// only this keeps users from listening there.
///
/// # Invariants
///
/// Only this value destroys the id.
struct CmBinding(RawId);

impl CmBinding {
    fn new(client: &ClientHandle, wildcard: SocketAddr) -> Result<Self> {
        extern "C" fn ignore(_: *mut sys::rdma_cm_id, _: *mut sys::rdma_cm_event) -> c_int {
            0
        }
        // SAFETY: The handler uses no context.
        let this = Self(unsafe { RawId::new(client, Some(ignore), ptr::null()) }?);
        let (RawId(id), mut address) = (this.0, RawAddress::new(wildcard));
        // SAFETY: `id` is live until `this` is dropped.
        to_result(unsafe { sys::rdma_set_afonly(id, 1) })?;
        // SAFETY: As above, and the address is only used during the call.
        to_result(unsafe { sys::rdma_bind_addr(id, address.as_ptr()) }).map(|()| this)
    }
}

impl Drop for CmBinding {
    fn drop(&mut self) {
        // SAFETY: Only this value destroys the id (type invariant).
        unsafe { self.0.destroy() };
    }
}

struct Family {
    wildcard: SocketAddr,
    /// Not if the listener's own id has this port.
    needs_binding: bool,
    binding: Option<CmBinding>,
    /// At most one for each device.
    listeners: KVec<IwarpId>,
}

struct State {
    families: KVec<Family>,
    devices: KVec<Device>,
    demands: usize,
    last_demand: Time,
    is_failing: bool,
}

impl State {
    fn lacks_a_listener(&self) -> bool {
        let lacks_one = |family: &Family| family.listeners.len() < self.devices.len();
        self.demands != 0 && self.families.iter().any(lacks_one)
    }
}

#[pin_data]
pub(super) struct Port {
    /// Before the queue, which is the context of its listeners.
    #[pin]
    state: Mutex<State>,
    queue: Arc<Queue>,
    number: u16,
    tcp: ReservedPort,
    job: Arc<Trigger>,
    log: RateLimit,
}

impl Port {
    pub(super) fn attach(&self, device: &Device) -> Result {
        self.state.lock().devices.push(device.clone(), GFP_KERNEL)?;
        self.job.run_now();
        Ok(())
    }

    pub(super) fn detach(&self, device: &Device) {
        let mut state = self.state.lock();
        state.devices.retain(|other| other != device);
        for family in &mut state.families {
            family.listeners.retain(|id| id.device != *device);
        }
    }

    /// A `Demand` may outlive the [`IwarpPort`], and must not hold a device.
    pub(super) fn clear(&self) {
        let mut state = self.state.lock();
        state.families.clear();
        state.devices.clear();
    }

    /// The job: makes the listeners match the devices and the demand.
    fn update(&self) {
        let mut state = self.state.lock();
        let mut outcome = Ok(());
        for family in &mut state.families {
            if family.needs_binding && family.binding.is_none() {
                let bound = CmBinding::new(&self.queue.client, family.wildcard);
                outcome = outcome.and(bound.map(|binding| family.binding = Some(binding)));
            }
        }
        if state.devices.is_empty() {
            state.is_failing = false;
            return;
        }
        if self.evict() == MAX_EVICTIONS {
            outcome = Err(EADDRINUSE);
        }
        if state.lacks_a_listener() {
            outcome = outcome.and(self.listen(&mut state));
        }
        let lingers = i64::from(LINGER_MS) - state.last_demand.elapsed().as_millis();
        if state.demands == 0 && lingers > 0 {
            self.job.schedule_after(lingers as Msecs);
        } else if state.demands == 0 {
            for family in &mut state.families {
                family.listeners.clear();
            }
        }
        if let Err(error) = outcome {
            self.job.schedule_after(RETRY_MS);
            if !state.is_failing {
                self.report(error);
            }
        }
        state.is_failing = outcome.is_err();
    }

    fn report(&self, error: Error) {
        if let Some(withheld) = self.log.admit() {
            pr_warn!(
                "{} cannot have iWARP port {}: {:?}; it keeps trying{}\n",
                self.queue.client.name(),
                self.number,
                error,
                withheld
            );
        }
    }

    fn evict(&self) -> usize {
        (0..MAX_EVICTIONS)
            .take_while(|_| self.tcp.evict_one())
            .count()
    }

    /// siw's bind must get past our own hold on the TCP port, and a user's bind may slip in with it.
    fn listen(&self, state: &mut State) -> Result {
        for _ in 0..MAX_LISTEN_TRIES {
            let outcome = self.tcp.shared_during(|| self.add_listeners(state));
            if self.evict() == 0 {
                return outcome;
            }
        }
        Err(EADDRINUSE)
    }

    fn add_listeners(&self, state: &mut State) -> Result {
        let mut outcome = Ok(());
        for family in &mut state.families {
            for device in &state.devices {
                if !family.listeners.iter().any(|id| id.device == *device) {
                    outcome = outcome.and(self.add_listener(family, device));
                }
            }
        }
        outcome
    }

    fn add_listener(&self, family: &mut Family, device: &Device) -> Result {
        let (backlog, context) = (self.queue.backlog.try_into()?, Arc::as_ptr(&self.queue));
        let (device, context) = (device.clone(), context.cast());
        let handler: sys::iw_cm_handler = Some(Queue::handle_iwarp);
        // SAFETY: The handler takes a queue, which is dropped after `state` and so after the id.
        let id = unsafe { IwarpId::listen(device, family.wildcard, backlog, handler, context) }?;
        Ok(family.listeners.push(id, GFP_KERNEL)?)
    }
}

/// A port of every address of iWARP devices, present and to come, whose requests go to a
/// [`Listener`](super::Listener). Dropping it sleeps.
///
/// No new TCP socket or `rdma_cm` id can bind the port. It listens only while a [`Demand`] exists,
/// and for a second after. Once there is an iWARP device, it aborts the TCP sockets that ordinary
/// users had bound there. It waits for any other holder, and says so in the log.
pub struct IwarpPort {
    job: Job,
    port: Arc<Port>,
}

impl IwarpPort {
    /// `bound` is where the queue's own `rdma_cm` id is bound, if it has one.
    pub(super) fn new(queue: Arc<Queue>, number: u16, bound: Option<SocketAddr>) -> Result<Self> {
        let ipv4: SocketAddr = (Ipv4Addr::UNSPECIFIED, number).into();
        let ipv6 = system::has_ipv6().then_some((Ipv6Addr::UNSPECIFIED, number).into());
        let mut families = KVec::new();
        for wildcard in [Some(ipv4), ipv6].into_iter().flatten() {
            let family = Family {
                wildcard,
                needs_binding: bound != Some(wildcard),
                binding: None,
                listeners: KVec::new(),
            };
            families.push(family, GFP_KERNEL)?;
        }
        let state = State {
            families,
            devices: KVec::new(),
            demands: 0,
            last_demand: Time::now(),
            is_failing: false,
        };
        let job = new_job!(Context::Background, c"rdma_ulp::IwarpPort")?;
        let trigger = job.trigger().clone();
        let port = try_pin_init!(Port {
            state <- new_mutex!(state, "rdma_ulp::IwarpPort::state"),
            queue,
            tcp: ReservedPort::new(number)?,
            number,
            job: trigger,
            log: RateLimit::new()?,
        });
        let port = Arc::pin_init(port, GFP_KERNEL)?;
        let mut this = Self {
            job,
            port: port.clone(),
        };
        this.job.start(move |_| port.update())?;
        this.port.job.run_now();
        this.port.queue.client.services().add_port(&this.port)?;
        Ok(this)
    }

    /// Has it listen. When this returns it does so on each device where it can. It sleeps.
    pub fn demand(&self) -> Demand {
        let mut state = self.port.state.lock();
        state.demands += 1;
        let is_due = state.lacks_a_listener();
        drop(state);
        if is_due {
            self.port.job.run_now();
        }
        Demand(self.port.clone())
    }
}

impl Drop for IwarpPort {
    fn drop(&mut self) {
        self.job.stop();
        self.port.queue.client.services().remove_port(&self.port);
    }
}

/// A reason for an [`IwarpPort`] to listen. Dropping it sleeps.
pub struct Demand(Arc<Port>);

impl Drop for Demand {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.demands -= 1;
        if state.demands == 0 {
            state.last_demand = Time::now();
            self.0.job.schedule_after(LINGER_MS);
        }
    }
}
