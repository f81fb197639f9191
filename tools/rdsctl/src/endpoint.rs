// SPDX-License-Identifier: GPL-2.0

//! Addresses and time-outs as users write them, and sockets with errors that say what to do.

use anyhow::{anyhow, bail, Context, Result};
use clap::ValueEnum;
use libc::{EADDRNOTAVAIL, EAFNOSUPPORT, ENOPROTOOPT, EPROTOTYPE};
use rds_socket::Socket;
use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::time::Duration;

pub const RDMA_NOT_LOADED: &str = "rds_rdma is not loaded: run `modprobe rds_rdma`";

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Transport {
    /// rds_rdma
    Rdma,
    /// rds_tcp
    Tcp,
    /// The first that serves the address; for 127.0.0.1, the core's loopback
    Any,
}

/// Takes an address, `fe80::1%eth0` too, or a host's name. The result has port 0.
pub fn parse_host(text: &str) -> Result<SocketAddr> {
    let found = (text, 0)
        .to_socket_addrs()
        .ok()
        .and_then(|mut all| all.next());
    let mut address = found.context("not an address or a known host")?;
    address.set_ip(address.ip().to_canonical());
    match address {
        _ if address.ip().is_unspecified() || address.ip().is_multicast() => {
            bail!("give the address of one interface")
        }
        SocketAddr::V6(it) if it.ip().is_unicast_link_local() && it.scope_id() == 0 => {
            bail!("a link-local address needs its interface, as in {text}%eth0")
        }
        _ => Ok(address),
    }
}

pub fn parse_seconds(text: &str) -> Result<Duration> {
    match text.parse() {
        Ok(seconds @ 0.001..=86400.0) => Ok(Duration::from_secs_f64(seconds)),
        _ => bail!("not a number of seconds from 0.001 to 86400"),
    }
}

pub fn with_port(mut address: SocketAddr, port: u16) -> SocketAddr {
    address.set_port(port);
    address
}

/// The address given, or else the one that the routing table chooses for `peer`.
pub fn source(given: Option<SocketAddr>, peer: SocketAddr) -> Result<SocketAddr> {
    if let Some(local) = given {
        if local.is_ipv4() != peer.is_ipv4() {
            bail!("{} and {} are of different families", local.ip(), peer.ip());
        }
        return Ok(local);
    }
    let any = match peer {
        SocketAddr::V4(_) => IpAddr::from([0u8; 4]),
        SocketAddr::V6(_) => IpAddr::from([0u8; 16]),
    };
    // Connecting a UDP socket looks up the route and sends nothing.
    let probe = UdpSocket::bind((any, 0))?;
    probe
        .connect(with_port(peer, 1))
        .with_context(|| format!("no route to {}", peer.ip()))?;
    Ok(with_port(probe.local_addr()?, 0))
}

/// Puts `advice` in the place of the errors whose own text would mislead.
fn explain(error: io::Error, advice: &[(i32, &'static str)]) -> anyhow::Error {
    let known = |(code, _): &&(i32, &str)| error.raw_os_error() == Some(*code);
    match advice.iter().find(known) {
        Some(&(_, text)) => anyhow!(text),
        None => error.into(),
    }
}

pub fn unbound() -> Result<Socket> {
    let advice = [(EAFNOSUPPORT, "RDS is not loaded: run `modprobe rds_rdma`")];
    Socket::unbound().map_err(|error| explain(error, &advice))
}

/// A socket of this transport, with no address yet.
pub fn open(transport: Transport) -> Result<Socket> {
    let socket = unbound()?;
    let (transport, missing) = match transport {
        Transport::Rdma => (rds_socket::Transport::Rdma, RDMA_NOT_LOADED),
        Transport::Tcp => (
            rds_socket::Transport::Tcp,
            "rds_tcp is not loaded: run `modprobe rds_tcp`",
        ),
        Transport::Any => return Ok(socket),
    };
    let confined = "RDS over RDMA works only in the initial network namespace";
    socket
        .set_transport(transport)
        .map_err(|error| explain(error, &[(ENOPROTOOPT, missing), (EPROTOTYPE, confined)]))?;
    Ok(socket)
}

pub fn bind(address: SocketAddr, transport: Transport) -> Result<Socket> {
    let socket = open(transport)?;
    let advice = [
        (
            ENOPROTOOPT,
            "the transport does not serve this address: see `rdsctl status`",
        ),
        (
            EADDRNOTAVAIL,
            "no transport serves this address: see `rdsctl status`",
        ),
    ];
    socket
        .bind(address)
        .map_err(|error| explain(error, &advice))
        .with_context(|| match address.port() {
            0 => format!("cannot bind to {}", address.ip()),
            _ => format!("cannot bind to {address}"),
        })?;
    Ok(socket)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn seconds_are_positive_and_finite() {
        assert_eq!(parse_seconds("0.5").unwrap(), Duration::from_millis(500));
        for bad in ["0", "-1", "nan", "inf", "1e30", "soon", ""] {
            assert!(parse_seconds(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn addresses_that_rds_cannot_use_are_refused() {
        for bad in ["0.0.0.0", "::", "224.0.0.1", "ff02::1%1", "fe80::1"] {
            assert!(parse_host(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_mapped_address_is_of_the_ipv4_family() {
        let (mapped, ipv6) = ("::ffff:192.0.2.1", "2001:db8::1");
        let [mapped, ipv6] = [mapped, ipv6].map(|it| parse_host(it).unwrap());
        assert_eq!(mapped.to_string(), "192.0.2.1:0");
        assert!(source(Some(mapped), ipv6).is_err());
    }

    #[test]
    fn a_link_local_address_keeps_its_scope() {
        assert_eq!(
            parse_host("fe80::1%1").unwrap().to_string(),
            "[fe80::1%1]:0"
        );
    }
}
