// SPDX-License-Identifier: GPL-2.0

//! The generic netlink family `sdp`. `docs/sdp-netlink.md` lists its commands and attributes.
//!
//! Any user may ask, so a dump of sockets keeps only a cursor, and tells what `ss` tells of TCP's.

use crate::admin;
use crate::connection::Connection;
use crate::host::Host;
use crate::status::Status;
use crate::tcp::{self, TcpEnd};
use core::net::SocketAddr;
use kernel::prelude::*;
use kernel_ext::netlink::{self, Command, Dump, Family, Message, Policy, Request};
use kernel_ext::owner::Ref;
use socket::tcp::{Attachment, Cursor};
use socket::Handle;

mod command {
    pub(super) const GET_LISTENER: u8 = 1;
    pub(super) const GET_CONNECTION: u8 = 2;
    pub(super) const GET_TCP: u8 = 3;
    pub(super) const GET_COUNTER: u8 = 4;
    pub(super) const GET_USAGE: u8 = 5;
    pub(super) const RESET: u8 = 6;
}

mod attribute {
    pub(super) const ID: u16 = 1;
    pub(super) const ALL: u16 = 2;
    pub(super) const LOCAL: u16 = 3;
    pub(super) const REMOTE: u16 = 4;
    pub(super) const ADDRESS: u16 = 5;
    pub(super) const PORT: u16 = 6;
    pub(super) const SCOPE: u16 = 7;
    pub(super) const NETNS: u16 = 8;
    pub(super) const UID: u16 = 9;
    pub(super) const INODE: u16 = 10;
    pub(super) const BACKLOG: u16 = 11;
    pub(super) const BACKLOG_LIMIT: u16 = 12;
    pub(super) const STATE: u16 = 13;
    pub(super) const DEVICE: u16 = 14;
    pub(super) const QP: u16 = 15;
    pub(super) const SEND_QUEUE: u16 = 16;
    pub(super) const RECV_QUEUE: u16 = 17;
    pub(super) const CREDITS: u16 = 18;
    pub(super) const POSTED: u16 = 19;
    pub(super) const SEND_SIZE: u16 = 20;
    pub(super) const RECV_SIZE: u16 = 21;
    pub(super) const SENT: u16 = 22;
    pub(super) const RECEIVED: u16 = 23;
    pub(super) const MEMORY: u16 = 24;
    pub(super) const ORPHAN: u16 = 25;
    pub(super) const LAST_DROP: u16 = 26;
    pub(super) const WHY: u16 = 27;
    pub(super) const SENDING: u16 = 28;
    pub(super) const RECEIVING: u16 = 29;
    pub(super) const MOVES: u16 = 30;
    pub(super) const RETURNS: u16 = 31;
    pub(super) const NAME: u16 = 32;
    pub(super) const VALUE: u16 = 33;
    pub(super) const LIMIT: u16 = 34;
}

pub(crate) type Registration = netlink::Registration<Ref<Host>>;

static FAMILY: Family<Ref<Host>> = Family {
    name: c"sdp",
    version: 1,
    netnsok: true,
    commands: &[
        Command::dump(command::GET_LISTENER, dump_listeners),
        Command::dump(command::GET_CONNECTION, dump_connections),
        Command::dump(command::GET_TCP, dump_tcp),
        Command::dump(command::GET_COUNTER, dump_counters),
        Command::dump(command::GET_USAGE, dump_usage),
        Command::doit(command::RESET, reset)
            .policy(&[(attribute::ID, Policy::U64), (attribute::ALL, Policy::Flag)])
            .admin(),
    ],
    group: None,
};

pub(crate) fn register(module: &'static ThisModule, host: Ref<Host>) -> Result<Registration> {
    Registration::new(module, &FAMILY, host)
}

fn put_end(message: &mut Message<'_>, kind: u16, end: SocketAddr) -> Result {
    message.nest(kind, |nest| {
        nest.put_ip(attribute::ADDRESS, end.ip())?;
        nest.put_u32(attribute::PORT, end.port().into())?;
        if let SocketAddr::V6(end) = end {
            nest.put_u32(attribute::SCOPE, end.scope_id())?;
        }
        Ok(())
    })
}

fn put_owner(message: &mut Message<'_>, request: &Request<'_>, socket: Option<&Handle>) -> Result {
    if let Some(socket) = socket {
        message.put_u32(attribute::UID, request.uid_of(socket.owner()))?;
        message.put_u64(attribute::INODE, socket.inode())?;
    }
    Ok(())
}

fn dump_listeners(_: &Ref<Host>, _: &Request<'_>) -> Result<Dump<Ref<Host>>> {
    let mut last = (0, 0);
    Dump::new(move |host: &Ref<Host>, request, message| {
        let Some((key, listener)) = host.lock_ports(request.netns()).listener_after(last) else {
            return Ok(false);
        };
        let state = listener.lock();
        put_end(message, attribute::LOCAL, state.sock.label.local)?;
        put_owner(message, request, state.sock.waiters.socket())?;
        message.put_u32(attribute::NETNS, listener.netns().inode())?;
        message.put_u64(attribute::BACKLOG, state.backlog.len() as u64)?;
        message.put_u64(attribute::BACKLOG_LIMIT, state.backlog.limit() as u64)?;
        last = key;
        Ok(true)
    })
}

fn dump_connections(_: &Ref<Host>, request: &Request<'_>) -> Result<Dump<Ref<Host>>> {
    let is_admin = request.is_admin();
    let mut start = 0;
    Dump::new(move |host: &Ref<Host>, request, message| {
        let is_visible = |connection: &Connection| {
            if is_admin {
                admin::is_visible(connection, request.netns())
            } else {
                connection.netns() == request.netns()
            }
        };
        let Some((key, connection)) = host.connections().find_from(start, is_visible) else {
            return Ok(false);
        };
        put_connection(message, request, &connection, is_admin)?;
        start = key + 1;
        Ok(true)
    })
}

fn put_connection(
    message: &mut Message<'_>,
    request: &Request<'_>,
    connection: &Connection,
    is_admin: bool,
) -> Result {
    let state = connection.lock();
    let status = Status::of(&state);
    message.put_u64(attribute::ID, connection.id())?;
    put_end(message, attribute::LOCAL, state.sock.label.local)?;
    put_end(message, attribute::REMOTE, state.sock.label.remote)?;
    put_owner(message, request, state.sock.waiters.socket())?;
    message.put_u32(attribute::NETNS, connection.netns().inode())?;
    message.put_str(attribute::STATE, status.state)?;
    if let Some(device) = status.device {
        message.put_str(attribute::DEVICE, device)?;
    }
    // Like TCP's sequence numbers, which `ss` keeps to itself, it helps to forge a packet.
    if is_admin {
        message.put_u32(attribute::QP, status.qp_num)?;
    }
    for (kind, value) in [
        (attribute::SEND_QUEUE, status.send_queue as u64),
        (attribute::RECV_QUEUE, status.recv_queue as u64),
        (attribute::CREDITS, status.credits.into()),
        (attribute::POSTED, status.posted as u64),
        (attribute::SEND_SIZE, status.send_size as u64),
        (attribute::RECV_SIZE, status.recv_size as u64),
        (attribute::SENT, status.sent),
        (attribute::RECEIVED, status.received),
        (attribute::MEMORY, status.memory as u64),
    ] {
        message.put_u64(kind, value)?;
    }
    message.put_flag(attribute::ORPHAN, status.is_orphan)?;
    if let Some(reason) = status.last_drop {
        message.put_str(attribute::LAST_DROP, reason)?;
    }
    Ok(())
}

fn dump_tcp(_: &Ref<Host>, _: &Request<'_>) -> Result<Dump<Ref<Host>>> {
    let mut cursor = Cursor::default();
    Dump::new(move |_, request, message| {
        let mut next = cursor;
        let Some((end, sock)) = Attachment::<TcpEnd>::next(request.netns(), &mut next) else {
            return Ok(false);
        };
        let [local, remote] = sock.addresses();
        let status = tcp::status::Status::of(&end);
        message.put_u64(attribute::ID, status.id)?;
        put_end(message, attribute::LOCAL, local)?;
        put_end(message, attribute::REMOTE, remote)?;
        put_owner(message, request, Some(&sock))?;
        message.put_u32(attribute::NETNS, request.netns().inode())?;
        if let Some(why) = status.why {
            message.put_str(attribute::WHY, why.name())?;
        }
        message.put_flag(attribute::SENDING, status.is_sending)?;
        message.put_flag(attribute::RECEIVING, status.is_receiving)?;
        message.put_u64(attribute::MOVES, status.moves.into())?;
        message.put_u64(attribute::RETURNS, status.returns.into())?;
        message.put_u64(attribute::SENT, status.by_rdma.sent)?;
        message.put_u64(attribute::RECEIVED, status.by_rdma.received)?;
        cursor = next;
        Ok(true)
    })
}

/// A snapshot of numbers that sum up all namespaces, and so are not for a container to see.
fn host_wide<E>(request: &Request<'_>, entries: impl IntoIterator<Item = E>) -> Result<KVVec<E>> {
    if !request.netns().is_init() && !request.is_host_admin() {
        return Err(EPERM);
    }
    let mut snapshot = KVVec::new();
    for entry in entries {
        snapshot.push(entry, GFP_KERNEL_ACCOUNT)?;
    }
    Ok(snapshot)
}

fn dump_counters(host: &Ref<Host>, request: &Request<'_>) -> Result<Dump<Ref<Host>>> {
    let counters = host_wide(request, host.shared().counters())?;
    Dump::of(counters, |&(name, value), message| {
        message.put_joined(attribute::NAME, name)?;
        message.put_u64(attribute::VALUE, value)
    })
}

fn dump_usage(host: &Ref<Host>, request: &Request<'_>) -> Result<Dump<Ref<Host>>> {
    let limits = host_wide(request, host.shared().budget().limits())?;
    Dump::of(limits, |&(name, used, limit), message| {
        message.put_str(attribute::NAME, name)?;
        message.put_u64(attribute::VALUE, used as u64)?;
        message.put_u64(attribute::LIMIT, limit as u64)
    })
}

fn reset(host: &Ref<Host>, request: &Request<'_>, _: &mut Message<'_>) -> Result {
    let id = request.u64(attribute::ID);
    if id.is_some() == request.has(attribute::ALL) {
        return Err(EINVAL);
    }
    admin::reset(host, request.netns(), id)
}
