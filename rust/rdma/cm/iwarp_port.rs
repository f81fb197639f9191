// SPDX-License-Identifier: GPL-2.0

//! A well-known port on iWARP: always kept from users, and listened on only on demand.
//!
//! A job does the listening, because siw makes its TCP socket with the caller's user, cgroup and
//! network namespace. No module can move a worker to another namespace, so the port is the first one's.

use super::iw_cm::IwCmId;
use super::rdma_cm::RdmaCmId;
use super::request_queue::RequestQueue;
use crate::client::listen_table::{DeviceListener, ListenKey};
use crate::device::Device;
use crate::quirks::Quirk;
use crate::workarounds::siw_listener;
use core::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use kernel::prelude::*;
use kernel::sync::{new_mutex, Arc, Mutex};
use kernel::time::Msecs;
use kernel_ext::job::{Context, Job, Trigger};
use kernel_ext::new_job;
use kernel_ext::ratelimit::RateLimit;
use kernel_ext::system::{self, Time};
use kernel_ext::tcp_port::ReservedPort;

/// Nothing reports that a port has become free.
const RETRY_MS: Msecs = 1000;
/// With [`Quirk::ListenerCloseRaces`] a listener stays this long after the last demand.
const LINGER_MS: Msecs = 1000;
/// The most TCP sockets that one run of the job aborts.
const MAX_EVICTIONS: usize = 256;
const MAX_LISTEN_TRIES: usize = 8;

/// The port in one address family.
struct Family {
    wildcard: SocketAddr,
    /// False if the listener's own `rdma_cm` id has this port.
    needs_binding: bool,
    /// An id that is bound and never listens. An adapter's ports are not in TCP's table, so only this
    /// keeps users from listening there.
    binding: Option<RdmaCmId>,
    /// At most one for each device.
    listeners: KVec<IwCmId>,
    /// The devices that cannot listen in this family, as erdma cannot in IPv6.
    unable: KVec<Device>,
}

impl Family {
    fn lacks(&self, device: &Device) -> bool {
        !self.unable.contains(device) && !self.listeners.iter().any(|id| id.device() == device)
    }
}

struct State {
    families: KVec<Family>,
    devices: KVec<Device>,
    demands: usize,
    last_demand: Time,
    /// The last run of the job failed, and has logged that.
    is_failing: bool,
}

impl State {
    fn lacks_a_listener(&self) -> bool {
        let lacks_one = |family: &Family| self.devices.iter().any(|device| family.lacks(device));
        self.demands != 0 && self.families.iter().any(lacks_one)
    }
}

#[pin_data]
struct Port {
    #[pin]
    state: Mutex<State>,
    queue: Arc<RequestQueue>,
    number: u16,
    tcp: ReservedPort,
    job: Arc<Trigger>,
    log: RateLimit,
}

/// The port's entry in its client's table of listeners.
struct PortListener(Arc<Port>);

impl DeviceListener for PortListener {
    fn attach(&mut self, device: &Device) -> Result {
        if device.attr().iwarp && siw_listener::can_listen_in_init_net(device) {
            self.0
                .state
                .lock()
                .devices
                .push(device.clone(), GFP_KERNEL)?;
            self.0.job.run_now();
        }
        Ok(())
    }

    fn detach(&mut self, device: &Device) {
        let mut state = self.0.state.lock();
        state.devices.retain(|other| other != device);
        for family in &mut state.families {
            family.listeners.retain(|id| id.device() != device);
            family.unable.retain(|other| other != device);
        }
    }
}

impl Drop for PortListener {
    /// A [`Demand`] may keep the port's state, and must not hold a device through it.
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.families.clear();
        state.devices.clear();
    }
}

impl Port {
    fn key(&self) -> ListenKey {
        ListenKey::IwarpPort(core::ptr::from_ref(self).addr())
    }

    fn bind(&self, family: &mut Family) -> Result {
        let mut id = RdmaCmId::without_events(self.queue.client())?;
        id.bind_family(family.wildcard)?;
        family.binding = Some(id);
        Ok(())
    }

    /// With no demand left, closes each listener that need not linger any more.
    fn close_listeners(&self, state: &mut State) {
        let left = i64::from(LINGER_MS) - state.last_demand.elapsed().as_millis();
        for family in &mut state.families {
            family
                .listeners
                .retain(|id| left > 0 && id.device().has_quirk(Quirk::ListenerCloseRaces));
        }
        if left > 0 {
            self.job.schedule_after(left as Msecs);
        }
    }

    /// The job: makes the listeners match the devices and the demand.
    fn update(&self) {
        let mut state = self.state.lock();
        let mut outcome = Ok(());
        for family in &mut state.families {
            if family.needs_binding && family.binding.is_none() {
                outcome = outcome.and(self.bind(family));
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
        if state.demands == 0 {
            self.close_listeners(&mut state);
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
        if let Some(suppressed) = self.log.admit() {
            pr_warn!(
                "{} cannot have iWARP port {}: {:?}; it keeps trying{}\n",
                self.queue.client().name(),
                self.number,
                error,
                suppressed
            );
        }
    }

    /// Aborts ordinary users' TCP sockets on the port. Returns how many.
    fn evict(&self) -> usize {
        (0..MAX_EVICTIONS)
            .take_while(|_| self.tcp.evict_one())
            .count()
    }

    /// siw binds a TCP socket, so our own hold on the TCP port is loosened meanwhile. If a user's
    /// bind slips in then, it is evicted and we try again.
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
                if family.lacks(device) {
                    outcome = outcome.and(self.add_listener(family, device));
                }
            }
        }
        outcome
    }

    fn add_listener(&self, family: &mut Family, device: &Device) -> Result {
        match RequestQueue::listen_iw_cm(&self.queue, device, family.wildcard) {
            Err(error) if error == EAFNOSUPPORT => {
                family.unable.push(device.clone(), GFP_KERNEL)?
            }
            id => family.listeners.push(id?, GFP_KERNEL)?,
        }
        Ok(())
    }
}

/// A port of every address of iWARP devices, present and to come, whose requests go to a
/// [`Listener`](super::Listener). Dropping it sleeps.
///
/// No new TCP socket or `rdma_cm` id can bind the port. It listens only while a [`Demand`] exists,
/// and on siw for a second after. Once there is an iWARP device, it aborts the TCP sockets that ordinary
/// users had bound there. It waits for any other holder, and says so in the log.
pub struct IwarpPort {
    job: Job,
    port: Arc<Port>,
}

impl IwarpPort {
    /// `bound` is where the queue's own `rdma_cm` id is bound, if it has one.
    pub(super) fn new(
        queue: Arc<RequestQueue>,
        number: u16,
        bound: Option<SocketAddr>,
    ) -> Result<Self> {
        let ipv4: SocketAddr = (Ipv4Addr::UNSPECIFIED, number).into();
        let ipv6 = system::has_ipv6().then_some((Ipv6Addr::UNSPECIFIED, number).into());
        let mut families = KVec::new();
        for wildcard in [Some(ipv4), ipv6].into_iter().flatten() {
            let family = Family {
                wildcard,
                needs_binding: bound != Some(wildcard),
                binding: None,
                listeners: KVec::new(),
                unable: KVec::new(),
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
        let listener = PortListener(this.port.clone());
        this.port
            .queue
            .client()
            .listeners()
            .insert(this.port.key(), listener)?;
        Ok(this)
    }

    /// Has the port listen while the result is kept. When this returns, it listens on each device where
    /// it can. It sleeps.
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
        self.port.queue.client().listeners().remove(self.port.key());
    }
}

/// A reason for an [`IwarpPort`] to listen. Dropping it sleeps.
pub struct Demand(Arc<Port>);

impl Drop for Demand {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.demands -= 1;
        if state.demands != 0 {
            return;
        }
        state.last_demand = Time::now();
        let lingers = |device: &Device| device.has_quirk(Quirk::ListenerCloseRaces);
        if state.devices.iter().all(lingers) {
            self.0.job.schedule_after(LINGER_MS);
        } else {
            self.0.job.schedule_now();
        }
    }
}
