// SPDX-License-Identifier: GPL-2.0

//! Whole connections, with devices, pollers, workers and programs scheduled at random.

use crate::end::End;
use crate::world::{Step, Transport, World};
use fastrand::Rng;
use sdp_proto::credits::MAX_BUFS;
use sdp_proto::frame::BSDH_LEN;
use sdp_proto::hello::{Buffers, MIN_BUF_SIZE};
use sdp_proto::io::Socket;
use sdp_proto::src_avail::INLINE_LEN;
use sdp_proto::Counter;
use std::collections::BTreeSet;

const RUNS: u64 = 1500;
const MAX_STEPS: usize = 2_000_000;

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

struct Run {
    rng: Rng,
    world: World,
    /// The largest buffer. Writes, reads and limits are in proportion.
    max_size: usize,
    /// How much each program writes.
    totals: [usize; 2],
    is_reader_busy: [bool; 2],
    /// Otherwise no timer ever fires.
    has_clock: bool,
}

impl Run {
    fn new(seed: u64, has_clock: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let max_size = pick(&mut rng, &[400, 400, 3000, 65_552]);
        let buffers = [(); 2].map(|()| Buffers {
            count: rng.u16(3..=MAX_BUFS as u16),
            size: rng.u32(MIN_BUF_SIZE..max_size.min(4113) as u32),
        });
        let transport = pick(&mut rng, &Transport::ALL);
        let mut world = World::new(transport, buffers, max_size - BSDH_LEN);
        for end in &mut world.ends {
            end.socket.nagle = rng.bool();
            end.socket.receive_limit = pick(&mut rng, &[1, max_size / 4, 3 * max_size, 1 << 20]);
            end.socket.send_limit = pick(&mut rng, &[max_size / 2, 8 * max_size, 1 << 20]);
            end.socket.send_memory = pick(&mut rng, &[2 * max_size, 1 << 30]);
            let qp = &mut *end.qp.borrow_mut();
            qp.max_send_wr = pick(&mut rng, &[2, 8, 48]);
            qp.receive_memory = pick(&mut rng, &[0, max_size + 100, 1 << 30]);
            qp.never_shrinks = rng.u8(..4) == 0;
        }
        let totals =
            [(); 2].map(|()| pick(&mut rng, &[0, 10, 3000, 20_000, 80_000 + 8 * max_size]));
        Self {
            rng,
            world,
            max_size,
            totals,
            is_reader_busy: [false; 2],
            has_clock,
        }
    }

    fn can_write(end: &End) -> bool {
        let life = end.engine.life();
        end.socket.is_writer_awake
            && (end.socket.is_advertising || (life.is_open() && !life.is_write_shut()))
    }

    fn write(&mut self, side: usize) {
        let rng = &mut self.rng;
        let end = &mut self.world.ends[side];
        if !Self::can_write(end) {
            return;
        }
        let left = self.totals[side] - end.socket.written;
        let most = pick(rng, &[20, 3 * self.max_size, 12 * self.max_size]);
        let len = rng.usize(1..most).min(left);
        if end.socket.is_advertising {
            end.finish_advertising();
        } else if left == 0 {
            end.shutdown();
        } else if len > INLINE_LEN && rng.u8(..12) == 0 {
            end.advertise(len);
        } else {
            end.write(len, rng.u8(..20) == 0);
        }
    }

    fn read(&mut self, side: usize) {
        let end = &mut self.world.ends[side];
        if end.socket.is_reader_awake && !self.is_reader_busy[side] {
            end.read(self.rng.usize(1..6 * self.max_size), self.rng.u8(..4) != 0);
        }
    }

    fn cancel(&mut self, side: usize) {
        let end = &mut self.world.ends[side];
        if end.socket.is_advertising {
            // A signal or its own timeout has woken the writer.
            end.socket.is_writer_awake = true;
            end.engine.cancel_src_avail(&mut end.socket);
        }
    }

    /// A writer that gives up must get its pages back, though nobody reads.
    fn cancel_and_settle(&mut self) {
        self.cancel(0);
        self.cancel(1);
        self.world.settle();
        for end in &mut self.world.ends {
            assert!(
                !end.engine.is_src_avail_pending(),
                "a cancel has had no answer"
            );
            if end.socket.is_advertising {
                end.finish_advertising();
            }
        }
    }

    /// Once all is read, idle ends go back to their first buffers, and stop their timers.
    fn idle(&mut self) {
        self.cancel_and_settle();
        self.world.settle();
        while let Some(end) = self
            .world
            .ends
            .iter_mut()
            .find(|end| end.socket.unread() != 0)
        {
            end.read(usize::MAX, false);
            self.world.settle();
        }
        self.world.run_for(5000);
        assert_eq!(
            self.world.next_timer(),
            None,
            "an idle connection has a timer"
        );
        for end in self.world.ends.iter().filter(|end| end.is_up()) {
            let qp = end.qp.borrow();
            let is_small = qp
                .buffers
                .iter()
                .all(|&size| size == qp.first_size as usize);
            assert!(is_small || qp.never_shrinks, "{:?}", qp.buffers);
        }
    }

    fn check_bounds(&self, side: usize) {
        let End {
            engine, socket, qp, ..
        } = &self.world.ends[side];
        let window = MAX_BUFS * self.max_size;
        assert!(socket.unread() <= socket.receive_limit + 3 * window);
        let Some(link) = engine.link() else {
            return;
        };
        let in_transit = qp.borrow().data_in_transit();
        assert!(engine.undelivered(socket) >= socket.unsent() + in_transit);
        let unseen = in_transit + self.world.ends[1 - side].qp.borrow().data_unpolled();
        let unacknowledged = link.sdp().data_unacknowledged() as usize;
        assert!((unseen..=socket.written.min(window)).contains(&unacknowledged));
    }

    /// Whether only a timer could make anything happen.
    fn is_stalled(&self) -> bool {
        (0..2).all(|side| {
            let end = &self.world.ends[side];
            let can_step = Step::ALL.iter().any(|&step| self.world.can(side, step));
            !(can_step || Self::can_write(end) || end.socket.is_reader_awake)
        })
    }

    fn act(&mut self, side: usize) {
        match self.rng.u16(..1000) {
            0..5 => self.world.settle(),
            5..8 => self.cancel_and_settle(),
            8..12 => self.cancel(side),
            12..30 => self.is_reader_busy[side] ^= true,
            30..35 => self.world.ends[side].qp.borrow_mut().lacks_memory = true,
            35 if self.has_clock => self.idle(),
            36..46 if self.has_clock => self.world.set_time(self.world.now + self.rng.i64(0..600)),
            46..200 => self.write(side),
            200..300 => self.read(side),
            _ => {
                self.world.take(side, pick(&mut self.rng, &Step::ALL));
            }
        }
    }

    /// Returns the `mid`s that were sent.
    fn finish(mut self) -> Vec<u8> {
        let mut steps = 0;
        while self.world.ends.iter().any(End::is_up) {
            assert!(
                !self.is_stalled(),
                "a stall:\n{}\n{}",
                self.world.ends[0],
                self.world.ends[1]
            );
            assert!(steps < MAX_STEPS, "no end");
            steps += 1;
            let side = self.rng.usize(..2);
            self.act(side);
            self.check_bounds(side);
        }
        for (side, End { socket, .. }) in self.world.ends.iter().enumerate() {
            assert_eq!(socket.dropped.get(), None);
            assert_eq!(socket.error, None);
            assert_eq!(socket.received, self.totals[1 - side]);
            assert_eq!(socket.counter(Counter::Closes), 1);
            assert_eq!(socket.counter(Counter::TickRescues), 0);
            assert_eq!(socket.warnings, 0);
        }
        self.world.ends[0].qp.take().mids
    }
}

fn run_all(has_clock: bool) {
    let mut mids = BTreeSet::new();
    for seed in 0..RUNS {
        let sent = std::panic::catch_unwind(|| Run::new(seed, has_clock).finish());
        mids.extend(sent.unwrap_or_else(|_| panic!("seed {seed}")));
    }
    assert_eq!(mids.len(), 8, "every message but AbortConn");
}

#[test]
fn streams_arrive_whole_without_any_timer() {
    run_all(false);
}

#[test]
fn ticks_find_no_missed_work_and_shrink_idle_connections() {
    run_all(true);
}
