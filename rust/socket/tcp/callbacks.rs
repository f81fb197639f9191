// SPDX-License-Identifier: GPL-2.0

//! The functions that take the place of TCP's in `struct proto_ops`, and the shims' other hooks.
//!
//! # Safety
//!
//! Each has the *hook contract*: its arguments are valid, `U` is the registered protocol, and its
//! socket is a TCP one that is not released before it returns. A socket without the protocol's data
//! is left to TCP.

#![expect(clippy::missing_safety_doc, reason = "they share the one above")]

use super::attachment::Attached;
use super::message::count;
use super::{Call, Closing, GetOption, Incoming, Outgoing, SetOption};
use super::{Direction, Query, SpliceFrom, TcpSock, Ulp};
use crate::callbacks::byte_count;
use crate::{Flags, Shut};
use core::mem::ManuallyDrop;
use core::ptr;
use kernel::error::{from_result, to_result};
use kernel::prelude::*;
use kernel::sync::atomic::{Acquire, Atomic};
use kernel::sync::Arc;

/// The leaked box of the protocol's context, or 0. The shims have room for one protocol, so this is
/// set once for the life of the module.
pub(super) static CONTEXT: Atomic<usize> = Atomic::new(0);

/// # Safety
///
/// `U` is the registered protocol, and the module is held for `'a`.
unsafe fn context<'a, U: Ulp>() -> &'a U::Context {
    // SAFETY: `Registration::<U>::new` has set it, and it is freed only when nothing holds the module.
    unsafe { &*(CONTEXT.load(Acquire) as *const U::Context) }
}

pub(super) fn hooks<U: Ulp>() -> sys::ulp_tcp_hooks {
    sys::ulp_tcp_hooks {
        ops: sys::proto_ops {
            release: Some(release::<U>),
            connect: Some(connect::<U>),
            accept: Some(accept::<U>),
            poll: Some(poll::<U>),
            listen: Some(listen::<U>),
            shutdown: Some(shutdown::<U>),
            setsockopt: Some(setsockopt::<U>),
            getsockopt: Some(getsockopt::<U>),
            sendmsg: Some(sendmsg::<U>),
            recvmsg: Some(recvmsg::<U>),
            splice_read: Some(splice_read::<U>),
            splice_eof: Some(splice_eof::<U>),
            ..Default::default()
        },
        create: Some(create::<U>),
        get: Some(get::<U>),
        put: Some(put::<U>),
        wake: Some(wake::<U>),
        ioctl: Some(ioctl::<U>),
    }
}

/// # Safety
///
/// `raw` is a TCP sock that may have the protocol, and outlives the result.
unsafe fn borrow_sock(raw: *mut sys::sock) -> Result<ManuallyDrop<TcpSock>> {
    // SAFETY: The reference is the caller's, and is never dropped.
    let sock = unsafe { TcpSock::from_counted(raw) };
    sock.map(ManuallyDrop::new).ok_or(EINVAL)
}

fn status(result: Result) -> c_int {
    from_result(|| result.map(|()| 0))
}

unsafe extern "C" fn create<U: Ulp>(sk: *mut sys::sock) -> *mut sys::ulp_tcp {
    // SAFETY: `sk` is getting the protocol, for which the kernel holds the module (the hook contract).
    let (context, sock) = unsafe { (context::<U>(), borrow_sock(sk)) };
    let made = sock.and_then(|sock| Attached::leak(U::create(context, &sock)?));
    made.unwrap_or_else(Error::to_ptr)
}

unsafe extern "C" fn get<U: Ulp>(ulp: *mut sys::ulp_tcp) {
    // SAFETY: The caller holds `ulp` (the hook contract).
    core::mem::forget(Arc::from(unsafe { Attached::<U>::borrow(ulp) }));
}

unsafe extern "C" fn put<U: Ulp>(ulp: *mut sys::ulp_tcp) {
    // SAFETY: The caller gives up a reference from `Attached::leak` or `get` (the hook contract).
    drop(unsafe { Arc::<Attached<U>>::from_raw(ulp.cast()) });
}

unsafe extern "C" fn wake<U: Ulp>(ulp: *mut sys::ulp_tcp, is_data: bool) {
    // SAFETY: The socket holds `ulp` while that is on its wait queue.
    unsafe { Attached::<U>::borrow(ulp) }.ulp.wake(is_data);
}

unsafe extern "C" fn ioctl<U: Ulp>(
    ulp: *mut sys::ulp_tcp,
    sk: *mut sys::sock,
    command: c_int,
    place: *mut c_int,
) -> c_int {
    // SAFETY: `sk` and `place` are valid (the hook contract).
    let by_tcp = || unsafe { sys::ulp_tcp_native_ioctl(sk, command, place) };
    let query = match command as u32 {
        sys::ULP_FIONREAD => Query::Unread,
        sys::ULP_SIOCATMARK => Query::AtMark,
        sys::ULP_SIOCOUTQ => Query::Unacknowledged,
        sys::ULP_SIOCOUTQNSD => Query::Unsent,
        _ => return by_tcp(),
    };
    // SAFETY: TCP has written `place` if it has succeeded.
    let native = || to_result(by_tcp()).map(|()| unsafe { *place }.max(0) as usize);
    // SAFETY: The caller holds both (the hook contract).
    let (attached, sock) = unsafe { (Attached::<U>::borrow(ulp), borrow_sock(sk)) };
    from_result(|| {
        let answer = attached.ulp.query(&*sock?, query, native)?;
        // SAFETY: `place` is valid (the hook contract).
        unsafe { *place = answer.try_into().unwrap_or(c_int::MAX) };
        Ok(0)
    })
}

unsafe extern "C" fn release<U: Ulp>(socket: *mut sys::socket) -> c_int {
    // SAFETY: `socket` is valid (the hook contract). It has no sock if `accept` has failed.
    if unsafe { (*socket).sk }.is_null() {
        return 0;
    }
    // SAFETY: `socket` keeps its sock until `Closing::defer` consumes the call.
    if let Some(call) = unsafe { Call::<U>::new(socket) } {
        // After that, the socket's own reference can be dropped at any time.
        call.attachment().release(Closing(call));
    }
    // SAFETY: This is the socket's last call.
    unsafe { sys::ulp_tcp_release(socket) }
}

unsafe extern "C" fn connect<U: Ulp>(
    socket: *mut sys::socket,
    address: *mut sys::sockaddr_unsized,
    len: c_int,
    flags: c_int,
) -> c_int {
    // SAFETY: The arguments are the kernel's (the hook contract).
    let native = || to_result(unsafe { sys::inet_stream_connect(socket, address, len, flags) });
    // SAFETY: `address` has `len` readable bytes (the hook contract), and starts with its family.
    let dissolves = len >= 2 && unsafe { address.cast::<u16>().read_unaligned() } == 0;
    // SAFETY: The hook contract is what `Call::new` asks for.
    status(match unsafe { Call::<U>::new(socket) } {
        Some(call) => call.ulp().connect(&call, dissolves, native),
        None => native(),
    })
}

unsafe extern "C" fn accept<U: Ulp>(
    socket: *mut sys::socket,
    new: *mut sys::socket,
    details: *mut sys::proto_accept_arg,
) -> c_int {
    // SAFETY: The arguments are the kernel's (the hook contract).
    let error = unsafe { sys::inet_accept(socket, new, details) };
    if error != 0 {
        return error;
    }
    // SAFETY: The hook contract is what `Call::new` asks for. `new` has a TCP sock now.
    let (listener, sock) = unsafe { (Call::<U>::new(socket), borrow_sock((*new).sk.cast())) };
    // `kernel_accept` sets the operations afterwards, and its callers read TCP's queue directly.
    // SAFETY: `new` is valid (the hook contract).
    let listener = listener.filter(|_| !unsafe { (*new).ops }.is_null());
    let made = listener.and_then(|it| Attached::leak(it.ulp().accept(&*sock.ok()?).ok()?).ok());
    // SAFETY: Nobody else has `new` yet, and it outlives this call. It has our operations, unless
    // it is given null.
    let accepted = unsafe {
        sys::ulp_tcp_adopt(new, made.unwrap_or(ptr::null_mut()));
        Call::<U>::new(new)
    };
    if let Some(call) = accepted {
        call.ulp().accepted(&call);
    }
    0
}

unsafe extern "C" fn listen<U: Ulp>(socket: *mut sys::socket, backlog: c_int) -> c_int {
    // SAFETY: The hook contract is what `Call::new` asks for.
    if let Some(call) = unsafe { Call::<U>::new(socket) } {
        call.ulp().listen(&call);
    }
    // SAFETY: The arguments are the kernel's (the hook contract).
    unsafe { sys::ulp_tcp_native_listen(socket, backlog) }
}

unsafe extern "C" fn poll<U: Ulp>(
    file: *mut sys::file,
    socket: *mut sys::socket,
    table: *mut sys::poll_table_struct,
) -> sys::__poll_t {
    // SAFETY: The arguments are the kernel's (the hook contract), and the table may be null.
    let native = |table| unsafe { sys::tcp_poll(file, socket, table) };
    // SAFETY: The hook contract is what `Call::new` asks for.
    let Some(call) = (unsafe { Call::<U>::new(socket) }) else {
        return native(table);
    };
    // SAFETY: The arguments are the kernel's (the hook contract).
    unsafe { sys::ulp_sock_poll_wait(file, socket, table) };
    call.ulp().poll(&call, || native(ptr::null_mut()))
}

unsafe extern "C" fn shutdown<U: Ulp>(socket: *mut sys::socket, how: c_int) -> c_int {
    // SAFETY: The arguments are the kernel's (the hook contract).
    let native = || to_result(unsafe { sys::inet_shutdown(socket, how) });
    // SAFETY: The hook contract is what `Call::new` asks for.
    let call = unsafe { Call::<U>::new(socket) };
    status(match (call, Shut::parse(how)) {
        (Some(call), Some(how)) => call.ulp().shutdown(&call, how, native),
        _ => native(),
    })
}

unsafe extern "C" fn setsockopt<U: Ulp>(
    socket: *mut sys::socket,
    level: c_int,
    name: c_int,
    start: sys::sockptr_t,
    len: c_uint,
) -> c_int {
    // SAFETY: The arguments are the kernel's (the hook contract).
    let option = unsafe { SetOption::new(socket, (level, name), start, len) };
    // SAFETY: The hook contract is what `Call::new` asks for.
    status(match unsafe { Call::<U>::new(socket) } {
        Some(call) => call.ulp().set_option(&call, option),
        None => option.native(),
    })
}

unsafe extern "C" fn getsockopt<U: Ulp>(
    socket: *mut sys::socket,
    level: c_int,
    name: c_int,
    value: *mut c_char,
    len: *mut c_int,
) -> c_int {
    // SAFETY: The arguments are the kernel's (the hook contract).
    let option = unsafe { GetOption::new(socket, (level, name), value, len) };
    // SAFETY: The hook contract is what `Call::new` asks for.
    status(match unsafe { Call::<U>::new(socket) } {
        Some(call) => call.ulp().get_option(&call, option),
        None => option.native(),
    })
}

/// Has `native` carry a call out if the protocol lets it enter, and otherwise `divert`.
///
/// # Safety
///
/// The hook contract.
#[inline(always)]
unsafe fn pass<U: Ulp>(
    socket: *mut sys::socket,
    (direction, len): (Direction, usize),
    native: impl FnOnce() -> c_int,
    divert: impl FnOnce() -> c_int,
) -> c_int {
    // SAFETY: The hook contract is what `Call::new` asks for.
    let call = unsafe { Call::<U>::new(socket) };
    let Some(call) = call.filter(|call| call.ulp().enter(direction, len)) else {
        return divert();
    };
    let result = native();
    if call.ulp().leave(direction, result.max(0) as usize) {
        // SAFETY: The hook contract holds.
        unsafe { follow_up::<U>(socket) };
    }
    result
}

#[cold]
#[inline(never)]
unsafe fn follow_up<U: Ulp>(socket: *mut sys::socket) {
    // SAFETY: The hook contract is what `Call::new` asks for.
    if let Some(call) = unsafe { Call::<U>::new(socket) } {
        call.ulp().follow_up(&call);
    }
}

unsafe extern "C" fn sendmsg<U: Ulp>(
    socket: *mut sys::socket,
    message: *mut sys::msghdr,
    len: usize,
) -> c_int {
    // SAFETY: The arguments are the kernel's (the hook contract).
    unsafe {
        let native = || sys::ulp_tcp_native_sendmsg(socket, message, len);
        let divert = || divert_sendmsg::<U>(socket, message, len);
        pass::<U>(socket, (Direction::Send, len), native, divert)
    }
}

unsafe extern "C" fn recvmsg<U: Ulp>(
    socket: *mut sys::socket,
    message: *mut sys::msghdr,
    len: usize,
    flags: c_int,
) -> c_int {
    // SAFETY: The arguments are the kernel's (the hook contract).
    unsafe {
        let native = || sys::ulp_tcp_native_recvmsg(socket, message, len, flags);
        let divert = || divert_recvmsg::<U>(socket, message, len, flags);
        pass::<U>(socket, (Direction::Receive, len), native, divert)
    }
}

#[inline(never)]
unsafe extern "C" fn divert_sendmsg<U: Ulp>(
    socket: *mut sys::socket,
    message: *mut sys::msghdr,
    len: usize,
) -> c_int {
    // SAFETY: The hook contract is what `Call::new` asks for.
    let Some(call) = (unsafe { Call::<U>::new(socket) }) else {
        // SAFETY: The arguments are the kernel's (the hook contract).
        return unsafe { sys::inet_sendmsg(socket, message, len) };
    };
    // SAFETY: Only this call uses `message` (the hook contract).
    let mut message = unsafe { Outgoing::new(message) };
    byte_count(call.ulp().send(&call, &mut message), len)
}

#[inline(never)]
unsafe extern "C" fn divert_recvmsg<U: Ulp>(
    socket: *mut sys::socket,
    message: *mut sys::msghdr,
    len: usize,
    flags: c_int,
) -> c_int {
    // These two do not read the stream, and their results are not counts of its bytes.
    let is_aside = flags as u32 & (sys::MSG_ERRQUEUE | sys::MSG_OOB) != 0;
    // SAFETY: The hook contract is what `Call::new` asks for.
    let (Some(call), false) = (unsafe { Call::<U>::new(socket) }, is_aside) else {
        // SAFETY: The arguments are the kernel's (the hook contract).
        return unsafe { sys::inet_recvmsg(socket, message, len, flags) };
    };
    // SAFETY: Only this call uses `message` (the hook contract).
    let mut message = unsafe { Incoming::new(message, Flags(flags as u32)) };
    byte_count(call.ulp().receive(&call, &mut message), len)
}

unsafe extern "C" fn splice_read<U: Ulp>(
    socket: *mut sys::socket,
    position: *mut sys::loff_t,
    pipe: *mut sys::pipe_inode_info,
    len: usize,
    flags: c_uint,
) -> isize {
    let len = len.min(c_int::MAX as usize);
    let splice = |from| {
        let function = match from {
            SpliceFrom::Tcp => sys::ulp_tcp_native_splice_read,
            SpliceFrom::Ulp => sys::ulp_sock_splice_read,
        };
        // SAFETY: The arguments are the kernel's (the hook contract).
        count(unsafe { function(socket, position, pipe, len, flags) } as c_int)
    };
    // SAFETY: The hook contract is what `Call::new` asks for.
    let spliced = match unsafe { Call::<U>::new(socket) } {
        Some(call) => call.ulp().splice(&call, splice),
        None => splice(SpliceFrom::Tcp),
    };
    byte_count(spliced, len) as isize
}

unsafe extern "C" fn splice_eof<U: Ulp>(socket: *mut sys::socket) {
    // SAFETY: The hook contract is what `Call::new` asks for.
    if let Some(call) = unsafe { Call::<U>::new(socket) } {
        call.ulp().splice_ended();
    }
    // SAFETY: `socket` is a TCP one (the hook contract).
    unsafe { sys::ulp_tcp_native_splice_eof(socket) };
}
