// SPDX-License-Identifier: GPL-2.0

//! The CM id of one connection, whichever CM it belongs to.
//!
//! # Who destroys an id
//!
//! A CM destroys an id by itself if its handler returns an error. So each id has exactly one owner
//! at a time, and passes through these states:
//!
//! 1. **The CM's.** Only the id of a request starts here, while the listener's handler runs. All that
//!    can fail is done now, with [`CmId::Unset`] in its place. On a failure the handler rejects and
//!    returns an error, and the CM destroys the id.
//! 2. **A waiting request's.** The handler has adopted the id and returned 0. From now on its handler
//!    only queues events, and always returns 0.
//! 3. **An endpoint's.** The active side's id starts here, and an accepted one arrives here.
//! 4. **A worker's,** if the endpoint or the request was dropped and not closed. Events are still
//!    queued, but wake nobody.
//! 5. **Destroyed,** by the drop of [`CmId`]. That waits for a running handler, and sends the DREQ or
//!    the REJ that is due.

use super::conn_param::ConnParam;
use super::event_queue::EventQueue;
use super::ib_cm::IbCmId;
use super::iw_cm::IwCmId;
use super::rdma_cm::RdmaCmId;
use super::req_info::{Gids, ReqInfo};
use super::source::Source;
use crate::device::Device;
use core::ptr;
use kernel::prelude::*;
use kernel::sync::Arc;

pub(super) enum CmId {
    /// The place for an id that is about to be created or adopted. No protocol sees an endpoint that
    /// has this.
    Unset,
    /// Either side of a connection through `rdma_cm`.
    Rdma(RdmaCmId),
    /// The active side of a connection to a service id. `route` has resolved the path, and is
    /// destroyed last.
    IbActive { id: IbCmId, route: RdmaCmId },
    /// The passive side of a connection to a service id.
    IbPassive { id: IbCmId, req: ReqInfo },
    /// The passive side of a connection to an [`IwarpPort`](super::IwarpPort).
    IwPassive { id: IwCmId, req: ReqInfo },
}

impl CmId {
    /// Its id of `rdma_cm`. Only that CM resolves addresses and routes.
    pub(super) fn rdma_cm(&self) -> Result<&RdmaCmId> {
        match self {
            Self::Rdma(id) | Self::IbActive { route: id, .. } => Ok(id),
            Self::Unset | Self::IbPassive { .. } | Self::IwPassive { .. } => Err(EINVAL),
        }
    }

    pub(super) fn rdma_cm_mut(&mut self) -> Result<&mut RdmaCmId> {
        match self {
            Self::Rdma(id) | Self::IbActive { route: id, .. } => Ok(id),
            Self::Unset | Self::IbPassive { .. } | Self::IwPassive { .. } => Err(EINVAL),
        }
    }

    /// Where a request came in, if `rdma_cm` has not seen it.
    pub(super) fn req_info(&self) -> Option<&ReqInfo> {
        match self {
            Self::IbPassive { req, .. } | Self::IwPassive { req, .. } => Some(req),
            Self::Unset | Self::Rdma(_) | Self::IbActive { .. } => None,
        }
    }

    /// The address of its device, which may be leaving. It is for comparisons and look-ups.
    pub(super) fn device(&self) -> *mut sys::ib_device {
        match self {
            Self::Unset => ptr::null_mut(),
            Self::Rdma(id) => id.device(),
            Self::IbActive { id, .. } | Self::IbPassive { id, .. } => id.device().raw(),
            Self::IwPassive { id, .. } => id.device().raw(),
        }
    }

    pub(super) fn port_num(&self) -> Result<u32> {
        match self.req_info() {
            Some(req) => Ok(req.port_num()),
            None => Ok(self.rdma_cm()?.port_num()),
        }
    }

    pub(super) fn gids(&self) -> Gids {
        match self {
            Self::Unset => Gids::default(),
            Self::Rdma(id) | Self::IbActive { route: id, .. } => id.gids(),
            Self::IbPassive { req, .. } | Self::IwPassive { req, .. } => req.gids(),
        }
    }

    /// Where it leaves from. `device` is its own. It sleeps.
    pub(super) fn source(&self, device: Device) -> Result<Source> {
        let (gid, address) = match self.req_info() {
            Some(req) => (req.roce_gid(), req.local_address()),
            None => {
                let id = self.rdma_cm()?;
                (id.roce_gid(&device), id.local_address())
            }
        };
        Source::new(device, self.port_num()?, gid, address)
    }

    /// Fills in what a QP needs to reach `attr.qp_state`.
    pub(super) fn init_qp_attr(&self, attr: &mut sys::ib_qp_attr, mask: &mut c_int) -> Result {
        match self {
            Self::Unset => Err(EINVAL),
            Self::Rdma(id) => id.lock().init_qp_attr(attr, mask),
            Self::IbActive { id, .. } | Self::IbPassive { id, .. } => id.init_qp_attr(attr, mask),
            Self::IwPassive { id, req } => id.init_qp_attr(req.port_num(), attr, mask),
        }
    }

    /// Sends a REQ for a service id along the resolved route, from a new id of `ib_cm`.
    pub(super) fn send_req(
        &mut self,
        device: Device,
        events: &Arc<EventQueue>,
        service_id: u64,
        param: &ConnParam,
    ) -> Result {
        let id = IbCmId::with_events(device, events)?;
        match core::mem::replace(self, Self::Unset) {
            Self::Rdma(route) => {
                let sent = id.send_req(&route, service_id, param);
                *self = Self::IbActive { id, route };
                sent
            }
            other => {
                *self = other;
                Err(EINVAL)
            }
        }
    }

    /// Answers a REP.
    pub(super) fn send_rtu(&self) -> Result {
        match self {
            Self::Rdma(id) => id.lock().send_rtu(),
            Self::IbActive { id, .. } => id.send_rtu(),
            Self::Unset | Self::IbPassive { .. } | Self::IwPassive { .. } => Err(EINVAL),
        }
    }

    pub(super) fn accept(&self, param: &ConnParam) -> Result {
        match self {
            Self::Rdma(id) => id.lock().accept(param),
            Self::IbPassive { id, .. } => id.send_rep(param),
            Self::IwPassive { id, .. } => id.accept(param),
            Self::Unset | Self::IbActive { .. } => Err(EINVAL),
        }
    }

    pub(super) fn reject(&self, data: &[u8]) {
        match self {
            Self::Rdma(id) => id.lock().reject(data),
            Self::IbPassive { id, .. } => id.send_rej(data),
            Self::IwPassive { id, .. } => id.reject(data),
            Self::Unset | Self::IbActive { .. } => {
                // Only a `Request` rejects, and its id is a passive one.
                kernel::warn_on!(true);
            }
        }
    }
}
