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

use core::net::Ipv4Addr;
use end::{End, Shape};
use kernel::prelude::*;
use kernel::sync::{new_mutex, Arc};
use kernel_ext::job::Context;
use kernel_ext::new_job;
use kernel_ext::system::Time;
use rdma_ulp::cm::{Fabrics, Listener};
use rdma_ulp::{Client, Connection, Target, Timeouts, Worker};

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
        let shape = Shape::of(SIZE.get() as usize)?;
        let count = u64::from(COUNT.get());
        if count == 0 {
            return Err(EINVAL);
        }
        let port = PORT.get().try_into()?;
        let client = Client::new(c"rdma_floor")?;

        let passive = Worker::new()?;
        let receiver = End::new(shape, passive.handle().clone())?;
        let passive = Arc::pin_init(new_mutex!(passive), GFP_KERNEL)?;
        let mut acceptor = new_job!(Context::Background, c"rdma_floor::acceptor")?;
        let wildcard = (Ipv4Addr::UNSPECIFIED, port).into();
        let wake = acceptor.trigger().clone();
        // iWARP would end the connection if the sender got ahead of the receiver's buffers.
        let listener = Listener::new(client.handle(), wildcard, Fabrics::InfiniBand, 1, &[], wake)?;
        let (worker, end) = (passive.clone(), receiver.clone());
        acceptor.start(move |_| {
            listener.take_requests(|request| {
                let connection = Connection::accept(request, Timeouts::default(), end.clone());
                // If it fails, the request is rejected and the sender's connection fails.
                let _ = worker.lock().start(connection, End::stopped);
            })
        })?;

        let mut active = Worker::new()?;
        let sender = End::new(shape, active.handle().clone())?;
        let target = Target::new((ADDRESS.get(), 0).into(), (PEER.get(), port).into());
        let connection =
            Connection::connect(client.handle(), target, Timeouts::default(), sender.clone())?;
        active.start(connection, End::stopped)?;
        sender.wait_established()?;
        receiver.wait_established()?;
        drop(acceptor);

        let run = |count: u64| {
            if ROUND_TRIP.get() {
                receiver.begin(0, count, count)?;
                sender.begin(1, count - 1, count)?;
                sender.wait()
            } else {
                receiver.begin(0, 0, count)?;
                sender.begin(count, 0, 0)?;
                receiver.wait()
            }
        };
        run(count.div_ceil(5))?;
        let start = Time::now();
        run(count)?;
        pr_info!("{count} messages in {} ns\n", start.elapsed().as_nanos());
        Ok(Self)
    }
}
