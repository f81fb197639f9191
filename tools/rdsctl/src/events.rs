// SPDX-License-Identifier: GPL-2.0

//! `rdsctl events`.

use crate::netlink::{self, rds::Event, rds::Events};
use crate::output;
use anyhow::{bail, Result};
use serde::Serialize;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

#[derive(clap::Args)]
pub struct Arguments {
    /// Stop after this many
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Report {
    Event(Event),
    Overrun { event: &'static str },
}

#[derive(Serialize)]
struct Line {
    /// When it was read, since the Unix epoch.
    time_ms: u64,
    #[serde(flatten)]
    report: Report,
}

fn text(line: &Line) -> String {
    let time = humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_millis(line.time_ms));
    let Report::Event(it) = &line.report else {
        return format!("{time} overrun: events were lost; see `rdsctl conns --history`");
    };
    let what = it.event.describe(it.reason.as_deref(), it.count);
    let device = it.device.as_ref().map(|name| format!(" on {name}"));
    let (local, remote, tos) = (it.local, it.remote, it.tos);
    format!(
        "{time} {local} to {remote} tos {tos} {what}{}",
        device.unwrap_or_default()
    )
}

fn print(report: Report, json: bool) -> Result<()> {
    let time_ms = SystemTime::now().duration_since(UNIX_EPOCH)?.as_millis() as u64;
    let line = Line { time_ms, report };
    if json {
        output::json(&line)
    } else {
        output::line(text(&line))
    }
}

pub fn run(arguments: Arguments, json: bool) -> Result<()> {
    let mut events = Events::subscribe()?;
    let mut printed = 0;
    loop {
        let batch = match events.wait() {
            Ok(Some(batch)) => batch,
            Ok(None) => bail!("rds_rdma has been unloaded"),
            Err(error) if netlink::errno(&error) == Some(libc::ENOBUFS) => {
                // What the old socket holds is from before the gap, and it may have missed an unload.
                events = Events::subscribe()?;
                print(Report::Overrun { event: "overrun" }, json)?;
                continue;
            }
            Err(error) => return Err(error),
        };
        for event in batch {
            print(Report::Event(event), json)?;
            printed += 1;
            if Some(printed) == arguments.count {
                return Ok(());
            }
        }
    }
}
