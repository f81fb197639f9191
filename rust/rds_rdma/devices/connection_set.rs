// SPDX-License-Identifier: GPL-2.0

//! The connections that have a QP on one device.

use crate::mr_pool::Senders;
use core::cmp::Reverse;
use kernel::prelude::*;
use kernel::rbtree::{RBTree, RBTreeNodeReservation};
use kernel::warn_on;
use kernel_ext::lock::BhLock;
use kernel_ext::new_bh_lock;
use rds::{Address, PathId};

/// What a device needs of a connection. All methods but `post_mr_wrs` may be called under a spinlock.
pub(crate) trait Member: Clone + Send + Sync + Unpin + 'static {
    fn id(&self) -> PathId;

    /// This host's address.
    fn local(&self) -> Address;

    /// Whether its QP is about to be closed.
    fn has_failed(&self) -> bool;

    /// Posts the WRs that the device's pool has queued. It may sleep.
    fn post_mr_wrs(&self);

    /// Has it look again, soon, at what it can send.
    fn resume_sending(&self);

    /// If it holds an unsignaled LOCAL_INV, has it ask for a completion soon.
    fn request_completion(&self);

    /// Whether the calling task is in its send loop.
    fn is_caller_sending(&self) -> bool;

    /// Has its QP closed.
    fn device_removed(&self);
}

/// The order in which members have become ready.
type Rank = u64;

/// A local address, with its scope only where that tells two apart.
fn source(local: Address) -> Address {
    Address {
        scope: if local.is_link_local() {
            local.scope
        } else {
            0
        },
        ..local
    }
}

enum Phase<C> {
    /// With the memory to become ready under the lock.
    Connecting(
        RBTreeNodeReservation<Rank, C>,
        RBTreeNodeReservation<(Address, Reverse<Rank>), C>,
    ),
    Ready(Rank),
}

struct State<C> {
    members: RBTree<PathId, (C, Phase<C>)>,
    /// Those whose QP can post. The one that has been up longest is first, and so posts most WRs.
    ready: RBTree<Rank, C>,
    /// The same, by their [`source`], and newest first.
    sources: RBTree<(Address, Reverse<Rank>), C>,
    next_rank: Rank,
    is_closed: bool,
}

#[pin_data]
pub(super) struct ConnectionSet<C: Member> {
    #[pin]
    state: BhLock<State<C>>,
}

impl<C: Member> ConnectionSet<C> {
    pub(super) fn new() -> impl PinInit<Self> {
        let state = State {
            members: RBTree::new(),
            ready: RBTree::new(),
            sources: RBTree::new(),
            next_rank: 0,
            is_closed: false,
        };
        pin_init!(Self { state <- new_bh_lock!(state, c"rds_rdma::connections") })
    }

    /// It sleeps, and fails with `ENODEV` after [`ConnectionSet::close`].
    pub(super) fn insert(&self, member: &C) -> Result {
        let node = RBTreeNodeReservation::new(GFP_KERNEL)?;
        let phase = Phase::Connecting(
            RBTreeNodeReservation::new(GFP_KERNEL)?,
            RBTreeNodeReservation::new(GFP_KERNEL)?,
        );
        let mut state = self.state.lock();
        if state.is_closed {
            return Err(ENODEV);
        }
        if warn_on!(state.members.get(&member.id()).is_some()) {
            return Err(EEXIST);
        }
        let node = node.into_node(member.id(), (member.clone(), phase));
        state.members.insert(node);
        Ok(())
    }

    pub(super) fn set_ready(&self, member: &C) {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let Some((_, phase @ Phase::Connecting(..))) = state.members.get_mut(&member.id()) else {
            warn_on!(true);
            return;
        };
        let rank = state.next_rank;
        state.next_rank += 1;
        if let Phase::Connecting(node, by_source) = core::mem::replace(phase, Phase::Ready(rank)) {
            state.ready.insert(node.into_node(rank, member.clone()));
            let key = (source(member.local()), Reverse(rank));
            state
                .sources
                .insert(by_source.into_node(key, member.clone()));
        }
    }

    pub(super) fn remove(&self, member: &C) {
        let mut state = self.state.lock();
        let removed = state.members.remove(&member.id());
        warn_on!(removed.is_none());
        if let Some((_, Phase::Ready(rank))) = removed {
            state.ready.remove(&rank);
            state
                .sources
                .remove(&(source(member.local()), Reverse(rank)));
        }
    }

    /// Tells each member that the device is being removed, and admits no more.
    pub(super) fn close(&self) {
        self.state.lock().is_closed = true;
        for member in self.members() {
            member.device_removed();
        }
    }

    /// Its members. The lock is held only for each step, so one that comes or goes may be missed.
    fn members(&self) -> impl Iterator<Item = C> + '_ {
        let mut next = PathId::MIN;
        core::iter::from_fn(move || {
            let state = self.state.lock();
            let cursor = state.members.cursor_lower_bound(&next)?;
            let (id, (member, _)) = cursor.current();
            next = id.successor();
            Some(member.clone())
        })
    }

    pub(super) fn get(&self, id: PathId) -> Option<C> {
        let state = self.state.lock();
        state.members.get(&id).map(|(member, _)| member.clone())
    }

    /// Of the ready members that have this local address, the one that became ready last.
    pub(super) fn newest_ready_from(&self, local: Address) -> Option<C> {
        let state = self.state.lock();
        let newest = (source(local), Reverse(Rank::MAX));
        let cursor = state.sources.cursor_lower_bound(&newest)?;
        let ((found, _), member) = cursor.current();
        (*found == source(local)).then(|| member.clone())
    }

    /// A member that can post: `preferred` if it can.
    fn choose(&self, preferred: Option<PathId>) -> Option<C> {
        let state = self.state.lock();
        if let Some((member, Phase::Ready(_))) = preferred.and_then(|id| state.members.get(&id)) {
            if !member.has_failed() {
                return Some(member.clone());
            }
        }
        let first = state.ready.values().find(|member| !member.has_failed());
        first.cloned()
    }
}

impl<C: Member> Senders for ConnectionSet<C> {
    fn any_ready(&self) -> bool {
        let state = self.state.lock();
        let mut ready = state.ready.values();
        ready.any(|member| !member.has_failed())
    }

    fn post_wrs(&self, preferred: Option<PathId>) -> bool {
        let Some(member) = self.choose(preferred) else {
            return false;
        };
        member.post_mr_wrs();
        true
    }

    fn resume(&self) {
        self.members().for_each(|member| member.resume_sending());
    }

    fn request_completion(&self, sender: PathId) {
        if let Some(member) = self.get(sender) {
            member.request_completion();
        }
    }

    fn is_caller_sending(&self) -> bool {
        rds::caller_may_be_sending() && self.members().any(|member| member.is_caller_sending())
    }
}
