// SPDX-License-Identifier: GPL-2.0

//! Who pays for one socket's memory, and how much it has reserved.

use crate::budget::{Charge, Direction, TreeNodes};
use kernel::prelude::*;
use sdp_proto::io::Purpose;
use socket::Account;

pub(crate) struct SockMemory {
    /// Of the task that made the socket or accepted it. Until `accept`, the listener's.
    account: Account,
    /// While it has a connection, and afterwards for as long as it keeps unread data. Without one
    /// its buffers take no data, so there is nothing to refuse.
    charge: Option<Charge>,
}

impl SockMemory {
    pub(crate) fn new(account: Account) -> Self {
        Self {
            account,
            charge: None,
        }
    }

    /// An empty account of the same user and cgroup.
    pub(crate) fn sibling_account(&self) -> Account {
        self.account.sibling()
    }

    /// Has `account` pay from now on.
    pub(crate) fn transfer(&mut self, account: Account, nodes: TreeNodes) -> Result {
        if let Some(charge) = &mut self.charge {
            charge.transfer(account.sibling(), nodes)?;
        }
        self.account = account;
        Ok(())
    }

    pub(crate) fn set_charge(&mut self, charge: Charge) {
        self.charge = Some(charge);
    }

    pub(crate) fn take_charge(&mut self) -> Option<Charge> {
        self.charge.take()
    }

    /// See [`Charge::reserve`].
    #[inline]
    pub(crate) fn reserve(&mut self, direction: Direction, bytes: usize, purpose: Purpose) -> bool {
        let charge = self.charge.as_mut();
        charge.is_none_or(|charge| charge.reserve(direction, bytes, purpose))
    }

    #[inline]
    pub(crate) fn reserved(&self, direction: Direction) -> usize {
        self.charge
            .as_ref()
            .map_or(0, |charge| charge.reserved(direction))
    }

    /// Gives back what is reserved beyond these amounts.
    pub(crate) fn trim(&mut self, send: usize, receive: usize) {
        if let Some(charge) = &mut self.charge {
            charge.trim(Direction::Send, send);
            charge.trim(Direction::Receive, receive);
        }
    }
}
