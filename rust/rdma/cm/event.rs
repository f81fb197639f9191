// SPDX-License-Identifier: GPL-2.0

//! The events of a connection, from whichever CM. Wraps `enum rdma_cm_event_type`.
//!
//! C header: [`include/rdma/rdma_cm.h`](srctree/include/rdma/rdma_cm.h)

use kernel::prelude::*;
use kernel::sync::Arc;
use kernel_ext::job::Trigger;

portable::named_enum! {
    /// What happens to a connection.
    ///
    /// Events that are waiting together are given once each, in the order below.
    /// [`Endpoint::status`](super::Endpoint::status) has the errno or the reject reason.
    #[doc(alias = "rdma_cm_event_type")]
    pub enum Event {
        /// The peer's address is resolved.
        #[doc(alias = "RDMA_CM_EVENT_ADDR_RESOLVED")]
        AddressResolved = "address_resolved",
        /// The route to it is resolved.
        #[doc(alias = "RDMA_CM_EVENT_ROUTE_RESOLVED")]
        RouteResolved = "route_resolved",
        /// The peer has accepted our request, with a REP or an MPA reply.
        /// [`Endpoint::establish`](super::Endpoint::establish) is next.
        #[doc(alias = "RDMA_CM_EVENT_CONNECT_RESPONSE")]
        Replied = "replied",
        /// The connection that we accepted is ready. A received SEND shows that too, and comes
        /// seconds earlier if the peer's RTU is lost.
        #[doc(alias = "RDMA_CM_EVENT_ESTABLISHED")]
        Established = "established",
        /// The peer's address cannot be resolved.
        #[doc(alias = "RDMA_CM_EVENT_ADDR_ERROR")]
        AddressError = "address_error",
        /// There is no route to it.
        #[doc(alias = "RDMA_CM_EVENT_ROUTE_ERROR")]
        RouteError = "route_error",
        /// No request was sent, because TCP is using the local port. That happens on siw and erdma, as
        /// `rdma_cm` picks ports without regard to TCP. Try again from a new endpoint, as a
        /// [`Connection`](crate::Connection) does.
        PortTaken = "port_taken",
        /// Setting up has failed.
        #[doc(alias = "RDMA_CM_EVENT_CONNECT_ERROR")]
        ConnectError = "connect_error",
        /// The peer does not answer.
        #[doc(alias = "RDMA_CM_EVENT_UNREACHABLE")]
        Unreachable = "unreachable",
        /// The peer has rejected our request, or withdrawn its own.
        #[doc(alias = "RDMA_CM_EVENT_REJECTED", alias = "REJ")]
        Rejected = "rejected",
        /// The peer has closed the connection.
        #[doc(alias = "RDMA_CM_EVENT_DISCONNECTED", alias = "DREQ")]
        Disconnected = "disconnected",
        /// No packet of the closed connection can arrive any more.
        #[doc(alias = "RDMA_CM_EVENT_TIMEWAIT_EXIT")]
        TimewaitExit = "timewait_exit",
        /// The local interface's hardware address has changed, as when a bond fails over.
        #[doc(alias = "RDMA_CM_EVENT_ADDR_CHANGE")]
        AddressChanged = "address_changed",
        /// The local address or GID has left the port, or the link is down. Only a
        /// [`Connection`](crate::Connection) asks for it.
        #[doc(alias = "IB_EVENT_GID_CHANGE", alias = "IB_EVENT_PORT_ERR")]
        SourceLost = "source_lost",
        /// The device is leaving, and waits for the endpoint and its QP to be dropped.
        #[doc(alias = "RDMA_CM_EVENT_DEVICE_REMOVAL")]
        DeviceRemoved = "device_removed",
    }
}

impl Event {
    /// Gives `None` for the events that answer calls which the layer does not make.
    pub(super) fn from_rdma_cm(event: sys::rdma_cm_event_type, is_active: bool) -> Option<Self> {
        Some(match event {
            sys::RDMA_CM_EVENT_ADDR_RESOLVED => Self::AddressResolved,
            sys::RDMA_CM_EVENT_ROUTE_RESOLVED => Self::RouteResolved,
            sys::RDMA_CM_EVENT_CONNECT_RESPONSE => Self::Replied,
            // iWARP has no RTU, so `rdma_cm` reports the MPA reply as this.
            sys::RDMA_CM_EVENT_ESTABLISHED if is_active => Self::Replied,
            sys::RDMA_CM_EVENT_ESTABLISHED => Self::Established,
            sys::RDMA_CM_EVENT_ADDR_ERROR => Self::AddressError,
            sys::RDMA_CM_EVENT_ROUTE_ERROR => Self::RouteError,
            sys::RDMA_CM_EVENT_CONNECT_ERROR => Self::ConnectError,
            sys::RDMA_CM_EVENT_UNREACHABLE => Self::Unreachable,
            sys::RDMA_CM_EVENT_REJECTED => Self::Rejected,
            sys::RDMA_CM_EVENT_DISCONNECTED => Self::Disconnected,
            sys::RDMA_CM_EVENT_TIMEWAIT_EXIT => Self::TimewaitExit,
            sys::RDMA_CM_EVENT_ADDR_CHANGE => Self::AddressChanged,
            sys::RDMA_CM_EVENT_DEVICE_REMOVAL => Self::DeviceRemoved,
            _ => return None,
        })
    }

    /// The event and the status for an error of `rdma_connect()` on iWARP. A driver that connects
    /// within that call returns what other drivers report later.
    pub(super) fn from_iwarp_error(error: Error, shares_tcp_ports: bool) -> (Self, Error) {
        if error == ECONNREFUSED {
            (Self::Rejected, error)
        } else if error == ECONNRESET || error == EPIPE {
            (Self::Rejected, ECONNRESET)
        } else if shares_tcp_ports && (error == EADDRINUSE || error == EADDRNOTAVAIL) {
            (Self::PortTaken, error)
        } else if error == EHOSTUNREACH || error == ENETUNREACH {
            (Self::Unreachable, EHOSTUNREACH)
        } else if error == ETIMEDOUT {
            (Self::Unreachable, error)
        } else {
            (Self::ConnectError, error)
        }
    }
}

/// Tells a protocol that an event or a request is waiting.
///
/// The trigger of a [`Job`](kernel_ext::job::Job) is one.
pub trait Wake: Send + 'static {
    /// Has the protocol look soon. It is called under a spinlock, and must only schedule.
    fn wake(&self);
}

impl Wake for Arc<Trigger> {
    fn wake(&self) {
        self.schedule();
    }
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kunit_tests(rdma_cm_event)]
mod tests {
    use super::*;

    #[test]
    fn established_is_the_reply_on_the_active_side() {
        let established = sys::RDMA_CM_EVENT_ESTABLISHED;
        assert_eq!(Event::from_rdma_cm(established, true), Some(Event::Replied));
        assert_eq!(
            Event::from_rdma_cm(established, false),
            Some(Event::Established)
        );
        assert_eq!(
            Event::from_rdma_cm(sys::RDMA_CM_EVENT_MULTICAST_JOIN, true),
            None
        );
    }

    #[test]
    fn a_port_is_taken_only_where_tcp_shares_it() {
        for error in [EADDRINUSE, EADDRNOTAVAIL] {
            assert_eq!(
                Event::from_iwarp_error(error, true),
                (Event::PortTaken, error)
            );
            assert_eq!(
                Event::from_iwarp_error(error, false),
                (Event::ConnectError, error)
            );
        }
    }

    #[test]
    fn errors_of_tcp_become_the_events_of_other_drivers() {
        for (error, event, status) in [
            (ECONNREFUSED, Event::Rejected, ECONNREFUSED),
            (EPIPE, Event::Rejected, ECONNRESET),
            (ENETUNREACH, Event::Unreachable, EHOSTUNREACH),
            (ETIMEDOUT, Event::Unreachable, ETIMEDOUT),
            (ENOMEM, Event::ConnectError, ENOMEM),
        ] {
            assert_eq!(Event::from_iwarp_error(error, true), (event, status));
        }
    }
}
