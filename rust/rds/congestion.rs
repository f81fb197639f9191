// SPDX-License-Identifier: GPL-2.0

//! Wraps `struct rds_cong_map`: a bit for each port of one address, set while it is congested.
//!
//! C header: `net/rds/rds.h`
//!
//! Senders read a map without a lock. The core frees its maps only when it is unloaded.

use crate::instance::Instance;
use crate::path::{Path, PathOps};
use crate::transport::Payload;
use kernel::page::PAGE_SIZE;
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};

const MAP_LEN: usize = sys::RDS_CONG_MAP_BYTES as usize;

/// Replaces the peer's map, and wakes those who waited for a port that is now clear. Each piece
/// of `bytes` must be whole words.
pub fn update_remote<T: PathOps>(path: &Path<T>, bytes: &impl Payload) -> Result {
    if bytes.len() != MAP_LEN || bytes.pieces().any(|piece| piece.len() % 8 != 0) {
        return Err(EINVAL);
    }
    // SAFETY: `path.conn()` is alive, and its `c_fcong` never changes.
    let map = unsafe { (*path.conn()).c_fcong };
    // SAFETY: `map` is alive, and its `m_page_addrs` never change.
    let pages = unsafe { (*map).m_page_addrs };
    let places = pages
        .into_iter()
        .flat_map(|page| (page..page + MAP_LEN.min(PAGE_SIZE)).step_by(8));
    let words = bytes.pieces().flat_map(|piece| piece.chunks_exact(8));
    let mut cleared = 0;
    for (place, new) in places.zip(words.filter_map(<[u8]>::first_chunk)) {
        let new = u64::from_ne_bytes(*new);
        // SAFETY: `place` is an aligned word of a page of `map`, which the core uses only by bit
        // operations.
        let word = unsafe { Atomic::<u64>::from_ptr(place as *mut u64) };
        cleared |= word.load(Relaxed) & !new;
        word.store(new, Relaxed);
    }
    // SAFETY: `map` is alive.
    unsafe { sys::rds_cong_map_updated(map, u64::from_le(cleared)) };
    Ok(())
}

/// Marks a port of this host as congested or not, and has a change sent to every peer of that
/// address. The core changes the same bit whenever a socket passes its `SO_RCVBUF` or half of it.
pub fn set_local_port<T: PathOps>(path: &Path<T>, port: u16, is_congested: bool) {
    // SAFETY: `path.conn()` is alive.
    let has_changed = unsafe { sys::ulp_rds_set_congested(path.conn(), port, is_congested) };
    if has_changed {
        let paths = Instance::of(path).paths();
        paths.for_each_from(path.local().ip, |other| {
            // SAFETY: `other.conn()` and `path.conn()` are alive.
            unsafe { sys::ulp_rds_send_map_of(other.conn(), path.conn()) };
        });
    }
}

/// Wakes those who wait on this host's own map. A loopback connection shares that map with its
/// peer, and does this in place of sending it.
pub fn announce_local<T: PathOps>(path: &Path<T>) {
    // SAFETY: `path.conn()` is alive, and so is its `c_lcong`.
    unsafe { sys::rds_cong_map_updated((*path.conn()).c_lcong, u64::MAX) };
}
