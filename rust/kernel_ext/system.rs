// SPDX-License-Identifier: GPL-2.0

//! Small questions about the running system.

use core::net::Ipv6Addr;
use kernel::time::{Instant, Monotonic};

/// A point in time.
pub type Time = Instant<Monotonic>;

/// Whether the caller may sleep, as far as the kernel keeps track.
///
/// Interrupt context, disabled interrupts and a held [`BhLock`](crate::lock::BhLock) are always
/// seen. Other spinlocks are seen only with `CONFIG_PREEMPT_COUNT`.
#[inline]
pub fn may_sleep() -> bool {
    // SAFETY: It has no requirements.
    unsafe { sys::ulp_may_sleep() }
}

/// A random number.
pub fn random() -> u64 {
    // SAFETY: It has no requirements.
    unsafe { sys::get_random_u64() }
}

/// The size of main memory in bytes.
pub fn total_memory() -> usize {
    // SAFETY: It has no requirements.
    unsafe { sys::ulp_total_ram_pages() }.saturating_mul(kernel::page::PAGE_SIZE)
}

/// Whether the kernel was built with IPv6, and booted without `ipv6.disable=1`.
pub fn has_ipv6() -> bool {
    // SAFETY: It has no requirements.
    unsafe { sys::ulp_has_ipv6() }
}

/// Whether an interface of the first network namespace has `address`.
pub fn interface_has_address(interface: u32, address: Ipv6Addr) -> bool {
    // SAFETY: Both types are 16 bytes with no invalid values.
    let address = unsafe { core::mem::transmute::<[u8; 16], sys::in6_addr>(address.octets()) };
    // SAFETY: The address is only read, and only during the call.
    unsafe { sys::ulp_interface_has_address(interface as i32, &address) }
}
