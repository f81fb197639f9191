// SPDX-License-Identifier: GPL-2.0

//! The C functions that we take over, and safe forms of the calls that the rest needs.
//!
//! A thread can be cancelled in `connect` or `accept`, which unwinds through us. So those are
//! `C-unwind`, and nothing with a destructor is alive while the C library's version runs.

#![allow(unsafe_code)]

use crate::memory::{self, Interest};
use crate::options::{self, Name};
use libc::{c_int, c_void, epoll_event, sockaddr, socklen_t};
use socket2::{SockAddr, SockAddrStorage};
use std::cell::Cell;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
use std::{mem, ptr};

const PTHREAD_CANCEL_DISABLE: c_int = 1;

extern "C" {
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
}

/// Defines, in `next`, the functions that the program would have called without us.
macro_rules! next {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        mod next {
            use super::*;
            $(
                /// # Safety
                ///
                /// As for the C function of this name.
                pub unsafe fn $name($($argument: $type),*) -> c_int {
                    type Function = unsafe extern "C-unwind" fn($($type),*) -> c_int;
                    static FOUND: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
                    if FOUND.load(Relaxed).is_null() {
                        let name = concat!(stringify!($name), "\0").as_ptr().cast();
                        // SAFETY: `name` ends with a zero byte.
                        FOUND.store(unsafe { libc::dlsym(libc::RTLD_NEXT, name) }, Relaxed);
                    }
                    let found = FOUND.load(Relaxed);
                    // SAFETY: It is null, which is `None`, or the C function of this signature.
                    match unsafe { mem::transmute::<*mut c_void, Option<Function>>(found) } {
                        // SAFETY: The caller keeps that function's contract.
                        Some(function) => unsafe { function($($argument),*) },
                        None => fail(libc::ENOSYS),
                    }
                }
            )*
        }
    };
}

next! {
    connect(fd: c_int, to: *const sockaddr, size: socklen_t);
    listen(fd: c_int, backlog: c_int);
    accept(fd: c_int, from: *mut sockaddr, size: *mut socklen_t);
    accept4(fd: c_int, from: *mut sockaddr, size: *mut socklen_t, flags: c_int);
    setsockopt(fd: c_int, level: c_int, name: c_int, value: *const c_void, size: socklen_t);
    getsockopt(fd: c_int, level: c_int, name: c_int, value: *mut c_void, size: *mut socklen_t);
    epoll_ctl(epoll: c_int, operation: c_int, fd: c_int, event: *mut epoll_event);
}

fn errno() -> c_int {
    io::Error::last_os_error().raw_os_error().unwrap_or(0)
}

fn fail(code: c_int) -> c_int {
    // SAFETY: This is the address of the calling thread's `errno`.
    unsafe { *libc::__errno_location() = code };
    -1
}

fn checked(result: c_int) -> io::Result<c_int> {
    match result {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(result),
    }
}

fn returned(result: io::Result<c_int>) -> c_int {
    result.unwrap_or_else(|error| fail(error.raw_os_error().unwrap_or(libc::EIO)))
}

thread_local! {
    static INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// Runs our own code, which cannot be cancelled and leaves `errno` as it was. The calls that it
/// makes, and those of a signal handler meanwhile, get `None` here and so pass straight through.
fn inside<T>(work: impl FnOnce(&'static crate::Setup) -> Option<T>) -> Option<T> {
    if INSIDE.replace(true) {
        return None;
    }
    let (code, mut state) = (errno(), 0);
    // SAFETY: `state` can be written.
    unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut state) };
    let result = crate::setup().and_then(work);
    // SAFETY: As above.
    unsafe { pthread_setcancelstate(state, &mut state) };
    fail(code);
    INSIDE.set(false);
    result
}

/// Lends `work` a descriptor of the program's, if it is open.
fn borrow<T>(fd: RawFd, work: impl FnOnce(BorrowedFd<'_>) -> Option<T>) -> Option<T> {
    // SAFETY: This request has no argument and changes nothing.
    checked(unsafe { libc::fcntl(fd, libc::F_GETFD) }).ok()?;
    // SAFETY: It is open, and the program has handed it to the call that we are part of.
    work(unsafe { BorrowedFd::borrow_raw(fd) })
}

/// Runs before `main`, as some programs clear their environment or give up their rights.
#[used]
#[link_section = ".init_array"]
static AT_LOAD: extern "C" fn() = at_load;

extern "C" fn at_load() {
    inside(|_| Some(()));
    // SAFETY: The handlers are safe functions, and are removed if this library is unloaded.
    unsafe { libc::pthread_atfork(Some(before_fork), Some(after_fork), Some(after_fork)) };
}

extern "C" fn before_fork() {
    if !INSIDE.replace(true) {
        INSIDE.set(memory::hold());
    }
}

extern "C" fn after_fork() {
    if memory::release() {
        INSIDE.set(false);
    }
}

/// # Safety
///
/// `address` is null, or points at `size` readable bytes.
unsafe fn internet(address: *const sockaddr, size: socklen_t) -> Option<SocketAddr> {
    let (mut copy, length) = (SockAddrStorage::zeroed(), size as usize);
    if address.is_null() || length > size_of::<SockAddrStorage>() {
        return None;
    }
    // SAFETY: The caller vouches for the source, and `copy` has room and is all integers.
    unsafe { ptr::copy_nonoverlapping(address.cast::<u8>(), (&raw mut copy).cast(), length) };
    // SAFETY: All of `copy` is initialised, whichever family it names.
    let found = unsafe { SockAddr::new(copy, size) }.as_socket()?;
    (size >= SockAddr::from(found).len()).then_some(found)
}

#[no_mangle]
unsafe extern "C-unwind" fn connect(fd: c_int, to: *const sockaddr, size: socklen_t) -> c_int {
    let by_sdp = inside(|setup| {
        // SAFETY: The caller keeps the contract of `connect`.
        let peer = unsafe { internet(to, size) }?;
        borrow(fd, |fd| Some(crate::connect::by_sdp(setup, fd, peer)))
    });
    if by_sdp == Some(true) {
        return 0;
    }
    // SAFETY: These are the caller's arguments.
    unsafe { next::connect(fd, to, size) }
}

#[no_mangle]
extern "C" fn listen(fd: c_int, backlog: c_int) -> c_int {
    let fresh = inside(|_| borrow(fd, |fd| Some(options::is_unused_tcp(fd))));
    // SAFETY: It takes no pointer.
    let result = unsafe { next::listen(fd, backlog) };
    if result == 0 && fresh == Some(true) {
        inside(|setup| borrow(fd, |fd| crate::listen::add_sdp(setup, fd, backlog)));
    }
    result
}

fn accepted(listener: RawFd, fd: RawFd) -> c_int {
    inside(|setup| {
        if !crate::listen::attends_accepts(setup) {
            return None;
        }
        borrow(listener, |listener| {
            borrow(fd, |fd| crate::listen::accepted(setup, listener, fd))
        })
    });
    fd
}

#[no_mangle]
unsafe extern "C-unwind" fn accept(fd: c_int, from: *mut sockaddr, size: *mut socklen_t) -> c_int {
    // SAFETY: These are the caller's arguments.
    accepted(fd, unsafe { next::accept(fd, from, size) })
}

#[no_mangle]
unsafe extern "C-unwind" fn accept4(
    fd: c_int,
    from: *mut sockaddr,
    size: *mut socklen_t,
    flags: c_int,
) -> c_int {
    // SAFETY: These are the caller's arguments.
    accepted(fd, unsafe { next::accept4(fd, from, size, flags) })
}

#[no_mangle]
unsafe extern "C" fn setsockopt(
    fd: c_int,
    level: c_int,
    name: c_int,
    value: *const c_void,
    size: socklen_t,
) -> c_int {
    // SAFETY: `value` and `size` are the caller's.
    let call = |fd| unsafe { next::setsockopt(fd, level, name, value, size) };
    let set = |fd: BorrowedFd<'_>| checked(call(fd.as_raw_fd()));
    inside(|_| borrow(fd, |fd| Some(options::on_set(fd, (level, name), set))))
        .map_or_else(|| call(fd), returned)
}

#[no_mangle]
unsafe extern "C" fn getsockopt(
    fd: c_int,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    size: *mut socklen_t,
) -> c_int {
    // SAFETY: `value` and `size` are the caller's.
    let call = |fd| unsafe { next::getsockopt(fd, level, name, value, size) };
    let result = call(fd);
    if result == 0 || !options::means_missing(&io::Error::last_os_error()) {
        return result;
    }
    inside(|_| {
        let stand_in = borrow(fd, |fd| options::stand_in(fd, level))?;
        Some(checked(call(stand_in.as_raw_fd())))
    })
    .map_or(result, returned)
}

#[no_mangle]
unsafe extern "C" fn epoll_ctl(
    epoll: c_int,
    operation: c_int,
    fd: c_int,
    event: *mut epoll_event,
) -> c_int {
    // SAFETY: These are the caller's arguments.
    let result = unsafe { next::epoll_ctl(epoll, operation, fd, event) };
    if result == 0 {
        let interest = (operation != libc::EPOLL_CTL_DEL).then(|| {
            // SAFETY: The kernel has just read it, as it does for all but a deletion.
            let epoll_event { events, u64: data } = unsafe { event.read_unaligned() };
            Interest { events, data }
        });
        inside(|_| memory::lock().note_interest(fd, epoll, interest));
    }
    result
}

/// Reads an option that is plain data into `value`, and returns the part that it fills.
pub fn option<'a>(fd: BorrowedFd<'_>, name: Name, value: &'a mut [u8]) -> io::Result<&'a [u8]> {
    let (start, mut size) = (value.as_mut_ptr().cast(), value.len() as socklen_t);
    // SAFETY: `start` points at `size` writable bytes.
    checked(unsafe { next::getsockopt(fd.as_raw_fd(), name.0, name.1, start, &mut size) })?;
    Ok(&value[..value.len().min(size as usize)])
}

pub fn set_option(fd: BorrowedFd<'_>, name: Name, value: &[u8]) -> io::Result<()> {
    let (start, size) = (value.as_ptr().cast(), value.len() as socklen_t);
    // SAFETY: `start` points at `size` readable bytes.
    checked(unsafe { next::setsockopt(fd.as_raw_fd(), name.0, name.1, start, size) }).map(drop)
}

/// Whether an error waits to be collected. Unlike `SO_ERROR`, this leaves it there.
pub fn has_error(fd: BorrowedFd<'_>) -> bool {
    let mut entry = libc::pollfd {
        fd: fd.as_raw_fd(),
        events: 0,
        revents: 0,
    };
    // SAFETY: `entry` is one writable entry.
    unsafe { libc::poll(&mut entry, 1, 0) };
    entry.revents & libc::POLLERR != 0
}

/// Puts `fd` into an epoll set, or with `None` takes it out.
pub fn watch(epoll: RawFd, fd: BorrowedFd<'_>, interest: Option<Interest>) -> io::Result<()> {
    let (operation, Interest { events, data }) = match interest {
        Some(interest) => (libc::EPOLL_CTL_ADD, interest),
        None => (libc::EPOLL_CTL_DEL, Interest::default()),
    };
    let mut event = epoll_event { events, u64: data };
    // SAFETY: `event` can be read.
    checked(unsafe { next::epoll_ctl(epoll, operation, fd.as_raw_fd(), &mut event) }).map(drop)
}

/// Makes `old` a descriptor of `new`'s file, with the flags and the owner that it had.
pub fn replace(old: BorrowedFd<'_>, new: impl AsFd) -> io::Result<()> {
    let (old, new) = (old.as_raw_fd(), new.as_fd().as_raw_fd());
    // SAFETY: Each request below takes an integer or nothing.
    let control = |fd, request, value: c_int| unsafe { libc::fcntl(fd, request, value) };
    checked(control(
        new,
        libc::F_SETFL,
        checked(control(old, libc::F_GETFL, 0))?,
    ))?;
    control(new, libc::F_SETOWN, control(old, libc::F_GETOWN, 0));
    let closes = checked(control(old, libc::F_GETFD, 0))? & libc::FD_CLOEXEC != 0;
    // SAFETY: `old` stays open throughout, and is the program's: no Rust value owns it.
    checked(unsafe { libc::dup3(new, old, if closes { libc::O_CLOEXEC } else { 0 }) }).map(drop)
}
