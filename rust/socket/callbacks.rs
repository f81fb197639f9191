// SPDX-License-Identifier: GPL-2.0

//! The functions of `proto_ops`.
//!
//! Each is safe to call as the kernel calls the operation of its name: with valid arguments, on a
//! socket that has these operations and is not released before it returns. Such a socket has a
//! stream, unless `accept` has not finished with it, and then it is only ever released.

#![expect(clippy::missing_safety_doc, reason = "they share the one above")]

use crate::{Flags, OptionValue, Patience, Query, Received, Shut, Socket, Stream};
use core::net::SocketAddr;
use core::ptr;
use kernel::error::{from_result, to_result};
use kernel::iov::{IovIterDest, IovIterSource};
use kernel::prelude::*;
use kernel::uaccess::{UserPtr, UserSlice};
use kernel_ext::address::RawAddress;

pub(crate) fn operations<S: Stream>(owner: *mut sys::module) -> sys::proto_ops {
    sys::proto_ops {
        family: S::FAMILY.into(),
        owner,
        release: Some(release::<S>),
        bind: Some(bind::<S>),
        connect: Some(connect::<S>),
        socketpair: Some(no_pair),
        accept: Some(accept::<S>),
        getname: Some(name::<S>),
        poll: Some(poll::<S>),
        ioctl: Some(ioctl::<S>),
        #[cfg(CONFIG_COMPAT)]
        compat_ioctl: Some(ioctl::<S>),
        listen: Some(listen::<S>),
        shutdown: Some(shutdown::<S>),
        setsockopt: Some(set_option::<S>),
        getsockopt_iter: Some(get_option::<S>),
        sendmsg: Some(send::<S>),
        recvmsg: Some(receive::<S>),
        splice_read: Some(sys::ulp_sock_splice_read),
        mmap: Some(no_map),
        ..Default::default()
    }
}

/// Gives a socket its stream, or else takes its sock away.
///
/// # Safety
///
/// `socket` has a new sock without data, and nobody else has it yet.
pub(crate) unsafe fn install<S: Stream>(socket: *mut sys::socket, stream: Result<S>) -> Result {
    // SAFETY: The caller vouches for it.
    let ours = unsafe { Socket::new(socket) };
    let boxed = stream.and_then(|stream| match KBox::<S>::new_uninit(GFP_KERNEL) {
        Ok(place) => Ok(KBox::write(place, stream)),
        Err(_) => {
            stream.release(None);
            Err(ENOMEM)
        }
    });
    // SAFETY: It has no data to be freed, and `ours` is not used afterwards.
    let boxed = boxed.inspect_err(|_| unsafe { sys::ulp_sock_release(socket) })?;
    boxed.attach(&ours);
    // SAFETY: The sock is alive, and nobody else looks at its data.
    unsafe { *sys::ulp_sock_data(ours.raw()) = KBox::into_raw(boxed).cast() };
    Ok(())
}

/// # Safety
///
/// `socket` has a stream of this type, and is not released while the results live.
#[inline]
unsafe fn open<'a, S: Stream>(socket: *mut sys::socket) -> (&'a S, Socket) {
    // SAFETY: The caller vouches for it, and the data is only written before and after.
    unsafe {
        let socket = Socket::new(socket);
        (&*(*sys::ulp_sock_data(socket.raw())).cast(), socket)
    }
}

/// Reads an Internet address, whose family may also be the protocol's own for IPv4.
///
/// # Safety
///
/// `start` has `len` readable bytes.
unsafe fn address<S: Stream>(start: *mut sys::sockaddr_unsized, len: c_int) -> Result<SocketAddr> {
    // SAFETY: The caller vouches for it.
    let bytes = unsafe { core::slice::from_raw_parts(start.cast::<u8>(), len.try_into()?) };
    RawAddress::parse(bytes, S::FAMILY)
}

unsafe extern "C" fn release<S: Stream>(socket: *mut sys::socket) -> c_int {
    // SAFETY: See the top. Nothing else uses the socket any more, and one that has a sock has the
    // box that `install` leaked.
    unsafe {
        if !(*socket).sk.is_null() {
            let ours = Socket::new(socket);
            let stream = KBox::<S>::from_raw((*sys::ulp_sock_data(ours.raw())).cast());
            KBox::into_inner(stream).release(Some(&ours));
            sys::ulp_sock_release(socket);
        }
    }
    0
}

unsafe extern "C" fn bind<S: Stream>(
    socket: *mut sys::socket,
    start: *mut sys::sockaddr_unsized,
    len: c_int,
) -> c_int {
    // SAFETY: See the top.
    let ((stream, socket), address) = unsafe { (open::<S>(socket), address::<S>(start, len)) };
    from_result(|| stream.bind(&socket, address?).map(|()| 0))
}

unsafe extern "C" fn connect<S: Stream>(
    socket: *mut sys::socket,
    start: *mut sys::sockaddr_unsized,
    len: c_int,
    flags: c_int,
) -> c_int {
    // SAFETY: See the top.
    let ((stream, socket), address) = unsafe { (open::<S>(socket), address::<S>(start, len)) };
    let dont_wait = flags as u32 & kernel::fs::file::flags::O_NONBLOCK != 0;
    from_result(|| stream.connect(&socket, address?, dont_wait).map(|()| 0))
}

extern "C" fn no_pair(_: *mut sys::socket, _: *mut sys::socket) -> c_int {
    EOPNOTSUPP.to_errno()
}

extern "C" fn no_map(_: *mut sys::file, _: *mut sys::socket, _: *mut sys::vm_area_struct) -> c_int {
    ENODEV.to_errno()
}

unsafe extern "C" fn accept<S: Stream>(
    socket: *mut sys::socket,
    new: *mut sys::socket,
    details: *mut sys::proto_accept_arg,
) -> c_int {
    // SAFETY: See the top.
    let ((listener, socket), dont_wait) =
        unsafe { (open::<S>(socket), sys::ulp_accept_is_nonblocking(details)) };
    // SAFETY: `new` has our operations and no sock, and this is not repeated after a success.
    let take_tcp = || unsafe { sys::ulp_sock_accept_companion(socket.raw(), new, details) == 0 };
    // So that neither kind starves the other.
    let tcp_first = kernel_ext::system::random() & 1 == 0;
    let (mut taken, mut timeout) = (Ok(None), socket.receive_timeout(dont_wait));
    from_result(|| {
        socket.wait(Patience::Interruptible, &mut timeout, || {
            if tcp_first && take_tcp() {
                return true;
            }
            taken = listener.take_connection();
            !matches!(taken, Ok(None)) || (!tcp_first && take_tcp())
        })?;
        let Some(stream) = taken? else {
            listener.accepted_tcp();
            return Ok(0);
        };
        // SAFETY: `new` has no sock yet.
        if let Err(error) = to_result(unsafe { sys::ulp_sock_inherit(new, socket.raw()) }) {
            stream.release(None);
            return Err(error);
        }
        // SAFETY: It has just been given one.
        unsafe { install(new, Ok(stream)) }.map(|()| 0)
    })
}

unsafe extern "C" fn name<S: Stream>(
    socket: *mut sys::socket,
    place: *mut sys::sockaddr,
    of_peer: c_int,
) -> c_int {
    // `accept` asks the listener's operations about the new socket, which may be a TCP one.
    // SAFETY: The socket is valid, and holds its operations.
    let operations = unsafe { &*(*socket).ops };
    if operations.family != c_int::from(S::FAMILY) {
        let Some(theirs) = operations.getname else {
            return EOPNOTSUPP.to_errno();
        };
        // SAFETY: They are the arguments that we were given, for the socket's own function.
        return unsafe { theirs(socket, place, of_peer) };
    }
    // SAFETY: See the top.
    let (stream, _) = unsafe { open::<S>(socket) };
    from_result(|| {
        let address = match of_peer {
            0 => stream.local_address(),
            how => stream.peer_address(how == 2)?,
        };
        let (mut raw, len) = (RawAddress::new(address), RawAddress::len_for(address));
        // SAFETY: The place has room for an address of any family, and ours has no padding so far.
        unsafe { ptr::copy_nonoverlapping(raw.as_ptr().cast::<u8>(), place.cast(), len) };
        Ok(len as c_int)
    })
}

unsafe extern "C" fn poll<S: Stream>(
    file: *mut sys::file,
    socket: *mut sys::socket,
    table: *mut sys::poll_table_struct,
) -> sys::__poll_t {
    // SAFETY: See the top.
    let (others, (stream, socket)) = unsafe {
        (
            sys::ulp_sock_poll_wait(file, socket, table),
            open::<S>(socket),
        )
    };
    others | stream.poll() | if socket.has_error() { sys::POLLERR } else { 0 }
}

unsafe extern "C" fn ioctl<S: Stream>(
    socket: *mut sys::socket,
    command: c_uint,
    argument: c_ulong,
) -> c_int {
    // SAFETY: See the top.
    let (stream, socket) = unsafe { open::<S>(socket) };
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
    // SAFETY: See the top.
    let (stream, socket) = unsafe { open::<S>(socket) };
    from_result(|| stream.listen(&socket, backlog.max(0) as usize).map(|()| 0))
}

unsafe extern "C" fn shutdown<S: Stream>(socket: *mut sys::socket, how: c_int) -> c_int {
    // SAFETY: See the top.
    let (stream, socket) = unsafe { open::<S>(socket) };
    let (read, write) = match how as sys::sock_shutdown_cmd {
        sys::sock_shutdown_cmd_SHUT_RD => (true, false),
        sys::sock_shutdown_cmd_SHUT_WR => (false, true),
        sys::sock_shutdown_cmd_SHUT_RDWR => (true, true),
        _ => return EINVAL.to_errno(),
    };
    // SAFETY: The socket is not yet released.
    unsafe { sys::ulp_sock_shut_companion(socket.raw(), how) };
    from_result(|| stream.shutdown(&socket, Shut { read, write }).map(|()| 0))
}

unsafe extern "C" fn set_option<S: Stream>(
    raw: *mut sys::socket,
    level: c_int,
    name: c_int,
    start: sys::sockptr_t,
    len: c_uint,
) -> c_int {
    // SAFETY: See the top.
    let (stream, socket) = unsafe { open::<S>(raw) };
    from_result(|| {
        if level as u32 == sys::ULP_SOL_SOCKET {
            // SAFETY: They are the arguments that we were given.
            to_result(unsafe { sys::ulp_sock_set_option(raw, name, start, len) })?;
            stream.options_changed(&socket);
        } else {
            let len = len as usize;
            stream.set_option(
                &socket,
                level as u32,
                name as u32,
                &OptionValue { start, len },
            )?;
        }
        Ok(0)
    })
}

unsafe extern "C" fn get_option<S: Stream>(
    socket: *mut sys::socket,
    level: c_int,
    name: c_int,
    option: *mut sys::sockopt_t,
) -> c_int {
    // SAFETY: See the top. The two fields are ours for the call.
    let ((stream, _), to, len) = unsafe {
        let to = IovIterDest::from_raw(&raw mut (*option).iter_out);
        (open::<S>(socket), to, &mut (*option).optlen)
    };
    let answer = |bytes: &[u8]| {
        let fitting = bytes.len().min(to.len());
        *len = fitting as c_int;
        (to.copy_to_iter(bytes) == fitting)
            .then_some(())
            .ok_or(EFAULT)
    };
    from_result(|| {
        stream
            .get_option(level as u32, name as u32, answer)
            .map(|()| 0)
    })
}

/// The result of a send or a receive of at most `room` bytes. The kernel indexes by that count, and
/// takes one error for a promise to finish later.
#[inline]
fn moved(outcome: Result<usize>, room: usize) -> c_int {
    from_result(|| match outcome {
        Ok(count) => Ok(count.min(room).try_into()?),
        Err(error) if error == EIOCBQUEUED => Err(EIO),
        Err(error) => Err(error),
    })
}

unsafe extern "C" fn send<S: Stream>(
    socket: *mut sys::socket,
    message: *mut sys::msghdr,
    _: usize,
) -> c_int {
    // SAFETY: See the top. The iterator is a source, and ours for the call.
    let ((stream, socket), from, flags) = unsafe {
        let from = IovIterSource::from_raw(&raw mut (*message).msg_iter);
        (open::<S>(socket), from, (*message).msg_flags)
    };
    let room = from.len();
    let sent = stream.send(&socket, from, Flags(flags));
    if sent == Err(EPIPE) && flags & sys::MSG_NOSIGNAL == 0 {
        // SAFETY: The current task is alive.
        unsafe { sys::send_sig(sys::SIGPIPE as c_int, current!().as_ptr(), 0) };
    }
    moved(sent, room)
}

unsafe extern "C" fn receive<S: Stream>(
    socket: *mut sys::socket,
    message: *mut sys::msghdr,
    _: usize,
    flags: c_int,
) -> c_int {
    // SAFETY: See the top. The iterator is a destination, and both fields are ours for the call.
    let ((stream, socket), to, flags_back) = unsafe {
        let to = IovIterDest::from_raw(&raw mut (*message).msg_iter);
        (open::<S>(socket), to, &mut (*message).msg_flags)
    };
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
                let is_given = flags.discard() || to.copy_to_iter(&[byte]) == 1;
                is_given.then_some(1).ok_or(EFAULT)
            }
        });
    moved(received, room)
}
