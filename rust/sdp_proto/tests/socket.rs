// SPDX-License-Identifier: GPL-2.0

//! A socket whose buffers are ranges of one fixed stream.

use fastrand::Rng;
use sdp_proto::credits::{Fill, MAX_BUFS};
use sdp_proto::io::{Event, Keepalive, Millis, Segment, Socket};
use sdp_proto::lifecycle::SocketError;
use sdp_proto::reason::Reason;
use sdp_proto::Counter;
use std::cell::Cell;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::LazyLock;

/// What each end sends a prefix of.
pub static STREAM: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut bytes = vec![0; 1 << 20];
    Rng::with_seed(0).fill(&mut bytes);
    bytes
});

#[derive(Default)]
pub struct SimSocket {
    pub send_limit: usize,
    pub receive_limit: usize,
    /// The budget for unsent and in-flight segments.
    pub send_memory: usize,
    pub nagle: bool,
    pub user_timeout: Option<Millis>,
    pub keepalive: Option<Keepalive>,

    pub segments: VecDeque<Segment<Range<usize>>>,
    /// Offsets in the two streams.
    pub written: usize,
    pub acknowledged: usize,
    pub received: usize,
    pub read: usize,
    pub is_advertising: bool,
    pub is_out_of_budget: bool,
    pub has_blocked_writer: bool,

    pub is_writer_awake: bool,
    pub is_reader_awake: bool,
    pub is_worker_awake: bool,
    pub is_tcp_worker_awake: bool,
    pub now: Millis,
    pub tick_at: Option<Millis>,
    pub has_jobs: bool,

    pub error: Option<SocketError>,
    pub is_released: bool,
    pub warnings: usize,
    pub dropped: Cell<Option<Reason>>,
    pub counters: [Cell<usize>; Counter::ALL.len()],
}

impl SimSocket {
    pub fn counter(&self, counter: Counter) -> usize {
        self.counters[counter as usize].get()
    }

    pub fn unread(&self) -> usize {
        self.received - self.read
    }

    /// How many bytes a write can add, while the send queue holds `in_flight`.
    pub fn room(&mut self, in_flight: usize) -> usize {
        let memory = self.send_memory.saturating_sub(self.unsent() + in_flight);
        self.is_out_of_budget |= memory == 0;
        memory.min(self.send_limit.saturating_sub(self.unsent()))
    }

    /// Adds up to `len` bytes to one segment, which holds `capacity` at most.
    pub fn append(&mut self, len: usize, capacity: usize, is_urgent: bool) {
        let last = self.segments.back();
        if !last.is_some_and(|last| last.is_partial && last.len < capacity) {
            if let Some(last) = self.segments.back_mut() {
                last.is_partial = false;
            }
            self.segments.push_back(Segment {
                buffer: self.written..self.written,
                len: 0,
                memory: 0,
                is_urgent: false,
                is_partial: true,
            });
        }
        let last = self.segments.back_mut().unwrap();
        self.written += len.min(capacity - last.len);
        last.buffer.end = self.written;
        last.len = last.buffer.len();
        last.memory = last.len;
        last.is_urgent = is_urgent;
        last.is_partial = last.len < capacity && !is_urgent;
    }
}

impl Socket for SimSocket {
    type Buffer = Range<usize>;
    type Payload = &'static [u8];

    fn send_limit(&self) -> usize {
        self.send_limit
    }

    fn nagle(&self) -> bool {
        self.nagle
    }

    fn user_timeout(&self) -> Option<Millis> {
        self.user_timeout
    }

    fn keepalive(&self) -> Option<Keepalive> {
        self.keepalive
    }

    fn fill(&self) -> Fill {
        Fill {
            unread: self.unread(),
            limit: self.receive_limit,
            affordable: MAX_BUFS,
        }
    }

    fn unsent(&self) -> usize {
        self.segments
            .front()
            .map_or(0, |first| self.written - first.buffer.start)
    }

    fn has_unsent_urgent(&self) -> bool {
        self.segments.iter().any(|segment| segment.is_urgent)
    }

    fn is_writing(&self) -> bool {
        !self.segments.is_empty() || self.is_advertising
    }

    fn take_segment(&mut self, full_only: bool) -> Option<Segment<Range<usize>>> {
        if full_only && self.segments.front()?.is_partial {
            return None;
        }
        self.segments.pop_front()
    }

    fn first_byte(buffer: &Range<usize>) -> Option<u8> {
        Some(STREAM[buffer.start])
    }

    fn forget_sent(&mut self, len: usize) {
        self.acknowledged += len;
    }

    fn copy_segment(&mut self, buffer: Range<usize>, send: impl FnOnce(&[u8])) {
        send(&STREAM[buffer]);
    }

    fn detach_segment(&mut self, buffer: Range<usize>) -> &'static [u8] {
        &STREAM[buffer]
    }

    fn lacks_send_memory(&self) -> bool {
        self.is_out_of_budget
    }

    fn poll_writable(&mut self, in_flight: usize) -> bool {
        let is_writable = self.room(in_flight) != 0;
        self.has_blocked_writer |= !is_writable;
        is_writable
    }

    fn has_blocked_writer(&self) -> bool {
        self.has_blocked_writer
    }

    fn trim(&mut self, _in_flight: usize, _receive_memory: Option<usize>) {
        self.is_out_of_budget &= self.has_blocked_writer || !self.segments.is_empty();
    }

    fn schedule_tick(&mut self, delay: Millis) -> bool {
        if self.has_jobs {
            self.tick_at.get_or_insert(self.now + delay);
        }
        self.has_jobs
    }

    fn notify(&mut self, event: Event) {
        match event {
            Event::StateChanged(_) | Event::WrFinished => {
                self.is_writer_awake = true;
                self.is_reader_awake = true;
            }
            Event::Writable => {
                self.has_blocked_writer = false;
                self.is_writer_awake = true;
            }
            Event::SourceAlive => {}
            Event::NeedsWorker => self.is_worker_awake = self.has_jobs,
            Event::NeedsTcpWorker => self.is_tcp_worker_awake = true,
            Event::Ended(error) => {
                self.segments.clear();
                self.error = error;
            }
            Event::Released => self.is_released = true,
            Event::BrokenInvariant => self.warnings += 1,
        }
    }

    fn count(&self, counter: Counter, amount: usize) {
        self.counters[counter as usize].set(self.counter(counter) + amount);
    }

    fn count_drop(&self, reason: Reason) {
        assert_eq!(self.dropped.replace(Some(reason)), None);
    }
}
