// SPDX-License-Identifier: GPL-2.0

//! Wraps `struct rdma_cm_id`.
//!
//! C header: [`include/rdma/rdma_cm.h`](srctree/include/rdma/rdma_cm.h)
//!
//! No QP is attached to an id, so either may be destroyed first. `rdma_notify()` is not wrapped: if a
//! DREQ arrives just after it, `ib_cm` never cancels its REP, and destroying the id then takes over a
//! minute (`cm_establish_handler()`, Linux 7.3.8).

use super::conn_param::{ConnParam, PeerConnParam};
use super::event::Event;
use super::event_queue::EventQueue;
use super::interface::Interface;
use super::private_data::{self, PrivateData};
use super::req_info::{self, Gids};
use super::source::RoceGid;
use crate::client::handle::ClientHandle;
use crate::device::Device;
use crate::testing::Object;
use crate::verbs;
use crate::workarounds::connect_thread::ConnectThread;
use core::marker::PhantomData;
use core::net::{IpAddr, SocketAddr};
use core::ptr;
use kernel::error::{from_err_ptr, to_result};
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel::time::Msecs;
use kernel_ext::netns::NetNs;
use sys::RawAddress;

/// Dropping it sleeps, and waits for a running handler.
///
/// # Invariants
///
/// `raw` is a live id that only this value destroys. Its context is `_context`, which suits its
/// handler.
pub(super) struct RdmaCmId {
    raw: *mut sys::rdma_cm_id,
    connect_thread: Option<ConnectThread>,
    /// Held from the route query on, so that `rdma_cm` hears of the device's removal only once the
    /// id is gone. It would cancel the query without a lock, and crash if that raced with destroying
    /// the id (`cma_send_device_removal_put()`, Linux 7.3.8).
    routed_on: Option<Device>,
    _context: Option<Arc<dyn Send + Sync>>,
}

// SAFETY: `raw` may be used and destroyed from any thread.
unsafe impl Send for RdmaCmId {}
// SAFETY: `rdma_cm` locks `raw` in its calls, and the fields that can change are read under
// `RdmaCmId::lock`.
unsafe impl Sync for RdmaCmId {}

impl RdmaCmId {
    /// Creates an id, which holds `netns`.
    ///
    /// # Safety
    ///
    /// `handler` expects the value in `context`, or no context if that is `None`. It returns 0 for
    /// this id, so that `rdma_cm` never destroys it.
    pub(super) unsafe fn new(
        client: &ClientHandle,
        netns: &NetNs,
        handler: sys::rdma_cm_event_handler,
        context: Option<Arc<dyn Send + Sync>>,
    ) -> Result<Self> {
        let raw_context = match &context {
            Some(context) => Arc::as_ptr(context).cast_mut().cast(),
            None => ptr::null_mut(),
        };
        // SAFETY: `netns` is alive, and the id takes a reference of its own. The name is static.
        // `raw_context` suits `handler` (caller's guarantee), and the result holds it until the id
        // is destroyed.
        let raw = unsafe {
            sys::__rdma_create_kernel_id(
                netns.as_ptr(),
                handler,
                raw_context,
                sys::RDMA_PS_TCP,
                sys::IB_QPT_RC,
                client.name().as_char_ptr(),
            )
        };
        let raw = from_err_ptr(raw)?;
        Object::CmId.count(1);
        // INVARIANT: `raw` is new, and has this context.
        Ok(Self {
            raw,
            connect_thread: None,
            routed_on: None,
            _context: context,
        })
    }

    /// Creates an id whose events go to `events`.
    pub(super) fn with_events(
        client: &ClientHandle,
        netns: &NetNs,
        events: &Arc<EventQueue>,
    ) -> Result<Self> {
        // SAFETY: `handle_event` expects an `EventQueue`, and returns 0.
        unsafe { Self::new(client, netns, Some(handle_event), Some(events.clone())) }
    }

    /// Creates an id in the first network namespace that will only be bound, and so has no events
    /// of interest.
    pub(super) fn without_events(client: &ClientHandle) -> Result<Self> {
        extern "C" fn ignore(_: *mut sys::rdma_cm_id, _: *mut sys::rdma_cm_event) -> c_int {
            0
        }
        // SAFETY: `ignore` uses no context, and returns 0.
        unsafe { Self::new(client, &NetNs::init(), Some(ignore), None) }
    }

    /// Takes over the new id of a request, whose later events go to `events`.
    ///
    /// # Safety
    ///
    /// The `RDMA_CM_EVENT_CONNECT_REQUEST` of `raw` is being handled, and that handler will return 0.
    pub(super) unsafe fn adopt(raw: *mut sys::rdma_cm_id, events: &Arc<EventQueue>) -> Self {
        // SAFETY: `raw` is live, and is locked while its event is handled (caller's guarantee).
        unsafe {
            (*raw).context = Arc::as_ptr(events).cast_mut().cast();
            (*raw).event_handler = Some(handle_event);
        }
        Object::CmId.count(1);
        // INVARIANT: A handler that returns 0 leaves the id to us, and it now has this context.
        Self {
            raw,
            connect_thread: None,
            routed_on: None,
            _context: Some(events.clone()),
        }
    }

    /// Its device, or null until it is bound to an address of one.
    pub(super) fn device(&self) -> *mut sys::ib_device {
        // SAFETY: `self.raw` is live (type invariant). Binding sets its device, which then stays.
        unsafe { (*self.raw).device }
    }

    pub(super) fn port_num(&self) -> u32 {
        // SAFETY: `self.raw` is live (type invariant), and its port is set with its device.
        unsafe { (*self.raw).port_num }
    }

    pub(super) fn bind(&mut self, address: SocketAddr) -> Result {
        // SAFETY: `self.raw` is live (type invariant), and the address is copied during the call.
        to_result(unsafe { sys::rdma_bind_addr(self.raw, RawAddress::new(address).as_ptr()) })
    }

    /// The interface that has the GID of an id on InfiniBand or RoCE. `device` is the id's own.
    /// It sleeps.
    pub(super) fn bound_interface(&self, device: &Device) -> Option<Interface> {
        if device.raw() != self.device() {
            return None;
        }
        let locked = self.lock();
        // SAFETY: The id is live and locked, so its addresses do not change, and `device` keeps its
        // device registered. The result is the shim's.
        unsafe { Interface::from_raw(sys::ulp_bound_interface(locked.0)) }
    }

    /// The entry of the GID table that a bound id on RoCE sends from. `device` is the id's own.
    pub(super) fn roce_gid(&self, device: &Device) -> Option<RoceGid> {
        // SAFETY: `self.raw` is live (type invariant). Binding sets its entry, which it then holds
        // until it is destroyed.
        unsafe { RoceGid::hold(device, (*self.raw).route.addr.dev_addr.sgid_attr) }
    }

    /// The local address of a bound id or of a request, and the interface that has it. It sleeps.
    pub(super) fn local_address(&self) -> Option<(Interface, IpAddr)> {
        let locked = self.lock();
        let addr = &locked.route().addr;
        let interface = Interface {
            // SAFETY: The id holds its namespace, which has been set up.
            netns: unsafe { NetNs::from_raw(addr.dev_addr.net) }?,
            index: addr.dev_addr.bound_dev_if as u32,
        };
        Some((interface, req_info::decode(&addr.src_addr)?.ip()))
    }

    /// Binds to the wildcard address of one family, and leaves the other family's port free.
    pub(super) fn bind_family(&mut self, wildcard: SocketAddr) -> Result {
        // SAFETY: `self.raw` is live (type invariant).
        to_result(unsafe { sys::rdma_set_afonly(self.raw, 1) })?;
        self.bind(wildcard)
    }

    pub(super) fn restrict_node_type(&mut self, node_type: u8) -> Result {
        // SAFETY: `self.raw` is live (type invariant).
        to_result(unsafe { sys::rdma_restrict_node_type(self.raw, node_type) })
    }

    /// # Safety
    ///
    /// The id's handler takes `RDMA_CM_EVENT_CONNECT_REQUEST`, which is for a new id that inherits
    /// the handler and the context. It must adopt that id, or have it destroyed.
    pub(super) unsafe fn listen(&mut self, backlog: c_int) -> Result {
        // SAFETY: `self.raw` is live (type invariant), and its handler takes requests (caller's
        // guarantee).
        to_result(unsafe { sys::rdma_listen(self.raw, backlog) })
    }

    pub(super) fn resolve_addr(&mut self, remote: SocketAddr, timeout: Msecs) -> Result {
        let mut remote = RawAddress::new(remote);
        // SAFETY: `self.raw` is live (type invariant), and `remote` is copied during the call.
        to_result(unsafe {
            sys::rdma_resolve_addr(
                self.raw,
                ptr::null_mut(),
                remote.as_ptr(),
                timeout as c_ulong,
            )
        })
    }

    /// `device` is the id's own.
    pub(super) fn resolve_route(&mut self, device: Device, tos: u8, timeout: Msecs) -> Result {
        self.routed_on = Some(device);
        // Even setting 0 would hide the administrator's `default_roce_tos`.
        if tos != 0 {
            // SAFETY: `self.raw` is live (type invariant).
            unsafe { sys::rdma_set_service_type(self.raw, tos.into()) };
        }
        // SAFETY: `self.raw` is live, and `rdma_cm` checks its state. `routed_on` keeps the device
        // until the id is destroyed.
        to_result(unsafe { sys::rdma_resolve_route(self.raw, timeout as c_ulong) })
    }

    /// The local and the remote GID. The id has a device.
    pub(super) fn gids(&self) -> Gids {
        // A `union ib_gid` is aligned to 8 bytes.
        let mut local = 0u128;
        let mut remote = 0u128;
        // SAFETY: `self.raw` is live (type invariant), and each place has the size and the alignment
        // of a GID.
        unsafe { sys::rdma_read_gids(self.raw, (&raw mut local).cast(), (&raw mut remote).cast()) };
        [local.to_ne_bytes(), remote.to_ne_bytes()]
    }

    /// The local and the remote address of a request.
    pub(super) fn request_addresses(&self) -> Option<[SocketAddr; 2]> {
        // SAFETY: `self.raw` is live (type invariant), and a request's addresses do not change.
        let addr = unsafe { &(*self.raw).route.addr };
        Some([
            req_info::decode(&addr.src_addr)?,
            req_info::decode(&addr.dst_addr)?,
        ])
    }

    /// The index of the interface that has a request's local address.
    pub(super) fn request_interface(&self) -> u32 {
        // SAFETY: `self.raw` is live (type invariant), and a request's interface does not change.
        unsafe { (*self.raw).route.addr.dev_addr.bound_dev_if as u32 }
    }

    /// The GIDs of a request that has come over RoCEv2.
    pub(super) fn request_roce_v2_gids(&self) -> Option<Gids> {
        // SAFETY: `self.raw` is live (type invariant). A request's path record, if it has one, does
        // not change.
        let path = unsafe { (*self.raw).route.path_rec.as_ref() }?;
        (path.rec_type == sys::SA_PATH_REC_TYPE_ROCE_V2).then(|| req_info::path_gids(path))
    }

    /// Sends the request. It takes the handler's mutex by itself.
    pub(super) fn connect(&mut self, param: &ConnParam) -> Result {
        // SAFETY: `self.raw` is live (type invariant), and `param` is copied during the call.
        to_result(unsafe { sys::rdma_connect(self.raw, &mut param.as_raw()) })
    }

    /// As [`RdmaCmId::connect`], in a thread that then calls `done`. If the id is dropped before the
    /// thread has begun, `done` is only dropped.
    pub(super) fn connect_in_thread(
        &mut self,
        param: ConnParam,
        done: impl FnOnce(Result) + Send + 'static,
    ) -> Result {
        struct SendId(*mut sys::rdma_cm_id);
        // SAFETY: An `rdma_cm_id` may be used from any thread.
        unsafe impl Send for SendId {}

        let id = SendId(self.raw);
        self.connect_thread = Some(ConnectThread::spawn(move || {
            // Naming only the field would capture the bare pointer, which is not `Send`.
            let id = id;
            // SAFETY: `drop` ends this thread before it destroys the id. `param` is copied during
            // the call.
            done(to_result(unsafe {
                sys::rdma_connect(id.0, &mut param.as_raw())
            }));
        })?);
        Ok(())
    }

    /// Takes the handler's mutex, under which the id's state and route do not change. It sleeps.
    pub(super) fn lock(&self) -> LockedId<'_> {
        // SAFETY: `self.raw` is live (type invariant).
        unsafe { sys::rdma_lock_handler(self.raw) };
        // INVARIANT: It has just been locked.
        LockedId(self.raw, PhantomData)
    }
}

impl Drop for RdmaCmId {
    fn drop(&mut self) {
        self.connect_thread = None;
        // SAFETY: Only this value destroys `self.raw` (type invariant), and its thread has ended.
        unsafe { sys::rdma_destroy_id(self.raw) };
        Object::CmId.count(-1);
    }
}

/// # Invariants
///
/// The id is that of the borrowed [`RdmaCmId`], and this value holds its handler's mutex.
pub(super) struct LockedId<'a>(*mut sys::rdma_cm_id, PhantomData<&'a RdmaCmId>);

impl LockedId<'_> {
    pub(super) fn route(&self) -> &sys::rdma_route {
        // SAFETY: The id is live and locked (type invariant), so its route stays as it is.
        unsafe { &(*self.0).route }
    }

    /// Sets the service level of a resolved route, if it has a path record.
    pub(super) fn set_service_level(&mut self, level: u8) {
        let route = self.route();
        if route.num_pri_alt_paths != 0 && !route.path_rec.is_null() {
            // SAFETY: The id is live and locked (type invariant). `rdma_cm` counts a path only once
            // it has finished writing the record.
            let path = unsafe { &mut *route.path_rec };
            // On RoCE it is the VLAN priority, which has three bits. hns refuses more.
            let is_roce = matches!(
                path.rec_type,
                sys::SA_PATH_REC_TYPE_ROCE_V1 | sys::SA_PATH_REC_TYPE_ROCE_V2
            );
            path.sl = level & if is_roce { 0x7 } else { 0xf };
        }
    }

    /// Fills in what a QP needs to reach `attr.qp_state`. The id has a device.
    pub(super) fn init_qp_attr(&self, attr: &mut sys::ib_qp_attr, mask: &mut c_int) -> Result {
        // SAFETY: The id is live and locked (type invariant), and `rdma_cm` checks its state.
        to_result(unsafe { sys::rdma_init_qp_attr(self.0, attr, mask) })
    }

    pub(super) fn accept(&self, param: &ConnParam) -> Result {
        // SAFETY: The id is live and locked (type invariant), and `param` is copied during the call.
        to_result(unsafe { sys::rdma_accept(self.0, &mut param.as_raw()) })
    }

    pub(super) fn send_rtu(&self) -> Result {
        // SAFETY: The id is live and locked (type invariant). With no parameters `rdma_accept()`
        // answers a REP.
        to_result(unsafe { sys::rdma_accept(self.0, ptr::null_mut()) })
    }

    pub(super) fn reject(&self, data: &[u8]) {
        // SAFETY: The id is live (type invariant).
        unsafe { reject(self.0, data) };
    }
}

impl Drop for LockedId<'_> {
    fn drop(&mut self) {
        // SAFETY: This value holds the mutex (type invariant). It is not `Send`, so this task took it.
        unsafe { sys::rdma_unlock_handler(self.0) };
    }
}

/// Rejects a request. If that fails, destroying the id still rejects it.
///
/// # Safety
///
/// `id` is live.
pub(super) unsafe fn reject(id: *mut sys::rdma_cm_id, data: &[u8]) {
    let (start, len) = private_data::as_raw(data);
    // SAFETY: `id` is live (caller's guarantee), `rdma_cm` checks its state, and `data` is copied
    // during the call.
    unsafe { sys::rdma_reject(id, start, len, sys::IB_CM_REJ_CONSUMER_DEFINED as u8) };
}

/// What the peer said.
///
/// # Safety
///
/// `event` is being handled for `id`, and reports a request, a reply or a reject.
pub(super) unsafe fn peer_param(
    id: *const sys::rdma_cm_id,
    event: &sys::rdma_cm_event,
) -> PeerConnParam {
    // SAFETY: For those events the union `param` holds an `rdma_conn_param`.
    let param = unsafe { &*(&raw const event.param).cast::<sys::rdma_conn_param>() };
    // SAFETY: While `event` is handled, its data is null or of the length beside it.
    let data = unsafe { PrivateData::from_raw(param.private_data, param.private_data_len) };
    // SAFETY: An id that has such an event has a device, which stays while the event is handled.
    let is_iwarp = unsafe { verbs::rdma_protocol_iwarp((*id).device) };
    PeerConnParam::new(data, is_iwarp).with_depths(param.initiator_depth, param.responder_resources)
}

/// # Safety
///
/// `rdma_cm` is reporting `event` for `id`, whose context is an [`EventQueue`].
unsafe extern "C" fn handle_event(
    id: *mut sys::rdma_cm_id,
    event: *mut sys::rdma_cm_event,
) -> c_int {
    // SAFETY: `id` is live during the call, and its `RdmaCmId` holds the queue until it is destroyed.
    let events = unsafe { &*(*id).context.cast::<EventQueue>() };
    // SAFETY: `event` is valid during the call.
    let event = unsafe { &*event };
    let Some(kind) = Event::from_rdma_cm(event.event, events.is_active()) else {
        return 0;
    };
    if matches!(kind, Event::Replied | Event::Rejected) {
        // SAFETY: `event` is being handled for `id`, and reports a reply or a reject.
        events.set_answer(unsafe { peer_param(id, event) });
    }
    events.push(kind, event.status);
    0
}
