// SPDX-License-Identifier: GPL-2.0

//! The benchmark's floor: what moving messages costs on bare verbs, with no socket and no protocol.
//!
//! Both ends are in this host and run in their pollers. Loading the module is one run.
//!
//! ```text
//! modprobe rdma_floor address=192.0.2.1 peer=192.0.2.2 size=64 count=20000 round_trip=0
//! ```

#![forbid(unsafe_code)]

#[path = "floor/end.rs"]
mod end;
mod handshake;

use core::net::Ipv4Addr;
use end::{End, Shape};
use handshake::{expect, resolve, PATIENCE};
use kernel::prelude::*;
use kernel::time::{delay::fsleep, Delta};
use kernel_ext::system::Time;
use rdma_ulp::cm::{Event, Fabrics, Listener, Parameters, Request, Wake};
use rdma_ulp::Client;

module! {
    type: Floor,
    name: "rdma_floor",
    description: "Sample: times messages on bare verbs",
    license: "GPL",
}

kernel_ext::sysfs_param! {
    Floor, "rdma_floor",
    static ADDRESS: Ipv4Addr = ("address", 0, "The sender's address, on an RDMA device");
    static PEER: Ipv4Addr = ("peer", 0, "The receiver's address, in this host too");
    static PORT: u32 = ("port", 47911, "The receiver's port");
    static SIZE: u32 = ("size", 64, "Bytes in a message: 1 to 32 KiB, or a multiple of that");
    static COUNT: u32 = ("count", 1000, "How many messages are timed");
    static ROUND_TRIP: bool = ("round_trip", 0, "Wait for an answer to each message");
}

struct Floor;

impl kernel::Module for Floor {
    fn init(_: &'static ThisModule) -> Result<Self> {
        let (shape, count) = (Shape::of(SIZE.get() as usize)?, u64::from(COUNT.get()));
        let (client, port) = (Client::new(c"rdma_floor")?, PORT.get().try_into()?);
        let wildcard = (Ipv4Addr::UNSPECIFIED, port).into();
        // iWARP would end the connection if the sender got ahead of the receiver's buffers.
        let listener = Listener::new(
            client.handle(),
            wildcard,
            Fabrics::InfiniBand,
            1,
            &[],
            Unwoken,
        )?;

        let mut active = resolve(&client, ADDRESS.get(), PEER.get(), port)?;
        let (active_pair, sender) = End::new(&active, shape)?;
        active.connect(&active_pair, &Parameters::new(&[]))?;
        let request = first_request(listener)?;
        let (passive_pair, receiver) = End::new(request.endpoint(), shape)?;
        let passive = request.accept(&passive_pair, &Parameters::new(&[]))?;
        expect(&active, Event::Replied)?;
        active.establish(&active_pair)?;
        expect(&passive, Event::Established)?;

        let run = |count: u64| match ROUND_TRIP.get() {
            true => {
                receiver.begin(0, count, count);
                sender.begin(1, count - 1, count);
                sender.wait()
            }
            false => {
                receiver.begin(0, 0, count);
                sender.begin(count, 0, 0);
                receiver.wait()
            }
        };
        let warm_up = count.div_ceil(5);
        (warm_up != 0).then_some(()).ok_or(EINVAL)?;
        run(warm_up)?;
        let start = Time::now();
        run(count)?;
        pr_info!("{count} messages in {} ns\n", start.elapsed().as_nanos());
        Ok(Self)
    }
}

struct Unwoken;

impl Wake for Unwoken {
    fn wake(&self) {}
}

fn first_request(listener: Listener) -> Result<Request> {
    let look = |_| {
        fsleep(Delta::from_millis(1));
        listener.take_request()
    };
    (0..PATIENCE).find_map(look).ok_or(EHOSTUNREACH)
}
