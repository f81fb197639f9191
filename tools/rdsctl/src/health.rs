// SPDX-License-Identifier: GPL-2.0

//! `rdsctl health`.

use crate::endpoint::{self, Transport};
use crate::netlink::rds::Failure;
use crate::stats::lanes::{self, Key, Lane, Lanes};
use crate::{output, status};
use anyhow::{bail, Result};
use serde::Serialize;
use std::time::{Duration, Instant};

const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Arguments {
    /// How long to wait for a connection that is down to come up, or 0
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = parse_grace)]
    grace: Duration,
}

fn parse_grace(text: &str) -> Result<Duration> {
    match text {
        "0" => Ok(Duration::ZERO),
        _ => endpoint::parse_seconds(text),
    }
}

/// A connection that is down with traffic waiting. The C module tells only its key.
#[derive(Serialize)]
struct Down {
    #[serde(flatten)]
    key: Key,
    down_ms: Option<u64>,
    messages: Option<u64>,
    last_drop: Option<Failure>,
    last_failed_attempt: Option<Failure>,
}

impl Down {
    fn new((key, lane): (Key, Lane)) -> Self {
        let details = lane.details.as_ref();
        Self {
            key,
            down_ms: details.map(|it| it.state_age_ms),
            messages: details.map(|it| it.queued + it.unacked),
            last_drop: details.and_then(|it| it.last_drop.clone()),
            last_failed_attempt: details.and_then(|it| it.last_failed_attempt.clone()),
        }
    }

    fn row(&self) -> [String; 7] {
        let reason = |failure: &Option<Failure>| failure.as_ref().map(|it| it.reason.clone());
        let cells = [
            Some(self.key.local.to_string()),
            Some(self.key.remote.to_string()),
            self.key.tos.map(|tos| tos.to_string()),
            self.down_ms.map(|ms| format!("{}s", ms / 1000)),
            self.messages.map(|count| count.to_string()),
            reason(&self.last_drop),
            reason(&self.last_failed_attempt),
        ];
        cells.map(|cell| cell.unwrap_or("-".into()))
    }
}

#[derive(Serialize)]
struct Health {
    healthy: bool,
    down: Vec<Down>,
}

/// The connections that are down with traffic waiting at every look, until `wait` gives false.
///
/// The time for which one has been down would not do: it may have been idle until a moment ago.
fn watch(mut look: impl FnMut() -> Result<Lanes>, mut wait: impl FnMut() -> bool) -> Result<Lanes> {
    let is_stuck = |lane: &Lane| lane.waiting && !lane.up;
    let mut stuck = look()?;
    stuck.retain(|_, lane| is_stuck(lane));
    while !stuck.is_empty() && wait() {
        let mut latest = look()?;
        latest.retain(|key, lane| is_stuck(lane) && stuck.contains_key(key));
        stuck = latest;
    }
    Ok(stuck)
}

pub fn run(arguments: Arguments, json: bool) -> Result<()> {
    // Without the module, or in another namespace, no connection would be seen to be down.
    if !status::loaded() {
        bail!(endpoint::RDMA_NOT_LOADED);
    }
    endpoint::open(Transport::Rdma)?;

    let deadline = Instant::now() + arguments.grace;
    let stuck = watch(lanes::read, || {
        let left = deadline.saturating_duration_since(Instant::now());
        std::thread::sleep(left.min(POLL_INTERVAL));
        !left.is_zero()
    })?;
    let health = Health {
        healthy: stuck.is_empty(),
        down: stuck.into_iter().map(Down::new).collect(),
    };
    let printed = if json {
        output::json(&health)
    } else if health.healthy {
        output::line("no peer with traffic waiting is down")
    } else {
        let heading = [
            "LOCAL",
            "REMOTE",
            "TOS",
            "DOWN",
            "MESSAGES",
            "LAST-DROP",
            "LAST-ATTEMPT",
        ];
        output::line(output::table(heading, health.down.iter().map(Down::row)))
    };
    // The verdict comes first, as a reader that has left counts as success.
    if !health.healthy {
        let count = health.down.len();
        bail!("connections that are down with traffic waiting: {count}");
    }
    printed
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::netlink::rds::{Connection, State};

    /// Each look has a letter for each lane: up or down, and in capitals if traffic waits.
    fn stuck_lanes(looks: &[&str], mut waits: usize) -> Vec<u8> {
        let lane = |(tos, letter): (u8, char)| Connection {
            state: match letter {
                'u' | 'U' => State::Up,
                'c' | 'C' => State::Connecting,
                _ => State::Down,
            },
            waiting: letter.is_uppercase(),
            ..Connection::sample("192.0.2.1", "192.0.2.2", tos)
        };
        let mut looks = looks.iter();
        let look = || {
            let letters = looks.next().expect("one look too many").chars();
            Ok(lanes::from_module((0..).zip(letters).map(lane).collect()))
        };
        let wait = || waits.checked_sub(1).map(|left| waits = left).is_some();
        let stuck = watch(look, wait).unwrap();
        stuck.keys().filter_map(|key| key.tos).collect()
    }

    #[test]
    fn only_a_lane_that_is_not_up_and_has_traffic_fails() {
        assert_eq!(stuck_lanes(&["uUdDcC"], 0), [3, 5]);
    }

    #[test]
    fn a_lane_fails_only_if_it_is_stuck_throughout_the_grace() {
        assert_eq!(stuck_lanes(&["DDDUD", "CUDDD", "DDdDD"], 2), [0, 4]);
    }

    #[test]
    fn the_grace_is_not_waited_out_once_all_is_well() {
        assert!(stuck_lanes(&["Ud"], 9).is_empty());
        assert!(stuck_lanes(&["DU", "UD"], 9).is_empty());
    }
}
