// SPDX-License-Identifier: GPL-2.0

//! What the RDS core holds of a registration, as the `r_trans_private` of a `struct rds_mr`.

use super::mr::{MrId, WrKind};
use super::pool::MrPool;
use super::size_class::SizeClass;
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel_ext::user::User;
use rdma_ulp::Lkey;
use rds::{FreedBy, MrMemory, PathId, Rkey, RkeySet};

/// An attempt fails only if a QP is closed under it, or if the core already holds an ODP MR's rkey.
const ATTEMPTS: usize = 8;

/// One MR of a user's share of a pool, until it is dropped.
struct Charge {
    pool: Arc<MrPool>,
    class: SizeClass,
    user: User,
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.pool.uncharge(self.class, self.user);
    }
}

pub(crate) struct MrHandle {
    charge: Charge,
    id: MrId,
    /// `Some` for an ODP MR.
    odp_lkey: Option<Lkey>,
}

impl MrHandle {
    /// Registers `memory`, on the QP of `preferred` if that is up. It sleeps.
    pub(crate) fn new(
        pool: Arc<MrPool>,
        preferred: Option<PathId>,
        memory: MrMemory,
        rkeys: &RkeySet,
    ) -> Result<(Self, Rkey)> {
        let class = match &memory {
            MrMemory::Pinned(pages) => SizeClass::of(pages.bytes()),
            // An ODP MR is not pooled, but it too takes one of the device's MRs.
            MrMemory::Odp(_) => SizeClass::Large,
        };
        let user = pool.charge(class)?;
        let charge = Charge { pool, class, user };
        for _ in 0..ATTEMPTS {
            let registered = match &memory {
                MrMemory::Pinned(pages) => {
                    let registered = charge.pool.try_register(pages, preferred, rkeys)?;
                    registered.map(|(id, rkey)| (id, rkey, None))
                }
                MrMemory::Odp(range) => {
                    let registered = charge.pool.try_register_odp(range, rkeys)?;
                    registered.map(|(id, rkey, lkey)| (id, rkey, Some(lkey)))
                }
            };
            if let Some((id, rkey, odp_lkey)) = registered {
                let handle = Self {
                    charge,
                    id,
                    odp_lkey,
                };
                return Ok((handle, rkey));
            }
        }
        Err(EAGAIN)
    }

    /// The lkey, if it is an ODP MR on the device of `pool`.
    pub(crate) fn lkey(&self, pool: &Arc<MrPool>) -> Option<Lkey> {
        if Arc::ptr_eq(pool, &self.charge.pool) {
            self.odp_lkey
        } else {
            None
        }
    }
}

impl rds::Mr for MrHandle {
    fn sync_mr(&self, for_cpu: bool) {
        self.charge.pool.sync(self.id, for_cpu);
    }

    fn free_mr(&self, by: FreedBy) {
        let Charge { pool, class, .. } = &self.charge;
        match (self.odp_lkey, by) {
            (None, FreedBy::User) => pool.free(self.id, *class, WrKind::LocalInv),
            // As a rule this is a poller, which posts the pool's WRs next.
            (None, FreedBy::Kernel) => pool.free(self.id, *class, WrKind::UnsignaledLocalInv),
            // Deregistering sleeps, so it is left to `finish_free_mr`, or else to a worker.
            (Some(_), FreedBy::User) => {}
            (Some(_), FreedBy::Kernel) => drop(pool.remove_odp(self.id)),
        }
    }

    fn may_finish_now(&self) -> bool {
        !self.charge.pool.is_caller_sending()
    }

    fn finish_free_mr(&self, invalidate: bool) {
        let pool = &self.charge.pool;
        if self.odp_lkey.is_some() {
            if let Some(mr) = pool.remove_odp(self.id) {
                mr.close();
            }
            return;
        }
        pool.post_wrs(None);
        if invalidate {
            pool.wait_until_unmapped(self.id);
        }
    }
}
