// SPDX-License-Identifier: GPL-2.0

//! Tests `rdma_ulp::blocking`, and the connection under it, between two addresses of one host.
//!
//! Loading it runs the cases. It then stays connected, for the test of a device's removal.

#![forbid(unsafe_code)]

use core::net::{Ipv4Addr, SocketAddr};
use kernel::page::PAGE_SIZE;
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel::time::{delay::fsleep, Delta};
use kernel_ext::bytes::Bytes;
use kernel_ext::system::Time;
use rdma_ulp::blocking::{Link, Server, MAX_MESSAGE};
use rdma_ulp::{Access, Client, FastRegMr, RemoteAddr};

const PORT: u16 = 47930;
const WAIT: u32 = 20_000;
/// Many times the receive buffers of a link.
const MANY: u8 = 200;

module! {
    type: LinkTest,
    name: "link_test",
    description: "Tests the blocking helper",
    license: "GPL",
}

kernel_ext::sysfs_param! {
    LinkTest, "link_test",
    static ADDRESS: Ipv4Addr = ("address", 0, "The client's address");
    static PEER: Ipv4Addr = ("peer", 0, "The server's address");
}

macro_rules! ensure {
    ($condition:expr) => {
        if !$condition {
            pr_err!("line {}: {}\n", line!(), stringify!($condition));
            return Err(EINVAL);
        }
    };
}

fn at(address: Ipv4Addr) -> SocketAddr {
    (address, PORT).into()
}

fn connect(client: &Client) -> Result<Link> {
    Link::connect(client, at(ADDRESS.get()), at(PEER.get()))
}

fn listen(client: &Client, serve: fn(&Link) -> Result) -> Result<Server> {
    Server::listen(client, at(PEER.get()), serve)
}

fn echo(link: &Link) -> Result {
    loop {
        link.send(&link.recv(u32::MAX)?)?;
    }
}

fn refusals(client: &Client) -> Result {
    ensure!(connect(client).err() == Some(ECONNREFUSED));
    let foreign = at(Ipv4Addr::new(203, 0, 113, 1));
    ensure!(Link::connect(client, foreign, at(PEER.get())).err() == Some(EADDRNOTAVAIL));
    let _elsewhere = Server::listen(client, at(ADDRESS.get()), echo)?;
    ensure!(connect(client).err() == Some(ECONNREFUSED));
    Ok(())
}

fn sizes_and_timeouts(client: &Client) -> Result {
    let _server = listen(client, echo)?;
    let link = connect(client)?;
    ensure!(link.recv(10).err() == Some(ETIMEDOUT));
    let message = KVec::from_elem(7, MAX_MESSAGE + 1, GFP_KERNEL)?;
    ensure!(link.send(&message) == Err(EMSGSIZE));
    for len in [0, 1, MAX_MESSAGE] {
        link.send(&message[..len])?;
        ensure!(*link.recv(WAIT)? == message[..len]);
    }
    Ok(())
}

/// The server speaks first, outruns its reader, and hangs up at once.
fn nothing_is_lost(client: &Client) -> Result {
    let _server = listen(client, |link| (0..MANY).try_for_each(|n| link.send(&[n])))?;
    let link = connect(client)?;
    for n in 0..MANY {
        if n == 0 || n == MANY - 5 {
            fsleep(Delta::from_millis(500));
        }
        ensure!(*link.recv(WAIT)? == [n]);
    }
    ensure!(link.recv(WAIT).err() == Some(ECONNRESET));
    ensure!(link.send(b"late") == Err(ECONNRESET));
    Ok(())
}

fn links_are_served_at_once(client: &Client) -> Result {
    static SHUT_DOWN: Atomic<u32> = Atomic::new(0);
    let server = listen(client, |link| {
        SHUT_DOWN.add(u32::from(echo(link) == Err(ESHUTDOWN)), Relaxed);
        Ok(())
    })?;
    let links = [connect(client)?, connect(client)?];
    for link in links.iter().rev() {
        link.send(b"both")?;
        ensure!(*link.recv(WAIT)? == *b"both");
    }
    let start = Time::now();
    drop(server);
    ensure!(SHUT_DOWN.load(Relaxed) == 2 && start.elapsed().as_millis() < WAIT.into());
    ensure!(links[0].recv(WAIT).err() == Some(ECONNRESET));
    Ok(())
}

/// One link's function waits for the other's, whichever of the two is dropped first.
fn a_server_ends_all_links_before_it_waits(client: &Client) -> Result {
    static SERVING: Atomic<u32> = Atomic::new(0);
    static OUTLASTED: Atomic<u32> = Atomic::new(0);
    let server = listen(client, |link| {
        SERVING.add(1, Relaxed);
        let _ = echo(link);
        SERVING.fetch_sub(1, Relaxed);
        let start = Time::now();
        while SERVING.load(Relaxed) != 0 && start.elapsed().as_millis() < WAIT.into() {
            fsleep(Delta::from_millis(10));
        }
        OUTLASTED.add(SERVING.load(Relaxed), Relaxed);
        Ok(())
    })?;
    let links = [connect(client)?, connect(client)?];
    for link in &links {
        link.send(b"up")?;
        link.recv(WAIT)?;
    }
    drop(server);
    ensure!(OUTLASTED.load(Relaxed) == 0);
    Ok(())
}

fn an_error_keeps_its_status(client: &Client) -> Result {
    let _server = listen(client, echo)?;
    let link = connect(client)?;
    let buffer = Bytes::zeroed(64, GFP_KERNEL)?;
    let nowhere = RemoteAddr {
        rkey: 0x0bad_0bad,
        addr: 0,
    };
    let error = link.rdma_read(buffer, nowhere).err();
    ensure!(error.is_some_and(|error| error != ETIMEDOUT));
    pr_info!("bad rkey: {:?}{}\n", error, link.error_detail());
    Ok(())
}

/// Lends two pages with a word across their border, and answers with what the peer leaves there.
fn lend(link: &Link) -> Result {
    let mut mr = FastRegMr::new(&link.device()?, 2)?;
    let memory = Bytes::zeroed(2 * PAGE_SIZE, GFP_KERNEL)?;
    mr.map(memory, 2 * PAGE_SIZE, Access::ReadWrite)?;
    let mut mr = link.reg_mr(mr)?;
    mr.write_at(PAGE_SIZE - 2, b"mine")?;
    link.send(&mr.remote().rkey.to_be_bytes())?;
    link.recv(WAIT)?;
    let mut word = [0; 4];
    mr.read_at(PAGE_SIZE - 2, &mut word)?;
    link.send(&word)?;
    link.recv(WAIT).map(drop)
}

fn an_owner_and_its_peer_see_each_others_bytes(client: &Client) -> Result {
    let _server = listen(client, lend)?;
    let link = connect(client)?;
    let remote = RemoteAddr {
        rkey: u32::from_be_bytes(*link.recv(WAIT)?.first_chunk().ok_or(EBADMSG)?),
        addr: PAGE_SIZE as u64 - 2,
    };
    let read = link.rdma_read(Bytes::zeroed(4, GFP_KERNEL)?, remote)?;
    ensure!(read.chunks().flatten().eq(b"mine"));
    let mut word = Bytes::default();
    word.append(b"ours", GFP_KERNEL)?;
    link.rdma_write(word, remote)?;
    link.send(&[])?;
    ensure!(*link.recv(WAIT)? == *b"ours");
    Ok(())
}

struct LinkTest {
    _server: Server,
    _link: Pin<KBox<kernel::sync::Mutex<Link>>>,
    _client: Client,
}

impl kernel::Module for LinkTest {
    fn init(_: &'static ThisModule) -> Result<Self> {
        let client = Client::new(c"link_test")?;
        refusals(&client)?;
        sizes_and_timeouts(&client)?;
        nothing_is_lost(&client)?;
        links_are_served_at_once(&client)?;
        a_server_ends_all_links_before_it_waits(&client)?;
        an_error_keeps_its_status(&client)?;
        an_owner_and_its_peer_see_each_others_bytes(&client)?;
        let server = listen(&client, echo)?;
        let link = KBox::pin_init(kernel::new_mutex!(connect(&client)?), GFP_KERNEL)?;
        pr_info!("all passed\n");
        Ok(Self {
            _server: server,
            _link: link,
            _client: client,
        })
    }
}
