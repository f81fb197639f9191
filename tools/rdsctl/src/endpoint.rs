// SPDX-License-Identifier: GPL-2.0

//! Addresses and time-outs as users write them, and sockets with errors that say what to do.

use anyhow::{anyhow, bail, Context, Result};
use clap::ValueEnum;
use rds_socket::Socket;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::time::Duration;

const EAFNOSUPPORT: i32 = 97;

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
    found.context("not an address or a known host")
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

fn explain(error: std::io::Error) -> anyhow::Error {
    if error.raw_os_error() == Some(EAFNOSUPPORT) {
        anyhow!("RDS is not loaded: run `modprobe rds_rdma`")
    } else if error.kind() == ErrorKind::AddrNotAvailable {
        anyhow!("the transport does not serve this address: see `rdsctl status`")
    } else {
        error.into()
    }
}

pub fn unbound() -> Result<Socket> {
    Socket::unbound().map_err(explain)
}

pub fn bind(address: SocketAddr, transport: Transport) -> Result<Socket> {
    let transport = match transport {
        Transport::Rdma => Some(rds_socket::Transport::Rdma),
        Transport::Tcp => Some(rds_socket::Transport::Tcp),
        Transport::Any => None,
    };
    Socket::bind(address, transport)
        .map_err(explain)
        .with_context(|| format!("cannot bind to {}", address.ip()))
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
    fn a_link_local_address_keeps_its_scope() {
        assert_eq!(
            parse_host("fe80::1%1").unwrap().to_string(),
            "[fe80::1%1]:0"
        );
    }
}
