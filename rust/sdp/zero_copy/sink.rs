// SPDX-License-Identifier: GPL-2.0

//! The reader's side: an RDMA read of the buffer that the peer's SrcAvail advertises.

use super::wait::{await_peer, Deadline, LivenessCheck, MAX_LEN, MIN_LEN};
use crate::connection::Connection;
use crate::tx_queue::WrMemory;
use kernel::iov::IovIterDest;
use kernel::types::ScopeGuard;
use kernel_ext::pinned::PinnedPages;
use rdma_ulp::{Direction, Local, RdmaRw, RemoteAddr};
use sdp_proto::frame::SrcAvail;
use sdp_proto::Counter;
use socket::{events, Flags, Socket, Timeout};

/// Whether a call can wait for the peer's memory to be read into its own.
pub(crate) fn suits(flags: Flags, len: usize, timeout: Timeout) -> bool {
    !(flags.dont_wait() || flags.peek() || flags.discard())
        && len >= MIN_LEN
        && Deadline::after(timeout).is_distant()
}

/// Returns how many bytes it has read, if any.
fn rdma_read(
    connection: &Connection,
    socket: &Socket,
    to: &mut IovIterDest<'_>,
    liveness: &LivenessCheck,
    deadline: Deadline,
) -> Option<usize> {
    let offered = connection.lock().engine.offered()?.len as usize;
    let pinned = PinnedPages::of_dest(to, offered.min(MAX_LEN), connection.shared().drop_queue());
    // Ours is the last hold, so the pages are unpinned before the call returns.
    let pinned = pinned.map(|pages| ScopeGuard::new_with_data(pages, PinnedPages::unpin));
    let may_read =
        pinned.is_ok() && liveness.wait(connection, socket, |state| !state.has_src_avail());

    let mut guard = connection.lock();
    let state = &mut *guard;
    // While the pages were being pinned, data may have taken the place of that SrcAvail.
    if !state.has_src_avail() || state.sock.recv_buf.unread() != 0 {
        return None;
    }
    let started = match &pinned {
        Ok(pages) if may_read => {
            let make_wr = |part: SrcAvail| RdmaRw {
                direction: Direction::Read,
                local: Local::Memory(WrMemory::ReaderPages(PinnedPages::clone(pages))),
                remote: RemoteAddr {
                    rkey: part.rkey,
                    addr: part.va,
                },
                len: part.len as usize,
            };
            state
                .engine
                .start_rdma_read(&mut state.sock, pages.bytes() as u32, make_wr)
        }
        _ => None,
    };
    let Some(len) = started else {
        state.decline_src_avail();
        return None;
    };
    drop(guard);

    await_peer(connection, socket, deadline, |state| {
        !state.engine.is_rdma_read_pending()
    });
    let state = &mut *connection.lock();
    if !state.engine.finish_rdma_read(&state.sock) {
        return None;
    }
    connection.stats().add(Counter::RxZeroCopyBytes, len);
    to.advance(len);
    Some(len)
}

/// Reads what the peer advertises into `to`. Returns how many bytes, or 0 if they will come as Data
/// or not at all. The caller is the connection's one reader.
pub(crate) fn read(
    connection: &Connection,
    socket: &Socket,
    to: &mut IovIterDest<'_>,
    deadline: Deadline,
) -> usize {
    let mut state = connection.lock();
    if !state.sock.read_turn.begin_long() {
        state.decline_src_avail();
        return 0;
    }
    let needs_probe = !state.sock.is_source_alive();
    let liveness = LivenessCheck::start(&mut state, needs_probe);
    drop(state);
    let len = rdma_read(connection, socket, to, &liveness, deadline);
    let sock = &mut connection.lock().sock;
    if sock.read_turn.is_contended() {
        sock.waiters.wake(events::READABLE);
        sock.waiters.wake_tcp_worker();
    }
    sock.read_turn.end_long();
    len.unwrap_or(0)
}
