// SPDX-License-Identifier: GPL-2.0

//! The C functions that we take over. Each calls the C library's with the caller's arguments.
//!
//! A thread can be cancelled in most of them, which unwinds through us. So those are `C-unwind`,
//! and nothing with a destructor is alive while the C library's version runs.

#![allow(unsafe_code)]

use crate::Setup;
use libc::{c_char, c_int, c_uint, c_void, mmsghdr, msghdr, pid_t, sockaddr, socklen_t};
use sdp_run::marker::Marker;
use sdp_run::program::{self, PATH_MAX};
use sdp_run::socket::{descriptors, parse_address, ADDRESS_BYTES};
use smallvec::SmallVec;
use std::cell::Cell;
use std::ffi::CStr;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
use std::{io, mem, ptr, slice};

/// `argv` or `envp`: C strings, up to a null pointer.
type Strings = *const *const c_char;

const PTHREAD_CANCEL_DISABLE: c_int = 1;

extern "C" {
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
    static mut environ: Strings;
}

/// Defines, in `next`, the functions that the program would have called without us.
macro_rules! next {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        mod next {
            use super::*;

            #[allow(non_camel_case_types)]
            enum Index { $($name),* }
            const NAMES: &[&str] = &[$(concat!(stringify!($name), "\0")),*];
            static FOUND: [AtomicPtr<c_void>; NAMES.len()] =
                [const { AtomicPtr::new(ptr::null_mut()) }; NAMES.len()];

            fn find(index: usize) -> *mut c_void {
                if FOUND[index].load(Relaxed).is_null() {
                    // SAFETY: Each of `NAMES` ends with a zero byte.
                    let found = unsafe { libc::dlsym(libc::RTLD_NEXT, NAMES[index].as_ptr().cast()) };
                    FOUND[index].store(found, Relaxed);
                }
                FOUND[index].load(Relaxed)
            }

            /// `dlsym` takes a lock, so a signal handler or a child of `vfork` must not need it.
            pub fn find_all() {
                for index in 0..NAMES.len() {
                    find(index);
                }
            }

            $(
                /// # Safety
                ///
                /// As for the C function of this name.
                pub unsafe fn $name($($argument: $type),*) -> $result {
                    type Function = unsafe extern "C-unwind" fn($($type),*) -> $result;
                    let found = find(Index::$name as usize);
                    // SAFETY: It is null, which is `None`, or the C function of this signature.
                    match unsafe { mem::transmute::<*mut c_void, Option<Function>>(found) } {
                        // SAFETY: The caller keeps that function's contract.
                        Some(function) => unsafe { function($($argument),*) },
                        None => {
                            set_errno(libc::ENOSYS);
                            -1
                        }
                    }
                }
            )*
        }
    };
}

next! {
    socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int;
    connect(fd: c_int, to: *const sockaddr, size: socklen_t) -> c_int;
    sendto(fd: c_int, data: *const c_void, length: usize, flags: c_int, to: *const sockaddr,
           size: socklen_t) -> isize;
    sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> isize;
    sendmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int;
    listen(fd: c_int, backlog: c_int) -> c_int;
    accept(fd: c_int, from: *mut sockaddr, size: *mut socklen_t) -> c_int;
    accept4(fd: c_int, from: *mut sockaddr, size: *mut socklen_t, flags: c_int) -> c_int;
    recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> isize;
    recvmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int,
             timeout: *mut c_void) -> c_int;
    close(fd: c_int) -> c_int;
    execve(path: *const c_char, argv: Strings, envp: Strings) -> c_int;
    execvpe(name: *const c_char, argv: Strings, envp: Strings) -> c_int;
    posix_spawn(pid: *mut pid_t, path: *const c_char, actions: *const c_void,
                attributes: *const c_void, argv: Strings, envp: Strings) -> c_int;
    posix_spawnp(pid: *mut pid_t, name: *const c_char, actions: *const c_void,
                 attributes: *const c_void, argv: Strings, envp: Strings) -> c_int;
}

fn set_errno(code: c_int) {
    // SAFETY: This is the address of the calling thread's `errno`.
    unsafe { *libc::__errno_location() = code };
}

thread_local! {
    static INSIDE: Cell<bool> = const { Cell::new(false) };
    /// The socket that this thread made last, if it got the ULP then and has not been used since.
    static MARKED: Cell<Option<RawFd>> = const { Cell::new(None) };
}

/// Runs our own code, which cannot be cancelled and leaves `errno` as it was. The calls that it
/// makes, and those of a signal handler meanwhile, get `None` here and so pass straight through.
fn inside<T>(work: impl FnOnce(&'static Setup) -> T) -> Option<T> {
    if INSIDE.replace(true) {
        return None;
    }
    let code = io::Error::last_os_error().raw_os_error().unwrap_or(0);
    let mut state = 0;
    // SAFETY: `state` can be written.
    unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut state) };
    let result = Setup::get().map(work);
    // SAFETY: As above.
    unsafe { pthread_setcancelstate(state, &mut state) };
    set_errno(code);
    INSIDE.set(false);
    result
}

fn borrow<T>(fd: RawFd, work: impl FnOnce(BorrowedFd<'_>) -> T) -> Option<T> {
    // SAFETY: It is not -1. The program lends it for this call, and `work` neither closes nor keeps
    // it. If it is not open, each of our calls on it fails with EBADF, as the program's does.
    (fd >= 0).then(|| work(unsafe { BorrowedFd::borrow_raw(fd) }))
}

fn mark<T>(fd: RawFd, work: impl FnOnce(Marker<'_>, BorrowedFd<'_>) -> T) -> Option<T> {
    inside(|setup| borrow(fd, |fd| setup.with_marker(|marker| work(marker, fd))))?
}

/// Runs before `main`, as some programs clear their environment or give up their rights.
#[used]
#[link_section = ".init_array"]
static AT_LOAD: extern "C" fn() = at_load;

extern "C" fn at_load() {
    inside(|_| next::find_all());
}

/// Many programs leave their connections for `exit` to close.
#[used]
#[link_section = ".fini_array"]
static AT_EXIT: extern "C" fn() = at_exit;

extern "C" fn at_exit() {
    if Setup::is_logging() {
        for fd in inside(|_| descriptors("self")).unwrap_or_default() {
            mark(fd, |marker, fd| marker.closing(fd));
        }
    }
}

#[no_mangle]
extern "C" fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
    // SAFETY: It takes no pointer.
    let fd = unsafe { next::socket(domain, kind, protocol) };
    let is_tcp = [libc::AF_INET, libc::AF_INET6].contains(&domain)
        && kind & !(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) == libc::SOCK_STREAM
        && [0, libc::IPPROTO_TCP].contains(&protocol);
    let marked = is_tcp && mark(fd, |marker, fd| marker.created(fd)) == Some(true);
    MARKED.set(marked.then_some(fd));
    fd
}

/// # Safety
///
/// `to` is null, or points at `size` readable bytes.
unsafe fn connecting(fd: RawFd, to: *const sockaddr, size: socklen_t) {
    // Saves the usual client a system call.
    if to.is_null() || (MARKED.take() == Some(fd) && !Setup::is_logging()) {
        return;
    }
    let size = ADDRESS_BYTES.min(size as usize);
    // SAFETY: `to` is not null, so the caller vouches for at least `size` bytes.
    let peer = || parse_address(unsafe { slice::from_raw_parts(to.cast(), size) });
    mark(fd, |marker, fd| marker.connecting(fd, peer));
}

/// # Safety
///
/// `message` is null, or is valid as for `sendmsg`.
unsafe fn sending(fd: RawFd, message: *const msghdr, flags: c_int) {
    if flags & libc::MSG_FASTOPEN != 0 && !message.is_null() {
        // SAFETY: It is not null, so the caller vouches for it and for the address in it.
        unsafe { connecting(fd, (*message).msg_name.cast(), (*message).msg_namelen) };
    }
}

#[no_mangle]
unsafe extern "C-unwind" fn connect(fd: c_int, to: *const sockaddr, size: socklen_t) -> c_int {
    // SAFETY: The caller keeps the contract of `connect`.
    unsafe {
        connecting(fd, to, size);
        next::connect(fd, to, size)
    }
}

#[no_mangle]
unsafe extern "C-unwind" fn sendto(
    fd: c_int,
    data: *const c_void,
    length: usize,
    flags: c_int,
    to: *const sockaddr,
    size: socklen_t,
) -> isize {
    // SAFETY: The caller keeps the contract of `sendto`.
    unsafe {
        if flags & libc::MSG_FASTOPEN != 0 {
            connecting(fd, to, size);
        }
        next::sendto(fd, data, length, flags, to, size)
    }
}

#[no_mangle]
unsafe extern "C-unwind" fn sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> isize {
    // SAFETY: The caller keeps the contract of `sendmsg`.
    unsafe {
        sending(fd, message, flags);
        next::sendmsg(fd, message, flags)
    }
}

#[no_mangle]
unsafe extern "C-unwind" fn sendmmsg(
    fd: c_int,
    messages: *mut mmsghdr,
    count: c_uint,
    flags: c_int,
) -> c_int {
    // SAFETY: The caller keeps the contract of `sendmmsg`, and an `mmsghdr` starts with a `msghdr`.
    unsafe {
        if count > 0 {
            sending(fd, messages.cast(), flags);
        }
        next::sendmmsg(fd, messages, count, flags)
    }
}

#[no_mangle]
extern "C" fn listen(fd: c_int, backlog: c_int) -> c_int {
    MARKED.set(None);
    // Before, so that no client comes first. And after, for a port that `listen` has chosen, and so
    // that whoever waits for the log's line can connect.
    mark(fd, |marker, fd| marker.quiet().listening(fd));
    // SAFETY: It takes no pointer.
    let result = unsafe { next::listen(fd, backlog) };
    if result == 0 {
        mark(fd, |marker, fd| marker.listening(fd));
    }
    result
}

fn accepted(listener: RawFd, fd: RawFd) -> c_int {
    if Setup::is_logging() {
        mark(fd, |marker, fd| {
            borrow(listener, |listener| marker.accepted(listener, fd))
        });
    }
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

/// Adopts the descriptors that came with a message.
///
/// # Safety
///
/// The kernel has just filled in `message`.
unsafe fn received(message: *const msghdr) {
    // SAFETY: The kernel has set `msg_controllen` to what it wrote. The CMSG functions stay within
    // that, and each header's `cmsg_len` covers only the descriptors that fitted.
    unsafe {
        let mut control = libc::CMSG_FIRSTHDR(message);
        while !control.is_null() {
            let header = control.read_unaligned();
            if (header.cmsg_level, header.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS) {
                let bytes = header.cmsg_len - libc::CMSG_LEN(0) as usize;
                let first = libc::CMSG_DATA(control).cast::<RawFd>();
                for index in 0..bytes / size_of::<RawFd>() {
                    let fd = first.add(index).read_unaligned();
                    mark(fd, |marker, fd| marker.adopted(fd));
                }
            }
            control = libc::CMSG_NXTHDR(message, control);
        }
    }
}

#[no_mangle]
unsafe extern "C-unwind" fn recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> isize {
    // SAFETY: These are the caller's arguments.
    let result = unsafe { next::recvmsg(fd, message, flags) };
    if result >= 0 {
        // SAFETY: The call has succeeded.
        unsafe { received(message) };
    }
    result
}

#[no_mangle]
unsafe extern "C-unwind" fn recvmmsg(
    fd: c_int,
    messages: *mut mmsghdr,
    count: c_uint,
    flags: c_int,
    timeout: *mut c_void,
) -> c_int {
    // SAFETY: These are the caller's arguments.
    let result = unsafe { next::recvmmsg(fd, messages, count, flags, timeout) };
    for index in 0..usize::try_from(result).unwrap_or(0) {
        // SAFETY: The call has filled in `result` messages.
        unsafe { received(&raw const (*messages.add(index)).msg_hdr) };
    }
    result
}

#[no_mangle]
unsafe extern "C-unwind" fn close(fd: c_int) -> c_int {
    if Setup::is_logging() {
        mark(fd, |marker, fd| marker.closing(fd));
    }
    // SAFETY: The descriptor is the caller's to close.
    unsafe { next::close(fd) }
}

/// # Safety
///
/// `list` is null, or is as [`Strings`] says and unchanged for `'a`.
unsafe fn strings<'a>(list: Strings) -> impl Iterator<Item = &'a CStr> {
    (0..).map_while(move |index| {
        // SAFETY: No earlier entry was null, so the list has this one.
        let entry = (!list.is_null()).then(|| unsafe { *list.add(index) })?;
        // SAFETY: An entry that is not null is a C string.
        (!entry.is_null()).then(|| unsafe { CStr::from_ptr(entry) })
    })
}

#[derive(PartialEq)]
enum Lookup {
    AsGiven,
    InPath,
}

/// Calls `start` with the path and the arguments of `sdp-run --launch`, and returns whether it
/// returned 0. Does nothing for a program that will have this library.
///
/// # Safety
///
/// `name`, `argv` and `envp` are valid as for `execve`, or null.
unsafe fn launched(
    name: *const c_char,
    lookup: Lookup,
    argv: Strings,
    envp: Strings,
    start: impl FnOnce(*const c_char, Strings) -> c_int,
) -> bool {
    if name.is_null() {
        return false;
    }
    let mut room = [0; PATH_MAX];
    let found = inside(|setup| {
        // SAFETY: It is not null, so the caller vouches for it.
        let mut path = unsafe { CStr::from_ptr(name) };
        if lookup == Lookup::InPath {
            // SAFETY: The C library keeps `environ` such a list, and its own search reads it too.
            let mut own = unsafe { strings(environ) };
            let directories = own.find_map(|it| it.to_bytes().strip_prefix(b"PATH="));
            path = program::search(path, directories, &mut room)?;
        }
        // SAFETY: The caller vouches for `envp`.
        let launcher = setup.launcher_for(path, unsafe { strings(envp) })?;
        Some([launcher, sdp_run::LAUNCH, path].map(CStr::as_ptr))
    });
    let Some(prefix) = found.flatten() else {
        return false;
    };
    // What a child of `vfork` allocates, its parent never gets back.
    let mut words = SmallVec::<[_; 256]>::from_slice(&prefix);
    // SAFETY: The caller vouches for `argv`.
    words.extend(unsafe { strings(argv) }.map(CStr::as_ptr));
    words.push(ptr::null());
    start(words[0], words.as_ptr()) == 0
}

#[no_mangle]
unsafe extern "C" fn execve(path: *const c_char, argv: Strings, envp: Strings) -> c_int {
    // SAFETY: The caller keeps the contract of `execve`, and `launched` passes valid strings.
    unsafe {
        let start = |path, argv| next::execve(path, argv, envp);
        launched(path, Lookup::AsGiven, argv, envp, start);
        start(path, argv)
    }
}

#[no_mangle]
unsafe extern "C" fn execvpe(name: *const c_char, argv: Strings, envp: Strings) -> c_int {
    // SAFETY: The caller keeps the contract of `execvpe`, and `launched` passes valid strings.
    unsafe {
        let start = |path, argv| next::execve(path, argv, envp);
        launched(name, Lookup::InPath, argv, envp, start);
        next::execvpe(name, argv, envp)
    }
}

#[no_mangle]
unsafe extern "C" fn execv(path: *const c_char, argv: Strings) -> c_int {
    // SAFETY: This is what `execv` is defined to do.
    unsafe { execve(path, argv, environ) }
}

#[no_mangle]
unsafe extern "C" fn execvp(name: *const c_char, argv: Strings) -> c_int {
    // SAFETY: This is what `execvp` is defined to do.
    unsafe { execvpe(name, argv, environ) }
}

macro_rules! spawn {
    ($function:ident, $lookup:expr) => {
        #[no_mangle]
        unsafe extern "C" fn $function(
            pid: *mut pid_t,
            name: *const c_char,
            actions: *const c_void,
            attributes: *const c_void,
            argv: Strings,
            envp: Strings,
        ) -> c_int {
            // SAFETY: The caller keeps the function's contract, and `launched` passes valid strings.
            unsafe {
                let start =
                    |name, argv| next::$function(pid, name, actions, attributes, argv, envp);
                if launched(name, $lookup, argv, envp, start) {
                    return 0;
                }
                start(name, argv)
            }
        }
    };
}

spawn!(posix_spawn, Lookup::AsGiven);
spawn!(posix_spawnp, Lookup::InPath);
