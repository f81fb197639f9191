// SPDX-License-Identifier: GPL-2.0

//! The files under `sdp` in debugfs.
//!
//! The counters are the host's. The others are about the network namespace of the task that reads
//! or writes them.

use crate::budget::Direction;
use crate::connection::{Connection, State};
use crate::host::Host;
use crate::tcp;
use core::fmt::{self, Formatter};
use kernel::prelude::*;
use kernel_ext::debugfs::{Directory, File};
use kernel_ext::netns::NetNs;
use kernel_ext::owner::Ref;
use sdp_proto::io::RecvQueue;
use sdp_proto::reason::{Cause, Reason};
use sdp_proto::stay::Stay;
use sdp_proto::Link;
use socket::trace::Label;

pub(crate) type Files = Directory<Ref<Host>>;

pub(crate) fn create(host: Ref<Host>) -> Result<Files> {
    let files = [
        File::read_only(c"sockets", list_sockets),
        File::read_only(c"counters", list_counters),
        File::read_only(c"tcp", list_tcp),
        File::write_only(c"reset", reset),
        File::write_only(c"return", return_to_tcp),
    ];
    Directory::new(c"sdp", host, files)
}

fn list_counters(host: &Ref<Host>, f: &mut Formatter<'_>) -> fmt::Result {
    let stats = host.shared().stats();
    for ([kind, name], value) in (0..usize::MAX).map_while(|index| stats.get(index)) {
        writeln!(f, "{kind}{name} {value}")?;
    }
    for (why, value) in host.shared().stays() {
        writeln!(f, "stay_{} {value}", why.name())?;
    }
    Ok(())
}

fn list_tcp(_: &Ref<Host>, f: &mut Formatter<'_>) -> fmt::Result {
    tcp::status::list(&NetNs::current().ok_or(fmt::Error)?, f)
}

/// Nobody can enter a deleted namespace, so the first one answers for the connections that it has left.
fn is_visible(connection: &Connection, from: &NetNs) -> bool {
    connection.netns() == from || from.is_init() && !connection.netns().is_active()
}

fn list_sockets(host: &Ref<Host>, f: &mut Formatter<'_>) -> fmt::Result {
    let netns = NetNs::current().ok_or(fmt::Error)?;
    for listener in host.lock_ports(&netns).listeners() {
        let state = listener.lock();
        writeln!(
            f,
            "local={} remote=none state=listen backlog={}/{} netns={}",
            state.sock.label.local,
            state.backlog.len(),
            state.backlog.limit(),
            netns.inode()
        )?;
    }
    host.connections().try_for_each(|connection| {
        if is_visible(connection, &netns) {
            describe(connection, f)?;
        }
        Ok(())
    })
}

fn describe(connection: &Connection, f: &mut Formatter<'_>) -> fmt::Result {
    let State { engine, sock, .. } = &*connection.lock();
    let Label { id, local, remote } = sock.label;
    let life = engine.life();
    write!(
        f,
        "local={local} remote={remote} state={} id={id}",
        life.tcp_state().name()
    )?;
    match engine.link().map(Link::send_queue) {
        Some(queue) => write!(f, " device={} qp={}", queue.device().name(), queue.qp_num())?,
        None => write!(f, " device=none qp=0")?,
    }
    write!(
        f,
        " send_queue={} recv_queue={}",
        sock.send_buf.len(),
        sock.recv_buf.unread()
    )?;
    match engine.link() {
        Some(link) => write!(
            f,
            " credits={} posted={} send_size={} recv_size={} sent={}",
            link.sdp().credits(),
            link.recv_queue().posted(),
            link.sdp().peer_size(),
            link.sdp().own_size(),
            link.sent()
        )?,
        None => write!(f, " credits=0 posted=0 send_size=0 recv_size=0 sent=0")?,
    }
    writeln!(
        f,
        " received={} memory={} orphan={} last_drop={} netns={}",
        sock.recv_buf.arrived(),
        sock.memory.reserved(Direction::Send) + sock.memory.reserved(Direction::Receive),
        u8::from(life.is_orphan()),
        life.failure().map_or("none", Reason::name),
        connection.netns().inode()
    )
}

/// Calls `before`, and then `act` on the connection whose id is `text`, or on all. Each says whether
/// it has found one that it is for.
fn choose(
    host: &Host,
    text: &str,
    before: impl FnOnce(&NetNs, Option<u64>) -> bool,
    act: impl Fn(&mut State) -> bool,
) -> Result {
    let id: Option<u64> = match text.trim_ascii() {
        "all" => None,
        id => Some(id.parse().map_err(|_| EINVAL)?),
    };
    let netns = NetNs::current().ok_or(ESRCH)?;
    let mut has_found = before(&netns, id);
    host.connections().try_for_each(|connection| -> Result {
        if is_visible(connection, &netns) && id.is_none_or(|id| id == connection.id()) {
            has_found |= act(&mut connection.lock());
        }
        Ok(())
    })?;
    if !has_found && id.is_some() {
        return Err(ENOENT);
    }
    Ok(())
}

fn reset(host: &Ref<Host>, text: &str) -> Result {
    choose(host, text, tcp::status::reset, |state| {
        state.abort(Cause::Reset);
        true
    })
}

fn return_to_tcp(host: &Ref<Host>, text: &str) -> Result {
    let act = |State { engine, sock, .. }: &mut State| {
        if engine.is_for_tcp() {
            engine.return_to_tcp(sock, Stay::Operator);
        }
        engine.is_for_tcp()
    };
    choose(host, text, |_, _| false, act)
}
