// SPDX-License-Identifier: GPL-2.0

//! The registrations of one device. Each has an entry for as long as its rkey may be valid, or is
//! yet to be.
//!
//! A flush must wait for the registrations that were freed before it began, and must not be held
//! up for ever by later ones. So each is freed in one of two epochs, and a flush changes the epoch.

use super::mr::{MrId, PoolMr};
use super::size_class::{PerClass, SizeClass};
use kernel::prelude::*;
use kernel::rbtree::{RBTree, RBTreeNodeReservation};
use kernel::warn_on;
use kernel_ext::fifo::{Fifo, Node};
use rdma_ulp::OdpMr;

enum Slot {
    /// The MR is in a WR, or about to be deregistered.
    Away,
    Valid(Node<PoolMr>),
    Odp(OdpMr),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Epoch(bool);

struct Entry {
    slot: Slot,
    /// The epoch in which `free_mr` was called, and the class of the MR.
    freed: Option<(Epoch, SizeClass)>,
    /// The user has asked that the device see its writes, while the MR was in a deferred REG_MR.
    needs_sync: bool,
}

/// The memory to add an entry under a spinlock.
pub(super) struct Reservation(RBTreeNodeReservation<MrId, Entry>);

impl Reservation {
    /// It sleeps.
    pub(super) fn new() -> Result<Self> {
        RBTreeNodeReservation::new(GFP_KERNEL).map(Self)
    }
}

pub(super) struct MrTable {
    entries: RBTree<MrId, Entry>,
    /// The memory of the last entry that was removed.
    spare: Option<Reservation>,
    last_id: MrId,
    epoch: Epoch,
    /// The entries that have been freed, counted by epoch and again by class.
    freed_by_epoch: [usize; 2],
    freed_by_class: PerClass<usize>,
}

impl MrTable {
    pub(super) fn new() -> Self {
        Self {
            entries: RBTree::new(),
            spare: None,
            last_id: 0,
            epoch: Epoch(false),
            freed_by_epoch: [0; 2],
            freed_by_class: PerClass::default(),
        }
    }

    pub(super) fn take_spare(&mut self) -> Option<Reservation> {
        self.spare.take()
    }

    fn insert(&mut self, reservation: Reservation, slot: Slot) -> MrId {
        self.last_id += 1;
        let entry = Entry {
            slot,
            freed: None,
            needs_sync: false,
        };
        self.entries
            .insert(reservation.0.into_node(self.last_id, entry));
        self.last_id
    }

    /// Adds an entry for an MR whose REG_MR is about to be queued.
    pub(super) fn insert_pending(&mut self, reservation: Reservation) -> MrId {
        self.insert(reservation, Slot::Away)
    }

    pub(super) fn insert_odp(&mut self, reservation: Reservation, mr: OdpMr) -> MrId {
        self.insert(reservation, Slot::Odp(mr))
    }

    pub(super) fn contains(&self, id: MrId) -> bool {
        self.entries.get(&id).is_some()
    }

    /// Whether it has the entry, and `free_mr` has not been called for it.
    pub(super) fn is_in_use(&self, id: MrId) -> bool {
        self.entries
            .get(&id)
            .is_some_and(|entry| entry.freed.is_none())
    }

    /// The MR, if its REG_MR has completed and it has not been freed.
    pub(super) fn valid_mr(&mut self, id: MrId) -> Option<&mut PoolMr> {
        match &mut self.entries.get_mut(&id)?.slot {
            Slot::Valid(mr) => Some(mr),
            Slot::Away | Slot::Odp(_) => None,
        }
    }

    pub(super) fn set_needs_sync(&mut self, id: MrId) {
        if let Some(entry) = self.entries.get_mut(&id) {
            entry.needs_sync = true;
        }
    }

    pub(super) fn needs_sync(&self, id: MrId) -> bool {
        self.entries.get(&id).is_some_and(|entry| entry.needs_sync)
    }

    /// Keeps an MR whose REG_MR has completed. It gives back one that was freed meanwhile.
    pub(super) fn set_valid(&mut self, mr: Node<PoolMr>) -> Result<(), Node<PoolMr>> {
        match self.entries.get_mut(&mr.id()) {
            Some(entry) if entry.freed.is_none() => {
                entry.slot = Slot::Valid(mr);
                Ok(())
            }
            entry => {
                warn_on!(entry.is_none());
                Err(mr)
            }
        }
    }

    /// Notes a call of `free_mr`. Returns the MR if it is here, and so needs a LOCAL_INV.
    pub(super) fn set_freed(&mut self, id: MrId, class: SizeClass) -> Option<Node<PoolMr>> {
        // The entry has gone if the device has, or if a deferred REG_MR has failed.
        let entry = self.entries.get_mut(&id)?;
        if warn_on!(entry.freed.is_some()) {
            return None;
        }
        entry.freed = Some((self.epoch, class));
        let slot = core::mem::replace(&mut entry.slot, Slot::Away);
        *self.epoch_count(self.epoch) += 1;
        *self.freed_by_class.of(class) += 1;
        match slot {
            Slot::Valid(mr) => Some(mr),
            Slot::Away | Slot::Odp(_) => None,
        }
    }

    /// Forgets a registration whose rkey is invalid, if that has not been done.
    pub(super) fn remove(&mut self, id: MrId) {
        let found = self.entries.cursor_lower_bound_mut(&id);
        let Some(cursor) = found.filter(|cursor| *cursor.current().0 == id) else {
            return;
        };
        let freed = cursor.current().1.freed;
        self.spare = Some(Reservation(cursor.remove_current().1.into_reservation()));
        if let Some((epoch, class)) = freed {
            *self.epoch_count(epoch) -= 1;
            *self.freed_by_class.of(class) -= 1;
        }
    }

    /// Returns `None` if the MR went with its device.
    pub(super) fn remove_odp(&mut self, id: MrId) -> Option<OdpMr> {
        match self.entries.remove(&id)?.slot {
            Slot::Odp(mr) => Some(mr),
            Slot::Away | Slot::Valid(_) => None,
        }
    }

    /// Moves every valid MR to `list`, and drops the ODP ones.
    pub(super) fn revoke_all(&mut self, list: &mut Fifo<PoolMr>) {
        for entry in self.entries.values_mut() {
            if let Slot::Valid(mut mr) = core::mem::replace(&mut entry.slot, Slot::Away) {
                mr.revoke();
                list.push(mr);
            }
        }
    }

    /// Starts a new epoch, and returns the old one.
    pub(super) fn end_epoch(&mut self) -> Epoch {
        let old = self.epoch;
        self.epoch = Epoch(!old.0);
        old
    }

    /// Whether an rkey that was freed in `epoch` may still be valid.
    pub(super) fn has_freed_in(&mut self, epoch: Epoch) -> bool {
        *self.epoch_count(epoch) != 0
    }

    /// Whether an MR of `class` has been freed, and so will soon be of use again.
    pub(super) fn has_freed_of(&mut self, class: SizeClass) -> bool {
        *self.freed_by_class.of(class) != 0
    }

    fn epoch_count(&mut self, epoch: Epoch) -> &mut usize {
        let [even, odd] = &mut self.freed_by_epoch;
        if epoch.0 {
            odd
        } else {
            even
        }
    }
}
