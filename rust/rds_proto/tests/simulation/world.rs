// SPDX-License-Identifier: GPL-2.0

//! Two hosts, their workload and their faults, and what must hold in the end.

use crate::c_host::CHost;
use crate::engine_host::EngineHost;
use crate::fabric::{Event, Fabric, Seen, Time, MS, SECOND};
use crate::host::Host;
use crate::scenario::{Module, Scenario};
use crate::sockets::{Operation, SentLog};
use rds_proto::private_data::Features;
use rds_proto::window::IDLE_BUFFERS;
use rds_proto::MAX_MESSAGE;

/// Far more than any run needs.
const MOST_EVENTS: u64 = 1_000_000;
const BUSY_TIME: Time = 4 * SECOND;
const LONGEST_FAULT: Time = 7 * SECOND;
/// For a device to give up, an attempt to time out, and the ticks that follow.
const SETTLING_TIME: Time = 20 * SECOND;

pub struct World {
    scenario: Scenario,
    pub fabric: Fabric,
    pub hosts: [Box<dyn Host>; 2],
    /// By sender.
    sent_logs: [SentLog; 2],
    events: u64,
}

fn boot(scenario: &Scenario, index: usize, boot: u16, fabric: &mut Fabric) -> Box<dyn Host> {
    let setup = scenario.hosts[index];
    match setup.module {
        Module::Ours(_) => Box::new(EngineHost::boot(index, setup, boot, fabric)),
        Module::C { .. } => Box::new(CHost::boot(index, setup, boot)),
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("at {} us of {:?}", self.fabric.now, self.scenario);
        }
    }
}

impl World {
    pub fn new(scenario: Scenario) -> Self {
        let mut fabric = Fabric::new(scenario.seed);
        Self {
            scenario,
            hosts: [0, 1].map(|index| boot(&scenario, index, 1, &mut fabric)),
            fabric,
            sent_logs: Default::default(),
            events: 0,
        }
    }

    pub fn run_for(&mut self, time: Time) {
        let until = self.fabric.now + time;
        while let Some((host, event)) = self.fabric.next(until) {
            self.handle(host, event);
        }
    }

    pub fn run_until_silent_for(&mut self, time: Time) {
        let mut frames = None;
        while frames != Some(self.fabric.seen.frames) {
            frames = Some(self.fabric.seen.frames);
            self.run_for(time);
        }
    }

    pub fn run_until(&mut self, done: impl Fn(&Self) -> bool) {
        let deadline = self.fabric.now + SETTLING_TIME;
        while !done(self) {
            let (host, event) = self.fabric.next(deadline).expect("it never happened");
            self.handle(host, event);
        }
    }

    pub fn handle(&mut self, host: usize, event: Event) {
        self.events += 1;
        assert!(self.events < MOST_EVENTS, "the exchange is endless");
        let for_host = match event {
            Event::Send { len } => self.send(host, len, None),
            Event::SendWith(operation) => self.send(host, 64, Some(operation)),
            Event::Congestion => {
                self.hosts[host].sockets().map_queued = true;
                Event::Xmit
            }
            Event::Outage { lasts } => {
                let fabric = &mut self.fabric;
                fabric.outage_until = fabric.outage_until.max(fabric.now + lasts);
                return;
            }
            Event::Restart => return self.restart(host),
            // The host's CM answers it, and neither module sees it.
            Event::Probe { sent } => {
                return self.fabric.signal(1 - host, Event::ProbeAnswered { sent })
            }
            event => event,
        };
        self.hosts[host].handle(&mut self.fabric, for_host);

        let mut sockets = self.hosts[host].sockets();
        for header in sockets.delivered.drain(..) {
            self.sent_logs[1 - host].delivered(&header);
        }
        let sent_log = &self.sent_logs[host];
        assert!(
            sockets.highest_ack <= sockets.last_queued,
            "an ack of what was never sent"
        );
        assert!(
            sent_log.may_lose || sockets.highest_ack <= sent_log.reached(sockets.boot),
            "an ack of what was lost"
        );
    }

    fn send(&mut self, host: usize, len: usize, operation: Option<Operation>) -> Event {
        let mut sockets = self.hosts[host].sockets();
        self.sent_logs[host].sent(sockets.boot, len);
        sockets.send(len, operation);
        Event::Xmit
    }

    fn restart(&mut self, host: usize) {
        let boots = self.hosts[host].sockets().boot;
        self.hosts[host] = boot(&self.scenario, host, boots + 1, &mut self.fabric);
        self.sent_logs[1 - host].latest = None;
        self.sent_logs[host].may_lose = !self.scenario.agrees_on(Features::INCARNATION);
    }

    /// Bursts of messages, often from both ends at once. Returns when each starts.
    pub fn plan_traffic(&mut self) -> Vec<Time> {
        let fabric = &mut self.fabric;
        let mut rng = fabric.rng.fork();
        let starts: Vec<_> = (0..4)
            .map(|i| if i == 0 { 0 } else { rng.u64(..BUSY_TIME) })
            .collect();
        for &start in &starts {
            for &host in rng.choice([&[0][..], &[1], &[0, 1], &[0, 1]]).unwrap() {
                let (most, longest) = rng
                    .choice([
                        (2, 100),
                        (300, 64),
                        (100, 600),
                        (40, 9000),
                        (2, MAX_MESSAGE),
                    ])
                    .unwrap();
                let longest_gap = rng.choice([0, 10, 300]).unwrap();
                let mut at = start;
                for _ in 0..rng.usize(1..=most) {
                    let len = if rng.u8(..4) == 0 {
                        rng.choice([0, longest, longest / 4096 * 4096]).unwrap()
                    } else {
                        rng.usize(..longest)
                    };
                    fabric.after(at, host, Event::Send { len });
                    if rng.u8(..100) == 0 {
                        fabric.after(at, host, Event::Congestion);
                    }
                    at += rng.u64(..=longest_gap);
                }
            }
        }
        starts
    }

    /// Faults fall in or just before a burst, where they do most harm.
    fn plan_faults(&mut self, bursts: &[Time]) {
        let fabric = &mut self.fabric;
        let mut rng = fabric.rng.fork();
        fabric.lossy_until = BUSY_TIME;
        for _ in 0..rng.u8(1..10) {
            let spread = 100 << rng.u8(..8);
            let at = (rng.choice(bursts).unwrap() + rng.u64(..spread)).saturating_sub(50);
            let longest = rng.choice([MS, SECOND, LONGEST_FAULT]).unwrap();
            let (host, lasts) = (rng.usize(..2), rng.u64(..longest));
            let fault = match rng.u8(..8) {
                0 => {
                    // Without a heartbeat, only traffic tells the survivor.
                    let silent = self.scenario.agrees_on(Features::HEARTBEAT) && rng.bool();
                    for _ in 0..if silent { 0 } else { rng.u8(1..20) } {
                        fabric.after(at + 1, host, Event::Send { len: 64 });
                    }
                    Event::Restart
                }
                1 => Event::Outage { lasts },
                2..=4 => Event::Starve { lasts },
                5 => {
                    fabric.after(at, 1 - host, Event::Drop);
                    Event::Drop
                }
                _ => Event::Drop,
            };
            fabric.after(at, host, fault);
        }
    }

    /// The whole course of a scenario.
    pub fn run(scenario: Scenario, seen: &mut Seen) {
        let mut world = Self::new(scenario);
        world.fabric.seen = std::mem::take(seen);
        let bursts = world.plan_traffic();
        if scenario.faults {
            world.plan_faults(&bursts);
        }
        world.run_for(BUSY_TIME + LONGEST_FAULT);
        // Restarts can erase all that was to be sent, and RDS connects only on demand.
        if world.hosts.iter().all(|it| it.sockets().last_queued == 0) {
            world.handle(0, Event::Send { len: 64 });
        }
        world.run_for(SETTLING_TIME);
        world.check_delivered();
        world.check_idle();
        world.check_lone_messages();
        *seen = std::mem::take(&mut world.fabric.seen);
    }

    pub fn losses(&self) -> u64 {
        let lost = |host: usize| {
            let sockets = self.hosts[host].sockets();
            sockets.last_queued - self.sent_logs[host].reached(sockets.boot)
        };
        lost(0) + lost(1)
    }

    pub fn check_delivered(&self) {
        let connections = self.hosts.each_ref().map(|host| host.connection());
        assert!(
            connections[0].is_some() && connections[0] == connections[1],
            "connections {connections:?}"
        );
        for (host, sent_log) in self.hosts.iter().zip(&self.sent_logs) {
            let sockets = host.sockets();
            assert!(
                sockets.queue.is_empty(),
                "deadlock: {} messages wait",
                sockets.queue.len()
            );
            assert!(
                sent_log.may_lose || sent_log.reached(sockets.boot) == sockets.last_queued,
                "messages are stuck"
            );
        }
    }

    fn check_idle(&mut self) {
        let activity = |world: &Self| (world.fabric.seen.frames, world.fabric.attempts);
        let before = activity(self);
        self.run_for(10 * SECOND);
        assert_eq!(activity(self), before, "an idle connection is not silent");
        for (i, setup) in self.scenario.hosts.iter().enumerate() {
            if let Module::Ours(_) = setup.module {
                let elastic = self.scenario.agrees_on(Features::WINDOW);
                let floor = if elastic {
                    IDLE_BUFFERS.min(setup.receive_ring)
                } else {
                    setup.receive_ring
                };
                assert_eq!(self.hosts[i].posted(), floor, "idle buffers");
                assert!(!self.hosts[i].has_timer(), "an idle connection ticks");
                assert!(
                    self.hosts[1 - i].sockets().unacknowledged.is_empty(),
                    "an ack is still owed"
                );
            }
        }
    }

    fn check_lone_messages(&mut self) {
        for host in [0, 1, 1, 0] {
            let frames = self.fabric.seen.frames;
            self.handle(host, Event::Send { len: 64 });
            assert!(self.fabric.seen.frames > frames, "a lone message was held");
            self.run_for(10 * MS);
            let sockets = self.hosts[host].sockets();
            assert_eq!(
                self.sent_logs[host].reached(sockets.boot),
                sockets.last_queued
            );
        }
    }
}
