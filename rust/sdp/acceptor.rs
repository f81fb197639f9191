// SPDX-License-Identifier: GPL-2.0

//! Judges peers' requests, and hands the good ones to drivers.

use crate::backlog::Ticket;
use crate::connection::Connection;
use crate::driver;
use crate::host::Host;
use core::net::SocketAddr;
use kernel::sync::Arc;
use kernel_ext::job::Trigger;
use kernel_ext::owner::Ref;
use rdma_ulp::cm::Request;
use sdp_proto::hello::{Hello, Refusal, BUSY, REFUSED};
use sdp_proto::SERVICE_BASE;

/// Requests that one run takes.
const BUDGET: usize = 64;

pub(crate) fn answer_requests(host: &Ref<Host>, again: &Trigger) {
    (host.stats).count_refusals(Refusal::Busy, host.listener.take_backlog_drops());
    let requests = core::iter::from_fn(|| host.listener.take_request()).take(BUDGET);
    if requests.map(|request| answer(host, request)).count() == BUDGET {
        again.schedule();
    }
}

fn answer(host: &Ref<Host>, request: Request) {
    if request.is_withdrawn() {
        return;
    }
    match admit(host, &request) {
        Ok((connection, ticket, hello)) => driver::accept(connection, ticket, request, hello),
        Err(refusal) => refuse(host, request, refusal),
    }
}

pub(crate) fn refuse(host: &Host, request: Request, refusal: Refusal) {
    host.stats.count_refusals(refusal, 1);
    request.reject(match refusal {
        Refusal::Busy | Refusal::NoMemory => BUSY,
        _ => REFUSED,
    });
}

fn read_hello(request: &Request) -> Result<Hello, Refusal> {
    let port = request
        .service()
        .map(|id| id.wrapping_sub(SERVICE_BASE) as u16);
    let mut hello = Hello::parse(&request.endpoint().peer_data(), port).ok_or(Refusal::BadHello)?;
    let interface = request.interface_between(hello.destination.ip(), hello.source.ip());
    let interface = interface.ok_or(Refusal::WrongAddress)?;
    for address in [&mut hello.destination, &mut hello.source] {
        match address {
            SocketAddr::V6(address) if address.ip().is_unicast_link_local() => {
                address.set_scope_id(interface)
            }
            _ => {}
        }
    }
    Ok(hello)
}

fn admit(host: &Ref<Host>, request: &Request) -> Result<(Arc<Connection>, Ticket, Hello), Refusal> {
    let hello = read_hello(request)?;
    let listener = host.ports.lock().listener_at(hello.destination);
    let listener = listener.ok_or(Refusal::NoListener)?;
    let connection = Connection::child_of(&listener, &hello).map_err(|_| Refusal::NoMemory)?;
    let ticket = Ticket::new(listener, connection.clone()).map_err(|_| Refusal::NoMemory)?;
    Ok((connection, ticket.ok_or(Refusal::Busy)?, hello))
}
