// SPDX-License-Identifier: GPL-2.0

//! Asks for routes while their device is being deleted. It loads only if the connection manager
//! cannot then find a query to cancel.

#![forbid(unsafe_code)]

use core::net::Ipv4Addr;
use kernel::prelude::*;
use rdma_ulp::cm::{Endpoint, Event};
use rdma_ulp::Client;

module! {
    type: Module,
    name: "rogue_route",
    description: "Races route queries with a device's removal",
    license: "GPL",
}

kernel_ext::sysfs_param! {
    Module, "rogue_route",
    static ADDRESS: Ipv4Addr = ("address", 0, "An address on the device that is to be deleted");
}

const PATIENCE: u32 = 60_000;

fn require(holds: bool, what: &str) -> Result {
    if !holds {
        pr_info!("not so: {what}\n");
        return Err(EPROTO);
    }
    Ok(())
}

fn expect(endpoint: &Endpoint, wanted: Event) -> Result {
    require(endpoint.wait_event(PATIENCE)? == wanted, wanted.name())
}

fn resolved(client: &Client) -> Result<Endpoint> {
    let mut endpoint = Endpoint::bind(client.handle(), (ADDRESS.get(), 0).into())?;
    endpoint.resolve_address((ADDRESS.get(), 9).into(), PATIENCE)?;
    expect(&endpoint, Event::AddressResolved).map(|()| endpoint)
}

struct Module;

impl kernel::Module for Module {
    fn init(_: &'static ThisModule) -> Result<Self> {
        let client = Client::new(c"rogue_route")?;
        let (mut early, mut late) = (resolved(&client)?, resolved(&client)?);
        early.resolve_route(0, PATIENCE)?;
        expect(&early, Event::RouteResolved)?;
        pr_info!("ready\n");
        expect(&early, Event::DeviceRemoved)?;
        // Time for the removal to go on, if nothing holds it up.
        require(early.wait_event(1000).is_err(), "no more events")?;
        let is_known = Endpoint::bind(client.handle(), (ADDRESS.get(), 0).into()).is_ok();
        require(is_known, "the removal waits for an endpoint with a route")?;
        let is_refused = late.resolve_route(0, PATIENCE) == Err(ENODEV);
        require(is_refused, "no query starts on a device that is leaving")?;
        pr_info!("held\n");
        Ok(Self)
    }
}
