// SPDX-License-Identifier: GPL-2.0

//! The core's `struct rds_transport`, and the callbacks that lead from it to a [`Transport`].
//!
//! The core calls each only for the transport whose table it is in, with live arguments.

#![allow(
    clippy::missing_safety_doc,
    reason = "the callbacks share the requirement above"
)]

use crate::path::Shared;
use crate::registration::Inner;
use crate::{
    delivery, incoming, info, Address, Key, Lendable, Message, Path, Position, Region, Transport,
    HEADER_LEN,
};
use core::mem::ManuallyDrop;
use kernel::error::from_result;
use kernel::prelude::*;
use kernel::sync::atomic::Release;
use kernel_ext::drop_queue::DropQueue;
use kernel_ext::memory::Cursor;
use kernel_ext::owner::Ref;
use kernel_ext::pinned::PinnedPages;

pub(crate) fn table<T: Transport>(module: &'static ThisModule) -> sys::rds_transport {
    sys::rds_transport {
        t_name: *b"infiniband\0\0\0\0\0\0",
        t_owner: module.as_ptr(),
        t_type: sys::RDS_TRANS_IB,
        laddr_check: Some(check_address::<T>),
        conn_alloc: Some(allocate::<T>),
        conn_free: Some(free::<T>),
        conn_slots_available: Some(went_down::<T>),
        conn_path_connect: Some(connect::<T>),
        conn_path_shutdown: Some(shut_down::<T>),
        xmit_path_complete: Some(sent_all::<T>),
        xmit: Some(send::<T>),
        xmit_rdma: Some(send_transfer::<T>),
        xmit_atomic: Some(send_atomic::<T>),
        recv_path: Some(refill::<T>),
        inc_copy_to_user: Some(incoming::copy_to_user::<T>),
        inc_free: Some(delivery::free::<T>),
        stats_info_copy: Some(info::copy_counters::<T>),
        get_mr: Some(get_region::<T>),
        sync_mr: Some(sync_region::<T>),
        free_mr: Some(free_region::<T>),
        flush_mrs: Some(flush_regions::<T>),
        t_unloading: Some(is_unloading::<T>),
        get_tos_map: Some(map_tos),
        // SAFETY: Zero is valid for the rest, and asks for none of it.
        ..unsafe { core::mem::zeroed() }
    }
}

/// The path, unless the transport is to hear no more of it.
///
/// # Safety
///
/// `raw` is a live path of `T`'s, and the caller runs on its workqueue or is sending on it.
#[inline]
unsafe fn open<T: Transport>(raw: *mut sys::rds_conn_path) -> Option<ManuallyDrop<Path<T>>> {
    // SAFETY: Closing goes through that workqueue, and waits for a sender.
    Some(unsafe { Path::<T>::from_data((*raw).cp_transport_data) }).filter(|path| !path.is_closed())
}

unsafe extern "C" fn check_address<T: Transport>(
    net: *mut sys::net,
    address: *const sys::in6_addr,
    scope: u32,
) -> c_int {
    if net != &raw mut sys::init_net {
        return -(sys::EPROTOTYPE as c_int);
    }
    // SAFETY: See the top of the file.
    let (inner, address) = unsafe { (Inner::<T>::get(), Address::read(address, scope)) };
    from_result(|| inner.transport.serves(address).map(|()| 0))
}

unsafe extern "C" fn allocate<T: Transport>(
    connection: *mut sys::rds_connection,
    _: sys::gfp_t,
) -> c_int {
    // SAFETY: See the top of the file. Nobody else knows the connection yet.
    from_result(|| unsafe {
        if !sys::ulp_rds_is_in_first_namespace(connection) {
            return Err(ENETUNREACH);
        }
        let inner = Inner::<T>::get();
        let path = Shared::new(connection, inner)?;
        let data = path.as_raw();
        inner.add(path)?;
        (*(*connection).c_path).cp_transport_data = data;
        Ok(0)
    })
}

unsafe extern "C" fn free<T: Transport>(data: *mut c_void) {
    // SAFETY: See the top of the file. The path is not shown to the transport, nor used after the
    // store that lets it be freed.
    unsafe {
        let freed = &raw const Path::<T>::from_data(data).0.freed;
        (*freed).store(true, Release);
        Inner::<T>::get().has_losers.store(true, Release);
    }
}

unsafe extern "C" fn connect<T: Transport>(raw: *mut sys::rds_conn_path) -> c_int {
    // SAFETY: See the top of the file.
    if let (inner, Some(path)) = unsafe { (Inner::<T>::get(), open::<T>(raw)) } {
        inner.free_losers();
        path.publish();
        T::connect(&path);
    }
    0
}

unsafe extern "C" fn shut_down<T: Transport>(raw: *mut sys::rds_conn_path) {
    // SAFETY: See the top of the file.
    if let Some(path) = unsafe { open::<T>(raw) } {
        T::shut_down(&path);
    }
}

/// Without multipath the core calls this only at the end of a shutdown.
unsafe extern "C" fn went_down<T: Transport>(connection: *mut sys::rds_connection, _: bool) {
    // SAFETY: See the top of the file.
    if let Some(path) = unsafe { open::<T>((*connection).c_path) } {
        path.wake();
    }
}

unsafe extern "C" fn refill<T: Transport>(raw: *mut sys::rds_conn_path) -> c_int {
    // SAFETY: See the top of the file.
    let path = unsafe { open::<T>(raw) };
    from_result(|| path.map_or(Ok(()), |path| T::refill(&path)).map(|()| 0))
}

/// On 0, `EAGAIN` or `ENOMEM` the core would spin or poll.
const WAIT: c_int = -(sys::ENOBUFS as c_int);

unsafe extern "C" fn send<T: Transport>(
    connection: *mut sys::rds_connection,
    message: *mut sys::rds_message,
    header_sent: c_uint,
    index: c_uint,
    offset: c_uint,
) -> c_int {
    // SAFETY: See the top of the file. The core sends only on a connection that is up.
    let (path, message) = unsafe { (Path::<T>::of(connection), Message::borrow(message)) };
    let cursor = Cursor {
        index: index as usize,
        offset: offset as usize,
    };
    let sent = message.len_before(cursor.index) + cursor.offset;
    let header = if header_sent == 0 { HEADER_LEN } else { 0 };
    let taken = T::send(&path, &message, Position { sent, cursor });
    // The core trusts the count.
    match taken.map(|taken| header + taken.min(message.len() - sent)) {
        Ok(count) if count != 0 => count as c_int,
        _ => WAIT,
    }
}

unsafe extern "C" fn send_transfer<T: Transport>(
    connection: *mut sys::rds_connection,
    operation: *mut sys::rm_rdma_op,
) -> c_int {
    // SAFETY: As in `send`. The operation is part of its message.
    let (path, message) = unsafe {
        (
            Path::<T>::of(connection),
            Message::borrow(sys::ulp_rds_message_of(operation.cast(), false)),
        )
    };
    // The core marks the message as in use before each call, so both operations go in the last.
    if message.traits().has_atomic() {
        return 0;
    }
    T::send_operations(&path, &message).map_or(WAIT, |()| 0)
}

unsafe extern "C" fn send_atomic<T: Transport>(
    connection: *mut sys::rds_connection,
    operation: *mut sys::rm_atomic_op,
) -> c_int {
    // SAFETY: As in `send`. The operation is part of its message.
    let (path, message) = unsafe {
        (
            Path::<T>::of(connection),
            Message::borrow(sys::ulp_rds_message_of(operation.cast(), true)),
        )
    };
    T::send_operations(&path, &message).map_or(WAIT, |()| 0)
}

unsafe extern "C" fn sent_all<T: Transport>(raw: *mut sys::rds_conn_path) {
    // SAFETY: As in `send`.
    let path = unsafe { Path::<T>::from_data((*raw).cp_transport_data) };
    T::sent_all(&path);
}

/// What the core holds for a region. A pointer to it is also one to the region.
#[repr(C)]
struct Lent<R> {
    region: R,
    key: Key,
    /// The core frees it through our table, so the registration must wait for that.
    _registration: Ref<DropQueue>,
}

unsafe extern "C" fn get_region<T: Transport>(
    list: *mut sys::scatterlist,
    count: c_ulong,
    socket: *mut sys::rds_sock,
    key: *mut u32,
    connection: *mut sys::rds_connection,
    start: u64,
    len: u64,
    paging: c_int,
) -> *mut c_void {
    // SAFETY: See the top of the file. The socket is bound, and keeps the module loaded.
    let (inner, local, path) = unsafe {
        let (inner, bound) = (Inner::<T>::get(), &raw const (*socket).rs_bound_sin6);
        let ours = !connection.is_null() && (*connection).c_trans == inner.raw.get();
        (
            inner,
            Address::read(&raw const (*bound).sin6_addr, (*bound).sin6_scope_id),
            ours.then(|| Path::<T>::of(connection)),
        )
    };
    let register = |memory| {
        let place = KBox::<Lent<T::Region>>::new_uninit(GFP_KERNEL)?;
        let (region, key) =
            (inner.transport).register(local, path.as_deref(), memory, &inner.keys)?;
        let value = inner.keys.value_of(&key).ok_or(EINVAL)?;
        let lent = Lent {
            region,
            key,
            _registration: inner.drop_queue.share(),
        };
        Ok((KBox::write(place, lent), value))
    };
    let region: Result<_> = match paging as u32 {
        // SAFETY: The core passes the pages of that range, and gives them up with their list if
        // this succeeds.
        sys::ODP_NOT_NEEDED => unsafe {
            let borrow = || PinnedPages::borrow(list, count, start, len, &inner.drop_queue.share());
            let pages = borrow().or_else(|_| {
                // Regions that the user has freed count against its limit until they are unpinned.
                inner.transport.flush_regions();
                borrow()
            });
            pages.and_then(|pages| {
                let region = register(Lendable::Pinned(pages.clone()));
                pages.settle(region.is_ok());
                region.inspect(|_| sys::kfree(list.cast()))
            })
        },
        paging => register(Lendable::OnDemand {
            start,
            len,
            for_peer: paging == sys::ODP_ZEROBASED,
        }),
    };
    region.map_or_else(Error::to_ptr, |(lent, value)| {
        // SAFETY: The core gives a place for the key.
        unsafe { key.write(value) };
        KBox::into_raw(lent).cast()
    })
}

unsafe extern "C" fn sync_region<T: Transport>(region: *mut c_void, direction: c_int) {
    // SAFETY: It is null, or from `get_region` and held by the caller.
    if let Some(region) = unsafe { region.cast::<T::Region>().as_ref() } {
        region.sync(direction == sys::dma_data_direction::DMA_FROM_DEVICE.0 as c_int);
    }
}

unsafe extern "C" fn free_region<T: Transport>(region: *mut c_void, invalidate: c_int) {
    // SAFETY: It is from `get_region`, and the core frees it once.
    let lent = KBox::into_inner(unsafe { KBox::from_raw(region.cast::<Lent<T::Region>>()) });
    lent.region.free(invalidate != 0);
    drop(lent.key);
}

unsafe extern "C" fn flush_regions<T: Transport>() {
    // SAFETY: See the top of the file.
    unsafe { Inner::<T>::get() }.transport.flush_regions();
}

/// This is also the only call that `rds_sendmsg()` makes after it has queued a message on a
/// connection that is down. It asks for a connect earlier, and may then sleep for long.
unsafe extern "C" fn is_unloading<T: Transport>(connection: *mut sys::rds_connection) -> bool {
    // SAFETY: See the top of the file. The flag is read by atomic operations alone.
    unsafe { sys::ulp_rds_check_unloading(connection, Inner::<T>::get().unloading.as_ptr().cast()) }
}

unsafe extern "C" fn map_tos(tos: u8) -> u8 {
    tos
}
