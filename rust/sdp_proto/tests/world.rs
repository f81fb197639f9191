// SPDX-License-Identifier: GPL-2.0

//! Two ends, the fabric between them, and the clock.

use crate::end::End;
use sdp_proto::hello::Buffers;
use sdp_proto::io::Millis;
use sdp_proto::lifecycle::Phase;
use sdp_proto::Confirm;

/// Who may send, and probe, before having received.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Transport {
    /// The active side at once, and the passive side after the RTU.
    InfiniBand,
    /// Only the active side.
    Iwarp,
    /// The active side may send, and neither side may probe.
    IwarpWithProbeMr,
}

impl Transport {
    pub const ALL: [Self; 3] = [Self::InfiniBand, Self::Iwarp, Self::IwarpWithProbeMr];
}

/// Something that a device or the kernel does for one end, without a program or a timer.
#[derive(Clone, Copy)]
pub enum Step {
    Rtu,
    Execute,
    Acknowledge,
    PollRecv,
    PollSend,
    Disconnect,
    Worker,
}

impl Step {
    pub const ALL: [Self; 7] = [
        Self::Rtu,
        Self::Execute,
        Self::Acknowledge,
        Self::PollRecv,
        Self::PollSend,
        Self::Disconnect,
        Self::Worker,
    ];
}

pub struct World {
    /// The active side, then the passive one.
    pub ends: [End; 2],
    /// Nothing crosses the fabric.
    pub is_cut: bool,
    pub now: Millis,
    transport: Transport,
}

impl World {
    pub fn new(transport: Transport, buffers: [Buffers; 2], max_payload: usize) -> Self {
        Self::with(transport, buffers, max_payload, [None; 2])
    }

    /// With `confirms`, the connection is one for TCP.
    pub fn with(
        transport: Transport,
        buffers: [Buffers; 2],
        max_payload: usize,
        confirms: [Option<Confirm>; 2],
    ) -> Self {
        let has_probe_mr = transport == Transport::IwarpWithProbeMr;
        let is_iwarp = transport != Transport::InfiniBand;
        let mut active = End::new(
            Phase::Connecting,
            buffers[0],
            buffers[1],
            max_payload,
            is_iwarp,
            confirms[0],
        );
        let passive = End::new(
            Phase::Accepting,
            buffers[1],
            buffers[0],
            max_payload,
            has_probe_mr,
            confirms[1],
        );
        active.qp.borrow_mut().is_open = true;
        active.qp.borrow_mut().may_probe = !has_probe_mr;
        active.engine.established(&mut active.socket);
        Self {
            ends: [active, passive],
            is_cut: false,
            now: 0,
            transport,
        }
    }

    fn pair(&mut self, side: usize) -> (&mut End, &mut End) {
        let [active, passive] = &mut self.ends;
        if side == 0 {
            (active, passive)
        } else {
            (passive, active)
        }
    }

    pub fn can(&self, side: usize, step: Step) -> bool {
        let end = &self.ends[side];
        let peer = &self.ends[1 - side];
        let qp = end.qp.borrow();
        let reaches_peer = !self.is_cut && peer.is_up();
        end.is_up()
            && match step {
                Step::Rtu => side == 1 && !end.has_rtu,
                Step::Execute => reaches_peer && qp.can_execute(),
                Step::Acknowledge => reaches_peer && qp.can_acknowledge(),
                Step::PollRecv => qp.has_recv_completion(),
                Step::PollSend => qp.has_send_completion(),
                Step::Disconnect => !self.is_cut && !peer.is_up() && !end.is_disconnected,
                Step::Worker => end.socket.is_worker_awake,
            }
    }

    /// Takes a step if it is possible. Returns whether it was.
    pub fn take(&mut self, side: usize, step: Step) -> bool {
        if !self.can(side, step) {
            return false;
        }
        let opens_at_rtu = self.transport == Transport::InfiniBand;
        let (end, peer) = self.pair(side);
        match step {
            Step::Rtu => {
                let qp = &mut *end.qp.borrow_mut();
                qp.is_open |= opens_at_rtu;
                qp.may_probe |= opens_at_rtu;
                end.has_rtu = true;
                end.socket.is_worker_awake = true;
            }
            Step::Execute => end
                .qp
                .borrow_mut()
                .execute(&mut end.socket, &mut peer.qp.borrow_mut()),
            Step::Acknowledge => end.qp.borrow_mut().acknowledge(),
            Step::PollRecv => drop(end.engine.poll_recv(&mut end.socket)),
            Step::PollSend => drop(end.engine.poll_send(&mut end.socket)),
            Step::Disconnect => {
                end.is_disconnected = true;
                end.socket.is_worker_awake = true;
            }
            Step::Worker => end.run_worker(),
        }
        true
    }

    /// Takes steps until none is possible. The ends move in lockstep, which is the schedule most
    /// likely to keep an exchange of credit updates going.
    pub fn settle(&mut self) {
        for _ in 0..50_000 {
            let mut has_moved = false;
            for step in Step::ALL {
                has_moved |= self.take(0, step);
                has_moved |= self.take(1, step);
            }
            if !has_moved {
                return;
            }
        }
        panic!("an endless exchange");
    }

    pub fn next_timer(&self) -> Option<Millis> {
        let timers = self
            .ends
            .iter()
            .flat_map(|end| [end.socket.tick_at, end.worker_at]);
        timers.flatten().min()
    }

    /// Moves the clock, and fires the timers that are then due.
    pub fn set_time(&mut self, now: Millis) {
        self.now = now;
        for end in &mut self.ends {
            end.socket.now = now;
            if end.socket.tick_at.is_some_and(|at| at <= now) {
                end.tick();
            }
            if end.worker_at.is_some_and(|at| at <= now) {
                end.run_worker();
            }
        }
    }

    /// Lets time pass, with the programs doing nothing.
    pub fn run_for(&mut self, duration: Millis) {
        let end = self.now + duration;
        self.settle();
        while self.now < end {
            self.set_time(self.next_timer().map_or(end, |at| at.min(end)));
            self.settle();
        }
    }
}
