// SPDX-License-Identifier: GPL-2.0

//! Send and receive: a client sends frames of many sizes, and a server sends each one back.
//!
//! ```text
//! modprobe rdma_pingpong address=192.0.2.2
//! modprobe rdma_pingpong address=192.0.2.1 peer=192.0.2.2 rounds=100
//! ```

#![forbid(unsafe_code)]

mod handshake;
#[expect(dead_code, reason = "this sample lends no region")]
mod link;

use core::net::Ipv4Addr;
use kernel::prelude::*;
use kernel_ext::bytes::{Bytes, CHUNK};
use kernel_ext::memory::Cursor;
use link::{pattern, Link, Server, HEAD_LEN};
use rdma_ulp::{Body, Client, SendFlags};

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
}

impl kernel::Module for PingPong {
    fn init(_: &'static ThisModule) -> Result<Self> {
        let (address, peer, port) = (ADDRESS.get(), PEER.get(), PORT.get().try_into()?);
        if address.is_unspecified() || port == 0 {
            return Err(EINVAL);
        }
        let client = Client::new(c"rdma_pingpong")?;
        if peer.is_unspecified() {
            return Ok(Self {
                _server: Some(Server::new(client, address, port, echo)?),
            });
        }
        let link = Link::connect(&client, address, peer, port)?;
        (0..ROUNDS.get()).try_for_each(|round| round_trip(&link, round))?;
        pr_info!("{} round trips verified\n", ROUNDS.get());
        Ok(Self { _server: None })
    }
}

/// The queue owns `data` from here until the device has finished with it.
fn send(link: &Link, head: &[u8; HEAD_LEN], data: Bytes) -> Result<Bytes> {
    let body = Body {
        len: data.len(),
        start: Cursor::default(),
        memory: data,
    };
    let flags = SendFlags {
        signaled: true,
        ..SendFlags::default()
    };
    link.execute(|room| room.send(head, Some(body), flags, Some(())))?
        .memory
        .ok_or(EIO)
}

/// The data is taken out of the receive buffer, not copied.
fn receive(link: &Link) -> Result<([u8; HEAD_LEN], Bytes)> {
    link.receive(|frame| {
        let mut data = Bytes::default();
        if let Some(chunk) = frame.take_chunk(0) {
            data.push_chunk(chunk, GFP_KERNEL)?;
        }
        Ok((*frame.head().first_chunk().ok_or(EBADMSG)?, data))
    })
}

fn echo(link: &Link) -> Result {
    loop {
        let (head, data) = receive(link)?;
        send(link, &head, data)?;
    }
}

fn round_trip(link: &Link, round: u32) -> Result {
    let (head, len) = ([round as u8; HEAD_LEN], round as usize * 1024 % (CHUNK + 1));
    let sent = send(link, &head, pattern(round, len)?)?;
    let (echoed_head, echoed) = receive(link)?;
    (echoed_head == head && echoed.chunks().eq(sent.chunks()))
        .then_some(())
        .ok_or(EBADMSG)
}
