// SPDX-License-Identifier: GPL-2.0

#include <linux/inetdevice.h>
#include <linux/module.h>
#include <net/addrconf.h>

#include "source_shims.h"

bool ulp_hold_roce_gid(struct ib_device *device, const struct ib_gid_attr *gid)
{
	if (!gid || gid->device != device ||
	    !rdma_protocol_roce(device, gid->port_num))
		return false;
	rdma_hold_gid_attr(gid);
	return true;
}
EXPORT_SYMBOL_GPL(ulp_hold_roce_gid);

/* A deleted entry lets go of its interface at once, though others still hold the entry. */
bool ulp_roce_gid_is_valid(const struct ib_gid_attr *gid)
{
	guard(rcu)();
	return !IS_ERR(rdma_read_gid_attr_ndev_rcu(gid));
}
EXPORT_SYMBOL_GPL(ulp_roce_gid_is_valid);

bool ulp_port_is_down(struct ib_device *device, u32 port)
{
	enum ib_port_state state;

	return !ib_get_cached_port_state(device, port, &state) &&
	       state < IB_PORT_ACTIVE;
}
EXPORT_SYMBOL_GPL(ulp_port_is_down);

bool ulp_interface_has_carrier(struct net *net, u32 interface)
{
	struct net_device *netdev;

	guard(rcu)();
	netdev = dev_get_by_index_rcu(net, interface);
	return netdev && netif_running(netdev) && netif_carrier_ok(netdev);
}
EXPORT_SYMBOL_GPL(ulp_interface_has_carrier);

/* Any user can make changes in a namespace of their own, as often as they like. */
static int report(const struct ulp_network_notifier *notifier,
		  const struct net_device *netdev)
{
	if (net_eq(dev_net(netdev), &init_net))
		notifier->listener.call(notifier->listener.context);
	return NOTIFY_DONE;
}

static int link_changed(struct notifier_block *block, unsigned long event,
			void *info)
{
	if (event != NETDEV_UP && event != NETDEV_DOWN &&
	    event != NETDEV_CHANGE)
		return NOTIFY_DONE;
	return report(container_of(block, struct ulp_network_notifier, links),
		      netdev_notifier_info_to_dev(info));
}

static int ipv4_changed(struct notifier_block *block, unsigned long event,
			void *info)
{
	const struct in_ifaddr *address = info;

	return report(container_of(block, struct ulp_network_notifier, ipv4),
		      address->ifa_dev->dev);
}

static int ipv6_changed(struct notifier_block *block, unsigned long event,
			void *info)
{
	const struct inet6_ifaddr *address = info;

	return report(container_of(block, struct ulp_network_notifier, ipv6),
		      address->idev->dev);
}

int ulp_register_network_notifier(struct ulp_network_notifier *notifier,
				  struct ulp_listener listener)
{
	int error;

	notifier->listener = listener;
	notifier->links.notifier_call = link_changed;
	notifier->ipv4.notifier_call = ipv4_changed;
	notifier->ipv6.notifier_call = ipv6_changed;
	error = register_netdevice_notifier(&notifier->links);
	if (error)
		return error;
	/* These refuse only a block that they have already. */
	register_inetaddr_notifier(&notifier->ipv4);
	register_inet6addr_notifier(&notifier->ipv6);
	return 0;
}
EXPORT_SYMBOL_GPL(ulp_register_network_notifier);

void ulp_unregister_network_notifier(struct ulp_network_notifier *notifier)
{
	unregister_inet6addr_notifier(&notifier->ipv6);
	unregister_inetaddr_notifier(&notifier->ipv4);
	unregister_netdevice_notifier(&notifier->links);
}
EXPORT_SYMBOL_GPL(ulp_unregister_network_notifier);

static void port_changed(struct ib_event_handler *handler,
			 struct ib_event *event)
{
	const struct ulp_port_notifier *notifier =
		container_of(handler, struct ulp_port_notifier, handler);

	if (event->event == IB_EVENT_PORT_ACTIVE ||
	    event->event == IB_EVENT_PORT_ERR ||
	    event->event == IB_EVENT_GID_CHANGE)
		notifier->listener.call(notifier->listener.context);
}

void ulp_register_port_notifier(struct ulp_port_notifier *notifier,
				struct ib_device *device,
				struct ulp_listener listener)
{
	notifier->listener = listener;
	INIT_IB_EVENT_HANDLER(&notifier->handler, device, port_changed);
	ib_register_event_handler(&notifier->handler);
}
EXPORT_SYMBOL_GPL(ulp_register_port_notifier);
