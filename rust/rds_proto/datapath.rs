// SPDX-License-Identifier: GPL-2.0

//! The entry points of the data path. Each runs [`Tx`] or [`Rx`] under its lock, and then calls the
//! RDS core with no lock held.
//!
//! The two locks are never held together. The names follow `struct rds_transport`.

use crate::handshake::Negotiated;
use crate::host::{Host, Stat};
use crate::rx::io::{Delivery, RecvQueue, RxHost};
use crate::rx::{RecvBatch, Rx, RETRY_MS};
use crate::shared::Work;
use crate::tx::io::{Position, SendQueue, TxHost};
use crate::tx::Tx;
use core::ops::DerefMut;
use portable::poll::Next;

/// One connection: its two engines while it has a QP, and the calls into the core that need the
/// locks to be free.
pub trait Connection: TxHost<Self::SendQueue> + RxHost<Self::RecvQueue> {
    /// The send queue of its QP.
    type SendQueue: SendQueue;
    /// The receive queue of its QP.
    type RecvQueue: RecvQueue;
    /// What owns the sending side.
    type BoxedTx: DerefMut<Target = Tx<Self::SendQueue>>;
    /// What owns the receiving side.
    type BoxedRx: DerefMut<Target = Rx<Self::RecvQueue>>;

    /// Locks the sending side.
    fn lock_tx(&self) -> impl DerefMut<Target = Option<Self::BoxedTx>>;
    /// Locks the receiving side.
    fn lock_rx(&self) -> impl DerefMut<Target = Option<Self::BoxedRx>>;
    /// Has the core free the messages up to number `ack`, and those that need no ack.
    fn drop_acked(&self, ack: u64);
    /// Runs the core's send loop. Returns `false` if that is busy, or has more to do.
    fn try_send_xmit(&self) -> bool;
    /// Runs the core's send loop once it is free. It may sleep.
    fn send_xmit(&self);
}

type Message<C> = <<C as Connection>::SendQueue as SendQueue>::Message;
type Cursor<C> = <<C as Connection>::SendQueue as SendQueue>::Cursor;

/// Why the core must stop sending.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stopped {
    /// The connection has no QP.
    NoQp,
    /// Nothing can go now. The core will be restarted.
    Busy,
}

/// The connection has no QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct NoQp;

/// How many receive buffers are posted.
pub(crate) fn posted(conn: &impl Connection) -> usize {
    conn.lock_rx().as_ref().map_or(0, |rx| rx.queue().posted())
}

/// Whether it has a QP on which it may send. On iWARP an accepted one must first receive.
pub(crate) fn is_open(conn: &impl Connection) -> bool {
    conn.lock_tx().as_ref().is_some_and(|tx| tx.is_open())
}

/// Sets both sides up for what was negotiated, before the pollers start. The peer has been told of
/// every buffer that is posted.
pub(crate) fn configure(conn: &impl Connection, negotiated: &Negotiated) -> Result<(), NoQp> {
    let credits = conn.shared().credits();
    credits.reset(negotiated, posted(conn) as u16);
    (conn.lock_tx().as_mut().ok_or(NoQp)?).configure(negotiated, conn.incarnation());
    (conn.lock_rx().as_mut().ok_or(NoQp)?).configure(negotiated);
    Ok(())
}

/// Starts to send, now that the connection is established. With `must_send_first`, the peer waits
/// for a frame from this end. The QP sends a packet again after `ack_timeout_ms`.
pub fn start(conn: &impl Connection, must_send_first: bool, ack_timeout_ms: u32) {
    resume(conn, |tx| tx.start(must_send_first, ack_timeout_ms));
}

/// Takes a message's header, if `position` is at its start, and as much payload as can go now.
/// Returns how much payload.
#[inline]
pub fn xmit<C: Connection>(
    conn: &C,
    message: &Message<C>,
    position: Position<Cursor<C>>,
) -> Result<usize, Stopped> {
    let mut guard = conn.lock_tx();
    let tx = guard.as_mut().ok_or(Stopped::NoQp)?;
    tx.xmit(conn, message, position).ok_or(Stopped::Busy)
}

/// Takes all of a message's RDMA and atomic operations, or none.
pub fn xmit_operations<C: Connection>(conn: &C, message: &Message<C>) -> Result<(), Stopped> {
    conn.shared().pending().set(Work::Flush);
    let mut guard = conn.lock_tx();
    let tx = guard.as_mut().ok_or(Stopped::NoQp)?;
    if !tx.xmit_operations(conn, message) {
        return Err(Stopped::Busy);
    }
    Ok(())
}

/// Posts what the core has staged, when it has no more for now.
#[inline]
pub fn xmit_path_complete(conn: &impl Connection) {
    let pending = conn.shared().pending();
    if pending.has(Work::Flush) {
        // Clear the flag under the lock, so that a tick which sees the staged WRs sees it too.
        flush_after(conn, false, |_| pending.clear(Work::Flush));
    }
}

/// Posts the WRs that the MR pool has queued.
pub fn post_mr_wrs(conn: &impl Connection) {
    flush_after(conn, false, |_| ());
}

/// Has the worker get the completion of any unsignaled LOCAL_INV now, and not at its timer. It
/// takes no lock.
pub fn expedite_invalidations(conn: &impl Host) {
    if conn.shared().pending().has(Work::UnsignaledInv) {
        conn.wake();
    }
}

/// Has the worker look again at what can be sent. It takes no lock.
pub fn request_resume(conn: &impl Host) {
    conn.shared().pending().set(Work::Resume);
    conn.wake();
}

/// Runs `event`, posts what can then go, and restarts the core if it was stopped.
#[inline]
fn resume<C: Connection, R>(conn: &C, event: impl FnOnce(&mut Tx<C::SendQueue>) -> R) -> Option<R> {
    flush_after(conn, true, event)
}

#[inline]
fn flush_after<C: Connection, R>(
    conn: &C,
    may_restart: bool,
    event: impl FnOnce(&mut Tx<C::SendQueue>) -> R,
) -> Option<R> {
    let mut guard = conn.lock_tx();
    let tx = guard.as_deref_mut()?;
    let result = event(tx);
    tx.flush(conn);
    let must_restart = may_restart && tx.take_restart(conn);
    let has_finished = tx.take_finished();
    drop(guard);

    if has_finished {
        conn.drop_acked(conn.shared().sequences().peer_ack());
    }
    if must_restart && !conn.try_send_xmit() {
        conn.shared().pending().set(Work::Restart);
        conn.wake();
    }
    Some(result)
}

/// One batch of the send poller.
#[inline]
pub fn poll_send(conn: &impl Connection) -> Next {
    resume(conn, |tx| tx.poll(conn)).unwrap_or(Next::Stop)
}

/// One batch of the receive poller.
#[inline]
pub fn poll_recv(conn: &impl Connection) -> Next {
    let mut guard = conn.lock_rx();
    let Some(rx) = guard.as_deref_mut() else {
        return Next::Stop;
    };
    // A tick that sees the batch's credits sees this too, as their update is fully ordered.
    conn.shared().pending().set(Work::Poll);
    let mut batch = RecvBatch::new(conn.new_delivery());
    let next = rx.poll(conn, &mut batch);
    drop(guard);

    if batch.acks.heard {
        deliver(conn, &mut batch);
        resume(conn, |tx| tx.apply_acks(conn, &batch.acks));
    }
    conn.shared().pending().clear(Work::Poll);
    next
}

/// Frees what the peer has acknowledged, and delivers what it has sent.
#[inline(always)]
fn deliver<C: Connection>(conn: &C, batch: &mut RecvBatch<impl Delivery<C::RecvQueue>>) {
    if conn.shared().sequences().acknowledged(batch.acks.peer_ack) {
        conn.drop_acked(batch.acks.peer_ack);
    }
    if batch.messages != 0 {
        conn.count(Stat::MessagesReceived, batch.messages);
        if batch.acks.ack_required {
            conn.count(Stat::AcksRequired, 1);
        }
    }
    batch.delivery.deliver();
}

/// Makes the pollers post nothing from now on. A QP that is being closed still delivers what has
/// arrived, since the peer may take its own completion as proof of delivery.
pub fn quiesce(conn: &impl Connection) {
    if let Some(tx) = conn.lock_tx().as_mut() {
        tx.quiesce();
    }
    if let Some(rx) = conn.lock_rx().as_mut() {
        rx.quiesce();
    }
}

/// Delivers the frames that a stopped QP has kept for lack of memory, and those behind them.
/// `sleep` waits for so many milliseconds. Returns `false` if it has given up, after a whole second
/// in which nothing found memory.
#[must_use]
pub fn deliver_kept_frames(conn: &impl Connection, mut sleep: impl FnMut(u32)) -> bool {
    let progress = || conn.lock_rx().as_ref()?.retry_progress();
    while let Some(before) = progress() {
        let has_advanced = (0..1000 / RETRY_MS).any(|_| {
            sleep(RETRY_MS);
            while poll_recv(conn) == Next::Again {}
            progress() != Some(before)
        });
        if !has_advanced {
            return false;
        }
    }
    true
}

/// How many receive buffers the worker is to allocate, and for what fragment size.
///
/// It names none unless a refill has been [requested](crate::rx::request_refill). A worker that
/// refilled whenever it ran would hide a lost wake-up.
pub fn missing_buffers(conn: &impl Connection) -> Option<(usize, usize)> {
    let pending = conn.shared().pending();
    if !pending.test_and_clear(Work::Refill) || conn.has_failed() {
        return None;
    }
    let has_posted = conn.lock_rx().as_mut()?.post_spares(conn);
    if has_posted {
        resume(conn, |_| ());
    }
    let (count, fragment) = conn.lock_rx().as_mut()?.missing_buffers(conn);
    if count == 0 {
        return None;
    }
    // The request stands until nothing is missing, so it outlasts a failed allocation.
    pending.set(Work::Refill);
    Some((count, fragment))
}

/// Posts and grants buffers that the worker has allocated. `add` makes spares of them, and returns
/// how many.
pub fn add_buffers<C: Connection>(conn: &C, add: impl FnOnce(&mut C::RecvQueue) -> usize) {
    if let Some(rx) = conn.lock_rx().as_mut() {
        rx.add_buffers(conn, add);
    }
    resume(conn, |_| ());
}

/// Does what other contexts have left to the connection's worker. It may sleep.
pub(crate) fn work(conn: &impl Connection) {
    let pending = conn.shared().pending();
    if pending.test_and_clear(Work::UnsignaledInv) {
        resume(conn, Tx::signal_invalidations);
    }
    if pending.test_and_clear(Work::Resume) {
        resume(conn, |_| ());
    }
    if pending.test_and_clear(Work::RetryRecv) {
        if let Some(rx) = conn.lock_rx().as_ref() {
            rx.queue().schedule_poller();
        }
    }
    if pending.test_and_clear(Work::Restart) {
        conn.send_xmit();
    }
}

/// Resizes the receive window, sends late acks and runs the watchdog. It runs on the connection's
/// workqueue, every [`TICK_MS`](crate::watchdog::TICK_MS) until it finds the connection idle. The
/// next frame in either direction starts it again.
pub(crate) fn tick(conn: &impl Connection) {
    let rx = conn.lock_rx().as_mut().map(|rx| rx.tick(conn));
    resume(conn, |tx| tx.tick(conn, rx.unwrap_or_default()));
}

/// Whether it needs no tick.
pub fn is_idle(conn: &impl Connection) -> bool {
    conn.lock_tx().as_ref().is_some_and(|tx| tx.is_idle())
}

/// Probes the peer, if the connection is idle. Returns whether it has. The caller must then ask
/// [`heartbeat_is_answered`] after [`HEARTBEAT_MS`](crate::watchdog::HEARTBEAT_MS).
pub fn send_heartbeat(conn: &impl Connection) -> bool {
    (conn.lock_tx().as_mut()).is_some_and(|tx| tx.send_heartbeat(conn))
}

/// If not, the caller must call [`suspect_peer`] for every connection to that peer.
pub fn heartbeat_is_answered(conn: &impl Connection) -> bool {
    (conn.lock_tx().as_ref()).is_some_and(|tx| tx.heartbeat_is_answered())
}

/// Has an idle connection probe its peer, and drop if no answer comes.
pub fn suspect_peer(conn: &impl Connection) {
    if let Some(tx) = conn.lock_tx().as_mut() {
        tx.suspect_peer(conn);
    }
}
