// SPDX-License-Identifier: GPL-2.0

use super::*;

fn at(ms: u32) -> Instant {
    Instant(i64::from(ms) * 1_000_000)
}

fn dropped_at(ms: u32) -> Connect {
    let mut engine = Connect::default();
    engine.enter(Phase::Up, at(0));
    engine.shut_down(at(ms));
    engine.attempt_ended(false, true, true);
    engine
}

/// When one of `probers` connections probes, from `start` until it leaves that to the CM.
fn probes(engine: &Connect, start: u32, probers: u32) -> impl Iterator<Item = u32> + '_ {
    core::iter::successors(Some(start), move |&ms| {
        Some(ms + engine.retry_interval(at(ms), || probers)?)
    })
}

#[test]
fn a_host_that_was_never_reached_is_left_to_the_cm() {
    let mut engine = Connect::default();
    engine.network_changed(at(5));
    assert_eq!(probes(&engine, 5, 1).count(), 1);
}

#[test]
fn probes_follow_closely_at_first_and_then_back_off() {
    let engine = dropped_at(60_000);
    for router_lag in [0, 100, 500, 2000] {
        let mut sent = probes(&engine, 60_000, 1).map(|ms| ms - 60_000);
        let late = sent.find(|&ms| ms > router_lag).map(|ms| ms - router_lag);
        assert!(matches!(late, Some(..=400)), "{router_lag}: {late:?}");
    }
    assert!(probes(&engine, 60_000, 1).take(100).count() < 30);
}

#[test]
fn a_change_of_the_network_makes_them_quick_again() {
    let mut engine = dropped_at(1000);
    assert_eq!(engine.retry_interval(at(20_000), || 1), None);
    engine.network_changed(at(20_000));
    assert_eq!(engine.retry_interval(at(20_000), || 1), Some(20));
}

#[test]
fn many_connections_together_repeat_at_most_500_probes_a_second() {
    let engine = dropped_at(0);
    for probers in [1, 25, 64, 500, 501, 4096] {
        let repeats = probes(&engine, 0, probers).skip(1);
        let each = repeats.take_while(|&ms| ms <= 1000).count() as u32;
        assert!(each * probers <= 500, "{probers} repeat {each} each");
    }
}
