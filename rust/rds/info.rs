// SPDX-License-Identifier: GPL-2.0

//! What `getsockopt` tells of counters and connections.

use crate::registration::Inner;
use crate::{Path, Transport};
use core::mem::offset_of;
use kernel::prelude::*;

/// A counter of the core's that transports keep.
#[derive(Clone, Copy, Debug)]
#[repr(u32)]
pub enum CoreCounter {
    /// `copy_to_user`.
    CopiedToUser = sys::ULP_RDS_COPIED_TO_USER,
    /// `recv_drop_bad_checksum`.
    BadChecksum = sys::ULP_RDS_BAD_CHECKSUM,
    /// `recv_ack_required`.
    AcksRequired = sys::ULP_RDS_ACKS_REQUIRED,
    /// `send_rdma_bytes`.
    BytesWritten = sys::ULP_RDS_BYTES_WRITTEN,
    /// `recv_rdma_bytes`.
    BytesRead = sys::ULP_RDS_BYTES_READ,
}

impl CoreCounter {
    /// Adds to it.
    #[inline]
    pub fn add(self, amount: u64) {
        // SAFETY: It has no requirements.
        unsafe { sys::ulp_rds_count(self as u32, amount) };
    }
}

/// The transport's part of `struct rds_info_rdma_connection`, whose names these are.
#[derive(Clone, Copy, Debug, Default)]
#[expect(missing_docs)]
pub struct ConnectionInfo {
    pub gids: [[u8; 16]; 2],
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub max_send_sge: u32,
    pub rdma_mr_max: u32,
    pub rdma_mr_size: u32,
    pub sl: u8,
    pub cache_allocs: u32,
}

/// # Safety
///
/// The core calls it as `stats_info_copy` of `T`'s table.
pub(crate) unsafe extern "C" fn copy_counters<T: Transport>(
    iterator: *mut sys::rds_info_iterator,
    room: c_uint,
) -> c_uint {
    // SAFETY: This is such a callback.
    let transport = &unsafe { Inner::<T>::get() }.transport;
    let mut count = 0;
    while let Some((parts, value)) = transport.counter(count as usize) {
        let mut record = [0; size_of::<sys::rds_info_counter>()];
        let (name, number) = record.split_at_mut(offset_of!(sys::rds_info_counter, value));
        let letters = parts
            .iter()
            .flat_map(|part| part.bytes())
            .take(name.len() - 1);
        name.iter_mut()
            .zip(letters)
            .for_each(|(to, from)| *to = from);
        number.copy_from_slice(&value.to_ne_bytes());
        if count < room {
            // SAFETY: The iterator has room for that many records.
            unsafe { sys::rds_info_copy(iterator, record.as_mut_ptr().cast(), record.len()) };
        }
        count += 1;
    }
    count
}

/// Both records are two addresses and then the same fields.
const TAIL_LEN: usize = size_of::<sys::rds6_info_rdma_connection>() - 2 * 16;
static_assert!(size_of::<sys::rds_info_rdma_connection>() == 2 * 4 + TAIL_LEN);

/// # Safety
///
/// [`list`] has passed it to the core, with a buffer for one record.
unsafe extern "C" fn visit<T: Transport, const ADDRESS_LEN: usize>(
    connection: *mut sys::rds_connection,
    record: *mut c_void,
) -> c_int {
    // SAFETY: This is such a callback, and the core holds the connection.
    if unsafe { (*connection).c_trans != Inner::<T>::get().raw.get() } {
        return 0;
    }
    // SAFETY: It is one of ours, and none is closed until this callback is deregistered.
    let path = unsafe { Path::<T>::of(connection) };
    if ADDRESS_LEN == 4 && !path.local().ip.is_ipv4() {
        return 0;
    }
    let info = T::describe(&path);
    let addresses = [path.local().octets(), path.remote().octets()];
    let sizes = [
        info.max_send_wr,
        info.max_recv_wr,
        info.max_send_sge,
        info.rdma_mr_max,
        info.rdma_mr_size,
    ];
    let sizes = sizes.map(u32::to_ne_bytes);
    let [local, remote] = addresses
        .each_ref()
        .map(|address| address.split_at(16 - ADDRESS_LEN).1);
    let fields: [&[u8]; 6] = [
        local,
        remote,
        info.gids.as_flattened(),
        sizes.as_flattened(),
        &[path.tos(), info.sl, 0, 0],
        &info.cache_allocs.to_ne_bytes(),
    ];
    // SAFETY: It is the buffer that `list` gave, which has this length.
    let record =
        unsafe { core::slice::from_raw_parts_mut(record.cast::<u8>(), 2 * ADDRESS_LEN + TAIL_LEN) };
    record
        .iter_mut()
        .zip(fields.into_iter().flatten())
        .for_each(|(to, from)| *to = *from);
    1
}

/// # Safety
///
/// The core calls it for the option for which [`register`] gave it.
unsafe extern "C" fn list<T: Transport, const ADDRESS_LEN: usize>(
    socket: *mut sys::socket,
    room: c_uint,
    iterator: *mut sys::rds_info_iterator,
    lengths: *mut sys::rds_info_lengths,
) {
    let mut record = [0u64; size_of::<sys::rds6_info_rdma_connection>().div_ceil(8)];
    let (visitor, len) = (visit::<T, ADDRESS_LEN>, 2 * ADDRESS_LEN + TAIL_LEN);
    // SAFETY: The core's arguments are passed on, and the buffer has room for either record.
    unsafe {
        sys::rds_for_each_conn_info(
            socket,
            room,
            iterator,
            lengths,
            Some(visitor),
            record.as_mut_ptr(),
            len,
        )
    };
}

fn options<T: Transport>() -> impl Iterator<Item = (c_int, sys::rds_info_func)> {
    let options: [(u32, sys::rds_info_func); 2] = [
        (sys::RDS_INFO_IB_CONNECTIONS, Some(list::<T, 4>)),
        (sys::RDS6_INFO_IB_CONNECTIONS, Some(list::<T, 16>)),
    ];
    options
        .into_iter()
        .take(if cfg!(CONFIG_IPV6) { 2 } else { 1 })
        .map(|(option, list)| (option as c_int, list))
}

/// # Safety
///
/// `T` stays registered until [`deregister`] has returned.
pub(crate) unsafe fn register<T: Transport>() {
    // SAFETY: The options are in the core's range, and the caller vouches for the callbacks.
    options::<T>().for_each(|(option, list)| unsafe { sys::rds_info_register_func(option, list) });
}

/// # Safety
///
/// It follows [`register`].
pub(crate) unsafe fn deregister<T: Transport>() {
    for (option, list) in options::<T>() {
        // SAFETY: These are what was registered.
        unsafe { sys::rds_info_deregister_func(option, list) };
    }
}
