// SPDX-License-Identifier: GPL-2.0

//! One end of a run. It trusts no step, as the server's come from the network.

mod memory;
mod rds;
mod sdp;

use super::drops::Drops;
use super::evidence::{Evidence, KernelLog, Subject};
use super::failure::{Failure, Result};
use super::step::{SdpCounter, Step};
use serde::Serialize;
use serde_json::Value;
use std::net::SocketAddr;
use std::time::Instant;

pub struct Host {
    local: SocketAddr,
    /// The only host that it sends to, or hears.
    peer: SocketAddr,
    tos: u8,
    rds: Option<rds::End>,
    sdp: sdp::End,
    log: Option<KernelLog>,
}

fn give(result: Result<impl Serialize>) -> Result<Value> {
    serde_json::to_value(result?).map_err(Failure::new)
}

fn count(counter: SdpCounter) -> Option<u64> {
    let name = match counter {
        SdpCounter::ZeroCopyBytes => "sdp_tx_zero_copy_bytes",
        SdpCounter::Probes => "sdp_keepalive_probes",
    };
    let mut all = crate::sdp::counters().ok()?.into_iter();
    all.find_map(|(found, value)| (found == name).then_some(value))
}

impl Host {
    /// The addresses have port 0.
    pub fn new(local: SocketAddr, peer: SocketAddr, tos: u8) -> Self {
        Self {
            local,
            peer,
            tos,
            rds: None,
            sdp: sdp::End::new(local, peer),
            log: KernelLog::open(),
        }
    }

    fn rds(&mut self) -> Result<&mut rds::End> {
        let end = self.rds.as_mut();
        end.ok_or_else(|| Failure::new("there is no RDS socket"))
    }

    fn subject(&self) -> Subject {
        let (local, peer) = (self.local.ip(), self.peer.ip());
        match self.sdp.listener_port() {
            Some(port) => Subject::Sdp(local, peer, port),
            None => Subject::Rds(local, peer, self.tos),
        }
    }

    pub fn run(&mut self, step: Step, deadline: Instant) -> Result<Value> {
        match step {
            Step::Open => {
                let end = rds::End::open(self.local, self.peer, self.tos)?;
                give(self.rds.insert(end).port_and_room())
            }
            Step::Join(port) => give(self.rds().map(|end| end.join(port))),
            Step::Send(batch) => give(self.rds()?.send(batch, deadline)),
            Step::Receive(batch) => give(self.rds()?.receive(batch, deadline)),
            Step::Fill(image) => give(memory::fill(image)),
            Step::Verify(image) => give(memory::verify(image)),
            Step::Lend(span) => give(self.rds()?.lend(span, deadline)),
            Step::Reclaim => give(self.rds()?.reclaim()),
            Step::Transfer(direction, span, remote) => {
                give(self.rds()?.transfer(direction, span, remote, deadline))
            }
            Step::Atomic(atomic, span, remote) => {
                give(self.rds()?.atomic(atomic, span, remote, deadline))
            }
            Step::Drops => give(Drops::read(self.local.ip(), self.peer.ip(), self.tos)),
            Step::Listen => give(self.sdp.listen()),
            Step::Connect(port) => give(self.sdp.connect(port, deadline)),
            Step::Accept => give(self.sdp.accept(deadline)),
            Step::Write(span, number) => give(self.sdp.write(span, number, deadline)),
            Step::Read(span, number) => give(self.sdp.read(span, number, deadline)),
            Step::KeepAlive => give(self.sdp.keep_alive()),
            Step::Finish => give(self.sdp.finish(deadline)),
            Step::Count(counter) => give(Ok(count(counter))),
            Step::Explain => give(Ok(Evidence::gather(self.subject(), self.log.as_mut()))),
            Step::Close => {
                self.rds = None;
                self.sdp = sdp::End::new(self.local, self.peer);
                if let Some(log) = &mut self.log {
                    log.start_afresh();
                }
                Ok(Value::Null)
            }
        }
    }
}
