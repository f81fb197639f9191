// SPDX-License-Identifier: GPL-2.0

//! Fills `struct rds_transport` with callbacks that lead to a [`Transport`].
//!
//! C header: `net/rds/rds.h`
//!
//! Each callback has the same safety requirement: the core calls it as the field of that name in
//! the table of `T`. Its pointers are then alive during the call, and any connection is one of `T`.
//!
//! | Callback | Called by | Context |
//! |---|---|---|
//! | `laddr_check` | `bind()`, and the making of a connection | a task |
//! | `conn_alloc` | the making of a connection | under `rcu_read_lock()` |
//! | `conn_free` | the same, or unloading | perhaps with interrupts off |
//! | `conn_path_*`, `conn_slots_available`, `recv_path` | the path's workqueue | a task |
//! | `xmit*` | `rds_send_xmit()` | a task with no spinlock, or a softirq |
//! | `t_unloading` | all that queues work for a connection | any |

#![allow(
    clippy::missing_safety_doc,
    reason = "the callbacks share the requirement above"
)]

use crate::address::Address;
use crate::instance::{self, Instance};
use crate::message::{Message, HEADER_LEN};
use crate::path::{Path, PathData};
use crate::path_table::ConnKey;
use crate::transport::{Position, Transport};
use crate::{delivery, info, mr_callbacks};
use core::mem::ManuallyDrop;
use kernel::error::from_result;
use kernel::prelude::*;
use kernel_ext::memory::Cursor;

pub(crate) fn table<T: Transport>(module: &'static ThisModule) -> sys::rds_transport {
    sys::rds_transport {
        t_name: *b"infiniband\0\0\0\0\0\0",
        t_owner: module.as_ptr(),
        t_type: sys::RDS_TRANS_IB,
        laddr_check: Some(laddr_check::<T>),
        conn_alloc: Some(conn_alloc::<T>),
        conn_free: Some(conn_free::<T>),
        conn_slots_available: Some(conn_slots_available::<T>),
        conn_path_connect: Some(conn_path_connect::<T>),
        conn_path_shutdown: Some(conn_path_shutdown::<T>),
        xmit_path_prepare: Some(xmit_path_prepare::<T>),
        xmit_path_complete: Some(xmit_path_complete::<T>),
        xmit: Some(xmit::<T>),
        xmit_rdma: Some(xmit_rdma::<T>),
        xmit_atomic: Some(xmit_atomic::<T>),
        recv_path: Some(recv_path::<T>),
        inc_copy_to_user: Some(delivery::inc_copy_to_user::<T>),
        inc_free: Some(delivery::inc_free::<T>),
        stats_info_copy: Some(info::stats_info_copy::<T>),
        get_mr: Some(mr_callbacks::get_mr::<T>),
        sync_mr: Some(mr_callbacks::sync_mr::<T>),
        free_mr: Some(mr_callbacks::free_mr::<T>),
        flush_mrs: Some(mr_callbacks::flush_mrs::<T>),
        t_unloading: Some(t_unloading),
        get_tos_map: Some(get_tos_map),
        // SAFETY: The other fields are flags, a list head and optional callbacks, for which zero is
        // valid.
        ..unsafe { core::mem::zeroed() }
    }
}

/// The path, unless it is closed.
///
/// # Safety
///
/// `conn_path` is a live path of `T`, and the caller runs on its workqueue.
#[inline]
unsafe fn open_path<T: Transport>(
    conn_path: *mut sys::rds_conn_path,
) -> Option<ManuallyDrop<Path<T>>> {
    // SAFETY: `conn_path` is a live path of `T`. If it is not closed now, closing waits for the
    // caller, since it flushes that workqueue.
    let path = unsafe { Path::<T>::from_data((*conn_path).cp_transport_data) };
    (!path.is_closed()).then_some(path)
}

unsafe extern "C" fn laddr_check<T: Transport>(
    net: *mut sys::net,
    address: *const sys::in6_addr,
    scope: u32,
) -> c_int {
    if net != &raw mut sys::init_net {
        return -(sys::EPROTOTYPE as c_int);
    }
    // SAFETY: `address` is alive during the call.
    let address = Address::from_raw(unsafe { *address }, scope);
    // SAFETY: This is a callback of `T`, and `transport` does not outlive it.
    let transport = unsafe { Instance::<T>::get() }.transport();
    from_result(|| transport.laddr_check(address).map(|()| 0))
}

unsafe extern "C" fn conn_alloc<T: Transport>(
    conn: *mut sys::rds_connection,
    _: sys::gfp_t,
) -> c_int {
    from_result(|| {
        // SAFETY: `conn` is alive, and the core has set its namespace.
        if !unsafe { sys::ulp_rds_is_in_first_namespace(conn) } {
            return Err(ENETUNREACH);
        }
        // SAFETY: This is a callback of `T`, and `instance` does not outlive it.
        let instance = unsafe { Instance::<T>::get() };
        // SAFETY: This is `conn_alloc` for `conn`. The table takes `data` through its life, and is
        // emptied before the transport is dropped.
        let data = unsafe { PathData::new(conn, instance.transport()) }?;
        let raw = data.transport_data();
        let key = {
            // SAFETY: `raw` is the data of `conn`, which is alive, and `path` is not cloned.
            let path = unsafe { Path::<T>::from_data(raw) };
            ConnKey::new(path.local(), path.remote(), path.tos())
        };
        instance.paths().insert(key, data)?;
        // SAFETY: `conn` is alive and has its path, and no other task knows of it yet.
        unsafe { (*(*conn).c_path).cp_transport_data = raw };
        Ok(0)
    })
}

unsafe extern "C" fn conn_free<T: Transport>(data: *mut c_void) {
    // SAFETY: This is `conn_free` for `data`, of a connection of `T`.
    unsafe { PathData::<T>::set_freed(data) };
    // SAFETY: This is a callback of `T`, and the instance is used only during it.
    unsafe { Instance::<T>::get() }.paths().note_freed();
}

unsafe extern "C" fn conn_path_connect<T: Transport>(conn_path: *mut sys::rds_conn_path) -> c_int {
    // SAFETY: `conn_path` is a live path of `T`, and this is its `cp_conn_w`.
    if let Some(path) = unsafe { open_path::<T>(conn_path) } {
        // The winner of each race to make a connection gets here, and may sleep.
        Instance::of(&path).paths().remove_freed();
        path.publish();
        T::conn_path_connect(&path);
    }
    0
}

unsafe extern "C" fn conn_path_shutdown<T: Transport>(conn_path: *mut sys::rds_conn_path) {
    // SAFETY: `conn_path` is a live path of `T`, and this is its `cp_down_w`.
    if let Some(path) = unsafe { open_path::<T>(conn_path) } {
        T::conn_path_shutdown(&path);
    }
}

/// Without multipath the core calls this only at the end of a shutdown, when the path is down.
unsafe extern "C" fn conn_slots_available<T: Transport>(conn: *mut sys::rds_connection, _: bool) {
    // SAFETY: `conn` is a live connection of `T`, and this is the `cp_down_w` of its one path.
    if let Some(path) = unsafe { open_path::<T>((*conn).c_path) } {
        path.wake();
    }
}

unsafe extern "C" fn recv_path<T: Transport>(conn_path: *mut sys::rds_conn_path) -> c_int {
    // SAFETY: `conn_path` is a live path of `T`, and this is its `cp_recv_w`.
    let Some(path) = (unsafe { open_path::<T>(conn_path) }) else {
        return 0;
    };
    from_result(|| T::recv_path(&path).map(|()| 0))
}

/// Stops `rds_send_xmit()` until the transport calls it again. After 0, `EAGAIN` or `ENOMEM` the core
/// would spin or poll.
const STOP_XMIT: c_int = -(sys::ENOBUFS as c_int);

unsafe extern "C" fn xmit<T: Transport>(
    conn: *mut sys::rds_connection,
    message: *mut sys::rds_message,
    header_sent: c_uint,
    index: c_uint,
    offset: c_uint,
) -> c_int {
    // SAFETY: `conn` is a connection of `T` that is up. Closing shuts it down first, which waits for
    // `rds_send_xmit()`.
    let path = unsafe { Path::<T>::from_conn(conn) };
    // SAFETY: The core is sending `message` until we return.
    let message = unsafe { Message::borrow(message) };
    let cursor = Cursor {
        index: index as usize,
        offset: offset as usize,
    };
    let sent = message.len_before(cursor.index) + cursor.offset;
    let header = if header_sent == 0 { HEADER_LEN } else { 0 };
    let taken = T::xmit(&path, &message, Position { sent, cursor });
    // The core has a `BUG_ON` for a count that is past the end of the message.
    match taken.map(|taken| header + taken.min(message.len() - sent)) {
        Ok(count) if count != 0 => {
            if header_sent == 0 && !message.is_congestion_map() {
                path.count_sent(message.len());
            }
            count as c_int
        }
        _ => STOP_XMIT,
    }
}

unsafe extern "C" fn xmit_rdma<T: Transport>(
    conn: *mut sys::rds_connection,
    op: *mut sys::rm_rdma_op,
) -> c_int {
    // SAFETY: `conn` is a connection of `T` that is up, and closing waits for `rds_send_xmit()`.
    let path = unsafe { Path::<T>::from_conn(conn) };
    // SAFETY: `op` is the `rdma` of a message that the core is sending until we return.
    let message = unsafe { Message::borrow(sys::ulp_rds_message_of(op.cast(), false)) };
    // The core sets `RDS_MSG_MAPPED` again before `xmit_atomic`, when the transport might already
    // have finished and cleared it. So a message with both operations is handed over there.
    if message.flags().has_atomic() {
        return 0;
    }
    T::xmit_ops(&path, &message).map_or(STOP_XMIT, |()| 0)
}

unsafe extern "C" fn xmit_atomic<T: Transport>(
    conn: *mut sys::rds_connection,
    op: *mut sys::rm_atomic_op,
) -> c_int {
    // SAFETY: `conn` is a connection of `T` that is up, and closing waits for `rds_send_xmit()`.
    let path = unsafe { Path::<T>::from_conn(conn) };
    // SAFETY: `op` is the `atomic` of a message that the core is sending until we return.
    let message = unsafe { Message::borrow(sys::ulp_rds_message_of(op.cast(), true)) };
    T::xmit_ops(&path, &message).map_or(STOP_XMIT, |()| 0)
}

unsafe extern "C" fn xmit_path_prepare<T: Transport>(conn_path: *mut sys::rds_conn_path) {
    // SAFETY: `conn_path` is a path of `T` that is up, and closing waits for `rds_send_xmit()`.
    let path = unsafe { Path::<T>::from_data((*conn_path).cp_transport_data) };
    path.xmit_task().enter();
}

unsafe extern "C" fn xmit_path_complete<T: Transport>(conn_path: *mut sys::rds_conn_path) {
    // SAFETY: `conn_path` is a path of `T` that is up, and closing waits for `rds_send_xmit()`.
    let path = unsafe { Path::<T>::from_data((*conn_path).cp_transport_data) };
    T::xmit_path_complete(&path);
    path.xmit_task().leave();
}

/// This also restarts a connection that [`Path::stop_if_unused`] has stopped. `rds_sendmsg()` asks
/// for a connect before it queues its message, and may sleep for long in between. This is the only
/// callback that it makes afterwards.
unsafe extern "C" fn t_unloading(conn: *mut sys::rds_connection) -> bool {
    // SAFETY: `conn` is alive, and the flag is a static that is only used by atomic operations.
    unsafe { sys::ulp_rds_check_unloading(conn, instance::unloading_flag()) }
}

unsafe extern "C" fn get_tos_map(tos: u8) -> u8 {
    tos
}
