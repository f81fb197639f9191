// SPDX-License-Identifier: GPL-2.0

//! The client's hold on both hosts.

use super::channel::Channel;
use super::facts::Facts;
use super::failure::{Failure, Result, Side};
use super::host::Host;
use super::step::{Request, Step};
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

pub struct Session {
    host: Host,
    /// Or why it was lost.
    channel: Result<Channel>,
    facts: [Facts; 2],
    /// Of the present part.
    deadline: Instant,
    next_number: u64,
    /// What went wrong in the present part, beside the failure that ended it.
    pub other_failures: Vec<Failure>,
}

fn decode<T: DeserializeOwned>(value: Value) -> Result<T> {
    serde_json::from_value(value).map_err(|_| Failure::new("an answer has the wrong form"))
}

impl Session {
    /// `facts` are the client's and the server's.
    pub fn new(host: Host, channel: Channel, facts: [Facts; 2]) -> Self {
        Self {
            host,
            channel: Ok(channel),
            facts,
            deadline: Instant::now(),
            // What an earlier run left in a buffer must not pass for this one's data.
            next_number: RandomState::new().hash_one(0) >> 40,
            other_failures: Vec::new(),
        }
    }

    pub fn facts(&self, side: Side) -> &Facts {
        &self.facts[side as usize]
    }

    pub fn start_part(&mut self, limit: Duration) {
        self.deadline = Instant::now() + limit;
    }

    /// The time does not count towards the part's limit.
    pub fn idle(&mut self, time: Duration) {
        std::thread::sleep(time);
        self.deadline += time;
    }

    /// The first of `count` numbers that no other data has.
    pub fn numbers(&mut self, count: u64) -> u64 {
        self.next_number += count;
        self.next_number - count
    }

    pub fn has_server(&self) -> bool {
        self.channel.is_ok()
    }

    fn with_channel<T>(&mut self, work: impl FnOnce(&mut Channel) -> Result<T>) -> Result<T> {
        let channel = self.channel.as_mut().map_err(|lost| lost.clone())?;
        work(channel).map_err(|failure| {
            let lost = failure.during("the server is lost");
            self.channel = Err(lost.clone());
            lost
        })
    }

    fn left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    fn ask(&mut self, step: Step) -> Result {
        let limit_ms = self.left().as_millis() as u32;
        self.with_channel(|it| it.send(&Request::Step { step, limit_ms }))
    }

    fn answer(&mut self, step: Step) -> Result<Value> {
        let deadline = Instant::now() + self.left() + step.overrun();
        let answer: Result<Value> = self.with_channel(|it| it.receive(deadline))?;
        answer.map_err(|failure| failure.on(Side::Server))
    }

    pub fn call<T: DeserializeOwned>(&mut self, side: Side, step: Step) -> Result<T> {
        decode(match side {
            Side::Client => self.host.run(step, self.deadline).map_err(|it| it.on(side)),
            Side::Server => self.ask(step).and_then(|()| self.answer(step)),
        }?)
    }

    /// For a step that gives nothing.
    pub fn run(&mut self, side: Side, step: Step) -> Result {
        self.call(side, step)
    }

    /// The client's answer and the server's.
    pub fn call_both<T: DeserializeOwned>(&mut self, step: Step) -> Result<[T; 2]> {
        Ok([
            self.call(Side::Client, step)?,
            self.call(Side::Server, step)?,
        ])
    }

    /// Runs `step` on `side` while the other host runs `counterpart`.
    pub fn together(&mut self, side: Side, step: Step, counterpart: Step) -> Result {
        let (ours, theirs) = match side {
            Side::Client => (step, counterpart),
            Side::Server => (counterpart, step),
        };
        self.ask(theirs)?;
        let mut results = [self.run(Side::Client, ours), self.answer(theirs).map(drop)];
        if side == Side::Server {
            results.reverse();
        }
        let mut failures = results.into_iter().filter_map(Result::err);
        let first = failures.next();
        self.other_failures.extend(failures);
        first.map_or(Ok(()), Err)
    }

    /// Returns the facts.
    pub fn end(mut self, passed: bool) -> [Facts; 2] {
        // The verdicts stand even if the server has just gone.
        let _ = self.with_channel(|it| it.send(&Request::End { passed }));
        self.facts
    }
}
