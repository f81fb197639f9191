// SPDX-License-Identifier: GPL-2.0

//! Scripted cases: Nagle's algorithm, each timer, and each way of ending.

use crate::end::{End, TIMEOUTS};
use crate::world::{Step, Transport, World};
use sdp_proto::credits::{FOR_DATA, MAX_BUFS};
use sdp_proto::hello::Buffers;
use sdp_proto::io::{Keepalive, Millis};
use sdp_proto::reason::Cause;
use sdp_proto::Counter;
use std::ops::RangeInclusive;

const BUFFERS: Buffers = Buffers {
    count: 16,
    size: 4112,
};
/// A deadline that a tick watches is late by up to three: to see the silence, to probe, and to act.
const SLACK: Millis = 1500;
const A_DAY: Millis = 86_400_000;

fn connected() -> World {
    let mut world = World::new(Transport::InfiniBand, [BUFFERS; 2], 65_536);
    world.run_for(1000);
    world
}

/// The active side has written more than the passive side, which does not read, will take.
fn with_full_buffers() -> World {
    let mut world = connected();
    world.ends[1].socket.receive_limit = 4096;
    world.ends[0].write_all(200_000);
    world.settle();
    world
}

#[track_caller]
fn assert_drops(world: &mut World, cause: Cause, after: RangeInclusive<Millis>) {
    let start = world.now;
    world.run_for(after.end() + 5000);
    let end = &world.ends[0];
    assert_eq!(end.socket.dropped.get(), Some(cause.into()));
    let elapsed = end.torn_down_at.unwrap() - start;
    assert!(after.contains(&elapsed), "after {elapsed} ms");
}

/// The same, when AbortConn cannot arrive and teardown waits a second for it.
#[track_caller]
fn assert_gives_up(world: &mut World, cause: Cause, after: Millis) {
    assert_drops(world, cause, after + 1000..=after + 1000 + SLACK);
    assert_eq!(world.ends[0].socket.error.unwrap().reason, cause.into());
}

fn messages_for_100_writes(nagle: bool) -> usize {
    let mut world = connected();
    world.ends[0].socket.nagle = nagle;
    for _ in 0..100 {
        world.ends[0].write_all(10);
        // All but our own completions keep up with the writer.
        for step in [Step::Execute, Step::Acknowledge, Step::PollRecv] {
            world.take(0, step);
            world.take(1, step);
        }
        if !nagle {
            world.settle();
        }
    }
    world.settle();
    assert_eq!(world.ends[1].socket.received, 1000);
    world.ends[0].socket.counter(Counter::TxMessages)
        - world.ends[0].socket.counter(Counter::TxCreditUpdates)
}

#[test]
fn nagle_gathers_small_writes_behind_a_completion() {
    assert_eq!(messages_for_100_writes(true), 3);
    assert_eq!(messages_for_100_writes(false), 100);
}

#[test]
fn a_request_and_its_answer_cost_no_completion() {
    let mut world = connected();
    for side in [0, 1].repeat(20) {
        world.ends[side].write_all(64);
        world.settle();
    }
    for End { socket, qp, .. } in &world.ends {
        assert_eq!(socket.received, 20 * 64);
        assert_eq!(qp.borrow().signaled_wrs, 0);
    }
}

#[test]
fn a_probe_confirms_the_end_of_a_burst() {
    let mut world = connected();
    world.ends[0].write_all(64);
    world.settle();
    let End { engine, socket, .. } = &mut world.ends[0];
    assert_eq!(engine.undelivered(socket), 64);
    assert!(engine.confirm_delivery(socket));
    world.settle();
    assert_eq!(world.ends[0].engine.undelivered(&world.ends[0].socket), 0);
}

#[test]
fn a_writer_gives_up_on_a_dead_peer() {
    let mut world = connected();
    world.is_cut = true;
    world.ends[0].write_all(64);
    assert_gives_up(&mut world, Cause::RetriesExceeded, TIMEOUTS.peer_timeout);
    assert_eq!(world.ends[0].engine.undelivered(&world.ends[0].socket), 64);
}

#[test]
fn a_writer_waits_for_a_live_peer_that_does_not_read() {
    let mut world = with_full_buffers();
    world.run_for(2 * TIMEOUTS.close_stall);
    assert!(world.ends[0].engine.life().is_open());
}

#[test]
fn a_user_timeout_ends_that_wait() {
    let mut world = with_full_buffers();
    world.ends[0].socket.user_timeout = Some(8000);
    assert_drops(&mut world, Cause::UserTimeout, 8000..=8000 + SLACK);
    assert_eq!(
        world.ends[1].socket.dropped.get(),
        Some(Cause::PeerAborted.into())
    );
}

#[test]
fn keepalive_spares_a_live_peer_and_finds_a_dead_one() {
    let mut world = connected();
    let socket = &mut world.ends[0].socket;
    socket.keepalive = Some(Keepalive {
        idle: 4000,
        interval: 1000,
        count: 3,
    });
    socket.is_worker_awake = true;
    world.run_for(100_000);
    assert!(world.ends[0].engine.life().is_open());
    assert_eq!(world.ends[0].socket.counter(Counter::Probes), 20);
    world.is_cut = true;
    assert_gives_up(&mut world, Cause::Keepalive, 7000);
}

#[test]
fn an_idle_connection_never_notices_a_dead_peer() {
    let mut world = connected();
    world.is_cut = true;
    assert_eq!(world.next_timer(), None);
    world.run_for(A_DAY);
    assert!(world.ends[0].engine.life().is_open());
}

#[test]
fn a_closed_socket_is_held_until_its_peer_has_stalled_for_long() {
    let mut world = with_full_buffers();
    world.ends[0].close();
    assert!(!world.ends[0].socket.is_released);
    let limit = TIMEOUTS.close_stall;
    assert_drops(&mut world, Cause::CloseTimeout, limit..=limit + SLACK);
    assert!(world.ends[0].socket.is_released);
}

#[test]
fn a_peer_that_never_closes_keeps_its_data_and_gets_no_error() {
    let mut world = connected();
    world.ends[0].write_all(64);
    world.ends[0].close();
    world.settle();
    assert!(world.ends[0].socket.is_released);
    let limit = TIMEOUTS.close_timeout;
    assert_drops(&mut world, Cause::CloseTimeout, limit..=limit);
    assert!(!world.ends[1].is_up());
    assert_eq!(world.ends[1].socket.unread(), 64);
    assert_eq!(world.ends[1].socket.error, None);
}

#[test]
fn closing_with_unread_data_aborts() {
    let mut world = connected();
    world.ends[1].write_all(64);
    world.settle();
    world.ends[0].close();
    assert_drops(&mut world, Cause::Aborted, 0..=0);
    assert_eq!(
        world.ends[1].socket.error.unwrap().reason,
        Cause::PeerAborted.into()
    );
}

#[test]
fn closing_with_data_that_waits_for_memory_aborts() {
    let mut world = connected();
    world.ends[0].qp.borrow_mut().lacks_memory = true;
    world.ends[1].write_all(64);
    assert!(world.take(1, Step::Execute) && world.take(0, Step::PollRecv));
    assert_eq!(world.ends[0].socket.unread(), 0);
    world.ends[0].close();
    assert_drops(&mut world, Cause::Aborted, 0..=0);
}

#[test]
fn data_after_a_close_aborts() {
    let mut world = connected();
    world.ends[0].close();
    world.settle();
    world.ends[1].write_all(64);
    assert_drops(&mut world, Cause::Aborted, 0..=0);
    assert!(world.ends[1].socket.error.unwrap().in_close_wait);
}

#[test]
fn a_writers_pages_stay_lent_until_the_qp_is_gone() {
    let mut world = connected();
    world.ends[0].advertise(100_000);
    world.settle();
    world.is_cut = true;
    let End { engine, socket, .. } = &mut world.ends[0];
    engine.abort(socket, Cause::Stalled.into());
    world.run_for(999);
    assert!(world.ends[0].engine.is_src_avail_pending());
    world.run_for(1);
    assert!(!world.ends[0].is_up());
    assert!(!world.ends[0].engine.is_src_avail_pending());
    assert_eq!(
        world.ends[0].engine.src_avail_taken(),
        world.ends[1].socket.received
    );
}

#[test]
fn two_control_messages_leave_on_the_last_two_credits() {
    let mut world = connected();
    // Each reader is full after one byte, and so posts no more buffers.
    for end in &mut world.ends {
        end.socket.receive_limit = 1;
        end.socket.nagle = false;
        for _ in FOR_DATA as usize..MAX_BUFS {
            end.write_all(1);
        }
        end.advertise(100_000);
    }
    world.settle();
    let End {
        engine, socket, qp, ..
    } = &mut world.ends[0];
    assert_eq!(engine.link().unwrap().sdp().credits(), 2);

    // Both become due while the send queue is full.
    let max_send_wr = std::mem::take(&mut qp.borrow_mut().max_send_wr);
    engine.decline_src_avail(socket);
    engine.cancel_src_avail(socket);
    qp.borrow_mut().max_send_wr = max_send_wr;
    let sent = socket.counter(Counter::TxMessages);
    engine.pump(socket);
    assert_eq!(socket.counter(Counter::TxMessages), sent + 2);
    world.settle();
    assert!(!world.ends[0].engine.is_src_avail_pending());
}

#[test]
fn all_that_has_arrived_is_read_after_a_refused_post() {
    let mut world = connected();
    world.ends[0].socket.nagle = false;
    for _ in 0..13 {
        world.ends[0].write_all(10);
        world.take(0, Step::Execute);
    }
    let receiver = &mut world.ends[1];
    receiver.qp.borrow_mut().has_refused_post = true;
    assert_eq!(receiver.qp.borrow().data_unpolled(), 130);
    receiver.engine.drain(&mut receiver.socket);
    assert_eq!(receiver.socket.unread(), 130);
}

#[test]
fn a_completion_that_nothing_awaits_warns_and_aborts() {
    let mut world = connected();
    world.ends[0].qp.borrow_mut().forge_completion();
    assert_drops(&mut world, Cause::QueueError, 0..=0);
    assert_eq!(world.ends[0].socket.warnings, 1);
}
