// SPDX-License-Identifier: GPL-2.0

//! Setting up a connection by waiting for each event in turn.

use core::net::Ipv4Addr;
use kernel::prelude::*;
use kernel::time::Msecs;
use rdma_ulp::cm::{Endpoint, Event};
use rdma_ulp::Client;

pub(crate) const PATIENCE: Msecs = 20_000;

pub(crate) fn expect(endpoint: &Endpoint, wanted: Event) -> Result {
    match endpoint.wait_event(PATIENCE)? {
        event if event == wanted => Ok(()),
        Event::Rejected => Err(ECONNREFUSED),
        Event::PortTaken => Err(EADDRINUSE),
        _ => Err(EHOSTUNREACH),
    }
}

/// An endpoint that knows its route, and is ready for a queue pair.
pub(crate) fn resolve(
    client: &Client,
    local: Ipv4Addr,
    peer: Ipv4Addr,
    port: u16,
) -> Result<Endpoint> {
    let mut endpoint = Endpoint::bind(client.handle(), (local, 0).into())?;
    endpoint.resolve_address((peer, port).into(), PATIENCE)?;
    expect(&endpoint, Event::AddressResolved)?;
    endpoint.resolve_route(0, PATIENCE)?;
    expect(&endpoint, Event::RouteResolved)?;
    Ok(endpoint)
}
