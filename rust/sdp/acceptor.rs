// SPDX-License-Identifier: GPL-2.0

//! Checks peers' connect requests, and starts a worker for each good one.

use crate::backlog_slot::BacklogSlot;
use crate::connection::Connection;
use crate::host::Host;
use crate::protocol::Handshake;
use crate::{tcp, worker};
use core::net::SocketAddr;
use kernel::sync::Arc;
use kernel_ext::netns::NetNs;
use kernel_ext::owner::Ref;
use rdma_ulp::cm::{Interface, Request};
use sdp_proto::hello::{Hello, Refusal};
use sdp_proto::offer::{Unverified, OFFER_PORT};
use sdp_proto::SERVICE_BASE;

enum Admitted {
    /// For an SDP listener.
    Child(Arc<Connection>, Handshake),
    /// For a TCP connection, which has yet to be found.
    Offer(Unverified, Interface),
}

pub(crate) fn answer_requests(host: &Ref<Host>) {
    let requests = host.listeners().requests();
    let stats = host.shared().stats();
    stats.count_refusals(Refusal::Busy, requests.take_backlog_drops());
    requests.take_requests(|request| match admit(host, &request) {
        Ok(Admitted::Child(connection, handshake)) => {
            // The peer has been told of a failure, and nobody else knows the connection.
            let _ = worker::accept(host, &connection, handshake, request);
        }
        Ok(Admitted::Offer(offer, Interface { netns, index })) => {
            tcp::offers::answer(host, request, &offer, &netns, index);
        }
        Err(refusal) => request.reject(host.shared().refuse(refusal)),
    });
}

fn admit(host: &Host, request: &Request) -> Result<Admitted, Refusal> {
    let data = request.peer_data();
    let service = request.service();
    let port = service.map(|id| id.wrapping_sub(SERVICE_BASE) as u16);
    let port = port.or_else(|| Hello::port_after(&data));
    if port == Some(OFFER_PORT) {
        let offer = Unverified::parse(&data).ok_or(Refusal::BadHello)?;
        return Ok(Admitted::Offer(offer, ingress(request, &offer.hello)?));
    }
    let mut hello = Hello::parse(&data, port).ok_or(Refusal::BadHello)?;
    let interface = ingress(request, &hello)?;
    for address in [&mut hello.destination, &mut hello.source] {
        match address {
            SocketAddr::V6(address) if address.ip().is_unicast_link_local() => {
                address.set_scope_id(interface.index)
            }
            _ => {}
        }
    }
    admit_child(host, &hello, &interface.netns)
}

/// Checks a Hello's addresses against the way that its request came.
fn ingress(request: &Request, hello: &Hello) -> Result<Interface, Refusal> {
    let interface = request.ingress_between(hello.destination.ip(), hello.source.ip());
    interface.ok_or(Refusal::WrongAddress)
}

fn admit_child(host: &Host, hello: &Hello, netns: &NetNs) -> Result<Admitted, Refusal> {
    let listener = host.lock_ports(netns).listener_at(hello.destination);
    let listener = listener.ok_or(Refusal::NoListener)?;
    let connection = Connection::child_of(&listener, hello).map_err(|_| Refusal::NoMemory)?;
    let slot = BacklogSlot::new(listener, connection.clone()).map_err(|_| Refusal::NoMemory)?;
    let handshake = Handshake::passive(hello.buffers, Some(slot.ok_or(Refusal::Busy)?));
    Ok(Admitted::Child(connection, handshake))
}
