// SPDX-License-Identifier: GPL-2.0

//! One of the core's connections.

use crate::registration::Inner;
use crate::{message, Transport};
use core::mem::ManuallyDrop;
use core::net::{IpAddr, SocketAddr, SocketAddrV6};
use core::ops::Deref;
use kernel::prelude::*;
use kernel::sync::atomic::{Acquire, Atomic, AtomicFlag, Relaxed, Release};
use kernel::time::{msecs_to_jiffies, Msecs};
use kernel::types::Opaque;
use kernel_ext::lock::BhLock;
use kernel_ext::new_bh_lock;
use kernel_ext::owner::{Owner, Ref};

const MAPPED_PREFIX: [u8; 12] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff];

/// A host's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    /// The address.
    pub ip: IpAddr,
    /// The interface, if either end of the connection is link-local, and otherwise 0.
    pub scope: u32,
}

impl Address {
    /// # Safety
    ///
    /// `raw` is readable.
    pub(crate) unsafe fn read(raw: *const sys::in6_addr, scope: u32) -> Self {
        // SAFETY: An address is 16 bytes.
        let ip = match unsafe { raw.cast::<[u8; 16]>().read() } {
            [start @ .., a, b, c, d] if start == MAPPED_PREFIX => IpAddr::from([a, b, c, d]),
            octets => IpAddr::from(octets),
        };
        Self { ip, scope }
    }

    pub(crate) fn octets(self) -> [u8; 16] {
        match self.ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        }
    }

    pub(crate) fn raw(self) -> sys::in6_addr {
        // SAFETY: Both types are 16 bytes with no invalid values.
        unsafe { core::mem::transmute(self.octets()) }
    }

    /// Whether it means something only on one interface.
    pub fn is_link_local(self) -> bool {
        matches!(self.ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
    }

    /// With a port.
    pub fn with_port(self, port: u16) -> SocketAddr {
        match self.ip {
            IpAddr::V4(ip) => (ip, port).into(),
            IpAddr::V6(ip) => SocketAddrV6::new(ip, port, 0, self.scope).into(),
        }
    }
}

/// The core's view of a connection.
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

/// # Invariants
///
/// `connection` is alive until `freed` is set, and no [`Path`] exists by then. Both work items run
/// only on its workqueue, and are disabled before `closed` is set.
#[pin_data]
pub(crate) struct Shared<T: Transport> {
    pub(crate) connection: *mut sys::rds_connection,
    inner: *const Inner<T>,
    /// From [`Owner::as_raw`].
    own: Atomic<usize>,
    /// The core has kept it, so others may hold it.
    published: AtomicFlag,
    /// The transport hears no more of it.
    closed: AtomicFlag,
    pub(crate) freed: AtomicFlag,
    #[pin]
    now: Opaque<sys::delayed_work>,
    #[pin]
    later: Opaque<sys::delayed_work>,
    /// The core leaves it to transports to deliver one message at a time.
    #[pin]
    pub(crate) delivery: BhLock<()>,
    /// Its messages that sockets hold. While there are any, it holds the module.
    pub(crate) unread: Atomic<usize>,
    #[pin]
    state: T::Connection,
}

// SAFETY: The core does its own locking, and the rest is `Send`.
unsafe impl<T: Transport> Send for Shared<T> {}
// SAFETY: As for `Send`.
unsafe impl<T: Transport> Sync for Shared<T> {}

impl<T: Transport> Shared<T> {
    /// # Safety
    ///
    /// The core is making `connection` for the transport of `inner`.
    pub(crate) unsafe fn new(
        connection: *mut sys::rds_connection,
        inner: &Inner<T>,
    ) -> Result<Owner<Self>> {
        let work = |run: unsafe extern "C" fn(*mut sys::work_struct)| {
            let (name, key) = (
                c"rds::attend".as_char_ptr(),
                kernel::static_lock_class!().as_ptr(),
            );
            // SAFETY: `work` is pinned memory for a work item, and the name and key are static.
            Opaque::ffi_init(move |work| unsafe {
                sys::ulp_init_delayed_work(work, Some(run), name, key)
            })
        };
        let shared = pin_init!(Self {
            connection,
            inner: core::ptr::from_ref(inner),
            own: Atomic::new(0),
            published: AtomicFlag::new(false),
            closed: AtomicFlag::new(false),
            freed: AtomicFlag::new(false),
            now <- work(Self::run_now),
            later <- work(Self::run_later),
            delivery <- new_bh_lock!((), c"rds::delivery"),
            unread: Atomic::new(0),
            state <- T::new_connection(),
        });
        let owner = Owner::new(shared, GFP_ATOMIC)?;
        owner.own.store(owner.as_raw() as usize, Relaxed);
        Ok(owner)
    }

    /// # Safety
    ///
    /// `work` is the field `now` of a `Self`, and its workqueue is running it.
    unsafe extern "C" fn run_now(work: *mut sys::work_struct) {
        // SAFETY: This is the function of that field, which by the invariant is not closed.
        unsafe { Self::attend(work.byte_sub(core::mem::offset_of!(Self, now)).cast()) };
    }

    /// # Safety
    ///
    /// `work` is the field `later` of a `Self`, and its workqueue is running it.
    unsafe extern "C" fn run_later(work: *mut sys::work_struct) {
        // SAFETY: This is the function of that field, which by the invariant is not closed.
        unsafe { Self::attend(work.byte_sub(core::mem::offset_of!(Self, later)).cast()) };
    }

    /// # Safety
    ///
    /// `this` is alive, and is not closed during the call.
    unsafe fn attend(this: *const Self) {
        // SAFETY: Its owner waits only after closing it.
        let path = unsafe { Path::<T>::from_data((*this).own.load(Relaxed) as *mut c_void) };
        T::attend(&path);
    }

    pub(crate) fn is_freed(&self) -> bool {
        self.freed.load(Acquire)
    }

    /// Has the transport shut it down for the last time. It sleeps.
    ///
    /// # Safety
    ///
    /// The connection is alive, and the core knows that the transport is unloading.
    pub(crate) unsafe fn close(&self) {
        // SAFETY: The work items are initialised, and the connection has one path.
        unsafe {
            sys::disable_delayed_work_sync(self.now.get());
            sys::disable_delayed_work_sync(self.later.get());
            let path = (*self.connection).c_path;
            sys::cancel_delayed_work_sync(&raw mut (*path).cp_conn_w);
            sys::rds_conn_path_drop(path, true);
            sys::flush_work(&raw mut (*path).cp_down_w);
        }
        self.closed.store(true, Release);
        // SAFETY: The queue lives as long as the connection. A callback that found the path open
        // has returned when this does.
        unsafe { sys::__flush_workqueue((*(*self.connection).c_path).cp_wq) };
    }
}

/// A connection. It leads to the transport's part, and unloading waits for every clone.
pub struct Path<T: Transport>(pub(crate) Ref<Shared<T>>);

impl<T: Transport> Clone for Path<T> {
    #[inline]
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Transport> PartialEq for Path<T> {
    fn eq(&self, other: &Self) -> bool {
        Ref::same(&self.0, &other.0)
    }
}

impl<T: Transport> Deref for Path<T> {
    type Target = T::Connection;

    #[inline]
    fn deref(&self) -> &T::Connection {
        &self.0.state
    }
}

impl<T: Transport> Path<T> {
    /// # Safety
    ///
    /// `data` is the transport data of one of `T`'s connections. The result is shown to the
    /// transport only if that is not closed.
    #[inline]
    pub(crate) unsafe fn from_data(data: *mut c_void) -> ManuallyDrop<Self> {
        // SAFETY: It is from `Owner::as_raw`, and the owner waits only after closing.
        ManuallyDrop::new(Self(ManuallyDrop::into_inner(unsafe {
            Ref::borrow_raw(data)
        })))
    }

    /// # Safety
    ///
    /// As for [`Path::from_data`], of a live connection.
    #[inline]
    pub(crate) unsafe fn of(connection: *mut sys::rds_connection) -> ManuallyDrop<Self> {
        // SAFETY: The connection has one path, whose data was set when it was made.
        unsafe { Self::from_data((*(*connection).c_path).cp_transport_data) }
    }

    pub(crate) fn if_published(owner: &Owner<Shared<T>>) -> Option<Self> {
        owner.published.load(Acquire).then(|| Self(owner.share()))
    }

    pub(crate) fn publish(&self) {
        self.0.published.store(true, Release);
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.0.closed.load(Acquire)
    }

    #[inline]
    pub(crate) fn raw(&self) -> *mut sys::rds_connection {
        self.0.connection
    }

    #[inline]
    fn raw_path(&self) -> *mut sys::rds_conn_path {
        // SAFETY: The connection is alive, and this does not change.
        unsafe { (*self.raw()).c_path }
    }

    #[inline]
    pub(crate) fn inner(&self) -> &Inner<T> {
        // SAFETY: The registration waits for every path.
        unsafe { &*self.0.inner }
    }

    /// The transport.
    #[inline]
    pub fn transport(&self) -> &T {
        &self.inner().transport
    }

    /// This host's address.
    pub fn local(&self) -> Address {
        // SAFETY: The connection is alive, and these do not change.
        unsafe {
            Address::read(
                &raw const (*self.raw()).c_laddr,
                (*self.raw()).c_dev_if as u32,
            )
        }
    }

    /// The peer's address.
    pub fn remote(&self) -> Address {
        // SAFETY: The connection is alive, and these do not change.
        unsafe {
            Address::read(
                &raw const (*self.raw()).c_faddr,
                (*self.raw()).c_dev_if as u32,
            )
        }
    }

    /// Its type of service.
    pub fn tos(&self) -> u8 {
        // SAFETY: The connection is alive, and this does not change.
        unsafe { (*self.raw()).c_tos }
    }

    /// Whether the peer is this host.
    pub fn is_loopback(&self) -> bool {
        // SAFETY: The connection is alive.
        unsafe { sys::ulp_rds_is_loopback(self.raw()) }
    }

    /// Whether it is the accepting half of a connection to its own address.
    pub fn is_passive_half(&self) -> bool {
        // SAFETY: The connection is alive. Only that half is in no hash chain, and a connection
        // leaves its chain only when no path is left. The link is a word that others may update.
        unsafe { Atomic::<usize>::from_ptr((&raw mut (*self.raw()).c_hash_node.pprev).cast()) }
            .load(Relaxed)
            == 0
    }

    /// The core's view of it.
    pub fn state(&self) -> State {
        // SAFETY: The connection is alive.
        match unsafe { sys::ulp_rds_state(self.raw()) } as u32 {
            sys::RDS_CONN_DOWN => State::Down,
            sys::RDS_CONN_CONNECTING => State::Connecting,
            sys::RDS_CONN_UP => State::Up,
            _ => State::Closing,
        }
    }

    /// Moves it from down to connecting, for a peer's request.
    pub fn begin_accepting(&self) {
        // SAFETY: The connection is alive.
        unsafe {
            sys::ulp_rds_transition(
                self.raw(),
                sys::RDS_CONN_DOWN as c_int,
                sys::RDS_CONN_CONNECTING as c_int,
            )
        };
    }

    /// Moves it from connecting to up, after which the core sends.
    pub fn set_up(&self) {
        if self.state() == State::Connecting {
            // SAFETY: The connection is alive.
            unsafe {
                sys::rds_connect_path_complete(self.raw_path(), sys::RDS_CONN_CONNECTING as c_int)
            };
        }
    }

    /// Moves it from connecting to down, where it stays until a user sends on it, unless a user's
    /// message is queued or the peer has a congested port, for which a user may be waiting. Returns
    /// whether it has. Queued pongs are then discarded. It sleeps.
    pub fn stop_if_unused(&self) -> bool {
        // SAFETY: `self.raw()` is a live connection (type invariant of `Shared`).
        unsafe { sys::ulp_rds_stop_if_unused(self.raw()) }
    }

    /// The number of the last message that the core has queued on it, or 0.
    pub fn last_queued(&self) -> u64 {
        // SAFETY: `self.raw()` is a live connection (type invariant of `Shared`).
        unsafe { sys::ulp_rds_last_queued(self.raw()) }
    }

    /// Has the core shut it down, and connect it again.
    pub fn drop_connection(&self) {
        // SAFETY: The connection is alive.
        unsafe { sys::rds_conn_path_drop(self.raw_path(), false) };
    }

    fn queue(&self, work: *mut sys::delayed_work, delay: Msecs) {
        // SAFETY: The connection is alive, and each work item that is passed lives as long.
        unsafe { sys::ulp_rds_queue_work(self.raw(), work, msecs_to_jiffies(delay)) };
    }

    /// Has [`Transport::attend`] called soon.
    pub fn wake(&self) {
        self.queue(self.0.now.get(), 0);
    }

    /// Has [`Transport::attend`] called, and waits for that. A *control* method must not call it.
    pub fn wake_and_wait(&self) {
        self.wake();
        // SAFETY: The work item is initialised.
        unsafe { sys::flush_delayed_work(self.0.now.get()) };
    }

    /// Has [`Transport::attend`] called after `delay`, in place of any earlier such request.
    pub fn wake_after(&self, delay: Msecs) {
        // SAFETY: The work item is initialised.
        unsafe { sys::cancel_delayed_work(self.0.later.get()) };
        self.queue(self.0.later.get(), delay);
    }

    /// Has [`Transport::refill`] called soon, if it is up.
    pub fn request_refill(&self) {
        // SAFETY: The path is alive.
        self.queue(unsafe { &raw mut (*self.raw_path()).cp_recv_w }, 0);
    }

    /// Has the core go on sending, from this call. Hold no lock. If it returns `false`, the caller
    /// must see to it that [`Path::restart_sending`] is called.
    #[must_use]
    pub fn try_restart_sending(&self) -> bool {
        // The core would take a task under a lock for one that may sleep.
        // SAFETY: These have no requirements, and the path is alive.
        let status = unsafe {
            match sys::ulp_in_task() && !sys::ulp_may_sleep() {
                true => EAGAIN.to_errno(),
                false => sys::rds_send_xmit(self.raw_path()),
            }
        };
        status != ENOMEM.to_errno() && status != EAGAIN.to_errno()
    }

    /// Has the core go on sending once its present sender, if any, has finished. It sleeps.
    ///
    /// The core's send worker would not wait for that sender, but try again two jiffies later.
    pub fn restart_sending(&self) {
        // SAFETY: `self.raw()` is a live connection (type invariant of `Shared`).
        unsafe { sys::ulp_rds_wait_for_xmit(self.raw()) };
        if !self.try_restart_sending() {
            // SAFETY: The path is alive.
            self.queue(unsafe { &raw mut (*self.raw_path()).cp_send_w }, 0);
        }
    }

    /// Completes the messages up to number `ack`, and those whose operations need no ack, but none
    /// whose operations are unfinished. It does nothing in a task that holds a spinlock.
    #[inline]
    pub fn acknowledge(&self, ack: u64) {
        // SAFETY: These have no requirements, and the path is alive.
        unsafe {
            if !sys::ulp_in_task() || sys::ulp_may_sleep() {
                sys::rds_send_path_drop_acked(self.raw_path(), ack, Some(message::is_acked));
            }
        }
    }

    /// The number of the last message delivered, or 0.
    pub fn last_received(&self) -> u64 {
        let _delivery = self.0.delivery.lock();
        // SAFETY: The path is alive, and only delivery writes this.
        unsafe { (*self.raw_path()).cp_next_rx_seq }.saturating_sub(1)
    }

    /// Forgets which messages have been delivered, for a peer that counts from 1 again.
    pub fn forget_received(&self) {
        let _delivery = self.0.delivery.lock();
        // SAFETY: The path is alive, and only delivery writes this.
        unsafe { (*self.raw_path()).cp_next_rx_seq = 0 };
    }
}
