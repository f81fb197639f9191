// SPDX-License-Identifier: GPL-2.0

//! Leads each call on a socket to the file that carries it out.

use crate::budget::TreeNodes;
use crate::connection::Connection;
use crate::host::Host;
use crate::sock_state::NOWHERE;
use crate::{closing, options, poll, reader, setup, writer};
use core::net::SocketAddr;
use kernel::iov::{IovIterDest, IovIterSource};
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel_ext::owner::Ref;
use sdp_proto::lifecycle::Phase;
use socket::{Account, Flags, OptionValue, Query, Received, Shut, Socket, Stream};

const IPPROTO_TCP: i32 = 6;

/// These calls make kernel sockets to look up routes and to hold TCP ports. Without memory that
/// fails with `ENFILE`, which would mislead a program that has opened no file.
fn hide_enfile(error: Error) -> Error {
    if error == ENFILE {
        ENOBUFS
    } else {
        error
    }
}

pub(crate) struct Sock {
    connection: Arc<Connection>,
    host: Ref<Host>,
}

impl Sock {
    /// Has the calling task pay for an accepted connection.
    fn charge_acceptor(&self) -> Result {
        let account = Account::current()?;
        let nodes = TreeNodes::new()?;
        self.connection.lock().sock.memory.transfer(account, nodes)
    }
}

impl Stream for Sock {
    const FAMILY: u16 = 27;
    const NAME: &'static CStr = c"SDP";
    type Context = Ref<Host>;

    fn create(host: &Ref<Host>, socket: &Socket, protocol: i32) -> Result<Self> {
        if !matches!(protocol, 0 | IPPROTO_TCP) {
            return Err(EPROTONOSUPPORT);
        }
        let netns = socket.netns();
        let settings = host.namespace(&netns).settings();
        socket.set_buffers(settings.send_buffer.get(), settings.receive_buffer.get());
        Ok(Self {
            connection: Connection::new(host.shared(), &netns, settings, Account::current()?)?,
            host: host.clone(),
        })
    }

    fn attach(&self, socket: &Socket) {
        let is_accepted = self.connection.lock().life().phase() != Phase::Idle;
        if is_accepted {
            // Without the memory for that, the listener's owner goes on paying.
            let _ = self.charge_acceptor();
        }
        self.connection.lock().sock.waiters.attach_socket(socket);
        self.options_changed(socket);
    }

    fn release(self, socket: Option<&Socket>) {
        closing::close(&self.host, &self.connection, socket);
    }

    fn bind(&self, socket: &Socket, address: SocketAddr) -> Result {
        setup::bind(&self.host, &self.connection, socket, address).map_err(hide_enfile)
    }

    fn connect(&self, socket: &Socket, address: SocketAddr, dont_wait: bool) -> Result {
        setup::connect(&self.host, &self.connection, socket, address, dont_wait)
            .map_err(hide_enfile)
    }

    fn listen(&self, socket: &Socket, backlog: usize) -> Result {
        setup::listen(&self.host, &self.connection, socket, backlog).map_err(hide_enfile)
    }

    fn take_connection(&self) -> Result<Option<Self>> {
        let mut state = self.connection.lock();
        if state.life().phase() != Phase::Listening {
            return Err(EINVAL);
        }
        Ok(state.backlog.pop().map(|connection| Self {
            connection,
            host: self.host.clone(),
        }))
    }

    fn local_address(&self) -> SocketAddr {
        let sock = &self.connection.lock().sock;
        sock.present(sock.label.local)
    }

    fn peer_address(&self, even_if_ended: bool) -> Result<SocketAddr> {
        let state = self.connection.lock();
        let remote = state.sock.label.remote;
        let has_peer = state.life().is_open() || (even_if_ended && remote != NOWHERE);
        if !has_peer {
            return Err(ENOTCONN);
        }
        Ok(state.sock.present(remote))
    }

    fn poll(&self) -> u32 {
        poll::events(&mut self.connection.lock())
    }

    fn query(&self, socket: &Socket, query: Query) -> Result<usize> {
        let state = self.connection.lock();
        match query {
            Query::AtMark => Ok(state.sock.recv_buf.is_at_mark().into()),
            _ if state.life().phase() == Phase::Listening => Err(EINVAL),
            Query::Unread => Ok(state
                .sock
                .recv_buf
                .readable(state.sock.options.urgent_inline)),
            Query::Undelivered => {
                drop(state);
                Ok(writer::undelivered(&self.connection, socket))
            }
        }
    }

    fn shutdown(&self, socket: &Socket, how: Shut) -> Result {
        closing::shutdown(&self.host, &self.connection, socket, how)
    }

    #[inline]
    fn send(&self, socket: &Socket, from: &mut IovIterSource<'_>, flags: Flags) -> Result<usize> {
        writer::send(&self.connection, socket, from, flags)
    }

    #[inline]
    fn receive(&self, socket: &Socket, to: &mut IovIterDest<'_>, flags: Flags) -> Result<Received> {
        reader::receive(&self.connection, socket, to, flags)
    }

    fn options_changed(&self, socket: &Socket) {
        options::reload(&self.connection, socket);
    }

    fn set_option(&self, _: &Socket, level: u32, name: u32, value: &OptionValue) -> Result {
        options::set(&self.connection, (level, name), value)
    }

    fn get_option(&self, level: u32, name: u32, answer: impl FnOnce(&[u8]) -> Result) -> Result {
        options::get(&self.connection, (level, name), answer)
    }
}
