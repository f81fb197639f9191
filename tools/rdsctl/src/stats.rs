// SPDX-License-Identifier: GPL-2.0

//! `rdsctl stats`.

mod help;
pub mod lanes;
mod prometheus;

use crate::netlink::rds;
use crate::{endpoint, output, sdp, status};
use anyhow::{bail, Context, Result};
use rds_socket::info;
use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

type Counters = BTreeMap<String, u64>;

#[derive(clap::Args)]
pub struct Arguments {
    /// Only the counters whose names contain one of these
    names: Vec<String>,
    /// Print the rate per second of each counter that moves, at this interval
    #[arg(long, value_name = "SECONDS", num_args = 0..=1, require_equals = true,
          default_missing_value = "1", value_parser = endpoint::parse_seconds)]
    watch: Option<Duration>,
    /// Stop watching after this many intervals
    #[arg(long, requires = "watch")]
    count: Option<u64>,
    /// Print Prometheus's text format. Without NAMES, add the connections, the limits and the module
    #[arg(long, conflicts_with = "watch")]
    prometheus: bool,
}

fn read(names: &[String]) -> Result<Counters> {
    let rds = endpoint::unbound()
        .and_then(|socket| info::counters(&socket).context("cannot read the counters"));
    let (rds, sdp) = sdp::either(rds, sdp::counters())?;
    let mut all: Vec<_> = rds.into_iter().chain(sdp).flatten().collect();
    all.retain(|(name, _)| names.is_empty() || names.iter().any(|part| name.contains(part)));
    if all.is_empty() {
        if names.iter().any(|part| part.starts_with("sdp")) {
            sdp::counters()?;
        }
        bail!("no counter's name contains {}", names.join(" or "));
    }
    Ok(all.into_iter().collect())
}

fn rates(before: &Counters, after: &Counters, elapsed: Duration) -> BTreeMap<String, f64> {
    let rate = |(name, &now): (&String, &u64)| {
        // A counter that went down began again, when its module was reloaded.
        let gained = now
            .checked_sub(*before.get(name).unwrap_or(&0))
            .unwrap_or(now);
        (gained > 0).then(|| (name.clone(), gained as f64 / elapsed.as_secs_f64()))
    };
    after.iter().filter_map(rate).collect()
}

fn metrics(names: &[String]) -> Result<String> {
    if !names.is_empty() {
        return Ok(prometheus::render(&read(names)?, None)?);
    }
    let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH)?;
    let mut host = prometheus::Host {
        module: status::module(),
        build: status::build(),
        rds_limits: rds::usage()?.unwrap_or_default(),
        sdp_limits: status::sdp_usage(),
        lanes: lanes::Lanes::new(),
        now_ms: since_epoch.as_millis().try_into()?,
    };
    if host.module.is_some() {
        host.lanes = lanes::read()?;
    }
    let counters = match read(names) {
        // That nothing is loaded is for an alert to tell, which a failure here would prevent.
        Err(_) if host.module.is_none() && !sdp::loaded() => Counters::new(),
        counters => counters?,
    };
    Ok(prometheus::render(&counters, Some(&host))?)
}

pub fn run(arguments: Arguments, json: bool) -> Result<()> {
    if json && arguments.prometheus {
        bail!("choose one of --json and --prometheus");
    }
    if arguments.prometheus {
        return output::line(metrics(&arguments.names)?.trim_end());
    }
    let (mut before, mut then) = (read(&arguments.names)?, Instant::now());
    let Some(interval) = arguments.watch else {
        return if json {
            output::json(&before)
        } else {
            let rows = before
                .into_iter()
                .map(|(name, value)| [name, value.to_string()]);
            output::line(output::table(["COUNTER", "VALUE"], rows))
        };
    };
    for _ in 0..arguments.count.unwrap_or(u64::MAX) {
        std::thread::sleep(interval);
        let (after, now) = (read(&arguments.names)?, Instant::now());
        let moved = rates(&before, &after, now - then);
        if json {
            output::json(&moved)?;
        } else {
            let rows = moved
                .into_iter()
                .map(|(name, rate)| [name, format!("{rate:.1}")]);
            output::line(output::table(["COUNTER", "PER-SECOND"], rows) + "\n")?;
        }
        (before, then) = (after, now);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counters(values: &[(&str, u64)]) -> Counters {
        values
            .iter()
            .map(|&(name, value)| (name.into(), value))
            .collect()
    }

    #[test]
    fn rates_leave_out_the_still_and_survive_a_reload() {
        let before = counters(&[("moved", 10), ("still", 5), ("reloaded", 100)]);
        let after = counters(&[("moved", 30), ("still", 5), ("reloaded", 4), ("new", 2)]);
        let found: Vec<_> = rates(&before, &after, Duration::from_secs(2))
            .into_iter()
            .collect();
        let expected = [("moved", 10.0), ("new", 1.0), ("reloaded", 2.0)];
        assert_eq!(found, expected.map(|(name, rate)| (name.to_owned(), rate)));
    }
}
