// SPDX-License-Identifier: GPL-2.0

//! The engines that ship, against each other or a model of the C module, on a simulated fabric.
//!
//! Any tick that finds work which an event should have started fails the test that it happens in.
//! Every random choice is seeded. `WIRE_ROUNDS=N` repeats each test N times, with new seeds. A
//! failure prints its scenario.

mod c_host;
mod c_module;
mod cm;
mod device;
mod engine_host;
mod fabric;
mod host;
#[path = "../../testing/mainline.rs"]
mod mainline;
mod queues;
mod rds_core;
mod scenario;
mod sockets;
mod world;

use fabric::{Event, Seen, Time, MS, SECOND};
use fastrand::Rng;
use rds_proto::connect::{LINGER_MS, RECONNECT_DELAY_MS, REDIAL_MS};
use rds_proto::header::flags;
use rds_proto::host::Stat;
use rds_proto::private_data::Features;
use rds_proto::race::HUNG_ATTEMPT_MS;
use rds_proto::window::{BUSY_BUFFERS, IDLE_BUFFERS};
use rds_proto::MAX_MESSAGE;
use scenario::{Scenario, Setup, RINGS};
use sockets::Operation;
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
    assert_ne!(seen.get(Stat::ConnectRaced), 0);
    assert_ne!(seen.get(Stat::ClosedStale), 0);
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
    let subsets = (0..=Features::ALL.bits()).map(Features::from_bits);
    let cases: Vec<_> = subsets
        .map(Some)
        .chain([None])
        .flat_map(|extensions| {
            [[false, false], [false, true], [true, true]].map(|flow| (extensions, flow))
        })
        .collect();
    let seen = run_all(&cases, 2, |(extensions, flow), rng| {
        flow.map(|flow| Setup::ours(extensions, flow, rng))
    });
    assert!(
        seen.packs > 0 && seen.fills > 0 && seen.get(Stat::Throttled) > 0 && seen.slept_through > 0,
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
            world.run_until(|world| !world.hosts[0].sockets().unacknowledged.is_empty());
            world.fabric.lose_packets();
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
            world.run_for(3 * SECOND + seed * 100 * MS);
            world.handle(0, Event::Outage { lasts: 60 * SECOND });
            world.run_for(7100 * MS);
            world.fabric.seen.stalls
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
        world.run_until(|world| world.fabric.seen.frames != 0);
        let lasts = world.fabric.rng.u64(..20 * SECOND);
        world.handle(0, Event::Outage { lasts });
        world.run_for(lasts + 10 * SECOND);
        world.check_delivered();
        stalls += world.fabric.seen.stalls;
    }
    assert_ne!(stalls, 0);
}

/// The tick's late ack would hide a stall, at the price of half a second.
#[test]
fn traffic_never_waits_for_a_tick() {
    for seed in seeds(300) {
        let mut world = World::new(Scenario::new(seed, false, any_pair));
        world.fabric.ticks = false;
        world.plan_traffic();
        world.run_for(20 * SECOND);
        world.check_delivered();
        for host in &world.hosts {
            let sockets = host.sockets();
            let mut waiting = sockets.unacknowledged.iter();
            assert!(
                waiting.all(|message| !message.has(flags::ACK_REQUIRED)),
                "a required ack never came"
            );
        }
    }
}

/// Pauses let the ticks shrink the window, and each burst must then arrive without a gap.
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
    let mut rng = world.fabric.rng.fork();
    for host in &world.hosts {
        host.sockets().has_ample_buffers = true;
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
        world.run_until_silent_for(10 * MS);
        world.check_delivered();
    }
}

#[test]
fn a_burst_after_a_pause_never_waits_for_a_tick() {
    for seed in seeds(200) {
        send_bursts(seed, false, 12);
    }
}

/// Only the end of a message can ask for an ack, so this holds for those that fit the credits.
#[test]
fn a_peer_that_refills_late_is_made_to_grant() {
    for seed in seeds(200) {
        send_bursts(seed, true, 3);
    }
}

/// Has both ends connect at once. Returns whether one of those two attempts was enough.
fn race(world: &mut World) -> bool {
    let before = world.fabric.attempts;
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
            assert_eq!(world.fabric.seen.connections, drops);
        }
    }
}

#[test]
fn the_losers_request_does_no_harm_however_late_it_comes() {
    for seed in seeds(20) {
        let mut world = World::new(Scenario::new(seed, false, defaults));
        world.handle(1, Event::Send { len: 64 });
        world.run_until(|world| world.fabric.attempts == 1);
        let (to, late) = world.fabric.intercept_request();
        assert_eq!(to, 0);
        world.handle(0, Event::Send { len: 64 });
        world.run_for(SECOND);
        world.handle(0, late);
        world.run_for(SECOND);
        world.check_delivered();
        assert_eq!(
            (
                world.fabric.attempts,
                world.fabric.seen.get(Stat::ClosedStale)
            ),
            (2, 0)
        );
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
        world.run_until(|world| world.fabric.attempts == 1);
        let (to, _lost) = world.fabric.intercept_request();
        assert_eq!(to, 1);
        world.run_for(HUNG_ATTEMPT_MS * MS);
        world.handle(1, Event::Send { len: 64 });
        world.run_for(100 * MS);
        world.check_delivered();
    }
}

fn ms(ms: u32) -> Time {
    Time::from(ms) * MS
}

#[test]
fn after_a_drop_the_end_that_would_lose_the_race_waits() {
    for seed in seeds(50) {
        let mut world = connected(seed, Features::ALL);
        let before = world.fabric.attempts;
        assert!(race(&mut world));
        assert_eq!(world.fabric.attempts, before + 1);
    }
}

#[test]
fn an_end_that_has_waited_in_vain_connects_by_itself() {
    for seed in seeds(20) {
        let mut world = connected(seed, Features::ALL);
        let before = world.fabric.attempts;
        world.handle(0, Event::Restart);
        world.handle(1, Event::Drop);
        world.run_for(ms(RECONNECT_DELAY_MS - 1));
        assert_eq!(world.fabric.attempts, before);
        world.run_for(10 * MS);
        world.check_delivered();
    }
}

#[test]
fn a_qp_that_has_refused_an_operation_is_kept_until_the_peer_can_know() {
    for seed in seeds(20) {
        let mut world = connected(seed, Features::ALL);
        let first = world.hosts[1].connection();
        world.handle(0, Event::RefuseOperation);
        world.run_for(ms(LINGER_MS - 1));
        assert_eq!(world.hosts[1].connection(), first);
        world.run_for(10 * MS);
        assert!(world.hosts[1].connection() > first);
    }
}

#[test]
fn a_dead_peer_is_retried_only_for_a_while_or_for_a_message() {
    for seed in seeds(10) {
        let mut world = connected(seed, Features::ALL);
        let tries =
            |world: &World| world.fabric.attempts + world.fabric.seen.get(Stat::ConnectProbes);
        world.handle(
            0,
            Event::Outage {
                lasts: 1000 * SECOND,
            },
        );
        world.run_for(ms(REDIAL_MS) + 20 * SECOND);
        let given_up = tries(&world);
        world.run_for(60 * SECOND);
        assert_eq!(tries(&world), given_up);

        let requests = world.fabric.attempts;
        world.handle(0, Event::Send { len: 64 });
        world.run_for(60 * SECOND);
        assert!(tries(&world) >= given_up + 10);
        assert_eq!(world.fabric.attempts, requests, "a QP for a silent host");
    }
}

#[test]
fn the_ack_in_the_private_data_spares_a_retransmission() {
    for seed in seeds(20) {
        let repeats = [Features::NONE, Features::INCARNATION].map(|features| {
            let mut world = connected(seed, features);
            world.run_for(SECOND + 100 * MS);
            world.handle(0, Event::Send { len: 64 });
            world.run_for(10 * MS);
            let before = world.fabric.seen.get(Stat::MessagesReceived);
            world.handle(0, Event::Drop);
            world.run_for(100 * MS);
            assert!(world.hosts[0].sockets().unacknowledged.is_empty());
            world.fabric.seen.get(Stat::MessagesReceived) - before
        });
        assert_eq!(repeats, [0, 1]);
    }
}

fn on_iwarp(rng: &mut Rng) -> [Setup; 2] {
    [(); 2].map(|()| Setup {
        is_iwarp: true,
        ..Setup::ours(any_of_ours(rng).offer().extensions, true, rng)
    })
}

#[test]
fn ends_on_iwarp() {
    run_all(&[()], 100, |(), rng| on_iwarp(rng));
}

/// Only the passive end has a message, and it may not send until the active end has.
#[test]
fn on_iwarp_the_active_end_sends_a_first_frame() {
    for seed in seeds(100) {
        let mut world = World::new(Scenario::new(seed, false, on_iwarp));
        world.fabric.ticks = false;
        world.handle(0, Event::Send { len: 64 });
        world.run_for(100 * MS);
        world.hosts[0].sockets().acknowledged(1);
        world.handle(0, Event::Drop);
        world.run_until(|world| world.hosts[0].connection() > Some(1));
        world.handle(1, Event::SendWith(Operation::Write));
        world.run_for(100 * MS);
        world.check_delivered();
    }
}

#[test]
fn each_operation_is_reported_once_and_in_order() {
    for seed in seeds(100) {
        let hosts = if seed % 2 == 0 { on_iwarp } else { defaults };
        let mut world = World::new(Scenario::new(seed, false, hosts));
        let mut rng = world.fabric.rng.fork();
        world.fabric.ticks = false;
        let mut expected = Vec::new();
        for sequence in 1..200 {
            if rng.bool() {
                world.handle(0, Event::SendWith(rng.choice(Operation::ALL).unwrap()));
                expected.push(sequence);
            } else {
                world.handle(0, Event::Send { len: 64 });
            }
            world.run_for(rng.u64(..30));
        }
        world.run_for(SECOND);
        world.check_delivered();
        assert_eq!(world.hosts[0].sockets().reported, expected);
    }
}

#[test]
fn an_unsignaled_invalidation_completes_long_before_a_tick() {
    for seed in seeds(50) {
        let mut world = connected(seed, Features::ALL);
        for freed in 1..20 {
            let pause = world.fabric.rng.u64(..SECOND);
            world.run_for(pause);
            world.handle(0, Event::FreeMr);
            world.run_for(15 * MS);
            assert_eq!(world.fabric.seen.invalidations, freed);
        }
    }
}

#[test]
fn acks_are_asked_for_only_when_a_socket_fills_or_nothing_else_carries_them() {
    let required = |seed, has_ample_buffers| {
        let mut world = connected(seed, all_but(Features::WINDOW));
        world.run_for(SECOND);
        world.hosts[0].sockets().has_ample_buffers = has_ample_buffers;
        world.hosts[1].sockets().has_ample_buffers = has_ample_buffers;
        let before = world.fabric.seen.get(Stat::AcksRequired);
        for turn in 0..90 {
            world.handle(turn % 2, Event::Send { len: 64 });
            world.run_for(2 * MS);
        }
        world.fabric.seen.get(Stat::AcksRequired) - before
    };
    for seed in seeds(20) {
        assert_eq!([required(seed, true), required(seed, false)], [0, 10]);
    }
}

#[test]
fn a_reader_that_pauses_holds_bounded_memory_and_restarts_the_flow() {
    const LIMIT: usize = 4 << 20;
    for seed in seeds(50) {
        let hosts = |rng: &mut Rng| {
            defaults(rng).map(|setup| Setup {
                memory_limit: LIMIT,
                ..setup
            })
        };
        let mut world = World::new(Scenario::new(seed, false, hosts));
        world.handle(1, Event::Reader { is_paused: true });
        for _ in 0..200 {
            world.handle(0, Event::Send { len: 60_000 });
        }
        world.run_for(3 * SECOND);
        assert!(!world.hosts[0].sockets().queue.is_empty());
        assert!(world.fabric.seen.most_memory < LIMIT + MAX_MESSAGE / 4);
        world.handle(1, Event::Reader { is_paused: false });
        world.run_until(|world| world.hosts[0].sockets().queue.is_empty());
        world.run_for(100 * MS);
        world.check_delivered();
    }
}

/// The core would not send a message with an RDMA operation again, so a drop could lose it.
#[test]
fn a_receiver_without_memory_keeps_its_frames_and_its_connection() {
    for seed in seeds(100) {
        let mut world = connected(seed, Features::ALL);
        let first = world.hosts[1].connection();
        for _ in 0..20 {
            world.handle(1, Event::Starve { lasts: 25 * MS });
            for len in [64, 64, 64, 64, 2000, 70_000] {
                world.handle(0, Event::Send { len });
            }
            world.handle(0, Event::SendWith(Operation::Write));
            world.run_for(30 * MS);
            world.run_until_silent_for(30 * MS);
            world.check_delivered();
        }
        assert_eq!(world.hosts[1].connection(), first);
    }
}

/// Each gives way to the other, as it must to the C module, and so accepts a request that is gone.
#[test]
fn two_hosts_without_the_marker_do_not_give_way_for_ever() {
    for seed in seeds(100) {
        let host = |rng: &mut Rng| Setup {
            is_iwarp: seed % 2 == 0,
            ..Setup::ours(None, true, rng)
        };
        let mut world = World::new(Scenario::new(seed, false, |rng| [host(rng), host(rng)]));
        for host in [0, 1] {
            world.handle(host, Event::Send { len: 64 });
        }
        // Two pairs of requests cross, unless the first pair happens to make a connection.
        let is_connected = |world: &World| world.fabric.seen.connections != 0;
        let mut held = Vec::new();
        for attempt in 1..=4 {
            world.run_until(|world| world.fabric.attempts >= attempt || is_connected(world));
            if is_connected(&world) {
                break;
            }
            held.push(world.fabric.intercept_request());
            if held.len() == 2 {
                for (host, request) in held.drain(..) {
                    world.handle(host, request);
                }
            }
        }
        world.run_for(SECOND);
        world.check_delivered();
        assert!(world.fabric.attempts <= 4);
    }
}

#[test]
fn frames_that_wait_for_memory_are_delivered_before_their_qp_is_closed() {
    for seed in seeds(100) {
        let mut world = connected(seed, Features::ALL);
        world.handle(1, Event::Starve { lasts: SECOND });
        world.handle(0, Event::Send { len: 2000 });
        world.run_for(2 * MS);
        assert_eq!(world.losses(), 1);
        world.handle(1, Event::Outage { lasts: SECOND });
        world.handle(1, Event::Drop);
        world.run_for(2 * MS);
        assert_eq!(world.losses(), 0);
    }
}

#[test]
fn a_closing_qp_is_waited_for_while_any_of_its_frames_find_memory() {
    for seed in seeds(10) {
        let host = |rng: &mut Rng| Setup {
            send_ring: 255,
            receive_ring: 1024,
            ..Setup::ours(Some(Features::NONE), false, rng)
        };
        let mut world = World::new(Scenario::new(seed, false, |rng| [host(rng), host(rng)]));
        world.handle(0, Event::Send { len: 64 });
        world.run_for(SECOND);
        world.handle(1, Event::Starve { lasts: SECOND });
        for _ in 0..110 {
            world.handle(0, Event::Send { len: 2000 });
        }
        world.run_for(9 * MS);
        assert_eq!(world.losses(), 110);
        world.handle(1, Event::Outage { lasts: SECOND });
        world.handle(1, Event::Drop);
        world.run_for(2 * MS);
        assert_eq!(world.losses(), 0);
    }
}
