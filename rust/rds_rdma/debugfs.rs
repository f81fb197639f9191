// SPDX-License-Identifier: GPL-2.0

//! The files `connections` and `reset` under `rds_rdma` in debugfs.

use crate::reason::Cause;
use crate::{Handle, Path};
use core::fmt::{self, Formatter};
use core::net::IpAddr;
use kernel::prelude::*;
use kernel::sync::SetOnce;
use kernel_ext::debugfs::{Directory, File};
use rds::State;
use rds_proto::handshake::Lane;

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
    paths(transport)
        .map_err(|_| fmt::Error)?
        .iter()
        .try_for_each(|path| describe(path, f))
}

fn describe(path: &Path, f: &mut Formatter<'_>) -> fmt::Result {
    let state = match path.state() {
        State::Up => "up",
        State::Connecting => "connecting",
        State::Down | State::Closing => "down",
    };
    write!(
        f,
        "local={} remote={} tos={} state={state}",
        path.local().ip,
        path.remote().ip,
        path.tos()
    )?;
    let record = *path.record.lock();
    match path.sender.lock().as_ref().map(|sender| sender.queue()) {
        Some(queue) => write!(
            f,
            " device={} send_ring={}/{}",
            queue.device().name(),
            queue.held(),
            queue.capacity()
        )?,
        None => f.write_str(" device=none send_ring=0/0")?,
    }
    let receiving = path.receiver.lock().as_ref().map(|receiver| {
        (
            receiver.queue().held(),
            receiver.queue().capacity(),
            receiver.memory(),
        )
    });
    let (posted, capacity, memory) = receiving.unwrap_or_default();
    write!(
        f,
        " recv_ring={posted}/{capacity} memory={}",
        memory + path.unread.get() + path.pongs.memory()
    )?;
    match record.link {
        Some(link) => {
            let (version, terms) = (link.terms.version, link.terms);
            write!(
                f,
                " qp={} version={}.{}",
                link.queue_pair, version.0, version.1
            )?;
            write!(
                f,
                " features={:?} fragment={}",
                terms.features, terms.fragment
            )?;
            match path.credits.balance() {
                balance if balance.is_limited() => write!(f, " credits={}", balance.send())?,
                _ => f.write_str(" credits=unlimited")?,
            }
        }
        None => f.write_str(" qp=0 version=none features=none fragment=0 credits=0")?,
    }
    let (reason, age) = record.last_drop.map_or(("none", 0), |(reason, time)| {
        (reason.name(), time.elapsed().as_millis())
    });
    writeln!(
        f,
        " drops={} last_drop={reason} last_drop_age_ms={age}",
        record.drops
    )
}

/// The lane that an order names, or `None` for all.
fn parse_order(text: &str) -> Result<Option<Lane>> {
    let address = |word: &str| {
        word.parse()
            .map(|ip: IpAddr| ip.to_canonical())
            .map_err(|_| EINVAL)
    };
    let mut words = text.split_ascii_whitespace();
    match [(); 4].map(|()| words.next()) {
        [Some("all"), None, ..] => Ok(None),
        [Some(local), Some(remote), Some(tos), None] => Ok(Some(Lane {
            local: address(local)?,
            remote: address(remote)?,
            tos: tos.parse().map_err(|_| EINVAL)?,
        })),
        _ => Err(EINVAL),
    }
}

fn reset(transport: &SetOnce<Handle>, text: &str) -> Result {
    let lane = parse_order(text)?;
    let mut named = paths(transport)?;
    named.retain(|path| lane.is_none_or(|lane| lane == crate::link::lane(path)));
    // All are marked first, so that none takes its other half's farewell for the reason.
    for path in &named {
        path.note_failure(Cause::Reset.into());
    }
    named.iter().for_each(Path::wake_and_wait);
    match lane.is_some() && named.is_empty() {
        true => Err(ENOENT),
        false => Ok(()),
    }
}
