// SPDX-License-Identifier: GPL-2.0

//! RDMA READ and WRITE: in each round a server registers memory under a new rkey, and a client
//! writes it and reads it back.
//!
//! ```text
//! modprobe rdma_readwrite address=192.0.2.2
//! modprobe rdma_readwrite address=192.0.2.1 peer=192.0.2.2 rounds=100
//! ```

#![forbid(unsafe_code)]

use core::net::Ipv4Addr;
use kernel::prelude::*;
use kernel::time::Msecs;
use kernel_ext::bytes::{Bytes, CHUNK};
use rdma_ulp::blocking::{Link, Server};
use rdma_ulp::{Access, Client, FastRegMr, RemoteAddr};

const TIMEOUT_MS: Msecs = 20_000;
const MR_PAGES: usize = 8;
const MR_LEN: usize = MR_PAGES * CHUNK;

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
    _client: Client,
}

impl kernel::Module for ReadWrite {
    fn init(_: &'static ThisModule) -> Result<Self> {
        let port = PORT.get().try_into()?;
        if ADDRESS.get().is_unspecified() || port == 0 {
            return Err(EINVAL);
        }
        let local = (ADDRESS.get(), port).into();
        let client = Client::new(c"rdma_readwrite")?;
        let mut server = None;
        if PEER.get().is_unspecified() {
            server = Some(Server::listen(&client, local, offer_memory)?);
        } else {
            let link = Link::connect(&client, local, (PEER.get(), port).into())?;
            for round in 0..ROUNDS.get() {
                write_and_read(&link, round)?;
            }
            pr_info!("{} rounds verified\n", ROUNDS.get());
        }
        Ok(Self {
            _server: server,
            _client: client,
        })
    }
}

/// Sends the address and the rkey of an MR, and makes a new one when the client says that it is done.
///
/// On any error the MR is dropped, which ends its rkey before its memory is freed.
fn offer_memory(link: &Link) -> Result {
    let mut mr = FastRegMr::new(&link.device()?, MR_PAGES)?;
    loop {
        let memory = Bytes::zeroed(MR_LEN, GFP_KERNEL)?;
        mr.inc_rkey()?;
        mr.map(memory, MR_LEN, Access::ReadWrite)?;
        mr = link.reg_mr(mr)?;
        let mut offer = [0; 12];
        offer[..8].copy_from_slice(&mr.remote().addr.to_be_bytes());
        offer[8..].copy_from_slice(&mr.remote().rkey.to_be_bytes());
        link.send(&offer)?;
        link.recv(TIMEOUT_MS)?;
        mr = link.local_inv(mr)?;
    }
}

fn write_and_read(link: &Link, round: u32) -> Result {
    let offer = link.recv(TIMEOUT_MS)?;
    let (addr, rest) = offer.split_first_chunk().ok_or(EBADMSG)?;
    let offset = round as usize * 4099 % MR_LEN;
    let remote = RemoteAddr {
        addr: u64::from_be_bytes(*addr).wrapping_add(offset as u64),
        rkey: u32::from_be_bytes(*rest.first_chunk().ok_or(EBADMSG)?),
    };
    // The send queue owns each buffer until its bytes have moved.
    let written = link.rdma_write(pattern(round, MR_LEN - offset)?, remote)?;
    let read = link.rdma_read(pattern(!round, MR_LEN - offset)?, remote)?;
    if !read.chunks().eq(written.chunks()) {
        return Err(EBADMSG);
    }
    link.send(&[])
}

/// `len` bytes that differ from place to place and from round to round.
fn pattern(round: u32, len: usize) -> Result<Bytes> {
    let mut bytes = Bytes::default();
    for start in (0..len).step_by(8) {
        let word = (u64::from(round) << 32 | start as u64)
            .wrapping_add(1)
            .wrapping_mul(0x9e37_79b9_7f4a_7c15);
        bytes.append(&word.to_be_bytes(), GFP_KERNEL)?;
    }
    bytes.truncate(len);
    Ok(bytes)
}
