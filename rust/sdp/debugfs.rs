// SPDX-License-Identifier: GPL-2.0

//! The files `sockets`, `counters` and `reset` under `sdp` in debugfs.

use crate::budget::Charge;
use crate::connection::Connection;
use crate::host::Host;
use crate::reason::Reason;
use core::fmt::{self, Formatter};
use kernel::prelude::*;
use kernel_ext::debugfs::{Directory, File};
use kernel_ext::owner::Ref;

pub(crate) type Files = Directory<Ref<Host>>;

pub(crate) fn create(host: Ref<Host>) -> Result<Files> {
    let files = [
        File::read_only(c"sockets", list_sockets),
        File::read_only(c"counters", list_counters),
        File::write_only(c"reset", reset),
    ];
    Directory::new(c"sdp", host, files)
}

fn list_counters(host: &Ref<Host>, f: &mut Formatter<'_>) -> fmt::Result {
    (0..usize::MAX)
        .map_while(|index| host.stats.get(index))
        .try_for_each(|([kind, name], value)| writeln!(f, "{kind}{name} {value}"))
}

fn list_sockets(host: &Ref<Host>, f: &mut Formatter<'_>) -> fmt::Result {
    for listener in host.ports.lock().listeners() {
        let state = listener.state.lock();
        let (local, len, limit) = (state.local, state.backlog.len(), state.backlog.limit);
        writeln!(
            f,
            "local={local} remote=none state=listen backlog={len}/{limit}"
        )?;
    }
    host.each_connection(|connection| describe(connection, f))
}

fn describe(connection: &Connection, f: &mut Formatter<'_>) -> fmt::Result {
    let state = connection.state.lock();
    let (local, remote, link) = (state.local, state.remote, state.link.as_deref());
    write!(
        f,
        "local={local} remote={remote} state={} id={}",
        state.name(),
        connection.id
    )?;
    let (device, queue_pair) = link.map_or(("none", 0), |link| {
        (link.queues.send.device().name(), link.queue_pair)
    });
    write!(f, " device={device} qp={queue_pair}")?;
    write!(
        f,
        " send_queue={} recv_queue={}",
        state.outbox.len(),
        state.inbox.unread()
    )?;
    let (credits, posted, send_size, recv_size, sent) = link.map_or((0, 0, 0, 0, 0), |link| {
        let talk = &link.talk;
        (
            talk.credits(),
            link.posted(),
            talk.peer_size(),
            talk.own_size(),
            link.sent,
        )
    });
    write!(
        f,
        " credits={credits} posted={posted} send_size={send_size} recv_size={recv_size}"
    )?;
    writeln!(
        f,
        " sent={sent} received={} memory={} orphan={} last_drop={}",
        state.inbox.arrived(),
        state.charge.as_ref().map_or(0, Charge::buffer_memory),
        u8::from(state.is_orphan),
        state.failure.map_or("none", Reason::name)
    )
}

fn reset(host: &Ref<Host>, text: &str) -> Result {
    let id = match text.trim_ascii() {
        "all" => None,
        id => Some(id.parse().map_err(|_| EINVAL)?),
    };
    (host.reset(id) != 0 || id.is_none())
        .then_some(())
        .ok_or(ENOENT)
}
