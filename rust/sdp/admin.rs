// SPDX-License-Identifier: GPL-2.0

//! What the administrator of a network namespace can do to its connections.
//!
//! Each call is for the connection of one `id`, and fails with `ENOENT` if there is none, or for all.

use crate::connection::{Connection, State};
use crate::host::Host;
use crate::tcp;
use kernel::prelude::*;
use kernel_ext::netns::NetNs;
use sdp_proto::reason::Cause;
use sdp_proto::stay::Stay;

/// Nobody can enter a deleted namespace, so the first one answers for the connections that it has left.
pub(crate) fn is_visible(connection: &Connection, from: &NetNs) -> bool {
    connection.netns() == from || from.is_init() && !connection.netns().is_active()
}

/// `act` says whether it was for that connection.
fn apply(host: &Host, netns: &NetNs, id: Option<u64>, act: impl Fn(&mut State) -> bool) -> Result {
    let mut has_found = false;
    host.connections().try_for_each(|connection| -> Result {
        if is_visible(connection, netns) && id.is_none_or(|id| id == connection.id()) {
            has_found |= act(&mut connection.lock());
        }
        Ok(())
    })?;
    if !has_found && id.is_some() {
        return Err(ENOENT);
    }
    Ok(())
}

/// Aborts connections, and the TCP connections that they carry.
pub(crate) fn reset(host: &Host, netns: &NetNs, id: Option<u64>) -> Result {
    let has_reset_tcp = tcp::status::reset(netns, id);
    let aborted = apply(host, netns, id, |state| {
        state.abort(Cause::Reset);
        true
    });
    if has_reset_tcp {
        return Ok(());
    }
    aborted
}

pub(crate) fn return_to_tcp(host: &Host, netns: &NetNs, id: Option<u64>) -> Result {
    apply(host, netns, id, |State { engine, sock, .. }| {
        if engine.is_for_tcp() {
            engine.return_to_tcp(sock, Stay::Operator);
        }
        engine.is_for_tcp()
    })
}
