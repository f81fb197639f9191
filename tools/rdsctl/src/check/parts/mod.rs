// SPDX-License-Identifier: GPL-2.0

//! The parts of the test. Each has its own sockets and its own time limit.

mod atomics;
mod messages;
mod rdma;
mod rds;
mod sdp;

use super::evidence::Evidence;
use super::failure::{Failure, Result, Side};
use super::session::Session;
use super::step::{Direction, Step};
use clap::ValueEnum;
use serde::Serialize;
use std::fmt::{self, Display, Formatter};
use std::time::{Duration, Instant};

/// A module logs a drop just after it has told the socket.
const LOG_DELAY: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Part {
    /// An RDS message each way
    Connect,
    /// Messages of the sizes round every limit
    Sizes,
    /// Many messages at once
    Bursts,
    /// Silence, after the send rings have wrapped
    Idle,
    /// RDMA writes at odd offsets
    RdmaWrite,
    /// RDMA reads at odd offsets
    RdmaRead,
    /// Fetch-and-add and compare-and-swap
    Atomics,
    /// Their masked forms
    MaskedAtomics,
    /// SDP writes of the sizes round every limit
    SdpSizes,
    /// SDP writes of 256 KiB and more
    SdpZeroCopy,
    /// Silence with SO_KEEPALIVE
    SdpIdle,
}

impl Display for Part {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

/// How a part ends if it does not fail, with what there is to say.
enum Done {
    Pass(String),
    Unsupported(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Pass,
    Fail,
    Unsupported,
}

#[derive(Serialize)]
pub struct Outcome {
    pub part: Part,
    pub verdict: Verdict,
    pub seconds: f64,
    pub note: String,
    pub errors: Vec<Failure>,
    /// After a failure, from each host that can still be asked.
    pub evidence: Vec<(Side, Evidence)>,
}

impl Part {
    fn script(self, session: &mut Session, idle: Duration) -> Result<Done> {
        match self {
            Self::Connect => {
                rds::connected(session, |_| Ok(Done::Pass("a message each way".into())))
            }
            Self::Sizes => rds::connected(session, messages::sizes),
            Self::Bursts => rds::connected(session, messages::bursts),
            Self::Idle => rds::connected(session, |it| messages::idle(it, idle)),
            Self::RdmaWrite => {
                rds::connected(session, |it| rdma::transfers(it.session, Direction::Write))
            }
            Self::RdmaRead => {
                rds::connected(session, |it| rdma::transfers(it.session, Direction::Read))
            }
            Self::Atomics => {
                rds::connected(session, |it| atomics::run(it.session, &atomics::PLAIN))
            }
            Self::MaskedAtomics => {
                rds::connected(session, |it| atomics::run(it.session, &atomics::MASKED))
            }
            Self::SdpSizes => sdp::connected(session, sdp::sizes),
            Self::SdpZeroCopy => sdp::connected(session, sdp::zero_copy),
            Self::SdpIdle => sdp::connected(session, |it| sdp::idle(it, idle)),
        }
    }

    pub fn run(self, session: &mut Session, limit: Duration, idle: Duration) -> Outcome {
        let started = Instant::now();
        session.start_part(limit);
        let had_server = session.has_server();
        let result = if had_server {
            self.script(session, idle)
        } else {
            Err(Failure::new("not run, as the server is lost"))
        };
        let mut errors = std::mem::take(&mut session.other_failures);
        let (verdict, note) = match result {
            Ok(Done::Pass(note)) => (Verdict::Pass, note),
            Ok(Done::Unsupported(note)) => (Verdict::Unsupported, note),
            Err(failure) => {
                errors.insert(0, failure);
                (Verdict::Fail, String::new())
            }
        };
        let mut evidence = Vec::new();
        if verdict == Verdict::Fail && had_server {
            std::thread::sleep(LOG_DELAY);
            let explain = |side| Some((side, session.call(side, Step::Explain).ok()?));
            evidence.extend(Side::BOTH.into_iter().filter_map(explain));
        }
        // This fails only if the server is lost, which the next part reports.
        let _ = session.call_both::<()>(Step::Close);
        Outcome {
            part: self,
            verdict,
            seconds: started.elapsed().as_secs_f64(),
            note,
            errors,
            evidence,
        }
    }
}
