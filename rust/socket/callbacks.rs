// SPDX-License-Identifier: GPL-2.0

//! The functions of `struct proto_ops`. C header: `include/linux/net.h`.
//!
//! # Safety
//!
//! Each has the *`proto_ops` contract*: its arguments are valid, and its socket has these
//! operations and is not released before it returns. Such a socket has a stream, except one that
//! `accept` has failed to complete, which is only ever released.

#![expect(clippy::missing_safety_doc, reason = "they share the one above")]

use crate::{Flags, OptionValue, Patience, Query, Received, Shut, Socket, Stream};
use core::net::SocketAddr;
use core::ptr;
use kernel::error::{from_result, to_result};
use kernel::iov::{IovIterDest, IovIterSource};
use kernel::prelude::*;
use kernel::uaccess::{UserPtr, UserSlice};
use sys::RawAddress;

pub(crate) fn operations<S: Stream>(owner: *mut sys::module) -> sys::proto_ops {
    sys::proto_ops {
        family: S::FAMILY.into(),
        owner,
        release: Some(release::<S>),
        bind: Some(bind::<S>),
        connect: Some(connect::<S>),
        socketpair: Some(no_socketpair),
        accept: Some(accept::<S>),
        getname: Some(getname::<S>),
        poll: Some(poll::<S>),
        ioctl: Some(ioctl::<S>),
        #[cfg(CONFIG_COMPAT)]
        compat_ioctl: Some(ioctl::<S>),
        listen: Some(listen::<S>),
        shutdown: Some(shutdown::<S>),
        setsockopt: Some(setsockopt::<S>),
        getsockopt_iter: Some(getsockopt::<S>),
        sendmsg: Some(sendmsg::<S>),
        recvmsg: Some(recvmsg::<S>),
        splice_read: Some(sys::ulp_sock_splice_read),
        mmap: Some(no_mmap),
        ..Default::default()
    }
}

/// Gives a socket its stream, or else takes its sock away.
///
/// # Safety
///
/// `socket` has a new sock without data, and nobody else has it yet.
pub(crate) unsafe fn install<S: Stream>(socket: *mut sys::socket, stream: Result<S>) -> Result {
    // SAFETY: The caller guarantees that `socket` has our sock.
    let ours = unsafe { Socket::new(socket) };
    let boxed = stream.and_then(|stream| match KBox::<S>::new_uninit(GFP_KERNEL) {
        Ok(place) => Ok(KBox::write(place, stream)),
        Err(_) => {
            stream.release(None);
            Err(ENOMEM)
        }
    });
    // SAFETY: The sock of `socket` has no data to free, and `ours` is not used afterwards.
    let boxed = boxed.inspect_err(|_| unsafe { sys::ulp_sock_release(socket) })?;
    boxed.attach(&ours);
    // SAFETY: The sock of `ours` is alive, and nobody else has it yet.
    unsafe { *sys::ulp_sock_data(ours.raw()) = KBox::into_raw(boxed).cast() };
    Ok(())
}

/// # Safety
///
/// `socket` has a stream of this type, and is not released while the results live.
#[inline]
unsafe fn borrow<'a, S: Stream>(socket: *mut sys::socket) -> (&'a S, Socket) {
    // SAFETY: The caller guarantees that `socket` has our sock, and outlives the result.
    let socket = unsafe { Socket::new(socket) };
    // SAFETY: The sock's data is the box of `S` that `install` leaked, until `release` frees it.
    let stream = unsafe { &*(*sys::ulp_sock_data(socket.raw())).cast() };
    (stream, socket)
}

/// Reads an Internet address, whose family may also be the protocol's own for IPv4.
///
/// # Safety
///
/// `start` has `len` readable bytes.
unsafe fn address<S: Stream>(start: *mut sys::sockaddr_unsized, len: c_int) -> Result<SocketAddr> {
    // SAFETY: The caller guarantees that `start` has `len` readable bytes.
    let bytes = unsafe { core::slice::from_raw_parts(start.cast::<u8>(), len.try_into()?) };
    RawAddress::parse(bytes, S::FAMILY)
}

unsafe extern "C" fn release<S: Stream>(socket: *mut sys::socket) -> c_int {
    // SAFETY: `socket` is valid (the `proto_ops` contract).
    if unsafe { (*socket).sk }.is_null() {
        return 0;
    }
    // SAFETY: `socket` has our sock, and `ours` is not used after the release below.
    let ours = unsafe { Socket::new(socket) };
    // SAFETY: The sock's data is the box that `install` leaked, and this is the socket's last call.
    let stream = unsafe { KBox::<S>::from_raw((*sys::ulp_sock_data(ours.raw())).cast()) };
    KBox::into_inner(stream).release(Some(&ours));
    // SAFETY: `socket` still has its sock, whose data has been freed.
    unsafe { sys::ulp_sock_release(socket) };
    0
}

unsafe extern "C" fn bind<S: Stream>(
    socket: *mut sys::socket,
    start: *mut sys::sockaddr_unsized,
    len: c_int,
) -> c_int {
    // SAFETY: `socket` has a stream and outlives this call (the `proto_ops` contract).
    let (stream, socket) = unsafe { borrow::<S>(socket) };
    // SAFETY: `start` has `len` readable bytes (the `proto_ops` contract).
    let address = unsafe { address::<S>(start, len) };
    from_result(|| stream.bind(&socket, address?).map(|()| 0))
}

unsafe extern "C" fn connect<S: Stream>(
    socket: *mut sys::socket,
    start: *mut sys::sockaddr_unsized,
    len: c_int,
    flags: c_int,
) -> c_int {
    // SAFETY: `socket` has a stream and outlives this call (the `proto_ops` contract).
    let (stream, socket) = unsafe { borrow::<S>(socket) };
    // SAFETY: `start` has `len` readable bytes (the `proto_ops` contract).
    let address = unsafe { address::<S>(start, len) };
    let dont_wait = flags as u32 & kernel::fs::file::flags::O_NONBLOCK != 0;
    from_result(|| stream.connect(&socket, address?, dont_wait).map(|()| 0))
}

extern "C" fn no_socketpair(_: *mut sys::socket, _: *mut sys::socket) -> c_int {
    EOPNOTSUPP.to_errno()
}

extern "C" fn no_mmap(
    _: *mut sys::file,
    _: *mut sys::socket,
    _: *mut sys::vm_area_struct,
) -> c_int {
    ENODEV.to_errno()
}

unsafe extern "C" fn accept<S: Stream>(
    socket: *mut sys::socket,
    new: *mut sys::socket,
    details: *mut sys::proto_accept_arg,
) -> c_int {
    // SAFETY: `socket` has a stream and outlives this call (the `proto_ops` contract).
    let (listener, socket) = unsafe { borrow::<S>(socket) };
    // SAFETY: `details` is valid (the `proto_ops` contract).
    let dont_wait = unsafe { sys::ulp_accept_is_nonblocking(details) };
    let mut taken = Ok(None);
    let mut timeout = socket.receive_timeout(dont_wait);
    from_result(|| {
        socket.wait(Patience::Interruptible, &mut timeout, || {
            taken = listener.take_connection();
            !matches!(taken, Ok(None))
        })?;
        let stream = taken?.ok_or(EAGAIN)?;
        // SAFETY: `new` has no sock yet, and `socket` holds its own.
        if let Err(error) = to_result(unsafe { sys::ulp_sock_inherit(new, socket.raw()) }) {
            stream.release(None);
            return Err(error);
        }
        // SAFETY: `new` has just been given its sock, and nobody else has it yet.
        unsafe { install(new, Ok(stream)) }.map(|()| 0)
    })
}

unsafe extern "C" fn getname<S: Stream>(
    socket: *mut sys::socket,
    place: *mut sys::sockaddr,
    of_peer: c_int,
) -> c_int {
    // SAFETY: `socket` has a stream and outlives this call (the `proto_ops` contract).
    let (stream, _) = unsafe { borrow::<S>(socket) };
    from_result(|| {
        let address = match of_peer {
            0 => stream.local_address(),
            // `accept` passes 2, to get the address even if the connection has ended.
            how => stream.peer_address(how == 2)?,
        };
        let mut raw = RawAddress::new(address);
        let len = RawAddress::len_for(address);
        // SAFETY: `place` is a `sockaddr_storage`, and `raw` has no padding in its first `len`
        // bytes.
        unsafe { ptr::copy_nonoverlapping(raw.as_ptr().cast::<u8>(), place.cast(), len) };
        Ok(len as c_int)
    })
}

unsafe extern "C" fn poll<S: Stream>(
    file: *mut sys::file,
    socket: *mut sys::socket,
    table: *mut sys::poll_table_struct,
) -> sys::__poll_t {
    // SAFETY: `socket` has a stream and outlives this call (the `proto_ops` contract).
    let (stream, ours) = unsafe { borrow::<S>(socket) };
    // SAFETY: `file`, `socket` and `table` are valid (the `proto_ops` contract).
    unsafe { sys::ulp_sock_poll_wait(file, socket, table) };
    let mut events = stream.poll();
    if ours.has_error() {
        events |= sys::POLLERR;
    }
    events
}

unsafe extern "C" fn ioctl<S: Stream>(
    socket: *mut sys::socket,
    command: c_uint,
    argument: c_ulong,
) -> c_int {
    // SAFETY: `socket` has a stream and outlives this call (the `proto_ops` contract).
    let (stream, socket) = unsafe { borrow::<S>(socket) };
    from_result(|| {
        let query = match command {
            sys::ULP_FIONREAD => Query::Unread,
            sys::ULP_SIOCOUTQ => Query::Undelivered,
            sys::ULP_SIOCATMARK => Query::AtMark,
            _ => return Err(ENOIOCTLCMD),
        };
        let answer = stream.query(&socket, query)?;
        let place = UserSlice::new(UserPtr::from_addr(argument), size_of::<c_int>());
        let answer = c_int::try_from(answer).unwrap_or(c_int::MAX);
        place.writer().write(&answer).map(|()| 0)
    })
}

unsafe extern "C" fn listen<S: Stream>(socket: *mut sys::socket, backlog: c_int) -> c_int {
    // SAFETY: `socket` has a stream and outlives this call (the `proto_ops` contract).
    let (stream, socket) = unsafe { borrow::<S>(socket) };
    from_result(|| stream.listen(&socket, backlog.max(0) as usize).map(|()| 0))
}

unsafe extern "C" fn shutdown<S: Stream>(socket: *mut sys::socket, how: c_int) -> c_int {
    // SAFETY: `socket` has a stream and outlives this call (the `proto_ops` contract).
    let (stream, socket) = unsafe { borrow::<S>(socket) };
    from_result(|| {
        stream
            .shutdown(&socket, Shut::parse(how).ok_or(EINVAL)?)
            .map(|()| 0)
    })
}

unsafe extern "C" fn setsockopt<S: Stream>(
    raw: *mut sys::socket,
    level: c_int,
    name: c_int,
    start: sys::sockptr_t,
    len: c_uint,
) -> c_int {
    // SAFETY: `raw` has a stream and outlives this call (the `proto_ops` contract).
    let (stream, socket) = unsafe { borrow::<S>(raw) };
    from_result(|| {
        if level as u32 == sys::ULP_SOL_SOCKET {
            // SAFETY: `raw`, `start` and `len` are valid (the `proto_ops` contract).
            to_result(unsafe { sys::ulp_sock_set_option(raw, name, start, len) })?;
            stream.options_changed(&socket);
        } else {
            // SAFETY: `start` and `len` are the option's value (the `proto_ops` contract).
            let value = unsafe { OptionValue::new(start, len as usize) };
            stream.set_option(&socket, level as u32, name as u32, &value)?;
        }
        Ok(0)
    })
}

unsafe extern "C" fn getsockopt<S: Stream>(
    socket: *mut sys::socket,
    level: c_int,
    name: c_int,
    option: *mut sys::sockopt_t,
) -> c_int {
    // SAFETY: `socket` has a stream and outlives this call (the `proto_ops` contract).
    let (stream, _) = unsafe { borrow::<S>(socket) };
    // SAFETY: `iter_out` is a destination that only this call uses (the `proto_ops` contract).
    let to = unsafe { IovIterDest::from_raw(&raw mut (*option).iter_out) };
    // SAFETY: Only this call uses `optlen` (the `proto_ops` contract).
    let len = unsafe { &mut (*option).optlen };
    let answer = |bytes: &[u8]| {
        let fitting = bytes.len().min(to.len());
        *len = fitting as c_int;
        if to.copy_to_iter(bytes) != fitting {
            return Err(EFAULT);
        }
        Ok(())
    };
    from_result(|| {
        stream
            .get_option(level as u32, name as u32, answer)
            .map(|()| 0)
    })
}

/// The result of a send or a receive of at most `room` bytes, made harmless. The kernel indexes
/// buffers by the count, and takes `EIOCBQUEUED` as a promise to complete the call later.
#[inline]
pub(crate) fn byte_count(outcome: Result<usize>, room: usize) -> c_int {
    from_result(|| match outcome {
        Ok(count) => Ok(count.min(room).try_into()?),
        Err(error) if error == EIOCBQUEUED => Err(EIO),
        Err(error) => Err(error),
    })
}

unsafe extern "C" fn sendmsg<S: Stream>(
    socket: *mut sys::socket,
    message: *mut sys::msghdr,
    _: usize,
) -> c_int {
    // SAFETY: `socket` has a stream and outlives this call (the `proto_ops` contract).
    let (stream, socket) = unsafe { borrow::<S>(socket) };
    // SAFETY: `msg_iter` is a source that only this call uses (the `proto_ops` contract).
    let from = unsafe { IovIterSource::from_raw(&raw mut (*message).msg_iter) };
    // SAFETY: `message` is valid (the `proto_ops` contract).
    let flags = unsafe { (*message).msg_flags };
    let room = from.len();
    let sent = stream.send(&socket, from, Flags(flags));
    if sent == Err(EPIPE) {
        Flags(flags).raise_sigpipe();
    }
    byte_count(sent, room)
}

unsafe extern "C" fn recvmsg<S: Stream>(
    socket: *mut sys::socket,
    message: *mut sys::msghdr,
    _: usize,
    flags: c_int,
) -> c_int {
    // SAFETY: `socket` has a stream and outlives this call (the `proto_ops` contract).
    let (stream, socket) = unsafe { borrow::<S>(socket) };
    // SAFETY: `msg_iter` is a destination that only this call uses (the `proto_ops` contract).
    let to = unsafe { IovIterDest::from_raw(&raw mut (*message).msg_iter) };
    // SAFETY: Only this call uses `msg_flags` (the `proto_ops` contract).
    let flags_back = unsafe { &mut (*message).msg_flags };
    let flags = Flags(flags as u32);
    if flags.0 & sys::MSG_ERRQUEUE != 0 {
        return EAGAIN.to_errno();
    }
    let room = to.len();
    let received = stream
        .receive(&socket, to, flags)
        .and_then(|received| match received {
            Received::Bytes(len) => Ok(len),
            Received::Urgent(_) if to.is_empty() => {
                *flags_back |= sys::MSG_OOB | sys::MSG_TRUNC;
                Ok(0)
            }
            Received::Urgent(byte) => {
                *flags_back |= sys::MSG_OOB;
                if !flags.discard() && to.copy_to_iter(&[byte]) != 1 {
                    return Err(EFAULT);
                }
                Ok(1)
            }
        });
    byte_count(received, room)
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kunit_tests(socket_callbacks)]
mod tests {
    use super::*;

    #[test]
    fn a_protocol_cannot_mislead_the_kernel_by_its_result() {
        assert_eq!(byte_count(Ok(5), 8), 5);
        assert_eq!(byte_count(Ok(9), 8), 8);
        assert_eq!(byte_count(Ok(usize::MAX), usize::MAX), EINVAL.to_errno());
        assert_eq!(byte_count(Err(EIOCBQUEUED), 8), EIO.to_errno());
        assert_eq!(byte_count(Err(EPIPE), 8), EPIPE.to_errno());
    }
}
