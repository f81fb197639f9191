// SPDX-License-Identifier: GPL-2.0

//! Both ends of `--pattern burst`: the client pauses and sends a burst, and the server answers it.

use super::messages::{Receiver, Sender};
use super::workload::Workload;
use anyhow::Result;
use std::ops::Range;
use std::time::{Duration, Instant};

/// Long enough for the peer's receive window to shrink, and for a heartbeat.
const LONGEST_PAUSE_MS: u64 = 2600;
/// A prime, so that the bursts do not fall in step with a periodic timer.
const PAUSE_STEP_MS: u64 = 983;

/// The pause before burst `number`. Every fourth is a hundred times shorter.
fn pause(number: u64) -> Duration {
    let pause = Duration::from_millis(number * PAUSE_STEP_MS % LONGEST_PAUSE_MS);
    if number % 4 == 0 {
        pause / 100
    } else {
        pause
    }
}

/// Returns the time from the start of each burst to its answer.
pub fn send(
    workload: &Workload,
    sender: &mut Sender,
    answers: &mut Receiver,
    numbers: Range<u64>,
) -> Result<Vec<Duration>> {
    let time = |number| {
        std::thread::sleep(pause(number));
        let started = Instant::now();
        sender.stream(workload.messages_of(number..number + 1))?;
        answers.receive()?;
        Ok(started.elapsed())
    };
    numbers.map(time).collect()
}

pub fn answer(
    workload: &Workload,
    receiver: &mut Receiver,
    answers: &mut Sender,
    mut numbers: Range<u64>,
) -> Result<()> {
    numbers.try_for_each(|number| {
        receiver.stream(workload.messages_of(number..number + 1))?;
        answers.send(number)
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_few_dozen_pauses_have_every_length() {
        let pauses: Vec<_> = (0..40).map(|it| super::pause(it).as_millis()).collect();
        for band in [0..30, 30..500, 500..1000, 1000..2000, 2000..2600] {
            let count = pauses.iter().filter(|it| band.contains(*it)).count();
            assert!(count >= 3, "{count} in {band:?}");
        }
    }
}
