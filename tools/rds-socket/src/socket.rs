// SPDX-License-Identifier: GPL-2.0

//! Sockets and their options.

use crate::{checked, MAX_MESSAGE, SOL_RDS};
use libc::c_int;
use socket2::{Domain, SockAddr, Type};
use std::io::{self, Read};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

const SO_RDS_TRANSPORT: c_int = 8;
const SIOCRDSSETTOS: u16 = 0x89e0;
const SIOCRDSGETTOS: u16 = 0x89e1;

/// A transport that a socket can insist on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// `rds_rdma`: InfiniBand, RoCE or iWARP.
    Rdma = 0,
    /// `rds_tcp`.
    Tcp = 2,
}

/// An RDS socket.
#[derive(Debug)]
pub struct Socket(socket2::Socket);

impl Socket {
    /// Makes a socket with no address, which is enough to ask for [`info`](crate::info).
    pub fn unbound() -> io::Result<Self> {
        let seqpacket = Type::from(libc::SOCK_SEQPACKET);
        socket2::Socket::new(Domain::from(libc::AF_RDS), seqpacket, None).map(Self)
    }

    /// Insists on a transport, which the kernel loads if it can. Must precede [`bind`](Self::bind).
    pub fn set_transport(&self, transport: Transport) -> io::Result<()> {
        self.set_option(SOL_RDS, SO_RDS_TRANSPORT, transport as c_int)
    }

    /// Binds the socket. If no transport is set, the kernel takes the first that serves the address.
    pub fn bind(&self, address: SocketAddr) -> io::Result<()> {
        self.0.bind(&address.into())
    }

    /// The address that the socket is bound to.
    pub fn local_address(&self) -> io::Result<SocketAddr> {
        internet(&self.0.local_addr()?)
    }

    /// Chooses the type of service, each of which has its own connection. Must precede any send.
    pub fn set_tos(&self, tos: u8) -> io::Result<()> {
        // SAFETY: This request reads one byte, which `tos` is.
        checked(unsafe { libc::ioctl(self.as_raw_fd(), SIOCRDSSETTOS.into(), &tos) })?;
        let mut taken = 0u8;
        // SAFETY: This request writes one byte, which `taken` is.
        checked(unsafe { libc::ioctl(self.as_raw_fd(), SIOCRDSGETTOS.into(), &raw mut taken) })?;
        // RDS over TCP accepts any, and uses 0.
        if taken != tos {
            let text = "the transport does not have it";
            return Err(io::Error::new(io::ErrorKind::Unsupported, text));
        }
        Ok(())
    }

    /// Sizes both buffers, beyond the system's limits if the caller has the right.
    pub fn set_buffers(&self, bytes: c_int) -> io::Result<()> {
        for (forced, plain) in [
            (libc::SO_SNDBUFFORCE, libc::SO_SNDBUF),
            (libc::SO_RCVBUFFORCE, libc::SO_RCVBUF),
        ] {
            self.set_option(libc::SOL_SOCKET, forced, bytes)
                .or_else(|_| self.set_option(libc::SOL_SOCKET, plain, bytes))?;
        }
        Ok(())
    }

    /// The longest message that the send buffer takes.
    pub fn longest_message(&self) -> io::Result<usize> {
        // The kernel reports twice the room that it gives to payload.
        Ok(MAX_MESSAGE.min(self.0.send_buffer_size()? / 2))
    }

    /// Makes a send or receive that waits for longer fail with [`io::ErrorKind::TimedOut`].
    /// The kernel puts no limit on a send that waits for a congested port.
    pub fn set_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        // To the kernel, zero means for ever.
        let timeout = timeout.map(|timeout| timeout.max(Duration::from_millis(1)));
        self.0.set_read_timeout(timeout)?;
        self.0.set_write_timeout(timeout)
    }

    /// Makes calls fail at once in place of waiting: with `ENOBUFS` for a congested port.
    pub fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        self.0.set_nonblocking(nonblocking)
    }

    /// Queues one message.
    pub fn send_to(&self, message: &[u8], to: SocketAddr) -> io::Result<()> {
        self.0.send_to(message, &to.into()).map(drop)
    }

    /// Takes one message, cut to the size of `buffer`, and returns its length.
    pub fn receive(&self, buffer: &mut [u8]) -> io::Result<usize> {
        (&self.0).read(buffer)
    }

    /// As [`receive`](Self::receive), and also returns the sender.
    pub fn receive_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        // SAFETY: The two types have one layout, and `recv_from` promises to write no
        // uninitialised byte.
        let buffer = unsafe { &mut *(buffer as *mut [u8] as *mut [MaybeUninit<u8>]) };
        let (length, sender) = self.0.recv_from(buffer)?;
        Ok((length, internet(&sender)?))
    }

    fn set_option(&self, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
        let size = size_of::<c_int>() as libc::socklen_t;
        let value = (&raw const value).cast();
        // SAFETY: `value` points at `size` readable bytes.
        checked(unsafe { libc::setsockopt(self.as_raw_fd(), level, name, value, size) }).map(drop)
    }
}

impl AsRawFd for Socket {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

fn internet(address: &SockAddr) -> io::Result<SocketAddr> {
    let unusable = || io::Error::new(io::ErrorKind::InvalidData, "not an IP address");
    address.as_socket().ok_or_else(unusable)
}
