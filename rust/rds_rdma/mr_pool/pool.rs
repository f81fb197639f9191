// SPDX-License-Identifier: GPL-2.0

//! Moves the MRs of one device between the places that the parent module lists.
//!
//! Three kinds of caller meet here, under one spinlock:
//!
//! - Users' tasks register, free and flush. They may sleep on the wait queues.
//! - Senders take queued WRs and return them on completion. They hold their own spinlock, so the
//!   pool holds no lock when it has them post.
//! - The flush work does what must sleep and has no task to do it: it unpins and deregisters.
//!
//! When a QP closes, its posted WRs come back flushed, and the flush work hands the queued ones to
//! another QP. If there is none, it deregisters their MRs, which also ends an rkey. So no task
//! waits for a connection to come up.

use super::bucket::{Bucket, Grant};
use super::mr::{MrId, PoolMr, WrKind};
use super::quota::QuotaNode;
use super::size_class::{PerClass, PoolStat, SizeClass};
use super::table::{MrTable, Reservation};
use super::wr::{MrWr, PostedMrWr};
use crate::counters::Stats;
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Full, Relaxed, Release};
use kernel::sync::{new_mutex, Arc, Mutex};
use kernel::time::{msecs_to_jiffies, Msecs};
use kernel_ext::fifo::{Fifo, Node};
use kernel_ext::job::{Context, Job, Trigger};
use kernel_ext::lock::BhLock;
use kernel_ext::once::{Flag, Once};
use kernel_ext::user::User;
use kernel_ext::wait_queue::WaitQueue;
use kernel_ext::{new_bh_lock, new_job, new_wait_queue};
use rdma_ulp::{Access, Device, FastRegMr, Lkey, OdpMr, WcStatus};
use rds::{ConnectionInfo, MrPages, OdpRange, PathId, Rkey, RkeySet};
use rds_proto::inv_holders::InvHolders;

/// Pages are unpinned this long after their LOCAL_INV, unless a user's call does it first.
const FLUSH_DELAY_MS: Msecs = 10;
/// How long a user waits for a freed MR of an empty pool, before the answer is `EAGAIN`.
const POOL_WAIT_MS: Msecs = 100;
/// How long a user waits for a LOCAL_INV. The watchdog closes a stalled QP well within this time.
const INVALIDATE_WAIT_MS: Msecs = 20_000;

/// Tasks that wait for a REG_MR are spread over so many queues, so that one completion wakes few.
const REG_WAIT_QUEUES: usize = 64;

/// The send queues of a device. Only `any_ready` and `request_completion` may be called under the
/// pool's spinlock.
pub(crate) trait Senders: Send + Sync {
    /// Whether one of them can post.
    fn any_ready(&self) -> bool;

    /// Has one of them, `preferred` if it can, take WRs from [`MrPool::next_wr`] and post them.
    /// Returns `false` if none can.
    fn post_wrs(&self, preferred: Option<PathId>) -> bool;

    /// Has those that waited for a deferred REG_MR go on.
    fn resume(&self);

    /// Has one ask for a completion, if it holds an unsignaled LOCAL_INV.
    fn request_completion(&self, sender: PathId);

    /// Whether the calling task is in the send loop of one of them.
    fn is_caller_sending(&self) -> bool;
}

struct State {
    /// `None` once its removal has begun.
    device: Option<Device>,
    buckets: PerClass<Bucket>,
    table: MrTable,
    /// MRs whose WR no sender has taken yet.
    wr_queue: Fifo<PoolMr>,
    drop_list: Fifo<PoolMr>,
    inv_holders: InvHolders<PathId>,
    /// How often the last deferred REG_MR has ended without the senders having been told.
    owed_resumes: usize,
}

#[pin_data]
pub(crate) struct MrPool {
    #[pin]
    state: BhLock<State>,
    /// Woken when an MR becomes invalid or free.
    #[pin]
    changed: WaitQueue,
    /// Woken when a REG_MR has ended: see [`MrPool::reg_wait_queue`].
    #[pin]
    registered: [WaitQueue; REG_WAIT_QUEUES],
    /// Held from taking an MR off a dirty list or the drop list until its pages are unpinned. So one
    /// who finds a list empty under this lock knows that all its MRs have been dealt with.
    #[pin]
    reclaim_lock: Mutex<()>,
    /// One flush at a time, since there are only two epochs.
    #[pin]
    flush_lock: Mutex<()>,
    /// Whether `wr_queue` may hold anything. Senders read this and the next two without the lock.
    has_wrs: Flag,
    deferred_regs: Atomic<usize>,
    /// Tasks in [`MrPool::wait_for`].
    waiters: Atomic<usize>,
    flush_work: Arc<Trigger>,
    senders: Arc<dyn Senders>,
    stats: Arc<Stats>,
}

// The life of the pool.
impl MrPool {
    /// Makes an empty pool, and its flush work.
    pub(crate) fn new(
        device: &Device,
        senders: Arc<dyn Senders>,
        stats: Arc<Stats>,
    ) -> Result<(Arc<Self>, Job)> {
        let mut job = new_job!(Context::Background, c"rds_rdma::mr_flush")?;
        let flush_work = job.trigger().clone();
        let state = State {
            device: Some(device.clone()),
            buckets: PerClass::new(|class| Bucket::new(class, device.attr())),
            table: MrTable::new(),
            wr_queue: Fifo::new(),
            drop_list: Fifo::new(),
            inv_holders: InvHolders::default(),
            owed_resumes: 0,
        };
        let pool = pin_init!(Self {
            state <- new_bh_lock!(state, c"rds_rdma::mr_pool"),
            changed <- new_wait_queue!(c"rds_rdma::mr_changed"),
            registered <- pin_init::pin_init_array_from_fn(|_| {
                new_wait_queue!(c"rds_rdma::mr_registered")
            }),
            reclaim_lock <- new_mutex!(()),
            flush_lock <- new_mutex!(()),
            has_wrs: Flag::new(false),
            deferred_regs: Atomic::new(0),
            waiters: Atomic::new(0),
            flush_work,
            senders,
            stats,
        });
        let pool = Arc::pin_init(pool, GFP_KERNEL)?;
        let flushed = pool.clone();
        job.start(move |_| flushed.run_flush_work())?;
        Ok((pool, job))
    }

    /// Refuses all later registrations, for a device that is being removed.
    pub(crate) fn begin_removal(&self) {
        self.state.lock().device = None;
    }

    /// Stops the flush work, and deregisters every MR that is not in a send queue. It sleeps.
    pub(crate) fn finish_removal(&self, flush_work: Job) {
        drop(flush_work);
        let mut guard = self.state.lock();
        let state = &mut *guard;
        state.table.revoke_all(&mut state.drop_list);
        for class in SizeClass::ALL {
            while let Some(mr) = state.buckets.of(class).pop_free() {
                state.drop_list.push(mr);
            }
        }
        self.drop_queued_wrs(state);
        drop(guard);
        self.reclaim();
    }

    /// The fields of `struct rds_info_rdma_connection` that describe the pool.
    pub(crate) fn info(&self) -> ConnectionInfo {
        let mut state = self.state.lock();
        let large = state.buckets.of(SizeClass::Large);
        ConnectionInfo {
            rdma_mr_max: large.max_mrs() as u32,
            rdma_mr_size: large.max_pages() as u32,
            ..ConnectionInfo::default()
        }
    }

    /// `None` once its removal has begun.
    pub(crate) fn device(&self) -> Option<Device> {
        self.state.lock().device.clone()
    }

    /// For each class its name, the MRs that users hold, and the most that there may be.
    pub(crate) fn usage(&self) -> [(&'static str, usize, usize); 2] {
        let mut state = self.state.lock();
        SizeClass::ALL.map(|class| {
            let bucket = state.buckets.of(class);
            (class.name(), bucket.quota().total(), bucket.max_mrs())
        })
    }

    fn count(&self, class: SizeClass, stat: PoolStat) {
        self.stats.count(class.counter(stat));
    }

    #[expect(clippy::indexing_slicing, reason = "a remainder is in bounds")]
    fn reg_wait_queue(&self, id: MrId) -> &WaitQueue {
        &self.registered[id as usize % REG_WAIT_QUEUES]
    }

    /// A waiter counts itself under the lock that gives `_state`, so none is missed.
    fn wake_waiters(&self, _state: &State) {
        if self.has_waiters() {
            self.changed.wake_all();
        }
    }
}

// What senders call. None of it sleeps.
impl MrPool {
    #[inline]
    pub(crate) fn has_wrs(&self) -> bool {
        self.has_wrs.read_once()
    }

    /// Whether a user has an rkey that is not valid yet. No message may be sent meanwhile, since
    /// any payload may carry that rkey.
    #[inline]
    pub(crate) fn has_deferred_regs(&self) -> bool {
        self.deferred_regs.load_acquire() != 0
    }

    /// Whether a task may be waiting for a LOCAL_INV, which then needs a completion.
    pub(crate) fn has_waiters(&self) -> bool {
        self.waiters.load(Relaxed) != 0
    }

    /// Whether the flush work is about to call [`Senders::resume`].
    pub(crate) fn owes_resume(&self) -> bool {
        self.state.lock().owed_resumes != 0
    }

    pub(crate) fn next_wr(&self, sender: PathId) -> Option<MrWr> {
        let mut state = self.state.lock();
        let next = state.wr_queue.pop();
        self.has_wrs.write_once(!state.wr_queue.is_empty());
        let mut owner = next?;
        match owner.take() {
            Some(mr) => {
                if owner.wr_kind() == WrKind::UnsignaledLocalInv && !state.inv_holders.add(sender) {
                    owner.set_wr_kind(WrKind::LocalInv);
                }
                Some(MrWr::new(mr, owner))
            }
            None => {
                self.end_deferral(&mut state, &owner);
                self.drop_soon(&mut state, owner);
                None
            }
        }
    }

    /// Takes back a WR, with the MR and the status of its completion.
    pub(crate) fn complete_wr(
        &self,
        sender: PathId,
        wr: PostedMrWr,
        mr: Option<FastRegMr>,
        status: WcStatus,
    ) {
        let mut owner = wr.into_mr();
        let has_mr = owner.put_back(mr);
        let mut guard = self.state.lock();
        let state = &mut *guard;
        if owner.wr_kind() == WrKind::UnsignaledLocalInv {
            state.inv_holders.remove(sender);
        }
        if has_mr && Self::is_still_deferred(state, &owner) && owner.may_repeat(status) {
            self.queue_wr(state, owner, WrKind::DeferredReg);
            self.flush_work.schedule_now();
            return;
        }
        // Before the senders go on, and with them the rkey.
        if has_mr && owner.wr_kind() == WrKind::DeferredReg && state.table.needs_sync(owner.id()) {
            owner.sync(false);
        }
        self.end_deferral(state, &owner);
        if owner.wr_kind() == WrKind::Reg {
            self.reg_wait_queue(owner.id()).wake_all();
        }
        if state.device.is_none() {
            // The flush work may have stopped. Dropping the MR leaves it to a worker of the layer,
            // for which the device's removal waits.
            state.table.remove(owner.id());
        } else if !has_mr || status != WcStatus::Success {
            self.drop_soon(state, owner);
        } else if matches!(owner.wr_kind(), WrKind::Reg | WrKind::DeferredReg) {
            if let Err(freed) = state.table.set_valid(owner) {
                // The sender that calls us takes this WR next, unless its QP is being closed.
                self.queue_wr(state, freed, WrKind::LocalInv);
                self.flush_work.schedule_now();
            }
        } else {
            state.table.remove(owner.id());
            state.buckets.of(owner.class()).push_dirty(owner);
            self.flush_work.schedule_after(FLUSH_DELAY_MS);
        }
        self.wake_waiters(state);
    }

    /// Finds another sender for the queued WRs, after one has left [`Senders`].
    pub(crate) fn sender_left(&self) {
        self.flush_work.schedule_now();
    }

    fn queue_wr(&self, state: &mut State, mut mr: Node<PoolMr>, kind: WrKind) {
        mr.set_wr_kind(kind);
        state.wr_queue.push(mr);
        self.has_wrs.write_once(true);
    }

    fn drop_soon(&self, state: &mut State, mr: Node<PoolMr>) {
        state.drop_list.push(mr);
        self.flush_work.schedule_now();
    }

    /// Whether `mr` has a deferred REG_MR that is worth keeping for the next QP.
    fn is_still_deferred(state: &State, mr: &PoolMr) -> bool {
        mr.wr_kind() == WrKind::DeferredReg
            && state.table.is_in_use(mr.id())
            && state.device.is_some()
    }

    /// If `mr` had a deferred REG_MR, notes that it no longer holds the senders back.
    fn end_deferral(&self, state: &mut State, mr: &PoolMr) {
        if mr.wr_kind() == WrKind::DeferredReg && self.deferred_regs.fetch_sub(1, Release) == 1 {
            state.owed_resumes += 1;
            self.flush_work.schedule_now();
        }
    }
}

// Registering. All of it sleeps, but for `uncharge`.
impl MrPool {
    /// Counts an MR against the calling user's share.
    pub(super) fn charge(&self, class: SizeClass) -> Result<User> {
        let user = User::current();
        let mut state = self.state.lock();
        let mut node = None;
        if state.buckets.of(class).quota().needs_node(user) {
            drop(state);
            node = Some(QuotaNode::new(GFP_KERNEL)?);
            state = self.state.lock();
        }
        let charged = state.buckets.of(class).charge(user, node);
        charged.inspect_err(|_| self.count(class, PoolStat::Depleted))?;
        Ok(user)
    }

    pub(super) fn uncharge(&self, class: SizeClass, user: User) {
        self.state.lock().buckets.of(class).quota().uncharge(user);
    }

    /// One attempt to register `pages`. `None` asks for another.
    pub(super) fn try_register(
        &self,
        pages: &MrPages,
        preferred: Option<PathId>,
        rkeys: &RkeySet,
    ) -> Result<Option<(MrId, Rkey)>> {
        let class = SizeClass::of(pages.bytes());
        let spare = self.state.lock().table.take_spare();
        let reservation = spare.map_or_else(Reservation::new, Ok)?;
        let (mut mr, rkey) = self.get_mr_with_rkey(class, pages.pages(), rkeys)?;
        if let Err(error) = mr.map(pages) {
            self.destroy(mr);
            return Err(error);
        }
        let mut state = self.state.lock();
        let is_deferred = !self.senders.any_ready();
        // A flushed REG_MR can be repeated only with the MR's first rkey: see `FastRegMr::inc_rkey`.
        if state.device.is_none() || (is_deferred && !mr.has_first_rkey()) {
            drop(state);
            self.destroy(mr);
            return Ok(None);
        }
        let id = state.table.insert_pending(reservation);
        mr.set_id(id);
        if is_deferred {
            self.deferred_regs.add(1, Relaxed);
            self.queue_wr(&mut state, mr, WrKind::DeferredReg);
            drop(state);
            // A sender that has become ready since the check may have looked before the WR was
            // queued. Any later one will see it.
            self.senders.post_wrs(preferred);
        } else {
            self.queue_wr(&mut state, mr, WrKind::Reg);
            drop(state);
            self.post_wrs(preferred);
            if !self.wait_until_registered(id) {
                return Ok(None);
            }
        }
        self.count(class, PoolStat::Used);
        Ok(Some((id, rkey)))
    }

    /// One attempt to register `range` for on-demand paging. `None` asks for another.
    pub(super) fn try_register_odp(
        &self,
        range: &OdpRange,
        rkeys: &RkeySet,
    ) -> Result<Option<(MrId, Rkey, Lkey)>> {
        let reservation = Reservation::new()?;
        let device = self.state.lock().device.clone().ok_or(ENODEV)?;
        let mr = if range.for_peer {
            OdpMr::new(&device, range.start, range.len, 0, Access::ReadWrite)?
        } else {
            OdpMr::new(&device, range.start, range.len, range.start, Access::Local)?
        };
        let Some(rkey) = rkeys.claim(mr.rkey())? else {
            return Ok(None);
        };
        let lkey = mr.lkey();
        let mut state = self.state.lock();
        if state.device.is_none() {
            return Err(ENODEV);
        }
        Ok(Some((state.table.insert_odp(reservation, mr), rkey, lkey)))
    }

    /// Returns whether the rkey is valid. The watchdog closes a QP that does not complete the WR.
    fn wait_until_registered(&self, id: MrId) -> bool {
        let mut state = self.state.lock();
        while state.table.valid_mr(id).is_none() {
            if !state.table.contains(id) {
                return false;
            }
            self.reg_wait_queue(id).wait(state, WaitQueue::FOREVER);
            state = self.state.lock();
        }
        true
    }

    /// A clean MR for `pages` pages, with an rkey that the core does not hold.
    ///
    /// Two like devices give the same rkeys. An MR that can have no other is kept until one has been
    /// found, since its driver could give the same rkey to the next.
    fn get_mr_with_rkey(
        &self,
        class: SizeClass,
        pages: usize,
        rkeys: &RkeySet,
    ) -> Result<(Node<PoolMr>, Rkey)> {
        let mut unfit = Fifo::new();
        let mut find = || loop {
            let mut mr = self.get_mr(class, pages)?;
            match mr.claim_rkey(rkeys, || self.senders.any_ready()) {
                Ok(Some(rkey)) => return Ok((mr, rkey)),
                failed => {
                    unfit.push(mr);
                    failed?;
                }
            }
        };
        let found = find();
        while let Some(mr) = unfit.pop() {
            self.destroy(mr);
        }
        found
    }

    /// A clean MR for `pages` pages.
    fn get_mr(&self, class: SizeClass, pages: usize) -> Result<Node<PoolMr>> {
        loop {
            if let Some(mr) = self.try_get_mr(class, pages)? {
                return Ok(mr);
            }
            self.clean_one(class);
        }
    }

    /// Returns `None` if a dirty MR must be cleaned first.
    fn try_get_mr(&self, class: SizeClass, pages: usize) -> Result<Option<Node<PoolMr>>> {
        let mut has_waited = false;
        let granted = self.wait_for(POOL_WAIT_MS, |state| {
            let Some(device) = &state.device else {
                return Some(Err(ENODEV));
            };
            let bucket = state.buckets.of(class);
            if bucket.max_pages() == 0 {
                return Some(Err(EOPNOTSUPP));
            }
            if pages > bucket.max_pages() {
                return Some(Err(EMSGSIZE));
            }
            // With no sender the REG_MR will be deferred, and that needs a new MR.
            match bucket.grant(self.senders.any_ready()) {
                Some(grant) => Some(Ok((grant, device.clone(), bucket.max_pages()))),
                None if state.table.has_freed_of(class) => {
                    has_waited = true;
                    None
                }
                None => Some(Err(EAGAIN)),
            }
        });
        if has_waited {
            self.count(class, PoolStat::Wait);
        }
        match granted.unwrap_or(Err(EAGAIN)) {
            Ok((Grant::Reuse(mr), ..)) => {
                self.count(class, PoolStat::Reused);
                Ok(Some(mr))
            }
            Ok((Grant::CleanFirst, ..)) => Ok(None),
            Ok((Grant::Allocate { replaces }, device, max_pages)) => {
                if let Some(old) = replaces {
                    self.destroy(old);
                }
                let allocated = PoolMr::new(&device, class, max_pages);
                match allocated {
                    Ok(_) => self.count(class, PoolStat::Alloc),
                    Err(_) => self.state.lock().buckets.of(class).forget_one(),
                }
                allocated.map(Some)
            }
            Err(error) => {
                if error == EAGAIN {
                    self.count(class, PoolStat::Depleted);
                }
                Err(error)
            }
        }
    }
}

// Using and freeing a registration.
impl MrPool {
    pub(super) fn sync(&self, id: MrId, for_cpu: bool) {
        let table = &mut self.state.lock().table;
        match table.valid_mr(id) {
            Some(mr) => mr.sync(for_cpu),
            // No peer has written yet.
            None if for_cpu => {}
            None => table.set_needs_sync(id),
        }
    }

    /// Queues a LOCAL_INV of `kind`. It does not post it, since the caller may hold a sender's lock.
    pub(super) fn free(&self, id: MrId, class: SizeClass, kind: WrKind) {
        let mut state = self.state.lock();
        if let Some(mr) = state.table.set_freed(id, class) {
            // If the kernel has freed it, the user may be starting to write just now.
            if kind == WrKind::LocalInv {
                mr.sync_last_time();
            }
            self.queue_wr(&mut state, mr, kind);
        }
        self.flush_work.schedule_after(FLUSH_DELAY_MS);
    }

    pub(super) fn remove_odp(&self, id: MrId) -> Option<OdpMr> {
        self.state.lock().table.remove_odp(id)
    }

    /// Has the queued WRs posted, or with no sender dropped. It may sleep.
    pub(super) fn post_wrs(&self, preferred: Option<PathId>) {
        if !self.senders.post_wrs(preferred) {
            self.flush_work.schedule_now();
        }
    }

    /// A task that is sending must not wait for a WR: if the QP stalled, closing it would wait for
    /// that task.
    pub(super) fn is_caller_sending(&self) -> bool {
        self.senders.is_caller_sending()
    }

    /// Sleeps until the rkey of a freed registration is invalid, and unpins its pages.
    pub(super) fn wait_until_unmapped(&self, id: MrId) {
        self.wait_until(INVALIDATE_WAIT_MS, |state| !state.table.contains(id));
        self.reclaim();
    }

    /// Waits for the rkeys of all that has been freed to be invalid, and unpins their pages.
    pub(crate) fn flush(&self) {
        let _flushing = self.flush_lock.lock();
        let epoch = self.state.lock().table.end_epoch();
        self.wait_until(INVALIDATE_WAIT_MS, |state| !state.table.has_freed_in(epoch));
        self.reclaim();
        for class in SizeClass::ALL {
            self.count(class, PoolStat::Flush);
        }
    }

    fn wait_until(&self, limit_ms: Msecs, is_done: impl Fn(&mut State) -> bool) {
        self.wait_for(limit_ms, |state| is_done(state).then_some(()));
    }

    /// Sleeps until `check` gives a result, or for `limit_ms`. A signal does not end the wait.
    fn wait_for<R>(
        &self,
        limit_ms: Msecs,
        mut check: impl FnMut(&mut State) -> Option<R>,
    ) -> Option<R> {
        let mut state = self.state.lock();
        if let Some(result) = check(&mut state) {
            return Some(result);
        }
        // A sender that posts an unsignaled LOCAL_INV sets its flag and then calls `has_waiters`.
        // Both sides are fully ordered, so it sees this waiter or `request_completion` sees it.
        self.waiters.fetch_add(1, Full);
        if self.has_wrs() {
            self.flush_work.schedule_now();
        }
        for sender in state.inv_holders.iter() {
            self.senders.request_completion(sender);
        }
        let mut left = msecs_to_jiffies(limit_ms);
        let mut result = None;
        while result.is_none() && left != 0 {
            left = self.changed.wait(state, left);
            state = self.state.lock();
            result = check(&mut state);
        }
        self.waiters.fetch_sub(1, Relaxed);
        result
    }
}

// The flush work. All of it sleeps.
impl MrPool {
    fn run_flush_work(&self) {
        self.reclaim();
        if self.has_wrs() && self.senders.any_ready() {
            self.post_wrs(None);
        }
        let owed = self.state.lock().owed_resumes;
        if owed != 0 {
            self.senders.resume();
            self.state.lock().owed_resumes -= owed;
        }
    }

    /// Empties the drop list and the dirty lists.
    fn reclaim(&self) {
        while self.drop_one() {}
        for class in SizeClass::ALL {
            while self.clean_one(class) {}
        }
    }

    /// Returns `false` if the drop list is empty.
    fn drop_one(&self) -> bool {
        let _reclaiming = self.reclaim_lock.lock();
        self.next_to_drop().map(|mr| self.destroy(mr)).is_some()
    }

    /// Returns `false` if the dirty list is empty.
    fn clean_one(&self, class: SizeClass) -> bool {
        let _reclaiming = self.reclaim_lock.lock();
        self.next_dirty(class).map(|mr| self.clean(mr)).is_some()
    }

    fn next_to_drop(&self) -> Option<Node<PoolMr>> {
        let mut state = self.state.lock();
        if state.drop_list.is_empty() && self.has_wrs() && !self.senders.any_ready() {
            self.drop_queued_wrs(&mut state);
        }
        state.drop_list.pop()
    }

    fn next_dirty(&self, class: SizeClass) -> Option<Node<PoolMr>> {
        self.state.lock().buckets.of(class).pop_dirty()
    }

    /// No QP is up: keeps the deferred REG_MRs, and moves the other queued MRs to the drop list.
    fn drop_queued_wrs(&self, state: &mut State) {
        let mut queued = core::mem::take(&mut state.wr_queue);
        while let Some(mr) = queued.pop() {
            if Self::is_still_deferred(state, &mr) {
                state.wr_queue.push(mr);
            } else {
                self.end_deferral(state, &mr);
                state.drop_list.push(mr);
            }
        }
    }

    /// Unpins a dirty MR, and keeps it for reuse if it is wanted.
    fn clean(&self, mut mr: Node<PoolMr>) {
        let class = mr.class();
        let is_clean = !kernel::warn_on!(mr.unmap().is_err());
        let mut state = self.state.lock();
        if is_clean && state.device.is_some() && state.buckets.of(class).wants_clean() {
            state.buckets.of(class).push_clean(mr);
            self.wake_waiters(&state);
        } else {
            drop(state);
            self.destroy(mr);
            state = self.state.lock();
        }
        state.buckets.of(class).end_cleaning();
    }

    fn destroy(&self, mr: Node<PoolMr>) {
        let id = mr.id();
        let class = mr.class();
        mr.into_inner().deregister();
        self.count(class, PoolStat::Free);
        let mut state = self.state.lock();
        state.table.remove(id);
        state.buckets.of(class).forget_one();
        self.reg_wait_queue(id).wake_all();
        self.wake_waiters(&state);
    }
}
