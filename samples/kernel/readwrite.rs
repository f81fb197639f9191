// SPDX-License-Identifier: GPL-2.0

//! Read and write: in each round a server lends memory under a new key, and a client writes it and
//! reads it back.
//!
//! ```text
//! modprobe rdma_readwrite address=192.0.2.2
//! modprobe rdma_readwrite address=192.0.2.1 peer=192.0.2.2 rounds=100
//! ```

#![forbid(unsafe_code)]

mod handshake;
mod link;

use core::net::Ipv4Addr;
use kernel::prelude::*;
use kernel_ext::bytes::{Bytes, CHUNK};
use kernel_ext::chunk::Chunk;
use link::{pattern, Link, Server, HEAD_LEN};
use rdma_ulp::{Access, Client, Direction, FastRegMr, Local, RdmaRw, RemoteAddr, SendFlags};

const CHUNKS: usize = 8;
const LENT: usize = CHUNKS * CHUNK;

module! {
    type: ReadWrite,
    name: "rdma_readwrite",
    description: "Sample: RDMA read and write on the safe RDMA layer",
    license: "GPL",
}

kernel_ext::sysfs_param! {
    ReadWrite, "rdma_readwrite",
    static ADDRESS: Ipv4Addr = ("address", 0, "The local address, on an RDMA device");
    static PEER: Ipv4Addr = ("peer", 0, "The server's address. Without it, serve");
    static PORT: u32 = ("port", 47910, "The server's port");
    static ROUNDS: u32 = ("rounds", 100, "How many rounds the client makes");
}

struct ReadWrite {
    _server: Option<Server>,
}

impl kernel::Module for ReadWrite {
    fn init(_: &'static ThisModule) -> Result<Self> {
        let (address, peer, port) = (ADDRESS.get(), PEER.get(), PORT.get().try_into()?);
        if address.is_unspecified() || port == 0 {
            return Err(EINVAL);
        }
        let client = Client::new(c"rdma_readwrite")?;
        if peer.is_unspecified() {
            return Ok(Self {
                _server: Some(Server::new(client, address, port, lend)?),
            });
        }
        let link = Link::connect(&client, address, peer, port)?;
        (0..ROUNDS.get()).try_for_each(|round| write_and_read(&link, round))?;
        pr_info!("{} rounds verified\n", ROUNDS.get());
        Ok(Self { _server: None })
    }
}

/// Every frame is an address and a key. The client's are 0, and ask for the next.
fn send(link: &Link, remote: RemoteAddr) -> Result {
    let mut head = [0; HEAD_LEN];
    head[..8].copy_from_slice(&remote.addr.to_be_bytes());
    head[8..].copy_from_slice(&remote.rkey.to_be_bytes());
    let flags = SendFlags {
        signaled: true,
        ..SendFlags::default()
    };
    link.execute(|room| room.send(&head, None, flags, Some(())))
        .map(drop)
}

fn receive(link: &Link) -> Result<RemoteAddr> {
    link.receive(|frame| {
        let (address, rest) = frame.head().split_first_chunk().ok_or(EBADMSG)?;
        let key = rest.first_chunk().ok_or(EBADMSG)?;
        Ok(RemoteAddr {
            addr: u64::from_be_bytes(*address),
            rkey: u32::from_be_bytes(*key),
        })
    })
}

/// On any error the region is dropped, which kills its key before its memory is freed.
fn lend(link: &Link) -> Result {
    let mut region = FastRegMr::new(link.queue_pair.device(), CHUNKS)?;
    // On iWARP the side that connected must send first.
    receive(link)?;
    loop {
        region.inc_rkey()?;
        // In one piece, since a region can have gaps only between pages.
        let memory = Bytes::from(Chunk::from_elem(0xff, LENT, GFP_KERNEL)?);
        region.map(memory, LENT, Access::ReadWrite)?;
        region = link
            .execute(|room| room.reg_mr(region, ()))?
            .region
            .ok_or(EIO)?;
        send(link, region.remote())?;
        receive(link)?;
        region = link
            .execute(|room| room.local_inv(region, true, ()))?
            .region
            .ok_or(EIO)?;
    }
}

/// The queue owns `memory` from here until the bytes have moved.
fn transfer(link: &Link, direction: Direction, memory: Bytes, remote: RemoteAddr) -> Result<Bytes> {
    let transfer = RdmaRw {
        direction,
        len: memory.len(),
        local: Local::Memory(memory),
        remote,
    };
    link.execute(|room| room.rdma_rw(transfer, Some(())))?
        .memory
        .ok_or(EIO)
}

fn write_and_read(link: &Link, round: u32) -> Result {
    send(link, RemoteAddr::default())?;
    let mut remote = receive(link)?;
    let offset = round as usize * 4099 % LENT;
    remote.addr = remote.addr.wrapping_add(offset as u64);
    let written = transfer(
        link,
        Direction::Write,
        pattern(round, LENT - offset)?,
        remote,
    )?;
    let read = transfer(
        link,
        Direction::Read,
        pattern(!round, LENT - offset)?,
        remote,
    )?;
    read.chunks()
        .eq(written.chunks())
        .then_some(())
        .ok_or(EBADMSG)
}
