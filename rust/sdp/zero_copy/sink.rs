// SPDX-License-Identifier: GPL-2.0

//! The end that reads the peer's memory.

use super::{await_peer, Deadline, Probe, MOST_LEN};
use crate::connection::{Connection, State};
use crate::counters::Counter;
use crate::link::{Link, Payload, Tag};
use kernel::iov::IovIterDest;
use kernel::types::ScopeGuard;
use kernel_ext::memory::Either;
use kernel_ext::pinned::PinnedPages;
use rdma_ulp::{Direction, Local, RdmaRw, RemoteAddr};
use sdp_proto::frame::Advert;
use socket::{events, Socket};

/// An offer that is no older shows by itself that the peer is alive.
const FRESH_US: i64 = 1000;

impl State {
    /// Has what the peer offers sent as data.
    pub(crate) fn decline_offer(&mut self, connection: &Connection) {
        self.link
            .iter_mut()
            .for_each(|link| link.talk.sink.decline());
        self.pump(connection);
    }
}

/// A read of the peer's memory into a reader's.
pub(crate) enum Fetch {
    Idle,
    Wanted(RdmaRw<Payload>),
    Underway,
    Succeeded,
}

impl Fetch {
    /// Stages it, if it waits for that. The queue has room.
    #[inline]
    pub(crate) fn stage(&mut self, link: &mut Link) -> bool {
        if !matches!(self, Self::Wanted(_)) {
            return false;
        }
        let wanted = core::mem::replace(self, Self::Underway);
        if let (Self::Wanted(transfer), Some(room)) = (wanted, link.queues.send.room()) {
            room.rdma_rw(transfer, Some(Tag::Fetch));
        }
        true
    }

    pub(crate) fn is_underway(&self) -> bool {
        matches!(self, Self::Wanted(_) | Self::Underway)
    }

    pub(crate) fn finish(&mut self) {
        *self = Self::Succeeded;
    }

    /// Ends it, once its link is gone.
    pub(crate) fn write_off(&mut self) {
        if !matches!(self, Self::Succeeded) {
            *self = Self::Idle;
        }
    }
}

fn fetch(
    connection: &Connection,
    socket: &Socket,
    to: &mut IovIterDest<'_>,
    probe: &Probe,
    deadline: Deadline,
) -> usize {
    let offered = |state: &State| state.link.as_ref()?.talk.sink.offered();
    let most = offered(&connection.state.lock()).map_or(0, |rest| MOST_LEN.min(rest.len as usize));
    // Our own hold is the last, so that the pages are unpinned before the call returns.
    let memory = PinnedPages::of_dest(to, most, &connection.host.drop_queue);
    let is_alive = || probe.is_answered(connection, socket, |state| !state.has_offer());
    let memory = memory.map(|pages| ScopeGuard::new_with_data(pages, PinnedPages::unpin));
    let memory = memory.ok().filter(|_| is_alive());
    let mut state = connection.state.lock();
    // While the pages were being pinned, data or another advert may have taken that one's place.
    let is_next = state.has_offer() && state.inbox.unread() == 0;
    let Some(link) = state.link.as_mut().filter(|_| is_next) else {
        return 0;
    };
    let begun = memory.as_ref().and_then(|memory| {
        Some((
            link.talk.sink.begin_read(memory.bytes() as u32)?,
            PinnedPages::clone(memory),
        ))
    });
    let Some((Advert { len, key, address }, pages)) = begun else {
        state.decline_offer(connection);
        return 0;
    };
    let len = len as usize;
    state.fetch = Fetch::Wanted(RdmaRw {
        direction: Direction::Read,
        local: Local::Memory(Either::Right(pages)),
        remote: RemoteAddr {
            rkey: key,
            addr: address,
        },
        len,
    });
    state.pump(connection);
    drop(state);
    await_peer(connection, socket, deadline, |state| {
        !state.fetch.is_underway()
    });
    match core::mem::replace(&mut connection.state.lock().fetch, Fetch::Idle) {
        Fetch::Succeeded => {}
        _ => return 0,
    }
    connection.host.stats.add(Counter::BytesFetched, len);
    to.advance(len);
    len
}

/// Reads what the peer offers into `to`. Returns how many bytes, or 0 if they will come as data or
/// not at all. The caller is the connection's one reader.
pub(crate) fn read(
    connection: &Connection,
    socket: &Socket,
    to: &mut IovIterDest<'_>,
    deadline: Deadline,
) -> usize {
    let mut state = connection.state.lock();
    if !state.read_turn.begin_long() {
        state.decline_offer(connection);
        return 0;
    }
    let is_stale = |link: &Link| link.offered_at.elapsed().as_micros_ceil() > FRESH_US;
    let needs_probe = state.link.as_deref().is_some_and(is_stale);
    let probe = Probe::send(&mut state, connection, needs_probe);
    drop(state);
    let len = fetch(connection, socket, to, &probe, deadline);
    let mut state = connection.state.lock();
    if state.read_turn.is_contended() {
        state.wake(events::READABLE);
    }
    state.read_turn.end_long();
    len
}
