// SPDX-License-Identifier: GPL-2.0

//! The calls that change what a socket is: `bind`, `listen` and `connect`.

use crate::binding::Binding;
use crate::connection::Connection;
use crate::host::Host;
use crate::ports::Claim;
use crate::protocol::Handshake;
use crate::sock_state::NOWHERE;
use crate::worker::Attempt;
use core::net::SocketAddr;
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel_ext::owner::Ref;
use sdp_proto::lifecycle::Phase;
use sdp_proto::reason::Cause;
use socket::{inet, Patience, Socket};

/// How many ports TCP may pick that SDP's own connections turn out to have.
const MAX_PORT_TRIES: usize = 64;

/// Turns an IPv4-mapped address into an IPv4 one.
fn canonical(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        ip if ip.is_ipv4() => SocketAddr::new(ip, address.port()),
        _ => address,
    }
}

fn claim(connection: &Connection, address: SocketAddr) -> Claim {
    let sock = &connection.lock().sock;
    Claim::new(
        connection.id(),
        address,
        !sock.tuning.is_ipv6_only(),
        sock.options.reuse_address,
    )
}

/// The wildcard address of the socket's family, with port 0.
fn wildcard(connection: &Connection) -> SocketAddr {
    connection.lock().sock.present(NOWHERE)
}

/// Binds to `address` here and on TCP, which picks the port if that is 0.
fn take_port(
    host: &Host,
    connection: &Connection,
    binding: &mut Binding,
    socket: &Socket,
    address: SocketAddr,
) -> Result<SocketAddr> {
    // These stay bound until we return, so that TCP picks another port each time.
    let mut unfit = KVec::new();
    while unfit.len() < MAX_PORT_TRIES {
        let mut claim = claim(connection, address);
        let bound = claim.bind_tcp(socket)?;
        let mut ports = host.lock_ports(connection.netns());
        if address.port() == 0 && ports.is_taken(bound.port()) {
            unfit.push(claim, GFP_KERNEL)?;
            continue;
        }
        ports.bind(bound.port(), claim)?;
        binding.bind(bound);
        connection.lock().sock.label.local = bound;
        return Ok(bound);
    }
    Err(EADDRINUSE)
}

fn take_ephemeral_port(host: &Host, connection: &Connection, binding: &mut Binding) -> Result<u16> {
    let mut address = wildcard(connection);
    let claim = claim(connection, address);
    let mut ports = host.lock_ports(connection.netns());
    address.set_port(
        ports
            .ephemeral_port(connection.netns())
            .ok_or(EADDRNOTAVAIL)?,
    );
    ports.bind(address.port(), claim)?;
    binding.bind_for_connect(address);
    Ok(address.port())
}

pub(crate) fn bind(
    host: &Host,
    connection: &Connection,
    socket: &Socket,
    given: SocketAddr,
) -> Result {
    let address = canonical(given);
    let mut binding = connection.lock_binding();
    let state = connection.lock();
    let phase = state.life().phase();
    let is_ipv6_only = state.sock.tuning.is_ipv6_only();
    drop(state);
    if given.is_ipv6() && address.is_ipv4() && is_ipv6_only {
        return Err(EINVAL);
    }
    inet::check_local(connection.netns(), address)?;
    if address.port() != 0 && !inet::may_bind(connection.netns(), address.port()) {
        return Err(EACCES);
    }
    if phase != Phase::Idle || binding.address().is_some() {
        return Err(EINVAL);
    }
    take_port(host, connection, &mut binding, socket, address)?;
    connection.lock().sock.tuning.set_ipv6(given.is_ipv6());
    Ok(())
}

pub(crate) fn listen(
    host: &Host,
    connection: &Arc<Connection>,
    socket: &Socket,
    backlog: usize,
) -> Result {
    let mut binding = connection.lock_binding();
    let mut state = connection.lock();
    state.backlog.set_limit(backlog);
    match state.life().phase() {
        Phase::Listening => return Ok(()),
        Phase::Idle => drop(state),
        _ => return Err(EINVAL),
    }
    let address = match binding.address() {
        Some(bound) => bound,
        None => take_port(host, connection, &mut binding, socket, wildcard(connection))?,
    };
    let claim = claim(connection, address);
    // The ports stay locked, so that no request finds the socket before it is listening.
    let mut ports = host.lock_ports(connection.netns());
    ports.listen(address.port(), claim, connection.clone(), host.listeners())?;
    let mut state = connection.lock();
    state.restart(Phase::Listening);
    socket.set_listening(true);
    Ok(())
}

/// Stops listening and aborts the backlog. Unless it `stays_bound`, it gives up the port too.
pub(crate) fn withdraw(host: &Host, connection: &Connection, stays_bound: bool) {
    let binding = connection.lock_binding();
    if let Some(address) = binding.address() {
        host.lock_ports(connection.netns())
            .release(address.port(), connection.id(), stays_bound);
    }
    let mut state = connection.lock();
    if state.life().phase() == Phase::Listening {
        state.restart(Phase::Idle);
    }
    let mut unaccepted = state.backlog.take_ready();
    drop(state);
    while let Some(child) = unaccepted.pop() {
        child.lock().abort(Cause::Aborted);
    }
}

fn start_attempt(
    host: &Ref<Host>,
    connection: &Arc<Connection>,
    binding: &mut Binding,
    given: SocketAddr,
) -> Result {
    let remote = canonical(given);
    let is_ipv6_only = connection.lock().sock.tuning.is_ipv6_only();
    let is_barred = given.is_ipv6() && remote.is_ipv4() && is_ipv6_only;
    if is_barred || remote.ip().is_multicast() {
        return Err(ENETUNREACH);
    }
    let netns = connection.netns();
    let mut local = match binding.address() {
        Some(bound) if bound.is_ipv4() && remote.is_ipv6() => return Err(EAFNOSUPPORT),
        Some(bound) if bound.ip().is_unspecified() => inet::source_for(netns, remote)?,
        Some(bound) if bound.is_ipv4() != remote.is_ipv4() => return Err(EAFNOSUPPORT),
        Some(bound) => bound,
        None => inet::source_for(netns, remote)?,
    };
    let attempt = Attempt::bind(host, connection, [local, remote], remote.port(), None)?;
    connection
        .lock()
        .sock
        .tuning
        .set_ipv6(given.is_ipv6() || local.is_ipv6());
    local.set_port(match binding.address() {
        Some(bound) => bound.port(),
        None => take_ephemeral_port(host, connection, binding)?,
    });
    let mut state = connection.lock();
    state.sock.label.local = local;
    state.sock.label.remote = remote;
    state.restart(Phase::Connecting);
    drop(state);
    attempt
        .start(host, connection, Handshake::active())
        .inspect_err(|_| forget_attempt(host, connection, binding))
}

/// Makes the socket what it was before `connect`.
fn forget_attempt(host: &Host, connection: &Connection, binding: &mut Binding) {
    if let Some(address) = binding.take_implicit() {
        host.lock_ports(connection.netns())
            .release(address.port(), connection.id(), false);
    }
    let mut state = connection.lock();
    state.sock.label.local = binding.address().unwrap_or(NOWHERE);
    state.sock.label.remote = NOWHERE;
    state.restart(Phase::Idle);
}

pub(crate) fn connect(
    host: &Ref<Host>,
    connection: &Arc<Connection>,
    socket: &Socket,
    address: SocketAddr,
    dont_wait: bool,
) -> Result {
    let phase = || connection.lock().life().phase();
    let mut binding = connection.lock_binding();
    let was_pending = binding.is_connect_pending();
    if !was_pending {
        if phase() != Phase::Idle {
            return Err(EISCONN);
        }
        start_attempt(host, connection, &mut binding, address)?;
        binding.set_connect_pending(true);
        if dont_wait {
            return Err(EINPROGRESS);
        }
    }
    drop(binding);

    let mut timeout = socket.send_timeout(dont_wait);
    match socket.wait(Patience::Interruptible, &mut timeout, || {
        phase() != Phase::Connecting
    }) {
        Err(error) if error == EAGAIN && was_pending => return Err(EALREADY),
        Err(error) if error == EAGAIN => return Err(EINPROGRESS),
        waited => waited?,
    }

    let mut binding = connection.lock_binding();
    let phase = phase();
    // Another task may have reported that attempt, and begun the next.
    binding.set_connect_pending(phase == Phase::Connecting);
    match phase {
        Phase::Open => return Ok(()),
        Phase::Failed => forget_attempt(host, connection, &mut binding),
        _ => {}
    }
    socket.take_error()?;
    Err(ECONNABORTED)
}
