// SPDX-License-Identifier: GPL-2.0

//! The kinds of stream socket that can be measured, and the proof that one was really used.

use anyhow::{ensure, Context, Result};
use libc::c_int;
use sdp_socket::{option, Status};
use socket2::{Domain, Protocol, Socket, Type};
use std::net::SocketAddr;

const AF_SDP: c_int = 27;
const AF_SMC: c_int = 43;
/// `SOL_RDMA` and `RDMA_SQSIZE`, which only an rsocket answers.
const RSOCKET_QUEUE: (c_int, c_int) = (0x10000, 0);

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Family {
    /// sdp.ko
    Sdp,
    /// librdmacm's, whose librspreload.so must be in LD_PRELOAD
    Rsockets,
    /// AF_SMC
    Smc,
    /// Plain TCP
    Tcp,
    /// TCP with sdp.ko's ULP, as under sdp-run, measured once its bytes have moved to RDMA
    Moved,
    /// TCP with that ULP, which stays below net.sdp.move_after_bytes
    Unmoved,
}

impl Family {
    fn domain(self, address: SocketAddr) -> Domain {
        match self {
            Self::Sdp => AF_SDP.into(),
            Self::Smc => AF_SMC.into(),
            _ => Domain::for_address(address),
        }
    }

    pub fn has_ulp(self) -> bool {
        matches!(self, Self::Moved | Self::Unmoved)
    }

    /// A socket with no ULP of our setting, and no proof of its kind.
    pub fn open_bare(self, address: SocketAddr) -> Result<Socket> {
        let smc_over_ipv6 = self == Self::Smc && address.is_ipv6();
        let protocol = smc_over_ipv6.then_some(Protocol::from(1));
        // With a flag in the type, librspreload would make a TCP socket.
        Socket::new_raw(self.domain(address), Type::STREAM, protocol)
            .context("cannot make a socket of this family")
    }

    pub fn open(self, address: SocketAddr) -> Result<Socket> {
        let socket = self.open_bare(address)?;
        if self.has_ulp() && Status::of(&socket).is_err() {
            sdp_socket::attach(&socket).context("cannot set the ULP: is sdp loaded?")?;
        }
        self.confirm(&socket, address)?;
        Ok(socket)
    }

    /// Fails if another kind of socket has taken this one's place. That is how SMC falls back, in
    /// its handshake, and what a preloaded library does.
    pub fn confirm(self, socket: &Socket, address: SocketAddr) -> Result<()> {
        if self == Self::Rsockets {
            let (level, name) = RSOCKET_QUEUE;
            let answers = option::<4>(socket, level, name).is_ok();
            ensure!(
                answers,
                "this is no rsocket: librspreload.so is not preloaded, or has fallen back to TCP"
            );
        } else {
            let found = socket.domain().ok();
            ensure!(
                found == Some(self.domain(address)),
                "the socket has fallen back to TCP, or a preloaded library has replaced it"
            );
        }
        Ok(())
    }
}
