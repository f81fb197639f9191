// SPDX-License-Identifier: GPL-2.0

//! The entry point, and safe forms of the system calls that `rustix` lacks.
//!
//! Header: `include/uapi/linux/seccomp.h`.

#![allow(unsafe_code)]

use libc::{c_char, c_int, c_long, seccomp_notif, sock_filter};
use std::ffi::{CStr, CString};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::{io, process, ptr};

const SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP: libc::c_ulong = 1;

extern "C" {
    static mut environ: *const *const c_char;
}

/// In the place of Rust's start-up, which ignores SIGPIPE and opens closed standard descriptors.
/// The program must inherit both as we did.
#[cfg_attr(not(test), no_mangle)]
#[cfg_attr(test, allow(dead_code))]
extern "C" fn main() -> c_int {
    process::exit(crate::start().into())
}

fn checked(result: impl Into<c_long>) -> io::Result<c_int> {
    match result.into() {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result as c_int),
    }
}

fn pointers(argv: &[CString]) -> Vec<*const c_char> {
    let words = argv.iter().map(|it| it.as_ptr());
    words.chain([ptr::null()]).collect()
}

pub fn execvp(name: &CStr, argv: &[CString]) -> io::Error {
    // SAFETY: These are C strings, and their list ends with a null pointer.
    unsafe { libc::execvp(name.as_ptr(), pointers(argv).as_ptr()) };
    io::Error::last_os_error()
}

/// The bare system call. The preload library's `execv` would hand the program back to us.
pub fn execv(path: &CStr, argv: &[CString]) -> io::Error {
    let argv = pointers(argv);
    // SAFETY: These are C strings, and both lists end with a null pointer.
    unsafe { libc::syscall(libc::SYS_execve, path.as_ptr(), argv.as_ptr(), environ) };
    io::Error::last_os_error()
}

/// The bare system call, which takes numbers that are no descriptor.
pub fn listen(fd: c_int, backlog: c_int) -> io::Result<c_int> {
    // SAFETY: It takes no pointer.
    checked(unsafe { libc::syscall(libc::SYS_listen, fd, backlog) })
}

fn open_descriptors() -> impl Iterator<Item = c_int> {
    let listed = sdp_run::socket::descriptors("self").into_iter();
    // SAFETY: This request has no argument and changes nothing.
    listed.filter(|&fd| unsafe { libc::fcntl(fd, libc::F_GETFD) } == 0)
}

/// Lends each descriptor that the program will inherit.
pub fn for_each_inherited(work: impl Fn(BorrowedFd<'_>)) {
    for fd in open_descriptors() {
        // SAFETY: It is open, and no value owns it: ours are all close-on-exec.
        work(unsafe { BorrowedFd::borrow_raw(fd) });
    }
}

/// Closes what was inherited, but for the standard descriptors.
pub fn close_inherited() {
    for fd in open_descriptors().filter(|&fd| fd > libc::STDERR_FILENO) {
        // SAFETY: No value owns it: ours are all close-on-exec.
        unsafe { libc::close(fd) };
    }
}

pub fn block_signals() {
    let mut all = MaybeUninit::uninit();
    // SAFETY: `sigfillset` initialises the set that `sigprocmask` reads.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::sigprocmask(libc::SIG_SETMASK, all.as_ptr(), ptr::null_mut());
    }
}

#[derive(PartialEq)]
pub enum Fork {
    Parent,
    Child,
}

pub fn fork() -> io::Result<Fork> {
    // SAFETY: No other thread can hold a lock: this program's only one, in `launch`, is joined
    // before anything else is done.
    match checked(unsafe { libc::fork() })? {
        0 => Ok(Fork::Child),
        _ => Ok(Fork::Parent),
    }
}

/// Puts the calling thread under a seccomp filter, and returns the descriptor of its listener.
pub fn install_filter(filter: &[sock_filter]) -> io::Result<OwnedFd> {
    let program = libc::sock_fprog {
        len: filter.len() as u16,
        filter: filter.as_ptr().cast_mut(),
    };
    // Once a call has been received, no signal handler interrupts it. And this is no sandbox, so it
    // needs none of the mitigations that would slow the program.
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER
        | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV
        | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    let mode = libc::SECCOMP_SET_MODE_FILTER;
    // SAFETY: `program` points at no less than `len` instructions, which the kernel only reads.
    let fd = checked(unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &program) })?;
    // SAFETY: With `NEW_LISTENER`, the result is a new descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// The end of a seccomp filter at which its notifications arrive.
///
/// # Invariants
///
/// `last` points at a mapping that is never unmapped. It is shared with forked copies of this
/// value, and no reference to it is ever made.
pub struct Listener {
    fd: OwnedFd,
    last: *mut seccomp_notif,
}

impl Listener {
    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        let size = size_of::<seccomp_notif>();
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let kind = libc::MAP_SHARED | libc::MAP_ANONYMOUS;
        // SAFETY: A new mapping at an address of the kernel's choice disturbs nothing.
        let last = unsafe { libc::mmap(ptr::null_mut(), size, access, kind, -1, 0) }.cast();
        if last == libc::MAP_FAILED.cast() {
            return Err(io::Error::last_os_error());
        }
        // Wakes us on the caller's processor, which is about to be idle.
        let flags = SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP;
        // SAFETY: This request takes its flags by value.
        unsafe { libc::ioctl(fd.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, flags) };
        Ok(Self { fd, last })
    }

    /// # Safety
    ///
    /// `argument` is valid for what `request` reads and writes.
    unsafe fn control<T>(&self, request: libc::Ioctl, argument: *const T) -> io::Result<c_int> {
        // SAFETY: The caller vouches for the argument.
        checked(unsafe { libc::ioctl(self.fd.as_raw_fd(), request, argument) })
    }

    pub fn receive(&self) -> io::Result<seccomp_notif> {
        // SAFETY: `last` is mapped (type invariant), and is of the type that this request fills.
        unsafe {
            self.last.write_bytes(0, 1);
            self.control(libc::SECCOMP_IOCTL_NOTIF_RECV, self.last)?;
        }
        Ok(self.last_received())
    }

    /// What this process or a forked copy received last. It may have died before it could answer.
    pub fn last_received(&self) -> seccomp_notif {
        // SAFETY: `last` is mapped (type invariant), and any bytes are a valid `seccomp_notif`.
        unsafe { self.last.read_volatile() }
    }

    /// Whether the caller still waits, and so still has the pid that its notification gave.
    pub fn is_waiting(&self, id: u64) -> bool {
        // SAFETY: This request reads a `u64`.
        unsafe { self.control(libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &id) }.is_ok()
    }

    /// Gives the caller a descriptor of `file`, and returns its number there.
    pub fn give(&self, id: u64, file: OwnedFd, close_on_exec: bool) -> io::Result<c_int> {
        let request = libc::seccomp_notif_addfd {
            id,
            flags: 0,
            srcfd: file.as_raw_fd() as u32,
            newfd: 0,
            newfd_flags: if close_on_exec { libc::O_CLOEXEC } else { 0 } as u32,
        };
        // SAFETY: This request reads a `seccomp_notif_addfd`.
        unsafe { self.control(libc::SECCOMP_IOCTL_NOTIF_ADDFD, &request) }
    }

    /// Ends the call with `result`, or with `None` lets the kernel carry it out.
    pub fn answer(&self, id: u64, result: Option<c_int>) {
        let go_on = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
        let response = libc::seccomp_notif_resp {
            id,
            val: result.unwrap_or(0).into(),
            error: 0,
            flags: if result.is_none() { go_on } else { 0 },
        };
        // SAFETY: This request reads a `seccomp_notif_resp`. It fails only if nobody waits for one.
        let _ = unsafe { self.control(libc::SECCOMP_IOCTL_NOTIF_SEND, &response) };
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
