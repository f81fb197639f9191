// SPDX-License-Identifier: GPL-2.0

#include <linux/if_vlan.h>
#include <linux/inetdevice.h>
#include <linux/module.h>
#include <net/addrconf.h>
#include <net/arp.h>
#include <net/ip6_route.h>
#include <net/ip_fib.h>
#include <net/route.h>

#include "cm_shims.h"

static __be32 ipv4_of(const struct sockaddr *address)
{
	return ((const struct sockaddr_in *)address)->sin_addr.s_addr;
}

static const struct in6_addr *ipv6_of(const struct sockaddr *address)
{
	return &((const struct sockaddr_in6 *)address)->sin6_addr;
}

/* In exclusive mode an interface's namespace may have no right to its RDMA device. */
static struct ulp_interface interface_of(const struct ib_device *device,
					 const struct net_device *netdev)
{
	struct ulp_interface found = {};
	struct net *net;

	if (IS_ERR_OR_NULL(netdev))
		return found;
	net = dev_net_rcu(netdev);
	if (rdma_dev_access_netns(device, net)) {
		found.net = maybe_get_net(net);
		found.index = READ_ONCE(netdev->ifindex);
	}
	return found;
}

static bool owns(struct net *net, struct net_device *netdev,
		 const struct sockaddr *address)
{
	struct in_device *ipv4 = __in_dev_get_rcu(netdev);
	const struct in_ifaddr *own;

	if (address->sa_family == AF_INET6)
		return IS_ENABLED(CONFIG_IPV6) &&
		       ipv6_chk_addr(net, ipv6_of(address), netdev, true);
	if (!ipv4)
		return false;
	in_dev_for_each_ifa_rcu(own, ipv4) {
		if (own->ifa_local == ipv4_of(address))
			return true;
	}
	return false;
}

struct ulp_interface ulp_roce_interface(const struct ib_gid_attr *gid)
{
	if (!gid)
		return (struct ulp_interface){};
	guard(rcu)();
	return interface_of(gid->device, rdma_read_gid_attr_ndev_rcu(gid));
}
EXPORT_SYMBOL_GPL(ulp_roce_interface);

struct ulp_interface ulp_ipoib_interface(struct ib_device *device, u32 port,
					 u16 pkey, const u8 *gid,
					 const struct sockaddr *local)
{
	struct ulp_interface interface;
	struct net_device *netdev;
	union ib_gid aligned;

	memcpy(&aligned, gid, sizeof(aligned));
	netdev = ib_get_net_dev_by_params(device, port, pkey, &aligned, local);
	rcu_read_lock();
	interface = interface_of(device, netdev);
	rcu_read_unlock();
	dev_put(netdev);
	return interface;
}
EXPORT_SYMBOL_GPL(ulp_ipoib_interface);

/* The interface whose GID an id on InfiniBand or RoCE has been bound to. */
struct ulp_interface ulp_bound_interface(struct rdma_cm_id *id)
{
	struct rdma_addr *ends = &id->route.addr;
	union ib_gid gid;

	if (!rdma_protocol_ib(id->device, id->port_num))
		return ulp_roce_interface(ends->dev_addr.sgid_attr);
	rdma_addr_get_sgid(&ends->dev_addr, &gid);
	return ulp_ipoib_interface(id->device, id->port_num,
				   ib_addr_get_pkey(&ends->dev_addr), gid.raw,
				   (const struct sockaddr *)&ends->src_addr);
}
EXPORT_SYMBOL_GPL(ulp_bound_interface);

static bool owns_in_init_net(struct net_device *netdev,
			     const struct sockaddr *local)
{
	return net_eq(dev_net_rcu(netdev), &init_net) &&
	       owns(&init_net, netdev, local);
}

/* The interface of init_net that owns `local`, out of `netdev` and its VLANs. */
static u32 owner_among_vlans(struct net_device *netdev,
			     const struct sockaddr *local)
{
	struct net_device *upper;
	struct list_head *at;

	guard(rcu)();
	if (owns_in_init_net(netdev, local))
		return netdev->ifindex;
	netdev_for_each_upper_dev_rcu(netdev, upper, at) {
		if (is_vlan_dev(upper) && owns_in_init_net(upper, local))
			return upper->ifindex;
	}
	return 0;
}

/* Returns an index in init_net and sets the device's port, or returns 0. */
u32 ulp_iwarp_interface(struct ib_device *device, const struct sockaddr *local,
			u32 *port)
{
	u32 each;

	rdma_for_each_port(device, each) {
		struct net_device *netdev = ib_device_get_netdev(device, each);
		u32 interface = netdev ? owner_among_vlans(netdev, local) : 0;

		dev_put(netdev);
		if (interface) {
			*port = each;
			return interface;
		}
	}
	return 0;
}
EXPORT_SYMBOL_GPL(ulp_iwarp_interface);

bool ulp_netdev_is_in_init_net(struct ib_device *device, u32 port)
{
	struct net_device *netdev = ib_device_get_netdev(device, port);
	bool is_there = netdev && net_eq(dev_net(netdev), &init_net);

	dev_put(netdev);
	return is_there;
}
EXPORT_SYMBOL_GPL(ulp_netdev_is_in_init_net);

/* A request names both GIDs unchecked. On InfiniBand it is the LID that says where replies go. */
bool ulp_path_is_loopback(struct ib_device *device, u32 port,
			  struct sa_path_rec *path)
{
	struct ib_port_attr own;

	if (memcmp(&path->sgid, &path->dgid, sizeof(path->sgid)))
		return false;
	if (sa_path_is_roce(path))
		return true;
	return !ib_query_port(device, port, &own) &&
	       be32_to_cpu(sa_path_get_dlid(path)) >> own.lmc ==
		       own.lid >> own.lmc;
}
EXPORT_SYMBOL_GPL(ulp_path_is_loopback);

bool ulp_interface_owns(struct net *net, u32 interface,
			const struct sockaddr *address)
{
	struct net_device *netdev;

	guard(rcu)();
	netdev = dev_get_by_index_rcu(net, interface);
	return netdev && owns(net, netdev, address);
}
EXPORT_SYMBOL_GPL(ulp_interface_owns);

bool ulp_interface_has_neighbour(struct net *net, u32 interface,
				 const struct sockaddr *address)
{
	const struct neighbour *neighbour = NULL;
	struct net_device *netdev;

	guard(rcu)();
	netdev = dev_get_by_index_rcu(net, interface);
	if (!netdev)
		return false;
	if (address->sa_family == AF_INET)
		neighbour = __ipv4_neigh_lookup_noref(
			netdev, (__force u32)ipv4_of(address));
	else if (IS_ENABLED(CONFIG_IPV6))
		neighbour = __ipv6_neigh_lookup_noref(netdev, ipv6_of(address));
	return neighbour && (READ_ONCE(neighbour->nud_state) & NUD_VALID);
}
EXPORT_SYMBOL_GPL(ulp_interface_has_neighbour);

/* Not ip_route_output_key(), which takes any address for a neighbour once it is given an interface. */
static bool reaches_ipv4(struct net *net, struct net_device *netdev,
			 __be32 local, __be32 remote)
{
	struct flowi4 flow = { .flowi4_oif = netdev->ifindex,
			       .flowi4_iif = LOOPBACK_IFINDEX,
			       .saddr = local,
			       .daddr = remote };
	struct fib_result route;

	return inet_addr_type(net, remote) == RTN_UNICAST &&
	       !fib_lookup(net, &flow, &route, 0) &&
	       route.type == RTN_UNICAST &&
	       fib_info_nh_uses_dev(route.fi, netdev);
}

static bool reaches_ipv6(struct net *net, struct net_device *netdev,
			 const struct in6_addr *local,
			 const struct in6_addr *remote)
{
	struct rt6_info *route;
	bool is_through;

	if (!IS_ENABLED(CONFIG_IPV6) ||
	    ipv6_chk_addr(net, remote, netdev, false))
		return false;
	route = rt6_lookup(net, remote, local, netdev->ifindex, NULL, true);
	if (!route)
		return false;
	is_through = route->dst.dev == netdev;
	ip6_rt_put(route);
	return is_through;
}

/* Whether `remote` is another host's, and has a route through the interface. Both are of one family. */
bool ulp_interface_reaches(struct net *net, u32 interface,
			   const struct sockaddr *local,
			   const struct sockaddr *remote)
{
	struct net_device *netdev;

	guard(rcu)();
	netdev = dev_get_by_index_rcu(net, interface);
	if (!netdev)
		return false;
	if (remote->sa_family == AF_INET)
		return reaches_ipv4(net, netdev, ipv4_of(local),
				    ipv4_of(remote));
	return reaches_ipv6(net, netdev, ipv6_of(local), ipv6_of(remote));
}
EXPORT_SYMBOL_GPL(ulp_interface_reaches);
