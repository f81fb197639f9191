// SPDX-License-Identifier: GPL-2.0

//! What `getsockopt()` tells of counters and connections: `struct rds_info_counter`,
//! `struct rds_info_rdma_connection` and `struct rds6_info_rdma_connection`.
//!
//! C headers: `include/uapi/linux/rds.h` and `net/rds/info.h`

use crate::address::Address;
use crate::instance::Instance;
use crate::path::Path;
use crate::transport::{ConnectionInfo, Transport};
use core::mem::offset_of;
use kernel::prelude::*;

const COUNTER_LEN: usize = size_of::<sys::rds_info_counter>();

/// Both records of a connection are two addresses and then the same fields.
const TAIL_LEN: usize = size_of::<sys::rds6_info_rdma_connection>() - 2 * 16;
static_assert!(size_of::<sys::rds_info_rdma_connection>() == 2 * 4 + TAIL_LEN);

/// Fills the start of `to` with as much of `from` as fits.
fn fill(to: &mut [u8], from: impl Iterator<Item = u8>) {
    for (to, from) in to.iter_mut().zip(from) {
        *to = from;
    }
}

/// A name that is too long is cut, so that it still ends in a NUL.
fn counter_record(name_parts: [&str; 3], value: u64) -> [u8; COUNTER_LEN] {
    let mut record = [0; COUNTER_LEN];
    let (name, number) = record.split_at_mut(offset_of!(sys::rds_info_counter, value));
    let letters = name_parts.iter().flat_map(|part| part.bytes());
    fill(name, letters.take(name.len() - 1));
    number.copy_from_slice(&value.to_ne_bytes());
    record
}

/// Writes the record whose addresses are the last `ADDRESS_LEN` bytes of each of `ends`.
fn write_conn_record<const ADDRESS_LEN: usize>(
    record: &mut [u8],
    ends: [Address; 2],
    tos: u8,
    info: &ConnectionInfo,
) {
    let [local, remote] = ends.map(Address::octets);
    let sizes = [
        info.max_send_wr,
        info.max_recv_wr,
        info.max_send_sge,
        info.rdma_mr_max,
        info.rdma_mr_size,
    ];
    let sizes = sizes.map(u32::to_ne_bytes);
    let fields: [&[u8]; 6] = [
        local.split_at(16 - ADDRESS_LEN).1,
        remote.split_at(16 - ADDRESS_LEN).1,
        info.gids.as_flattened(),
        sizes.as_flattened(),
        &[tos, info.sl, 0, 0],
        &info.cache_allocs.to_ne_bytes(),
    ];
    fill(record, fields.into_iter().flatten().copied());
}

/// Copies as many counters as there is room for, `avail`. Returns how many there are.
///
/// # Safety
///
/// The core calls it as the `stats_info_copy` of `T`.
pub(crate) unsafe extern "C" fn stats_info_copy<T: Transport>(
    iter: *mut sys::rds_info_iterator,
    avail: c_uint,
) -> c_uint {
    // SAFETY: This is a callback of `T`, and `transport` does not outlive it.
    let transport = unsafe { Instance::<T>::get() }.transport();
    let mut count = 0;
    while let Some((name_parts, value)) = transport.counter(count as usize) {
        if count < avail {
            let mut record = counter_record(name_parts, value);
            // SAFETY: `iter` has room for `avail` records, of which we have copied `count`.
            unsafe { sys::rds_info_copy(iter, record.as_mut_ptr().cast(), record.len()) };
        }
        count += 1;
    }
    count
}

/// Writes the record of `conn` and returns 1, or returns 0 if it has none in this list.
///
/// # Safety
///
/// [`list_conns`] has passed it to the core, with `record` as the buffer.
unsafe extern "C" fn visit_conn<T: Transport, const ADDRESS_LEN: usize>(
    conn: *mut sys::rds_connection,
    record: *mut c_void,
) -> c_int {
    // SAFETY: This is a callback of `T`, and `instance` does not outlive it.
    let instance = unsafe { Instance::<T>::get() };
    // SAFETY: The core keeps `conn` alive during the call, and `c_trans` never changes.
    if unsafe { (*conn).c_trans } != instance.raw() {
        return 0;
    }
    // SAFETY: `conn` is a connection of `T`, and none is closed until `deregister` has returned.
    let path = unsafe { Path::<T>::from_conn(conn) };
    if ADDRESS_LEN == 4 && !path.local().ip.is_ipv4() {
        return 0;
    }
    // SAFETY: `record` is the buffer of `list_conns`, which is initialised and has this length.
    let record =
        unsafe { core::slice::from_raw_parts_mut(record.cast::<u8>(), 2 * ADDRESS_LEN + TAIL_LEN) };
    let ends = [path.local(), path.remote()];
    write_conn_record::<ADDRESS_LEN>(record, ends, path.tos(), &T::conn_info(&path));
    1
}

/// An `rds_info_func`.
///
/// # Safety
///
/// The core calls it for the option for which [`register`] gave it.
unsafe extern "C" fn list_conns<T: Transport, const ADDRESS_LEN: usize>(
    socket: *mut sys::socket,
    avail: c_uint,
    iter: *mut sys::rds_info_iterator,
    lengths: *mut sys::rds_info_lengths,
) {
    let mut record = [0u64; size_of::<sys::rds6_info_rdma_connection>().div_ceil(8)];
    // SAFETY: The first four arguments are the core's own, and `record` has room for either record.
    unsafe {
        sys::rds_for_each_conn_info(
            socket,
            avail,
            iter,
            lengths,
            Some(visit_conn::<T, ADDRESS_LEN>),
            record.as_mut_ptr(),
            2 * ADDRESS_LEN + TAIL_LEN,
        )
    };
}

fn options<T: Transport>() -> impl Iterator<Item = (c_int, sys::rds_info_func)> {
    let options: [(u32, sys::rds_info_func); 2] = [
        (sys::RDS_INFO_IB_CONNECTIONS, Some(list_conns::<T, 4>)),
        (sys::RDS6_INFO_IB_CONNECTIONS, Some(list_conns::<T, 16>)),
    ];
    options
        .into_iter()
        .take(if cfg!(CONFIG_IPV6) { 2 } else { 1 })
        .map(|(option, list)| (option as c_int, list))
}

/// # Safety
///
/// The instance of `T` stays installed until [`deregister`] has returned.
pub(crate) unsafe fn register<T: Transport>() {
    for (option, list) in options::<T>() {
        // SAFETY: `option` is in the core's range, and `list` can be called by our own requirement.
        unsafe { sys::rds_info_register_func(option, list) };
    }
}

/// Waits for the calls that are running.
///
/// # Safety
///
/// It follows [`register`].
pub(crate) unsafe fn deregister<T: Transport>() {
    for (option, list) in options::<T>() {
        // SAFETY: `register` has given `list` for `option`.
        unsafe { sys::rds_info_deregister_func(option, list) };
    }
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kunit_tests(rds_info)]
mod tests {
    use super::*;
    use core::net::Ipv4Addr;

    #[test]
    fn a_long_name_keeps_its_nul_and_spares_the_value() {
        let part = "0123456789abcdef";
        let record = counter_record([part; 3], u64::MAX);
        let (name, value) = record.split_at(offset_of!(sys::rds_info_counter, value));
        assert_eq!(name, b"0123456789abcdef0123456789abcde\0");
        assert_eq!(value, [0xff; 8]);
    }

    #[test]
    fn an_ipv4_record_has_the_layout_of_its_c_structure() {
        type Record = sys::rds_info_rdma_connection;
        let ends = [1, 2].map(|host| Address {
            ip: Ipv4Addr::new(10, 0, 0, host).into(),
            scope: 0,
        });
        let info = ConnectionInfo {
            gids: [[3; 16], [4; 16]],
            max_send_wr: 5,
            max_recv_wr: 6,
            max_send_sge: 7,
            rdma_mr_max: 8,
            rdma_mr_size: 9,
            sl: 10,
            cache_allocs: 11,
        };
        let mut bytes = [0; size_of::<Record>()];
        write_conn_record::<4>(&mut bytes, ends, 12, &info);
        // SAFETY: `bytes` has the size of a `Record`, for which any bytes are valid.
        let record: Record = unsafe { core::mem::transmute(bytes) };
        assert_eq!(record.src_addr.to_ne_bytes(), [10, 0, 0, 1]);
        assert_eq!(record.dst_addr.to_ne_bytes(), [10, 0, 0, 2]);
        assert_eq!([record.src_gid, record.dst_gid], info.gids);
        assert_eq!(
            [record.max_send_wr, record.max_recv_wr, record.max_send_sge],
            [5, 6, 7]
        );
        assert_eq!([record.rdma_mr_max, record.rdma_mr_size], [8, 9]);
        assert_eq!((record.sl, record.cache_allocs, record.tos), (10, 11, 12));
    }
}
