// SPDX-License-Identifier: GPL-2.0

//! The files under `sdp` in debugfs.
//!
//! The counters are the host's. The others are about the network namespace of the task that reads
//! or writes them.

use crate::connection::Connection;
use crate::host::Host;
use crate::status::Status;
use crate::{admin, tcp};
use core::fmt::{self, Formatter};
use kernel::prelude::*;
use kernel_ext::debugfs::{Directory, File};
use kernel_ext::netns::NetNs;
use kernel_ext::owner::Ref;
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
    for ([kind, name], value) in host.shared().counters() {
        writeln!(f, "{kind}{name} {value}")?;
    }
    Ok(())
}

fn list_tcp(_: &Ref<Host>, f: &mut Formatter<'_>) -> fmt::Result {
    tcp::status::list(&NetNs::current().ok_or(fmt::Error)?, f)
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
        if admin::is_visible(connection, &netns) {
            describe(connection, f)?;
        }
        Ok(())
    })
}

fn describe(connection: &Connection, f: &mut Formatter<'_>) -> fmt::Result {
    let state = connection.lock();
    let it = Status::of(&state);
    let Label { id, local, remote } = state.sock.label;
    writeln!(
        f,
        "local={local} remote={remote} state={} id={id} device={} qp={} send_queue={} \
         recv_queue={} credits={} posted={} send_size={} recv_size={} sent={} received={} \
         memory={} orphan={} last_drop={} netns={}",
        it.state,
        it.device.unwrap_or("none"),
        it.qp_num,
        it.send_queue,
        it.recv_queue,
        it.credits,
        it.posted,
        it.send_size,
        it.recv_size,
        it.sent,
        it.received,
        it.memory,
        u8::from(it.is_orphan),
        it.last_drop.unwrap_or("none"),
        connection.netns().inode()
    )
}

/// The id that `text` names, or `None` for all.
fn parse_choice(text: &str) -> Result<Option<u64>> {
    match text.trim_ascii() {
        "all" => Ok(None),
        id => id.parse().map(Some).map_err(|_| EINVAL),
    }
}

fn reset(host: &Ref<Host>, text: &str) -> Result {
    admin::reset(host, &NetNs::current().ok_or(ESRCH)?, parse_choice(text)?)
}

fn return_to_tcp(host: &Ref<Host>, text: &str) -> Result {
    admin::return_to_tcp(host, &NetNs::current().ok_or(ESRCH)?, parse_choice(text)?)
}
