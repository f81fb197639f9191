// SPDX-License-Identifier: GPL-2.0

//! SEND and receive: a client sends messages of many sizes, and a server sends each one back.
//!
//! ```text
//! modprobe rdma_pingpong address=192.0.2.2
//! modprobe rdma_pingpong address=192.0.2.1 peer=192.0.2.2 rounds=100
//! ```

#![forbid(unsafe_code)]

use core::net::Ipv4Addr;
use kernel::prelude::*;
use kernel::time::Msecs;
use rdma_ulp::blocking::{Link, Server, MAX_MESSAGE};
use rdma_ulp::Client;

const TIMEOUT_MS: Msecs = 20_000;

module! {
    type: PingPong,
    name: "rdma_pingpong",
    description: "Sample: send and receive on the safe RDMA layer",
    license: "GPL",
}

kernel_ext::sysfs_param! {
    PingPong, "rdma_pingpong",
    static ADDRESS: Ipv4Addr = ("address", 0, "The local address, on an RDMA device");
    static PEER: Ipv4Addr = ("peer", 0, "The server's address. Without it, serve");
    static PORT: u32 = ("port", 47910, "The server's port");
    static ROUNDS: u32 = ("rounds", 100, "How many round trips the client makes");
}

struct PingPong {
    _server: Option<Server>,
    _client: Client,
}

impl kernel::Module for PingPong {
    fn init(_: &'static ThisModule) -> Result<Self> {
        let port = PORT.get().try_into()?;
        if ADDRESS.get().is_unspecified() || port == 0 {
            return Err(EINVAL);
        }
        let local = (ADDRESS.get(), port).into();
        let client = Client::new(c"rdma_pingpong")?;
        let mut server = None;
        if PEER.get().is_unspecified() {
            server = Some(Server::listen(&client, local, echo)?);
        } else {
            let link = Link::connect(&client, local, (PEER.get(), port).into())?;
            for round in 0..ROUNDS.get() {
                round_trip(&link, round as usize)?;
            }
            pr_info!("{} round trips verified\n", ROUNDS.get());
        }
        Ok(Self {
            _server: server,
            _client: client,
        })
    }
}

fn echo(link: &Link) -> Result {
    loop {
        link.send(&link.recv(TIMEOUT_MS)?)?;
    }
}

fn round_trip(link: &Link, round: usize) -> Result {
    let mut message = KVec::new();
    for index in 0..round * 1024 % (MAX_MESSAGE + 1) {
        message.push(((round + index) % 251) as u8, GFP_KERNEL)?;
    }
    link.send(&message)?;
    if *link.recv(TIMEOUT_MS)? != *message {
        return Err(EBADMSG);
    }
    Ok(())
}
