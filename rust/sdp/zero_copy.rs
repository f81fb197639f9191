// SPDX-License-Identifier: GPL-2.0

//! Large writes that the peer reads straight from the writer's memory into the reader's.
//!
//! Neither call returns while a device may still touch its memory. If the peer does not let it, the
//! connection is ended, after which the driver gives everything back.

use crate::connection::{Connection, Phase, State};
use crate::counters::{Counter, Stats};
use crate::link::{Link, Payload, Tag};
use crate::reason::Cause;
use crate::settings;
use kernel::iov::{IovIterDest, IovIterSource};
use kernel::page::PAGE_SIZE;
use kernel::prelude::*;
use kernel::sync::MutexGuard;
use kernel::time::Msecs;
use kernel_ext::memory::{Cursor, Either};
use kernel_ext::pinned::PinnedPages;
use kernel_ext::system::Time;
use rdma_ulp::{Access, Direction, Local, Region, Remote, Transfer, HEAD_CAPACITY};
use socket::{events, Patience, Socket, Timeout};
use wire::sdp::frame::{Advert, Message, LONGEST_HEAD};

/// A smaller buffer is not worth pinning.
pub(crate) const LEAST_LEN: usize = 16 << 10;
const MOST_LEN: usize = 1 << 20;
/// The bytes that go with an advert.
const FIRST_BYTES: usize = HEAD_CAPACITY - LONGEST_HEAD;
/// Even a task that has been killed waits so long, to spare a connection that others may share.
const GRACE_MS: Msecs = 1000;
const PATIENCE_MS: Msecs = 29_000;

fn await_peer(connection: &Connection, socket: &Socket, is_done: impl Fn(&State) -> bool) {
    let wait = |patience, mut timeout| {
        socket.wait(patience, &mut timeout, || is_done(&connection.state.lock()))
    };
    let waited = wait(Patience::Uninterruptible, Timeout::after(GRACE_MS))
        .or_else(|_| wait(Patience::Killable, Timeout::after(PATIENCE_MS)));
    if waited.is_err() {
        connection.state.lock().abort(connection, Cause::Stalled);
        let _ = wait(Patience::Uninterruptible, Timeout::ENDLESS);
    }
}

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
    region: Option<Region>,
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
                    room.register(region, Tag::Loan);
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
                    room.invalidate(region, true, Tag::Loan);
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
    pub(crate) fn give_back(&mut self, region: Option<Region>) -> bool {
        self.region = region;
        if self.step == Step::Invalidating {
            self.step = Step::Home;
        }
        !self.is_out()
    }

    pub(crate) fn take_region(&mut self) -> Option<Region> {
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
pub(crate) fn is_large(len: usize) -> bool {
    len >= LEAST_LEN && (1..=len).contains(&settings::ZERO_COPY_THRESHOLD.get())
}

/// Pins the next bytes and hands them to the link. Returns how many.
fn offer(connection: &Connection, from: &mut IovIterSource<'_>) -> Result<usize> {
    let region_pages = |link: &Link| {
        let limits = link.queues.send.device().limits();
        limits.region_pages.min(MOST_LEN / PAGE_SIZE + 1)
    };
    let pages = connection
        .state
        .lock()
        .link
        .as_deref()
        .map_or(0, region_pages);
    let most = pages.saturating_sub(1) * PAGE_SIZE;
    // This can fault for as long as a program likes, so nothing of the device is held yet.
    let memory = PinnedPages::of_source(from, most, &connection.host.reaper)?;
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
        Some(mut region) => region.rotate_key().map(|()| region),
        None => Region::new(&device, pages),
    }?;
    region.bind(memory, len, Access::Read)?;
    let Remote { key, address } = region.remote();
    let mut state = connection.state.lock();
    if state.phase != Phase::Open || state.link.is_none() {
        return Err(EPIPE);
    }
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

/// When a write's `SO_SNDTIMEO` runs out.
#[derive(Clone, Copy)]
pub(crate) struct Deadline(Time, Option<Msecs>);

impl Deadline {
    pub(crate) fn after(timeout: Timeout) -> Self {
        Self(Time::now(), timeout.as_millis())
    }

    fn left(self) -> Msecs {
        let elapsed = Msecs::try_from(self.0.elapsed().as_millis()).unwrap_or(Msecs::MAX);
        self.1
            .map_or(Msecs::MAX, |limit| limit.saturating_sub(elapsed))
    }
}

impl Connection {
    /// Becomes the one writer. One who is lending is told to stop, since that can last for ever.
    #[inline]
    pub(crate) fn lock_writer(&self) -> MutexGuard<'_, Reluctance> {
        self.writer.try_lock().unwrap_or_else(|| {
            let mut state = self.state.lock();
            state.waiting_writers += 1;
            state.wake(events::PRIVATE);
            drop(state);
            let writer = self.writer.lock();
            self.state.lock().waiting_writers -= 1;
            writer
        })
    }
}

impl State {
    /// Has what the peer offers sent as data.
    pub(crate) fn decline_offer(&mut self, connection: &Connection) {
        self.link
            .iter_mut()
            .for_each(|link| link.talk.sink.decline());
        self.pump(connection);
    }
}

/// Sleeps while the peer keeps reading, and nobody else wants to write. Returns whether the loan
/// has ended by itself, with time left for another.
fn await_reader(connection: &Connection, socket: &Socket, deadline: Deadline) -> bool {
    let mut before = 0;
    loop {
        let wait = (settings::ZERO_COPY_WAIT_MS.get() as Msecs).min(deadline.left());
        let waited = socket.wait(Patience::Interruptible, &mut Timeout::after(wait), || {
            let state = connection.state.lock();
            !state.loan.is_out() || state.waiting_writers != 0
        });
        let state = connection.state.lock();
        if state.waiting_writers != 0 || deadline.left() == 0 {
            return false;
        }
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

/// Has the peer read the next bytes of a write. Returns how many it took, and whether more should
/// be lent. The caller is the connection's one writer.
pub(crate) fn lend(
    connection: &Connection,
    socket: &Socket,
    from: &mut IovIterSource<'_>,
    reluctance: &mut Reluctance,
    deadline: Deadline,
) -> (usize, bool) {
    // Copying will find the same fault, if it is the program's.
    let Ok(len) = offer(connection, from) else {
        return (0, false);
    };
    if !await_reader(connection, socket, deadline) {
        let mut guard = connection.state.lock();
        let state = &mut *guard;
        if let Some(link) = &mut state.link {
            state.loan.recall(link);
        }
        state.pump(connection);
        drop(guard);
        await_peer(connection, socket, |state| !state.loan.is_out());
    }
    let mut state = connection.state.lock();
    let (taken, mut region) = (state.loan.taken, state.loan.region.take());
    drop(state);
    if region
        .as_mut()
        .is_some_and(|region| region.unbind().is_ok())
    {
        let mut state = connection.state.lock();
        state.loan.region = region.filter(|_| state.link.is_some());
    }
    let read = taken.saturating_sub(FIRST_BYTES);
    connection.host.stats.add(Counter::BytesLent, read);
    reluctance.learn(taken == len);
    from.advance(taken);
    let is_alone = connection.state.lock().waiting_writers == 0;
    (taken, taken == len && is_alone && deadline.left() != 0)
}

/// A read of the peer's memory into a reader's.
pub(crate) enum Fetch {
    Idle,
    Wanted(Transfer<Payload>),
    Underway,
    Succeeded,
}

impl Fetch {
    /// Stages it, if it waits for that. The queue has room.
    #[inline]
    pub(crate) fn stage(&mut self, link: &mut Link) -> bool {
        if !matches!(self, Self::Wanted(_)) {
            return false;
        }
        let wanted = core::mem::replace(self, Self::Underway);
        if let (Self::Wanted(transfer), Some(room)) = (wanted, link.queues.send.room()) {
            room.transfer(transfer, Some(Tag::Fetch));
        }
        true
    }

    pub(crate) fn finish(&mut self) {
        *self = Self::Succeeded;
    }

    /// Ends it, once its link is gone.
    pub(crate) fn write_off(&mut self) {
        if !matches!(self, Self::Succeeded) {
            *self = Self::Idle;
        }
    }
}

/// Reads what the peer offers into `to`. Returns how many bytes, or 0 if they will come as data or
/// not at all. The caller is the connection's one reader.
pub(crate) fn fetch(connection: &Connection, socket: &Socket, to: &mut IovIterDest<'_>) -> usize {
    let offered = |state: &State| state.link.as_ref()?.talk.sink.offered();
    let most = offered(&connection.state.lock()).map_or(0, |rest| MOST_LEN.min(rest.len as usize));
    // Our own hold is the last, so that the pages are unpinned before the call returns.
    let memory = PinnedPages::of_dest(to, most, &connection.host.reaper);
    let mut state = connection.state.lock();
    // While the pages were being pinned, data or another advert may have taken that one's place.
    let is_next = state.has_offer() && state.inbox.unread() == 0;
    let Some(link) = state.link.as_mut().filter(|_| is_next) else {
        return 0;
    };
    let begun = memory.as_ref().ok().and_then(|memory| {
        Some((
            link.talk.sink.begin_read(memory.bytes() as u32)?,
            memory.clone(),
        ))
    });
    let Some((Advert { len, key, address }, pages)) = begun else {
        state.decline_offer(connection);
        return 0;
    };
    let len = len as usize;
    state.fetch = Fetch::Wanted(Transfer {
        direction: Direction::Read,
        local: Local::Memory(Either::Right(pages)),
        remote: Remote { key, address },
        len,
    });
    state.pump(connection);
    drop(state);
    await_peer(connection, socket, |state| {
        matches!(state.fetch, Fetch::Idle | Fetch::Succeeded)
    });
    match core::mem::replace(&mut connection.state.lock().fetch, Fetch::Idle) {
        Fetch::Succeeded => {}
        _ => return 0,
    }
    connection.host.stats.add(Counter::BytesFetched, len);
    to.advance(len);
    len
}
