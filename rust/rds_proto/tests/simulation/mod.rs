// SPDX-License-Identifier: GPL-2.0

//! Two ends made of the crate's types, or one and a model of the C module, on a simulated fabric.
//!
//! `WIRE_ROUNDS=N` repeats each test N times, with new seeds. A failure prints its scenario.

mod c_module;
mod device;
mod fabric;
mod host;
mod ours;
mod scenario;
mod sockets;
mod transport;
mod world;

use crate::support::every_extension_setting;
use fabric::{Event, MS, SECOND};
use fastrand::Rng;
use rds_proto::header::flags;
use rds_proto::private_data::Features;
use rds_proto::race::HUNG_ATTEMPT_MS;
use rds_proto::window::{BUSY_BUFFERS, IDLE_BUFFERS};
use scenario::{Scenario, Setup, RINGS};
use transport::Seen;
use world::World;

fn seeds(count: usize) -> std::ops::Range<u64> {
    let rounds =
        std::env::var("WIRE_ROUNDS").map_or(1, |n| n.parse().expect("WIRE_ROUNDS is a number"));
    0..count as u64 * rounds
}

/// Runs each case with and without faults.
fn run_all<Case: Copy>(
    cases: &[Case],
    each: usize,
    hosts: impl Fn(Case, &mut Rng) -> [Setup; 2],
) -> Seen {
    let mut seen = Seen::default();
    for (seed, &case) in seeds(cases.len() * each).zip(cases.iter().cycle()) {
        for faults in [false, true] {
            World::run(
                Scenario::new(seed, faults, |rng| hosts(case, rng)),
                &mut seen,
            );
        }
    }
    assert!(seen.races > 0 && seen.replaced > 0, "{seen:?}");
    seen
}

fn any_of_ours(rng: &mut Rng) -> Setup {
    let extensions = [
        None,
        Some(Features::ALL),
        Some(Features::from_bits(rng.u8(..))),
    ];
    Setup::ours(rng.choice(extensions).unwrap(), rng.bool(), rng)
}

fn any_pair(rng: &mut Rng) -> [Setup; 2] {
    let peer = match rng.u8(..4) {
        0 => Setup::c(rng.bool(), rng.bool(), rng),
        _ => any_of_ours(rng),
    };
    [any_of_ours(rng), peer]
}

fn defaults(rng: &mut Rng) -> [Setup; 2] {
    [(); 2].map(|()| Setup::ours(Some(Features::ALL), false, rng))
}

#[test]
fn every_subset_of_extensions_with_and_without_flow_control() {
    let cases: Vec<_> = every_extension_setting()
        .flat_map(|extensions| {
            [[false, false], [false, true], [true, true]].map(|flow| (extensions, flow))
        })
        .collect();
    let seen = run_all(&cases, 2, |(extensions, flow), rng| {
        flow.map(|flow| Setup::ours(extensions, flow, rng))
    });
    assert!(
        seen.packs > 0 && seen.fills > 0 && seen.throttled > 0,
        "{seen:?}"
    );
}

#[test]
fn every_pair_of_ring_sizes() {
    let pairs = RINGS.into_iter().flat_map(|a| RINGS.map(|b| [a, b]));
    let cases: Vec<_> = pairs
        .flat_map(|rings| [(rings, None), (rings, Some(Features::ALL))])
        .collect();
    let seen = run_all(&cases, 1, |(rings, extensions), rng| {
        rings.map(|receive_ring| Setup {
            receive_ring,
            ..Setup::ours(extensions, true, rng)
        })
    });
    assert!((8 * IDLE_BUFFERS..=BUSY_BUFFERS).contains(&seen.largest_window));
}

#[test]
fn ends_that_offer_different_things() {
    run_all(&[()], 150, |(), rng| [any_of_ours(rng), any_of_ours(rng)]);
}

#[test]
fn against_the_c_module() {
    let cases = [(false, false), (true, false), (true, true)];
    let seen = run_all(&cases, 70, |(flow_control, posts_early), rng| {
        [any_of_ours(rng), Setup::c(flow_control, posts_early, rng)]
    });
    assert_eq!((seen.packs, seen.fills), (0, 0));
}

/// A world whose connection has carried messages both ways.
fn connected(seed: u64, features: Features) -> World {
    let hosts = |rng: &mut Rng| [(); 2].map(|()| Setup::ours(Some(features), false, rng));
    let mut world = World::new(Scenario::new(seed, false, hosts));
    for i in 0..40 {
        world.handle(i % 2, Event::Send { len: 64 });
    }
    world.run_for(SECOND);
    world.check_delivered();
    world
}

fn all_but(feature: Features) -> Features {
    Features::from_bits(!feature.bits())
}

#[test]
fn the_incarnation_saves_the_first_flight_after_a_restart() {
    for seed in seeds(20) {
        let losses = [Features::ALL, all_but(Features::INCARNATION)].map(|features| {
            let mut world = connected(seed, features);
            world.handle(0, Event::Restart);
            world.handle(0, Event::Send { len: 64 });
            world.run_until(|world| !world.hosts[0].sockets.unacknowledged.is_empty());
            world.handle(1, Event::Drop);
            world.run_for(SECOND);
            world.check_delivered();
            world.losses()
        });
        assert_eq!(losses, [0, 1]);
    }
}

#[test]
fn the_heartbeat_finds_a_dead_peer_on_an_idle_connection() {
    for seed in seeds(20) {
        let noticed = [Features::ALL, all_but(Features::HEARTBEAT)].map(|features| {
            let mut world = connected(seed, features);
            world.handle(0, Event::Outage { lasts: 60 * SECOND });
            world.run_for(9 * SECOND);
            world.out.seen.stalls
        });
        assert_eq!(noticed, [2, 0]);
    }
}

#[test]
fn traffic_resumes_within_ten_seconds_of_an_outage() {
    let mut stalls = 0;
    for seed in seeds(60) {
        let mut world = World::new(Scenario::new(seed, false, any_pair));
        world.plan_traffic();
        world.run_until(|world| world.out.seen.frames != 0);
        let lasts = world.out.fabric.rng.u64(..20 * SECOND);
        world.handle(0, Event::Outage { lasts });
        world.run_for(lasts + 10 * SECOND);
        world.check_delivered();
        stalls += world.out.seen.stalls;
    }
    assert_ne!(stalls, 0);
}

/// The tick's late ack would hide a stall, at the price of half a second.
#[test]
fn traffic_never_waits_for_a_tick() {
    for seed in seeds(300) {
        let mut world = World::new(Scenario::new(seed, false, any_pair));
        world.out.ticks = false;
        world.plan_traffic();
        world.run_for(20 * SECOND);
        world.check_delivered();
        for host in &world.hosts {
            let mut waiting = host.sockets.unacknowledged.iter();
            assert!(
                waiting.all(|message| !message.has(flags::ACK_REQUIRED)),
                "a required ack never came"
            );
        }
    }
}

/// Pauses let the ticks shrink the window, and each burst must then arrive long before the next one.
fn send_bursts(seed: u64, refills_late: bool, most_fragments: usize) {
    let hosts = |rng: &mut Rng| {
        defaults(rng).map(|setup| Setup {
            refills_late,
            send_ring: 119,
            ..setup
        })
    };
    let scenario = Scenario::new(seed, false, hosts);
    let mut world = World::new(scenario);
    let mut rng = world.out.fabric.rng.fork();
    for host in &mut world.hosts {
        host.sockets.has_ample_buffers = true;
    }
    world.handle(0, Event::Send { len: 64 });
    for _ in 0..10 {
        world.run_for(rng.u64(100 * MS..2 * SECOND));
        let len = match rng.usize(..=most_fragments) {
            0 => rng.usize(..600),
            fragments => fragments * scenario.fragment(),
        };
        for _ in 0..rng.usize(1..60) {
            world.handle(0, Event::Send { len });
        }
        world.run_for(100 * MS);
        world.check_delivered();
    }
}

#[test]
fn a_burst_after_a_pause_never_waits_for_a_tick() {
    seeds(200).for_each(|seed| send_bursts(seed, false, 12));
}

/// Only the end of a message can ask for an ack, so this holds for those that fit the credits.
#[test]
fn a_peer_that_refills_late_is_made_to_grant() {
    seeds(200).for_each(|seed| send_bursts(seed, true, 3));
}

/// Has both ends connect at once. Returns whether one of those two attempts was enough.
fn race(world: &mut World) -> bool {
    let before = world.out.attempts;
    for host in 0..2 {
        world.handle(host, Event::Drop);
        world.handle(host, Event::Send { len: 64 });
    }
    world.run_for(100 * MS);
    world.check_delivered();
    world.hosts[0].connection() <= Some(before + 2)
}

#[test]
fn a_simultaneous_connect_makes_one_connection_at_once() {
    for seed in seeds(300) {
        let mut world = World::new(Scenario::new(seed, false, defaults));
        for drops in 1..=3 {
            assert!(race(&mut world), "it took a second attempt");
            assert_eq!(world.out.seen.connections, drops);
        }
    }
}

#[test]
fn the_losers_request_does_no_harm_however_late_it_comes() {
    for seed in seeds(20) {
        let mut world = World::new(Scenario::new(seed, false, defaults));
        world.handle(1, Event::Send { len: 64 });
        world.run_until(|world| world.out.attempts == 1);
        let Some((0, late @ Event::Request { .. })) = world.out.fabric.next(SECOND) else {
            panic!("the higher address has sent no request");
        };
        world.handle(0, Event::Send { len: 64 });
        world.run_for(SECOND);
        world.handle(0, late);
        world.run_for(SECOND);
        world.check_delivered();
        assert_eq!((world.out.attempts, world.out.seen.replaced), (2, 0));
    }
}

#[test]
fn the_c_module_wins_a_simultaneous_connect() {
    let hosts = |rng: &mut Rng| [any_of_ours(rng), Setup::c(false, false, rng)];
    for seed in seeds(100) {
        let mut world = World::new(Scenario::new(seed, false, hosts));
        assert!(race(&mut world), "it took a second attempt");
    }
}

#[test]
fn a_hung_attempt_gives_way() {
    for seed in seeds(20) {
        let mut world = World::new(Scenario::new(seed, false, defaults));
        world.handle(0, Event::Send { len: 64 });
        world.run_until(|world| world.out.attempts == 1);
        let lost = world.out.fabric.next(SECOND);
        assert!(matches!(lost, Some((1, Event::Request { .. }))));
        world.run_for(HUNG_ATTEMPT_MS * MS);
        world.handle(1, Event::Send { len: 64 });
        world.run_for(100 * MS);
        world.check_delivered();
    }
}
