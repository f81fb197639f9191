// SPDX-License-Identifier: GPL-2.0

//! What programs and operators are told of a TCP connection, and what an operator can do to it.

use super::control::Life;
use super::{offers, TcpEnd};
use core::fmt::{self, Formatter};
use kernel::prelude::*;
use kernel_ext::netns::NetNs;
use sdp_proto::stay::Stay;
use sdp_proto::ways::{Bytes, Inbound, Outbound};
use socket::tcp::Attachment;

/// The length of `struct sdp_status`, which ends with the reason as a C string.
const STATUS_LEN: usize = 56;

#[derive(Default)]
pub(crate) struct Status {
    pub(crate) id: u64,
    pub(crate) by_rdma: Bytes<u64>,
    pub(crate) moves: u32,
    pub(crate) returns: u32,
    pub(crate) is_sending: bool,
    pub(crate) is_receiving: bool,
    /// `None` while it has an RDMA connection.
    pub(crate) why: Option<Stay>,
}

impl Status {
    pub(crate) fn of(end: &TcpEnd) -> Self {
        let control = end.lock_control();
        let history = &control.history;
        let mut status = Self {
            id: end.mover().map_or(0, |mover| mover.connection().id()),
            by_rdma: history.by_rdma,
            moves: history.moves,
            returns: history.moves,
            why: Some(if control.is_barred {
                Stay::Rule
            } else {
                history.why
            }),
            ..Self::default()
        };
        let (Some(mover), Some(_)) = (end.mover(), history.attempt) else {
            return status;
        };
        let state = mover.connection().lock();
        let engine = &state.engine;
        status.by_rdma.sent += engine.bytes_by_rdma().sent;
        status.by_rdma.received += engine.bytes_by_rdma().received;
        status.moves += u32::from(engine.has_moved());
        status.is_sending = engine.outbound() == Outbound::Rdma;
        status.is_receiving = engine.inbound() == Inbound::Rdma;
        if !engine.wants_link() {
            status.returns = status.moves;
            status.why = Some(offers::verdict(&state));
        } else if engine.has_moved() {
            status.why = None;
        }
        status
    }

    fn why(&self) -> &'static str {
        self.why.map_or("none", Stay::name)
    }

    pub(super) fn encode(&self) -> [u8; STATUS_LEN] {
        let fields: [&[u8]; 6] = [
            &self.by_rdma.sent.to_ne_bytes(),
            &self.by_rdma.received.to_ne_bytes(),
            &self.moves.to_ne_bytes(),
            &self.returns.to_ne_bytes(),
            &[self.is_sending.into(), self.is_receiving.into()],
            self.why().as_bytes(),
        ];
        let mut bytes = fields.into_iter().flatten().copied();
        core::array::from_fn(|_| bytes.next().unwrap_or(0))
    }
}

/// Writes a line for each connection of a namespace.
pub(crate) fn list(netns: &NetNs, f: &mut Formatter<'_>) -> fmt::Result {
    let way = |is_rdma| if is_rdma { "rdma" } else { "tcp" };
    for (end, sock) in Attachment::<TcpEnd>::all(netns) {
        let [local, remote] = sock.addresses();
        let status = Status::of(&end);
        writeln!(
            f,
            "local={local} remote={remote} id={} way={} why={} sending={} receiving={} moves={} \
             returns={} sent={} received={} netns={}",
            status.id,
            way(status.why.is_none()),
            status.why(),
            way(status.is_sending),
            way(status.is_receiving),
            status.moves,
            status.returns,
            status.by_rdma.sent,
            status.by_rdma.received,
            netns.inode()
        )?;
    }
    Ok(())
}

/// Resets the connection of that id, or all, if it has an RDMA connection, is making one, or is
/// closed and still coming back from one. Returns whether there was any.
pub(crate) fn reset(netns: &NetNs, id: Option<u64>) -> bool {
    let mut has_found = false;
    for (end, sock) in Attachment::<TcpEnd>::all(netns) {
        let Some(connection) = end.mover().map(|mover| mover.connection()) else {
            continue;
        };
        let is_lingering = matches!(end.lock_control().life, Life::Lingering { .. });
        let is_away = is_lingering || connection.lock().engine.wants_link();
        if is_away && id.is_none_or(|id| id == connection.id()) {
            // First, so that the counters and the log give this reason.
            connection.lock().abort(sdp_proto::reason::Cause::Reset);
            sock.abort(ECONNABORTED);
            has_found = true;
        }
    }
    has_found
}
