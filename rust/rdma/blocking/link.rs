// SPDX-License-Identifier: GPL-2.0

//! The calls on one blocking connection.

use super::channel::{Completion, WrId, MAX_MESSAGE};
use super::shared::Shared;
use crate::client::Client;
use crate::cm::Request;
use crate::connection::{Connection, Target, Timeouts, Worker};
use crate::device::Device;
use crate::mr::fast_reg::FastRegMr;
use crate::mr::RemoteAddr;
use crate::reason::ErrorDetail;
use crate::send::{Local, RdmaRw, SendPermit};
use crate::wr::Direction;
use core::cell::Cell;
use core::net::SocketAddr;
use kernel::prelude::*;
use kernel::time::Msecs;
use kernel_ext::bytes::Bytes;
use kernel_ext::chunk::Chunk;

/// How long a call waits for the peer, unless it is given a limit.
const TIMEOUT_MS: Msecs = 20_000;
/// How long dropping a link waits for what it has sent to arrive.
const LINGER_MS: Msecs = 2000;

/// A connection, used by one task at a time. Every method sleeps, and so does dropping it.
///
/// A call fails with `ETIMEDOUT` after 20 s without the peer, with `EINTR` on a signal, and
/// otherwise with the reason why the link has ended, such as `ECONNRESET` when the peer has dropped
/// its own.
///
/// Dropping it gives what it has sent up to 2 s to arrive, and disconnects.
pub struct Link {
    shared: Shared,
    /// A message has been sent since the last flush.
    is_dirty: Cell<bool>,
    _worker: Worker,
}

impl Link {
    /// Connects from `local`, which must be an address of an RDMA device, to a
    /// [`Server`](super::Server). The port of `local` is ignored.
    ///
    /// It fails with `EADDRNOTAVAIL` for any other local address, with `EHOSTUNREACH` if no host is
    /// at `remote`, and with `ECONNREFUSED` if no server is.
    pub fn connect(client: &Client, local: SocketAddr, remote: SocketAddr) -> Result<Self> {
        let target = Target::new(local, remote);
        let link = Self::start(|shared| {
            Connection::connect(client.handle(), target, Timeouts::default(), shared)
        })?;
        link.shared.wait_established()?;
        Ok(link)
    }

    /// Starts to accept. Calls wait until it is established.
    pub(super) fn accept(request: Request) -> Result<Self> {
        Self::start(|shared| Ok(Connection::accept(request, Timeouts::default(), shared)))
    }

    fn start(connection: impl FnOnce(Shared) -> Result<Connection<Shared>>) -> Result<Self> {
        let mut worker = Worker::new()?;
        let shared = Shared::new(worker.handle().clone())?;
        worker.start(connection(shared.clone())?, Shared::stopped)?;
        Ok(Self {
            shared,
            is_dirty: Cell::new(false),
            _worker: worker,
        })
    }

    pub(super) fn shared(&self) -> &Shared {
        &self.shared
    }

    /// Sends a copy of `message`. It waits while the peer has 16 messages unread, and fails with
    /// `EMSGSIZE` beyond [`MAX_MESSAGE`] bytes.
    pub fn send(&self, message: &[u8]) -> Result {
        if message.len() > MAX_MESSAGE {
            return Err(EMSGSIZE);
        }
        let mut copy = Bytes::default();
        copy.append(message, GFP_KERNEL)?;
        self.shared.send(copy, TIMEOUT_MS)?;
        self.is_dirty.set(true);
        Ok(())
    }

    /// The next message, waited for for up to `timeout`. A [`Chunk`] is a vector of bytes.
    ///
    /// Messages that arrived before the link ended are still given. A timeout does not end it.
    pub fn recv(&self, timeout: Msecs) -> Result<Chunk> {
        self.shared.recv(timeout)
    }

    /// Waits until every message that was sent has reached the peer's host.
    pub fn flush(&self) -> Result {
        self.shared
            .execute(TIMEOUT_MS, |permit, id| permit.probe(id))?;
        self.is_dirty.set(false);
        Ok(())
    }

    /// The codes behind the error with which the link has ended, for a log line.
    pub fn error_detail(&self) -> ErrorDetail {
        self.shared.detail()
    }

    /// Its device, on which to make a [`FastRegMr`]. Drop both when a call fails, since the
    /// device's removal waits for them.
    pub fn device(&self) -> Result<Device> {
        self.shared.device()
    }

    /// Registers an MR that has been [mapped](FastRegMr::map). The peer can then use its
    /// [address and rkey](FastRegMr::remote).
    pub fn reg_mr(&self, mr: FastRegMr) -> Result<FastRegMr> {
        let done = self.execute(|permit, id| permit.reg_mr(mr, id))?;
        done.region.ok_or(EIO)
    }

    /// Invalidates an MR's rkey. It can then be mapped again.
    pub fn local_inv(&self, mr: FastRegMr) -> Result<FastRegMr> {
        let done = self.execute(|permit, id| permit.local_inv(mr, true, id))?;
        done.region.ok_or(EIO)
    }

    /// Fills `buffer` from the peer's memory by an RDMA READ, and gives it back.
    pub fn rdma_read(&self, buffer: Bytes, from: RemoteAddr) -> Result<Bytes> {
        self.rdma_rw(Direction::Read, buffer, from)
    }

    /// Copies `data` to the peer's memory by an RDMA WRITE, and gives it back.
    pub fn rdma_write(&self, data: Bytes, to: RemoteAddr) -> Result<Bytes> {
        self.rdma_rw(Direction::Write, data, to)
    }

    fn rdma_rw(&self, direction: Direction, memory: Bytes, remote: RemoteAddr) -> Result<Bytes> {
        let rw = RdmaRw {
            direction,
            len: memory.len(),
            local: Local::Memory(memory),
            remote,
        };
        let done = self.execute(|permit, id| permit.rdma_rw(rw, Some(id)))?;
        done.memory.ok_or(EIO)
    }

    /// A WR that its caller has given up must not take effect at some later time.
    fn execute(&self, stage: impl FnOnce(SendPermit<'_, Bytes, WrId>, WrId)) -> Result<Completion> {
        let done = self.shared.execute(TIMEOUT_MS, stage);
        done.inspect_err(|&error| self.shared.abort(error))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if self.is_dirty.get() {
            self.shared.linger(LINGER_MS);
        }
    }
}
