// SPDX-License-Identifier: GPL-2.0

//! The files `connections` and `reset` under `rds_rdma` in debugfs.

use crate::conn::Conn;
use crate::data_path::{DataPath, DataTransport};
use crate::link::LinkTransport;
use crate::reason::Cause;
use crate::status::QpSummary;
use crate::transport::{Handle, Path, Rdma};
use core::fmt::{self, Formatter};
use core::net::IpAddr;
use kernel::prelude::*;
use kernel::sync::SetOnce;
use kernel_ext::debugfs::{Directory, File};
use rds::State;
use rds_proto::handshake::ConnKey;
use rds_proto::private_data::Version;
use rds_proto::rx::io::RecvQueue;

pub(crate) struct Files(Directory<SetOnce<Handle>>);

impl Files {
    /// They show no connection until [`Files::show`].
    pub(crate) fn new() -> Result<Self> {
        let files = [
            File::read_only(c"connections", list),
            File::write_only(c"reset", reset),
        ];
        Directory::new(c"rds_rdma", SetOnce::new(), files).map(Self)
    }

    pub(crate) fn show(&self, transport: Handle) {
        self.0.populate(transport);
    }
}

fn paths(transport: &SetOnce<Handle>) -> Result<KVVec<Path>> {
    transport.as_ref().map_or(Ok(KVVec::new()), Handle::paths)
}

fn list(transport: &SetOnce<Handle>, f: &mut Formatter<'_>) -> fmt::Result {
    for path in &paths(transport).map_err(|_| fmt::Error)? {
        describe(path, f)?;
    }
    Ok(())
}

fn describe(path: &Path, f: &mut Formatter<'_>) -> fmt::Result {
    let ConnKey { local, remote, tos } = Conn(path).key();
    let state = match path.state() {
        State::Up => "up",
        State::Connecting => "connecting",
        State::Down | State::Closing => "down",
    };
    write!(f, "local={local} remote={remote} tos={tos} state={state}")?;

    let status = Rdma::status(path).get();
    describe_queues(Rdma::data_path(path), f)?;
    match status.qp {
        Some(qp) => describe_qp(Rdma::data_path(path), &qp, f)?,
        None => f.write_str(" qp=0 version=none features=none fragment=0 credits=0")?,
    }

    write!(f, " drops={}", status.drops)?;
    match status.last_drop {
        Some((reason, time)) => {
            let age = time.elapsed().as_millis();
            writeln!(f, " last_drop={} last_drop_age_ms={age}", reason.name())
        }
        None => writeln!(f, " last_drop=none last_drop_age_ms=0"),
    }
}

fn describe_queues(data_path: &DataPath, f: &mut Formatter<'_>) -> fmt::Result {
    match data_path.lock_tx().as_ref() {
        Some(tx) => {
            let queue = tx.queue().raw();
            write!(f, " device={}", queue.device().name())?;
            write!(f, " send_ring={}/{}", queue.held(), queue.capacity())?;
        }
        None => f.write_str(" device=none send_ring=0/0")?,
    }
    let mut memory = data_path.unread() + data_path.pongs().memory();
    match data_path.lock_rx().as_ref() {
        Some(rx) => {
            let queue = rx.queue();
            memory += rx.memory();
            write!(f, " recv_ring={}/{}", queue.posted(), queue.capacity())?;
        }
        None => f.write_str(" recv_ring=0/0")?,
    }
    write!(f, " memory={memory}")
}

fn describe_qp(data_path: &DataPath, qp: &QpSummary, f: &mut Formatter<'_>) -> fmt::Result {
    let Version(major, minor) = qp.negotiated.version;
    write!(f, " qp={} version={major}.{minor}", qp.qp_num)?;
    write!(f, " features={:?}", qp.negotiated.features)?;
    write!(f, " fragment={}", qp.negotiated.fragment)?;
    let balance = data_path.shared().credits().balance();
    if balance.is_limited() {
        write!(f, " credits={}", balance.send())
    } else {
        f.write_str(" credits=unlimited")
    }
}

/// Parses `LOCAL REMOTE TOS`, or `all`, which gives `None`.
fn parse_reset(text: &str) -> Result<Option<ConnKey>> {
    let address = |word: &str| match word.parse::<IpAddr>() {
        Ok(ip) => Ok(ip.to_canonical()),
        Err(_) => Err(EINVAL),
    };
    let mut words = text.split_ascii_whitespace();
    match (words.next(), words.next(), words.next(), words.next()) {
        (Some("all"), None, ..) => Ok(None),
        (Some(local), Some(remote), Some(tos), None) => Ok(Some(ConnKey {
            local: address(local)?,
            remote: address(remote)?,
            tos: tos.parse().map_err(|_| EINVAL)?,
        })),
        _ => Err(EINVAL),
    }
}

fn reset(transport: &SetOnce<Handle>, text: &str) -> Result {
    let key = parse_reset(text)?;
    let mut named = paths(transport)?;
    if let Some(key) = key {
        named.retain(|path| Conn(path).key() == key);
        if named.is_empty() {
            return Err(ENOENT);
        }
    }
    // Mark all before waking any. Otherwise one half of a loopback connection would report the
    // other half's disconnect as its reason.
    for path in &named {
        Rdma::data_path(path).failure().note(Cause::Reset.into());
    }
    for path in &named {
        path.wake_and_wait();
    }
    Ok(())
}
