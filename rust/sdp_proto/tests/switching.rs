// SPDX-License-Identifier: GPL-2.0

//! TCP connections that go over to RDMA and come back, with a failure possible at every step.

use crate::qp::Sim;
use crate::random::pick;
use crate::socket::{SimSocket, STREAM};
use crate::tcp::{Byte, Tcp};
use crate::world::{Step, Transport, World};
use fastrand::Rng;
use sdp_proto::hello::Buffers;
use sdp_proto::inbound::{self, Progress, Receiver, TcpQueue};
use sdp_proto::reason::{Cause, Fault};
use sdp_proto::stay::Stay;
use sdp_proto::ways::{Inbound, Outbound};
use sdp_proto::{Confirm, Counter, Engine};
use std::collections::BTreeSet;

const RUNS: u64 = 1500;
const SIZE: usize = 400;

#[derive(Default)]
struct Program {
    total: usize,
    written: usize,
    read: usize,
    /// It closes once it has had what it expects, without waiting for the end of the stream.
    is_hasty: bool,
    /// It began to read before there was a link, and only bytes on TCP wake it.
    sleeps_in_tcp: bool,
    has_shut_down: bool,
    has_eof: bool,
    has_error: bool,
    has_closed: bool,
}

struct Run {
    rng: Rng,
    world: World,
    tcp: [Tcp; 2],
    programs: [Program; 2],
    /// One step in so many is a failure. With 0 none is.
    fault_period: u32,
    may_reset: bool,
    links_left: usize,
    seen: BTreeSet<&'static str>,
}

fn new_world(rng: &mut Rng, proofs: [u64; 2]) -> World {
    let buffers = [(); 2].map(|()| Buffers {
        count: rng.u16(3..=16),
        size: rng.u32(36..SIZE as u32),
    });
    let transport = pick(rng, &Transport::ALL);
    let confirms = [Confirm::Send(proofs[0]), Confirm::Expect(proofs[1])];
    let mut world = World::with(transport, buffers, SIZE, confirms.map(Some));
    for end in &mut world.ends {
        end.socket.nagle = rng.bool();
        end.socket.receive_limit = pick(rng, &[1, 3 * SIZE, 1 << 20]);
        end.socket.send_limit = pick(rng, &[SIZE / 2, 8 * SIZE, 1 << 20]);
        end.qp.borrow_mut().max_send_wr = pick(rng, &[2, 8, 48]);
    }
    world
}

/// One end, for [`inbound::advance`]. Between any two of its calls the world goes on.
struct Side<'a>(&'a mut Run, usize);

impl Receiver for Side<'_> {
    type Io = Sim;

    fn lock<R>(&mut self, call: impl FnOnce(&mut Engine<Sim>, &mut SimSocket) -> R) -> R {
        self.0.interrupt();
        let end = &mut self.0.world.ends[self.1];
        match end.engine.inbound() {
            Inbound::Pulling => self.0.seen.insert("pulling"),
            Inbound::AwaitsOffset => self.0.seen.insert("a record"),
            Inbound::Duplicates(_) => self.0.seen.insert("duplicates"),
            _ => false,
        };
        call(&mut end.engine, &mut end.socket)
    }

    fn queue(&mut self) -> TcpQueue {
        self.0.interrupt();
        self.0.tcp[self.1].queue()
    }

    fn read(&mut self, bytes: &mut [u8]) -> bool {
        bytes.copy_from_slice(&self.0.tcp[self.1].read(bytes.len()));
        true
    }

    fn discard(&mut self, len: usize) -> bool {
        let dropped = self.0.tcp[self.1].unread.drain(..len);
        assert!(dropped.into_iter().all(|byte| !byte.is_urgent));
        true
    }

    fn pull(&mut self, len: usize) -> bool {
        let Self(run, side) = self;
        run.interrupt();
        let pulled = if run.fails_now(4) {
            run.rng.usize(..len)
        } else {
            len
        };
        let socket = &mut run.world.ends[*side].socket;
        assert!(run.tcp[*side].read(pulled) == STREAM[socket.received..][..pulled]);
        socket.received += pulled;
        pulled == len
    }

    fn restore(&mut self) -> bool {
        let Self(run, side) = self;
        if run.fails_now(4) {
            return false;
        }
        let socket = &run.world.ends[*side].socket;
        for &value in STREAM[socket.read..socket.received].iter().rev() {
            run.tcp[*side].unread.push_front(Byte {
                value,
                is_urgent: false,
            });
        }
        true
    }

    fn clear(socket: &mut SimSocket) {
        socket.received = socket.read;
    }

    fn reset(&mut self) {
        assert!(self.0.tcp[self.1].is_reset, "it takes its peer for broken");
    }
}

impl Run {
    fn new(seed: u64, fault_period: u32) -> Self {
        let mut rng = Rng::with_seed(seed);
        // The sequence numbers soon wrap.
        let first = [(); 2].map(|()| u32::MAX - rng.u32(..3000));
        let tcp = [0, 1].map(|side| Tcp {
            write_seq: first[side],
            rcv_nxt: first[1 - side],
            window: pick(&mut rng, &[16, 1000, 1 << 20]),
            ..Tcp::default()
        });
        let programs = [(); 2].map(|()| Program {
            total: pick(&mut rng, &[0, 10, 3000, 20_000]),
            is_hasty: rng.bool(),
            sleeps_in_tcp: rng.u8(..4) == 0,
            ..Program::default()
        });
        Self {
            world: new_world(&mut rng, [7; 2]),
            tcp,
            programs,
            fault_period,
            may_reset: fault_period != 0 && rng.u8(..8) == 0,
            links_left: 6,
            seen: BTreeSet::new(),
            rng,
        }
    }

    fn fails_now(&mut self, period: u32) -> bool {
        self.fault_period != 0 && self.rng.u32(..period) == 0
    }

    /// Lets a device, a poller or TCP take a step, or something fail. Returns whether any has.
    fn background(&mut self, side: usize, choice: usize) -> bool {
        if let Some(&step) = Step::ALL.get(choice) {
            return self.world.take(side, step);
        }
        let [own, peer] = self.tcp.get_disjoint(side);
        let can_deliver = own.can_deliver(peer);
        if can_deliver {
            own.deliver(peer, pick(&mut self.rng, &[1, 5, 2000]));
            self.world.ends[1 - side].socket.is_tcp_worker_awake = true;
        }
        can_deliver
    }

    fn interrupt(&mut self) {
        for _ in 0..self.rng.u8(..3) {
            let (side, choice) = (self.rng.usize(..2), self.rng.usize(..=Step::ALL.len()));
            self.background(side, choice);
        }
        self.maybe_fail();
    }

    fn maybe_fail(&mut self) {
        if !self.fails_now(self.fault_period.max(1)) {
            return;
        }
        let end = &mut self.world.ends[self.rng.usize(..2)];
        match self.rng.u8(..7) {
            0 => end.engine.return_to_tcp(&mut end.socket, Stay::Operator),
            1 if end.is_up() => {
                end.qp.borrow_mut().has_failed = true;
                end.engine
                    .queue_failed(&mut end.socket, Cause::QueueError.into());
            }
            2 | 3 => end.qp.borrow_mut().lacks_memory = true,
            4 | 5 => self.world.is_cut ^= true,
            6 if self.may_reset => {
                let [own, peer] = &mut self.tcp;
                own.reset(peer);
                for end in &mut self.world.ends {
                    end.socket.is_tcp_worker_awake = true;
                }
            }
            _ => {}
        }
    }

    fn resend(&mut self, side: usize) {
        let end = &mut self.world.ends[side];
        let Outbound::Returning(record) = end.engine.outbound() else {
            return;
        };
        // The writer has its mutex until the QP is gone.
        if end.socket.is_advertising {
            return;
        }
        if record.is_none() && end.engine.bytes_by_rdma().sent != 0 {
            self.seen.insert("no record, although data was sent");
        }
        let socket = &mut end.socket;
        self.tcp[side].write(record.as_ref().map_or(&[], |record| record), false);
        self.tcp[side].write(&STREAM[socket.acknowledged..socket.written], false);
        socket.segments.clear();
        end.engine.outbound_returned();
    }

    fn run_tcp_worker(&mut self, side: usize) -> bool {
        let end = &mut self.world.ends[side];
        let is_blocked = end.reading_from.is_some()
            || (end.socket.is_advertising && end.engine.outbound() != Outbound::Rdma);
        let is_awake = &mut end.socket.is_tcp_worker_awake;
        if self.tcp[side].is_released || is_blocked || !std::mem::take(is_awake) {
            return false;
        }
        if inbound::advance(&mut Side(self, side)) == Progress::Starved {
            self.world.ends[side].socket.is_tcp_worker_awake = true;
        }
        self.resend(side);
        let end = &mut self.world.ends[side];
        if !self.programs[side].sleeps_in_tcp {
            end.engine.announce_ready(&mut end.socket);
        }
        if self.programs[side].has_closed && end.engine.is_all_on_tcp() {
            self.release(side);
        }
        true
    }

    fn release(&mut self, side: usize) {
        let [own, peer] = self.tcp.get_disjoint(side);
        own.is_released = true;
        if !own.unread.is_empty() {
            own.reset(peer);
        }
    }

    fn leave_rdma(&mut self, side: usize, why: Stay) {
        let end = &mut self.world.ends[side];
        end.engine.return_to_tcp(&mut end.socket, why);
        self.resend(side);
    }

    fn write(&mut self, side: usize) -> bool {
        let Program { total, written, .. } = self.programs[side];
        if self.programs[side].has_shut_down {
            return false;
        }
        let end = &mut self.world.ends[side];
        if end.socket.is_advertising {
            if self.rng.u8(..20) == 0 {
                end.engine.cancel_src_avail(&mut end.socket);
            }
            end.finish_advertising();
            self.programs[side].written = end.socket.written;
            if !end.socket.is_advertising && end.engine.outbound() != Outbound::Rdma {
                self.seen.insert("a return under a SrcAvail");
            }
            return !end.socket.is_advertising;
        }
        let is_urgent = self.fails_now(40);
        let is_last = written == total || self.tcp[side].is_reset;
        if (is_last || is_urgent) && self.world.ends[side].engine.outbound() != Outbound::Tcp {
            self.seen
                .insert(if is_last { "half-close" } else { "urgent" });
            self.leave_rdma(side, Stay::Shutdown);
        }
        let (end, tcp) = (&mut self.world.ends[side], &mut self.tcp[side]);
        if is_last {
            tcp.is_write_shut = true;
            self.programs[side].has_shut_down = true;
            return true;
        }
        if end.engine.may_switch() && !is_urgent {
            end.socket.written = written;
            end.socket.acknowledged = written;
            end.socket.is_writer_awake = true;
            end.engine.switch_at(&mut end.socket, tcp.write_seq);
        }
        let most = pick(&mut self.rng, &[20, 3 * SIZE]);
        let len = self.rng.usize(1..most).min(total - written);
        match end.engine.outbound() {
            Outbound::Tcp if tcp.unsent.len() < 2000 || is_urgent => {
                tcp.write(&STREAM[written..][..len], is_urgent);
                self.programs[side].written += len;
            }
            Outbound::Rdma if len > 2 * SIZE && end.engine.may_advertise() => end.advertise(len),
            Outbound::Rdma if end.socket.is_writer_awake => {
                end.write(len, false);
                self.programs[side].written = end.socket.written;
            }
            _ => return false,
        }
        true
    }

    fn read(&mut self, side: usize) -> bool {
        let (end, tcp) = (&mut self.world.ends[side], &mut self.tcp[side]);
        let program = &mut self.programs[side];
        let len = pick(&mut self.rng, &[1, 100, 5000]);
        if program.has_closed || program.has_eof || program.has_error {
            return false;
        }
        if end.engine.inbound() != Inbound::Tcp {
            assert!(!program.sleeps_in_tcp, "the reader is never woken");
            let can_go_on = match end.reading_from {
                Some(_) => !end.engine.is_rdma_read_pending(),
                None => end.socket.unread() != 0 || end.engine.offered().is_some(),
            };
            end.read(len, len > 1);
            if end.reading_from.is_none() {
                program.read = end.socket.read;
            } else if !end.engine.wants_link() {
                self.seen.insert("a return under an RDMA read");
            }
            return can_go_on;
        }
        let len = len.min(tcp.unread.len());
        assert!(tcp.read(len) == STREAM[program.read..][..len], "wrong data");
        program.read += len;
        end.socket.read = program.read;
        end.socket.received = program.read;
        program.has_error = len == 0 && tcp.is_reset;
        program.has_eof = len == 0 && tcp.has_fin;
        let has_returned = len != 0 || program.has_eof || program.has_error;
        if has_returned && std::mem::take(&mut program.sleeps_in_tcp) {
            end.socket.is_tcp_worker_awake = true;
        }
        has_returned
    }

    fn close(&mut self, side: usize) -> bool {
        let expected = self.programs[1 - side].total;
        let program = &mut self.programs[side];
        let is_served = program.is_hasty && program.read == expected;
        let is_done = is_served || program.has_eof || program.has_error;
        if program.has_closed || !program.has_shut_down || !is_done {
            return false;
        }
        program.has_closed = true;
        self.leave_rdma(side, Stay::Shutdown);
        self.world.ends[side].socket.is_tcp_worker_awake = true;
        true
    }

    /// Makes the next link, if both ends are done with the last.
    fn offer(&mut self) -> bool {
        let is_idle = |side: usize| {
            let end = &self.world.ends[side];
            !end.is_up() && end.engine.is_all_on_tcp() && !self.programs[side].has_closed
        };
        if self.links_left == 0 || !is_idle(0) || !is_idle(1) {
            return false;
        }
        self.check_link();
        self.links_left -= 1;
        self.world = new_world(&mut self.rng, [7; 2]);
        for (end, program) in self.world.ends.iter_mut().zip(&self.programs) {
            end.socket.read = program.read;
            end.socket.received = program.read;
        }
        true
    }

    fn check_link(&mut self) {
        for end in &self.world.ends {
            assert_eq!(end.socket.warnings, 0);
            assert_eq!(end.socket.error, None);
            assert_eq!(end.socket.counter(Counter::TickRescues), 0);
            match end.engine.life().failure() {
                Some(sdp_proto::reason::Reason::Frame(fault)) => panic!("{fault:?}"),
                Some(reason) if reason == Cause::Stalled.into() => self.seen.insert("a stall"),
                _ => false,
            };
            if end.socket.counter(Counter::RxBytes) != 0 {
                self.seen.insert(match self.links_left {
                    6 => "data by RDMA",
                    _ => "data by a later link",
                });
            }
        }
    }

    const CHOICES: usize = Step::ALL.len() + 6;

    fn step(&mut self, side: usize, choice: usize) -> bool {
        match choice.checked_sub(Step::ALL.len() + 1) {
            None => self.background(side, choice),
            Some(0) => self.run_tcp_worker(side),
            Some(1) => self.write(side),
            Some(2) => self.read(side),
            Some(3) => self.close(side),
            Some(_) => self.offer(),
        }
    }

    fn finish(&mut self) {
        let mut timers = 0;
        while !self.programs.iter().all(|program| program.has_closed) {
            self.maybe_fail();
            let first = self.rng.usize(..2 * Self::CHOICES);
            let mut all = (first..).take(2 * Self::CHOICES);
            if all.any(|at| self.step(at % 2, at / 2 % Self::CHOICES)) {
                continue;
            }
            assert_ne!(self.fault_period, 0, "only a timer can go on");
            timers += 1;
            match self.world.next_timer().filter(|_| timers < 1000) {
                Some(at) => self.world.set_time(at),
                None => panic!("a stall:\n{}\n{}", self.world.ends[0], self.world.ends[1]),
            }
        }
        // Nothing that is still on its way may provoke a reset.
        while (0..2 * Self::CHOICES).any(|at| self.step(at % 2, at / 2)) {}
        self.check_link();
        if !self.may_reset {
            assert!(!self.tcp[0].is_reset, "a reset, though all has been read");
            for side in 0..2 {
                assert_eq!(self.programs[side].read, self.programs[1 - side].total);
            }
        }
    }
}

trait Pair<T> {
    /// That of `side`, and then the other.
    fn get_disjoint(&mut self, side: usize) -> [&mut T; 2];
}

impl<T> Pair<T> for [T; 2] {
    fn get_disjoint(&mut self, side: usize) -> [&mut T; 2] {
        let mut pair = self.each_mut();
        pair.rotate_left(side);
        pair
    }
}

fn run_all(fault_periods: &[u32]) -> BTreeSet<&'static str> {
    let mut seen = BTreeSet::new();
    for (seed, &period) in (0..RUNS).zip(fault_periods.iter().cycle()) {
        println!("seed {seed}");
        let mut run = Run::new(seed, period);
        run.finish();
        seen.append(&mut run.seen);
    }
    seen
}

#[test]
fn without_failures_no_timer_is_needed() {
    assert!(run_all(&[0]).contains("data by RDMA"));
}

#[test]
fn no_failure_loses_or_repeats_a_byte() {
    let expected = [
        "a record",
        "a return under a SrcAvail",
        "a return under an RDMA read",
        "a stall",
        "data by RDMA",
        "data by a later link",
        "duplicates",
        "half-close",
        "no record, although data was sent",
        "pulling",
        "urgent",
    ];
    assert_eq!(run_all(&[15, 60, 300]), expected.into());
}

#[test]
fn a_wrong_confirm_moves_nothing() {
    let mut world = new_world(&mut Rng::with_seed(0), [7, 8]);
    for _ in 0..2 {
        for end in &mut world.ends {
            end.engine.announce_ready(&mut end.socket);
        }
        world.settle();
    }
    let passive = &world.ends[1];
    assert_eq!(
        passive.engine.life().failure(),
        Some(Fault::BadProof.into())
    );
    assert!(!passive.engine.has_moved() && passive.engine.is_all_on_tcp());
    assert!(!world.ends[0].engine.may_switch());
}

#[test]
fn an_idle_link_acknowledges_all_and_falls_silent() {
    let mut run = Run::new(0, 0);
    run.programs = [(); 2].map(|()| Program {
        total: 1000,
        ..Program::default()
    });
    for step in 0..10 {
        run.world.settle();
        run.run_tcp_worker(0);
        run.run_tcp_worker(1);
        if step == 5 {
            run.write(0);
        }
    }
    run.world.run_for(10_000);
    run.world.ends[0].socket.is_tcp_worker_awake = true;
    run.run_tcp_worker(0);
    let socket = &run.world.ends[0].socket;
    assert!(socket.written != 0 && socket.acknowledged == socket.written);
    assert_eq!(run.world.next_timer(), None);
}
