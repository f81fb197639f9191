// SPDX-License-Identifier: GPL-2.0

//! Leads each call on a socket to its connection.

use crate::budget::Entries;
use crate::connection::{Connection, Phase, NOWHERE};
use crate::counters::Counter;
use crate::host::Host;
use crate::{options, reader, settings, writer};
use core::net::SocketAddr;
use kernel::iov::{IovIterDest, IovIterSource};
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel_ext::fifo::Node;
use kernel_ext::owner::Ref;
use socket::{Account, Flags, OptionValue, Query, Received, Shut, Socket, Stream};

const IPPROTO_TCP: i32 = 6;

pub(crate) struct Sock(Arc<Connection>);

impl Sock {
    fn charge_acceptor(&self) -> Result {
        let (account, entries) = (Account::current()?, Entries::new()?);
        let mut state = self.0.state.lock();
        if let Some(charge) = &mut state.charge {
            charge.transfer(account.sibling(), entries)?;
        }
        state.account = account;
        Ok(())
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
        socket.set_buffers(settings::SEND_BUFFER.get(), settings::RECEIVE_BUFFER.get());
        Connection::new(host, Account::current()?).map(Self)
    }

    fn attach(&self, socket: &Socket) {
        if self.0.state.lock().phase != Phase::Idle {
            // Without the memory for that, the listener's owner goes on paying.
            let _ = self.charge_acceptor();
        }
        let mut state = self.0.state.lock();
        if let Some(error) = state.early_error.take() {
            socket.set_error(error);
        }
        state.socket = Some(socket.handle());
        drop(state);
        self.options_changed(socket);
    }

    fn release(self, socket: Option<&Socket>) {
        self.0.close(socket);
    }

    fn bind(&self, socket: &Socket, address: SocketAddr) -> Result {
        self.0.bind(socket, address)
    }

    fn connect(&self, socket: &Socket, address: SocketAddr, dont_wait: bool) -> Result {
        Connection::connect(&self.0, socket, address, dont_wait)
    }

    fn listen(&self, socket: &Socket, backlog: usize) -> Result {
        Connection::listen(&self.0, socket, backlog)
    }

    fn take_connection(&self) -> Result<Option<Self>> {
        let mut state = self.0.state.lock();
        match state.phase {
            Phase::Listening => Ok(state.backlog.ready.pop().map(Node::into_inner).map(Self)),
            _ => Err(EINVAL),
        }
    }

    fn accepted_tcp(&self) {
        self.0.host.stats.count(Counter::TcpAccepts);
    }

    fn local_address(&self) -> SocketAddr {
        let state = self.0.state.lock();
        state.present(state.local)
    }

    fn peer_address(&self, even_if_ended: bool) -> Result<SocketAddr> {
        let state = self.0.state.lock();
        let has_peer = state.phase == Phase::Open || (even_if_ended && state.remote != NOWHERE);
        has_peer
            .then(|| state.present(state.remote))
            .ok_or(ENOTCONN)
    }

    fn poll(&self) -> u32 {
        self.0.state.lock().events(&self.0)
    }

    fn query(&self, socket: &Socket, query: Query) -> Result<usize> {
        let state = self.0.state.lock();
        match query {
            Query::AtMark => Ok(state.inbox.is_at_mark().into()),
            _ if state.phase == Phase::Listening => Err(EINVAL),
            Query::Unread => Ok(state.inbox.readable(state.options.urgent_inline)),
            Query::Undelivered => {
                drop(state);
                Ok(writer::undelivered(&self.0, socket))
            }
        }
    }

    fn shutdown(&self, socket: &Socket, how: Shut) -> Result {
        self.0.shutdown(socket, how)
    }

    #[inline]
    fn send(&self, socket: &Socket, from: &mut IovIterSource<'_>, flags: Flags) -> Result<usize> {
        writer::send(&self.0, socket, from, flags)
    }

    #[inline]
    fn receive(&self, socket: &Socket, to: &mut IovIterDest<'_>, flags: Flags) -> Result<Received> {
        reader::receive(&self.0, socket, to, flags)
    }

    fn options_changed(&self, socket: &Socket) {
        let mut state = self.0.state.lock();
        let old = core::mem::replace(&mut state.options, socket.options());
        if old.keepalive != state.options.keepalive {
            state.wake_driver();
        }
        if old.low_water > state.options.low_water {
            state.wake(socket::events::READABLE);
        }
        state.pump(&self.0);
    }

    fn set_option(&self, socket: &Socket, level: u32, name: u32, value: &OptionValue) -> Result {
        options::set(&self.0, socket, (level, name), value)
    }

    fn get_option(&self, level: u32, name: u32, answer: impl FnOnce(&[u8]) -> Result) -> Result {
        options::get(&self.0, (level, name), answer)
    }
}
