// SPDX-License-Identifier: GPL-2.0

//! One host: an engine, with the system calls and the worker around it.

use crate::qp::{Mr, Qp, Queue, Sim};
use crate::socket::{SimSocket, STREAM};
use sdp_proto::frame::SrcAvail;
use sdp_proto::hello::Buffers;
use sdp_proto::io::{Millis, Socket};
use sdp_proto::lifecycle::Phase;
use sdp_proto::reason::Cause;
use sdp_proto::src_avail::{Offer, INLINE_LEN};
use sdp_proto::timers::{Timeouts, Wait};
use sdp_proto::{Confirm, Engine, Link};
use std::cell::RefCell;
use std::fmt;
use std::rc::Rc;

pub const TIMEOUTS: Timeouts = Timeouts {
    peer_timeout: 30_000,
    return_timeout: 2000,
    close_timeout: 60_000,
    close_stall: 600_000,
    shrink_after: 500,
};

pub struct End {
    pub engine: Engine<Sim>,
    pub socket: SimSocket,
    pub qp: Rc<RefCell<Qp>>,
    /// The CM's events that the worker has yet to take.
    pub has_rtu: bool,
    pub is_disconnected: bool,
    pub worker_at: Option<Millis>,
    pub torn_down_at: Option<Millis>,
    /// While an RDMA read is under way, how much had been read before.
    pub reading_from: Option<usize>,
    advertised: usize,
    last_rkey: u32,
}

impl End {
    pub fn new(
        phase: Phase,
        own: Buffers,
        peer: Buffers,
        max_payload: usize,
        must_send_first: bool,
        confirm: Option<Confirm>,
    ) -> Self {
        let mut qp = Qp::default();
        qp.max_send_wr = 48;
        qp.max_payload = max_payload;
        qp.buffers = vec![own.size as usize; own.count.into()].into();
        qp.buffer_size = own.size;
        qp.first_size = own.size;
        qp.receive_memory = 1 << 30;
        let qp = Rc::new(RefCell::new(qp));
        let mut socket = SimSocket {
            send_limit: 1 << 20,
            receive_limit: 1 << 20,
            send_memory: 1 << 30,
            nagle: true,
            has_jobs: true,
            ..SimSocket::default()
        };
        let mut engine = Engine::default();
        let [send, recv] = [(); 2].map(|()| Queue(qp.clone()));
        let mut link = Link::new(send, recv, own, peer, must_send_first);
        if let Some(confirm) = confirm {
            engine = Engine::for_tcp();
            link.carry_tcp(confirm);
        }
        engine.restart(&mut socket, phase);
        engine.attach(link);
        Self {
            engine,
            socket,
            qp,
            has_rtu: false,
            is_disconnected: false,
            worker_at: None,
            torn_down_at: None,
            reading_from: None,
            advertised: 0,
            last_rkey: 0,
        }
    }

    pub fn is_up(&self) -> bool {
        self.torn_down_at.is_none()
    }

    /// Copies up to `len` bytes into one segment, or blocks the writer.
    pub fn write(&mut self, len: usize, is_urgent: bool) {
        let Self { engine, socket, .. } = self;
        let room = socket.room(engine.in_flight());
        if room == 0 {
            socket.is_writer_awake = false;
            assert!(!engine.poll_writable(socket));
            return;
        }
        let link = engine.link().unwrap();
        let holds_back = link.holds_back(socket.nagle);
        let segments = socket.segments.len();
        socket.append(len.min(room), link.segment_len(socket.nagle), is_urgent);
        if is_urgent {
            engine.urgent_written(socket);
        }
        // The module's fast path: a write that only lengthens a waiting segment calls nothing.
        let has_joined =
            socket.segments.len() == segments && socket.segments[segments - 1].is_partial;
        if !(holds_back && has_joined) {
            engine.pump(socket);
        }
    }

    /// Writes `len` bytes, for which there must be room.
    pub fn write_all(&mut self, len: usize) {
        let end = self.socket.written + len;
        while self.socket.written < end {
            assert_ne!(self.socket.room(self.engine.in_flight()), 0);
            self.write(end - self.socket.written, false);
        }
    }

    /// Begins a zero-copy write of `len` bytes.
    pub fn advertise(&mut self, len: usize) {
        let start = self.socket.written;
        self.last_rkey += 1;
        let offer = Offer {
            mr: Mr {
                rkey: self.last_rkey,
            },
            src_avail: SrcAvail {
                len: len as u32,
                rkey: self.last_rkey,
                va: start as u64,
            },
            inline: STREAM[start..][..INLINE_LEN].try_into().unwrap(),
        };
        self.socket.is_advertising = true;
        self.advertised = len;
        assert!(self.engine.start_src_avail(&mut self.socket, offer).is_ok());
    }

    /// Returns from the zero-copy write if it has ended, and otherwise blocks the writer.
    pub fn finish_advertising(&mut self) {
        if self.engine.is_src_avail_pending() {
            self.socket.is_writer_awake = false;
            return;
        }
        let is_reachable = self.is_up() && self.qp.borrow().has_valid_rkey();
        assert!(!is_reachable, "the peer can still read the writer's pages");
        self.socket.is_advertising = false;
        self.socket.is_writer_awake = true;
        let taken = self.engine.finish_src_avail(&self.socket);
        self.socket.written += taken.unwrap_or(self.advertised);
        self.socket.acknowledged += taken.unwrap_or(0);
        self.engine.pump(&mut self.socket);
    }

    /// Reads up to `len` bytes, or blocks the reader.
    pub fn read(&mut self, len: usize, is_zero_copy: bool) {
        let Self { engine, socket, .. } = self;
        if let Some(before) = self.reading_from {
            socket.is_reader_awake = !engine.is_rdma_read_pending();
            if socket.is_reader_awake {
                self.reading_from = None;
                if !engine.finish_rdma_read(socket) {
                    assert!(engine.is_for_tcp());
                    socket.read = before;
                    socket.received = before;
                }
            }
        } else if socket.unread() != 0 {
            socket.read += len.min(socket.unread());
            engine.data_read(socket);
        } else if engine.offered().is_none() {
            socket.is_reader_awake = false;
        } else if is_zero_copy {
            assert!(engine
                .start_rdma_read(socket, len as u32, |part| part)
                .is_some());
            self.reading_from = Some(socket.read);
        } else {
            engine.decline_src_avail(socket);
        }
    }

    pub fn shutdown(&mut self) {
        self.engine.shutdown(&mut self.socket, false, true);
    }

    pub fn close(&mut self) {
        self.engine.close(&mut self.socket, false);
    }

    pub fn tick(&mut self) {
        self.socket.tick_at = None;
        let now = self.socket.now;
        self.engine.tick(&mut self.socket, &TIMEOUTS, now);
    }

    /// One run of the worker. It can sleep, so its allocations succeed.
    pub fn run_worker(&mut self) {
        let Self { engine, socket, .. } = self;
        socket.is_worker_awake = false;
        self.worker_at = None;
        self.qp.borrow_mut().lacks_memory = false;
        let is_established = self.has_rtu || self.qp.borrow().has_received;
        if is_established && engine.life().phase() == Phase::Accepting {
            engine.established(socket);
        }
        if self.is_disconnected {
            engine.fail(socket, Cause::PeerClosed.into());
            return self.tear_down();
        }
        if engine.missing_buffers() != 0 {
            engine.supply_buffers(socket, |_| {});
        }
        let now = socket.now;
        match engine.run_timers(socket, &TIMEOUTS, now) {
            Wait::For(delay) => self.worker_at = Some(now + delay.max(1)),
            Wait::UntilWoken => {}
            Wait::TearDown => self.tear_down(),
        }
    }

    fn tear_down(&mut self) {
        let Self { engine, socket, .. } = self;
        assert!(!engine.holds_unstored(socket));
        self.qp.borrow_mut().has_failed = true;
        engine.drain(socket);
        socket.has_jobs = false;
        socket.is_worker_awake = false;
        socket.tick_at = None;
        assert!(engine.detach(socket).is_some());
        engine.qp_destroyed(socket);
        self.torn_down_at = Some(socket.now);
    }
}

/// For the message of a failed test.
impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            engine, socket, qp, ..
        } = self;
        write!(
            f,
            "{:?}, written {}, unsent {}, in flight {}, received {}, read {}, posted {}, {:?}",
            engine.life().tcp_state(),
            socket.written,
            socket.unsent(),
            engine.in_flight(),
            socket.received,
            socket.read,
            qp.borrow().buffers.len(),
            engine.link().map(Link::sdp)
        )
    }
}
