// SPDX-License-Identifier: GPL-2.0

//! The calls that change what a socket is: `bind`, `listen` and `connect`.

use crate::connection::{Connection, Phase, State, NOWHERE};
use crate::driver;
use crate::ports::Claim;
use crate::reason::Cause;
use core::net::{Ipv6Addr, SocketAddr};
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel_ext::tcp_port::UserPort;
use socket::{inet, Patience, Shut, Socket};

/// How many ports TCP may pick that SDP's own connections turn out to have.
const MAX_PORT_TRIES: usize = 64;

#[derive(Default)]
pub(crate) struct Setup {
    /// What it has in the host's ports.
    bound: Option<SocketAddr>,
    /// `connect` has bound it, and only for its attempt.
    is_bound_to_connect: bool,
    /// `connect` has yet to report how an attempt went.
    is_connect_pending: bool,
}

fn canonical(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        ip if ip.is_ipv4() => SocketAddr::new(ip, address.port()),
        _ => address,
    }
}

impl State {
    /// An address as its program expects to see it.
    pub(crate) fn present(&self, address: SocketAddr) -> SocketAddr {
        match address {
            SocketAddr::V4(_) if !self.tuning.is_ipv6 => address,
            SocketAddr::V4(_) if address == NOWHERE => (Ipv6Addr::UNSPECIFIED, 0).into(),
            SocketAddr::V4(address) => (address.ip().to_ipv6_mapped(), address.port()).into(),
            SocketAddr::V6(_) => address,
        }
    }
}

impl Connection {
    fn claim(&self, address: SocketAddr) -> Claim {
        let state = self.state.lock();
        Claim {
            owner: self.id,
            address,
            is_dual: !state.tuning.is_ipv6_only,
            reuse: state.options.reuse_address,
            listener: None,
            tcp: None,
        }
    }

    /// Binds to `address` here and on TCP, which picks the port if that is 0.
    fn take_port(
        &self,
        setup: &mut Setup,
        socket: &Socket,
        address: SocketAddr,
    ) -> Result<SocketAddr> {
        // Each is kept, so that TCP picks another.
        let mut unfit = KVec::new();
        while unfit.len() < MAX_PORT_TRIES {
            let mut claim = self.claim(address);
            let tcp = UserPort::bind(address, inet::owner(socket), !claim.is_dual, claim.reuse)?;
            let mut ports = self.host.ports.lock();
            let bound = tcp.address();
            if address.port() == 0 && ports.is_taken(bound.port()) {
                unfit.push(tcp, GFP_KERNEL)?;
                continue;
            }
            claim.address = bound;
            claim.tcp = Some(tcp);
            ports.bind(bound.port(), claim)?;
            setup.bound = Some(bound);
            self.state.lock().local = bound;
            return Ok(bound);
        }
        Err(EADDRINUSE)
    }

    fn take_ephemeral_port(&self, setup: &mut Setup) -> Result<SocketAddr> {
        let mut address = self.state.lock().present(NOWHERE);
        let claim = self.claim(address);
        let mut ports = self.host.ports.lock();
        address.set_port(ports.ephemeral_port().ok_or(EADDRNOTAVAIL)?);
        ports.bind(address.port(), claim)?;
        setup.bound = Some(address);
        Ok(address)
    }

    pub(crate) fn bind(&self, socket: &Socket, given: SocketAddr) -> Result {
        let (address, mut setup) = (canonical(given), self.setup.lock());
        let state = self.state.lock();
        let (phase, is_ipv6_only) = (state.phase, state.tuning.is_ipv6_only);
        drop(state);
        if given.is_ipv6() && address.is_ipv4() && is_ipv6_only {
            return Err(EINVAL);
        }
        inet::check_local(address)?;
        if address.port() != 0 && !inet::may_bind(address.port()) {
            return Err(EACCES);
        }
        if phase != Phase::Idle || setup.bound.is_some() {
            return Err(EINVAL);
        }
        self.take_port(&mut setup, socket, address)?;
        self.state.lock().tuning.is_ipv6 = given.is_ipv6();
        Ok(())
    }

    pub(crate) fn listen(this: &Arc<Self>, socket: &Socket, backlog: usize) -> Result {
        let mut setup = this.setup.lock();
        let mut state = this.state.lock();
        state.backlog.limit = backlog;
        match state.phase {
            Phase::Listening => return Ok(()),
            Phase::Idle => drop(state),
            _ => return Err(EINVAL),
        }
        let wildcard = this.state.lock().present(NOWHERE);
        let address = match setup.bound {
            Some(bound) => bound,
            None => this.take_port(&mut setup, socket, wildcard)?,
        };
        let claim = Claim {
            listener: Some(this.clone()),
            ..this.claim(address)
        };
        // Nobody finds it before it listens.
        let mut ports = this.host.ports.lock();
        ports.listen(address.port(), claim, &this.host)?;
        let mut state = this.state.lock();
        state.shut = Shut::default();
        state.enter(this, Phase::Listening);
        socket.set_listening(true);
        Ok(())
    }

    /// Gives up its listening, and unless it `stays_bound` its port.
    pub(crate) fn withdraw(&self, setup: &Setup, stays_bound: bool) {
        if let Some(address) = setup.bound {
            (self.host.ports.lock()).release(address.port(), self.id, stays_bound);
        }
        let mut state = self.state.lock();
        if state.phase == Phase::Listening {
            state.enter(self, Phase::Idle);
        }
        let mut waiting = core::mem::take(&mut state.backlog.ready);
        drop(state);
        while let Some(child) = waiting.pop() {
            child.state.lock().abort(&child, Cause::Aborted);
        }
    }

    fn dial(this: &Arc<Self>, setup: &mut Setup, given: SocketAddr) -> Result {
        let remote = canonical(given);
        let is_ipv6_only = this.state.lock().tuning.is_ipv6_only;
        let is_barred = given.is_ipv6() && remote.is_ipv4() && is_ipv6_only;
        if is_barred || remote.ip().is_multicast() {
            return Err(ENETUNREACH);
        }
        let mut local = match setup.bound {
            Some(bound) if bound.is_ipv4() && remote.is_ipv6() => return Err(EAFNOSUPPORT),
            Some(bound) if bound.ip().is_unspecified() => inet::source_for(remote)?,
            Some(bound) if bound.is_ipv4() != remote.is_ipv4() => return Err(EAFNOSUPPORT),
            Some(bound) => bound,
            None => inet::source_for(remote)?,
        };
        let endpoint = driver::endpoint_at(&this.host, local)?;
        this.state.lock().tuning.is_ipv6 = given.is_ipv6() || local.is_ipv6();
        setup.is_bound_to_connect = setup.bound.is_none();
        let bound = (setup.bound).map_or_else(|| this.take_ephemeral_port(setup), Ok)?;
        local.set_port(bound.port());
        let mut state = this.state.lock();
        (state.local, state.remote) = (local, remote);
        (state.shut, state.failure) = (Shut::default(), None);
        state.enter(this, Phase::Connecting);
        drop(state);
        driver::connect(this.clone(), endpoint).inspect_err(|_| this.forget_attempt(setup))
    }

    fn forget_attempt(&self, setup: &mut Setup) {
        if let Some(address) = setup.bound.take_if(|_| setup.is_bound_to_connect) {
            (self.host.ports.lock()).release(address.port(), self.id, false);
        }
        let mut state = self.state.lock();
        (state.local, state.remote) = (setup.bound.unwrap_or(NOWHERE), NOWHERE);
        (state.shut, state.driver) = (Shut::default(), None);
        state.enter(self, Phase::Idle);
    }

    pub(crate) fn connect(
        this: &Arc<Self>,
        socket: &Socket,
        address: SocketAddr,
        dont_wait: bool,
    ) -> Result {
        let mut setup = this.setup.lock();
        let unfinished = if setup.is_connect_pending {
            EALREADY
        } else {
            EINPROGRESS
        };
        if !setup.is_connect_pending {
            if this.state.lock().phase != Phase::Idle {
                return Err(EISCONN);
            }
            Self::dial(this, &mut setup, address)?;
            setup.is_connect_pending = true;
            if dont_wait {
                return Err(EINPROGRESS);
            }
        }
        drop(setup);
        let mut timeout = socket.send_timeout(dont_wait);
        let is_settled = || this.state.lock().phase != Phase::Connecting;
        (socket.wait(Patience::Interruptible, &mut timeout, is_settled)).map_err(|error| {
            if error == EAGAIN {
                unfinished
            } else {
                error
            }
        })?;
        let mut setup = this.setup.lock();
        let phase = this.state.lock().phase;
        // Another task may have reported that attempt, and begun the next.
        setup.is_connect_pending = phase == Phase::Connecting;
        match phase {
            Phase::Open => return Ok(()),
            Phase::Failed => this.forget_attempt(&mut setup),
            _ => {}
        }
        socket.take_error().and(Err(ECONNABORTED))
    }
}
