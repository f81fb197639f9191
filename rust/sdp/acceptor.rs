// SPDX-License-Identifier: GPL-2.0

//! Checks peers' connect requests, and starts a worker for each good one.

use crate::backlog_slot::BacklogSlot;
use crate::connection::Connection;
use crate::host::Host;
use crate::worker;
use core::net::SocketAddr;
use kernel::sync::Arc;
use kernel_ext::netns::NetNs;
use kernel_ext::owner::Ref;
use rdma_ulp::cm::Request;
use sdp_proto::hello::{Hello, Refusal};
use sdp_proto::SERVICE_BASE;

pub(crate) fn answer_requests(host: &Ref<Host>) {
    let requests = host.listeners().requests();
    let stats = host.shared().stats();
    stats.count_refusals(Refusal::Busy, requests.take_backlog_drops());
    requests.take_requests(|request| match admit(host, &request) {
        Ok((connection, slot, hello)) => worker::accept(host, &connection, slot, &hello, request),
        Err(refusal) => request.reject(host.shared().refuse(refusal)),
    });
}

/// Parses the Hello, and checks its addresses against the way that the request came. Also returns
/// the namespace that it came to.
fn read_hello(request: &Request) -> Result<(Hello, NetNs), Refusal> {
    let port = request
        .service()
        .map(|id| id.wrapping_sub(SERVICE_BASE) as u16);
    let mut hello = Hello::parse(&request.peer_data(), port).ok_or(Refusal::BadHello)?;
    let interface = request.ingress_between(hello.destination.ip(), hello.source.ip());
    let interface = interface.ok_or(Refusal::WrongAddress)?;
    for address in [&mut hello.destination, &mut hello.source] {
        match address {
            SocketAddr::V6(address) if address.ip().is_unicast_link_local() => {
                address.set_scope_id(interface.index)
            }
            _ => {}
        }
    }
    Ok((hello, interface.netns))
}

fn admit(host: &Host, request: &Request) -> Result<(Arc<Connection>, BacklogSlot, Hello), Refusal> {
    let (hello, netns) = read_hello(request)?;
    let listener = host.lock_ports(&netns).listener_at(hello.destination);
    let listener = listener.ok_or(Refusal::NoListener)?;
    let connection = Connection::child_of(&listener, &hello).map_err(|_| Refusal::NoMemory)?;
    let slot = BacklogSlot::new(listener, connection.clone()).map_err(|_| Refusal::NoMemory)?;
    Ok((connection, slot.ok_or(Refusal::Busy)?, hello))
}
