// SPDX-License-Identifier: GPL-2.0

//! The limits on connections and on their memory: the host's, each user's and each cgroup's.
//!
//! A connection reserves memory before it holds it. What it reserves at the start is enough to keep
//! it moving, so it waits only for its own data to leave, and never for another connection.

use crate::settings;
use kernel::page::PAGE_SIZE;
use kernel::prelude::*;
use kernel::rbtree::{RBTree, RBTreeNodeReservation};
use kernel::sync::Arc;
use kernel_ext::lock::BhLock;
use kernel_ext::new_bh_lock;
use sdp_proto::io::Purpose;
use socket::Account;

/// What a connection takes beside its buffers: its QP, its CQs and our own state. A device's queues
/// cannot be measured from here, so this is what they come to on rxe.
const CONNECTION_BYTES: usize = 128 << 10;
/// What each direction has reserved at least.
pub(crate) const MIN_RESERVED: usize = (32usize << 10).next_multiple_of(PAGE_SIZE);
/// A reservation grows by at least this, so that few writes or frames take the budget's lock.
const MIN_STEP: usize = 32 << 10;

#[derive(Clone, Copy)]
pub(crate) enum Direction {
    Send,
    Receive,
}

#[derive(Clone, Copy, Default)]
struct Usage {
    connections: usize,
    send: usize,
    receive: usize,
}

impl Usage {
    fn of(direction: Direction, bytes: usize) -> Self {
        let mut usage = Self::default();
        match direction {
            Direction::Send => usage.send = bytes,
            Direction::Receive => usage.receive = bytes,
        }
        usage
    }

    fn bytes(self) -> usize {
        self.connections * CONNECTION_BYTES + self.send + self.receive
    }

    fn plus(self, other: Self) -> Self {
        Self {
            connections: self.connections + other.connections,
            send: self.send + other.send,
            receive: self.receive + other.receive,
        }
    }

    fn minus(self, other: Self) -> Self {
        Self {
            connections: self.connections - other.connections,
            send: self.send - other.send,
            receive: self.receive - other.receive,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Holder {
    User(u32),
    Cgroup(u64),
}

fn holders_of(account: &Account) -> [Holder; 2] {
    [
        Holder::User(account.user().id()),
        Holder::Cgroup(account.cgroup()),
    ]
}

struct Totals {
    host: Usage,
    /// Each user and each cgroup that has a connection.
    holders: RBTree<Holder, Usage>,
}

impl Totals {
    fn allows(&self, account: &Account, more: Usage, purpose: Purpose) -> bool {
        let [user, cgroup] = holders_of(account)
            .map(|holder| self.holders.get(&holder).copied().unwrap_or_default())
            .map(|usage| usage.plus(more));
        let host = self.host.plus(more);
        let fits = |part: fn(Usage) -> usize, limit: usize| {
            part(more) == 0 || account.user().may_hold(part(user), part(host), limit)
        };
        let memory = settings::MAX_MEMORY.get();
        let cgroup_limit = account.limit();
        // What is only for speed leaves a quarter of each limit for progress. The last quarter of
        // a cgroup's memory is for its programs.
        let (memory, cgroup_limit) = match purpose {
            Purpose::Progress => (memory, cgroup_limit / 4 * 3),
            Purpose::Speed => (memory / 4 * 3, cgroup_limit / 2),
        };
        fits(|usage| usage.connections, settings::MAX_CONNECTIONS.get())
            && fits(|usage| usage.send, memory)
            && fits(|usage| usage.receive, memory)
            && cgroup.bytes() <= cgroup_limit
    }

    fn replace(&mut self, account: &Account, old: Usage, new: Usage) {
        self.host = self.host.plus(new).minus(old);
        for holder in holders_of(account) {
            let is_unused = self.holders.get_mut(&holder).is_some_and(|usage| {
                *usage = usage.plus(new).minus(old);
                usage.connections == 0
            });
            if is_unused {
                self.holders.remove(&holder);
            }
        }
    }
}

#[pin_data]
pub(crate) struct Budget {
    #[pin]
    totals: BhLock<Totals>,
}

impl Budget {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let totals = Totals {
            host: Usage::default(),
            holders: RBTree::new(),
        };
        let budget = pin_init!(Self {
            totals <- new_bh_lock!(totals, c"sdp::budget"),
        });
        Arc::pin_init(budget, GFP_KERNEL)
    }

    /// The name of each of the host's limits, how much of it is used, and its value.
    pub(crate) fn limits(&self) -> [(&'static str, usize, usize); 3] {
        let host = self.totals.lock().host;
        let memory = settings::MAX_MEMORY.get();
        let connections = settings::MAX_CONNECTIONS.get();
        [
            ("connections", host.connections, connections),
            ("send_memory", host.send, memory),
            ("recv_memory", host.receive, memory),
        ]
    }
}

/// Tree nodes for a user and a cgroup, allocated ahead because the totals are under a spinlock.
pub(crate) struct TreeNodes([RBTreeNodeReservation<Holder, Usage>; 2]);

impl TreeNodes {
    pub(crate) fn new() -> Result<Self> {
        let entry = || RBTreeNodeReservation::new(GFP_KERNEL);
        Ok(Self([entry()?, entry()?]))
    }
}

/// One connection, and the memory that it has reserved. No method sleeps.
pub(crate) struct Charge {
    budget: Arc<Budget>,
    account: Account,
    usage: Usage,
}

impl Charge {
    /// It fails with `ENOBUFS` past a limit.
    pub(crate) fn new(budget: &Arc<Budget>, account: Account, nodes: TreeNodes) -> Result<Self> {
        let usage = Usage {
            connections: 1,
            send: MIN_RESERVED,
            receive: MIN_RESERVED,
        };
        let mut totals = budget.totals.lock();
        if !totals.allows(&account, usage, Purpose::Progress) {
            return Err(ENOBUFS);
        }
        Self::enter(budget, &mut totals, account, usage, nodes)
    }

    fn enter(
        budget: &Arc<Budget>,
        totals: &mut Totals,
        mut account: Account,
        usage: Usage,
        nodes: TreeNodes,
    ) -> Result<Self> {
        account.set_charged(usage.bytes())?;
        for (holder, entry) in holders_of(&account).into_iter().zip(nodes.0) {
            if totals.holders.get(&holder).is_none() {
                let node = entry.into_node(holder, Usage::default());
                totals.holders.insert(node);
            }
        }
        totals.replace(&account, Usage::default(), usage);
        Ok(Self {
            budget: budget.clone(),
            account,
            usage,
        })
    }

    /// Has another account pay for what is reserved, whatever its limits.
    pub(crate) fn transfer(&mut self, account: Account, nodes: TreeNodes) -> Result {
        let mut totals = self.budget.totals.lock();
        let moved = Self::enter(&self.budget, &mut totals, account, self.usage, nodes);
        drop(totals);
        *self = moved?;
        Ok(())
    }

    #[inline]
    pub(crate) fn reserved(&self, direction: Direction) -> usize {
        match direction {
            Direction::Send => self.usage.send,
            Direction::Receive => self.usage.receive,
        }
    }

    /// Reserves more, if fewer than `bytes` are reserved. Returns whether it now has that many.
    #[inline]
    pub(crate) fn reserve(&mut self, direction: Direction, bytes: usize, purpose: Purpose) -> bool {
        bytes <= self.reserved(direction) || self.grow(direction, bytes, purpose)
    }

    #[cold]
    fn grow(&mut self, direction: Direction, bytes: usize, purpose: Purpose) -> bool {
        if purpose == Purpose::Speed && self.account.is_under_pressure() {
            return false;
        }
        let reserved = self.reserved(direction);
        let step = match purpose {
            Purpose::Progress => bytes - reserved,
            Purpose::Speed => (bytes - reserved).max(MIN_STEP).max(reserved / 8),
        };
        let more = Usage::of(direction, step.next_multiple_of(PAGE_SIZE));
        let old = self.usage;
        let new = old.plus(more);
        let mut totals = self.budget.totals.lock();
        if !totals.allows(&self.account, more, purpose)
            || self.account.set_charged(new.bytes()).is_err()
        {
            return false;
        }
        totals.replace(&self.account, old, new);
        self.usage = new;
        true
    }

    /// Gives back what is reserved beyond `bytes`.
    pub(crate) fn trim(&mut self, direction: Direction, bytes: usize) {
        let kept = bytes.max(MIN_RESERVED).next_multiple_of(PAGE_SIZE);
        let excess = self.reserved(direction).saturating_sub(kept);
        if excess != 0 {
            let new = self.usage.minus(Usage::of(direction, excess));
            let _ = self.account.set_charged(new.bytes());
            let mut totals = self.budget.totals.lock();
            totals.replace(&self.account, self.usage, new);
            self.usage = new;
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let mut totals = self.budget.totals.lock();
        totals.replace(&self.account, self.usage, Usage::default());
    }
}
