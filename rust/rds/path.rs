// SPDX-License-Identifier: GPL-2.0

//! Wraps `struct rds_connection` and its one `struct rds_conn_path`.
//!
//! C header: `net/rds/rds.h`
//!
//! The core owns the connection, and keeps a pointer to our [`PathData`] as `cp_transport_data`.
//! The registration owns that data, and the transport holds it by [`Path`]s. Its life is:
//!
//! 1. *Allocated*, by `conn_alloc`. If another task has made the same connection first, the core
//!    frees this one at once. So nobody is given a clone yet.
//! 2. *Published*, at its first connect or the peer's first request. The core has kept it.
//! 3. *Closed*, during unloading. It has been shut down, and the transport is called no more.
//! 4. *Freed*, by `conn_free`: after step 1, or once it is closed and every [`Path`] has gone.

use crate::address::Address;
use crate::flags::MessageFlags;
use crate::trace::Tracer;
use crate::traffic::{Backlog, Traffic, TrafficCounter};
use crate::xmit_task::XmitTask;
use core::mem::{offset_of, ManuallyDrop};
use core::ops::Deref;
use kernel::prelude::*;
use kernel::sync::atomic::{Acquire, Atomic, AtomicFlag, Full, Relaxed, Release};
use kernel::sync::lock::Guard;
use kernel::time::{msecs_to_jiffies, Msecs};
use kernel::types::{ForeignOwnable, Opaque};
use kernel_ext::lock::{BhBackend, BhLock};
use kernel_ext::new_bh_lock;
use kernel_ext::once::Once;
use kernel_ext::owner::{Owner, Ref, Uncounted};

/// The part of `struct rds_transport` that makes, connects and ends connections.
///
/// All methods but `conn_alloc` run on the path's ordered workqueue. So they may sleep, and never
/// overlap for one path.
pub trait PathOps: Sized + Send + Sync + 'static {
    /// The transport's part of each connection.
    type Connection: Send + Sync;

    /// Makes that part, without sleeping.
    fn conn_alloc() -> impl PinInit<Self::Connection>;

    /// The path has become [`State::Connecting`].
    fn conn_path_connect(path: &Path<Self>);

    /// The path has been dropped, perhaps without having connected. Nothing may be delivered
    /// afterwards.
    fn conn_path_shutdown(path: &Path<Self>);

    /// The path has come up, or [`Path::queue_recv_work`] was called. After `ENOMEM` it is called
    /// again shortly.
    fn recv_path(path: &Path<Self>) -> Result;

    /// The transport's own work item: [`Path::wake`] was called, the delay of [`Path::wake_after`]
    /// has passed, or the path has become [`State::Down`].
    fn work(path: &Path<Self>);
}

/// The core's view of a connection, its `cp_state`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Idle, or waiting to try again.
    Down,
    /// The transport is connecting it.
    Connecting,
    /// It carries messages.
    Up,
    /// It has been dropped, and is not yet down.
    Closing,
}

/// Names a connection. One that was allocated later has a greater id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PathId(u64);

impl PathId {
    /// Less than that of any connection.
    pub const MIN: Self = Self(0);

    /// The least that is greater.
    pub fn successor(self) -> Self {
        Self(self.0 + 1)
    }

    fn next() -> Self {
        static LAST: Atomic<u64> = Atomic::new(0);
        Self(LAST.fetch_add(1, Relaxed) + 1)
    }
}

/// # Invariants
///
/// - `conn` is a connection of the transport at `transport`, and has one path. It is alive until
///   `freed` is set, and no [`Path`] is in use by then.
/// - `*transport` outlives every [`Path`].
/// - `this` is the [`Uncounted`] handle of the value's owner, in its foreign form.
/// - `work_now` and `work_later` are initialised, run only on the connection's workqueue, and are
///   disabled before `closed` is set.
#[pin_data]
pub(crate) struct PathData<T: PathOps> {
    conn: *mut sys::rds_connection,
    transport: *const T,
    id: PathId,
    this: Atomic<usize>,
    published: AtomicFlag,
    closed: AtomicFlag,
    freed: AtomicFlag,
    #[pin]
    work_now: Opaque<sys::delayed_work>,
    #[pin]
    work_later: Opaque<sys::delayed_work>,
    /// Transports must serialise `rds_recv_incoming()`. This also covers `cp_next_rx_seq`.
    #[pin]
    delivery: BhLock<()>,
    /// How many of its messages are queued on sockets.
    unread: Atomic<usize>,
    /// Written under `delivery`.
    received: TrafficCounter,
    /// Written under `RDS_IN_XMIT`.
    sent: TrafficCounter,
    xmit_task: XmitTask,
    #[pin]
    connection: T::Connection,
}

// SAFETY: The core locks what changes in `*conn` and in the work items, `T` is `Sync`, and
// `T::Connection` is `Send`.
unsafe impl<T: PathOps> Send for PathData<T> {}
// SAFETY: As for `Send`, and `T::Connection` is `Sync`.
unsafe impl<T: PathOps> Sync for PathData<T> {}

impl<T: PathOps> PathData<T> {
    /// It does not sleep.
    ///
    /// # Safety
    ///
    /// The core is calling `conn_alloc` of `transport` for `conn`. The caller follows the life that
    /// the top of this file lists, and drops `transport` only after the result.
    pub(crate) unsafe fn new(conn: *mut sys::rds_connection, transport: &T) -> Result<Owner<Self>> {
        let work = |run: unsafe extern "C" fn(*mut sys::work_struct)| {
            let name = c"rds::work".as_char_ptr();
            let key = kernel::static_lock_class!().as_ptr();
            // SAFETY: `work` is pinned memory for a work item, and `name` and `key` are static.
            Opaque::ffi_init(move |work| unsafe {
                sys::ulp_init_delayed_work(work, Some(run), name, key)
            })
        };
        // INVARIANT: `conn` and `transport` are as our own requirement says. `this` is set below,
        // before anything can queue a work item.
        let data = pin_init!(Self {
            conn,
            transport: core::ptr::from_ref(transport),
            id: PathId::next(),
            this: Atomic::new(0),
            published: AtomicFlag::new(false),
            closed: AtomicFlag::new(false),
            freed: AtomicFlag::new(false),
            work_now <- work(Self::run_now),
            work_later <- work(Self::run_later),
            delivery <- new_bh_lock!((), c"rds::delivery"),
            unread: Atomic::new(0),
            received: TrafficCounter::new(),
            sent: TrafficCounter::new(),
            xmit_task: XmitTask::new(),
            connection <- T::conn_alloc(),
        });
        let owner = Owner::new(data, GFP_ATOMIC)?;
        let this = owner.uncounted().into_foreign();
        owner.this.store(this as usize, Relaxed);
        Ok(owner)
    }

    /// # Safety
    ///
    /// `work` is the `work_now` of a `Self`, and its workqueue is running it.
    unsafe extern "C" fn run_now(work: *mut sys::work_struct) {
        // SAFETY: `work` is at that offset in a `Self`, and is running.
        unsafe { Self::run(work.byte_sub(offset_of!(Self, work_now)).cast()) };
    }

    /// # Safety
    ///
    /// `work` is the `work_later` of a `Self`, and its workqueue is running it.
    unsafe extern "C" fn run_later(work: *mut sys::work_struct) {
        // SAFETY: `work` is at that offset in a `Self`, and is running.
        unsafe { Self::run(work.byte_sub(offset_of!(Self, work_later)).cast()) };
    }

    /// # Safety
    ///
    /// The caller is one of the two work items of `*data`.
    unsafe fn run(data: *const Self) {
        // SAFETY: `*data` is not closed while one of its work items runs, so it and its connection
        // are alive (type invariant).
        let path = unsafe { Path::<T>::from_data((*data).transport_data()) };
        T::work(&path);
    }

    /// What the core is to keep as `cp_transport_data`: its owner's [`Uncounted`] handle.
    pub(crate) fn transport_data(&self) -> *mut c_void {
        self.this.load(Relaxed) as *mut c_void
    }

    pub(crate) fn id(&self) -> PathId {
        self.id
    }

    /// Notes that the core has freed the connection. The owner may then drop `*data` at once.
    ///
    /// # Safety
    ///
    /// The core is calling `conn_free` with `data`, for a connection of `T`.
    pub(crate) unsafe fn set_freed(data: *mut c_void) {
        // SAFETY: `data` is from `transport_data`, and its owner is neither waiting nor dropped: it
        // is the core's caller, or else it keeps the value until `freed` is set.
        let this = unsafe { Uncounted::<Self>::borrow(data).assume_held() };
        let freed = &raw const this.freed;
        // SAFETY: `*freed` is alive until this store, after which nothing here is used.
        unsafe { (*freed).store(true, Release) };
    }

    pub(crate) fn is_freed(&self) -> bool {
        self.freed.load(Acquire)
    }

    /// Has the transport shut it down for the last time. It sleeps.
    ///
    /// # Safety
    ///
    /// It is not freed, and `t_unloading` has returned true since before an RCU grace period.
    pub(crate) unsafe fn close(&self) {
        for work in [&self.work_now, &self.work_later] {
            // SAFETY: `work` is initialised (type invariant).
            unsafe { sys::disable_delayed_work_sync(work.get()) };
        }
        // SAFETY: `self.conn` is alive, since it is not freed.
        let path = unsafe { (*self.conn).c_path };
        // SAFETY: `path` is alive, and the core has initialised its work items.
        unsafe {
            sys::cancel_delayed_work_sync(&raw mut (*path).cp_conn_w);
            sys::rds_conn_path_drop(path, true);
            sys::flush_work(&raw mut (*path).cp_down_w);
        }
        // INVARIANT: Both work items are disabled.
        self.closed.store(true, Release);
        // This waits for any callback that has found the path open.
        // SAFETY: `cp_wq` lives as long as `path`.
        unsafe { sys::__flush_workqueue((*path).cp_wq) };
    }

    /// Has the core free the connection. It sleeps.
    ///
    /// # Safety
    ///
    /// It is closed and not freed, and no [`Path`] of it is left.
    pub(crate) unsafe fn destroy(&self) {
        // SAFETY: `self.conn` is alive, and by our own requirement nothing of ours uses it again.
        unsafe { sys::rds_conn_destroy(self.conn) };
    }
}

/// A connection. It derefs to the transport's part, and unloading waits for every clone.
///
/// # Invariants
///
/// The connection of its [`PathData`] is alive.
pub struct Path<T: PathOps>(Ref<PathData<T>>);

impl<T: PathOps> Clone for Path<T> {
    #[inline]
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: PathOps> PartialEq for Path<T> {
    fn eq(&self, other: &Self) -> bool {
        Ref::same(&self.0, &other.0)
    }
}

impl<T: PathOps> Deref for Path<T> {
    type Target = T::Connection;

    #[inline]
    fn deref(&self) -> &T::Connection {
        &self.0.connection
    }
}

// For the rest of this crate.
impl<T: PathOps> Path<T> {
    /// A path that counts no reference.
    ///
    /// # Safety
    ///
    /// `data` is the `cp_transport_data` of a connection of `T`, which stays alive while the result
    /// is used. The result is cloned, or shown to the transport, only while it is not closed.
    #[inline]
    pub(crate) unsafe fn from_data(data: *mut c_void) -> ManuallyDrop<Self> {
        // SAFETY: `data` is from `transport_data`. That owner waits only once the path is closed and
        // its workqueue has been flushed, and no callback that could pass `data` begins afterwards.
        let data = unsafe { Uncounted::<PathData<T>>::borrow(data).assume_held() };
        // INVARIANT: The connection is alive by our own requirement.
        ManuallyDrop::new(Self(ManuallyDrop::into_inner(data)))
    }

    /// # Safety
    ///
    /// As for [`Path::from_data`], with the connection itself.
    #[inline]
    pub(crate) unsafe fn from_conn(conn: *mut sys::rds_connection) -> ManuallyDrop<Self> {
        // SAFETY: `conn` is alive, and `conn_alloc` has set the data of its one path.
        unsafe { Self::from_data((*(*conn).c_path).cp_transport_data) }
    }

    pub(crate) fn if_published(owner: &Owner<PathData<T>>) -> Option<Self> {
        // INVARIANT: A published connection is freed only after its owner has waited for each path.
        owner.published.load(Acquire).then(|| Self(owner.share()))
    }

    /// Notes that the core has kept the connection.
    pub(crate) fn publish(&self) {
        self.0.published.store(true, Release);
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.0.closed.load(Acquire)
    }

    /// The connection, which is alive for as long as `self` is.
    #[inline]
    pub(crate) fn conn(&self) -> *mut sys::rds_connection {
        self.0.conn
    }

    /// Its one path, which is alive for as long as `self` is.
    #[inline]
    fn conn_path(&self) -> *mut sys::rds_conn_path {
        // SAFETY: `self.conn()` is alive (type invariant), and `c_path` never changes.
        unsafe { (*self.conn()).c_path }
    }

    #[inline]
    pub(crate) fn lock_delivery(&self) -> Guard<'_, (), BhBackend> {
        self.0.delivery.lock()
    }

    /// The caller holds `RDS_IN_XMIT`.
    #[inline(always)]
    pub(crate) fn count_sent(&self, len: usize) {
        self.0.sent.add_message(len);
    }

    /// The caller holds [`Path::lock_delivery`].
    #[inline(always)]
    pub(crate) fn count_received(&self, len: usize) {
        self.0.received.add_message(len);
    }

    /// Counts a message that is queued on a socket. Returns whether it is the only one.
    #[inline]
    pub(crate) fn add_unread(&self) -> bool {
        self.0.unread.fetch_add(1, Full) == 0
    }

    /// Undoes [`Path::add_unread`]. Returns whether none is left.
    #[inline]
    pub(crate) fn remove_unread(&self) -> bool {
        self.0.unread.fetch_sub(1, Full) == 1
    }

    /// # Safety
    ///
    /// `work` is an initialised work item that lives as long as the connection.
    unsafe fn queue(&self, work: *mut sys::delayed_work, delay: Msecs) {
        // SAFETY: `self.conn()` is alive (type invariant), and `work` is by our own requirement.
        unsafe { sys::ulp_rds_queue_work(self.conn(), work, msecs_to_jiffies(delay)) };
    }
}

impl<T: PathOps> Path<T> {
    /// The transport.
    #[inline]
    pub fn transport(&self) -> &T {
        // SAFETY: `*self.0.transport` outlives every path (type invariant of `PathData`).
        unsafe { &*self.0.transport }
    }

    /// Its id.
    pub fn id(&self) -> PathId {
        self.0.id
    }

    /// Whether the calling task, a user of io_uring, holds its `RDS_IN_XMIT`. Closing its QP would
    /// wait for that.
    pub fn is_caller_sending(&self) -> bool {
        self.0.xmit_task.is_caller()
    }

    #[inline]
    pub(crate) fn xmit_task(&self) -> &XmitTask {
        &self.0.xmit_task
    }

    /// Its tracepoints.
    #[inline]
    pub fn trace(&self) -> Tracer<'_> {
        // SAFETY: `self.0.conn` is alive for as long as `self` is borrowed (type invariant).
        unsafe { Tracer::new(&self.0.conn) }
    }

    /// This host's address.
    pub fn local(&self) -> Address {
        // SAFETY: `self.conn()` is alive (type invariant), and `c_laddr` never changes.
        Address::from_raw(unsafe { (*self.conn()).c_laddr }, self.scope())
    }

    /// The peer's address.
    pub fn remote(&self) -> Address {
        // SAFETY: `self.conn()` is alive (type invariant), and `c_faddr` never changes.
        Address::from_raw(unsafe { (*self.conn()).c_faddr }, self.scope())
    }

    fn scope(&self) -> u32 {
        // SAFETY: `self.conn()` is alive (type invariant), and `c_dev_if` never changes.
        unsafe { (*self.conn()).c_dev_if as u32 }
    }

    /// Its type of service.
    pub fn tos(&self) -> u8 {
        // SAFETY: `self.conn()` is alive (type invariant), and `c_tos` never changes.
        unsafe { (*self.conn()).c_tos }
    }

    /// Whether the peer is this host.
    pub fn is_loopback(&self) -> bool {
        // SAFETY: `self.conn()` is alive (type invariant).
        unsafe { sys::ulp_rds_is_loopback(self.conn()) }
    }

    /// Whether it is the accepting half, `c_passive`, of a connection to its own address.
    pub fn is_passive_half(&self) -> bool {
        // Only that half is in no hash chain. The others leave theirs when no `Path` is left.
        // SAFETY: `self.conn()` is alive (type invariant). `pprev` is an aligned word, which the
        // core changes only by `WRITE_ONCE()`.
        let pprev = unsafe {
            Atomic::<usize>::from_ptr((&raw mut (*self.conn()).c_hash_node.pprev).cast())
        };
        pprev.load(Relaxed) == 0
    }

    /// The core's view of it.
    pub fn state(&self) -> State {
        // SAFETY: `self.conn()` is alive (type invariant).
        match unsafe { sys::ulp_rds_state(self.conn()) } as u32 {
            sys::RDS_CONN_DOWN => State::Down,
            sys::RDS_CONN_CONNECTING => State::Connecting,
            sys::RDS_CONN_UP => State::Up,
            _ => State::Closing,
        }
    }

    /// Moves it from down to connecting, for a peer's request.
    pub fn begin_accepting(&self) {
        let from = sys::RDS_CONN_DOWN as c_int;
        let to = sys::RDS_CONN_CONNECTING as c_int;
        // SAFETY: `self.conn()` is alive (type invariant).
        unsafe { sys::ulp_rds_transition(self.conn(), from, to) };
    }

    /// Moves it from connecting to up, after which the core sends.
    #[doc(alias = "rds_connect_path_complete")]
    pub fn connect_complete(&self) {
        if self.state() == State::Connecting {
            let from = sys::RDS_CONN_CONNECTING as c_int;
            // SAFETY: `self.conn_path()` is alive (type invariant).
            unsafe { sys::rds_connect_path_complete(self.conn_path(), from) };
        }
    }

    /// Moves it from connecting to down, where it stays until a user sends on it, and discards its
    /// queued pongs. Returns whether it has. It sleeps.
    ///
    /// It refuses if a user's message is queued. It also refuses if the peer has a congested port,
    /// since a user may be waiting for that.
    pub fn stop_if_unused(&self) -> bool {
        // SAFETY: `self.conn()` is alive (type invariant).
        unsafe { sys::ulp_rds_stop_if_unused(self.conn()) }
    }

    /// The sequence number of the last message that the core has queued on it, or 0.
    pub fn last_queued(&self) -> u64 {
        // SAFETY: `self.conn()` is alive (type invariant).
        unsafe { sys::ulp_rds_last_queued(self.conn()) }
    }

    /// The messages that the transport has taken from the core.
    pub fn sent(&self) -> Traffic {
        self.0.sent.get()
    }

    /// The messages that the transport has handed to the core.
    pub fn received(&self) -> Traffic {
        self.0.received.get()
    }

    /// The messages that the core holds for it.
    pub fn backlog(&self) -> Backlog {
        // SAFETY: `self.conn()` is alive (type invariant).
        let raw = unsafe { sys::ulp_rds_backlog(self.conn()) };
        Backlog {
            queued: raw.queued,
            unacked: raw.unacked,
            has_user_message: raw.has_user_message,
        }
    }

    /// Whether a message waits for `xmit`. It takes no lock, so the answer may be out of date.
    #[inline]
    pub fn has_queued(&self) -> bool {
        // SAFETY: `self.conn_path()` is alive (type invariant).
        let queue = unsafe { &raw mut (*self.conn_path()).cp_send_queue };
        // SAFETY: `next` is an aligned word, which is only compared, as `list_empty()` does.
        let first = unsafe { Atomic::<usize>::from_ptr((&raw mut (*queue).next).cast()) };
        first.read_once() != queue as usize
    }

    /// Ends the core's pause before its next attempt to connect, and starts its back-off afresh. It
    /// races with the core unless a method of [`PathOps`] calls it.
    pub fn retry_now(&self) {
        // SAFETY: `self.conn()` is alive (type invariant).
        unsafe { sys::ulp_rds_retry_now(self.conn()) };
    }

    /// Has the core shut it down, and connect it again.
    #[doc(alias = "rds_conn_path_drop")]
    pub fn conn_drop(&self) {
        // SAFETY: `self.conn_path()` is alive (type invariant).
        unsafe { sys::rds_conn_path_drop(self.conn_path(), false) };
    }

    /// Has [`PathOps::work`] called soon.
    pub fn wake(&self) {
        // SAFETY: `work_now` is initialised, and is disabled before the connection is destroyed.
        unsafe { self.queue(self.0.work_now.get(), 0) };
    }

    /// Has [`PathOps::work`] called, and waits for that. No method of [`PathOps`] may call it.
    pub fn wake_and_wait(&self) {
        self.wake();
        // SAFETY: `work_now` is initialised (type invariant of `PathData`).
        unsafe { sys::flush_delayed_work(self.0.work_now.get()) };
    }

    /// Has [`PathOps::work`] called after `delay`, in place of any earlier such request.
    pub fn wake_after(&self, delay: Msecs) {
        // SAFETY: `work_later` is initialised, and is disabled before the connection is destroyed.
        unsafe {
            sys::cancel_delayed_work(self.0.work_later.get());
            self.queue(self.0.work_later.get(), delay);
        }
    }

    /// Has [`PathOps::work`] called after `delay`, unless a request for a delayed call stands.
    pub fn wake_within(&self, delay: Msecs) {
        // SAFETY: `work_later` is initialised, and is disabled before the connection is destroyed.
        unsafe { self.queue(self.0.work_later.get(), delay) };
    }

    /// Has [`PathOps::recv_path`] called soon, if it is up.
    pub fn queue_recv_work(&self) {
        // SAFETY: `cp_recv_w` is a work item of `self.conn_path()`, which is alive (type invariant).
        unsafe { self.queue(&raw mut (*self.conn_path()).cp_recv_w, 0) };
    }

    /// Has the core go on sending, from this call. If it returns `false`, another sender was busy,
    /// and the caller must see to it that [`Path::send_xmit`] is called.
    ///
    /// It is for a softirq, or for a task that may sleep.
    #[must_use]
    #[doc(alias = "rds_send_xmit")]
    pub fn try_send_xmit(&self) -> bool {
        might_sleep_in_task();
        // SAFETY: `self.conn_path()` is alive (type invariant).
        let status = unsafe { sys::rds_send_xmit(self.conn_path()) };
        status != ENOMEM.to_errno() && status != EAGAIN.to_errno()
    }

    /// Has the core go on sending once its present sender, if any, has finished. It sleeps.
    ///
    /// The core's send worker would not wait for that sender, but try again two jiffies later.
    pub fn send_xmit(&self) {
        // SAFETY: `self.conn()` is alive (type invariant).
        unsafe { sys::ulp_rds_wait_for_xmit(self.conn()) };
        if !self.try_send_xmit() {
            // SAFETY: `cp_send_w` is a work item of `self.conn_path()`, which is alive.
            unsafe { self.queue(&raw mut (*self.conn_path()).cp_send_w, 0) };
        }
    }

    /// Frees the messages up to sequence number `ack`, and those whose operations need no ack. It
    /// stops at the first whose operations are unfinished.
    ///
    /// It is for a softirq, or for a task that may sleep.
    #[inline]
    #[doc(alias = "rds_send_path_drop_acked")]
    pub fn drop_acked(&self, ack: u64) {
        might_sleep_in_task();
        loop {
            let mut pass = AckPass {
                ack,
                has_notice: false,
            };
            let context = (&raw mut pass) as u64;
            // SAFETY: `self.conn_path()` is alive (type invariant). The core only hands `context`
            // to `is_acked`, during the call.
            unsafe { sys::rds_send_path_drop_acked(self.conn_path(), context, Some(is_acked)) };
            if !pass.has_notice {
                return;
            }
        }
    }

    /// The sequence number of the last message delivered, or 0.
    pub fn last_received(&self) -> u64 {
        let _delivery = self.lock_delivery();
        // SAFETY: `self.conn_path()` is alive (type invariant), and the lock covers this field.
        unsafe { (*self.conn_path()).cp_next_rx_seq }.saturating_sub(1)
    }

    /// Forgets which messages have been delivered, for a peer that counts from 1 again.
    pub fn forget_received(&self) {
        let _delivery = self.lock_delivery();
        // SAFETY: `self.conn_path()` is alive (type invariant), and the lock covers this field.
        unsafe { (*self.conn_path()).cp_next_rx_seq = 0 };
    }
}

/// The core sleeps only for a message with a read or an atomic. This lets a debug kernel report a
/// caller under a spinlock on every call.
#[inline]
fn might_sleep_in_task() {
    // SAFETY: `ulp_rds_in_task` only reads the preemption count.
    if cfg!(CONFIG_DEBUG_ATOMIC_SLEEP) && unsafe { sys::ulp_rds_in_task() } {
        kernel::task::might_sleep();
    }
}

/// One call of `rds_send_path_drop_acked()`.
struct AckPass {
    ack: u64,
    /// It has taken a message whose success the core reports. It takes no more, as the core would
    /// report them in reverse.
    has_notice: bool,
}

/// An `is_acked_func`.
///
/// # Safety
///
/// `message` is alive, and `context` is the address of an [`AckPass`] that nothing else uses.
unsafe extern "C" fn is_acked(message: *mut sys::rds_message, context: u64) -> c_int {
    // SAFETY: `context` is such an address by our own requirement.
    let pass = unsafe { &mut *(context as *mut AckPass) };
    // SAFETY: `message` is alive by our own requirement.
    let flags = unsafe { MessageFlags::of(message) };
    // SAFETY: `message` is alive, and its sequence number does not change once it is queued.
    let sequence = u64::from_be(unsafe { (*message).m_inc.i_hdr.h_sequence });
    let is_taken = !pass.has_notice && flags.is_complete(sequence <= pass.ack);
    if is_taken && flags.awaits_ack() {
        pass.has_notice = true;
    }
    is_taken.into()
}
