// SPDX-License-Identifier: GPL-2.0

//! The writer's side: pins its pages, has them advertised by SrcAvail, and waits for the sink.

use super::wait::{await_peer, Deadline, LivenessCheck, MAX_LEN, MIN_LEN};
use crate::connection::{Connection, State};
use crate::send_buf::Segment;
use kernel::iov::IovIterSource;
use kernel::page::PAGE_SIZE;
use kernel::prelude::*;
use kernel::time::{delay::fsleep, Delta, Msecs};
use kernel::types::ScopeGuard;
use kernel_ext::bytes::LARGE_CHUNK;
use kernel_ext::chunk::Chunk;
use kernel_ext::memory::Cursor;
use kernel_ext::pinned::PinnedPages;
use rdma_ulp::{Access, Device, FastRegMr};
use sdp_proto::frame::SrcAvail;
use sdp_proto::src_avail::{Offer, ZcopyBackoff, INLINE_LEN};
use sdp_proto::timers::ALLOCATION_RETRY;
use sdp_proto::Counter;
use socket::{Patience, Socket, Timeout};

/// Whether a write of `len` bytes reaches `zero_copy_threshold`, where 0 means never.
#[inline]
pub(crate) fn is_large(connection: &Connection, len: usize) -> bool {
    len >= MIN_LEN && (1..=len).contains(&connection.settings().zero_copy_threshold.get())
}

/// The pages that our MRs can map: enough for [`MAX_LEN`] bytes at any alignment.
fn mr_pages(device: &Device) -> usize {
    device
        .attr()
        .max_fast_reg_page_list_len
        .min(MAX_LEN / PAGE_SIZE + 1)
}

fn new_mr(device: &Device) -> Result<FastRegMr> {
    // A driver keeps an MR's page list in contiguous memory, and would call the OOM killer to get
    // it. So first see, by an allocation that may fail, that such memory is at hand.
    drop(Chunk::with_capacity(LARGE_CHUNK, GFP_KERNEL)?);
    FastRegMr::new(device, mr_pages(device))
}

/// Maps `pages` to an MR with a fresh rkey.
fn prepare_offer(connection: &Connection, pages: &PinnedPages) -> Result<Offer<FastRegMr>> {
    let len = pages.bytes();
    let mut inline = [0; INLINE_LEN];
    if len < MIN_LEN || !Cursor::default().read(pages, &mut inline) {
        return Err(EINVAL);
    }
    let mut state = connection.lock();
    let device = state
        .engine
        .link()
        .ok_or(EPIPE)?
        .send_queue()
        .device()
        .clone();
    let kept = state.engine.take_mr();
    drop(state);
    let mut mr = match kept {
        Some(mut mr) => mr.inc_rkey().map(|()| mr)?,
        None => new_mr(&device)?,
    };
    mr.map(pages.clone(), len, Access::Read)?;
    let remote = mr.remote();
    let src_avail = SrcAvail {
        len: len as u32,
        rkey: remote.rkey,
        va: remote.addr,
    };
    Ok(Offer {
        mr,
        src_avail,
        inline,
    })
}

/// Sleeps while the peer keeps reading and nobody else wants to write. Returns whether the SrcAvail
/// has ended by itself.
fn await_reader(connection: &Connection, socket: &Socket, deadline: Deadline) -> bool {
    let mut taken_before = 0;
    loop {
        let limit = connection.settings().zero_copy_wait_ms.get() as Msecs;
        let wait = limit.min(deadline.spare_time());
        let waited = socket.wait(Patience::Interruptible, &mut Timeout::after(wait), || {
            let state = connection.lock();
            !state.engine.is_src_avail_pending() || state.sock.write_turn.is_contended()
        });
        let engine = &connection.lock().engine;
        let taken = engine.src_avail_taken();
        if waited != Err(EAGAIN) || taken < taken_before + MIN_LEN {
            return !engine.is_src_avail_pending();
        }
        taken_before = taken;
    }
}

/// Copies all that was advertised to the send buffer, and returns how much that is. The peer may have
/// given any of it to its program, so none can be left unwritten, however short memory is.
#[cold]
fn keep_for_tcp(connection: &Connection, pages: &PinnedPages) -> usize {
    let len = pages.bytes();
    loop {
        if let Ok(segment) = Segment::copy_of(pages, len) {
            connection.lock().sock.send_buf.push(segment);
            return len;
        }
        fsleep(Delta::from_millis(ALLOCATION_RETRY));
    }
}

/// Has the peer read the next bytes of a write. Returns how many it took, and whether that was all
/// that it was offered.
fn advertise(
    connection: &Connection,
    socket: &Socket,
    from: &mut IovIterSource<'_>,
    liveness: &LivenessCheck,
    deadline: Deadline,
) -> Result<(usize, bool)> {
    let state = connection.lock();
    let max_pages = mr_pages(state.engine.link().ok_or(EPIPE)?.send_queue().device());
    drop(state);
    if max_pages == 0 {
        return Err(EOPNOTSUPP);
    }
    // This can fault for as long as a program likes, so nothing of the device is held yet.
    let max_len = max_pages.saturating_sub(1) * PAGE_SIZE;
    let pages = PinnedPages::of_source(from, max_len, connection.shared().drop_queue())?;
    // Once the MR is unmapped ours is the last hold, so they are unpinned before the call returns.
    let pages = ScopeGuard::new_with_data(pages, PinnedPages::unpin);
    let offer = prepare_offer(connection, &pages)?;

    let started = if liveness.wait(connection, socket, |state| {
        state.sock.write_turn.is_contended()
    }) {
        let state = &mut *connection.lock();
        state.engine.start_src_avail(&mut state.sock, offer)
    } else {
        Err(offer.mr)
    };
    if let Err(mut mr) = started {
        mr.unmap()?;
        return Err(EPIPE);
    }
    if !await_reader(connection, socket, deadline) {
        let mut guard = connection.lock();
        let state = &mut *guard;
        state.engine.cancel_src_avail(&mut state.sock);
        drop(guard);
        await_peer(connection, socket, deadline, |state| {
            !state.engine.is_src_avail_pending()
        });
    }

    let mut state = connection.lock();
    let State { engine, sock, .. } = &mut *state;
    let known = engine.finish_src_avail(sock);
    let mr = engine.take_mr();
    drop(state);
    if let Some(mut mr) = mr {
        if mr.unmap().is_ok() {
            connection.lock().engine.keep_mr(mr);
        }
    }
    let lent = known.unwrap_or(0).saturating_sub(INLINE_LEN);
    connection.stats().add(Counter::TxZeroCopyBytes, lent);
    let taken = known.unwrap_or_else(|| keep_for_tcp(connection, &pages));
    from.advance(taken);
    Ok((taken, taken == pages.bytes()))
}

/// Has the peer read as much of a write as it will. Returns how many bytes that was. The caller is
/// the connection's one writer, and copies the rest.
pub(crate) fn write(
    connection: &Connection,
    socket: &Socket,
    from: &mut IovIterSource<'_>,
    backoff: &mut ZcopyBackoff,
    deadline: Deadline,
) -> usize {
    let mut done = 0;
    while is_large(connection, from.len()) && deadline.is_distant() {
        let mut state = connection.lock();
        if !state.engine.may_advertise() || !state.sock.write_turn.begin_long() {
            break;
        }
        let liveness = LivenessCheck::start(&mut state, done == 0);
        drop(state);
        let advertised = advertise(connection, socket, from, &liveness, deadline);
        let (taken, is_whole) = advertised.unwrap_or((0, false));
        done += taken;
        // These two say nothing of the peer. If they are the program's fault, copying reports them.
        if advertised != Err(EFAULT) && advertised != Err(EINVAL) {
            backoff.record(is_whole);
        }
        let mut state = connection.lock();
        if state.sock.write_turn.is_contended() {
            state.sock.waiters.wake_tcp_worker();
        }
        state.sock.write_turn.end_long();
        state.pump();
        if !is_whole {
            break;
        }
    }
    done
}
