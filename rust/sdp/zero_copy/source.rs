// SPDX-License-Identifier: GPL-2.0

//! The end whose memory is read.

use super::{await_peer, Deadline, Probe, LEAST_LEN, LEAST_TIME_MS, MOST_LEN};
use crate::connection::{Connection, Phase};
use crate::counters::{Counter, Stats};
use crate::link::{Link, Tag};
use crate::settings;
use kernel::iov::IovIterSource;
use kernel::page::PAGE_SIZE;
use kernel::prelude::*;
use kernel::time::Msecs;
use kernel::types::ScopeGuard;
use kernel_ext::bytes::LARGE_CHUNK;
use kernel_ext::chunk::Chunk;
use kernel_ext::memory::Cursor;
use kernel_ext::pinned::PinnedPages;
use rdma_ulp::{Access, Device, FastRegMr, RemoteAddr, HEAD_CAPACITY};
use sdp_proto::frame::{Advert, Message, LONGEST_HEAD};
use socket::{Patience, Socket, Timeout};

/// The bytes that go with an advert.
const FIRST_BYTES: usize = HEAD_CAPACITY - LONGEST_HEAD;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    /// The writer has its memory.
    Home,
    Register,
    Advertise,
    Offered,
    Invalidate,
    Invalidating,
}

/// A writer's memory, on its way to the peer and back.
pub(crate) struct Loan {
    step: Step,
    /// Unless the send queue or the writer has it. It is kept for the next loan.
    region: Option<FastRegMr>,
    advert: Advert,
    first_bytes: [u8; FIRST_BYTES],
    /// How much the peer has taken, once it is no longer offered.
    taken: usize,
}

impl Loan {
    pub(crate) fn new() -> Self {
        Self {
            step: Step::Home,
            region: None,
            advert: Advert {
                len: 0,
                key: 0,
                address: 0,
            },
            first_bytes: [0; FIRST_BYTES],
            taken: 0,
        }
    }

    #[inline]
    pub(crate) fn is_out(&self) -> bool {
        self.step != Step::Home
    }

    /// Takes its next step, if it can. The queue has room.
    #[inline]
    pub(crate) fn stage(&mut self, link: &mut Link, is_next: bool, stats: &Stats) -> bool {
        self.step = match self.step {
            Step::Register if is_next && link.talk.allows_data() => {
                if let Some((room, region)) = link.queues.send.room().zip(self.region.take()) {
                    room.reg_mr(region, Tag::Loan);
                }
                Step::Advertise
            }
            Step::Advertise if link.talk.allows_data() => {
                let fitting = self.first_bytes.get(..link.talk.peer_size() - LONGEST_HEAD);
                let payload = fitting.unwrap_or(&self.first_bytes);
                link.say(Message::Advert(self.advert), payload, false, stats);
                Step::Offered
            }
            Step::Offered if !link.talk.source.is_open() => {
                self.settle(link);
                Step::Invalidate
            }
            Step::Invalidate if self.region.is_some() => {
                if let Some((room, region)) = link.queues.send.room().zip(self.region.take()) {
                    room.local_inv(region, true, Tag::Loan);
                }
                Step::Invalidating
            }
            _ => return false,
        };
        true
    }

    /// Notes how much the peer has taken, if it has been offered.
    pub(crate) fn settle(&mut self, link: &mut Link) {
        if self.step == Step::Offered {
            self.taken = link.talk.source.taken() as usize;
            link.sent += self.taken as u64;
        }
    }

    /// Takes the region from the send queue. Returns whether the writer can have it.
    pub(crate) fn give_back(&mut self, region: Option<FastRegMr>) -> bool {
        self.region = region;
        if self.step == Step::Invalidating {
            self.step = Step::Home;
        }
        !self.is_out()
    }

    pub(crate) fn has_region(&self) -> bool {
        self.region.is_some()
    }

    pub(crate) fn take_region(&mut self) -> Option<FastRegMr> {
        self.region.take()
    }

    /// Ends it, once its link and its region are gone.
    pub(crate) fn write_off(&mut self) {
        self.step = Step::Home;
    }

    fn recall(&mut self, link: &mut Link) {
        match self.step {
            Step::Register => self.step = Step::Home,
            Step::Advertise => self.step = Step::Invalidate,
            Step::Offered => link.talk.source.cancel(),
            _ => {}
        }
    }
}

/// How many large writes are still to be copied, because the peer did not take the last one whole.
#[derive(Default)]
pub(crate) struct Reluctance {
    writes: u32,
    last_penalty: u32,
}

impl Reluctance {
    /// Whether a write of `len` bytes that may block should be lent.
    #[inline]
    pub(crate) fn allows(&mut self, len: usize) -> bool {
        let is_large = is_large(len);
        if is_large && self.writes != 0 {
            self.writes -= 1;
            return false;
        }
        is_large
    }

    fn learn(&mut self, was_taken_whole: bool) {
        self.last_penalty = match was_taken_whole {
            true => 0,
            false => (2 * self.last_penalty).clamp(4, 256),
        };
        self.writes = self.last_penalty;
    }
}

#[inline]
fn is_large(len: usize) -> bool {
    len >= LEAST_LEN && (1..=len).contains(&settings::ZERO_COPY_THRESHOLD.get())
}

/// A driver keeps an MR's page list in contiguous memory, for which it would call the OOM killer.
/// So one is made only while such memory is at hand.
fn new_region(device: &Device, pages: usize) -> Result<FastRegMr> {
    drop(Chunk::with_capacity(LARGE_CHUNK, GFP_KERNEL)?);
    FastRegMr::new(device, pages)
}

/// Pins the next bytes and, once the peer has answered, hands them to the link. Returns how many.
fn offer(
    connection: &Connection,
    socket: &Socket,
    from: &mut IovIterSource<'_>,
    probe: &Probe,
    held: &mut Option<PinnedPages>,
) -> Result<usize> {
    let max_fast_reg_page_list_len = |link: &Link| {
        let limits = link.queues.send.device().attr();
        limits
            .max_fast_reg_page_list_len
            .min(MOST_LEN / PAGE_SIZE + 1)
    };
    let pages = connection
        .state
        .lock()
        .link
        .as_deref()
        .map_or(0, max_fast_reg_page_list_len);
    let most = pages.saturating_sub(1) * PAGE_SIZE;
    // This can fault for as long as a program likes, so nothing of the device is held yet.
    let memory = PinnedPages::of_source(from, most, &connection.host.drop_queue)?;
    *held = Some(memory.clone());
    let (len, mut first_bytes) = (memory.bytes(), [0; FIRST_BYTES]);
    if len < LEAST_LEN || !Cursor::default().read(&memory, &mut first_bytes) {
        return Err(EINVAL);
    }
    let mut state = connection.state.lock();
    let device = state
        .link
        .as_ref()
        .ok_or(EPIPE)?
        .queues
        .send
        .device()
        .clone();
    let used = state.loan.region.take();
    drop(state);
    let mut region = match used {
        Some(mut region) => region.inc_rkey().map(|()| region),
        None => new_region(&device, pages),
    }?;
    region.map(memory, len, Access::Read)?;
    let RemoteAddr {
        rkey: key,
        addr: address,
    } = region.remote();
    let is_alive = probe.is_answered(connection, socket, |state| state.write_turn.is_contended());
    let mut state = connection.state.lock();
    let may_offer = is_alive && state.phase == Phase::Open && !state.shut.write;
    let Some(link) = state.link.as_mut().filter(|_| may_offer) else {
        drop(state);
        // That unpins the pages before the call returns.
        region.unmap()?;
        return Err(EPIPE);
    };
    link.is_bulky = true;
    state.loan = Loan {
        step: Step::Register,
        region: Some(region),
        advert: Advert {
            len: len as u32,
            key,
            address,
        },
        first_bytes,
        taken: 0,
    };
    state.pump(connection);
    Ok(len)
}

/// Sleeps while the peer keeps reading, and nobody else wants to write. Returns whether the loan
/// has ended by itself.
fn await_reader(connection: &Connection, socket: &Socket, deadline: Deadline) -> bool {
    let mut before = 0;
    loop {
        let spare_time = deadline.left().saturating_sub(LEAST_TIME_MS);
        let wait = (settings::ZERO_COPY_WAIT_MS.get() as Msecs).min(spare_time);
        let waited = socket.wait(Patience::Interruptible, &mut Timeout::after(wait), || {
            let state = connection.state.lock();
            !state.loan.is_out() || state.write_turn.is_contended()
        });
        let state = connection.state.lock();
        if waited != Err(EAGAIN) {
            return !state.loan.is_out();
        }
        let link = state
            .link
            .as_ref()
            .filter(|_| state.loan.step == Step::Offered);
        match link.map_or(0, |link| link.talk.source.taken() as usize) {
            taken if taken >= before + LEAST_LEN => before = taken,
            _ => return false,
        }
    }
}

/// Has the peer read the next bytes of a write. Returns how many it took, and whether that was all
/// that it was offered.
fn lend(
    connection: &Connection,
    socket: &Socket,
    from: &mut IovIterSource<'_>,
    probe: &Probe,
    deadline: Deadline,
) -> Result<(usize, bool)> {
    // Our own hold is the last, so that the pages are unpinned before the call returns.
    let mut held = ScopeGuard::new_with_data(None, |held: Option<PinnedPages>| {
        if let Some(pages) = held {
            pages.unpin();
        }
    });
    let len = offer(connection, socket, from, probe, &mut held)?;
    if !await_reader(connection, socket, deadline) {
        let mut guard = connection.state.lock();
        let state = &mut *guard;
        if let Some(link) = &mut state.link {
            state.loan.recall(link);
        }
        state.pump(connection);
        drop(guard);
        await_peer(connection, socket, deadline, |state| !state.loan.is_out());
    }
    let mut state = connection.state.lock();
    let (taken, mut region) = (state.loan.taken, state.loan.region.take());
    drop(state);
    if region.as_mut().is_some_and(|region| region.unmap().is_ok()) {
        let mut state = connection.state.lock();
        state.loan.region = region.filter(|_| state.link.is_some());
    }
    let read = taken.saturating_sub(FIRST_BYTES);
    connection.host.stats.add(Counter::BytesLent, read);
    from.advance(taken);
    Ok((taken, taken == len))
}

/// Has the peer read as much of a write as it will. Returns how many bytes that was. The caller is
/// the connection's one writer, and copies the rest.
pub(crate) fn write(
    connection: &Connection,
    socket: &Socket,
    from: &mut IovIterSource<'_>,
    reluctance: &mut Reluctance,
    deadline: Deadline,
) -> usize {
    let mut done = 0;
    while is_large(from.len()) && deadline.is_distant() {
        let mut state = connection.state.lock();
        if state.phase != Phase::Open || state.shut.write || !state.write_turn.begin_long() {
            break;
        }
        let probe = Probe::send(&mut state, connection, done == 0);
        drop(state);
        let lent = lend(connection, socket, from, &probe, deadline);
        let (taken, is_whole) = lent.unwrap_or((0, false));
        done += taken;
        // These are faults of this one buffer. Copying will report them, if they are the program's.
        if lent != Err(EFAULT) && lent != Err(EINVAL) {
            reluctance.learn(is_whole);
        }
        let mut state = connection.state.lock();
        state.write_turn.end_long();
        state.pump(connection);
        if !is_whole {
            break;
        }
    }
    done
}
